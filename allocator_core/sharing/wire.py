# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Messages with descriptors on a Unix socket. docs/sharing.md gives the format."""

from __future__ import annotations

import enum
import os
import struct
from collections.abc import Sequence
from typing import Any, Protocol, Self

import cython
from cython.cimports.allocator_core.sharing import sockets
from cython.cimports.allocator_core.sharing.sockets import Ancillary, iovec, msghdr
from cython.cimports.allocator_core.system.polling import POLLIN, POLLOUT
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc import errno
from cython.cimports.libc.string import memset

from allocator_core.errors import SharingError, format_bytes
from allocator_core.sharing.errors import EndOfStreamError, TimedOutError

if not cython.compiled:  # the .pxd imports these
    from allocator_core.system.waiting import now, wait_for_descriptor

_MAGIC = b"ACOR"
# The length comes first, as in `multiprocessing`, so that both kinds of message share a pipe.
_HEADER = struct.Struct("!I4sBBBBQ")
_LENGTH_BYTES = cython.declare(cython.Py_ssize_t, 4)
_MOST_DESCRIPTION_BYTES = 4 << 20
_MOST_BYTES = cython.declare(cython.Py_ssize_t, _HEADER.size + _MOST_DESCRIPTION_BYTES)
_GRACE_SECONDS = 1.0  # for the rest of a message that has begun when the timeout comes


class Connection(Protocol):
    def fileno(self) -> int: ...


class Kind(enum.IntEnum):
    REGION = 1
    TENSOR = 2
    CHANNEL = 3


class Message:
    def __init__(
        self,
        kind: int,
        size: int,
        description: bytes,
        descriptors: Sequence[int],
        is_repeat: bool = False,
    ) -> None:
        self.kind, self.size, self.description = kind, size, description
        self.descriptors, self.is_repeat = descriptors, is_repeat


