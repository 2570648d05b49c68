"""What a backend and its user ask of a pool."""

import math
import numbers
import resource
from typing import NamedTuple

from allocator_core.pool.upstream import DESCRIPTOR_SOURCES, DEVICE_SOURCES, Upstream
from allocator_core.system import machine
from allocator_core.system.arguments import byte_count
from allocator_core.system.host import PAGE

HOST_ALIGNMENT = 64
CACHE_SECONDS = 2
_MOST_CACHED_BYTES = 1 << 30
_MOST_CACHED_DESCRIPTORS = 256
# Sweeping more often would cost more than it gives back.
_SHORTEST_CACHE_SECONDS = 0.01


class Settings(NamedTuple):
    unit: int
    """Every block starts at a multiple of this power of two."""
    largest: int
    """The most bytes in one slab."""
    limit: int | None
    cache_limit: int
    cache_seconds: float
    """Infinite to keep the cache until `trim`."""
    pooled: bool
    """Whether a freed block is used again."""
    divisible: bool
    """Whether a slab may hold several blocks."""
    by_descriptor: bool
    """Whether each slab costs the process a descriptor."""
    margin: int
    """With `debug=True`, the room before and after each block."""

    @property
    def most_bytes(self) -> int:
        return 1 << 60 if self.limit is None else self.limit


def settings_for(
    plugin: Upstream,
    alignment: int,
    *,
    limit: int | None = None,
    cache_limit: int | None = None,
    cache_seconds: float | None = CACHE_SECONDS,
    pool: bool = True,
    guarded: bool = False,
    divides_slabs: bool = True,
    largest_allocation: int | None = None,
) -> Settings:
    """Check the options of `open_backend`, and combine them with what the plugin declares."""
    pooled = bool(pool) and plugin.reusable and not guarded
    by_descriptor = plugin.source in DESCRIPTOR_SOURCES
    if cache_limit is None:
        cache_limit = min(_MOST_CACHED_BYTES, machine.total_memory() // 8)
    return Settings(
        # A driver that takes each slab whole takes its pages, which no other slab may share.
        unit=PAGE if by_descriptor or not divides_slabs else alignment,
        largest=_largest_slab(plugin, largest_allocation),
        limit=None if limit is None else byte_count(limit, "limit"),
        cache_limit=min(byte_count(cache_limit, "cache_limit"), 1 << 60),
        cache_seconds=_checked_seconds(cache_seconds),
        pooled=pooled,
        divisible=pooled and not by_descriptor and divides_slabs,
        by_descriptor=by_descriptor,
        margin=PAGE if guarded else 0,
    )


def _largest_slab(plugin: Upstream, largest_allocation: int | None) -> int:
    largest = machine.total_memory() if plugin.capacity is None else plugin.capacity
    if plugin.source in DEVICE_SOURCES and plugin.capacity is None:
        return largest_allocation or largest
    return min(largest, largest_allocation or largest, 1 << 56)


def _checked_seconds(cache_seconds: object) -> float:
    if cache_seconds is None:
        return math.inf
    if isinstance(cache_seconds, bool) or not isinstance(cache_seconds, numbers.Real):
        raise TypeError(f"cache_seconds must be a number or None, not {cache_seconds!r}")
    if not float(cache_seconds) >= 0:
        raise ValueError(f"cache_seconds must be 0 or more, not {cache_seconds!r}")
    return max(float(cache_seconds), _SHORTEST_CACHE_SECONDS)


def most_cached_descriptors() -> int:
    """By the process's limit as it is now."""
    return min(_MOST_CACHED_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
