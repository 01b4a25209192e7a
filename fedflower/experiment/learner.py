"""A node's copy of the model: the shared weights that messages carry, and the frozen ones."""

import copy
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedflower.core.import_paths import is_plugin
from fedflower.core.specs import name_of
from fedflower.data.dataset import AnyImages, Split
from fedflower.errors import RunError, setting_error
from fedflower.experiment.components import Experiment
from fedflower.experiment.rehearsal import unstable_tensors
from fedflower.learning.augment.views import Views
from fedflower.learning.devices import (
    Weights,
    load_weights,
    out_of_memory_advice,
    to_device,
    weights_of,
)
from fedflower.learning.evaluation import Evaluation, evaluate, logits_of
from fedflower.learning.features import FrozenFeatures
from fedflower.learning.kept_classes import KEPT_CLASSES, TEACHER, Teacher
from fedflower.learning.models.trainable import frozen_names
from fedflower.learning.samples import Samples, samples_on

MOST_FEATURES = 8192  # for a method that works on them: a client then sends 270 MB
TEACHER_WEIGHTS, NEW_CLASSES = "fedflower-teacher.", "fedflower-new-classes"  # in a broadcast


@dataclass(frozen=True)
class InputPipeline:
    """From 8-bit images to logits: through the whole model, or from cached features to its head.

    ``samples`` takes the images, and how many threads it may use.
    """

    samples: Callable[[AnyImages, int], Samples]
    views: Views
    model: nn.Module


class _NoViews(Views):
    def plain(self, images: Tensor) -> Tensor:
        return images


