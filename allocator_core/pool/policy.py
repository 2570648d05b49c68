"""Every decision of a pool: how much it may hold, how it grows, and what goes back first.

`Supply` and `GivingBack` carry these out. The cache acts on some by itself, so they are set as its
bounds. Callers hold the pool's lock.
"""

import collections
import math
import operator
import resource

from allocator_core.contract import MemorySource
from allocator_core.pool.cache import Cache
from allocator_core.pool.memory import Memory
from allocator_core.pool.settings import UNBOUNDED, Settings, most_cached_descriptors
from allocator_core.pool.slabs import Slab
from allocator_core.system.address_space import mapping_around
from allocator_core.system.host import HUGE_PAGE, PAGE

_SMALLEST_SLAB = 64 << 10
# Below a huge page, so that a few small blocks never keep one resident.
_LARGEST_SMALL_SLAB = 1 << 20
# Up to this much in all, small slabs mix any sizes, which saves calls to the plugin.
_HARMLESS_SMALL_SLABS = 4 << 20
_ARENA = 512 << 20
# A block must fill a share of its slab that grows with the slab: 1/256 of 32 MiB, 1/32 of 256 MiB,
# and 1/8 from 1 GiB on. A fixed share would either waste small slabs or lose large ones.
_HOSTAGE_SCALE = 8 << 30
_HOSTAGE_RATIO = 8
# The first block in an idle slab of over this size must fill the share.
_HARMLESS_SLAB, _IDLE_SLAB_RATIO = 16 << 20, 20
# Sizes that differ by more than this don't share a slab: at first, and once the budget needs it.
_NARROW_SPREAD, _WIDE_SPREAD = 2, 12
# The process's limit on descriptors can change, so it is read again after so many more are cached.
_DESCRIPTORS_PER_LOOK = 16
# The demand is the recent peak of bytes in use. The budget adds a slack: a percentage, and bytes.
_WITH_PURGE, _WITHOUT_PURGE, _WHEN_SCARCE = (8, 2 << 20), (20, 1 << 20), (2, 0)
_WHILE_LEVEL, _FOR_A_CYCLE = (25, 1 << 20), (190, 1 << 20)
_WORTH_A_WAIT = 8 << 20


class Ceiling:
    """What a plugin can give in all: its `capacity`, what it has refused, or its carve-out.

    A first refusal comes too late to undo fragmentation. But a carve-out shows from the start: all
    of its handles lie in the mapping that the first one did.
    """

    def __init__(self, capacity: int | None) -> None:
        self.capacity = UNBOUNDED if capacity is None else capacity
        self._refused = UNBOUNDED
        self._carve_out: range | None = None if capacity is None else range(0)
        self._grants = 0

    @property
    def size(self) -> int:
        carve_out = len(self._carve_out) if self._carve_out and self._grants > 1 else UNBOUNDED
        return min(self.capacity, self._refused, carve_out)

    def note_refusal(self, total: int) -> None:
        """The plugin wouldn't have so many bytes out at once."""
        self._refused = total

    def note_grant(self, memory: Memory, total: int) -> None:
        self._grants += 1
        if total >= self._refused:
            self._refused = UNBOUNDED
        first, last = memory.host.address, memory.host.address + memory.size - 1
        if self._carve_out is None:
            is_addressed = memory.source == MemorySource.Malloc
            self._carve_out = mapping_around(first) if is_addressed else range(0)
        elif first not in self._carve_out or last not in self._carve_out:
            self._carve_out = range(0)


