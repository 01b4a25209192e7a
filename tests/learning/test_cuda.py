"""These need neither Flower nor Ray: pytest --noconftest tests/learning/test_cuda.py."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from fedflower.errors import RunError
from fedflower.learning import training
from fedflower.learning.devices import (
    load_weights,
    out_of_memory_advice,
    pick_device,
    tensors_of,
    to_device,
    weights_of,
)
from fedflower.learning.models import MODELS, norms
from fedflower.learning.objectives import CrossEntropy
from fedflower.learning.training import train
from tests.learning.clients import (
    EVERY_METHOD,
    IMAGES,
    VIEWS,
    distance,
    model_on,
    objective_for,
    recipe,
    serve,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def replayed(monkeypatch):
    """The graph of each step that was replayed."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (graphs.append(g), replay(g)))
    return graphs


def test_auto_takes_the_gpu():
    assert pick_device("auto").type == "cuda"


def test_views_agree_with_the_cpu():
    images = torch.from_numpy(IMAGES)
    cpu, gpu = (VIEWS.strong(images.to(d), np.random.default_rng(0)) for d in ("cpu", "cuda"))
    assert gpu.is_cuda
    # A value at the edge of an 8-bit level can round the other way.
    assert ((gpu.cpu() - cpu).abs() > 1e-3).float().mean() < 0.01


def test_weights_make_the_round_trip_and_are_copies():
    wanted = weights_of(model_on("cpu", "wrn28,norm=batch"))
    wanted = {name: np.asarray(array + 1) for name, array in wanted.items()}
    model = model_on("cuda", "wrn28,norm=batch")
    load_weights(model, wanted)
    returned = weights_of(model)
    serve(model)
    np.testing.assert_equal(returned, wanted)
    assert all(array.flags.c_contiguous for array in returned.values())


@pytest.mark.parametrize("labelled", [0, 20])
@pytest.mark.parametrize("method", EVERY_METHOD)
def test_one_graph_serves_several_messages_and_agrees_with_the_cpu(method, labelled, replayed):
    cpu, gpu = model_on("cpu"), model_on("cuda")
    for seed, (count, steps, lr) in enumerate([(96, 4, 0.02), (50, 3, 0.01), (77, 5, 0.005)]):
        load_weights(gpu, weights_of(cpu))
        changes = {"steps": steps, "lr": lr, "precision": "float32", "proximal_mu": labelled / 2}
        theirs, ours = (serve(m, method, seed, labelled, count, **changes) for m in (cpu, gpu))
        assert distance(ours[0], theirs[0]) < 0.03
        assert ours[1] == pytest.approx(theirs[1], rel=0.01)
    assert (len(replayed), len(set(replayed))) == (11, 1)


@pytest.mark.parametrize(
    "network", [*MODELS, "cnn,norm=batch", "wrn28,norm=static-batch", "cnn,norm=filter-response"]
)
def test_a_result_does_not_depend_on_the_messages_before_it(network, replayed):
    model, method = model_on("cuda", network), "consistency,threshold=0.11"
    first = weights_of(model)
    fresh = serve(model, method, labelled=20)
    serve(model, "supervised", seed=1)
    load_weights(model, first)
    np.testing.assert_equal(serve(model, method, labelled=20), fresh)
    assert np.isfinite(fresh[0]).all()
    assert (len(replayed), len(set(replayed))) == (10, 2)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("method", EVERY_METHOD)
def test_no_step_waits_for_the_gpu(method, graphs, monkeypatch):
    monkeypatch.setattr(training, "PIXELS_AT_ONCE_ON_CUDA", 1)  # views are made in every step
    model, rng = model_on("cuda"), np.random.default_rng(0)
    model.replayable = graphs
    serve(model, method, labelled=20)

    def rate(done):
        """Watch from the first step to the last, after which the loss is read."""
        torch.cuda.set_sync_debug_mode("error" if done < 0.9 else "default")
        if done == 0.5:
            with pytest.raises(RuntimeError, match="synchroniz"):
                torch.ones(1).cuda()
        return 1.0

    try:
        metrics = train(model, objective_for(model, method, rng, 20), recipe(steps=10), rng, rate)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(metrics["loss"])


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_plain_steps_agree_with_the_cpu(method, replayed, monkeypatch):
    monkeypatch.setattr(nn.Module, "replayable", False, raising=False)
    ours, theirs = (
        serve(model_on(d), method, labelled=20, precision="float32") for d in ("cuda", "cpu")
    )
    assert distance(ours[0], theirs[0]) < 0.03
    assert not replayed


