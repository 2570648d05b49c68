# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""What the regions of one backend share: who has claimed which bytes, and who must give way."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import cython

from allocator_core.access.allocation import Claim
from allocator_core.access.kinds import access_for
from allocator_core.errors import MappingError
from allocator_core.ordering.timeline import ReuseOrder
from allocator_core.pool.attachment import Attachment
from allocator_core.system import garbage
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.intervals import Interval
from allocator_core.system.unraisable import call_unraisably
from allocator_core.system.waiting import wait_until

if not cython.compiled:  # the .pxd imports these
    import weakref
    from collections.abc import Callable

    from numpy.typing import NDArray

    from allocator_core.access.allocation import Allocation, Claims, Segment
    from allocator_core.access.interface import Copies, access_of, follow_owner, hand_to_owner
    from allocator_core.access.storage import Storage
    from allocator_core.ordering.timeline import Event, Timeline
    from allocator_core.pool.pool import Pool
    from allocator_core.system.interrupts import call_from_finaliser
    from allocator_core.system.intervals import Intervals

    WAIT, VIEW, MAP, LAUNCH, LOAN = range(5)
    _DOMAIN = 0
    pthread_self = int
    Block: Any = None
    PyTraceMalloc_Untrack: Any = None
    make_read_only: Any = None
    show_in_tracemalloc: Any = None

TRACEMALLOC_DOMAIN = _DOMAIN
"""The domain under which `tracemalloc` shows regions."""

_VERBS = "use", "view", "map", "launch on", "export"  # by purpose
_DROP_THE_VIEW = (
    "A view of them is alive: drop what np.asarray, from_dlpack or memoryview returned, and all "
    "that was made from it without a copy. For an array to keep, use numpy()."
)


