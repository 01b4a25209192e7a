"""The number of Byzantine updates that a rule allows for: a count, or a share of the updates."""

import copy
from dataclasses import dataclass
from typing import Self

from . import require_whole


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """Allows for ``f`` bad updates, or for floor(``fraction`` * n) of n, or for the greater.

    With neither, f is 1.
    """

    f: int | None = None
    fraction: float | None = None

    def __post_init__(self) -> None:
        if self.f is None and self.fraction is None:
            object.__setattr__(self, "f", 1)
        if self.f is not None:
            require_whole("f", self.f, least=0)
        if self.fraction is not None and not 0 <= self.fraction < 0.5:
            raise ValueError(
                f"fraction is the share of bad updates, so it must be at least 0 and below 0.5, "
                f"not {self.fraction}."
            )

    @property
    def min_updates(self) -> int:
        """The fewest updates of which f are a minority."""
        return 2 * (self.f or 0) + 1

    def allowed(self, updates: int) -> int:
        """Return f for this many updates."""
        return max(self.f or 0, int((self.fraction or 0) * updates))

    def for_sample(self, sampled: int) -> Self:
        """Return a copy that allows for as many bad updates as this would among ``sampled``."""
        fixed = copy.copy(self)
        vars(fixed).update(f=self.allowed(sampled), fraction=None)
        return fixed

    def _f_among(self, updates: int) -> int:
        if updates < self.min_updates:
            raise ValueError(f"{self!r} needs at least {self.min_updates} updates, not {updates}")
        return self.allowed(updates)

    def __repr__(self) -> str:
        unset = [name for name in ("f", "fraction") if getattr(self, name) is None]
        options = (f"{name}={value!r}" for name, value in vars(self).items() if name not in unset)
        return f"{type(self).__name__}({', '.join(options)})"
