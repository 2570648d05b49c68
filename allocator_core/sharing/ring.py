# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: boundscheck=False, wraparound=False, cdivision=True
"""A channel's hand-off: which buffer holds which frame, and who may touch it.

Each shared word has one author. The writer's are on the board, which readers can't write. Each
reader's are on a page that only it and the writer see. So a process can die at any instruction.

Stores release and loads acquire. A reader lists a frame's number as held, and after a full fence
checks that the frame's record still has that number. The writer clears the record's number, and
after a full fence checks the lists. At least one sees the other, so a buffer is never both read and
written. A reader lists a frame before its cursor passes it, so the writer looks at the cursors
first. It logs a frame as retired before it lets go of it, so the writer looks at the logs last.

A slot is the right to have a frame borrowed, unread or held. `latest` readers use none: a frame
that only they hold keeps its buffer, and the writer takes another.

Within a process, an end's lock orders everything: see `Waiter`. The methods that the .pxd declares
expect it held, and the others take it unless they say so.
"""

from __future__ import annotations

import socket
from typing import Any

import cython
from cython.cimports.allocator_core.sharing.layout import (
    DRAINED,
    FAILED,
    FINISHED,
    JOINED,
    MOST_BUFFERS,
    MOST_HELD,
    MOST_NOTE_BYTES,
    OPEN,
    RETIRED_LOG,
    Board,
    Notes,
    ReaderPage,
)
from cython.cimports.allocator_core.system.atomics import (
    ACQUIRE,
    RELEASE,
    SEQUENTIAL,
    fence,
    load,
    store,
)
from cython.cimports.allocator_core.system.bits import trailing_zeros
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc.string import memcpy

from allocator_core.sharing.deferred import StallWatch
from allocator_core.sharing.parties import Waiter, new_party
from allocator_core.system import lifecycle

if not cython.compiled:  # the .pxd imports these
    from allocator_core.sharing.buffers import Buffer
    from allocator_core.sharing.parties import (
        SPIN_SECONDS,
        WAKING_SECONDS,
        Party,
        lock_end,
        unlock_end,
    )

    NO_GIL = False
    NOT_YET, AT_THE_END, WRITER_LOST = -1, -2, -3

MOST_SLOTS = 64
NOTE_LIMIT: int = MOST_NOTE_BYTES
READER_PAGE_BYTES: int = cython.sizeof(ReaderPage)
_LATEST = cython.declare(cython.int, 1)
_ORDINARY = cython.declare(cython.int, 2)
_ONE = cython.declare(cython.ulonglong, 1)
_last_module = lifecycle.last_module


def board_bytes(slots: int) -> int:
    return cython.sizeof(Board) + (slots - 1) * cython.sizeof(Notes)  # type: ignore[no-any-return]


@cython.no_gc
@cython.cclass
class Peer:
    """A reader, as its writer sees it."""

    def __init__(self, process: int) -> None:
        self.party: Party = new_party(READER_PAGE_BYTES)
        self.page = cython.cast("ReaderPage *", self.party.page)
        self.process = process
        self.is_latest = False
        self.is_gone = False  # Its link has closed, so it holds nothing.
        self.is_written_off = False  # Neither it nor a successor will take another frame.
        self.retired_seen = 0

    def is_present(self) -> bool:
        return not self.is_gone and load(cython.address(self.page.ending), ACQUIRE) == OPEN

    def cursor(self) -> int:
        return load(cython.address(self.page.cursor), ACQUIRE)  # type: ignore[no-any-return]

    def holds(self, number: int) -> bool:
        holding = 0 if self.is_gone else load(cython.address(self.page.holding), ACQUIRE)
        while holding:
            if load(cython.address(self.page.held[trailing_zeros(holding)]), ACQUIRE) == number:
                return True
            holding &= holding - 1
        return False

    def heard(self) -> int:
        return load(cython.address(self.page.heard), ACQUIRE)  # type: ignore[no-any-return]