class Learner:
    """The model, with an input pipeline for ``training`` and one for ``evaluation``.

    A client needs a timm model's weights only if some of them are not sent.
    """

    def __init__(self, experiment: Experiment, *, is_client: bool) -> None:
        self._experiment, settings = experiment, experiment.settings
        torch.set_num_threads(settings.threads)
        all_are_sent = settings.send_frozen == "yes" or settings.trainable == "all"
        self._is_pretrained = not (is_client and all_are_sent)
        self.model = experiment.new_model(pretrained=self._is_pretrained)
        self.frozen = self._frozen_names()
        self._guarded = is_plugin(settings.model) or is_plugin(settings.method)
        self._sums = self._frozen_sums()
        self.training = self.evaluation = InputPipeline(
            lambda images, _: samples_on(images, experiment.device), experiment.views, self.model
        )
        features = self._features()
        if experiment.method.works_on_features:
            self._require_linear_head(features)
        if features:
            self.evaluation = InputPipeline(features, _NoViews((), (), False), features.head)
            is_same = name_of(settings.augment) == "none" and features.is_exact_in_training
            if experiment.method.works_on_features or (is_same and not is_plugin(settings.method)):
                self.training = self.evaluation
        setattr(self.training.model, KEPT_CLASSES, experiment.kept_classes)
        self.teacher: Weights = {}  # what the server broadcasts, so that clients keep those classes
        can_distil = not (is_plugin(settings.method) or experiment.method.works_on_features)
        if experiment.start and experiment.kept_classes and can_distil and not is_client:
            new = np.isin(experiment.dataset.classes, experiment.start.taken["new_classes"])
            self.teacher = {TEACHER_WEIGHTS + name: x for name, x in self.weights().items()}
            self.teacher[NEW_CLASSES] = new.astype(np.float32)
            self.take_teacher(self.teacher)

    def take_teacher(self, broadcast: Weights) -> Weights:
        """Distil from any teacher in a broadcast from now on, and return the method's part."""
        if NEW_CLASSES not in broadcast:
            return broadcast
        student, weights, rest = self.training.model, {}, {}
        for name, array in broadcast.items():
            if name.startswith(TEACHER_WEIGHTS):
                weights[name.removeprefix(TEACHER_WEIGHTS)] = torch.tensor(array)
            else:
                rest[name] = array
        is_new = torch.tensor(rest.pop(NEW_CLASSES) > 0, device=self._experiment.device)
        if earlier := getattr(student, TEACHER, None):
            model = earlier.model
        elif student is self.model:
            model = self._experiment.new_model(pretrained=self._is_pretrained)
        else:  # a head on cached features
            model = copy.deepcopy(student)
        model.load_state_dict(weights, strict=False)
        setattr(student, TEACHER, Teacher(model.eval(), is_new))
        return rest

    def weights(self, *, copy: bool = True) -> Weights:
        """Return the shared weights. Without ``copy``, they may share the model's memory."""
        for name, total in self._frozen_sums().items():
            if total != self._sums[name]:
                raise RunError(
                    f"a plug-in changed the frozen tensor {name!r}, which is never sent. Leave "
                    "it as it is, or start a run with send-frozen = 'yes'."
                )
        return weights_of(self.model, self.frozen, copy=copy)

    def load(self, weights: Weights) -> None:
        """Take the shared weights."""
        torch.set_num_threads(self._experiment.settings.threads)
        load_weights(self.model, weights, self.frozen)

    @out_of_memory_advice()
    def evaluate(self, weights: Weights, split: Split, threads: int = 1) -> Evaluation:
        """Evaluate the model with these shared weights on labelled images."""
        self.load(weights)
        pipeline = self.evaluation
        samples = pipeline.samples(split.images, threads)
        logits = logits_of(pipeline.model, samples, pipeline.views.plain)
        return evaluate(logits, to_device(split.labels, logits.device))

    def whole(self, weights: Weights) -> Weights:
        """Return the shared weights, together with the frozen ones."""
        if not self.frozen:
            return weights
        return {
            name: np.asarray(tensor.cpu().numpy(), order="C")
            if name in self.frozen
            else weights[name]
            for name, tensor in self.model.state_dict().items()
        }

    def shared_weights(self, whole: Weights) -> Weights:
        """Return a whole model without its frozen part, which must equal this node's."""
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
            settings = self._experiment.settings
            if not (settings.is_private or self._experiment.method.works_on_features):
                advice += ", or set send-frozen = 'yes'"
            raise setting_error("model", settings.model, f"{advice}.")

    def _digest_of(self, arrays: Weights) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.frozen & arrays.keys()):
            digest.update(name.encode() + arrays[name].tobytes())
        return digest.hexdigest() if self.frozen else ""

    def _frozen_sums(self) -> dict[str, float]:
        state = self.model.state_dict() if self.frozen and self._guarded else {}
        return {
            name: state[name].nan_to_num(0, 0, 0).sum().nan_to_num().item()
            for name in self.frozen & state.keys()
        }

    def _features(self) -> FrozenFeatures | None:
        data, views = self._experiment.dataset, self._experiment.views
        trained = {name for name, p in self.model.named_parameters() if p.requires_grad}
        if not self.frozen or self.model.state_dict().keys() - self.frozen - trained:
            return None
        return FrozenFeatures.of(self.model, len(data.classes), views.plain, data.shape)

    def _frozen_names(self) -> set[str]:
        """Return the tensors that no message holds. An attention mask's -inf never could be."""
        settings = self._experiment.settings
        frozen = set() if settings.send_frozen == "yes" else frozen_names(self.model)
        if not is_plugin(settings.model):
            return frozen
        state = self.model.state_dict(keep_vars=True)
        infinite = {name for name, tensor in state.items() if not tensor.isfinite().all()}
        frozen |= {name for name in infinite if not state[name].requires_grad}
        if frozen:
            frozen -= unstable_tensors(self._experiment, self.model)
        if infinite - frozen:
            advice = (
                f"{min(infinite - frozen)!r} holds NaN or infinity and changes in training, so it "
                "cannot be averaged. Start it at a finite value, or keep it out of the state_dict."
            )
            raise setting_error("model", settings.model, advice)
        return frozen

    def _require_linear_head(self, features: FrozenFeatures | None) -> None:
        settings = self._experiment.settings
        if not (features and features.has_bias):
            advice = (
                "it fits a linear head to a frozen backbone. Use a pretrained model that ends in "
                "a linear layer with a bias, with trainable = 'head' and send-frozen = 'no'."
            )
            raise setting_error("method", settings.method, advice)
        if features.size > MOST_FEATURES and not self._experiment.saved_model:
            advice = (
                f"it needs the covariance of the head's {features.size:,} inputs, and the limit is "
                f"{MOST_FEATURES:,}. Use a model with fewer, or another method."
            )
            raise setting_error("method", settings.method, advice)
