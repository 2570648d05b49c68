"""Finds the memory that a piece of code left allocated, on any backend."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from allocator_core.errors import format_bytes
from allocator_core.memory import lifecycle


@contextlib.contextmanager
def watch_for_leaks() -> Iterator[list[str]]:
    """Yield a list, which gets a line for each leak when the block ends."""
    leaks: list[str] = []
    before = _live_bytes()
    yield leaks
    for pool, size in _live_bytes().items():
        if (leaked := size - before.get(pool, 0)) > 0:
            leaks.append(f"{format_bytes(leaked)} from {pool.upstream.name!r}")


def _live_bytes() -> dict[Any, int]:
    gc.collect()
    pools: list[Any] = list(lifecycle.open_pools)
    for pool in pools:
        pool.catch_up()
    return {pool: pool.pinned_bytes if pool.closed else pool.live_bytes for pool in pools}
