# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: boundscheck=False, wraparound=False
"""A channel's hand-off: which slot holds which frame, who may touch it, and who must be woken.

Each shared word has one author. The writer's are on the board, which readers can't write. Each
reader's are on a seat that only it and the writer see. So a process can die at any instruction.

Stores release and loads acquire. Twice, each side stores a word and then loads the other's, with a
full fence between, so that at least one sees the other:

- A reader sets a slot's `held` bit and checks its number. The writer clears the number and checks
  the bit. So a slot is never both read and written.
- A waiter sets its `state` and checks its goal. The other side reaches the goal and checks `state`.
  So no wake-up is lost.

Within a process the GIL orders everything: only `wait` lets go of it.
"""

from __future__ import annotations

import os
import threading
from typing import Any

import cython
from cython.cimports.allocator_core.sharing.layout import (
    ASLEEP,
    AWAKE,
    DRAINED,
    JOINED,
    NEXT,
    WATCHED,
)
from cython.cimports.allocator_core.sharing.system import (
    ACQUIRE,
    POLLIN,
    RELEASE,
    SEQUENTIAL,
    eventfd_read,
    eventfd_write,
    fence,
    load,
    pollfd,
    store,
)
from cython.cimports.allocator_core.system.threads import sched_getcpu, sched_yield
from cython.cimports.cpython.exc import PyErr_CheckSignals

from allocator_core.errors import SharingError
from allocator_core.regions.storage import Memory
from allocator_core.sharing.waiting import EndOfStreamError
from allocator_core.system import lifecycle

if not cython.compiled:  # the .pxd imports these
    from allocator_core.sharing.waiting import deadline_after, poll_until
    from allocator_core.system.clock import now

_last_module = lifecycle.last_module
MOST_SLOTS = 64
PAGE_BYTES = 1024
_SPIN_SECONDS = cython.declare(cython.double, 50e-6)
_WAKING_SECONDS = cython.declare(cython.double, 100e-6)  # what an idle core may take to start
_TRUSTED_FILLS = cython.declare(cython.ulonglong, 8)
_DAY_SECONDS = cython.declare(cython.double, 86400.0)
_LEFT = cython.declare(cython.ulonglong, 0xFFFFFFFFFFFFFFFF)
_FINISHED = cython.declare(cython.ulonglong, 1)
_FAILED = cython.declare(cython.ulonglong, 2)


def bit(slot: int) -> int:
    return cython.cast(cython.ulonglong, 1) << slot  # type: ignore[no-any-return]


@cython.no_gc
@cython.cclass
class Post:
    """One party's page and the eventfd that wakes it. Owns both."""

    def __init__(self, memory: Memory, bell: int) -> None:
        self.memory = memory
        self.page = cython.cast("Presence *", cython.cast(cython.size_t, memory.host.address))
        self.descriptor = memory.handle
        self.bell = bell

    def wake(self) -> bool:
        """Call after a fence. Tell whether the party was asleep."""
        if load(cython.address(self.page.state), ACQUIRE) == AWAKE:
            return False
        eventfd_write(self.bell, 1)
        return True

    def alert(self, core: int) -> None:
        """Wake the party ahead of its news, unless it would take `core` from whoever makes them."""
        if load(cython.address(self.page.state), ACQUIRE) == ASLEEP and not self.ran_on(core):
            eventfd_write(self.bell, 1)

    def ran_on(self, core: int) -> bool:
        return load(cython.address(self.page.core), ACQUIRE) == core  # type: ignore[no-any-return]

    def __dealloc__(self) -> None:
        if self.memory is not None and _last_module.intact:
            os.close(self.bell)
            self.memory.release()