class Policy:
    """Slabs are divided, so that freed neighbours merge and the plugin is seldom called.

    Past an eighth of the plugin's ceiling, memory is scarce and they aren't. A gap in a slab can't
    merge with the plugin's own gaps, so dividing would fill a carve-out sooner than no pool does.
    """

    def __init__(self, settings: Settings, cache: Cache, capacity: int | None) -> None:
        self.settings, self._cache = settings, cache
        self.ceiling = Ceiling(capacity)
        self.purges = self._was_scarce = False
        self._level_demand = self._evicted_bytes = self._served_before = 0  # see `note_eviction`
        self._large_share_of_limit = max(settings.most_bytes // 8, _LARGEST_SMALL_SLAB)
        self._freed_bytes = 0  # in all, when the last slab was added
        self._spread, self._widened_at = _NARROW_SPREAD, 0
        self._magnitudes: dict[Slab, int] = {}  # the bit length of the size that each was added for
        self._bytes_by_magnitude = collections.Counter[int]()
        self._last_sweep = 0  # on the clock of `Slab.idle_since`
        cache.set_bounds(
            # Purged memory comes back in whole pages, so the last one may be only partly allowed.
            limit=min(settings.most_bytes + -settings.most_bytes % PAGE, UNBOUNDED),
            huge_pages_from=HUGE_PAGE + 1,
            sweep_seconds=settings.cache_seconds,
            fills_small_slabs=settings.limit is not None or not settings.divisible,
        )
        self._reset_slack()
        self.watch_for_overflow()

    def set_purging(self, purges: bool) -> None:
        self.purges = purges
        self._cache.set_bounds(purges=purges)
        self._reset_slack()

    # How much the pool may hold

    def _reset_slack(self) -> None:
        self._set_slack(
            _WITH_PURGE if self.purges else _WHEN_SCARCE if self._was_scarce else _WITHOUT_PURGE
        )

    def _set_slack(self, slack: tuple[int, int]) -> None:
        self._slack = slack
        self._cache.set_bounds(slack_percent=slack[0], slack_bytes=slack[1])

    def allow_for_holes(self, excess: int) -> None:
        """Holes too small to purge have left the pool over its budget, if `excess` is positive.

        The budget then has some room above them, or every commit would take the slow path.
        """
        percent, size = _WITH_PURGE
        self._set_slack((percent, size + (excess + _LARGEST_SMALL_SLAB if excess > 0 else 0)))

    def is_far_over_budget(self) -> bool:
        return self._cache.over_budget(0) > max(_WORTH_A_WAIT, self._cache.reserved_bytes // 16)

    def note_eviction(self, size: int, requested: int) -> None:
        """`size` bytes of slabs went back to make room for a request.

        While the demand stays level they are likely to be asked for again, so the slack rises. It
        rises far if a third of all bytes come so: sets of sizes take turns, and can't share slabs.
        """
        figures = self._cache.read()
        demand = max(figures["demand"], figures["used_bytes"] + requested)
        self._evicted_bytes += size
        if demand <= self._level_demand + self._level_demand // 32 and not self._was_scarce:
            if 4 * self._evicted_bytes > demand:
                self._set_slack(max(self._slack, _WHILE_LEVEL))
            if self._evicted_bytes < 2 * demand:
                return
            if 3 * self._evicted_bytes > figures["served_bytes"] - self._served_before:
                self._set_slack(_FOR_A_CYCLE)
        self._level_demand, self._evicted_bytes = demand, 0
        self._served_before = figures["served_bytes"]

    # How the pool grows

    def _is_scarce(self, needed: int) -> bool:
        return not self.purges and 8 * (self._cache.reserved_bytes + needed) > self.ceiling.size

    def adapt_to_scarcity(self, needed: int) -> None:
        is_scarce = self._is_scarce(needed)
        if is_scarce != self._was_scarce:
            self._was_scarce = is_scarce
            self._reset_slack()
            self._cache.set_bounds(fills_small_slabs=True)
            self._set_spread(self._spread)

    def adapt_spread(self, size: int) -> bool:
        """Widen the spread once keeping sizes apart costs memory, and tell if so.

        The spread narrows again once the demand has risen or fallen, as that is a new phase.
        """
        if self.purges or not self.settings.divisible:
            return False
        demand = self._cache.read()["demand"]
        if self._spread == _WIDE_SPREAD:
            if not self._widened_at // 4 <= demand <= self._widened_at * 5 // 4:
                self._reset_slack()
                self._set_spread(_NARROW_SPREAD)
            return False
        if self._cache.over_budget(size) + size <= 2 * _LARGEST_SMALL_SLAB:
            return False
        self._widened_at = demand
        self._set_spread(_WIDE_SPREAD)
        return True

    def _set_spread(self, spread: int) -> None:
        self._spread = spread
        for slab in list(self._magnitudes):
            slab.restrict(self.admission(slab.size, slab.is_small, purgeable=False))

    def forget(self, slab: Slab) -> None:
        self._bytes_by_magnitude[self._magnitudes.pop(slab, -1)] -= slab.size

    def note_slab(self, slab: Slab, size: int) -> None:
        """It was added for a request of `size`."""
        figures = self._cache.read()
        self._freed_bytes = figures["served_bytes"] - figures["used_bytes"]
        if self.settings.divisible and not self.purges:
            self._magnitudes[slab] = size.bit_length()
            self._bytes_by_magnitude[size.bit_length()] += slab.size
            self.ceiling.note_grant(slab.memory, figures["reserved_bytes"])

    def rounded(self, size: int) -> int:
        """To its class, so that a slightly larger request can reuse the slab."""
        if self.settings.limit is not None or not self.settings.pooled or self._is_scarce(size):
            return size
        return self._cache.rounded(size)

    def arena_size(self, needed: int) -> int:
        """Purged pages cost only addresses, and in one range freed neighbours always merge."""
        bounds = [
            max(_ARENA, 2 * needed, self._cache.reserved_bytes),
            self.settings.largest,
            4 * self.settings.most_bytes,
            self.ceiling.capacity // 4,
        ]
        if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) >= 0:
            bounds.append(addresses // 16)
        return max(needed, min(bounds) & -PAGE)

    def slab_size(self, needed: int, is_small: bool, room: int = UNBOUNDED) -> int:
        """`room` is what the budget leaves."""
        if self._is_scarce(needed):
            most = _SMALLEST_SLAB if is_small else needed
        elif is_small:
            bound = min(self.settings.most_bytes, self.ceiling.size)
            most = min(_LARGEST_SMALL_SLAB, max(_SMALLEST_SLAB, bound // 16 & -PAGE))
        else:
            most = max(_HOSTAGE_RATIO * needed, math.isqrt(needed * _HOSTAGE_SCALE) * 9 // 10)
        figures = self._cache.read()
        # Small slabs that held only a few blocks each would pack differently in every round.
        least = max(_SMALLEST_SLAB, 16 * needed if is_small and figures["reserved_bytes"] else 0)
        most = min(most, max(room, least), self._large_share_of_limit)
        in_use = figures["reserved_bytes"] - figures["idle_bytes"]
        # A program that is only allocating will soon fill a large slab. One that also frees won't.
        is_filling = figures["served_bytes"] - figures["used_bytes"] == self._freed_bytes
        if not self.purges:
            # A size that is rare mustn't get a large slab because other sizes are plentiful.
            alike = self._bytes_by_magnitude[needed.bit_length()]
            most = min(most, max(least if is_small else _LARGEST_SMALL_SLAB, alike))
        wanted = min(most, max(least, in_use // (5 if is_filling else 32)))
        return max(needed, wanted - wanted % needed)

    def admission(self, slab_size: int, is_small: bool, purgeable: bool) -> dict[str, int]:
        """Which requests may lie in a slab, as the struct of this name in blocks.pxd says."""
        least = alone = spread = 0
        if not self.settings.divisible:
            least = min(slab_size - slab_size // 16, slab_size - self.settings.unit + 1)
        elif not purgeable and not is_small:
            least = min(slab_size**2 // _HOSTAGE_SCALE, slab_size // _HOSTAGE_RATIO)
            if self._is_scarce(slab_size):
                least = slab_size - slab_size // 32
            elif slab_size > self._large_share_of_limit:
                least = slab_size // 2
            alone = slab_size // _IDLE_SLAB_RATIO if slab_size > _HARMLESS_SLAB else 0
            spread = self._spread
        elif not purgeable and self._cache.read()["small_slab_bytes"] > _HARMLESS_SMALL_SLABS:
            spread = _NARROW_SPREAD
        return {
            "least": least,
            "least_alone": max(least, alone),
            "spread": spread,
            "filling_spread": min(spread, _NARROW_SPREAD),
        }

    # What goes back

    def overflow(self) -> tuple[int, int]:
        """The bytes past `cache_limit`, and how many slabs must go for their descriptors' sake."""
        figures, count = self._cache.read(), 0
        if self.settings.by_descriptor and figures["idle_slabs"] > (
            most := most_cached_descriptors()
        ):
            # Going below the bound spreads the cost of choosing over many frees.
            count = figures["idle_slabs"] - most * 3 // 4
        return figures["cached_bytes"] - self.settings.cache_limit, count

    def watch_for_overflow(self) -> None:
        figures, slabs = self._cache.read(), UNBOUNDED
        if self.settings.by_descriptor:
            slabs = min(most_cached_descriptors(), figures["idle_slabs"] + _DESCRIPTORS_PER_LOOK)
        # What can't be purged mustn't send every allocation down the slow path.
        stuck = figures["cached_bytes"] if self.purges else 0
        self._cache.set_bounds(cached_bytes=max(self.settings.cache_limit, stuck), idle_slabs=slabs)

    def to_evict(self, idle: list[Slab], size: int, count: int) -> list[Slab]:
        """Enough of `idle` for `size` bytes and `count` slabs. Retired ones go in any case.

        A large slab that is divided can do the work of small ones, so those go first. Slabs that
        serve one size each go by age.
        """
        order = operator.attrgetter("size" if self.settings.divisible else "idle_since")
        chosen = [slab for slab in idle if slab.retired]
        size -= sum(slab.reserved_bytes for slab in chosen)
        if size > 0 or count > 0:
            for slab in sorted(idle, key=order):
                if not slab.retired and (size > 0 or len(chosen) < count):
                    chosen.append(slab)
                    size -= slab.reserved_bytes
        return chosen

    def to_sweep(self, idle: list[Slab]) -> list[Slab]:
        """Those that were idle at the last sweep, and have been since.

        Sweeps come `cache_seconds` apart, so memory goes back one or two of those after its use.
        """
        stale, self._last_sweep = self._last_sweep, self._cache.read()["idlings"]
        return [slab for slab in idle if slab.idle_since <= stale]
