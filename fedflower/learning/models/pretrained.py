"""timm's classifiers, with pretrained weights from the Hugging Face hub or from a file.

timm takes seconds to import, so only a run that names it does.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.core import registry
from fedflower.core.plugins import described
from fedflower.core.specs import name_of
from fedflower.data.dataset import Shape
from fedflower.errors import nearest
from fedflower.learning.evaluation import SEEN_PIXELS
from fedflower.learning.models.folded_vit import fold_blocks
from fedflower.learning.models.weight_files import prefixes_of, read_tensors, without_prefix

TIMM, NO_WEIGHTS = "timm", "none"
Moments = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True, kw_only=True)
class Timm:
    """A model that timm's registry lists. With ``blocks``, its head also sees those blocks.

    ``prefix`` chooses among several models in the file of ``weights``.
    """

    name: str
    weights: str | None = None
    prefix: str | None = None
    blocks: tuple[int, ...] = ()

    @functools.cached_property
    def _config(self) -> Any:
        import timm

        # timm would take these for a repository or a folder, and load what it finds there.
        if any(sign in self.name for sign in ":/\\") or not timm.is_model(self.name):
            hint = nearest(self.name.partition(".")[0], timm.list_models())
            raise ValueError(f"timm's registry lists no model {self.name!r}.{hint}")
        try:
            return timm.models.get_pretrained_cfg(self.name, allow_unregistered=False)
        except RuntimeError:
            known = ", ".join(timm.list_pretrained(f"{self.name.partition('.')[0]}.*")) or "none"
            raise ValueError(f"timm has no weights of that name; it has {known}.") from None

    def __post_init__(self) -> None:
        _ = self._config

    @property
    def side(self) -> int:
        """The side of the images that the model was trained on."""
        return int(max(self._config.input_size[1:]))

    def moments(self, channels: int) -> Moments:
        """Return the mean and deviation that the model expects, for so many channels."""
        mean, std = tuple(self._config.mean), tuple(self._config.std)
        if len(mean) == channels:
            return mean, std
        return (sum(mean) / len(mean),) * channels, (sum(std) / len(std),) * channels

    def build(self, shape: Shape, classes: int, side: int | None, pretrained: bool) -> nn.Module:
        """Return the model for images of this shape, which it resizes to any ``side``."""
        side = side or self.side
        options: dict[str, Any] = {"num_classes": 0 if self.blocks else classes}
        if self._config.fixed_input_size and side != self.side:
            options["img_size"] = side
        pretrained = pretrained and self.weights != NO_WEIGHTS
        if pretrained and self.weights:
            model = self._from_file(self.weights, options)
        else:
            model = self._downloaded(options) if pretrained else self._blank(options)
        wanted = self.moments(len(self._config.mean))
        fit = functools.partial(_fitted, side, self.moments(shape[0]), wanted)
        try:
            with torch.no_grad():
                [probe] = fit(model, (torch.zeros(2, *shape),))
                model = _WithBlocks(model, self.blocks, probe, classes) if self.blocks else model
                model.eval()(probe)
        except Exception as error:
            remedy = f"Check blocks, and try image-size = {self.side}."
            remedy = remedy if self.blocks else f"Try image-size = {self.side}."
            raise ValueError(f"at {side} pixels it raised {described(error)}. {remedy}") from error
        model.register_forward_pre_hook(fit)
        setattr(model, SEEN_PIXELS, side * side)
        return model.train()

    def fold(self, model: nn.Module) -> None:
        """Speed up a frozen copy of a model that ``build`` has made."""
        fold_blocks(model.backbone if self.blocks else model, self.blocks)

    def _blank(self, options: dict[str, Any]) -> nn.Module:
        import timm

        try:
            return timm.create_model(self.name, **options)
        except Exception as error:
            cause = described(error)[:200]
            raise ValueError(f"timm raised {cause}. Try image-size = {self.side}.") from error

    def _loaded(self, options: dict[str, Any], **source: object) -> nn.Module:
        import timm

        return timm.create_model(
            self.name, pretrained=True, pretrained_cfg_overlay=source, **options
        )

    def _downloaded(self, options: dict[str, Any]) -> nn.Module:
        if not self._config.has_weights:
            raise ValueError("timm has no weights for it; add weights=FILE, or weights=none.")
        try:
            file = self._cached_file()
            return self._loaded(options, file=file) if file else self._loaded(options)
        except Exception as error:
            self._blank(options)  # which raises if the size is at fault
            raise ValueError(
                f"its weights could not be downloaded ({type(error).__name__}). On a machine with "
                f"a network, fetch {self._address}, and add weights=FILE."
            ) from error

    def _from_file(self, file: str, options: dict[str, Any]) -> nn.Module:
        if not Path(file).is_file():
            raise ValueError(f"there is no file {file}.")
        with torch.random.fork_rng(devices=[]):
            blank = self._blank(options)
        weights = {} if file.endswith(".npz") else self._weights_in(file, blank)  # that is JAX's
        try:
            model = self._loaded(options, file=file, state_dict=weights)
        except Exception as error:
            fault: str | None = described(error)[:200]
        else:
            fault = _misfit(model, blank, weights)
        if fault:
            raise ValueError(
                f"{file} does not hold the weights of {self.name} ({fault}). Name the model that "
                "it was saved from."
            )
        return model

    def _weights_in(self, file: str, blank: nn.Module) -> dict[str, Tensor]:
        if not (weights := read_tensors(file)):
            raise ValueError(f"{file} holds no tensors; name a file with the model's state_dict.")
        found = prefixes_of(weights, blank.state_dict().keys())
        choices = " or ".join(f"prefix={each}" for each in found)
        if self.prefix is None and len(found) > 1:
            raise ValueError(f"{file} holds the model more than once; add {choices}")
        prefix = found[0] if self.prefix is None else f"{self.prefix.rstrip('.')}.".lstrip(".")
        if not (weights := without_prefix(weights, prefix)):
            raise ValueError(f"no name in {file} begins with {prefix!r}; add {choices}")
        return weights

    @property
    def _address(self) -> str:
        if hub := self._config.hf_hub_id:
            return f"https://huggingface.co/{hub}/resolve/main/{self._file_name}"
        return str(self._config.url)

    @property
    def _file_name(self) -> str:
        return str(self._config.hf_hub_filename or "model.safetensors")

    def _cached_file(self) -> str | None:
        """Return the hub's file if it is here already, so that nobody asks the network again."""
        from huggingface_hub import try_to_load_from_cache

        hub = self._config.hf_hub_id
        file = hub and try_to_load_from_cache(hub, self._file_name)
        return file if isinstance(file, str) and not self._config.custom_load else None