@cython.no_gc
@cython.cclass
class End:
    """What the writer and a reader have in common: holding slots, and waiting."""

    def __init__(self, own: Post, slots: int) -> None:
        self.own = own
        self.slots = slots
        self.turn = threading.Lock()  # there is one bell, so one thread sleeps on it at a time
        self.patience = _DAY_SECONDS  # of a thread that waits for its turn
        self.link: Any = None  # a socket that turns readable when the other side is gone
        self.link_descriptor = -1
        self.held = self.spins_to_skip = self.failed_spins = 0
        self.watched = self.sleeping = self.link_broken = self.closed = self.inherited = False
        self.was_rung = False
        self.spin_seconds = _SPIN_SECONDS

    def ready(self, goal: int, count: int) -> bool:
        return True

    def release(self, slot: int) -> None:
        """This process is done with a slot. A finaliser may call it."""

    def has_peer_on(self, core: int) -> bool:
        return False

    def require_open(self) -> int:
        if self.inherited:
            raise SharingError("this channel belongs to the parent process. Open it here by name.")
        if self.closed:
            raise SharingError("this channel is closed.")
        return 0

    def wait(self, goal: int, count: int, deadline: float) -> bool:
        """Tell whether `goal` was reached in time."""
        if now() >= deadline:
            PyErr_CheckSignals()
            if self.sleeping:
                return self.ready(goal, count)
        elif self._spin_if_it_pays(goal, count):
            PyErr_CheckSignals()
            return True
        while not self.turn.acquire(True, max(min(deadline - now(), self.patience), 0.0)):
            self.require_open()
            if self.ready(goal, count):
                return True
            if now() >= deadline:
                return False
        try:
            self.sleeping = True
            return self._sleep(goal, count, deadline)
        finally:
            self.sleeping = False
            if not self.inherited:
                self.announce(WATCHED if self.watched else AWAKE)
                self.refresh()
            self.turn.release()

    def note_core(self) -> int:
        core = sched_getcpu()
        if not self.own.ran_on(core):
            store(cython.address(self.own.page.core), core, RELEASE)
        return core  # type: ignore[no-any-return]

    def _spin_if_it_pays(self, goal: int, count: int) -> bool:
        """Waking takes longer than a quick answer. Where none comes, try less and less often."""
        core = self.note_core()
        if self.spins_to_skip:
            self.spins_to_skip -= 1
            return False
        if self._spin(goal, count, self.spin_seconds, core):
            self.failed_spins = 0
            return True
        self.spins_to_skip = (1 << self.failed_spins) - 1
        self.failed_spins = min(self.failed_spins + 1, 6)
        return False

    def _spin(self, goal: int, count: int, seconds: float, core: int) -> bool:
        stop = now() + seconds
        # Spinning would only delay a peer that needs this core. Any other yield helps a stranger.
        crowded = self.has_peer_on(core)
        while now() < stop:
            if self.ready(goal, count):
                return True
            if crowded:
                sched_yield()
        return False

    def _sleep(self, goal: int, count: int, deadline: float) -> bool:
        watch = cython.declare(pollfd[2])
        rings = cython.declare("uint64_t")
        watch[0].fd, watch[1].fd = self.own.bell, self.link_descriptor
        watch[0].events = watch[1].events = POLLIN
        while True:
            PyErr_CheckSignals()
            self.require_open()
            if self.was_rung:
                eventfd_read(self.own.bell, cython.address(rings))
            self.announce(ASLEEP)
            if self.ready(goal, count):
                self.was_rung = False
                return True
            had_time = poll_until(watch, 2, deadline)
            # The bell is silenced before the next sleep, when nobody is waiting for this side.
            self.was_rung = watch[0].revents != 0
            if watch[1].revents:
                self.link_broken = True
            if not self.closed and self.ready(goal, count):
                return True
            if not had_time:
                return False
            if self.was_rung and self.link_descriptor >= 0 and not self.closed:
                # The writer's alert: a frame is in the making.
                self.announce(AWAKE)
                if self._spin(goal, count, _SPIN_SECONDS + _WAKING_SECONDS, self.note_core()):
                    return True

    def announce(self, state: int) -> None:
        store(cython.address(self.own.page.state), state, RELEASE)
        fence(SEQUENTIAL)

    def watch(self) -> list[int]:
        """From now on, one of these descriptors is readable whenever there is no need to wait."""
        self.require_open()
        self.watched = True
        self.announce(WATCHED)
        self.refresh()
        return [self.own.bell] if self.link is None else [self.own.bell, self.link_descriptor]

    def refresh(self) -> None:
        rings = cython.declare("uint64_t")
        if self.watched and not self.sleeping:
            eventfd_read(self.own.bell, cython.address(rings))
            if self.ready(NEXT, 0):
                eventfd_write(self.own.bell, 1)

    def disown(self) -> None:
        """In a forked child, which mustn't speak for its parent or hide the parent's death."""
        self.inherited = self.closed = True
        if self.link is not None:
            self.link.close()


