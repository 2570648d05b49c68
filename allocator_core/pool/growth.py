"""How a pool grows: the size of the next slab, and what may lie in it."""

import math
import resource

from allocator_core.pool.accounts import UNBOUNDED, Accounts
from allocator_core.pool.ceiling import Ceiling
from allocator_core.pool.settings import Settings
from allocator_core.pool.size_classes import round_to_class
from allocator_core.system.host import PAGE

_SMALLEST_SLAB = 64 << 10
# Below a huge page, so that a few small blocks never keep one resident.
_LARGEST_SMALL_SLAB = 1 << 20
_ARENA = 512 << 20
# A block must fill a share of its slab that grows with the slab: 1/256 of 32 MiB, 1/32 of 256 MiB,
# and 1/8 from 1 GiB on. A fixed share would either waste small slabs or lose large ones.
_HOSTAGE_SCALE = 8 << 30
_HOSTAGE_RATIO = 8


class Growth:
    """Slabs are divided, so that freed neighbours merge and the plugin is seldom called.

    Past an eighth of the plugin's ceiling they aren't. A gap in a slab can't merge with the
    plugin's own gaps, so dividing would fill a small carve-out sooner than no pool does.
    """

    def __init__(self, settings: Settings, accounts: Accounts, ceiling: Ceiling) -> None:
        self._settings, self._accounts, self._ceiling = settings, accounts, ceiling
        self._much_of_the_limit = max(settings.most_bytes // 8, _LARGEST_SMALL_SLAB)
        self._freed_bytes = 0  # in all, when the last slab was added

    def note_slab(self) -> None:
        figures = self._accounts.figures()
        self._freed_bytes = figures["served_bytes"] - figures["used_bytes"]

    def is_scarce(self, needed: int) -> bool:
        near_ceiling = 8 * (self._accounts.reserved_bytes + needed) > self._ceiling.size
        return near_ceiling and not self._accounts.purges

    def rounded(self, size: int) -> int:
        """To its class, so that a slightly larger request can reuse the slab."""
        if self._settings.limit is not None or not self._settings.pooled or self.is_scarce(size):
            return size
        return round_to_class(size, self._settings.unit)

    def arena_size(self, needed: int) -> int:
        """Purged pages cost only addresses, and in one range freed neighbours always merge."""
        bounds = [
            max(_ARENA, 2 * needed, self._accounts.reserved_bytes),
            self._settings.largest,
            4 * self._settings.most_bytes,
            self._ceiling.capacity // 4,
        ]
        if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) >= 0:
            bounds.append(addresses // 16)
        return max(needed, min(bounds) & -PAGE)

    def slab_size(
        self, needed: int, is_small: bool, replaced: int = 0, room: int = UNBOUNDED
    ) -> int:
        """`replaced` bytes of idle slabs have just gone back, and this takes over their work."""
        if self.is_scarce(needed):
            most = _SMALLEST_SLAB if is_small else needed
        elif is_small:
            bound = min(self._settings.most_bytes, self._ceiling.size)
            most = min(_LARGEST_SMALL_SLAB, max(_SMALLEST_SLAB, bound // 16 & -PAGE))
        else:
            most = max(_HOSTAGE_RATIO * needed, math.isqrt(needed * _HOSTAGE_SCALE) * 9 // 10)
        figures = self._accounts.figures()
        # Small slabs that held only a few blocks each would pack differently in every round.
        least = max(_SMALLEST_SLAB, 16 * needed if is_small and figures["reserved_bytes"] else 0)
        most = min(most, max(room, least), self._much_of_the_limit)
        in_use = figures["reserved_bytes"] - figures["idle_bytes"]
        # A program that is only allocating will soon fill a large slab. One that also frees won't.
        is_filling = figures["served_bytes"] - figures["used_bytes"] == self._freed_bytes
        wanted = min(most, max(least, in_use // (5 if is_filling else 32)))
        return max(needed, wanted - wanted % needed, min(replaced, most) & -self._settings.unit)

    def least_block(self, slab_size: int, is_small: bool, purgeable: bool) -> int:
        """The smallest request that may lie in a slab."""
        if not self._settings.divisible:
            return min(slab_size - slab_size // 16, slab_size - self._settings.unit + 1)
        if purgeable or is_small:
            return 0
        if self.is_scarce(slab_size):
            return slab_size - slab_size // 32
        if slab_size > self._much_of_the_limit:
            return slab_size // 2
        return min(slab_size**2 // _HOSTAGE_SCALE, slab_size // _HOSTAGE_RATIO)
