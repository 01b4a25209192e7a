"""What graphs are kept and fed, checked on the CPU. test_cuda.py runs real ones."""

import gc
import typing
import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedflower.learning import cuda_graphs
from fedflower.learning.devices import load_weights, weights_of
from fedflower.learning.models import MODELS, build_model
from fedflower.learning.models.norms import GroupNorm, Norm
from tests.learning.clients import EVERY_METHOD, distance, model_on, serve

CUDA = torch.device("cuda")


class Tape(TorchDispatchMode):
    """Acts as a CUDA graph: a capture changes nothing, and a replay repeats its operations on
    the same memory, with no Python between them."""

    def capture_begin(self, *args, **kwargs):
        self.calls, self.before = [], {}
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        for tensor in filter(torch.is_tensor, tree_leaves(args)):
            memory = tensor.untyped_storage()
            self.before.setdefault(memory.data_ptr(), (memory, memory.clone()))
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls.append(tree_map_only(torch.Tensor, torch.detach, (op, args, kwargs, result)))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for memory, content in self.before.values():
            memory.copy_(content)

    def replay(self):
        self.replayed.append(id(self))
        for op, args, kwargs, result in self.calls:
            fresh = op(*args, **(kwargs or {}))
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old):
                    old.copy_(new)


@pytest.fixture
def replayed(monkeypatch):
    """The graph of each step that was replayed."""
    for name in ("Stream", "current_stream", "graph_pool_handle", "get_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(Tape, "replayed", [], raising=False)
    can_replay = cuda_graphs.can_replay
    monkeypatch.setattr(cuda_graphs, "can_replay", lambda model, _: can_replay(model, CUDA))
    return Tape.replayed


def twins(*before):
    """Return two equal models, of which the first takes plain steps."""
    plain, other = (
        nn.Sequential(*(layer() for layer in before), model_on("cpu", "cnn,width=4,norm=batch"))
        for _ in range(2)
    )
    plain.replayable = False
    return plain, other


@pytest.mark.parametrize("labelled", [0, 20])
@pytest.mark.parametrize("method", EVERY_METHOD)
def test_one_graph_serves_messages_with_other_data_rates_and_weights(method, labelled, replayed):
    plain, model = twins()
    for seed, (count, lr) in enumerate([(40, 0.02), (30, 0.01)]):
        load_weights(model, weights_of(plain))
        changes = {"steps": 3, "lr": lr, "proximal_mu": labelled / 2}
        theirs, ours = (serve(m, method, seed, labelled, count, **changes) for m in (plain, model))
        assert distance(ours[0], theirs[0]) < 1e-4
        assert ours[1] == pytest.approx(theirs[1], rel=1e-4)
    assert (len(replayed), len(set(replayed))) == (5, 1)


def test_another_loss_batch_size_or_optimiser_is_not_served_by_an_old_graph(replayed):
    plain, model = twins()
    messages = [{"method": "consistency,threshold=0"}, {"method": "consistency,threshold=0.15"}]
    for changes in [*messages, {}, {"batch_size": 8}, {"momentum": 0}]:
        theirs, ours = (serve(each, **changes) for each in (plain, model))
        assert distance(ours[0], theirs[0]) < 1e-4
        assert ours[1] == pytest.approx(theirs[1], rel=1e-4)
    assert len(replayed) == 5 * 3


@pytest.mark.parametrize("reason", ["reads back", "too many graphs"])
def test_a_step_without_a_graph_runs_as_it_is(reason, replayed, monkeypatch):
    # Without a momentum, BatchNorm reads its count of batches back in every step.
    plain, model = twins(lambda: nn.BatchNorm2d(3, momentum=None if reason == "reads back" else 1))
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 8 if reason == "reads back" else 0)
    assert distance(serve(model)[0], serve(plain)[0]) < 1e-4
    assert (model[0].num_batches_tracked, replayed) == (4, [])


def test_graphs_do_not_keep_their_model_alive(replayed):
    model = model_on("cpu")
    serve(model)
    kept = weakref.ref(model)
    del model
    gc.collect()
    assert (len(replayed), kept()) == (3, None)


def test_custom_code_is_replayed_only_if_the_model_vouches_for_it():
    class Foreign(nn.Identity):
        pass

    ours = model_on("meta")
    model = nn.Sequential(ours, Foreign())
    assert cuda_graphs.can_replay(ours, CUDA)
    assert not cuda_graphs.can_replay(ours, torch.device("cpu"))
    assert not cuda_graphs.can_replay(model, CUDA)
    ours.conv1.register_forward_hook(lambda *_: None)
    assert not cuda_graphs.can_replay(ours, CUDA)
    model.replayable = True
    assert cuda_graphs.can_replay(model, CUDA)


@pytest.mark.parametrize("spec", [*MODELS, *(f"cnn,norm={each}" for each in typing.get_args(Norm))])
def test_each_of_our_models_qualifies_for_cuda_graphs(spec):
    assert cuda_graphs.can_replay(build_model(spec, (3, 32, 32), 10, torch.device("meta")), CUDA)


def test_a_subclass_of_a_known_layer_does_not_qualify():
    class Own(GroupNorm):
        pass

    assert cuda_graphs.can_replay(nn.TransformerEncoderLayer(4, 2), CUDA)
    assert not cuda_graphs.can_replay(nn.Sequential(Own(1, 4)), CUDA)
