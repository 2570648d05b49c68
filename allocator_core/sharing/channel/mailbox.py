# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""The hand-off of a frame, in memory that the writer shares with one group of readers.

A reader that names no group is a group of one. Each frame that the group may take, or holds, has an
entry in its mailbox. The entry's state says who holds it:

    NOBODY --writer posts--> OFFERED --member takes--> the member --releases--> NOBODY
       ^------writer withdraws--'  ^--it dies holding the frame--'

The writer fills in an entry that nobody holds, and then stores its state with release. Every other
step is one sequentially consistent compare-and-swap of the state, which has the frame's number.
So one side wins each race, a late step can't hit a later frame, and a process may die anywhere.

The writer may also take an entry from a member that holds too many, and retires its buffer then.
It trusts nothing in a mailbox, so a reader that scribbles there spoils only its own group's frames.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.sharing.channel.layout import (
    DEATHS,
    DONE,
    ENTRIES,
    EXEMPT,
    FAILED,
    FINISHED,
    FORWARDED,
    HOLDER,
    LOOPED,
    MEMBERS,
    MOST_DEATHS,
    NOBODY,
    NOTE_BYTES,
    NUMBER_SHIFT,
    OFFERED,
    ONE_DEATH,
    OPEN,
    PASSED,
    RETIRED,
    Page,
)
from cython.cimports.allocator_core.system.atomics import (
    ACQUIRE,
    RELAXED,
    RELEASE,
    SEQUENTIAL,
    add,
    fence,
    load,
    replace,
    store,
)
from cython.cimports.allocator_core.system.waiting import fork_count
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.libc.errno import errno
from cython.cimports.posix import mman

from allocator_core.regions.lending import FrameLease
from allocator_core.sharing.channel.bells import Waiter
from allocator_core.system import background

if not cython.compiled:  # the .pxd imports these
    from allocator_core.regions.lending import may_be_busy, poll_commands
    from allocator_core.sharing.channel.bells import Bell

    PyEval_GetFrame: Any = None

MAILBOX_BYTES: int = cython.sizeof(Page)
MOST_MEMBERS: int = MEMBERS
MOST_NOTE_BYTES: int = NOTE_BYTES
# The standard library's functions that catch what a process's or a thread's target raises.
_CATCHERS = "BaseProcess._bootstrap", "Thread._bootstrap_inner"
# Declared, so that it outlasts the wiping of the module.
_is_finalizing = cython.declare(object, sys.is_finalizing)


@cython.no_gc
@cython.cclass
class Mailbox:
    """The mapping, and the steps that both sides take. None of them needs a lock."""

    def __init__(self, descriptor: int, redelivers: bool) -> None:
        access = mman.PROT_READ | mman.PROT_WRITE
        address = mman.mmap(cython.NULL, MAILBOX_BYTES, access, mman.MAP_SHARED, descriptor, 0)
        if address == mman.MAP_FAILED:
            code = errno
            raise OSError(code, os.strerror(code))
        self.page = cython.cast("Page *", address)
        self.redelivers = redelivers

    def __dealloc__(self) -> None:
        if self.page:
            mman.munmap(self.page, cython.sizeof(Page))

    def state(self, index: int) -> int:
        return load(cython.address(self.page.entries[index].state), ACQUIRE)  # type: ignore[no-any-return]

    def used(self) -> int:
        return min(load(cython.address(self.page.used), ACQUIRE), ENTRIES)  # type: ignore[no-any-return]

    def ending_of(self, member: int) -> int:
        return load(cython.address(self.page.endings[member]), ACQUIRE)  # type: ignore[no-any-return]

    def change(self, index: int, state: int, remove: int, put: int) -> bool:
        """Change bits of an entry's state, unless its frame or holder differ from `state`'s."""
        while True:
            found = self.state(index)
            if (found ^ state) & ~(DEATHS | RETIRED | FORWARDED | EXEMPT | DONE | PASSED | LOOPED):
                return False
            word = cython.address(self.page.entries[index].state)
            if replace(word, found, found & ~remove | put):
                return True

    def reclaim(self, index: int, member: int) -> bool:
        """Take a frame from a member that died or failed, and offer it again if the group may."""
        state = self.state(index)
        if state & HOLDER != member:
            return False
        put = RETIRED if state & FORWARDED else 0
        if self.redelivers and self.ending_of(member) != FINISHED and not state & DONE:
            deaths = (state & DEATHS) + ONE_DEATH
            put |= MOST_DEATHS if deaths >= MOST_DEATHS else deaths | OFFERED
        return self.change(
            index, state, DEATHS | FORWARDED | EXEMPT | PASSED | LOOPED | HOLDER, put
        )

    def oldest(self, holder: int, without: int = 0) -> int:
        """The index of the oldest entry with this holder and none of those marks, or -1."""
        oldest, lowest = -1, 0
        for index in range(self.used()):
            state = self.state(index)
            if state & (HOLDER | without) == holder and (oldest < 0 or state < lowest):
                oldest, lowest = index, state
        return oldest


