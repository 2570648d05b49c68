"""Finds the memory that a piece of code left allocated, on any backend."""

import contextlib
import gc
from collections.abc import Iterator

from allocator_core.backends.base import Backend, opening_hooks
from allocator_core.diagnostics.tracer import Tracer
from allocator_core.errors import BackendUnavailableError, format_bytes
from allocator_core.pool.pool import Pool
from allocator_core.system.garbage import collect_until


@contextlib.contextmanager
def watch_for_leaks() -> Iterator[list[str]]:
    """Yield a list, which gets a line for each leaking call site when the block ends."""
    leaks: list[str] = []
    tracers: dict[Pool, Tracer] = {}

    def watch(*backends: Backend) -> None:
        for backend in backends:
            if backend._pool is not None:
                with contextlib.suppress(BackendUnavailableError):
                    tracers[backend._pool] = Tracer(backend, history=0)

    def finds_none() -> bool:
        leaks[:] = [line for each in tracers.copy().items() for line in _describe(*each)]
        return not leaks

    opening_hooks.append(watch)
    try:
        # `isinstance` would wake other libraries' lazy proxies.
        watch(*(each for each in gc.get_objects() if issubclass(type(each), Backend)))
        yield leaks
        collect_until(finds_none)
    finally:
        opening_hooks.remove(watch)
        for tracer in tracers.copy().values():
            tracer.stop()


def _describe(pool: Pool, tracer: Tracer) -> list[str]:
    lines = [
        f"{site}: {format_bytes(size)} from {pool.upstream.name!r} "
        f"in {count} allocation{'s' * (count > 1)}"
        for site, count, size in tracer.snapshot().live_by_site()
    ]
    if not pool.closed or not lines:
        return lines
    # A trace ends at `close`, which frees all but what arrays and buffers hold.
    pinned = pool.figures()
    if not pinned["live_blocks"]:
        return []
    return [f"{format_bytes(pinned['live_bytes'])} outlived its backend, out of:", *lines]
