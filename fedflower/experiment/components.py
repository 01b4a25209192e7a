"""The components that the settings name, built alike by the server and every client."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import nn

from fedflower.config import defaults
from fedflower.config.privacy import image_privacy_of
from fedflower.config.settings import Settings
from fedflower.core.import_paths import is_plugin
from fedflower.core.memo import remembered
from fedflower.core.seeds import seeded_globals, stream
from fedflower.core.specs import name_of, steps_of
from fedflower.data.dataset import UNLABELLED, Dataset, Indices
from fedflower.data.files.walk import identity_of
from fedflower.data.partition.indices import Partition
from fedflower.errors import setting_error
from fedflower.experiment.allocation import allocate
from fedflower.experiment.warm_start import WarmStart
from fedflower.faults.attacks import backdoor_in, flips_labels, relabelling
from fedflower.faults.placement import attackers
from fedflower.learning.augment.plugins import build_views
from fedflower.learning.devices import Weights, pick_device
from fedflower.learning.models import build_model, check_model, load_saved
from fedflower.learning.models.plugins import LoadedWeights, loaded_weights
from fedflower.learning.models.pretrained import NO_WEIGHTS, timm_model
from fedflower.learning.models.trainable import frozen_names, set_trainable
from fedflower.learning.optimizers import build_optimizer
from fedflower.learning.schedules import build_schedule
from fedflower.learning.training import Recipe
from fedflower.methods import build_method, with_image_privacy
from fedflower.runs.deployment import Deployment
from fedflower.runs.graph import GRAPH, write_graph
from fedflower.runs.weights import weights_to_resume

Allocate = Callable[[Settings], tuple[Settings, Dataset, Partition]]


class Experiment:
    """A run's data, partition, method and model. Building one validates their settings.

    ``saved_model`` is the folder of a run that is resumed. It spares a timm model its source.
    """

    def __init__(
        self, given: Settings, allocate: Allocate = allocate, saved_model: Path | None = None
    ) -> None:
        self.saved_model = saved_model
        self.start = WarmStart(given.init) if given.init else None
        given = self.start.settings(given) if self.start else given
        # What needs no data is checked first, since data may take a download or a decode.
        self.device = pick_device(given.device)
        self.method = build_method(given.method)
        if private := image_privacy_of(given):
            self.method = with_image_privacy(self.method, private.deviation, given.rounds)
        if is_plugin(given.method) and flips_labels(given.attack) and self.method.uses_unlabelled:
            advice = "the method makes its own pseudo-labels, which cannot be flipped from here."
            raise setting_error("attack", given.attack, advice)
        build_optimizer(given.optimizer)
        self._schedule = build_schedule(given.lr_schedule, given.warmup_rounds, given.rounds)
        check_model(given.model)
        self._timm, views = timm_model(given.model), build_views(given.augment)

        self.settings, self.dataset, self.partition = allocate(given)
        if self._timm:
            mean, std = self._timm.moments(self.dataset.shape[0])
            self.dataset = dataclasses.replace(self.dataset, mean=mean, std=std)
        self.kept_classes = 0  # how many of the last classes come from init, and not from the data
        if self.start:
            self.dataset = self.start.continued(self.dataset, self.settings)
            self.kept_classes = len(self.start.kept_classes)
        settings, data = self.settings, self.dataset
        self.only_proposes = bool(settings.suggest) and not (
            len(data.classes) > 1 and (settings.num_labels or self.method.supervised)
        )
        self.outputs = max(len(data.classes), 2)  # of the head
        if "lr" not in given.given and self._fine_tunes():
            self.settings = settings.with_defaults(defaults.for_fine_tuning(given.given))
        settings = self.settings
        self._require_labels()
        self.sizes: Sequence[int | None] = [len(held) for held in self.partition.clients]
        self.deployment: Deployment | None = None
        self.attackers = attackers(settings, self.partition.edge)
        self.relabel = relabelling(settings.attack, len(data.classes))
        self.backdoor = backdoor_in(settings.attack)
        if self.backdoor and self.backdoor.target >= len(data.classes):
            advice = f"target is the number of a class, from 0 to {len(data.classes) - 1}."
            raise setting_error("attack", settings.attack, advice)
        self.clients_train = self.only_proposes or (
            self.method.uses_unlabelled or self.method.supervised or settings.labels_at != "server"
        )
        self.views = views(data)
        self.evaluation_split = self.partition.evaluation_split(data)
        self.recipe = functools.partial(
            Recipe,
            batch_size=settings.batch_size,
            lr=settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
            precision=settings.precision,
            optimizer=build_optimizer(settings.optimizer),
            classes=self.outputs,
            needs_autograd=is_plugin(settings.optimizer),  # it may put hooks on the gradients
        )

    @functools.cached_property
    def evaluation_shares(self) -> list[Indices]:
        """Each client's share of the split that the model is evaluated on."""
        return self.partition.evaluation_shares(self.dataset, self.settings.seed)

    def register(self, deployment: Deployment) -> None:
        """Take the sizes and edges that deployed clients state, in place of the planned ones."""
        self.deployment, edge = deployment, self.partition.edge.copy()
        sizes: list[int | None] = [None] * len(edge)
        for client in (each for each in deployment.members if each.id < len(edge)):
            sizes[client.id] = client.size
            edge[client.id] = edge[client.id] if client.edge is None else client.edge
        self.sizes, self.partition = sizes, dataclasses.replace(self.partition, edge=edge)

    def samples_of(self, client_id: int) -> tuple[Indices, Indices]:
        """Return a client's unlabelled samples, and those whose labels it is meant to have."""
        held = self.partition.clients[client_id]
        if self.method.supervised:
            known = self.dataset.train.labels[held] != UNLABELLED
        else:
            known = np.isin(held, self.partition.labelled)
        return held[~known], held[known]

    def new_model(
        self, *, pretrained: bool = True, purpose: str = "model", fresh: bool = False
    ) -> nn.Module:
        """Return the initial model on the device, frozen as ``trainable`` says.

        A ``fresh`` one takes nothing from ``init``.
        """
        key = self.backbone_key if pretrained and purpose == "model" else None
        model = remembered("model", key, lambda: self._built(pretrained, purpose, fresh))
        if key:  # a copy with a head of its own
            tensors = model.state_dict(keep_vars=True)
            model = copy.deepcopy(model, {id(tensors[n]): tensors[n] for n in frozen_names(model)})
        if pretrained and self._has_seedless_backbone:
            with seeded_globals(stream(self.settings.seed, f"{purpose}'s head")):
                cast(nn.Linear, model.head).reset_parameters()
        return model

    @functools.cached_property
    def backbone_key(self) -> Hashable:
        """All that decides a frozen backbone, if the models in a process can share it."""
        settings, data = self.settings, self.dataset
        is_frozen = settings.trainable == "head" and settings.send_frozen == "no"
        if not (self._timm and is_frozen) or self.start or self.saved_model:
            return None
        if is_plugin(settings.method) or is_plugin(settings.optimizer):  # they may write to it
            return None
        file = self._timm.weights and identity_of(Path(self._timm.weights), Path())
        seed = None if self._has_seedless_backbone else settings.seed
        classes = self.outputs
        return settings.model, file, seed, settings.image_size, data.shape, classes, self.device

    @property
    def _has_seedless_backbone(self) -> bool:
        """Whether all that the seed decides of a new model is a plain linear ``head``."""
        is_loaded = self._timm and self._timm.blocks and self._timm.weights != NO_WEIGHTS
        return bool(is_loaded and self.settings.trainable == "head" and not self.start)

    def _built(self, pretrained: bool, purpose: str, fresh: bool) -> nn.Module:
        settings, data, start = self.settings, self.dataset, None if fresh else self.start
        pretrained = pretrained and not start
        rng, saved = stream(settings.seed, purpose), self._saved_weights() if pretrained else None
        with seeded_globals(rng):
            torch.manual_seed(int(rng.integers(2**63)))
            model = build_model(
                *(settings.model, data.shape, self.outputs, self.device),
                image_size=settings.image_size,
                pretrained=pretrained and not saved,
            )
        set_trainable(model, settings.trainable, self.outputs)
        if start:
            start.load_into(model, settings, data.classes)
        if saved:
            load_saved(model, settings.model, saved, self.saved_model)
        return model

    def _fine_tunes(self) -> bool:
        """Tell whether the run trains pretrained weights, and not only a head or adapters."""
        if set(map(name_of, steps_of(self.settings.trainable))) <= {"head", "lora"}:
            return False
        if self.start and not self.start.has_settings:
            return True
        if self._timm:
            return self._timm.weights != NO_WEIGHTS
        if not is_plugin(self.settings.model):
            return False
        loaded = self._loaded_weights
        return loaded.trained > loaded.drawn

    @functools.cached_property
    def _loaded_weights(self) -> LoadedWeights:
        return loaded_weights(lambda purpose: self.new_model(purpose=purpose, fresh=True))

    def save_graph(self, folder: Path) -> str | None:
        """Save the graph of a plug-in that loads weights, or return why that is not possible."""
        if not is_plugin(self.settings.model) or (folder / GRAPH).exists():
            return None
        if not self._loaded_weights.any:
            return None
        return write_graph(self.new_model(fresh=True).cpu(), self.dataset.shape, folder)

    def _saved_weights(self) -> Weights | None:
        return weights_to_resume(self.saved_model) if self._timm and self.saved_model else None

    def rate(self, server_round: int, sub_round: int, sub_rounds: int) -> Callable[[float], float]:
        """Return the schedule within one of the ``sub_rounds`` of a cloud round."""
        return lambda done: self._schedule(server_round - 1 + (sub_round - 1 + done) / sub_rounds)

    def _require_labels(self) -> None:
        settings = self.settings
        if self.method.supervised or self.only_proposes:
            return
        if not settings.num_labels:
            advice = f"{settings.method} learns the classes from labels; give one or more for each."
            raise setting_error("num-labels", 0, advice)
        server_trains = settings.server_steps or settings.server_epochs or settings.pretrain_steps
        if settings.labels_at == "server" and not (server_trains or self.method.works_on_features):
            advice = "with pretrain-steps = 0 too, no label is ever used; raise one of them."
            raise setting_error("server-steps", 0, advice)