@cython.no_gc
@cython.cclass
class Inbox(Mailbox):
    """A member's side. The writer counts its holds while `link` is open, so each keeps this."""

    def __init__(
        self, descriptor: int, redelivers: bool, member: int, link: Any, bells: list[Bell]
    ) -> None:
        Mailbox.__init__(self, descriptor, redelivers)
        self.member, self.link, self.forks = member, link, fork_count()
        self.borrower_bell, self.server_bell = bells
        self.life_sign: Any = None  # shows the other members that this one is alive
        self.has_lost_writer = False  # The link has ended.
        self.awaits_others = False  # The stream has ended, but another member may yet die.
        self.doubtful: list[tuple[int, int, bool]] = []  # the frames that `_may_be_failing` kept
        self.leases = self.forwarded = 0  # the `Hold`s that exist, by whether others have them too

    def take(self, buffers: dict[int, Any], loops: int) -> Hold | None:
        """Hold the oldest frame on offer. None if there is none, or its buffer is yet to come."""
        may_come = not self.has_lost_writer
        self.release_doubtful()
        while self.oldest(OFFERED) >= 0:
            # The first search may have passed an entry just before an older frame was put there.
            index = self.oldest(OFFERED)
            state = 0 if index < 0 else self.state(index)
            if state & HOLDER != OFFERED:
                continue
            entry = cython.address(self.page.entries[index])
            hold = Hold.__new__(Hold)
            hold.buffer_id = entry.buffer
            hold.buffer = buffers.get(hold.buffer_id)
            if hold.buffer is None:
                if may_come:
                    break
                # It was left out while this reader was far behind, and the writer has died since.
                self.change(index, state, HOLDER, NOBODY)
                continue
            if not self.change(index, state, HOLDER, self.member):
                continue
            hold.inbox, hold.index, hold.state = self, index, state & ~HOLDER | self.member
            add(cython.address(self.leases), 1, RELAXED)
            hold.number, hold.missed = state >> NUMBER_SHIFT, entry.missed
            hold.timestamp, hold.is_foreign = entry.timestamp, entry.is_foreign != 0
            text = cython.cast(cython.p_char, self.page.notes[index].text)
            hold.meta = _note(text, entry.meta_size)
            hold.description = _note(text + len(hold.meta), entry.description_size)
            # The writer may have taken the entry for another frame meanwhile.
            if self.change(index, hold.state, 0, 0):
                self.awaits_others = False
                return hold
        # Each loop holds its last frame, so enough members or threads would take every slot.
        if self.redelivers:
            self.exempt_oldest(1)
        if loops > 1:
            self.mark(self.oldest(self.member, EXEMPT | LOOPED), LOOPED, loops - 1)
        return None

    def release_doubtful(self) -> None:
        """For a member that reads on or closes, which settles whether it has failed."""
        while self.doubtful:
            try:
                index, state, is_foreign = self.doubtful.pop()
            except IndexError:  # Another thread was first.
                return
            self.release(index, state, is_foreign, False)

    def is_finished(self) -> bool:
        """Whether the writer has closed cleanly."""
        return bool(load(cython.address(self.page.ending), ACQUIRE) == FINISHED)

    def note_hang_up(self) -> None:
        self.has_lost_writer = True

    def await_others(self, does: bool) -> None:
        self.awaits_others = does

    def has_ended(self) -> bool:
        """Whether the writer will post no more."""
        return bool(self.has_lost_writer or load(cython.address(self.page.ending), ACQUIRE))

    def has_offer(self) -> bool:
        return self.oldest(OFFERED) >= 0

    def count_leases(self) -> int:
        return load(cython.address(self.leases), RELAXED)  # type: ignore[no-any-return]

    def count_slots_held(self) -> int:
        """How many slots are taken by frames that any member holds."""
        count = 0
        for index in range(self.used()):
            state = self.state(index)
            count += not state & EXEMPT and state & HOLDER not in (NOBODY, OFFERED)
        return count

    def exempt_oldest(self, most: int) -> bool:
        """Let one more held frame take no slot, unless `most` take none. Tell whether it did."""
        return self.mark(self.oldest(self.member, EXEMPT), EXEMPT, most)

    def mark(self, index: int, mark: int, most: int) -> bool:
        """Mark a held frame, unless `most` have that mark. Each forwarded one adds a LOOPED."""
        most += load(cython.address(self.forwarded), RELAXED) if mark == LOOPED else 0
        for other in range(self.used()):
            most -= self.state(other) & (HOLDER | mark) == self.member | mark
        if index < 0 or most <= 0:
            return False
        self.change(index, self.state(index) & ~HOLDER | self.member, 0, mark)
        self.tell_writer(False)
        return True

    def mark_held(self, mark: int = DONE) -> None:
        for index in range(self.used()):
            self.change(index, self.state(index) & ~HOLDER | self.member, 0, mark)

    def retire_held(self) -> None:
        if self.forks == fork_count():
            self.mark_held(RETIRED)

    def disown(self) -> None:
        self.link.close()
        if self.life_sign is not None:
            self.life_sign.close()

    def frames_of_others(self) -> list[tuple[int, int, int]]:
        """The index, holder and buffer of each frame that this member may yet get."""
        frames = []
        for index in range(self.used()):
            holder = self.state(index) & HOLDER
            if holder not in (NOBODY, self.member):
                member = holder if holder <= MEMBERS else NOBODY
                if not self.state(index) & DONE and self.ending_of(member) != FINISHED:
                    frames.append((index, member, self.page.entries[index].buffer))
        return frames

    def has_frame_in(self, buffer_id: int) -> bool:
        """Whether any member holds a frame in that buffer, or may take one."""
        for index in range(self.used()):
            if self.state(index) & HOLDER and self.page.entries[index].buffer == buffer_id:
                return True
        return False

    def release(self, index: int, state: int, is_foreign: bool, is_doubtful: bool) -> None:
        if is_doubtful and self.ending_of(self.member) == OPEN:
            self.doubtful.append((index, state, is_foreign))
        elif self.ending_of(self.member) == FAILED and self.redelivers:
            if self.state(index) >> NUMBER_SHIFT == state >> NUMBER_SHIFT:
                self.reclaim(index, self.member)
                self.tell_writer(True)
        elif self.change(index, state, FORWARDED | HOLDER, NOBODY):
            self.tell_writer(is_foreign)

    def tell_writer(self, needs_server: bool) -> None:
        """Call after a fence or a compare-and-swap. On arm64 a weaker load may pass the latter."""
        if load(cython.address(self.page.is_writer_listening), SEQUENTIAL):
            self.borrower_bell.ring()
        if needs_server:
            self.server_bell.ring()

    def close(self, finished: bool) -> None:
        """Stop holding the writer back, except on the frames that are still in use."""
        if self.ending_of(self.member) == OPEN:
            ending = FINISHED if finished else FAILED
            store(cython.address(self.page.endings[self.member]), ending, RELEASE)
            fence(SEQUENTIAL)
            self.release_doubtful()
            self.tell_writer(True)


