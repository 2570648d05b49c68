"""What a backend and its user ask of a pool."""

import math
import numbers
import resource

from allocator_core.contract import MemorySource
from allocator_core.pool.upstream import DESCRIPTOR_SOURCES, DEVICE_SOURCES, Upstream
from allocator_core.system import machine
from allocator_core.system.arguments import byte_count
from allocator_core.system.host import PAGE

UNBOUNDED = 1 << 60
HOST_ALIGNMENT = 64
CACHE_SECONDS = 2
_MOST_CACHED_BYTES = 1 << 30
_MOST_CACHED_DESCRIPTORS = 256
# Sweeping more often would cost more than it gives back.
_SHORTEST_CACHE_SECONDS = 0.01


class Settings:
    """The options of `open_backend`, checked and combined with what the plugin declares."""

    def __init__(
        self,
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
    ) -> None:
        self.limit = None if limit is None else byte_count(limit, "limit")
        self.most_bytes = UNBOUNDED if self.limit is None else self.limit
        if cache_limit is None and plugin.source == MemorySource.OpaqueFd:
            cache_limit = UNBOUNDED  # One step of training on a GPU frees many gigabytes.
        elif cache_limit is None:
            cache_limit = min(_MOST_CACHED_BYTES, machine.total_memory() // 8)
        self.cache_limit = min(byte_count(cache_limit, "cache_limit"), UNBOUNDED)
        self.cache_seconds = _checked_seconds(cache_seconds)
        """Infinite to keep the cache until `trim`."""
        self.pooled = bool(pool) and plugin.reusable and not guarded
        """Whether a freed block is used again."""
        self.by_descriptor = plugin.source in DESCRIPTOR_SOURCES
        """Whether each slab costs the process a descriptor."""
        self.divisible = self.pooled and not self.by_descriptor and divides_slabs
        """Whether a slab may hold several blocks."""
        # A driver that takes each slab whole takes its pages, which no other slab may share.
        self.unit = PAGE if self.by_descriptor or not divides_slabs else alignment
        """Every block starts at a multiple of this power of two."""
        self.margin = PAGE if guarded else 0
        """With `debug=True`, the room before and after each block."""
        self._capacity, self._device_bound = plugin.capacity, largest_allocation
        if self._capacity is None and plugin.source in DEVICE_SOURCES:
            self._capacity = largest_allocation
        self.largest = self.read_largest()

    def read_largest(self) -> int:
        """Update `largest`, the most bytes in one slab. A cgroup's limit may have changed."""
        total = machine.total_memory() if self._capacity is None else self._capacity
        self.largest = min(total, self._device_bound or total, 1 << 56)
        return self.largest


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