def test_auto_precision_is_bfloat16_and_the_weights_stay_float32():
    model, seen = model_on("cuda"), set()
    model.norm1.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
    update, _ = serve(model)
    assert seen == {torch.bfloat16}
    assert update.dtype == np.float32
    assert distance(update, serve(model_on("cpu"))[0]) < 0.3


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((5, 16, 32, 32), 16), ((3, 64, 17, 19), 32), ((2, 512, 4, 4), 32), ((2, 128, 1, 1), 2)],
)
def test_our_group_norm_agrees_with_torchs(shape, groups):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    layer = norms.GroupNorm(groups, shape[1]).cuda()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    x, dy = (torch.randn(shape, device="cuda").add(3).bfloat16() for _ in range(2))

    def results(x):
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy.to(y.dtype))

    ours, theirs = results(x.clone()), results(x.float())
    assert ours[0].dtype == torch.bfloat16
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).norm() < 2**-8 * other.norm()


def test_without_triton_group_norm_is_torchs(monkeypatch):
    monkeypatch.setitem(sys.modules, "fedflower.learning.models.group_norm", None)
    monkeypatch.setattr(norms, "_group_norm_kernel", norms._group_norm_kernel.__wrapped__)
    with pytest.warns(UserWarning, match="Triton does not run"):
        update, _ = serve(model_on("cuda"))
    assert distance(update, serve(model_on("cpu"))[0]) < 0.3


def test_a_custom_layer_runs_its_python_in_every_step(replayed):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    model = nn.Sequential(Counting(), model_on("cuda"))
    serve(model)
    assert (model[0].calls, replayed) == (4, [])


def test_a_custom_loss_runs_its_python_in_every_step(replayed):
    class Reading(CrossEntropy):
        is_replayable = False

        def loss(self, model, batch):
            loss = super().loss(model, batch)
            losses.append(loss.item())
            return loss

    images, labels = (to_device(a, torch.device("cuda")) for a in (IMAGES, np.arange(96) % 10))
    losses, rng = [], np.random.default_rng(0)
    metrics = train(model_on("cuda"), Reading(images, labels, VIEWS.weak), recipe(), rng)
    assert (len(losses), replayed) == (4, [])
    assert metrics["loss"] == pytest.approx(np.mean(losses))


def test_a_model_that_cannot_be_captured_takes_plain_steps(replayed):
    def trained(device):
        # Without a momentum, BatchNorm reads its count of batches back in every step.
        model = nn.Sequential(nn.BatchNorm2d(3, momentum=None), model_on("cpu")).to(device)
        return serve(model, precision="float32")[0], model[0].num_batches_tracked.item()

    (ours, count), (theirs, _) = trained("cuda"), trained("cpu")
    assert (count, replayed) == (4, [])
    assert distance(ours, theirs) < 0.03
    serve(model_on("cuda", "lenet"))  # dropout and later captures still work
    assert len(replayed) == 3


def test_moved_or_frozen_weights_get_a_new_graph(replayed):
    model = model_on("cuda")
    serve(model)
    _old = [tensor.data for tensor in tensors_of(model).values()]  # so no address comes back
    assert serve(model.cpu().cuda())[0].any()
    frozen = model.conv1.weight.requires_grad_(False).clone()
    serve(model)
    assert torch.equal(model.conv1.weight, frozen)
    assert len(set(replayed)) == 3


def test_graphs_go_with_their_model():
    model = model_on("cuda")
    serve(model)
    weight = weakref.ref(model.conv1.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_full_gpu_names_the_setting_to_lower():
    model = model_on("cuda", "resnet18")
    # Only this process is held back, so the test takes nothing from others on the GPU.
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / total)
    try:
        with pytest.raises(RunError, match="Lower batch-size"), out_of_memory_advice():
            serve(model, batch_size=8192)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert np.isfinite(serve(model)[1]["loss"])
