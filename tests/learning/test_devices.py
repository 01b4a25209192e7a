import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedflower.errors import RunError
from fedflower.learning.devices import load_weights, out_of_memory_advice, pick_device, weights_of
from fedflower.learning.training import train
from tests.learning.clients import EVERY_METHOD, model_on, objective_for, recipe

aten = torch.ops.aten


class OnMeta(TorchDispatchMode):
    """Stands in for a GPU: refuses work on the host, and counts and answers reads from meta."""

    reads = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten._local_scalar_dense.default:
            return self.read(0.5)
        if op is aten.nonzero.default:
            return self.read(torch.empty(len(args[0]), 1, dtype=torch.long, device="meta"))
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return self.read(torch.zeros(args[0].shape, dtype=args[0].dtype))
        result = op(*args, **kwargs)
        if op not in (aten._to_copy.default, aten.lift_fresh.default, aten.detach.default):
            tensors = [t for t in tree_leaves((args, kwargs, result)) if torch.is_tensor(t)]
            assert all(t.is_meta or not t.dim() for t in tensors), f"{op} has a host tensor"
        return result

    def read(self, answer):
        self.reads += 1
        return answer


@pytest.mark.parametrize("labelled", [0, 20])
@pytest.mark.parametrize("method", EVERY_METHOD)
def test_every_method_stays_on_its_device_and_reads_nothing_back_in_a_step(method, labelled):
    model, rng, reads = model_on("meta", "cnn,depth=1"), np.random.default_rng(0), []
    with OnMeta() as device:
        objective = objective_for(model, method, rng, labelled)
        how = recipe(steps=3, proximal_mu=0.1)
        train(model, objective, how, rng, lambda _: reads.append(device.reads) or 1.0)
    assert reads == [reads[0]] * 3
    assert device.reads > reads[0]  # the loss, at the end
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_the_stand_in_notices_a_host_tensor():
    with pytest.raises(AssertionError, match="host tensor"), OnMeta():
        torch.zeros(3, device="meta")[torch.from_numpy(np.arange(2))]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the docs."),
        RuntimeError("CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA`"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_full_gpu_names_the_settings_to_lower_on_one_line(error):
    with (
        pytest.raises(RunError, match=r"Lower batch-size.* workers") as raised,
        out_of_memory_advice(),
    ):
        raise error
    assert "\n" not in str(raised.value)
    assert raised.value.__cause__ is error


def test_other_errors_pass_unchanged():
    with pytest.raises(RuntimeError, match=r"^shapes differ$"), out_of_memory_advice():
        raise RuntimeError("shapes differ")


def test_weights_are_copied_both_ways_even_if_read_only():
    model = model_on("cpu", "cnn,norm=batch")
    before = weights_of(model)
    given = {name: np.asarray(array + 1) for name, array in before.items()}
    given["conv2.weight"].flags.writeable = False
    given["hidden.weight"] = np.asfortranarray(given["hidden.weight"])
    load_weights(model, given)
    given["conv1.bias"] += 1
    np.testing.assert_equal(weights_of(model), {name: array + 1 for name, array in before.items()})
    assert all(array.flags.c_contiguous for array in before.values())
    assert model.conv2.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"weight": np.ones((2, 2))}, "Missing key"),
        ({"weight": np.ones((2, 2)), "bias": np.ones(1)}, "size mismatch"),
        ({"weight": np.ones((2, 2)), "bias": np.ones(2), "more": np.ones(1)}, "Unexpected key"),
    ],
)
def test_weights_that_do_not_fit_are_refused(weights, message):
    with pytest.raises(RuntimeError, match=message):
        load_weights(nn.Linear(2, 2), weights)


def test_a_model_with_a_shared_layer_and_an_unsaved_buffer_loads():
    layer = nn.Linear(1, 1)
    model = nn.Sequential(layer, layer)
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    load_weights(model, {name: array * 0 + 7 for name, array in weights_of(model).items()})
    assert layer.weight.item() == 7


@pytest.mark.parametrize(("cuda", "expected"), [(False, "cpu"), (True, "cuda")])
def test_auto_never_takes_mps_which_can_still_be_asked_for(cuda, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (pick_device("auto").type, pick_device("mps").type) == (expected, "mps")