@cython.no_gc
@cython.cclass
class WritingEnd(Waiter):
    def __init__(self, slots: int, skips: bool, min_readers: int) -> None:
        Waiter.__init__(self, new_party(board_bytes(slots)))
        self.board = cython.cast("Board *", self.own.page)
        self.slots = self.watched_count = slots
        self.skips, self.min_readers = skips, min_readers
        self.keeps_backlog = False
        self.peers: list[Peer] = []
        self.departed: list[Peer] = []  # Dropping one runs Python code, which a sweep mustn't.
        self.in_flight: list[Buffer] = []  # oldest first
        self.returned: Any = None  # the first of those that every reader has let go of
        self.published = self.borrowed = 0
        # As of the last sweep: readers, slots that they occupy, and their lowest cursors.
        self.present = self.occupied = self.slowest = self.slowest_latest = 0
        # The sleeping thread may have another goal, and so sleep through this one's.
        self.patience = 0.002
        if NO_GIL:
            StallWatch(self)

    def keep_backlog(self) -> None:
        """Have the first reader get what was published before it came."""
        lock_end(self)
        self.keeps_backlog = True
        unlock_end(self)

    def admit(self, heir: Peer, is_latest: bool) -> int:
        """It gets the frames from now on, and those that any failed reader left unread.

        Nothing tells whose successor it is, so the one furthest behind is the last written off.
        `note_change` must follow.
        """
        peer = cython.declare(Peer)
        self._survey()
        start = self.published
        if not is_latest:
            failed = cython.declare(Peer, None)
            for peer in self.peers:
                if not (peer.is_written_off or peer.is_present()):
                    start = min(start, peer.cursor())
                    if failed is None or peer.cursor() > failed.cursor():
                        failed = peer
            if failed is not None:
                failed.is_written_off = True
            if self.keeps_backlog:
                self.keeps_backlog, start = False, 0
        heir.is_latest = is_latest
        store(cython.address(heir.page.cursor), start, RELEASE)
        self.peers.append(heir)
        return 0

    def dismiss(self, reader: Peer) -> None:
        lock_end(self)
        cython.cast(Peer, reader).is_gone = True
        unlock_end(self)
        self.note_change()

    def note_change(self) -> None:
        emptied: list[Peer] = []
        lock_end(self)
        self.sweep()
        self.own.wake()
        emptied, self.departed = self.departed, emptied
        unlock_end(self)

    def _survey(self) -> None:
        self.present = 0
        for peer in self.peers:
            self.present += peer.is_present()
        self.slowest = 0 if self.keeps_backlog else self.published
        self.slowest_latest = self.published
        for peer in self.peers:
            if not peer.is_present() and (
                peer.is_latest
                or self.present >= self.min_readers
                or load(cython.address(peer.page.ending), ACQUIRE) == FINISHED
            ):
                peer.is_written_off = True
            if not peer.is_written_off:
                cursor = peer.cursor()
                if peer.is_latest:
                    self.slowest_latest = min(self.slowest_latest, cursor)
                else:
                    self.slowest = min(self.slowest, cursor)

    def _note_retired(self, peer: Peer) -> None:
        count = load(cython.address(peer.page.retired_count), ACQUIRE)
        peer.retired_seen = max(peer.retired_seen, count - RETIRED_LOG)
        while peer.retired_seen < count:
            number = peer.page.retired[peer.retired_seen % RETIRED_LOG]
            peer.retired_seen += 1
            for buffer in self.in_flight:
                if buffer.number == number:
                    buffer.is_retired = True

    def _holders(self, number: int) -> int:
        holders = 0
        for peer in self.peers:
            if peer.holds(number):
                holders |= _LATEST if peer.is_latest else _ORDINARY
        return holders

    def _withdraw(self, buffer: Buffer) -> None:
        """No reader can take this frame from now on."""
        buffer.is_offered = False
        # A reader never looks behind its cursor, so the common case leaves the record alone.
        if buffer.number > min(self.slowest, self.slowest_latest):
            record = cython.address(self.board.records[buffer.number % self.slots])
            if record.number == buffer.number:
                store(cython.address(record.number), 0, RELEASE)
            fence(SEQUENTIAL)

    def sweep(self) -> None:
        """Count the occupied slots, and move to `returned` the buffers that no reader needs."""
        self._survey()
        self.occupied = index = 0
        while index < len(self.in_flight):
            buffer = self.in_flight[index]
            index += 1
            if buffer.is_offered and buffer.number > self.published - self.slots:
                if buffer.number > self.slowest:
                    self.occupied += 1
                    continue
                if buffer.number == self.published and buffer.number > self.slowest_latest:
                    self.occupied += self._holders(buffer.number) >= _ORDINARY
                    continue
            if buffer.is_offered:
                self._withdraw(buffer)
            holders = self._holders(buffer.number)
            self.occupied += holders >= _ORDINARY
            if not holders:
                for peer in self.peers:
                    self._note_retired(peer)
                index -= 1
                buffer.next_returned, self.returned = self.returned, buffer
                del self.in_flight[index]
        for index in range(len(self.peers) - 1, -1, -1):
            peer = self.peers[index]
            self._note_retired(peer)
            if peer.is_gone and peer.is_written_off:
                self.departed.append(self.peers.pop(index))

    def _skippable(self) -> Buffer | None:
        """The oldest unread frame that is neither held nor the newest."""
        for buffer in self.in_flight:
            is_unread = buffer.is_offered and self.slowest < buffer.number < self.published
            if is_unread and self._holders(buffer.number) < _ORDINARY:
                return buffer
        return None

    def ready(self, goal: int, count: int) -> bool:
        """`count` is of readers, or for `NEXT` of the slots that may be in use."""
        self.sweep()
        if goal == DRAINED:
            return not self._note_starved(self.occupied > 0)
        if goal == JOINED:
            return self.present >= count
        if self.present < self.min_readers:
            return False
        is_full = self.borrowed + self.occupied >= count
        if is_full and self.skips:
            is_full = self._skippable() is None
        return not self._note_starved(is_full)

    def _note_starved(self, is_starved: bool) -> bool:
        if self.board.is_starved != is_starved and not self.inherited:
            store(cython.address(self.board.is_starved), is_starved, RELEASE)
        return is_starved

    def claim(self, slots: int) -> bool:
        """Take a slot, unless that many are in use."""
        self.sweep()
        if self.present < self.min_readers:
            return False
        while self.borrowed + self.occupied >= slots:
            buffer = self._skippable() if self.skips else None
            if buffer is None:
                return not self._note_starved(True)
            self._withdraw(buffer)
            self.sweep()
        self._note_starved(False)
        self.borrowed += 1
        self.refresh()
        self.note_core()
        return True

    def unclaim(self) -> None:
        self.borrowed -= 1
        if not self.inherited:
            self.own.wake()

    def publish(
        self, buffer: Buffer, timestamp: int, serial: int, description: bytes, meta: bytes
    ) -> int:
        """Give the frame its number. `description` is empty for the channel's own."""
        number = self.published + 1
        slot = number % self.slots
        record = cython.address(self.board.records[slot])
        notes = cython.address(self.board.notes[0]) + slot
        store(cython.address(record.number), 0, RELEASE)
        fence(RELEASE)
        if record.info_serial != serial:
            memcpy(notes.description, PyBytes_AS_STRING(description), len(description))
        if len(meta):
            memcpy(notes.meta, PyBytes_AS_STRING(meta), len(meta))
        record.buffer, record.timestamp, record.frees = buffer.id, timestamp, self.board.frees
        record.info_serial = serial
        record.description_size, record.meta_size = len(description), len(meta)
        store(cython.address(record.number), number, RELEASE)
        store(cython.address(self.board.published), number, RELEASE)
        self._wake_readers()
        self.published = buffer.number = number
        buffer.is_offered = True
        self.in_flight.append(buffer)
        self.unclaim()
        self.refresh()
        return number

    def _wake_readers(self) -> None:
        fence(SEQUENTIAL)
        self.spin_seconds = SPIN_SECONDS
        for peer in self.peers:
            if peer.party.wake():
                self.spin_seconds = SPIN_SECONDS + WAKING_SECONDS

    def has_peer_on(self, core: int) -> bool:
        peer = cython.declare(Peer)
        for peer in self.peers:  # noqa: SIM110  # A compiled method can't hold a generator.
            if peer.party.ran_on(core):
                return True
        return False

    def list_buffer(self, id: int) -> None:
        """Hold the lock, as for `unlist_buffer`."""
        store(cython.address(self.board.buffers[id % MOST_BUFFERS]), id, RELEASE)

    def unlist_buffer(self, id: int) -> None:
        """Readers then let go of its memory. After `close` they may have frames yet to read."""
        if not self.closed:
            store(cython.address(self.board.buffers[id % MOST_BUFFERS]), 0, RELEASE)
            store(cython.address(self.board.frees), self.board.frees + 1, RELEASE)

    def count_readers(self) -> int:
        lock_end(self)
        self._survey()
        present = self.present
        unlock_end(self)
        return present

    def unread_by(self, reader: Peer) -> list[Buffer]:
        buffer, unread = cython.declare(Buffer), []
        lock_end(self)
        try:
            for buffer in self.in_flight:
                if buffer.is_offered and buffer.number > cython.cast(Peer, reader).cursor():
                    unread.append(buffer)
        finally:
            unlock_end(self)
        return unread

    def occupants(self) -> tuple[list[tuple[int, int, int]], int]:
        """The process, held and unread frames of each reader with slots; and the borrowed ones."""
        peer, buffer, found = cython.declare(Peer), cython.declare(Buffer), []
        lock_end(self)
        try:
            for peer in self.peers:
                held, unread = 0, 0 if peer.is_written_off else len(self.unread_by(peer))
                for buffer in self.in_flight:
                    held += peer.holds(buffer.number)
                if (held or unread) and not peer.is_latest:
                    found.append((peer.process, held, unread))
            return found, self.borrowed
        finally:
            unlock_end(self)

    def stall(self) -> tuple[bool, object]:
        """Whether it is closed; and if it is short of slots that it lent, what shows a change."""
        lock_end(self)
        is_closed, borrowed, published = self.closed, self.borrowed, self.published
        is_stalled = borrowed > 0 and self.board.is_starved != 0 and not self.closed
        unlock_end(self)
        return is_closed, (borrowed, published) if is_stalled else None

    def drain(self, deadline: float) -> bool:
        self.require_open()
        return self.look(DRAINED, 0) or self.wait(DRAINED, 0, deadline)

    def wait_for_readers(self, count: int, deadline: float) -> bool:
        self.require_open()
        return self.wait(JOINED, count, deadline)

    def close(self, finished: bool) -> None:
        in_flight: list[Buffer] = []
        ending = FINISHED if finished else FAILED
        lock_end(self)
        if not self.closed:
            self.closed = True
            store(cython.address(self.board.ending), ending, RELEASE)
            self._wake_readers()
            self.own.wake()
        in_flight, self.in_flight = self.in_flight, in_flight
        _returned, self.returned = self.returned, None
        unlock_end(self)


