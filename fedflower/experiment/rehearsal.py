"""A run in miniature, on a spare copy of the model and a few random images.

It trains, evaluates, saves, builds the model again and predicts. A model that would fail in one of
these steps, or give wrong answers after it, is refused before the real run writes anything.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedflower.core.import_paths import is_plugin
from fedflower.core.plugins import Plugin, load
from fedflower.core.seeds import seeded_globals, stream
from fedflower.errors import setting_error
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights, load_weights, to_device, weights_of
from fedflower.learning.evaluation import logits_of
from fedflower.learning.heads import as_logits
from fedflower.learning.models.plugins import require_logits
from fedflower.learning.models.trainable import trainable_parts
from fedflower.methods.base import LocalData, Method, MethodContext
from fedflower.methods.hooks import ClientHooks, ServerHooks

STEPS, LARGEST_RATE = 3, 1e-3  # a rate that diverges is for the run itself to report
REPEATS = 4  # of an evaluation, since a model may skip a layer only now and then


def rehearse(experiment: Experiment) -> set[str]:
    """Refuse a model that cannot be used, and return the parameters that training never reaches."""
    settings = experiment.settings
    model = experiment.new_model(pretrained=False, fresh=True)
    with _restored(model) as initial:
        if is_plugin(settings.model):
            reached = _rehearse_plugin(experiment, model, initial)
        else:
            reached = _train(experiment, model, Method(), steps=1) | _try_method(experiment, model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    # A plug-in's loss may reach a part only in later rounds, or on real images.
    if not is_plugin(settings.method):
        parts = trainable_parts(model, settings.trainable, experiment.outputs)
        for part, parameters in parts.items():
            if not reached & {names[each] for each in parameters}:
                advice = (
                    f"{part} would never change, since the logits have no gradient for "
                    f"{names[parameters[0]]!r}. Name a part that the model uses, outside any "
                    "no_grad() or detach()."
                )
                raise setting_error("trainable", settings.trainable, advice)
    return {name for each, name in names.items() if each.requires_grad} - reached


def unstable_tensors(experiment: Experiment, model: nn.Module) -> set[str]:
    """Return the tensors that a second build or a few steps change, such as an averaged teacher."""
    built, spare = weights_of(model), experiment.new_model()
    with _restored(spare):
        with contextlib.suppress(Exception):  # the rehearsal reports it, with its cause
            _train(experiment, spare, Method())
        _try_method(experiment, spare)
        trained = weights_of(spare, copy=False)
        return {name for name in built if built[name].tobytes() != trained[name].tobytes()}


def _rehearse_plugin(experiment: Experiment, model: nn.Module, initial: Weights) -> set[str]:
    settings, method = experiment.settings, experiment.method
    plugin, reached = load("model", settings.model), set()
    # A plug-in's loss gets the model's whole output, whatever that is.
    if not (is_plugin(settings.method) and method.supervised) or len(experiment.partition.server):
        reached = _train_plugin(plugin, experiment, model)
    reached |= _try_method(experiment, model)
    trained = weights_of(model)
    _require_sound(plugin, initial, trained)

    images = _images(experiment, 5)
    with plugin.wrap_errors("in evaluating 3 images, it", " It must take any number of images."):
        logits = _predict(experiment, model, images[:3])
        require_logits(plugin, logits, (3, experiment.outputs))
        in_other_company = _predict(experiment, model, images[[3, 1, 4]])
        repeats = [_predict(experiment, model, images[:3], seed) for seed in range(1, REPEATS + 1)]
    _require_scores(plugin, logits)
    is_repeatable = all(_agree(logits, again) for again in repeats)
    if not (is_repeatable and _agree(logits[1], in_other_company[1])):
        for name, array in weights_of(model, copy=False).items():
            if array.tobytes() != trained[name].tobytes():
                raise plugin.refusal(
                    f"evaluation changes {name!r}, and with it the next image's answer. Update "
                    "it only if self.training."
                )
        if not is_repeatable:
            raise plugin.refusal(
                "in evaluation mode, it answers differently each time. Give F.dropout "
                "training=self.training, and draw other random numbers only if self.training."
            )
        raise plugin.refusal(
            "in evaluation mode, its answer for an image depends on the other images in the "
            "batch. Let BatchNorm track its statistics or use GroupNorm, give attention "
            "batch_first=True, and take no mean or softmax over the batch."
        )

    rebuilt = experiment.new_model(purpose="another model", fresh=True)
    remedy = " It must load its own state_dict."
    with _restored(rebuilt), plugin.wrap_errors("once saved and built again, it", remedy):
        load_weights(rebuilt, trained)
        if not _agree(logits, _predict(experiment, rebuilt, images[:3])):
            raise plugin.refusal(
                "once saved and built again it gives other answers, so its state_dict lacks "
                "something that is random or learnt. Keep layers in an nn.ModuleList or "
                "nn.ModuleDict, and other tensors in an nn.Parameter or a persistent buffer."
            )
    return reached


def _train_plugin(plugin: Plugin, experiment: Experiment, model: nn.Module) -> set[str]:
    size = _batch_size(experiment)
    remedy = " Try a batch-size and a server-batch-size of 2 or more." if size == 1 else ""
    with plugin.wrap_errors(f"in a training step on {size} image(s), it", remedy):
        output = model.train()(experiment.views.plain(_images(experiment, size)))
        if size > 1:
            shape = size, experiment.outputs
            require_logits(plugin, output, shape, " in training mode")
        if not as_logits(output).requires_grad:
            trained = [name for name, p in model.named_parameters() if p.requires_grad]
            raise plugin.refusal(
                "its logits have no gradient; remove any detach() or no_grad(). If they do not "
                f"depend on what is trained, such as {trained[0]}, name other parts in trainable."
            )
        return _train(experiment, model, Method())


def _try_method(experiment: Experiment, model: nn.Module) -> set[str]:
    """Train by a plug-in's method, if there is one. The run itself reports any error of it."""
    if is_plugin(experiment.settings.method):
        with contextlib.suppress(Exception):
            return _train(experiment, model, experiment.method)
    return set()


