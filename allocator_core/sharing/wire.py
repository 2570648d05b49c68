"""Messages with descriptors on a Unix socket. docs/sharing.md gives the format."""

import array
import enum
import errno
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from allocator_core.errors import SharingError, format_bytes
from allocator_core.sharing.waiting import EndOfStreamError, TimedOutError, wait_for_descriptor

_MAGIC = b"ACOR"
_VERSION = 1
# The length comes first, as in `multiprocessing`, so that both kinds of message share a pipe.
_HEADER = struct.Struct("!I4sBBBBQ")
_LENGTH_BYTES = 4
_MOST_DESCRIPTION_BYTES = 4 << 20
_ANCILLARY_BYTES = socket.CMSG_SPACE(253 * 4) + 512  # SCM_MAX_FD, and room for credentials
_RECEIVE_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_CONTROL_TRUNCATED = int(socket.MSG_CTRUNC)
# Told that it is non-blocking, Python leaves the descriptor's mode alone.
_BORROWED = int(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
_GRACE_SECONDS = 1.0  # for the rest of a message that has begun when the timeout comes


class Connection(Protocol):
    def fileno(self) -> int: ...


class Kind(enum.IntEnum):
    REGION = 1
    TENSOR = 2
    CHANNEL = 3


class Message(NamedTuple):
    kind: int
    size: int
    description: bytes
    descriptors: Sequence[int]
    is_repeat: bool = False


class Wire:
    """Borrows a connection for a `with` block, whose end closes the descriptors that arrived."""

    def __init__(self, connection: Connection) -> None:
        if not hasattr(connection, "fileno"):
            raise TypeError(
                f"connection must be a Unix socket or a multiprocessing pipe, not {connection!r}"
            )
        try:
            self._socket = socket.SocketType(socket.AF_UNIX, _BORROWED, 0, connection.fileno())
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.ENOTSOCK:
                raise _carries_no_descriptors() from None
            raise SharingError("the connection is closed.") from None
        try:
            if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) != socket.AF_UNIX:
                raise _carries_no_descriptors()
            kind = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
        except BaseException:
            self._socket.detach()
            raise
        self._is_stream = kind == socket.SOCK_STREAM
        self._arrived = array.array("i")
        self._lost_descriptors = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.detach()
        for descriptor in self._arrived:
            os.close(descriptor)

    def write(self, message: Message, deadline: float) -> None:
        kind, size, description, descriptors, is_repeat = message
        _check_description(description)
        length = _HEADER.size - _LENGTH_BYTES + len(description)
        data = _HEADER.pack(length, _MAGIC, _VERSION, kind, is_repeat, len(descriptors), size)
        data += description
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        sent = 0
        while sent < len(data):
            try:
                sent += self._socket.sendmsg([data[sent:]], [] if sent else rights, _SEND_FLAGS)
            except BlockingIOError:
                self._wait(select.POLLOUT, deadline, sent)
            except OSError as error:
                raise SharingError(f"cannot send: {_reason(error)}.") from error

    def read(self, deadline: float) -> Message:
        data = self._read_stream(deadline) if self._is_stream else self._read_packet(deadline)
        if len(data) < _HEADER.size:
            raise _junk(data)
        length, magic, version, kind, is_repeat, count, size = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            raise _junk(data)
        if version != _VERSION:
            raise SharingError(
                f"the message has format version {version}, and this release reads {_VERSION}."
            )
        if length != len(data) - _LENGTH_BYTES:
            raise _cut_short(len(data))
        if self._lost_descriptors:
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
        data = bytearray()
        total = _LENGTH_BYTES
        while len(data) < total:
            data += self._receive(total - len(data), 0, deadline, len(data))
            if len(data) == _LENGTH_BYTES:
                total += int.from_bytes(data)
                if total > _HEADER.size + _MOST_DESCRIPTION_BYTES:
                    raise _junk(data)
            elif not _MAGIC.startswith(data[_LENGTH_BYTES : _LENGTH_BYTES + len(_MAGIC)]):
                raise _junk(data)
        return bytes(data)

    def _read_packet(self, deadline: float) -> bytes:
        start = self._receive(_LENGTH_BYTES, socket.MSG_PEEK, deadline, 0)
        # One byte more shows a packet that is longer than it says.
        length = min(int.from_bytes(start), _HEADER.size + _MOST_DESCRIPTION_BYTES) + 1
        return self._receive(_LENGTH_BYTES + length, 0, deadline, 0)

    def _receive(self, most: int, peek: int, deadline: float, so_far: int) -> bytes:
        room = 0 if peek else _ANCILLARY_BYTES
        while True:
            try:
                data, ancillary, flags, _ = self._socket.recvmsg(most, room, _RECEIVE_FLAGS | peek)
                break
            except BlockingIOError:
                self._wait(select.POLLIN, deadline, so_far)
            except OSError as error:
                raise SharingError(f"cannot receive: {_reason(error)}.") from error
        for _, kind, content in ancillary:
            if kind == socket.SCM_RIGHTS:
                self._arrived.frombytes(content)
        if flags & _CONTROL_TRUNCATED and not peek:
            self._lost_descriptors = True
        if data or peek:
            return data
        if so_far:
            raise _cut_short(so_far)
        raise EndOfStreamError("the other side has closed the connection.")

    def _wait(self, events: int, deadline: float, so_far: int) -> None:
        if so_far:
            deadline = max(deadline, time.monotonic() + _GRACE_SECONDS)
        if not wait_for_descriptor(self._socket.fileno(), events, deadline):
            if so_far:
                raise _cut_short(so_far)
            action = "sent" if events == select.POLLIN else "read"
            raise TimedOutError(f"the other side {action} nothing in the time allowed.")


def _check_description(description: bytes) -> None:
    if len(description) > _MOST_DESCRIPTION_BYTES:
        raise ValueError(
            f"the tensor's description takes {format_bytes(len(description))}, and the most is "
            f"{format_bytes(_MOST_DESCRIPTION_BYTES)}. Send its scales as a tensor of their own."
        )


def _carries_no_descriptors() -> SharingError:
    return SharingError(
        "this connection can't carry descriptors. Use a Unix socket, or multiprocessing.Pipe() "
        "with duplex=True."
    )


def _junk(data: bytes | bytearray) -> SharingError:
    return SharingError(
        f"what arrived is no allocator-core message: it starts {bytes(data[:8])!r}."
    )


def _cut_short(count: int) -> SharingError:
    return SharingError(f"the message is truncated or stalled after {count} bytes.")


def _reason(error: OSError) -> str:
    if isinstance(error, ConnectionError):
        return "the other side has closed the connection"
    if error.errno == errno.ETOOMANYREFS:
        return "more descriptors are sent and unread than `ulimit -n` allows"
    return str(error)
