"""How a pool grows: the size of the next slab, what may lie in it, and the budget."""

import resource

from allocator_core.pool.accounts import Accounts
from allocator_core.pool.settings import Settings
from allocator_core.pool.size_classes import round_to_class
from allocator_core.system.host import PAGE

_SMALLEST_SLAB = 64 << 10
# Below a huge page, so that a few small blocks never keep one resident.
_LARGEST_SMALL_SLAB = 1 << 20
_ARENA = 512 << 20
# A block never lies in a slab of over so many times its size, unless that is harmless anyway.
_HOSTAGE_RATIO = 16
_HARMLESS_SLAB = 4 << 20
# Over the demand: the percentage at first and at most, and some bytes.
_PURGING_SLACK = 4, 10, 6 << 20
_SLAB_SLACK = 20, 100, 1 << 20


class Growth:
    """The budget is the recent peak of bytes in use, and some slack.

    A pool that would pass it gives back what is idle first. If that keeps happening, the program
    needs that memory again and again, so the slack rises until it stops.
    """

    def __init__(self, settings: Settings, accounts: Accounts, capacity: int | None) -> None:
        self._settings, self._accounts, self._capacity = settings, accounts, capacity
        self.is_tight = settings.limit is not None or not settings.pooled
        """Memory is scarce, so sizes aren't rounded up to their class."""
        self._shed_bytes = self._idlings = 0
        self.reset_slack()

    def reset_slack(self) -> None:
        self._percent, self._most_percent, self._slack_bytes = (
            _PURGING_SLACK if self._accounts.purges else _SLAB_SLACK
        )
        self._accounts.set_slack(self._percent, self._slack_bytes)

    def note_shed(self, size: int) -> None:
        """`size` bytes went back to keep the budget."""
        self._shed_bytes += size
        if self._shed_bytes > self._accounts.figures()["demand"] // 2:
            self._shed_bytes = 0
            self._percent = min(self._percent + self._percent // 2 + 1, self._most_percent)
            self._accounts.set_slack(self._percent, self._slack_bytes)

    def rounded(self, size: int) -> int:
        """So that a slightly larger request can reuse the slab."""
        return size if self.is_tight else round_to_class(size, self._settings.unit)

    def arena_size(self, needed: int) -> int:
        """Purged pages cost only addresses, and in one range freed neighbours always merge."""
        bounds = [max(_ARENA, 2 * needed, self._accounts.reserved_bytes), self._settings.largest]
        if self._settings.limit is not None:
            bounds.append(4 * self._settings.limit)
        if self._capacity is not None:
            bounds.append(self._capacity // 4)
        if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) >= 0:
            bounds.append(addresses // 16)
        return max(needed, min(bounds) & -PAGE)

    def slab_size(self, needed: int, is_small: bool, replaced: int) -> int:
        """`replaced` bytes of idle slabs have just gone back, and this takes over their work."""
        figures = self._accounts.figures()
        in_use = figures["reserved_bytes"] - figures["idle_bytes"]
        # A program that is only allocating will soon fill a large slab. One that also frees won't.
        is_filling = 8 * figures["used_bytes"] >= 7 * figures["reserved_bytes"]
        wanted = max(_SMALLEST_SLAB, in_use // (5 if is_filling else 32))
        most = _LARGEST_SMALL_SLAB if is_small else max(_HARMLESS_SLAB, _HOSTAGE_RATIO * needed)
        wanted = min(wanted, most)
        return max(needed, wanted - wanted % needed, min(replaced, most) & -self._settings.unit)

    def least_block(self, slab_size: int, purgeable: bool) -> int:
        """The smallest request that may lie in a slab."""
        if not self._settings.divisible:
            return min(slab_size - slab_size // 16, slab_size - self._settings.unit + 1)
        if purgeable or slab_size <= _HARMLESS_SLAB:
            return 0
        return slab_size // (_HOSTAGE_RATIO + 1)
