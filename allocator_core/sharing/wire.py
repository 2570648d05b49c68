"""Messages with descriptors on a Unix socket. docs/internals/channel.md gives the format."""

import _socket
import array
import enum
import errno
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

from allocator_core.errors import SharingError, format_bytes
from allocator_core.sharing.errors import EndOfStreamError, TimedOutError
from allocator_core.sharing.sockets import poll

# As plain ints, since an operation on the enum's members takes a microsecond.
SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
RECEIVE_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
PEEK, LOST_DESCRIPTORS = int(socket.MSG_PEEK), int(socket.MSG_CTRUNC)
# A message has at most 253 descriptors, and the kernel may put credentials beside them.
ANCILLARY_BYTES = 2048

_MAGIC = b"ACOR"
# The length comes first, as in `multiprocessing`, so that both kinds of message share a pipe.
_HEADER = struct.Struct("!I4sBBBBQ")
_LENGTH_BYTES = 4
_MOST_DESCRIPTION_BYTES = 4 << 20
_MOST_BYTES = _HEADER.size + _MOST_DESCRIPTION_BYTES
_GRACE_SECONDS = 1.0  # for the rest of a message that has begun when the timeout comes


class Connection(Protocol):
    def fileno(self) -> int: ...


class Kind(enum.IntEnum):
    REGION = 1
    TENSOR = 2
    GREETING = 3
    JOIN = 4


class Message(NamedTuple):
    kind: int
    size: int
    description: bytes
    descriptors: Sequence[int]
    is_repeat: bool = False


def as_ancillary(descriptors: Sequence[int]) -> list[tuple[int, int, Any]]:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
    return [rights] if descriptors else []


def descriptors_in(ancillary: list[tuple[int, int, bytes]]) -> list[int]:
    return [
        descriptor
        for level, kind, packed in ancillary
        if level == socket.SOL_SOCKET and kind == socket.SCM_RIGHTS
        for descriptor in array.array("i", packed)
    ]


class _BorrowedSocket(_socket.socket):
    """Leaves its descriptor open, and blocking if it was. gevent's `socket.socket` wouldn't."""

    __del__ = _socket.socket.detach


