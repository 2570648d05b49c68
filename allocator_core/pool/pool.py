# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""The pool as the rest of the package sees it: take, retain, release, trim and figures."""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.allocator_core.system.mutex import hold, let_go
from cython.cimports.allocator_core.system.pages import resident_eighths

from allocator_core.errors import BackendUnavailableError
from allocator_core.pool import forks
from allocator_core.pool.giving_back import GivingBack
from allocator_core.pool.policy import Policy
from allocator_core.pool.shutdown import Shutdown
from allocator_core.pool.supply import Supply
from allocator_core.system import background, lifecycle
from allocator_core.system.cpython import never_drop
from allocator_core.system.interrupts import call_whole, uninterrupted
from allocator_core.system.unraisable import call_unraisably

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.attachment import Attachment, HeldBlock, Progress, hold_block
    from allocator_core.pool.cache import KEPT, OVERFLOWED, RECYCLED, UNPINNED, WITHHELD, Cache
    from allocator_core.pool.memory import Owner
    from allocator_core.pool.settings import Settings
    from allocator_core.pool.slabs import BlockInUse, Request, Slab, Slabs
    from allocator_core.pool.upstream import Upstream
    from allocator_core.system.waiting import fork_count

    Pointer = Any
    INSPECT = LOST = RECYCLE = SHARED = QUICK = THOROUGH = 0

_RETRY_SECONDS = 0.01
_last_module = lifecycle.last_module

_open_pools: set[Pool] = set()
"""Pools that hold memory. These references keep the collector off plugins that still have some."""


class Reclaimer:
    """Runs the steps that a finaliser may not: those that call a driver or the plugin.

    A withheld block is `returned`, passes each attachment in turn, and ends in the cache. Callers
    hold the pool's lock, which the background thread's chores only try.
    """

    def __init__(self, giving_back: GivingBack) -> None:
        self.giving_back, self.attachments = giving_back, giving_back.attachments
        self.cache, self.progress = giving_back.slabs.cache, giving_back.progress
        self.lock = self.progress.lock
        self.awaiting_commands = giving_back.awaiting_commands
        self.awaiting_driver = giving_back.awaiting_driver
        self.returned: list[HeldBlock] = []
        self.has_retired, self.untouched_bytes = False, 0
        self.forks = fork_count()

    def is_unaware_of_fork(self) -> bool:
        """Finalisers can run in a child before the pool has marked the parent's handles."""
        return bool(self.forks != fork_count())

    def catch_up(self) -> None:
        """`reclaim`, with fresh news of the device."""
        if not self.cache.closed:
            self.progress.poll()
            self.reclaim(False)

    def reclaim(self, wait: bool = False) -> None:
        """Do the work that finalisers have left. With `wait`, also what waits for the device."""
        if self.cache.closed or self.is_unaware_of_fork():
            return
        self.cache.set_attention(False)
        try:
            is_left = False
            self._pass_on_returned()
            for attachment in self.attachments[:]:  # Observers come and go without the lock.
                is_left = attachment.collect(wait) or is_left
                self._pass_on_returned()
            if self.untouched_bytes:
                size, self.untouched_bytes = self.untouched_bytes, 0
                self.cache.lower_demand(size)
                self.giving_back.shrink(self.cache.over_budget(0))
            if self.has_retired or self.cache.has_overflowed(0):
                self.giving_back.enforce_bounds()
                self.has_retired = False
            if self.awaiting_commands or self.awaiting_driver:
                self.giving_back.release_finished(wait)
        except BaseException:
            self.cache.ask_for_attention()
            raise
        if is_left or self.awaiting_commands or self.awaiting_driver:
            self.cache.plan_sweep()

    def _pass_on_returned(self) -> int:
        while self.returned and not self.cache.closed:
            held = self.returned.pop()
            for attachment in self.attachments[held.stage :]:
                held.stage += 1
                try:
                    if not held.block or attachment.keep(held):
                        break
                except BaseException:
                    held.stage -= 1
                    self.returned.append(held)
                    raise
            else:
                self._take_back(held)
        return 0

    def _take_back(self, held: HeldBlock) -> None:
        block, held.block = held.block, cython.NULL
        if not block or self.cache.closed:
            return
        # Untouched pages would be used in place of resident ones, and would inflate the budget.
        if block.fate == INSPECT and resident_eighths(block.address, block.capacity) < 3:
            self.untouched_bytes += block.capacity
        hold(cython.address(self.cache.mutex))
        block.ticket = max(block.ticket, held.ticket)
        if block.fate in (RECYCLE, INSPECT):
            block.fate = RECYCLE
            self.cache.recycle(block)
            self.cache.unlock(RECYCLED)
        else:  # It is never used again, so its slab goes back as soon as that is idle.
            block.state, block.slab.retired, self.has_retired = LOST, True, True
            self.cache.leave_slab(block.slab)
            self.cache.unlock(KEPT)

    def sweep_when_due(self) -> float | None:
        """The pool's lasting chore. A release plans a sweep, as does a sweep that leaves any."""
        seconds = self.cache.seconds_to_sweep()
        if seconds > 0 and not self.cache.has_overflowed(0):
            return seconds
        if not self.lock.call_if_free(self._sweep if seconds <= 0 else self.catch_up):
            return _RETRY_SECONDS
        return self.cache.seconds_to_sweep()

    def _sweep(self) -> None:
        self.cache.begin_sweep()
        self.catch_up()
        if not self.cache.closed:
            self.giving_back.sweep()

    def reclaim_if_free(self) -> float | None:
        """`reclaim`, unless the lock is taken. As a chore, it then tries again."""
        return None if self.lock.call_if_free(self.reclaim) else _RETRY_SECONDS