def _may_be_failing() -> bool:
    """Whether a frame that is dropped here may be going with an exception, its work not done.

    That is so in an exception's handlers, and once a thread has left the program's code. Python
    then drops an uncaught exception, and with it the variables of the functions that it ended.
    """
    if _is_finalizing() or sys.exception() is not None:
        return True
    # In a finaliser, Python 3.14's `sys._getframe` can return any object.
    if caller := PyEval_GetFrame():
        return cython.cast(object, caller).f_code.co_qualname in _CATCHERS
    # That no Python code is running is usual in a C library's threads.
    return threading.get_ident() == threading.main_thread().ident


def _note(text: bytes, size: int) -> bytes:
    return PyBytes_FromStringAndSize(text, max(0, min(size, NOTE_BYTES)))  # type: ignore[no-any-return]


@cython.no_gc
@cython.cclass
class Hold(FrameLease):
    """The lease of a received frame, whose end releases the frame's entry."""

    if TYPE_CHECKING:
        inbox: Inbox
        index: int
        state: int
        number: int  # from 1
        missed: int
        timestamp: int
        meta: bytes
        description: bytes  # empty for the channel's own
        is_foreign: bool
        size: int
        buffer_id: int
        buffer: Any
        forwards: int  # how many channels' readers may have the frame

    def retire(self) -> None:
        """Keep the writer from ever reusing the frame's buffer."""
        if self.inbox.forks == fork_count():
            self.inbox.change(self.index, self.state, 0, RETIRED)

    def before_export(self) -> None:
        self.retire()

    def count_forwards(self, more: int) -> None:
        """If this process ends while the count is up, the writer retires the buffer."""
        forwards = add(cython.address(self.forwards), more, SEQUENTIAL)
        change = (forwards == more) - (forwards == 0)
        add(cython.address(self.inbox.leases), -change, RELAXED)
        add(cython.address(self.inbox.forwarded), change, RELAXED)
        if more > 0 and self.inbox.forks == fork_count():
            self.inbox.change(self.index, self.state, 0, FORWARDED)
            self.inbox.mark(self.index, LOOPED, 0)

    def marker(self) -> Callable[[], None]:
        """What marks the frame as passed, without holding it or its connection."""
        return functools.partial(_mark_passed, weakref.ref(self.inbox), self.index, self.state)

    def put_back(self) -> None:
        """Offer the frame again, as it couldn't be given to the caller."""
        inbox, self.inbox = self.inbox, None  # type: ignore[assignment]
        add(cython.address(inbox.leases), -1, RELAXED)
        inbox.change(self.index, self.state, HOLDER, OFFERED)
        inbox.tell_writer(True)

    def __dealloc__(self) -> None:
        if self.inbox is None or self.inbox.forks != fork_count():
            return
        if self.forwards:
            add(cython.address(self.inbox.forwarded), -1, RELAXED)
            self.inbox.change(self.index, self.state, 0, RETIRED)
        else:
            add(cython.address(self.inbox.leases), -1, RELAXED)
        is_doubtful = self.inbox.redelivers and _may_be_failing()
        if self.whole is not None and may_be_busy(self.whole):
            # The reader may be waiting for the very frame that needs this slot.
            background.call_when(
                functools.partial(_are_commands_over, self.whole, self.buffer),
                functools.partial(
                    self.inbox.release, self.index, self.state, self.is_foreign, is_doubtful
                ),
            )
        else:
            self.inbox.release(self.index, self.state, self.is_foreign, is_doubtful)