class Wire:
    """Borrows a connection for a `with` block, whose end closes the descriptors that arrived."""

    def __init__(self, connection: Connection, version: int = 1) -> None:
        if not hasattr(connection, "fileno"):
            raise TypeError(
                f"connection must be a Unix socket or a multiprocessing pipe, not {connection!r}"
            )
        try:
            # With this type, Python doesn't apply its default timeout to the descriptor.
            descriptor = connection.fileno()
            self._socket = _BorrowedSocket(socket.AF_UNIX, socket.SOCK_NONBLOCK, 0, descriptor)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.ENOTSOCK:
                raise _carries_no_descriptors() from None
            raise SharingError("the connection is closed.") from None
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) != socket.AF_UNIX:
            raise _carries_no_descriptors()
        self._version = version
        self._arrived: list[int] = []
        self._has_lost_descriptors = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._arrived:
            os.close(descriptor)

    def write(self, message: Message, deadline: float) -> None:
        kind, size, description, descriptors, is_repeat = message
        if len(description) > _MOST_DESCRIPTION_BYTES:
            raise ValueError(
                f"the tensor's description takes {format_bytes(len(description))}, and the most is "
                f"{format_bytes(_MOST_DESCRIPTION_BYTES)}. Send its scales in another tensor."
            )
        length = _HEADER.size - _LENGTH_BYTES + len(description)
        data = _HEADER.pack(length, _MAGIC, self._version, kind, is_repeat, len(descriptors), size)
        data += description
        sent = 0
        while sent < len(data):
            ancillary = [] if sent else as_ancillary(descriptors)
            try:
                sent += self._socket.sendmsg([data[sent:]], ancillary, SEND_FLAGS)
            except OSError as error:
                self._wait(error, select.POLLOUT, deadline, sent)

    def read(self, deadline: float) -> Message:
        is_stream = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        data = self._read_stream(deadline) if is_stream else self._read_packet(deadline)
        if len(data) < _HEADER.size:
            raise _junk(data)
        length, magic, version, kind, is_repeat, count, size = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            raise _junk(data)
        if version != self._version:
            raise SharingError(
                f"the other side sent format version {version}, and this side reads "
                f"{self._version}. Use the same release of allocator-core, and the same kind of "
                "call, at both ends."
            )
        if length != len(data) - _LENGTH_BYTES:
            raise _cut_short(len(data))
        if self._has_lost_descriptors:
            raise SharingError(
                "a message's descriptors were dropped, as this process has too many open files. "
                "Free regions or raise `ulimit -n`, and have it sent again."
            )
        if count != len(self._arrived):
            raise SharingError(
                f"the message names {count} descriptors, and {len(self._arrived)} came with it."
            )
        return Message(kind, size, data[_HEADER.size :], self._arrived, bool(is_repeat))

    def _read_stream(self, deadline: float) -> bytes:
        """Never reads past the message, as the next one's descriptors would come too."""
        data, total = b"", _LENGTH_BYTES
        while len(data) < total:
            data += self._receive(total - len(data), 0, deadline, len(data))
            if len(data) == _LENGTH_BYTES:
                total += int.from_bytes(data)
                if total > _MOST_BYTES:
                    raise _junk(data)
            elif not _MAGIC.startswith(data[_LENGTH_BYTES : _LENGTH_BYTES + len(_MAGIC)]):
                raise _junk(data)
        return data

    def _read_packet(self, deadline: float) -> bytes:
        start = self._receive(_LENGTH_BYTES, PEEK, deadline, 0)
        # One byte more shows a packet that is longer than it says.
        length = min(int.from_bytes(start), _MOST_BYTES) + 1
        return self._receive(_LENGTH_BYTES + length, 0, deadline, 0)

    def _receive(self, most: int, peek: int, deadline: float, so_far: int) -> bytes:
        room = 0 if peek else ANCILLARY_BYTES
        while True:
            try:
                data, ancillary, flags, _ = self._socket.recvmsg(most, room, RECEIVE_FLAGS | peek)
                break
            except OSError as error:
                self._wait(error, select.POLLIN, deadline, so_far)
        if not peek:
            self._arrived += descriptors_in(ancillary)
            self._has_lost_descriptors |= bool(flags & LOST_DESCRIPTORS)
        if data or peek:
            return data
        if so_far:
            raise _cut_short(so_far)
        raise EndOfStreamError("the other side has closed the connection.")

    def _wait(self, error: OSError, event: int, deadline: float, so_far: int) -> None:
        """After a call failed with `error`: return once it is worth another try, or raise."""
        if not isinstance(error, BlockingIOError):
            action = "receive" if event == select.POLLIN else "send"
            raise SharingError(f"cannot {action}: {_reason(error)}.") from error
        if so_far:
            deadline = max(deadline, time.monotonic() + _GRACE_SECONDS)
        if not poll({self._socket.fileno(): event}, deadline):
            if so_far:
                raise _cut_short(so_far) from None
            action = "sent" if event == select.POLLIN else "read"
            raise TimedOutError(f"the other side {action} nothing in the time allowed.") from None


def _carries_no_descriptors() -> SharingError:
    return SharingError(
        "this connection can't carry descriptors. Use a Unix socket, or multiprocessing.Pipe() "
        "with duplex=True."
    )


def _junk(data: bytes) -> SharingError:
    return SharingError(f"what arrived is no allocator-core message: it starts {data[:8]!r}.")


def _cut_short(count: int) -> SharingError:
    return SharingError(f"the message is truncated or stalled after {count} bytes.")


def _reason(error: OSError) -> str:
    if isinstance(error, ConnectionError):
        return "the other side has closed the connection"
    if error.errno == errno.ETOOMANYREFS:
        return "more descriptors are sent and unread than `ulimit -n` allows"
    return str(error)
