"""What a writer sends on each reader's socket. docs/internals/channel.md gives the format.

A buffer's descriptor goes ahead of the first frame in it, so that a reader can go on reading when
the writer is gone. The writer never waits: it sends what didn't fit when the socket has room.
"""

import enum
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

from allocator_core.errors import SharingError
from allocator_core.sharing import wire
from allocator_core.sharing.channel.dispatch import Buffer, Group
from allocator_core.sharing.sockets import Descriptor, Link, Socket, peer_process

VERSION = 3
LATEST, RETURNING = 1, 2  # the flags of a reader's request to join
GREETING_SECONDS = 1.0
_LETTER = struct.Struct("!BQQ")
_BYTES_A_LETTER = 1024  # about what the kernel charges to the socket's buffer


class Subject(enum.IntEnum):
    WELCOME = 1
    GROUP_IS_FULL = 2
    GROUP_DIFFERS = 3
    BUFFER = 4
    FORGET = 5
    STALLED = 6


class Letter(NamedTuple):
    subject: int
    number: int  # a member's index, or a buffer's id
    size: int
    descriptors: list[Descriptor]


def read_letter(link: Link) -> Letter | None:
    """The next one, if any has come. Raises `EOFError` once the writer will send no more.

    A letter is taken only once its descriptors are safe, so that a failure loses nothing.
    """
    try:
        data, ancillary, flags, _ = link.recvmsg(
            _LETTER.size, wire.ANCILLARY_BYTES, wire.RECEIVE_FLAGS | wire.PEEK
        )
    except BlockingIOError:
        return None
    except ConnectionError:
        raise EOFError from None
    # A look at a letter with no descriptors may show the next one's.
    descriptors = list(map(Descriptor, wire.descriptors_in(ancillary)))
    if len(data) < _LETTER.size:
        raise EOFError
    subject, number, size = _LETTER.unpack(data)
    if flags & wire.LOST_DESCRIPTORS and subject in (Subject.WELCOME, Subject.BUFFER):
        del descriptors
        raise SharingError(
            "a channel's descriptor can't arrive, as this process has too many open files. "
            "Free regions or raise `ulimit -n`, and try again."
        )
    return Letter(subject, number, size, descriptors)


def discard_letter(link: Link) -> None:
    """Take the letter that `read_letter` showed."""
    link.recv(_LETTER.size, socket.MSG_DONTWAIT)


class ReaderLink:
    """The writer's side of one reader's socket. The dispatcher's lock guards it."""

    def __init__(self, link: Socket) -> None:
        self.socket, self.process = link, peer_process(link)
        self.group: Group | None = None  # until the reader has joined
        self.member = 0
        self.is_behind = False  # A letter couldn't be sent.
        self.is_full = False  # The reason was that the socket had no room.
        self._known: set[int] = set()
        self._freed: list[int] = []

    def send(
        self, subject: Subject, number: int = 0, size: int = 0, descriptors: Sequence[int] = ()
    ) -> bool:
        letter = _LETTER.pack(subject, number, size)
        try:
            self.socket.sendmsg([letter], wire.as_ancillary(descriptors), wire.SEND_FLAGS)
        except OSError as error:
            self.is_behind, self.is_full = True, isinstance(error, BlockingIOError)
            return False
        return True

    def limit_unread(self, letters: int) -> None:
        """Each unread descriptor keeps its buffer's memory, also while the reader is stopped."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, letters * _BYTES_A_LETTER)

    def announce(self, buffer: Buffer) -> bool:
        if buffer.id not in self._known:
            if not self.send(Subject.BUFFER, buffer.id, buffer.size, buffer.descriptors):
                return False
            self._known.add(buffer.id)
        return True

    def forget(self, buffer: Buffer) -> None:
        if buffer.id in self._known:
            self._known.remove(buffer.id)
            if not self.send(Subject.FORGET, buffer.id):
                self._freed.append(buffer.id)

    def catch_up(self) -> None:
        """Send the buffers of the group's frames, and then the freed ones' ids, while they fit."""
        self.is_behind = self.is_full = False
        if self.group is not None and all(map(self.announce, self.group.buffers())):
            while self._freed and self.send(Subject.FORGET, self._freed[-1]):
                self._freed.pop()


class ReaderLinks(list[ReaderLink]):
    """Those of the readers that have joined."""

    def announce(self, buffer: Buffer) -> bool:
        """Tell whether every reader now has the buffer."""
        sent = [link.announce(buffer) for link in self if not _is_written_off(link)]
        buffer.is_announced = all(sent)
        return buffer.is_announced

    def forget(self, buffer: Buffer) -> None:
        for link in self:
            link.forget(buffer)


def _is_written_off(link: ReaderLink) -> bool:
    """A reader that has closed may keep its socket open for the frames that it still holds."""
    return link.group is None or not link.group.is_open_to(link.member)