class Pool:
    """One backend's memory. It refers to no region and not to the backend, so those free promptly.

    A hit and a release take only the cache's mutex. All else happens under `lock`. With no GIL, its
    critical section guards `observers`, and keeps `close` off a block that is changing hands.
    """

    def __init__(self, upstream: Upstream, progress: Progress, settings: Settings) -> None:
        self.upstream, self.settings = upstream, settings
        self.source, self.lock = upstream.source, progress.lock
        # If a cgroup's limit rises later, larger requests are served by the slow path.
        self.unit, self.largest = settings.unit, settings.largest
        self.by_descriptor = settings.by_descriptor
        self.closed = False
        self.orphaned = False  # in a forked child, where the driver doesn't work
        self.attachments: list[Attachment] = []
        self.observers: list[Attachment] = []
        self.checkers: list[Attachment] = []

        self.cache = Cache(settings.unit)
        self.slabs = Slabs(self.cache)
        policy = Policy(settings, self.cache, upstream.capacity)
        self.giving_back = GivingBack(policy, upstream, progress, self.slabs, self.attachments)
        self.reclaimer = Reclaimer(self.giving_back)
        self.supply = Supply(policy, upstream, self.giving_back, self.reclaimer.reclaim)
        self.shutdown = Shutdown(self.giving_back, self._end)
        self._use_progress(progress)
        _open_pools.add(self)
        background.add(self.reclaimer.sweep_when_due, float("inf"))

    def _use_progress(self, progress: Progress) -> None:
        self.cache.progress = self.giving_back.progress = self.reclaimer.progress = progress
        self.cache.completed = cython.address(self.reclaimer.progress.completed)

    def take(self, size: int) -> Pointer:
        """The hit path: a block, or NULL if it takes `acquire`."""
        if size > self.largest or self.cache.observed or self.orphaned:
            return cython.NULL
        return self.cache.take(size, 1, QUICK)

    def take_for_device(self, size: int) -> Pointer:
        """`take` for work on the in-order queue, to which a busy block is as good as any."""
        if size > self.largest or self.cache.observed or self.orphaned:
            return cython.NULL
        return self.cache.take(size, 1, THOROUGH)

    def acquire(self, size: int, alignment: int, owner: Owner) -> Pointer:
        """A block, by any means. `alignment` is a power of two."""
        return self._acquire(size, alignment, owner, self.lock.is_mine())

    def _acquire(self, size: int, alignment: int, owner: Owner, is_nested: bool) -> Pointer:
        self._begin_call()
        alignment = max(alignment, self.unit)
        block = self.cache.take(size, alignment, QUICK) if size <= self.largest else cython.NULL
        if not block:
            block = self._miss(size, alignment, owner, is_nested)
        if self.cache.observed:
            try:
                self._tell_allocated(block)
            except BaseException:
                self.release(block, False, 0, False)
                raise
        return block

    def _miss(self, size: int, alignment: int, owner: Owner, is_nested: bool) -> Pointer:
        self.refuse_impossible(size)
        request = Request.__new__(Request)
        request.cache, request.size, request.alignment = self.cache, size, alignment
        request.owner, request.is_nested, request.asked = owner, is_nested, size
        self.lock.enter()
        try:
            self._serve(request)
            for checker in self.checkers:
                held = hold_block(request.block, [], False)
                held.block = cython.NULL
                try:
                    checker.guard(held)
                finally:
                    request.block.ticket = held.ticket
        except BaseException:
            if request.block:
                outcome = self.cache.release(request.block, False, 0, False)
                self._finish_release(outcome, request.block, False)
            raise
        finally:
            request.owner = None  # type: ignore[assignment]
            self.lock.leave()
        return request.block

    def _serve(self, request: Request) -> int:
        while not request.block:
            self._begin_call()
            self.reclaimer.catch_up()
            self.supply.serve(request)
            if not request.block and not self.closed:
                raise MemoryError("no memory is left for the pool's own records")
        return 0

    def _tell_allocated(self, block: Pointer) -> int:
        with cython.critical_section(self):
            observers = self.observers
        for observer in observers:
            observer.allocated(block)
        return 0

    def take_pinned(self, size: int) -> Pointer:
        """`take` for a caller that keeps only the address, and may not have the GIL."""
        if size > cython.cast(cython.size_t, self.largest) or self.orphaned:
            return cython.NULL
        return self.cache.take_pinned(size)

    def acquire_pinned(self, size: int, owner: Owner) -> Pointer:
        """`acquire` for a caller that keeps only the address. The block's one holder is a pin."""
        self.refuse_impossible(size)
        is_nested = self.lock.is_mine()
        self.lock.enter()  # Until it is pinned, `close` would take the block's slab.
        try:
            block = self._acquire(size, 1, owner, is_nested)
            self.cache.hand_to_pin(block)
        finally:
            self.lock.leave()
        return block

    def wait_until_idle(self, block: Pointer) -> int:
        return self.reclaimer.progress.settle(block.ticket)

    def retain(self, block: Pointer) -> None:
        """Add a pin: a holder that keeps the block's memory past `close`."""
        self.cache.retain(block)

    def is_pinned(self, block: Pointer) -> bool:
        return self.cache.is_pinned(block)

    def release(self, block: Pointer, pinned: bool, ticket: int, was_exposed: bool) -> None:
        """A pin or the owner lets go, after commands up to `ticket`. Safe in a finaliser.

        If it `was_exposed` to users that no ticket covers, attachments get to `keep` it.
        """
        # An owner outlasts its pins, and a block with no owner has only one.
        if self.cache.observed and not (pinned and block.owned):
            self._tell_freed(block)
        outcome = self.cache.release(block, pinned, ticket, was_exposed)
        if outcome >= OVERFLOWED:
            self._finish_release(outcome, block, was_exposed)

    def _tell_freed(self, block: Pointer) -> None:
        with cython.critical_section(self):
            for observer in self.observers:
                observer.freed(block)

    def _finish_release(self, outcome: int, block: Pointer, was_exposed: bool) -> int:
        if outcome == UNPINNED:
            return self.unpinned_after_close()
        if outcome == WITHHELD:
            returned, is_large = self.reclaimer.returned, False
            with cython.critical_section(self):
                if not self.closed:
                    is_large = block.fate == INSPECT  # It may put the cache over its limit.
                    returned.append(hold_block(block, returned, was_exposed))
            self.cache.ask_for_attention()
            if is_large:  # Last, as it may start the collector, and a `close` frees the block.
                background.add(self.reclaimer.reclaim_if_free, 0.05)
        # The program may need a descriptor before any other thread has had a turn, and a plugin
        # that wipes shouldn't be left waiting with a secret.
        is_urgent = not self.upstream.reusable or (
            self.by_descriptor and self.cache.has_overflowed(len(self.reclaimer.returned))
        )
        if is_urgent and _last_module.intact and not self.lock.is_mine():
            call_whole(self.reclaimer.reclaim_if_free)
        return 0

    def mark_as_shared(self, block: Pointer) -> None:
        """Another process may use the block from now on, so it is never recycled."""
        hold(cython.address(self.cache.mutex))
        block.fate = SHARED
        let_go(cython.address(self.cache.mutex))

    def expect_work(self) -> None:
        """After `close`: a pin that is about to go may have been used in commands since."""
        self.shutdown.has_unseen_work = True

    def unpinned_after_close(self) -> int:
        if _last_module.intact and not (self.orphaned or self.reclaimer.is_unaware_of_fork()):
            call_whole(self.shutdown.release_from_finaliser)
        return 0

    def ask_for_attention(self) -> None:
        """For an attachment with something to `collect`. Safe in a finaliser."""
        self.cache.ask_for_attention()

    def plan_sweep(self) -> None:
        """For an attachment that has cached something. Safe in a finaliser."""
        self.cache.plan_sweep()

    def prepare(self) -> int:
        """Begin one of the backend's own calls."""
        if self.cache.attention or self.orphaned:
            self._begin_call()
        if self.checkers:
            for checker in self.checkers[:]:
                checker.check(False)
        return 0

    def _begin_call(self) -> int:
        if self.orphaned:
            raise BackendUnavailableError(
                "this backend was opened before a fork, and its driver doesn't survive one. "
                "Start the process with multiprocessing's 'spawn' method and open one there."
            )
        if self.closed:
            raise BackendUnavailableError("this backend is closed. Open another.")
        self.drain()
        return 0

    def drain(self) -> None:
        """Do what finalisers have left to do, if anything. Never waits for the device."""
        if self.cache.attention:
            self.lock.enter()
            try:
                self.reclaimer.reclaim(False)
            finally:
                self.lock.leave()

    def catch_up(self) -> None:
        """`drain`, and take back all that the device is done with."""
        with self.lock:
            self.reclaimer.catch_up()

    def trim(self) -> None:
        with self.lock:
            self.prepare()
            for _ in range(2):  # Waiting frees the arrays that only a command still held.
                self.reclaimer.reclaim(True)
            if not self.closed:
                self.giving_back.give_back_all(True)

    def refuse_impossible(self, size: int) -> None:
        """Raise `OutOfMemoryError` for a size that not even an empty pool could serve."""
        self.supply.refuse_impossible(size)

    def figures(self) -> dict[str, int]:
        """After `close`, only what pins hold counts as live."""
        figures: dict[str, int] = cython.cast(object, self.cache.read())
        for name in ("reserved_bytes", "peak_reserved_bytes"):
            figures[name] = min(figures[name], self.settings.most_bytes)
        if self.closed:
            with self.lock:
                slabs = [self.slabs.blocks_in_use(slab) for slab in self.all_slabs()]
            sizes = [block.size for blocks in slabs for block in blocks if block.pins]
            figures["live_bytes"] = sum(sizes) + self.slabs.in_lanes.live_bytes
            figures["live_blocks"] = len(sizes) + self.slabs.in_lanes.live_blocks
        return figures

    @property
    def reserved_bytes(self) -> int:
        return self.cache.reserved_bytes

    def all_slabs(self) -> list[Slab]:
        return list(self.slabs.members)

    def shared_blocks(self) -> dict[Slab, list[BlockInUse]]:
        """The live blocks of each slab that a fork wouldn't copy. Hold the lock."""
        return {slab: self.slabs.blocks_in_use(slab) for slab in forks.shared_slabs(self.slabs)}

    def check(self) -> None:
        """Raise `AssertionError` unless the records agree with each other."""
        with self.lock:
            members = self.all_slabs()
            hold(cython.address(self.cache.mutex))
            fault = self.slabs.fault(members)
            let_go(cython.address(self.cache.mutex))
        if fault:
            raise AssertionError(fault)

    def attach(self, attachment: Attachment) -> None:
        """Attachments that keep or check blocks come first and stay: see `HeldBlock.stage`."""
        self.attachments.append(attachment)
        if attachment.checks:
            self.checkers.append(attachment)
        self._list_observers()

    def detach(self, attachment: Attachment) -> None:
        try:
            self.attachments.remove(attachment)
        except ValueError:
            return
        self._list_observers()

    def _list_observers(self) -> None:
        """The observers get a new list, so that one can leave in the middle of a call."""
        observed, seen = cython.declare(cython.bint), None
        while seen != self.attachments:  # Another thread may have sorted an older list later.
            seen = self.attachments[:]
            observers = _observers_among(seen)
            observed = len(observers) > 0
            with cython.critical_section(self):
                self.cache.observed, self.observers = observed, observers

    def check_everything(self) -> None:
        if not self.closed and not self.orphaned:
            for checker in self.checkers[:]:
                checker.check(True)

    def check_access(self, wrapper: Any, is_export: bool) -> None:
        for checker in self.checkers:
            checker.check_access(wrapper, is_export)

    def note_copy(self, size: int, cause: str) -> None:
        with cython.critical_section(self):
            observers = self.observers
        for observer in observers:
            observer.copied(size, cause)

    def close(self) -> None:
        """Take no more requests. Memory goes back with `release_unpinned`."""
        with self.lock, uninterrupted:
            if self.closed or self.orphaned:
                return
            if self.cache.observed:
                call_unraisably(self.drain)
            for attachment in self.attachments[:]:
                call_unraisably(attachment.closing)
            if not self.closed:  # A finaliser may have come first.
                with cython.critical_section(self):
                    self.closed = True
                    self.slabs.close()
                del self.checkers[:], self.reclaimer.returned[:]
                background.remove(self.reclaimer.sweep_when_due)

    def release_unpinned(self, from_finaliser: bool = False) -> None:
        if from_finaliser:
            self.unpinned_after_close()
        elif not (self.orphaned or self.reclaimer.is_unaware_of_fork()):
            self.shutdown.release()

    def _end(self) -> None:
        _open_pools.discard(self)
        del self.attachments[:]

    def _mark_shared_blocks(self) -> None:
        if not self.closed:
            forks.keep_shared_blocks_apart(self.slabs)

    def _enter_child(self) -> None:
        self.lock.renew()
        self.cache.begin_sweep()
        if not self.reclaimer.progress.survives_fork:
            self._orphan()
        for attachment in self.attachments:
            attachment.enter_child()
        forks.leave_handles_to_parent(self.slabs)
        self.reclaimer.forks = fork_count()
        if self.closed:
            self.unpinned_after_close()
        else:
            background.add(self.reclaimer.sweep_when_due, float("inf"))
        # A fork from inside one of the pool's own steps leaves this to the next call.
        self.reclaimer.has_retired = self.cache.attention = True
        if not self.lock.is_mine() and not self.closed:
            with self.lock:
                # Not `reclaim`, whose `collect` would run before the attachments' own fork hooks.
                self.reclaimer._pass_on_returned()
                self.giving_back.give_back_all(False)

    def _orphan(self) -> None:
        """The driver is dead here, so drop all that would call it. Freed memory still goes."""
        never_drop((self, self.reclaimer.progress, self.attachments[:]))
        del self.attachments[:], self.checkers[:]
        self.orphaned = True
        self._list_observers()
        self._use_progress(Progress())
        self.reclaimer.progress.completed = 1 << 62


@cython.cfunc  # type: ignore[untyped-decorator]
def _observers_among(attachments: list[Attachment]) -> list[Attachment]:
    return [each for each in attachments if each.observes]


def _close_all() -> None:
    """A kernel that outlives the interpreter would run on memory that is gone."""
    for pool in list(_open_pools):
        call_unraisably(pool.close)
        call_unraisably(pool.release_unpinned)


def _mark_all_shared_blocks() -> None:
    for pool in list(_open_pools):
        pool._mark_shared_blocks()


def _enter_child() -> None:
    for pool in list(_open_pools):
        call_unraisably(pool._enter_child)


lifecycle.at_exit(_close_all)
# Both before and after, since other threads can allocate between the first call and the fork.
lifecycle.at_fork(
    before=_mark_all_shared_blocks, in_parent=_mark_all_shared_blocks, in_child=_enter_child
)
