"""A node's copy of the model: the shared weights that messages carry, and the frozen ones."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedflower.core.import_paths import is_plugin
from fedflower.core.memo import remembered
from fedflower.core.specs import name_of
from fedflower.data.dataset import AnyImages, Split
from fedflower.data.files.parallel import cores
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
from fedflower.learning.models.pretrained import timm_model
from fedflower.learning.models.trainable import frozen_names
from fedflower.learning.samples import Samples, samples_on
from fedflower.runs.checkpoints import Checkpoint, model_checksum

MOST_FEATURES = 8192  # for a method that works on them: a client then sends 270 MB
MOST_BATCHES = 16  # in a backbone at once, which bounds the memory
TEACHER_WEIGHTS, NEW_CLASSES = "fedflower-teacher.", "fedflower-new-classes"  # in a broadcast


@dataclass(frozen=True)
class InputPipeline:
    """From 8-bit images to logits: through the whole model, or from cached features to its head."""

    samples: Callable[[AnyImages], Samples]
    views: Views
    model: nn.Module


class _NoViews(Views):
    def plain(self, images: Tensor) -> Tensor:
        return images


class Learner:
    """The model, with an input pipeline for ``training`` and one for ``evaluation``.

    A client needs a timm model's weights only if some of them are not sent. A frozen backbone
    runs on this process's share of the cores, beside the other ``processes``.
    """

    def __init__(self, experiment: Experiment, *, is_client: bool, processes: int = 1) -> None:
        self._experiment, settings = experiment, experiment.settings
        torch.set_num_threads(settings.threads)
        all_are_sent = settings.send_frozen == "yes" or settings.trainable == "all"
        self._is_pretrained = not (is_client and all_are_sent)
        self.model = experiment.new_model(pretrained=self._is_pretrained)
        self.frozen = self._frozen_names()
        self._guarded = is_plugin(settings.model) or is_plugin(settings.method)
        self._sums = self._frozen_sums()
        self.training = self.evaluation = InputPipeline(
            lambda images: samples_on(images, experiment.device), experiment.views, self.model
        )
        features = self._features()
        self.feature_size = features.size if features else 0
        # The module with the shared weights. A head alone is quicker to walk for each message.
        self._shared = features.head if features else self.model
        if experiment.method.works_on_features:
            self._require_linear_head(features)
        # Set if clients train on features alone, and threads can compute those for all of them.
        self.shared_features: FrozenFeatures | None = None
        if features:
            is_threadsafe = experiment.device.type == "cpu" and not is_plugin(settings.model)
            threads = math.ceil(cores() / settings.threads / processes) if is_threadsafe else 1
            samples = functools.partial(features, threads=min(threads, MOST_BATCHES))
            self.evaluation = InputPipeline(samples, _NoViews((), (), False), features.head)
            is_same = name_of(settings.augment) == "none" and features.is_exact_in_training
            if experiment.method.works_on_features or (is_same and not is_plugin(settings.method)):
                self.training = self.evaluation
                self.shared_features = features if is_threadsafe else None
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
        return weights_of(self._shared, self.frozen, copy=copy)

    def load(self, weights: Weights) -> None:
        """Take the shared weights."""
        torch.set_num_threads(self._experiment.settings.threads)
        load_weights(self._shared, weights, self.frozen)

    @out_of_memory_advice()
    def evaluate(self, weights: Weights, split: Split) -> Evaluation:
        """Evaluate the model with these shared weights on labelled images."""
        self.load(weights)
        pipeline = self.evaluation
        samples = pipeline.samples(split.images)
        logits = logits_of(pipeline.model, samples, pipeline.views.plain)
        return evaluate(logits, to_device(split.labels, logits.device))

    def require_features(self, key: str, value: object) -> None:
        """Refuse a setting that works on a frozen backbone's features, if there are none."""
        if not self.feature_size:
            advice = (
                "it compares images by a frozen backbone's features. Use --preset photos, or "
                "another model with trainable = 'head' and send-frozen = 'no'."
            )
            raise setting_error(key, value, advice)

    @out_of_memory_advice()
    def features(self, images: AnyImages) -> Tensor:
        """Return the frozen backbone's output for 8-bit images."""
        return self.evaluation.samples(images)[:].float()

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

    def frozen_weights(self) -> Weights:
        """Return the frozen part, which may share the model's memory."""
        return weights_of(self.model, self.model.state_dict().keys() - self.frozen, copy=False)

    def shared_weights(self, checkpoint: Checkpoint) -> Weights:
        """Return a checkpoint's model without the frozen part, which must equal this node's."""
        if (checkpoint.frozen or self._digest_of(checkpoint.model)) != self.digest:
            advice = "its frozen part is not the one that the run was trained with. Restore the"
            raise setting_error(
                "model", self._experiment.settings.model, f"{advice} code and the files it loads."
            )
        return {name: array for name, array in checkpoint.model.items() if name not in self.frozen}

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the frozen part; empty if there is none."""
        key = self._experiment.backbone_key
        return remembered("digest", key, lambda: self._digest_of(self.frozen_weights()))

    def require_digest(self, digest: str) -> None:
        """Refuse to train on another frozen part than the cloud's."""
        if digest != self.digest:
            advice = "its frozen part here differs from the cloud's. Give both the same weights"
            settings = self._experiment.settings
            if not (settings.is_private or self._experiment.method.works_on_features):
                advice += ", or set send-frozen = 'yes'"
            raise setting_error("model", settings.model, f"{advice}.")

    def _digest_of(self, arrays: Weights) -> str:
        frozen = {name: arrays[name] for name in self.frozen & arrays.keys()}
        return model_checksum(frozen) if self.frozen else ""

    def _frozen_sums(self) -> dict[str, float]:
        state = self.model.state_dict() if self.frozen and self._guarded else {}
        return {
            name: state[name].nan_to_num(0, 0, 0).sum().nan_to_num().item()
            for name in self.frozen & state.keys()
        }

    def _features(self) -> FrozenFeatures | None:
        experiment, settings = self._experiment, self._experiment.settings
        data, views, backbone = experiment.dataset, experiment.views, experiment.backbone_key
        trained = {name for name, p in self.model.named_parameters() if p.requires_grad}
        if not self.frozen or self.model.state_dict().keys() - self.frozen - trained:
            return None
        timm = timm_model(settings.model)
        fold = timm.fold if timm and experiment.device.type == "cpu" else None
        features = remembered(
            "features",
            backbone and (backbone, settings.augment, settings.threads, data.mean, data.std),
            lambda: FrozenFeatures.of(
                self.model, experiment.outputs, views.plain, data.shape, fold
            ),
        )
        return features and features.with_head_of(self.model)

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
