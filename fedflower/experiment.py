"""Settings turned into the things that they name. The server and every client build the same."""

import functools

import torch
from torch import nn

from fedflower import parts
from fedflower.data.catalogue import load_dataset
from fedflower.data.holdings import share_out
from fedflower.errors import wrong
from fedflower.learning.augment.views import AUGMENTATIONS
from fedflower.learning.devices import pick_device
from fedflower.learning.methods import METHODS
from fedflower.learning.models import MODELS
from fedflower.learning.schedules import SCHEDULES
from fedflower.learning.training import Recipe
from fedflower.seeds import stream
from fedflower.settings import Settings


class Experiment:
    """The data, who holds it, and how it is learnt. Building one checks those settings."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = pick_device(settings.device)
        self.method = parts.build("method", settings.method, METHODS)
        self.schedule = parts.build("lr-schedule", settings.lr_schedule, SCHEDULES, settings.rounds)
        self._require_labels()
        self.dataset = data = load_dataset(settings.dataset, settings.data_dir)
        self.views = parts.build(
            "augment", settings.augment, AUGMENTATIONS, data.mean, data.std, data.mirror
        )
        self.holdings = share_out(
            data,
            clients=settings.clients,
            edges=settings.edges,
            num_labels=settings.num_labels,
            partition=settings.partition,
            fraction_validation=settings.fraction_validation,
            seed=settings.seed,
        )
        self.scoring = self.holdings.scoring_split(data)
        self.recipe = functools.partial(
            Recipe,
            batch_size=settings.batch_size,
            lr=settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
        )

    def new_model(self) -> nn.Module:
        """Return the seed's initial model, on the device."""
        # Drawn on the CPU, so that every device starts from the same weights.
        torch.manual_seed(int(stream(self.settings.seed, "model").integers(2**63)))
        shape, classes = self.dataset.shape, len(self.dataset.classes)
        model = parts.build("model", self.settings.model, MODELS, shape, classes)
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    def _require_labels(self) -> None:
        settings = self.settings
        if self.method.clients_have_all_labels:
            return
        if not settings.num_labels:
            advice = f"{settings.method} learns the classes from labels; give one or more for each."
            raise wrong("num-labels", 0, advice)
        if not (settings.server_steps or settings.pretrain_steps):
            advice = "with pretrain-steps = 0 too, no label is ever used; raise one of them."
            raise wrong("server-steps", 0, advice)