@cython.no_gc
@cython.cclass
class WritingEnd(End):
    def __init__(self, own: Post, slots: int, skips: bool) -> None:
        End.__init__(self, own, slots)
        self.board = cython.cast("Board *", self.own.page)
        self.readers: list[Post] = []
        self.skips = skips
        self.claimed_at = 0.0
        self.quick_fills = 0  # in a row
        # The sleeping thread may have another goal, and so sleep through this one's.
        self.patience = 0.002

    def admit(self, reader: Post) -> None:
        """The reader gets the frames that are published from now on."""
        seat = cython.cast("Seat *", cython.cast(Post, reader).page)
        store(cython.address(seat.cursor), self.board.published, RELEASE)
        self.readers.append(reader)
        self.own.wake()

    def dismiss(self, reader: Post) -> None:
        self.readers.remove(reader)
        self.own.wake()

    def count_readers(self) -> int:
        reader = cython.declare(Post)
        count = cython.declare(cython.Py_ssize_t, 0)
        for reader in self.readers:
            count += (
                load(cython.address(cython.cast("Seat *", reader.page).cursor), ACQUIRE) != _LEFT
            )
        return count  # type: ignore[no-any-return]

    def has_peer_on(self, core: int) -> bool:
        reader = cython.declare(Post)
        for reader in self.readers:  # noqa: SIM110  # A compiled method can't hold a generator.
            if reader.ran_on(core):
                return True
        return False

    def _slowest(self) -> int:
        slowest = self.board.published
        for reader in self.readers:
            seat = cython.cast("Seat *", reader.page)
            slowest = min(slowest, load(cython.address(seat.cursor), ACQUIRE))
        return slowest  # type: ignore[no-any-return]

    def _held_by_readers(self) -> int:
        """Read this after the cursors: a reader holds a slot before its cursor passes it."""
        taken = 0
        for reader in self.readers:
            taken |= load(cython.address(cython.cast("Seat *", reader.page).held), ACQUIRE)
        return taken

    def _choose(self) -> int:
        """The slot that all have read and is warmest in the cache, or else the oldest to skip."""
        slowest = self._slowest()
        taken = self.held | self._held_by_readers()
        best = oldest = -1
        for slot in range(self.slots):
            number = self.board.numbers[slot]
            if taken & bit(slot):
                continue
            if number <= slowest:
                if best < 0 or number > self.board.numbers[best]:
                    best = slot
            elif number != self.board.published and (
                oldest < 0 or number < self.board.numbers[oldest]
            ):
                oldest = slot
        return oldest if best < 0 and self.skips else best

    def ready(self, goal: int, count: int) -> bool:
        if goal == DRAINED:
            return self._slowest() == self.board.published and not self._held_by_readers()
        if goal == JOINED:
            return self.count_readers() >= count
        return self._choose() >= 0

    def claim(self) -> int:
        """A slot to write, or -1."""
        slot = self._choose()
        if slot < 0:
            return -1
        number = self.board.numbers[slot]
        store(cython.address(self.board.numbers[slot]), 0, RELEASE)
        fence(SEQUENTIAL)
        if self._held_by_readers() & bit(slot):
            store(cython.address(self.board.numbers[slot]), number, RELEASE)
            return -1
        self.held |= bit(slot)
        self.refresh()
        if self.quick_fills >= _TRUSTED_FILLS:
            # The readers' cores then start while the frame is filled.
            core = self.note_core()
            for reader in self.readers:
                reader.alert(core)
        self.claimed_at = now()
        return slot

    def publish(self, slot: int) -> int:
        number = self.board.published + 1
        store(cython.address(self.board.numbers[slot]), number, RELEASE)
        store(cython.address(self.board.published), number, RELEASE)
        self.quick_fills = self.quick_fills + 1 if now() - self.claimed_at < _WAKING_SECONDS else 0
        self._wake_readers()
        # The frame before is no longer the newest, so it may be skipped.
        self.own.wake()
        return number  # type: ignore[no-any-return]

    def release(self, slot: int) -> None:
        self.held &= ~bit(slot)
        if not self.inherited:
            self.own.wake()

    def _wake_readers(self) -> None:
        fence(SEQUENTIAL)
        self.spin_seconds = _SPIN_SECONDS
        for reader in self.readers:
            if reader.wake():
                self.spin_seconds = _SPIN_SECONDS + _WAKING_SECONDS

    def drain(self, timeout: float | None) -> bool:
        self.require_open()
        return self.ready(DRAINED, 0) or self.wait(DRAINED, 0, deadline_after(timeout))

    def wait_for_readers(self, count: int, timeout: float | None) -> bool:
        self.require_open()
        return self.wait(JOINED, count, deadline_after(timeout))

    def close(self, finished: bool) -> None:
        if not self.closed:
            self.closed = True
            store(cython.address(self.board.ending), _FINISHED if finished else _FAILED, RELEASE)
            self._wake_readers()
            self.own.wake()


