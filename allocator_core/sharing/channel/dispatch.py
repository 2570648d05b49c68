# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""The writer's record of who has which frame, and so of which slots and buffers are free.

A slot is the right to have a frame borrowed, unread or held. `latest` readers use none: a frame
that only they hold keeps its buffer, and the writer takes another.

Callers hold the dispatcher's lock unless a method says otherwise. This module is compiled, so
Ctrl-C can't come in the middle of a step.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.sharing.channel.layout import (
    DEATHS,
    ENTRIES,
    EXEMPT,
    FAILED,
    FINISHED,
    HOLDER,
    LOOPED,
    MEMBERS,
    MOST_DEATHS,
    NOBODY,
    NUMBER_SHIFT,
    OFFERED,
    OPEN,
    PASSED,
    RETIRED,
)
from cython.cimports.allocator_core.system.atomics import (
    ACQUIRE,
    RELEASE,
    SEQUENTIAL,
    fence,
    load,
    store,
)
from cython.cimports.cpython.bytes import PyBytes_AS_STRING
from cython.cimports.libc.string import memcpy

from allocator_core.regions.lending import FrameLease
from allocator_core.sharing import seals
from allocator_core.sharing.channel.bells import Bell, Waiter
from allocator_core.sharing.channel.mailbox import MAILBOX_BYTES, Mailbox

if not cython.compiled:  # the .pxd imports these
    from allocator_core.system.waiting import nanoseconds

MOST_SLOTS = 64
# A frame's description, which is empty for the channel's own, its meta and its timestamp.
_Notes = tuple[bytes, bytes, int | None]
_buffer_ids = itertools.count(1)


@cython.cclass
class Buffer:
    """One descriptor's memory, with a frame at its start."""

    def __init__(self, size: int, descriptors: list[int], is_foreign: bool) -> None:
        self.id, self.size, self.is_foreign = next(_buffer_ids), size, is_foreign
        self.descriptors = descriptors
        """What readers are sent. They are open at least while the buffer is in use."""
        self.uses = 0  # its postings
        self.is_lent = False  # The writer has a frame on it, or something that is left of one.
        self.is_retired = False  # Someone may read it at any time, so it is never reused.
        self.is_announced = False  # Every reader has been sent it.
        self.is_stale = False  # It has been idle since the pool's last sweep.

    def retire(self) -> None:
        """It needs no lock."""
        self.is_retired = True


@cython.no_gc
@cython.cclass
class Posting:
    """One frame in a buffer, from `borrow` until neither the writer nor any group has it."""

    if TYPE_CHECKING:
        buffer: Any
        holders: int  # the writer's lease, and each mailbox's entry
        has_slot: bool  # as a borrowed frame
        number: int  # from 1, once it is published
        timestamp: int
        meta: bytes
        description: bytes
        source: Any  # of a foreign frame: its `Frozen`, and its `Hold` if it is relayed
        counted_in: int  # the last survey that found it occupying a slot
        held_in: int  # the last survey that found it held by a reader that uses slots

    def let_go(self, finished: list[Posting]) -> int:
        self.holders -= 1
        if not self.holders and self.buffer is not None:
            self.buffer.uses -= 1
            if self.buffer.is_foreign:
                finished.append(self)
        return 0


@cython.no_gc
@cython.cclass
class Borrowing(FrameLease):
    """The writer's lease of a posting. Its end gives back the slot of an unpublished frame."""

    if TYPE_CHECKING:
        dispatcher: Dispatcher
        posting: Posting
        is_publishing: bool

    def put_on(self, buffer: Buffer, source: object = None) -> None:
        self.posting.buffer, self.posting.source = buffer, source
        buffer.uses += 1
        buffer.is_lent, buffer.is_stale = True, False

    def set_publishing(self, is_publishing: bool) -> bool:
        """Tell whether that was a change, so that only one thread publishes. It takes the lock."""
        with self.dispatcher.lock:
            was_publishing, self.is_publishing = self.is_publishing, is_publishing
        return was_publishing != is_publishing

    def before_export(self) -> None:
        self.posting.buffer.is_retired = True

    def end(self) -> None:
        """It needs no lock, and leaves the rest to the next `settle`."""
        dispatcher, self.dispatcher = self.dispatcher, None  # type: ignore[assignment]
        _end_borrowing(dispatcher, self.posting)

    def __dealloc__(self) -> None:
        _end_borrowing(self.dispatcher, self.posting)


