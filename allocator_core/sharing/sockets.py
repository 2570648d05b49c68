"""Descriptors and sockets that close with their last reference, and waiting for them.

No thread can then close a descriptor under another, whose next call would reach an unrelated file
that has been given the same number.
"""

import _socket
import io
import math
import os
import select
import socket
import struct
import time

from allocator_core.system.interrupts import Finaliser

_CREDENTIALS = struct.Struct("iII")
_LONGEST_POLL_SECONDS = 86400.0


class Descriptor(io.FileIO):
    """Owns a descriptor of any kind."""

    __del__ = io.FileIO.close


class Socket(socket.socket):
    """A Unix socket that doesn't block."""

    def __init__(self, kind: int = socket.SOCK_STREAM, descriptor: int | None = None) -> None:
        super().__init__(socket.AF_UNIX, kind, 0, descriptor)
        self.setblocking(False)

    @Finaliser
    def __del__(self) -> None:
        if self.fileno() >= 0:
            self.close()


class Link(_socket.socket):
    """A reader's socket, which the background thread uses too. gevent's belong to one thread."""

    __del__ = _socket.socket.close


def is_same_user(link: _socket.socket) -> bool:
    return _credentials(link)[1] == os.geteuid()


def peer_process(link: socket.socket) -> int:
    """The id of the process at the other end, or 0 if it is in a container that hides it."""
    return _credentials(link)[0]


def _credentials(link: _socket.socket) -> tuple[int, ...]:
    size = _CREDENTIALS.size
    return _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, size))


def poll(events: dict[int, int], deadline: float = math.inf) -> list[int]:
    """Wait for one of each descriptor's events, or a hang-up. Return the descriptors that had any.

    Every sleep of a channel comes here, so gevent's `select.poll` lets other greenlets run.
    """
    poller = select.poll()
    for descriptor, wanted in events.items():
        poller.register(descriptor, wanted)
    while True:
        left = min(max(deadline - time.monotonic(), 0), _LONGEST_POLL_SECONDS)
        # A timer would have to be cancelled on waking.
        ready = poller.poll(None if deadline == math.inf else left * 1000)
        if ready or time.monotonic() >= deadline:
            return [descriptor for descriptor, _ in ready]
