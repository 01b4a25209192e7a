"""A node's own copy of the model: the part that travels, and the frozen part that stays."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedflower.core.import_paths import is_plugin
from fedflower.core.seeds import stream
from fedflower.data.dataset import AnyImages
from fedflower.errors import RunError, setting_error
from fedflower.experiment.components import Experiment
from fedflower.learning.augment.views import Views
from fedflower.learning.devices import Weights, load_weights, to_device, weights_of
from fedflower.learning.features import FrozenFeatures
from fedflower.learning.models.trainable import frozen_names
from fedflower.learning.samples import Samples, samples_on
from fedflower.methods.base import LocalData, Method
from fedflower.methods.hooks import ClientHooks


@dataclass(frozen=True)
class InputPipeline:
    """From 8-bit images to logits: through the whole model, or from kept features to its head.

    ``samples`` takes the images, and how many threads it may use.
    """

    samples: Callable[[AnyImages, int], Samples]
    views: Views
    model: nn.Module


class _AsTheyAre(Views):
    def plain(self, images: Tensor) -> Tensor:
        return images


class Learner:
    """The model, with a pipeline for ``training`` and one for ``evaluation``.

    A client needs a timm model's weights only if some of them do not travel.
    """

    def __init__(self, experiment: Experiment, *, is_client: bool) -> None:
        self._experiment, settings = experiment, experiment.settings
        torch.set_num_threads(settings.threads)
        all_travels = settings.send_frozen == "yes" or settings.trainable == "all"
        self.model = experiment.new_model(pretrained=not (is_client and all_travels))
        self.frozen = set() if settings.send_frozen == "yes" else frozen_names(self.model)
        if self.frozen and is_plugin(settings.model):
            self.frozen -= self._not_really_frozen()
        self._guarded = is_plugin(settings.model) or is_plugin(settings.method)
        self._sums = self._frozen_sums()
        self.training = self.evaluation = InputPipeline(
            lambda images, _: samples_on(images, experiment.device), experiment.views, self.model
        )
        if features := self._features():
            self.evaluation = InputPipeline(features, _AsTheyAre((), (), False), features.head)
            is_same = type(experiment.views) is Views and features.stands_in_training
            if experiment.method.works_on_features or (is_same and not is_plugin(settings.method)):
                self.training = self.evaluation
        if experiment.method.works_on_features and not (features and features.has_bias):
            advice = "it fits a linear head to a frozen backbone; use a pretrained model that ends"
            advice += " in a linear layer with a bias, and trainable = 'head'."
            raise setting_error("method", settings.method, advice)

    def weights(self, *, copy: bool = True) -> Weights:
        """Return the arrays that travel. Without ``copy``, they may share the model's memory."""
        for name, total in self._frozen_sums().items():
            if total != self._sums[name]:
                raise RunError(
                    f"a plug-in changed the frozen tensor {name!r}, which does not travel. Leave "
                    "it as it is, or start a run with send-frozen = 'yes'."
                )
        return weights_of(self.model, self.frozen, copy=copy)

    def load(self, weights: Weights) -> None:
        """Take the arrays that travel."""
        torch.set_num_threads(self._experiment.settings.threads)
        load_weights(self.model, weights, self.frozen)

    def whole(self, weights: Weights) -> Weights:
        """Return the arrays that travel, together with the frozen ones."""
        if not self.frozen:
            return weights
        return {
            name: np.asarray(tensor.cpu().numpy(), order="C")
            if name in self.frozen
            else weights[name]
            for name, tensor in self.model.state_dict().items()
        }

    def shared_weights(self, whole: Weights) -> Weights:
        """Return a whole model without its frozen arrays, which must be this node's."""
        if self._digest_of(whole) != self.digest:
            advice = "its frozen part is not the one that the run was trained with. Restore the"
            raise setting_error(
                "model", self._experiment.settings.model, f"{advice} code and the files it loads."
            )
        return {name: array for name, array in whole.items() if name not in self.frozen}

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the frozen part; empty if there is none."""
        state = self.model.state_dict()
        return self._digest_of({name: state[name].cpu().numpy() for name in self.frozen})

    def require_digest(self, digest: str) -> None:
        """Refuse to train on another frozen part than the cloud's."""
        if digest != self.digest:
            advice = "its frozen part here differs from the cloud's. Give both the same weights"
            raise setting_error(
                "model", self._experiment.settings.model, f"{advice}, or set send-frozen = 'yes'."
            )

    def _digest_of(self, arrays: Weights) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.frozen & arrays.keys()):
            digest.update(name.encode() + arrays[name].tobytes())
        return digest.hexdigest() if self.frozen else ""

    def _frozen_sums(self) -> dict[str, float]:
        state = self.model.state_dict() if self.frozen and self._guarded else {}
        return {name: state[name].sum().nan_to_num().item() for name in self.frozen & state.keys()}

    def _features(self) -> FrozenFeatures | None:
        data, views = self._experiment.dataset, self._experiment.views
        trained = {name for name, p in self.model.named_parameters() if p.requires_grad}
        if not self.frozen or self.model.state_dict().keys() - self.frozen - trained:
            return None
        return FrozenFeatures.of(self.model, len(data.classes), views.plain, data.shape)

    def _not_really_frozen(self) -> set[str]:
        """Return what a second build and a few steps change, such as an averaged teacher."""
        experiment, rng = self._experiment, stream(0, "trial")
        trial, device = experiment.new_model(), experiment.device
        images = to_device(
            rng.integers(256, size=(2, *experiment.dataset.shape), dtype="B"), device
        )
        data = LocalData(images, images, torch.arange(2, device=device))
        method = experiment.method if is_plugin(experiment.settings.method) else Method()
        with contextlib.suppress(Exception):  # the run itself reports it, with its cause
            hooks = ClientHooks(method, trial, {}, {})
            objective = hooks.objective(data, experiment.views, rng)
            hooks.train(objective, experiment.recipe(steps=3, batch_size=2), rng)
        ours, theirs = self.model.state_dict(), trial.state_dict()
        return {name for name in self.frozen if not torch.equal(ours[name], theirs[name])}