def timm_model(spec: str) -> Timm | None:
    """Return the timm model that the setting ``model`` names, if it names one."""
    return registry.build("model", spec, {TIMM: Timm}) if name_of(spec) == TIMM else None


class _WithBlocks(nn.Module):
    """A linear head on the final features, and on the mean output of some blocks.

    A backbone's last layers suit the photographs that it was trained on. Its middle ones keep
    the colours and textures that tell other images apart. Each part gets the same length.
    """

    def __init__(self, backbone: Any, blocks: tuple[int, ...], probe: Tensor, classes: int) -> None:
        super().__init__()
        self.backbone, self._blocks = backbone.eval(), list(blocks)
        self.head = nn.Linear(self._features(probe).shape[1], classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self._features(images))
        return logits

    def _features(self, images: Tensor) -> Tensor:
        last, maps = self.backbone.forward_intermediates(images, indices=self._blocks, norm=True)
        parts = [each.mean(dim=(2, 3)) for each in maps]
        parts.append(self.backbone.forward_head(last, pre_logits=True))
        return torch.cat([functional.normalize(part, dim=1) for part in parts], dim=1)


def _misfit(model: Any, blank: nn.Module, weights: dict[str, Tensor]) -> str | None:
    """Name a tensor outside the head that the file lacks or has to spare, which timm lets pass."""
    heads = model.pretrained_cfg["classifier"]
    heads = (heads,) if isinstance(heads, str) else tuple(heads)
    for (name, p), initial in zip(model.named_parameters(), blank.parameters(), strict=True):
        is_random = p.ndim > 1 and p.min() < p.max() and torch.equal(p, initial)
        if is_random and not name.startswith(heads):
            return f"it lacks {name}"
    names = [name for name in model.state_dict() if not name.startswith(heads)]
    for name in names:
        layer, _, kind = name.rpartition(".")
        if kind == "running_var" and f"{layer}.weight" in weights and name not in weights:
            return f"it lacks {name}"
    # A deeper model of the same family has all these names, and more numbered blocks.
    layers, patterns = set(map(_layer_of, names)), {re.sub(r"\d+", "#", name) for name in names}
    if weights.keys() >= set(names):
        for name in weights:
            if _layer_of(name) not in layers and re.sub(r"\d+", "#", name) in patterns:
                return f"it also has {name}"
    return None


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _fitted(
    side: int, given: Moments, wanted: Moments, _model: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor]:
    """Bring a named set's small images to the model's size, and grey ones to its channels."""
    [images] = inputs
    if images.shape[2:] != (side, side):
        images = functional.interpolate(images, (side, side), mode="bilinear", antialias=True)
    if images.shape[1] != len(wanted[0]):
        grey = images.mean(dim=1, keepdim=True) * given[1][0] + given[0][0]
        mean, std = images.new_tensor(wanted).view(2, -1, 1, 1)
        images = (grey - mean) / std
    return (images,)