def _end_borrowing(dispatcher: Dispatcher | None, posting: Posting) -> int:
    if dispatcher is None or dispatcher.is_inherited():
        return 0
    has_slot = posting.has_slot
    if posting.buffer is not None:
        posting.buffer.is_lent = False
    if posting.source is not None or not dispatcher.is_closed:
        dispatcher.dropped.append(posting)
    fence(SEQUENTIAL)
    if has_slot and dispatcher.listeners > 0:
        dispatcher.bell.ring()
    return 0


@cython.no_gc
@cython.cclass
class Group(Mailbox):
    """The writer's side of a mailbox. To the writer, its members together are one reader."""

    def __init__(self, name: str | None, is_latest: bool, finished: list[Posting]) -> None:
        self.descriptor = seals.sparse_memfd(MAILBOX_BYTES)
        Mailbox.__init__(self, self.descriptor.fileno(), name is not None and not is_latest)
        self.name, self.is_latest, self.finished = name, is_latest, finished
        self.members: dict[int, Bell] = {}
        self.postings: list[Any] = []  # by entry, or None
        self.missed = 0  # frames that the next one to be posted reports
        self.is_lagging = False  # It was skipped, and gets only the newest until it takes a frame.
        self.is_present = False
        self.has_failed = False  # Its last member to go didn't close cleanly.
        self.awaits_first_reader = False
        self.is_written_off = False  # It gets no more frames, though members may hold some.

    def add_member(self, bell: Bell) -> int:
        """Return the member's index, or 0 if the group is full."""
        for member in range(1, MEMBERS + 1):
            if member not in self.members:
                store(cython.address(self.page.is_listening[member]), 0, RELEASE)
                store(cython.address(self.page.endings[member]), OPEN, RELEASE)
                self.members[member] = bell
                return member
        return 0

    def remove_member(self, member: int) -> None:
        """Its link has closed, so it holds nothing."""
        for index in range(len(self.postings)):
            self.reclaim(index, member)
        self.has_failed = self.ending_of(member) != FINISHED
        del self.members[member]

    def is_open_to(self, member: int) -> bool:
        return bool(self.ending_of(member) == OPEN)

    def survey_members(self) -> bool:
        self.is_present = False
        for member in self.members:
            ending = self.ending_of(member)
            self.is_present = self.is_present or ending == OPEN
            self.has_failed = ending != FINISHED
        return self.is_present

    def post(self, posting: Posting) -> int:
        if self.is_latest or self.is_lagging:
            self.is_lagging = self.withdraw()
        index = 0
        while index < len(self.postings) and self.postings[index] is not None:
            index += 1
        if index == ENTRIES:
            self.missed += 1
            return 0
        if index == len(self.postings):
            self.postings.append(None)
            store(cython.address(self.page.used), index + 1, RELEASE)
        self.postings[index] = posting
        posting.holders += 1
        entry = cython.address(self.page.entries[index])
        entry.buffer, entry.is_foreign = posting.buffer.id, posting.buffer.is_foreign
        entry.timestamp, entry.missed, self.missed = posting.timestamp, self.missed, 0
        entry.meta_size, entry.description_size = len(posting.meta), len(posting.description)
        text = cython.cast(cython.p_char, self.page.notes[index].text)
        memcpy(text, PyBytes_AS_STRING(posting.meta), len(posting.meta))
        text += len(posting.meta)
        memcpy(text, PyBytes_AS_STRING(posting.description), len(posting.description))
        store(cython.address(entry.state), posting.number << NUMBER_SHIFT | OFFERED, RELEASE)
        return self.wake()

    def wake(self) -> int:
        fence(SEQUENTIAL)
        for member, bell in self.members.items():
            if load(cython.address(self.page.is_listening[member]), ACQUIRE):
                bell.ring()
        return 0

    def unread(self) -> list[Posting]:
        """Oldest first."""
        found = []
        for index in range(len(self.postings)):
            posting, state = self.postings[index], self.state(index)
            is_offered = posting is not None and state & HOLDER == OFFERED
            if is_offered and state >> NUMBER_SHIFT == posting.number:
                found.append((posting.number, index))
        return [self.postings[index] for _, index in sorted(found)]

    def withdraw(self) -> bool:
        """Take back the frames on offer, and tell whether there were any.

        Members take the oldest first and this takes the newest, so the missed ones have no gap.
        """
        missed = self.missed
        for posting in reversed(self.unread()):
            index = self.postings.index(posting)
            if self.change(index, posting.number << NUMBER_SHIFT | OFFERED, HOLDER, NOBODY):
                self.missed += self.page.entries[index].missed + 1
                self.clear_entry(index)
        return self.missed != missed

    def skip_to(self, number: int) -> int:
        """Withdraw every unread frame but this one, which is posted again with a new `missed`."""
        unread = self.unread()
        if not unread:
            return 0
        newest = unread[len(unread) - 1]
        newest.holders += 1
        self.withdraw()
        self.is_lagging = False
        if newest.number == number and newest not in self.postings:
            self.missed -= 1
            self.post(newest)
        self.is_lagging = True
        return newest.let_go(self.finished)

    def clear_entry(self, index: int) -> int:
        """For an entry that nobody holds any more."""
        posting, self.postings[index] = self.postings[index], None
        state = self.state(index)
        if state & RETIRED:
            posting.buffer.is_retired = True
        if state & DEATHS == MOST_DEATHS:
            self.missed += self.page.entries[index].missed + 1
        posting.let_go(self.finished)
        return 0

    def clear_released(self, most_held: int) -> int:
        """Also take away the oldest held frames beyond `most_held`, and retire their buffers."""
        held, oldest, lowest = 0, 0, 0
        for index in range(len(self.postings)):
            state = self.state(index)
            if self.postings[index] is None or state & HOLDER == OFFERED:
                continue
            if state & HOLDER == NOBODY:
                self.clear_entry(index)
                continue
            if not held or state < lowest:
                oldest, lowest = index, state
            held += 1
        if held > most_held:
            self.change(oldest, lowest, HOLDER, NOBODY | RETIRED)
            self.clear_released(most_held)
        return 0

    def count_held(self, member: int) -> int:
        held = 0
        for index in range(len(self.postings)):
            held += self.state(index) & HOLDER == member
        return held

    def is_drained(self) -> bool:
        """A loop's variable holds its last frame until the stream ends, which may wait for this."""
        for index in range(len(self.postings)):
            if self.postings[index] is not None and not self.state(index) & PASSED:
                return False
        return True

    def buffers(self) -> list[Buffer]:
        """Those of the frames that the group has."""
        return [cython.cast(Posting, each).buffer for each in self.postings if each is not None]


