"""A sorting network as a SIMD kernel, which Numba compiles if it is installed.

It makes the same comparisons as the NumPy code in ``selection``, on a tile of columns that fits
the first-level cache. So the results are the same, with it or without.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

TILE = 32  # columns: four AVX2 registers of float32


@functools.cache
def network_kernel() -> Callable[..., bool] | None:
    """Return ``kernel(block, columns, pairs, kept, tile, sums, sizes)``, if there is Numba.

    In the first ``columns`` of ``block``, it orders each of the ``pairs`` of rows, and adds up the
    rows ``kept`` into ``sums``. Unless ``sizes`` is empty, its rows get the least and the greatest
    size of those addends, zeros aside. ``tile`` is scratch memory. It tells whether all is finite.
    """
    try:
        import numba
        from numba.extending import intrinsic
    except ImportError:
        return None
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return None
    exchange: Any = intrinsic(_exchange)

    def kernel(
        block: Any, columns: int, pairs: Any, kept: Any, tile: Any, sums: Any, sizes: Any
    ) -> bool:
        is_finite = True
        for start in range(0, columns, TILE):
            width = min(TILE, columns - start)
            for row in range(len(block)):
                source, target = block[row, start : start + width], tile[row]
                for k in range(width):
                    target[k] = source[k]
                    is_finite &= abs(source[k]) < np.inf
            for pair in range(len(pairs)):
                exchange(tile, pairs[pair, 0], pairs[pair, 1])
            total = sums[start : start + width]
            total[:] = -0.0  # which changes no addend, not even its sign
            for row in kept:
                for k in range(width):
                    total[k] += tile[row, k]
            if len(sizes):
                least, most = sizes[0, start : start + width], sizes[1, start : start + width]
                least[:], most[:] = np.inf, 0
                for row in kept:
                    for k in range(width):
                        size = abs(tile[row, k])
                        least[k] = min(least[k], size if size else np.float32(np.inf))
                        most[k] = max(most[k], size)
        return is_finite

    types = "b1(f4[:, ::1], i8, u8[:, ::1], u8[::1], f4[:, ::1], f8[::1], f4[:, ::1])"
    compiled: Callable[..., bool] = numba.njit(types, nogil=True)(kernel)
    return compiled


def _exchange(_typing: Any, tile: Any, low: Any, high: Any) -> Any:
    """Put the lesser of each column in the row ``low``. Numba would not vectorise that itself."""
    from llvmlite import ir
    from numba.core import cgutils, types

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        data = context.make_array(tile)(context, builder, arguments[0]).data
        row = ir.VectorType(ir.FloatType(), TILE)
        places = [builder.gep(builder.bitcast(data, row.as_pointer()), [k]) for k in arguments[1:]]
        values = [builder.load(place, align=4) for place in places]
        # A comparison and a choice would become a masked store, which is ten times slower on AMD.
        for place, name in zip(places, ("minnum", "maxnum"), strict=True):
            function = cgutils.get_or_insert_function(  # type: ignore[no-untyped-call]
                builder.module, ir.FunctionType(row, [row, row]), f"llvm.{name}.v{TILE}f32"
            )
            builder.store(builder.call(function, values, fastmath=("nnan",)), place, align=4)

    return types.void(tile, low, high), generate
