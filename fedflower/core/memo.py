"""Results that the nodes of a run, or the runs of a sweep, compute once in a process.

Nothing is kept outside a ``remembering`` block, so a later run reads its files anew.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
MOST_OF_A_KIND = 4

_kinds: ContextVar[dict[str, dict[Hashable, Any]] | None] = ContextVar("memo", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Keep results until the outermost of these blocks ends."""
    outer = _kinds.get()
    token = _kinds.set({} if outer is None else outer)
    try:
        yield
    finally:
        _kinds.reset(token)


def remembered(kind: str, key: Hashable, compute: Callable[[], T]) -> T:
    """Return the result for a key, which nobody may change. A key of ``None`` is never kept."""
    kinds = _kinds.get()
    if kinds is None or key is None:
        return compute()
    results = kinds.setdefault(kind, {})
    result: T = results.pop(key) if key in results else compute()
    results[key] = result
    if len(results) > MOST_OF_A_KIND:
        del results[next(iter(results))]  # the least recently used
    return result