def _mark_passed(reference: Any, index: int, state: int) -> None:
    inbox = cython.declare(Inbox, reference())
    if inbox is not None and inbox.forks == fork_count():
        inbox.change(index, state, 0, PASSED)


def _are_commands_over(whole: Any, buffer: object) -> bool:
    """It takes `buffer` to keep that alive."""
    return poll_commands(whole)


@cython.no_gc
@cython.cclass
class FrameWaiter(Waiter):
    """A reader's. It waits for a frame or the end of the stream, or between writers for news."""

    if TYPE_CHECKING:
        inbox: Inbox | None
        has_news: bool

    def turn_to(self, inbox: Inbox | None, has_news: bool) -> None:
        with self.lock:
            self.inbox, self.has_news = inbox, has_news
            self.announce()
            self.refresh()

    def is_ready(self) -> bool:
        if self.inbox is None:
            return self.has_news
        if self.inbox.has_offer() or self.inbox.doubtful:  # `take` releases the doubtful frames.
            return True
        return self.inbox.has_ended() and not self.inbox.awaits_others

    def announce(self) -> int:
        if self.inbox is not None:
            flag = cython.address(self.inbox.page.is_listening[self.inbox.member])
            store(flag, self.listeners > 0, RELEASE)
            fence(SEQUENTIAL)
        return 0
