"""What a backend and its user ask of a pool."""

import dataclasses
import math
import numbers

# Sweeping more often would cost more than it gives back.
_SHORTEST_CACHE_SECONDS = 0.01


@dataclasses.dataclass(frozen=True)
class Settings:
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


def checked_seconds(cache_seconds: object) -> float:
    if cache_seconds is None:
        return math.inf
    if isinstance(cache_seconds, bool) or not isinstance(cache_seconds, numbers.Real):
        raise TypeError(f"cache_seconds must be a number or None, not {cache_seconds!r}")
    if not float(cache_seconds) >= 0:
        raise ValueError(f"cache_seconds must be 0 or more, not {cache_seconds!r}")
    return max(float(cache_seconds), _SHORTEST_CACHE_SECONDS)