class Wire:
    """Borrows a connection for a `with` block, whose end closes the descriptors that arrived."""

    def __init__(self, connection: Connection, version: int = 1) -> None:
        self.version = version
        if not hasattr(connection, "fileno"):
            raise TypeError(
                f"connection must be a Unix socket or a multiprocessing pipe, not {connection!r}"
            )
        try:
            self.socket = connection.fileno()
        except (OSError, ValueError):
            self.socket = -1
        if self._option(sockets.SO_DOMAIN) != sockets.AF_UNIX:
            raise _carries_no_descriptors()
        self.is_stream = self._option(sockets.SO_TYPE) == sockets.SOCK_STREAM
        self.arrived: list[int] = []
        self.lost_descriptors = False

    def _option(self, name: int) -> int:
        value, size = 0, cython.sizeof(cython.int)
        if sockets.getsockopt(
            self.socket, sockets.SOL_SOCKET, name, cython.address(value), cython.address(size)
        ):
            if errno.errno == errno.ENOTSOCK:
                raise _carries_no_descriptors()
            raise SharingError("the connection is closed.")
        return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        for descriptor in self.arrived:
            os.close(descriptor)

    def write(self, message: Message, deadline: float) -> None:
        _check_description(message.description)
        length = _HEADER.size - _LENGTH_BYTES + len(message.description)
        count = len(message.descriptors)
        data = _HEADER.pack(
            length, _MAGIC, self.version, message.kind, message.is_repeat, count, message.size
        )
        data += message.description
        sent = 0
        while sent < len(data):
            count = self._send(data, sent, () if sent else message.descriptors)
            if count < 0:
                self._wait(-count, POLLOUT, deadline, sent)
            else:
                sent += count

    def _send(self, data: bytes, start: int, descriptors: Sequence[int]) -> int:
        """How many bytes went, or minus an error's code."""
        ancillary, packet = cython.declare(Ancillary), cython.declare(msghdr)
        piece = cython.declare(iovec)
        _point_at(
            cython.address(packet),
            cython.address(piece),
            PyBytes_AS_STRING(data) + start,
            len(data) - start,
        )
        if descriptors:
            size = cython.cast(cython.uchar, len(descriptors)) * cython.sizeof(cython.int)
            packet.msg_control = cython.address(ancillary)
            packet.msg_controllen = sockets.CMSG_SPACE(size)
            memset(packet.msg_control, 0, packet.msg_controllen)
            control = sockets.CMSG_FIRSTHDR(cython.address(packet))
            control.cmsg_level, control.cmsg_type = sockets.SOL_SOCKET, sockets.SCM_RIGHTS
            control.cmsg_len = sockets.CMSG_LEN(size)
            for index in range(size // cython.sizeof(cython.int)):
                cython.cast(cython.p_int, sockets.CMSG_DATA(control))[index] = descriptors[index]
        flags = sockets.MSG_DONTWAIT | sockets.MSG_NOSIGNAL
        with cython.nogil:
            count = sockets.sendmsg(self.socket, cython.address(packet), flags)
            if count < 0:
                count = -errno.errno
        return count  # type: ignore[no-any-return]

    def read(self, deadline: float) -> Message:
        data = self._read_stream(deadline) if self.is_stream else self._read_packet(deadline)
        if len(data) < _HEADER.size:
            raise _junk(data)
        length, magic, version, kind, is_repeat, count, size = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            raise _junk(data)
        if version != self.version:
            raise SharingError(
                f"the other side sent format version {version}, and this side reads "
                f"{self.version}. Use the same release of allocator-core, and the same kind of "
                "call, at both ends."
            )
        if length != len(data) - _LENGTH_BYTES:
            raise _cut_short(len(data))
        if self.lost_descriptors:
            raise SharingError(
                "a message's descriptors were dropped, as this process has too many open files. "
                "Free regions or raise `ulimit -n`, and have it sent again."
            )
        if count != len(self.arrived):
            raise SharingError(
                f"the message names {count} descriptors, and {len(self.arrived)} came with it."
            )
        return Message(kind, size, data[_HEADER.size :], self.arrived, is_repeat)

    def _read_stream(self, deadline: float) -> bytes:
        """Never reads past the message, as the next one's descriptors would come too."""
        data = bytearray()
        total = _LENGTH_BYTES
        while len(data) < total:
            data += self._receive(total - len(data), 0, deadline, len(data))
            if len(data) == _LENGTH_BYTES:
                total += int.from_bytes(data)
                if total > _MOST_BYTES:
                    raise _junk(data)
            elif not _MAGIC.startswith(data[_LENGTH_BYTES : _LENGTH_BYTES + len(_MAGIC)]):
                raise _junk(data)
        return bytes(data)

    def _read_packet(self, deadline: float) -> bytes:
        start = self._receive(_LENGTH_BYTES, sockets.MSG_PEEK, deadline, 0)
        # One byte more shows a packet that is longer than it says.
        length = min(int.from_bytes(start), _MOST_BYTES) + 1
        return self._receive(_LENGTH_BYTES + length, 0, deadline, 0)

    def _receive(self, most: int, peek: int, deadline: float, so_far: int) -> bytes:
        ancillary, packet = cython.declare(Ancillary), cython.declare(msghdr)
        piece = cython.declare(iovec)
        data = PyBytes_FromStringAndSize(cython.NULL, most)
        flags = sockets.MSG_DONTWAIT | sockets.MSG_CMSG_CLOEXEC | peek
        while True:
            _point_at(cython.address(packet), cython.address(piece), PyBytes_AS_STRING(data), most)
            if not peek:
                packet.msg_control = cython.address(ancillary)
                packet.msg_controllen = cython.sizeof(ancillary)
            with cython.nogil:
                count = sockets.recvmsg(self.socket, cython.address(packet), flags)
                code = errno.errno
            if count >= 0:
                break
            self._wait(code, POLLIN, deadline, so_far)
        if not peek:
            self._keep_descriptors(cython.address(packet))
        if count or peek:
            return data[:count]  # type: ignore[no-any-return]
        if so_far:
            raise _cut_short(so_far)
        raise EndOfStreamError("the other side has closed the connection.")

    def _keep_descriptors(self, packet: Any) -> int:
        control = sockets.CMSG_FIRSTHDR(packet)
        while control:
            if control.cmsg_level == sockets.SOL_SOCKET and control.cmsg_type == sockets.SCM_RIGHTS:
                descriptors = cython.cast(cython.p_int, sockets.CMSG_DATA(control))
                size = control.cmsg_len - sockets.CMSG_LEN(0)
                for index in range(size // cython.sizeof(cython.int)):
                    self.arrived.append(descriptors[index])
            control = sockets.CMSG_NXTHDR(packet, control)
        if packet.msg_flags & sockets.MSG_CTRUNC:
            self.lost_descriptors = True
        return 0

    def _wait(self, code: int, events: int, deadline: float, so_far: int) -> int:
        """After a call failed with `code`: return once it is worth another try, or raise."""
        if code != errno.EAGAIN and code != errno.EINTR:
            error = OSError(code, os.strerror(code))
            action = "receive" if events == POLLIN else "send"
            raise SharingError(f"cannot {action}: {_reason(error)}.") from error
        if so_far:
            deadline = max(deadline, now() + _GRACE_SECONDS)
        if not wait_for_descriptor(self.socket, events, deadline):
            if so_far:
                raise _cut_short(so_far)
            action = "sent" if events == POLLIN else "read"
            raise TimedOutError(f"the other side {action} nothing in the time allowed.")
        return 0


def _point_at(packet: Any, piece: Any, start: Any, size: int) -> None:
    memset(packet, 0, cython.sizeof(msghdr))
    piece.iov_base, piece.iov_len = start, size
    packet.msg_iov, packet.msg_iovlen = piece, 1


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