@cython.no_gc
@cython.cclass
class ReadingEnd(End):
    """The writer counts its holds for as long as `link` is open, which is as long as this lives."""

    def __init__(self, own: Post, slots: int, writer: Post, link: Any) -> None:
        End.__init__(self, own, slots)
        self.writer = writer
        self.board = cython.cast("Board *", self.writer.page)
        self.seat = cython.cast("Seat *", self.own.page)
        self.cursor = load(cython.address(self.seat.cursor), ACQUIRE)
        self.link = link
        self.link_descriptor = link.fileno()

    def __dealloc__(self) -> None:
        if self.link is not None and _last_module.intact:
            self.link.close()

    def ready(self, goal: int, count: int) -> bool:
        return bool(
            load(cython.address(self.board.published), ACQUIRE) > self.cursor
            or load(cython.address(self.board.ending), ACQUIRE)
            or self.link_broken
        )

    def has_peer_on(self, core: int) -> bool:
        return self.writer.ran_on(core)

    def take(self) -> int:
        """Hold the next frame, or the newest if that is gone. Return its slot, or -1."""
        ending = load(cython.address(self.board.ending), ACQUIRE)
        chosen, wanted = -1, self.cursor
        # A scan that starts after this load sees every frame up to it that still exists.
        published = load(cython.address(self.board.published), ACQUIRE)
        for slot in range(self.slots if published > self.cursor else 0):
            number = load(cython.address(self.board.numbers[slot]), ACQUIRE)
            if number == self.cursor + 1:
                chosen, wanted = slot, number
                break
            if number > wanted:
                chosen, wanted = slot, number
        if chosen < 0:
            if ending == _FINISHED:
                raise EndOfStreamError("the writer has closed the channel.")
            if ending or self.link_broken:
                raise SharingError("the channel's writer failed or died before it closed.")
            return -1
        self.held |= bit(chosen)
        store(cython.address(self.seat.held), self.held, RELEASE)
        fence(SEQUENTIAL)
        if load(cython.address(self.board.numbers[chosen]), ACQUIRE) != wanted:
            self.release(chosen)
            return -1
        self.cursor = wanted
        store(cython.address(self.seat.cursor), wanted, RELEASE)
        self.refresh()
        return chosen

    def release(self, slot: int) -> None:
        self.held &= ~bit(slot)
        if not self.inherited:
            store(cython.address(self.seat.held), self.held, RELEASE)
            fence(SEQUENTIAL)
            self.writer.wake()

    def close(self, finished: bool) -> None:
        """Stop holding the writer back, except on the frames that are still in use."""
        if not self.closed:
            self.closed = True
            store(cython.address(self.seat.cursor), _LEFT, RELEASE)
            fence(SEQUENTIAL)
            self.writer.wake()
            self.own.wake()
