# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Takes blocks and takes them back, with no need for the GIL.

All of it is C structs under one mutex, and nothing here calls a plugin, a driver or Python. So any
thread may use it, and any finaliser. What needs such a call is left to the pool's slow path: `take`
gives NULL, and `release` says so.
"""

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.pool.size_classes import floor_class, round_to_class
from cython.cimports.allocator_core.system.mutex import hold, let_go
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdlib import calloc, free

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.heap import FEW, Heap
    from allocator_core.system.background import wake_within
    from allocator_core.system.waiting import enrol, now, unenrol

    Pointer = Any
    CACHED = FREE = HELD = INSPECT = LIVE = LOST = RECYCLE = 0
    Block: Any = None
    Bounds: Any = None
    SMALL_BLOCK = _INSPECTED_BLOCK = _INSPECTIONS_PER_SWEEP = _MANY = _FEWEST_BUCKETS = 0
    QUICK, THOROUGH, OVER_BUDGET, ANYWHERE = range(4)
    KEPT, RECYCLED, OVERFLOWED, WITHHELD, UNPINNED, UNKNOWN, DEFERRED = range(7)


class AddressTable:
    """Finds a block by its address, which is all that a C library hands back.

    A header in front of the block would touch pages that `calloc` leaves alone. So this is a hash
    table, chained through the blocks. A block stays listed while it waits in a bin.
    """

    if TYPE_CHECKING:
        buckets: Pointer
        mask: int
        count: int

    def __init__(self) -> None:
        if not self._resize(_FEWEST_BUCKETS):
            raise MemoryError

    def __dealloc__(self) -> None:
        free(self.buckets)

    def _bucket(self, address: int) -> Pointer:
        # Only the high bits are scattered. Neighbours tend to be freed together, and so their
        # buckets share cache lines.
        scattered = (address >> 16) * cython.cast(cython.size_t, 0x9E3779B97F4A7C15) >> 32
        return self.buckets + ((scattered + (address >> 6)) & self.mask)

    def _resize(self, size: int) -> bool:
        """Rehash into `size` buckets. Without memory for those, the chains just get longer."""
        buckets = cython.cast(
            cython.pointer[cython.pointer[Block]], calloc(size, cython.sizeof(cython.p_void))
        )
        if not buckets:
            return False
        old, old_size = self.buckets, self.mask + 1 if self.buckets else 0
        self.buckets, self.mask = buckets, size - 1
        for index in range(old_size):
            while old[index]:
                block = old[index]
                old[index] = block.next_in_bucket
                self._insert(block)
        free(old)
        return True

    def _insert(self, block: Pointer) -> None:
        bucket = self._bucket(block.address)
        block.next_in_bucket = bucket[0]
        bucket[0] = block

    def add(self, block: Pointer) -> None:
        if self.count > self.mask >> 1:
            self._resize(2 * (self.mask + 1))
        self._insert(block)
        self.count += 1
        block.listed = True

    def remove(self, block: Pointer) -> None:
        link = self._bucket(block.address)
        while link[0] != block:
            link = cython.address(link[0].next_in_bucket)
        link[0] = block.next_in_bucket
        self.count -= 1
        block.listed = False
        if self.count < self.mask >> 8 and self.mask >> 4 >= _FEWEST_BUCKETS:
            self._resize((self.mask + 1) >> 4)

    def find(self, address: int) -> Pointer:
        block = self._bucket(address)[0]
        while block and block.address != address:
            block = block.next_in_bucket
        return block


class Bins:
    """Freed blocks by size class, newest first. They merge only when a request finds none."""

    if TYPE_CHECKING:
        heads: Pointer
        filled: Pointer  # the small classes, then the large, that got a block since their merge
        counts: Pointer  # of each of those
        listed: Pointer  # whether each class is in `filled`

    def __init__(self, first_large_class: int) -> None:
        self.first_large_class = first_large_class

    def push(self, block: Pointer) -> None:
        block.state = CACHED
        block.following = self.heads[block.size_class]
        self.heads[block.size_class] = block
        if not self.listed[block.size_class]:
            self.listed[block.size_class] = True
            is_large = block.size_class >= self.first_large_class
            self.filled[is_large][self.counts[is_large]] = block.size_class
            self.counts[is_large] += 1

    def pop(self, size_class: int, size: int, alignment: int) -> Pointer:
        block = self.heads[size_class]
        if not block or block.capacity < size or block.address & (alignment - 1):
            return cython.NULL
        self.heads[size_class] = block.following
        return block


class Cache:
    """Bins in front of two heaps, so that small blocks never settle among large ones."""

    if TYPE_CHECKING:
        mutex: Any
        figures: Any
        bounds: Any
        candidates: Pointer  # every slab that could go back, and perhaps more
        attention: bool  # the slow path has work, so nothing is taken until it has run
        observed: bool  # someone must hear of every block, which takes the GIL
        closed: bool
        sweep_due: float  # 0 while no sweep is planned
        completed: Pointer  # into `progress`
        progress: object

    def __cinit__(self) -> None:
        enrol(cython.address(self.mutex))

    def __init__(self, unit: int) -> None:
        self.unit = unit
        self.shift = unit.bit_length() - 1
        self.bins = Bins(self.class_of(SMALL_BLOCK))
        self.small, self.large = Heap(unit), Heap(unit)
        self.table, self.inspections = AddressTable(), _INSPECTIONS_PER_SWEEP

    def __dealloc__(self) -> None:
        unenrol(cython.address(self.mutex))

    def class_of(self, size: int) -> int:
        return floor_class((size - 1) >> self.shift) + 1 if size else 1

    def rounded(self, size: int) -> int:
        """The largest size of the class that `size` is in."""
        return round_to_class(size, self.unit)  # type: ignore[no-any-return]

    def is_idle(self, block: Pointer) -> bool:
        """Whether its earlier owners' commands are known to be over."""
        return block.ticket <= self.completed[0]  # type: ignore[no-any-return]

    def take(self, size: int, alignment: int, effort: int) -> Pointer:
        """A block that may still be busy, or NULL. `alignment` is a power of two."""
        hold(cython.address(self.mutex))
        block = cython.NULL if self.attention else self.find(size, alignment, effort)
        let_go(cython.address(self.mutex))
        return block

    def take_pinned(self, size: int) -> Pointer:
        """`take` for a caller that keeps only the address."""
        hold(cython.address(self.mutex))
        block = cython.NULL if self.attention or self.observed else self.find(size, 1, QUICK)
        if block:
            self._pin_by_address(block)
        let_go(cython.address(self.mutex))
        return block

    def find(self, size: int, alignment: int, effort: int) -> Pointer:
        size_class = self.class_of(size)
        block = self.bins.pop(size_class, size, alignment)
        if not block:
            block = self._carve(size or 1, alignment, effort)
            if not block:
                return cython.NULL
            block.size_class = size_class
        self.hand_out(block, size)
        return block

    def _carve(self, size: int, alignment: int, effort: int) -> Pointer:
        if effort == ANYWHERE:
            self.merge(True)
            block = self._carve_from(self.small, size, alignment, effort)
            return block if block else self._carve_from(self.large, size, alignment, effort)
        if size >= SMALL_BLOCK:
            # Carving around cached blocks would scatter what should lie together.
            self._merge_bins(True, effort != QUICK)
            return self._carve_from(self.large, size, alignment, effort)
        block = self.small.take(size, alignment, FEW, False)
        # With room for only a few, each request would merge the bins of all other sizes.
        if block or (
            8 * size > self.figures.small_slab_bytes and not self.bounds.fills_small_slabs
        ):
            return block
        self._merge_bins(False, effort != QUICK)
        self._merge_bin(self.bins.first_large_class, effort != QUICK)  # the class of the boundary
        return self._carve_from(self.small, size, alignment, effort)

    def _carve_from(self, heap: Heap, size: int, alignment: int, effort: int) -> Pointer:
        tries = FEW if effort == QUICK else _MANY if effort != ANYWHERE else self.bounds.limit + 1
        block = heap.take(size, alignment, tries, effort == ANYWHERE)
        if block or effort == THOROUGH:
            return block
        figures = cython.address(self.figures)
        budget = min(self.bounds.limit, self._budget(size))
        most = (budget if effort == QUICK else self.bounds.limit) - figures.reserved_bytes
        # Small pages take several times as long to touch, so a huge one may pass the budget.
        most_for_huge_page = self.bounds.limit - figures.reserved_bytes
        if figures.used_bytes + size < self.bounds.huge_pages_from:
            most_for_huge_page = 0
        added = heap.commit(size + max(0, alignment - self.unit), most, most_for_huge_page)
        if not added:
            return cython.NULL
        figures.reserved_bytes += added
        if effort == QUICK:  # The slow path purges first, and then notes the peak.
            figures.peak_reserved_bytes = max(figures.peak_reserved_bytes, figures.reserved_bytes)
        block = heap.take(size, alignment, FEW, True)
        if block and added >= _INSPECTED_BLOCK and self.inspections > 0:
            self.inspections -= 1
            block.fate = INSPECT
        return block

    def hand_out(self, block: Pointer, size: int) -> None:
        figures = cython.address(self.figures)
        block.state, block.owned, block.size = LIVE, True, size
        if not block.slab.live:
            block.slab.first_size, block.slab.is_filling = block.capacity, True
        self.enter_slab(block.slab)
        figures.live_blocks += 1
        figures.live_bytes += size
        figures.used_bytes += block.capacity
        figures.served_bytes += block.capacity
        if figures.live_bytes > figures.peak_bytes:
            figures.peak_bytes = figures.live_bytes
        if figures.used_bytes > figures.demand:
            figures.demand = figures.used_bytes

    def _budget(self, size: int) -> int:
        """The most to have reserved once `size` more bytes are in use."""
        demand = max(self.figures.demand, self.figures.used_bytes + size)
        return demand + demand * self.bounds.slack_percent // 100 + self.bounds.slack_bytes  # type: ignore[no-any-return]

    def merge(self, even_busy: bool) -> None:
        """Empty the bins into the heaps. Parts of a busy block inherit its ticket."""
        self._merge_bins(False, even_busy)
        self._merge_bins(True, even_busy)

    def _merge_bins(self, large: bool, even_busy: bool) -> None:
        filled, kept = cython.address(self.bins.filled[large][0]), 0
        for index in range(self.bins.counts[large]):
            size_class = filled[index]
            self._merge_bin(size_class, even_busy)
            if self.bins.heads[size_class]:
                filled[kept] = size_class
                kept += 1
            else:
                self.bins.listed[size_class] = False
        self.bins.counts[large] = kept

    def _merge_bin(self, size_class: int, even_busy: bool) -> None:
        link, kept = cython.address(self.bins.heads[size_class]), 0
        while link[0]:
            block = link[0]
            if even_busy or kept >= _MANY or self.is_idle(block) or block.slab.retired:
                link[0] = block.following
                if block.listed:
                    self.table.remove(block)
                block.used_start, block.used_stop = block.address, block.address + block.capacity
                self.list_as(block, FREE)
            else:
                link, kept = cython.address(block.following), kept + 1

    def list_as(self, block: Pointer, state: int) -> None:
        if block.slab.small:
            self.small.add(block, state)
        else:
            self.large.add(block, state)

    def unlist(self, block: Pointer) -> None:
        if block.slab.small:
            self.small.remove(block)
        else:
            self.large.remove(block)

    def retain(self, block: Pointer) -> None:
        """Add a pin: a holder that outlasts `close`."""
        hold(cython.address(self.mutex))
        block.pins += 1
        if self.closed and block.slab:
            block.slab.pins += 1
        let_go(cython.address(self.mutex))

    def is_pinned(self, block: Pointer) -> bool:
        hold(cython.address(self.mutex))
        pins: int = block.pins
        let_go(cython.address(self.mutex))
        return pins > 0

    def hand_to_pin(self, block: Pointer) -> None:
        """Make a taken block what `take_pinned` would have given."""
        hold(cython.address(self.mutex))
        self._pin_by_address(block)
        if self.closed:
            block.slab.pins += 1
        let_go(cython.address(self.mutex))

    def _pin_by_address(self, block: Pointer) -> None:
        block.owned, block.pins = False, 1
        if not block.listed:
            self.table.add(block)

    def release(self, block: Pointer, pinned: bool, ticket: int, withhold: bool) -> int:
        """A pin or the owner lets go, after commands up to `ticket`."""
        hold(cython.address(self.mutex))
        if pinned:
            block.pins -= 1
        else:
            block.owned = False
        if ticket > block.ticket:
            block.ticket = ticket
        if self.closed:
            outcome = self._release_after_close(block, pinned)
        elif block.owned or block.pins:
            outcome = KEPT
        else:
            outcome = self._free(block, withhold)
        self.unlock(outcome)
        return outcome

    def block_at(self, address: int) -> Pointer:
        """The block that `take_pinned` gave at that address, or NULL."""
        hold(cython.address(self.mutex))
        block = self._pinned_at(address)
        let_go(cython.address(self.mutex))
        return block

    def release_at(self, address: int) -> int:
        """`release` by address, without the GIL. It does nothing if DEFERRED or UNKNOWN."""
        hold(cython.address(self.mutex))
        block = self._pinned_at(address)
        if not block:
            outcome = UNKNOWN
        elif block.fate != RECYCLE or self.observed or self.closed:
            outcome = DEFERRED
        else:
            block.pins = 0
            outcome = self._free(block, False)
        self.unlock(outcome)
        return outcome

    def _pinned_at(self, address: int) -> Pointer:
        block = self.table.find(address)
        return block if block and block.pins else cython.NULL

    def _free(self, block: Pointer, withhold: bool) -> int:
        self.figures.live_blocks -= 1
        self.figures.live_bytes -= block.size
        self.figures.used_bytes -= block.capacity
        if block.fate == RECYCLE and not withhold:
            return self.recycle(block)
        block.state = HELD
        return WITHHELD

    def _release_after_close(self, block: Pointer, pinned: bool) -> int:
        slab = block.slab
        if not block.owned and not block.pins:
            block.state = LOST
            if not slab:
                free(block)
        if not slab or not pinned:
            return KEPT
        slab.pins -= 1
        if slab.pins:
            return KEPT
        self.list_candidate(slab)
        return UNPINNED

    def recycle(self, block: Pointer) -> int:
        self.bins.push(block)
        block.slab.is_filling = False
        self.leave_slab(block.slab)
        return OVERFLOWED if self._has_overflowed(0) else RECYCLED

    def _has_overflowed(self, more_slabs: int) -> bool:
        if self.figures.idle_slabs + more_slabs > self.bounds.idle_slabs:
            return True
        return self.cached_bytes() > self.bounds.cached_bytes  # type: ignore[no-any-return]

    def enter_slab(self, slab: Pointer) -> None:
        if not slab.live:
            self.figures.idle_bytes -= slab.size
            self.figures.idle_slabs -= 1
        slab.live += 1

    def leave_slab(self, slab: Pointer) -> None:
        slab.live -= 1
        if not slab.live:
            self.figures.idle_bytes += slab.size
            self.figures.idle_slabs += 1
            self.figures.idlings += 1
            slab.idle_since = self.figures.idlings
            self.list_candidate(slab)

    def list_candidate(self, slab: Pointer) -> None:
        """List a slab as perhaps unused, so that no search has to walk the slabs in use."""
        if not slab.is_candidate:
            slab.is_candidate = True
            slab.next_candidate, self.candidates = self.candidates, slab

    def cached_bytes(self) -> int:
        if self.bounds.purges:
            return self.figures.reserved_bytes - self.figures.used_bytes  # type: ignore[no-any-return]
        return self.figures.idle_bytes  # type: ignore[no-any-return]

    def unlock(self, outcome: int) -> None:
        """Let go of the mutex, and see to it that what is cached now goes back in time."""
        if outcome == OVERFLOWED or (outcome == RECYCLED and not self.sweep_due):
            self._schedule(outcome == OVERFLOWED)
        else:
            let_go(cython.address(self.mutex))

    def _schedule(self, soon: bool) -> None:
        seconds = INFINITY
        if not self.sweep_due:
            seconds = self.bounds.sweep_seconds
            self.sweep_due = now() + seconds
        if soon and not self.attention:
            self.attention = True
            seconds = min(seconds, 0.05)
        let_go(cython.address(self.mutex))
        if seconds < INFINITY:
            wake_within(seconds)

    def ask_for_attention(self) -> None:
        """Have the pool's next call take the slow path, or else the next sweep."""
        hold(cython.address(self.mutex))
        self.attention = True
        self.unlock(RECYCLED)

    def plan_sweep(self) -> None:
        hold(cython.address(self.mutex))
        self.unlock(RECYCLED)

    def set_attention(self, attention: bool) -> None:
        """Under `attention`, other threads take the slow path, and so wait for the pool's lock."""
        hold(cython.address(self.mutex))
        self.attention = attention or self.closed
        let_go(cython.address(self.mutex))

    # The rest is for the slow path. Hits go on meanwhile, so each answer is of one moment.

    def read(self) -> Any:
        """The figures. Python gets them as a dict."""
        hold(cython.address(self.mutex))
        figures = self.figures
        figures.cached_bytes = self.cached_bytes()
        let_go(cython.address(self.mutex))
        return figures

    @property
    def reserved_bytes(self) -> int:
        return self.read().reserved_bytes  # type: ignore[no-any-return]

    def set_bounds(self, **changes: float) -> None:
        """Change some of the bounds. Callers hold the pool's lock."""
        bounds = cython.declare(Bounds, dict(self.bounds, **changes))
        hold(cython.address(self.mutex))
        self.bounds = bounds
        let_go(cython.address(self.mutex))

    def over_budget(self, size: int) -> int:
        """By how much `reserved_bytes` passes the budget for `size` more bytes in use."""
        hold(cython.address(self.mutex))
        excess: int = self.figures.reserved_bytes - min(self._budget(size), self.bounds.limit)
        let_go(cython.address(self.mutex))
        return excess

    def has_overflowed(self, more_slabs: int) -> bool:
        """Whether the cache passes a bound, counting `more_slabs` that are about to be idle."""
        hold(cython.address(self.mutex))
        has_overflowed = self._has_overflowed(more_slabs)
        let_go(cython.address(self.mutex))
        return has_overflowed

    def note_peak(self) -> None:
        figures = cython.address(self.figures)
        hold(cython.address(self.mutex))
        figures.peak_reserved_bytes = max(figures.peak_reserved_bytes, figures.reserved_bytes)
        let_go(cython.address(self.mutex))

    def lower_demand(self, size: int) -> None:
        """Take `size` bytes off the recent peak, so that the budget no longer covers them."""
        hold(cython.address(self.mutex))
        self.figures.demand = max(self.figures.used_bytes, self.figures.demand - size)
        let_go(cython.address(self.mutex))

    def seconds_to_sweep(self) -> float:
        """Infinite while no sweep is planned."""
        hold(cython.address(self.mutex))
        due = self.sweep_due
        let_go(cython.address(self.mutex))
        return due - now() if due else float("inf")

    def begin_sweep(self) -> None:
        """Any release from now on plans the next sweep."""
        hold(cython.address(self.mutex))
        self.sweep_due = 0
        self.inspections = _INSPECTIONS_PER_SWEEP
        let_go(cython.address(self.mutex))