class MemoryManager(Attachment):
    """It refers to no region and no backend. Callers hold `lock`."""

    def __init__(
        self,
        pool: Pool,
        timeline: Timeline,
        view_alignment: int,
        word_size: int,
        require_zero_copy: bool,
    ) -> None:
        self.pool, self.timeline, self.lock = pool, timeline, timeline.lock
        self.view_alignment, self.word_size = view_alignment, word_size
        self.copies = Copies(pool, require_zero_copy)
        self.imports: Any = None
        self.untracker: Untracker | None = None
        self.segments = Intervals()
        self.claimed = Intervals()  # the allocations that have open claims
        self.abandoned: list[HostClaim] = []  # open claims whose holders were dropped
        pool.attach(self)
        pool.attach(ReuseOrder(timeline))

    def prepare(self) -> int:
        """Begin one of the backend's calls. Raises if the backend is closed. It needs no lock."""
        return self.pool.prepare()

    def is_closed(self) -> bool:
        return self.pool.closed

    def add_segment(self, storage: Storage, is_callers: bool = False) -> Segment:
        access = access_for(storage, self.timeline, self.copies)
        return Segment(access, self.pool, self.segments, is_callers)

    def make_way(
        self, allocation: Allocation, start: int, stop: int, writes: bool, purpose: int
    ) -> bool:
        """Wait for one thing in the way of a use, or collect it if it is garbage. Or else raise.

        Tell whether there was any. The lock was then let go, so the caller starts over.
        """
        if allocation.aliases:
            for alias, shift in allocation.aliases:
                if self._make_way(alias.claims, start - shift, stop - shift, writes, purpose):
                    return True
        return self._make_way(allocation.claims, start, stop, writes, purpose)

    def _make_way(
        self, claims: Claims | None, start: int, stop: int, writes: bool, purpose: int
    ) -> bool:
        if claims is None:
            return False
        for claim in claims.kernels:
            is_others = claim.kernel_thread != pthread_self() and (writes or claim.writes)
            if is_others and max(start, claim.start) < min(stop, claim.stop):
                self.lock.call_without(functools.partial(wait_until, claim.has_ended))
                return True
        if self._obstacle(claims, start, stop, writes, purpose) is None:
            return False
        self.refuse_for(functools.partial(self._obstacle, claims, start, stop, writes, purpose))
        return True

    def _obstacle(
        self, claims: Claims, start: int, stop: int, writes: bool, purpose: int
    ) -> str | None:
        """Why a use can't go ahead, other than for another thread's kernel, which will end."""
        if writes and claims.frozen and purpose >= VIEW:
            for readers in claims.frozen[:]:
                if max(start, readers.start) < min(stop, readers.stop) and not readers.are_done():
                    return (
                        f"cannot {_VERBS[purpose]} bytes {start} to {stop} to write them: they are "
                        "published, and the channel's readers aren't done with them."
                    )
        if purpose < MAP or not claims.count:
            return None
        claim = claims.first_in_the_way(start, stop, writes, purpose > MAP)
        if claim is None or (claim.kernel_thread and claim.kernel_thread != pthread_self()):
            return None
        advice = _DROP_THE_VIEW if claim.is_view else "Unmap them first."
        return (
            f"cannot {_VERBS[purpose]} bytes {start} to {stop}: bytes {claim.start} to "
            f"{claim.stop} are mapped {claim.mode!r}. {advice}"
        )

    def collect_until(self, is_done: Callable[[], object]) -> bool:
        """Collect garbage before a refusal, without the lock, and tell whether that helped."""
        look = functools.partial(self._look, is_done)
        if look():
            return True
        collect = functools.partial(garbage.collect_until, look)
        # An outer call can't be left halfway.
        return bool(collect() if self.lock.depth > 1 else self.lock.call_without(collect))

    def _look(self, is_done: Callable[[], object]) -> object:
        with self.lock:
            self.pool.catch_up()  # Finalisers that found the lock taken have left their work.
            return is_done()

    def refuse_for(self, find_obstacle: Callable[[], str | None]) -> None:
        """Raise what `find_obstacle` says, unless only garbage was in the way."""
        self.collect_until(lambda: find_obstacle() is None)
        self.prepare()
        if (obstacle := find_obstacle()) is not None:  # Other threads went on meanwhile.
            raise MappingError(obstacle)

    def open_claim(
        self, allocation: Allocation, start: int, stop: int, mode: str, purpose: int
    ) -> HostClaim:
        """Start the host's turn, after `make_way`. In a `LAUNCH`, the host is the device."""
        claim = HostClaim.__new__(HostClaim)
        claim.manager, claim.allocation, claim.start, claim.stop = self, allocation, start, stop
        claim.mode, claim.writes, claim.is_view = mode, mode != "r", purpose == VIEW
        claim.kernel_thread = pthread_self() if purpose == LAUNCH else 0
        claim.transfers = claim.awaited = []
        claims, access = allocation.all_claims(), access_of(allocation)
        follow_owner(allocation)
        allocation.follow_exposed_alias()
        try:
            access.begin_host(allocation, claim)
            access.hand_back(allocation)
        except BaseException:
            claim._hand_to_device()
            raise
        claim.awaited = claim.transfers
        for other in claims.arriving:
            if other.start < stop and start < other.stop:
                claim.awaited = claim.awaited + other.transfers
        claim.ticket = allocation.ticket
        claim._list()
        return claim

    def claim_unchecked(self, allocation: Allocation, mode: str) -> HostClaim:
        """A ready claim on bytes that no command uses, for the checks themselves to look at."""
        claim = self.open_claim(allocation, 0, allocation.size, mode, MAP)
        for event in claim.awaited:
            self.timeline.wait_quietly(event)
        claim._enter()
        return claim

    def claimed_around(self, start: int, stop: int) -> Allocation | None:
        """The allocation, if any, whose open claims hold all these addresses."""
        for allocation in self.claimed.overlapping(start, stop) if self.claimed.count else ():
            first, last = start - allocation.address, stop - allocation.address
            claims = allocation.claims
            for index in claims.write_maps, claims.read_maps, claims.write_views, claims.read_views:
                if index.count and not index.gaps(first, last):
                    return allocation  # type: ignore[no-any-return]
        return None

    def _open_claims(self) -> list[HostClaim]:
        found: list[HostClaim] = []
        for allocation in self.claimed.members():
            claims = allocation.claims
            found += claims.read_maps.members() + claims.write_maps.members() + claims.kernels
            found += claims.read_views.members() + claims.write_views.members()
        return found

    def collect(self, wait: bool) -> bool:
        while self.abandoned:
            claim: HostClaim = cython.cast(HostClaim, self.abandoned.pop())
            try:
                call_unraisably(claim.end)
            finally:
                if claim.is_open:
                    self.abandoned.append(claim)
        return False

    def closing(self) -> None:
        for claim in self._open_claims():
            call_unraisably(claim.end)
        del self.abandoned[:]

    def enter_child(self) -> None:
        """A forked child has no other threads, and mustn't end its parent's accesses."""
        claim = cython.declare(HostClaim)
        for claim in self._open_claims():
            if claim.kernel_thread and claim.kernel_thread != pthread_self():
                claim._unlist()
                claim.allocation.drop()

    def untrack_when_freed(self, block: Any) -> int:
        attach = self.pool.attach
        with cython.critical_section(self.pool):
            if self.untracker is None:
                self.untracker = Untracker(self.pool)
            untracker = self.untracker
            untracker.keys.add(cython.cast(cython.size_t, block))
            if len(untracker.keys) == 1:
                attach(untracker)
        return 0