def _train(
    experiment: Experiment, model: nn.Module, method: Method, steps: int = STEPS
) -> set[str]:
    """Act as the server and one client, and return the parameters that got a gradient."""
    rng, classes = stream(0, "rehearsal"), experiment.outputs
    images, labels = _images(experiment, 2), torch.arange(2, device=experiment.device) % classes
    server = ServerHooks(method, MethodContext(model, classes, lambda: (images, labels)))
    client = ClientHooks(method, model, server.broadcast(server.initial_state()), {})
    objective = client.objective(LocalData(images, images, labels), experiment.views, rng)
    rate, size = min(experiment.settings.lr, LARGEST_RATE), _batch_size(experiment)
    recipe = experiment.recipe(steps=1, batch_size=size, lr=rate, needs_autograd=True)
    reached: set[str] = set()
    for _ in range(steps):  # singly, since a model may skip a layer in some steps
        client.train(objective, recipe, rng)
        reached |= {name for name, p in model.named_parameters() if p.grad is not None}
    return reached


def _require_sound(plugin: Plugin, initial: Weights, trained: Weights) -> None:
    """Refuse a model whose ``state_dict`` could not be averaged after training."""
    for name in sorted(initial.keys() | trained.keys()):
        if name not in initial or name not in trained or initial[name].shape != trained[name].shape:
            raise plugin.refusal(
                f"{name!r} in its state_dict appears or changes its shape in training. Give it "
                "its final shape in __init__, or register it with persistent=False."
            )
        if np.isfinite(initial[name]).all() and not np.isfinite(trained[name]).all():
            raise plugin.refusal(
                f"a few small steps on random images made {name!r} NaN or infinite. Look for a "
                "division by zero, a root or a logarithm of zero, or float16 weights."
            )


def _require_scores(plugin: Plugin, logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise plugin.refusal(
            "its logits are NaN or infinite. Look for a division by zero, or a root or a logarithm "
            "of a pixel: images are normalised, and so partly negative."
        )
    if (logits >= 0).all() and _agree(logits.sum(dim=1), logits.new_ones(len(logits))):
        raise plugin.refusal(
            "it returns probabilities, with which the loss would apply softmax twice and no "
            "pseudo-label would be confident. Remove its final softmax."
        )


def _predict(experiment: Experiment, model: nn.Module, images: Tensor, seed: int = 0) -> Tensor:
    with seeded_globals(stream(seed, "rehearsal")):
        return logits_of(model, images, experiment.views.plain).float()


def _agree(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 1e-4 * first.abs().max())


def _images(experiment: Experiment, count: int) -> Tensor:
    """Return noise, each image darker than the last."""
    noise = stream(0, "rehearsal").integers(256, size=(count, *experiment.dataset.shape))
    darkened = noise // np.arange(1, count + 1).reshape(-1, 1, 1, 1)
    return to_device(darkened.astype(np.uint8), experiment.device)


def _batch_size(experiment: Experiment) -> int:
    settings = experiment.settings
    return min(2, settings.batch_size, settings.server_batch_size or 2)


@contextlib.contextmanager
def _restored(model: nn.Module) -> Iterator[Weights]:
    """Undo the block's changes, since a plug-in's builds may all share one backbone."""
    initial = weights_of(model)
    try:
        yield initial
    finally:
        model.zero_grad()
        with contextlib.suppress(RuntimeError):  # a model that changed its shapes is refused
            load_weights(model, initial)
