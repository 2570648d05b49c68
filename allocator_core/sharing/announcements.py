"""What passes on a channel's socket after the greeting. docs/sharing.md gives the format.

The writer sends each buffer's descriptor ahead of the first frame in it, so that a reader can go on
reading when the writer is gone. A reader that is too far behind is left out, and asks.
"""

import array
import contextlib
import os
import select
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

from allocator_core.errors import SharingError
from allocator_core.system.waiting import wait_for_descriptor

VERSION = 2
JOIN, JOIN_AS_LATEST = 1, 2  # Any other request is a buffer's id.
REQUEST = struct.Struct("!Q")
_ANNOUNCEMENT = struct.Struct("!QQQ")  # its count from 1, the buffer's id or 0, and its size
_SEND = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_PEEK = socket.MSG_DONTWAIT | socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC


class Outbox:
    """The writer's side of one link. It never waits.

    Any thread may announce. At worst a buffer goes twice, or two messages have the same count.
    """

    def __init__(self, link: socket.socket, peer: Any, slots: int) -> None:
        self.link, self.peer = link, peer
        self.is_admitted = False
        self._announced: set[int] = set()
        self._sent = 0
        # Each keeps its buffer's memory. A reader that skips nothing never has more.
        self._most_unheard = slots + 4

    def hang_up(self) -> None:
        """Another thread may be about to send, so the link's number is kept until this goes."""
        with contextlib.suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self.link.close()

    def offer(self, buffer: Any, live: dict[int, Any]) -> None:
        """Announce a buffer, unless the reader knows it or is far behind."""
        if buffer.id not in self._announced and (
            self._sent - self.peer.heard() < self._most_unheard
        ):
            if len(self._announced) > 2 * len(live):
                self._announced.intersection_update(list(live))
            self.announce(buffer)

    def knows(self, buffer: Any) -> bool:
        return buffer.id in self._announced

    def announce(self, buffer: Any) -> None:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [buffer.descriptor])
        if self._send(buffer.id, buffer.capacity, [rights]):
            self._announced.add(buffer.id)

    def confirm_admission(self) -> None:
        self._send(0, 0, [])

    def _send(self, id: int, size: int, rights: list[Any]) -> bool:
        try:
            self.link.sendmsg([_ANNOUNCEMENT.pack(self._sent + 1, id, size)], rights, _SEND)
        except OSError:  # It is gone, or will ask.
            return False
        self._sent += 1
        return True


class Inbox:
    """A reader's side of its link: the descriptors that have come and are not yet imported."""

    def __init__(self, end: Any) -> None:
        self._end, self._link = end, end.link
        self._arrived: dict[int, tuple[int, int]] = {}  # descriptors and sizes, by buffer
        self.lock = threading.RLock()
        """Every other call is made with this held."""
        self.is_admitted = self.has_ended = self._has_heard = False

    def request(self, id: int) -> None:
        with contextlib.suppress(OSError):  # `collect` finds out that the writer is gone.
            self._link.send(REQUEST.pack(id), _SEND)

    def wait(self, deadline: float) -> bool:
        return wait_for_descriptor(self._link.fileno(), select.POLLIN, deadline)

    def collect(self, until: int | None = None) -> None:
        """Read what has come, or as far as one buffer. Drop what the writer has freed."""
        for id in [id for id in self._arrived if not self._end.has_buffer(id)]:
            self._discard(id)
        while until not in self._arrived and self._read_one():
            pass

    def _read_one(self) -> bool:
        """A message is taken only once its descriptor is safe, so that a failure loses nothing."""
        size = _ANNOUNCEMENT.size
        try:
            data, rights, flags, _ = self._link.recvmsg(size, socket.CMSG_LEN(4), _PEEK)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if len(data) < size:
            # A writer may publish to a new reader, and die, before its thread has confirmed.
            self.has_ended, self.is_admitted = True, self._has_heard
            return False
        count, id, capacity = _ANNOUNCEMENT.unpack(data)
        if id and (flags & socket.MSG_CTRUNC or not rights):
            raise SharingError(
                "a frame's descriptor can't arrive, as this process has too many open files. "
                "Free regions or raise `ulimit -n`, and try again."
            )
        for *_, packed in rights:
            descriptor = array.array("i", packed)[0]
            # A look at a message with no descriptor may show the next one's.
            if id and id not in self._arrived and self._end.has_buffer(id):
                self._arrived[id] = descriptor, capacity
            else:
                os.close(descriptor)
        self._has_heard, self.is_admitted = True, self.is_admitted or not id
        self._link.recv(size, socket.MSG_DONTWAIT)
        self._end.note_heard(count)
        return True

    def arrived(self) -> list[int]:
        return list(self._arrived)

    @contextlib.contextmanager
    def taking(self, id: int) -> Iterator[tuple[int, int]]:
        """A buffer's descriptor and size. It stays here if the block fails."""
        yield self._arrived[id]
        self._discard(id)

    def _discard(self, id: int) -> None:
        os.close(self._arrived.pop(id)[0])

    def __del__(self) -> None:
        for id in self.arrived():
            self._discard(id)