@cython.no_gc
@cython.cclass
class HostClaim(Claim):
    """A claim's life: `open_claim`, `wait` and `end`. While open, it holds its allocation."""

    if TYPE_CHECKING:
        manager: MemoryManager
        allocation: Allocation
        ticket: int
        address: int  # where its array starts
        awaited: list[Event]  # its own transfers, and those of others that bring the same bytes
        siblings: set[HostClaim] | None  # if it is a map: its region's open ones
        kernel_thread: int  # 0 unless a kernel of the host is running on it
        is_in_bare_use: bool  # the caller has taken its array or address, with no `with`
        array: weakref.ref[NDArray[Any]] | None  # a map's, if it writes

    def has_ended(self) -> bool:
        return not self.is_open

    def wait(self) -> int:
        """Called without the lock, so that other threads go on meanwhile."""
        pool, timeline, access = (
            self.manager.pool,
            self.manager.timeline,
            access_of(self.allocation),
        )
        if pool.orphaned:
            pool.prepare()
        # Transfers follow the commands, so waiting for them first saves a wake-up.
        have_arrived = True
        for event in self.awaited:
            have_arrived = timeline.wait_quietly(event) and have_arrived
        if not (self.awaited and timeline.reached(self.ticket)):
            timeline.settle(self.ticket)
        timeline.lock.enter()
        try:
            if not self.is_open:
                raise MappingError("the region was unmapped or freed before its array was ready.")
            if not self.is_ready:
                if timeline.unreported is not None or timeline.failures:
                    self.allocation.report_failure(self.mode != "discard")
                if not have_arrived:  # and another thread has taken the report
                    for event in self.awaited:
                        timeline.is_done(event)
                pool.check_access(self.allocation.segment, False)
                if access.defers_signals:
                    with uninterrupted:
                        self._enter()
                else:
                    self._enter()
        finally:
            timeline.lock.leave()
        return 0

    def _enter(self) -> int:
        access_of(self.allocation).enter_host(self.allocation, self)
        if self.transfers and self.is_open and not self.is_ready:
            self.allocation.claims.arriving.remove(self)
        self.is_ready = True
        return 0

    def end(self) -> None:
        """It waits for the device only to upload what another API is borrowing."""
        if self.is_open and (access_of(self.allocation).defers_signals or self.allocation.exposed):
            with uninterrupted:
                self._end()
        else:
            self._end()

    def _end(self) -> int:
        manager, pool = self.manager, self.manager.pool
        manager.lock.enter_regardless()
        try:
            if self.is_open:
                self._unlist()
                try:
                    with cython.critical_section(self):
                        array = None if self.array is None else self.array()
                    if array is not None:
                        make_read_only(array)
                    if not pool.orphaned:
                        self._hand_to_device()
                finally:
                    self.allocation.drop()
        finally:
            manager.lock.leave()
        return 0

    def _list(self) -> int:
        claims = self.allocation.claims
        self.allocation.retain()
        if self.kernel_thread:
            claims.kernels.append(self)
        else:
            claims.index_of(self).add(self)
        if self.transfers:
            claims.arriving.append(self)
        if not claims.count:
            self.manager.claimed.add(self.allocation)
        claims.count += 1
        self.allocation.segment.open_claims += 1
        self.is_open = True
        return 0

    def _unlist(self) -> int:
        claims, self.is_open = self.allocation.claims, False
        if self.kernel_thread:
            claims.kernels.remove(self)
        else:
            claims.index_of(self).remove(self)
        if self.transfers and not self.is_ready:
            claims.arriving.remove(self)
        if self.siblings is not None:
            self.siblings.discard(self)
        claims.count -= 1
        self.allocation.segment.open_claims -= 1
        if not claims.count:
            self.manager.claimed.remove(self.allocation)
        return 0

    def _hand_to_device(self) -> int:
        allocation, timeline = self.allocation, self.manager.timeline
        access = access_of(allocation)
        if self.is_ready and self.writes and self.stop - self.start == allocation.size:
            allocation.written = 0
        access.end_host(allocation, self)
        if self.awaited and not self.is_ready:
            # If one of them fails, so does this marker, and the next reader hears of it.
            allocation.follow(self.awaited)
            if allocation.written and not timeline.is_spoilt(allocation.written):
                allocation.written = allocation.ticket
        if allocation.exposed and not access.stays_with_host(allocation):
            hand_to_owner(allocation, self.start, self.stop)
        return 0

    def abandon(self) -> None:
        """For the finaliser of its holder. Unless it is a view, the backend's next call ends it.

        After a view there may be no next call: another process, or the owner's own queue, goes on.
        """
        lock, pool = self.manager.lock, self.manager.pool
        if self.is_view and not lock.is_mine() and lock.try_enter():
            call_from_finaliser(self.end)
            lock.leave()
        if self.is_open:
            self.manager.abandoned.append(self)
            pool.ask_for_attention()


@cython.no_gc
@cython.cclass
class Readers(Interval):
    """Other processes that are reading a range, which nothing here may write meanwhile."""

    if TYPE_CHECKING:
        is_over: Callable[[], object] | None  # may know before `has_ended` does
        has_ended: bool

    def are_done(self) -> bool:
        with cython.critical_section(self):
            is_over = self.is_over
        return bool(self.has_ended or (is_over is not None and is_over()))


class Untracker(Attachment):
    """Takes blocks out of `tracemalloc`. It is attached only while it has some."""

    observes = True

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.keys: set[int] = set()

    def freed(self, block: Any) -> None:
        self._untrack(cython.cast(cython.size_t, block))

    def closing(self) -> None:
        with cython.critical_section(self.pool):  # as `freed` is
            for key in list(self.keys):
                block = cython.cast(cython.pointer[Block], cython.cast(cython.size_t, key))
                if key in self.keys and not self.pool.is_pinned(block):
                    self._untrack(key)

    def _untrack(self, key: int) -> int:
        if key in self.keys:
            PyTraceMalloc_Untrack(_DOMAIN, key)
            self.keys.discard(key)
            if not self.keys:
                self.pool.detach(self)
        return 0
