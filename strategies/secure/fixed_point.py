"""Real values as integers modulo 2³² or 2⁶⁴, whose sums are exact and ignore order.

No range is fixed beforehand, so nothing is clipped. Each member of a group finds a power of two
above each of its arrays, and all scale that array by the largest. The powers are coarse, since the
members tell them to one another. A float32 model has 32-bit words: with up to 15 members, rounding
moves a value by at most 2⁻²⁴ of the group's largest in that array.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_EXPONENT, MAX_EXPONENT = -1072, 1024  # those of a float64, in whole steps
STEPS = {32: 4, 64: 16}  # between exponents, by the bits of a word

Values = Sequence[NDArray[np.float64] | None]  # flat and finite, or None if a member has none
Exponents = Sequence[int | None]


class Part(NamedTuple):
    """One array of an input: its length, and the bits of its words, which are 32 or 64."""

    size: int
    bits: int


Layout = Sequence[Part]


class Words(NamedTuple):
    """An input, or a sum of inputs. The first wide word counts the inputs."""

    narrow: NDArray[np.uint32]
    wide: NDArray[np.uint64]

    @classmethod
    def zeros(cls, layout: Layout) -> "Words":
        """Return the sum of no inputs."""
        narrow, wide = (sum(part.size for part in layout if part.bits == b) for b in STEPS)
        return cls(np.zeros(narrow, "<u4"), np.zeros(1 + wide, "<u8"))

    @property
    def nbytes(self) -> int:
        """The size on the wire."""
        return self.narrow.nbytes + self.wide.nbytes

    def add(self, other: "Words") -> None:
        """Add other words to these."""
        np.add(self.narrow, other.narrow, out=self.narrow)
        np.add(self.wide, other.wide, out=self.wide)


def exponents_of(layout: Layout, values: Values) -> list[int | None]:
    """Return, for each array, an exponent e for which all its values are within ±2^e."""
    exponents: list[int | None] = []
    for part, array in zip(layout, values, strict=True):
        if array is None:
            exponents.append(None)
            continue
        largest, step = max(array.max(initial=0), -array.min(initial=0)), STEPS[part.bits]
        exponent = math.frexp(largest)[1] if largest else MIN_EXPONENT
        exponents.append(step * math.ceil(exponent / step))
    return exponents


def common_exponents(members: Sequence[Exponents], holders: int) -> list[int | None]:
    """Return a group's exponents. An array that fewer than ``holders`` have is not summed."""
    columns = ([e for e in column if e is not None] for column in zip(*members, strict=True))
    return [max(column) if len(column) >= holders else None for column in columns]


def encode(layout: Layout, values: Values, exponents: Exponents, members: int) -> Words:
    """Return one input, such that the sum of ``members`` inputs cannot overflow."""
    words = Words.zeros(layout)
    words.wide[0] = 1
    for array, (signed, shift) in zip(
        values, _parts(layout, words, exponents, members), strict=True
    ):
        if array is not None and shift is not None:
            signed[:] = np.rint(np.ldexp(array, shift))
    return words


def decode(layout: Layout, words: Words, exponents: Exponents, members: int) -> Values:
    """Return the values of a sum. Beyond the range of a float64 they are infinite."""
    with np.errstate(over="ignore"):
        return [
            None if shift is None else np.ldexp(signed.astype(np.float64), -shift)
            for signed, shift in _parts(layout, words, exponents, members)
        ]


def unmasked_sum(layout: Layout, inputs: Sequence[Values], holders: int) -> Values:
    """Return what the protocol would, bit for bit, if nobody dropped out during it."""
    exponents = common_exponents([exponents_of(layout, each) for each in inputs], holders)
    total = Words.zeros(layout)
    for values in inputs:
        total.add(encode(layout, values, exponents, len(inputs)))
    return decode(layout, total, exponents, len(inputs))


def _parts(
    layout: Layout, words: Words, exponents: Exponents, members: int
) -> Iterator[tuple[NDArray[Any], int | None]]:
    """Yield each array's words as signed integers, and the power of two that scales its values."""
    rest: dict[int, NDArray[Any]] = {32: words.narrow.view("<i4"), 64: words.wide[1:].view("<i8")}
    for (size, bits), exponent in zip(layout, exponents, strict=True):
        signed, rest[bits] = rest[bits][:size], rest[bits][size:]
        yield signed, None if exponent is None else bits - 1 - members.bit_length() - exponent