@cython.no_gc
@cython.cclass
class ReadingEnd(Waiter):
    """The writer counts its holds for as long as `link` is open, which is as long as this lives."""

    def __init__(
        self, own: Party, writer: Party, link: socket.socket, slots: int, is_latest: bool
    ) -> None:
        Waiter.__init__(self, own)
        self.writer = writer
        self.board = cython.cast("Board *", self.writer.page)
        self.page = cython.cast("ReaderPage *", self.own.page)
        self.link, self.link_descriptor = link, link.fileno()
        self.slots, self.is_latest = slots, is_latest
        self.most_held = MOST_HELD  # Past these, the oldest frame leaves the channel for good.
        self.cursor = self.holding = 0
        self.has_let_go = False  # of a frame that is still in use
        self.retired = 0  # those of `holding` that are in the log

    def start(self) -> None:
        """Call once the writer has admitted this reader."""
        lock_end(self)
        self.cursor = load(cython.address(self.page.cursor), ACQUIRE)
        unlock_end(self)
        if NO_GIL and not self.is_latest:
            StallWatch(self)

    def __dealloc__(self) -> None:
        if self.link is not None and _last_module.intact:
            self.link.close()

    def ready(self, goal: int, count: int) -> bool:
        # The writer's look took this line of the cache, which `hold_next` must write at once.
        if not self.inherited:
            store(cython.address(self.page.holding), self.holding, RELEASE)
        # The record is looked at first so that it is in the cache when the wait ends.
        record = cython.address(self.board.records[(self.cursor + 1) % self.slots])
        return bool(
            (not self.is_latest and load(cython.address(record.number), ACQUIRE) > self.cursor)
            or load(cython.address(self.board.published), ACQUIRE) > self.cursor
            or load(cython.address(self.board.ending), ACQUIRE)
            or self.link_broken
        )

    def has_peer_on(self, core: int) -> bool:
        return self.writer.ran_on(core)

    def _next_number(self) -> int:
        """The next frame, or the newest if that is gone or unwanted, or why there is none."""
        wanted = self.cursor + 1
        listed = cython.address(self.board.records[wanted % self.slots].number)
        if not self.is_latest and load(listed, ACQUIRE) == wanted:
            return wanted
        ending = load(cython.address(self.board.ending), ACQUIRE)
        published = load(cython.address(self.board.published), ACQUIRE)
        if published >= wanted:
            return published if self.is_latest or load(listed, ACQUIRE) != wanted else wanted
        if ending == FINISHED:
            return AT_THE_END
        return WRITER_LOST if ending or self.link_broken else NOT_YET

    def hold_next(self, known_serial: int) -> int:
        """Hold a frame, and copy out its record and notes. Return its index in `held`."""
        # The writer no longer follows a closed reader's cursor, and may be reusing the buffer.
        number = NOT_YET if self.closed else self._next_number()
        if number < 0:
            return number
        if self.holding == ~cython.cast(cython.ulonglong, 0) >> (MOST_HELD - self.most_held):
            self._let_oldest_go()
        index = trailing_zeros(~self.holding)
        self.holding |= _ONE << index
        store(cython.address(self.page.held[index]), number, RELEASE)
        store(cython.address(self.page.holding), self.holding, RELEASE)
        fence(SEQUENTIAL)
        slot = number % self.slots
        listed = cython.address(self.board.records[slot].number)
        if load(listed, ACQUIRE) == number:
            self.record = self.board.records[slot]
            notes = cython.address(self.board.notes[0]) + slot
            if self.record.info_serial != known_serial:
                self.description = _note(notes.description, self.record.description_size)
            self.meta = _note(notes.meta, self.record.meta_size) if self.record.meta_size else None
            # The writer may have begun a later frame's record meanwhile.
            fence(ACQUIRE)
            if load(listed, ACQUIRE) == number:
                return index  # type: ignore[no-any-return]
        self.release(index, number)
        return NOT_YET

    def _let_oldest_go(self) -> None:
        oldest = 0
        for index in range(self.most_held):
            if self.page.held[index] < self.page.held[oldest]:
                oldest = index
        self.has_let_go = True
        self.retire(oldest, self.page.held[oldest])
        self.release(oldest, self.page.held[oldest])

    def advance(self, number: int) -> bool:
        """Pass a frame that is held, unless another thread has."""
        if number <= self.cursor:
            return False
        self.cursor = number
        store(cython.address(self.page.cursor), number, RELEASE)
        self.refresh()
        return True

    def _holds(self, index: int, number: int) -> bool:
        is_listed = self.holding >> index & 1 and self.page.held[index] == number
        return bool(is_listed and not self.inherited)

    def retire(self, index: int, number: int) -> None:
        """Keep the writer from ever reusing a held frame's buffer."""
        if self._holds(index, number) and not self.retired >> index & 1:
            self.retired |= _ONE << index
            self.page.retired[self.page.retired_count % RETIRED_LOG] = number
            store(cython.address(self.page.retired_count), self.page.retired_count + 1, RELEASE)

    def retire_held(self) -> None:
        lock_end(self)
        for index in range(MOST_HELD):
            self.retire(index, self.page.held[index])
        unlock_end(self)

    def release(self, index: int, number: int) -> None:
        if self._holds(index, number):
            self.holding &= ~(_ONE << index)
            self.retired &= self.holding
            store(cython.address(self.page.holding), self.holding, RELEASE)
            if not self.is_latest:
                fence(SEQUENTIAL)
                self.writer.wake()

    def count_held(self) -> int:
        lock_end(self)
        holding = self.holding
        unlock_end(self)
        return int(holding).bit_count()

    def stall(self) -> tuple[bool, object]:
        """As the writer's, where that waits for frames that this end holds."""
        lock_end(self)
        is_closed, holding, cursor = self.closed, self.holding, self.cursor
        is_stalled = (
            holding != 0
            and load(cython.address(self.board.is_starved), ACQUIRE) != 0
            and not (self.link_broken or load(cython.address(self.board.ending), ACQUIRE))
        )
        unlock_end(self)
        return is_closed and not holding, (holding, cursor) if is_stalled else None

    def frees(self) -> int:
        """It needs no lock, and nor do the next two."""
        return load(cython.address(self.board.frees), ACQUIRE)  # type: ignore[no-any-return]

    def has_buffer(self, id: int) -> bool:
        """Whether the writer still has it."""
        return bool(load(cython.address(self.board.buffers[id % MOST_BUFFERS]), ACQUIRE) == id)

    def note_heard(self, count: int) -> None:
        store(cython.address(self.page.heard), count, RELEASE)

    def close(self, finished: bool) -> None:
        """Stop holding the writer back, except on the frames that are still in use."""
        ending = FINISHED if finished else FAILED
        lock_end(self)
        if not self.closed:
            self.closed = True
            store(cython.address(self.page.ending), ending, RELEASE)
            fence(SEQUENTIAL)
            self.writer.wake()
            self.own.wake()
        unlock_end(self)


def _note(text: bytes, size: int) -> bytes:
    return PyBytes_FromStringAndSize(text, max(0, min(size, MOST_NOTE_BYTES)))  # type: ignore[no-any-return]