@cython.no_gc
@cython.cclass
class Dispatcher(Waiter):
    """It is ready when a slot can be borrowed."""

    def __init__(self, slots: int, skips: bool, min_readers: int) -> None:
        Waiter.__init__(self)
        self.server_bell = Bell()
        self.announce_buffer: Any = None  # sends it to the readers, and tells whether all have it
        self.slots, self.skips, self.min_readers = slots, skips, min_readers
        self.most_held = MOST_SLOTS  # by one group. Older frames leave the channel for good.
        self.groups: list[Group] = []
        self.dropped: list[Posting] = []  # those whose lease has ended since the last `settle`
        self.finished: list[Posting] = []  # the foreign ones that are over, for the server to end
        self.published = self.borrowed = self.leases = 0
        # As of the last `settle`: groups with a member, and the slots that are unread or held.
        self.surveys = self.present = self.occupied = self.let_off = 0
        self.has_stalled = False  # with nothing to read. From then on LOOPED frames are let off.

    def settle(self, is_server: bool = False) -> int:
        """Take note of all that readers and finalisers have done."""
        finished = len(self.finished)
        while self.dropped:
            posting = self.dropped.pop()
            self.borrowed -= posting.has_slot
            self.leases -= 1
            posting.let_go(self.finished)
        self.present = self.occupied = self.let_off = 0
        self.surveys += 1
        for group in self.groups:
            self.present += group.survey_members()
        for index in range(len(self.groups) - 1, -1, -1):
            group = self.groups[index]
            if group.is_written_off or not (group.is_present or self._awaits_successor(group)):
                group.is_written_off = True
                group.withdraw()
            group.clear_released(self.most_held)
            if group.is_written_off and not group.members:
                del self.groups[index]
            elif not group.is_latest:
                self._count_slots(group)
        if len(self.finished) > finished and not is_server:
            self.server_bell.ring()
        return 0

    def _awaits_successor(self, group: Group) -> bool:
        """Whether a group with no member keeps its unread frames for a reader that is to come."""
        if group.is_latest or self.is_closed:
            return False
        if group.name is None:
            is_missed = group.has_failed and self.present < self.min_readers
            return group.awaits_first_reader or is_missed
        others = 0
        for other in self.groups:  # A viewer does none of the workers' work.
            others += other.is_present and not other.is_latest
        return others < self.min_readers

    def _count_slots(self, group: Group) -> int:
        for index in range(len(group.postings)):
            posting, state = group.postings[index], group.state(index)
            if posting is None or state & EXEMPT:
                continue
            is_let_off = self.has_stalled and state & LOOPED != 0
            self.let_off += is_let_off
            # A writer that skips counts on its slots to leave a camera a buffer.
            if not is_let_off or (self.skips and posting.buffer.is_foreign):
                self.occupied += posting.counted_in != self.surveys
                posting.counted_in = self.surveys
                if state & HOLDER != OFFERED:
                    posting.held_in = self.surveys
        return 0

    def count_leases(self) -> int:
        """How many frames, published or not, the writer has any part of. It takes the lock."""
        with self.lock:
            if self.dropped:
                self.settle()
            return self.leases

    def count_readers(self) -> int:
        """It takes the lock."""
        with self.lock:
            self.settle()
            return self.present

    def is_over(self, posting: Posting) -> bool:
        self.settle()
        return not (posting.holders or posting.buffer.is_retired > 0)

    def is_full(self) -> bool:
        return self.borrowed + self.occupied >= self.slots

    def is_drained(self) -> bool:
        """Whether all but `latest` readers are done, and the server has caught up with them."""
        for group in self.groups:
            if not (group.is_latest or group.is_drained()):
                return False
        return not self.finished

    def _skippable(self) -> Posting | None:
        """The oldest unread frame that is neither held nor the newest, if the writer may skip."""
        oldest = None
        for group in self.groups if self.skips else ():
            for posting in () if group.is_latest else group.unread():
                is_free = posting.held_in != self.surveys and posting.number != self.published
                if is_free and (oldest is None or posting.number < oldest.number):
                    oldest = posting
        return oldest

    def is_ready(self) -> bool:
        self.settle()
        has_slot = not self.is_full() or self._skippable() is not None
        return has_slot and self.present >= self.min_readers

    def borrow(self) -> Borrowing | None:
        """A lease with a slot, or None. It takes the lock."""
        with self.lock:
            while True:
                if not self.is_ready():
                    self.refresh()
                    return None
                if not self.is_full():
                    return self.new_lease(True)
                skipped = self._skippable()
                for group in self.groups:
                    if not group.is_latest and skipped in group.unread():
                        group.skip_to(self.published)

    def new_lease(self, has_slot: bool) -> Borrowing:
        lease, posting = Borrowing.__new__(Borrowing), Posting.__new__(Posting)
        posting.holders, posting.has_slot = 1, has_slot
        lease.posting, lease.dispatcher = posting, self
        self.leases += 1
        self.borrowed += has_slot
        self.refresh()
        return lease

    def post(self, slot: Borrowing, frame: Borrowing, for_latest: Borrowing, notes: _Notes) -> None:
        """Publish `frame` in `slot`'s slot. All three are usually one lease. It takes the lock."""
        with self.lock:
            self._fill_in(frame.posting, notes)
            self._fill_in(for_latest.posting, notes)
            self.require_open()
            self.published += 1
            self.borrowed -= 1
            slot.posting.has_slot = False
            for group in self.groups:
                if not group.is_written_off:
                    group.post(for_latest.posting if group.is_latest else frame.posting)
            if self.finished:
                self.server_bell.ring()
            self.refresh()

    def _fill_in(self, posting: Posting, notes: _Notes) -> int:
        if not (posting.buffer.is_announced or self.announce_buffer(posting.buffer)):
            self.server_bell.ring()  # The server sends it when there is room.
        posting.description, posting.meta, timestamp = notes
        posting.number = self.published + 1
        posting.timestamp = nanoseconds() if timestamp is None else timestamp
        return 0

    def withdraw_from_latest(self) -> bool:
        """Tell whether there is any `latest` reader. It takes the lock."""
        has_reader = False
        with self.lock:
            for group in self.groups:
                if group.is_latest:
                    has_reader = has_reader or group.is_present
                    group.withdraw()
        return has_reader

    def foreign_with_latest(self) -> list[Any]:
        """The foreign buffers that `latest` readers hold or may take. It takes the lock."""
        with self.lock:
            self.settle()
            held = [each for group in self.groups if group.is_latest for each in group.buffers()]
        return [buffer for buffer in held if buffer.is_foreign]

    def count_most_members(self) -> int:
        """Of any group that uses slots."""
        return max(
            [len(cython.cast(Group, each).members) * (not each.is_latest) for each in self.groups]
            or [0]
        )

    def group_for(self, name: str | None, is_latest: bool, counts_missed: bool) -> Group:
        """The group that a reader joins, for `add_member` to follow at once.

        A new one gets the frames from now on, and those that a failed reader left unread. Nothing
        tells whose successor it is, so the reader furthest behind is the last to be written off.
        """
        self.settle()
        vacant = []
        for group in self.groups:
            if name is not None and group.name == name and not group.is_written_off:
                return group
            if group.name is None and not (is_latest or group.is_present or group.is_written_off):
                vacant.append(group)
        heir = Group(name, is_latest, self.finished)
        vacant.sort(key=_count_unread)
        unread = cython.cast(Group, vacant[len(vacant) - 1]).unread() if vacant else []
        heir.missed = max(self.published - len(unread), 0) if counts_missed else 0
        for posting in unread:
            heir.post(posting)
        if vacant:
            cython.cast(Group, vacant[0]).is_written_off = True
        self.groups.append(heir)
        self.announce()
        return heir

    def keep_backlog(self) -> None:
        """Have the first reader get what was published before it came."""
        self.group_for(None, False, False).awaits_first_reader = True

    def wake_readers(self) -> None:
        """For frames that were offered again."""
        for group in self.groups:
            if group.oldest(OFFERED) >= 0:
                group.wake()

    def announce(self) -> int:
        group = cython.declare(Group)
        for group in self.groups:
            is_listening = self.listeners > 0 and not group.is_latest
            store(cython.address(group.page.is_writer_listening), is_listening, RELEASE)
        fence(SEQUENTIAL)
        return 0

    def end_stream(self, finished: bool) -> None:
        for group in self.groups:
            store(cython.address(group.page.ending), FINISHED if finished else FAILED, RELEASE)
            group.wake()


def _count_unread(group: Group) -> int:
    return len(cython.cast(Group, group).unread())
