"""Finding a model's weights in a file that somebody's training script has saved."""

import argparse
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor

T = TypeVar("T")
# Those of a checkpoint's dict, of Lightning, of torch.compile and of DataParallel.
USUAL_WRAPPERS = ("state_dict.", "model.", "_orig_mod.", "module.")


def read_tensors(file: str) -> dict[str, Tensor]:
    """Return a file's tensors, without running any code in it. Nested dicts become prefixes."""
    try:
        if file.endswith(".safetensors"):
            return safetensors.torch.load_file(file)
        with torch.serialization.safe_globals([argparse.Namespace]):  # a script's options
            saved = torch.load(file, map_location="cpu", weights_only=True)
        # timm's training script saves the average of the weights beside the last ones.
        average = saved.get("state_dict_ema") or saved.get("model_ema")
    except Exception as error:
        raise ValueError(
            f"{file} is damaged, or holds more than tensors and plain values "
            f"({type(error).__name__}). If you trust it, load the model and save its weights "
            "alone, by torch.save(model.state_dict(), 'weights.pt')."
        ) from error
    return dict(_tensors_in(average or saved))


def _tensors_in(saved: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, Tensor):
        yield path.removesuffix("."), saved
    elif isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _tensors_in(value, f"{path}{key}.")


def prefixes_of(weights: Collection[str], names: Collection[str]) -> list[str]:
    """Return the prefixes under which ``weights`` has the most of a model's ``names``."""
    counts: Counter[str] = Counter()
    for key in weights:
        starts = [0, *(k + 1 for k, sign in enumerate(key) if sign == ".")]
        counts.update(key[:start] for start in starts if key[start:] in names)
    most = max(counts.values(), default=0)
    best = sorted(prefix for prefix, count in counts.items() if count == most)
    usual = ""
    for wrapper in USUAL_WRAPPERS:
        if any(key.startswith(usual + wrapper) for key in weights):
            usual += wrapper
    if "" in best and 2 * most > len(names):
        return [""]
    # With few of the names, they are another model's, or named as timm alone can translate.
    return [usual] if usual in best or 2 * most <= len(names) else best


def without_prefix(weights: Mapping[str, T], prefix: str) -> dict[str, T]:
    """Return what lies under a prefix, by the rest of its name."""
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}
