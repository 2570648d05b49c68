"""Keeps the descriptors of a pool's tasks until its workers collect them.

A pool's pipe can't carry one. Its owner can keep it, as a task is void once the owner is gone.
"""

import contextlib
import errno
import math
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from allocator_core.errors import SharingError
from allocator_core.regions.lending import stop_keeping
from allocator_core.sharing import forks
from allocator_core.sharing.errors import as_sharing_error
from allocator_core.sharing.sockets import Socket, is_same_user
from allocator_core.sharing.wire import Kind, Message, Wire
from allocator_core.system import lifecycle
from allocator_core.system.interrupts import WhenDropped

Ticket = tuple[bytes, bytes]
"""The address to call, and the address to call from."""

_RETRY_SECONDS = 0.02
_current: "weakref.WeakValueDictionary[int, _Server]" = weakref.WeakValueDictionary()


def deposit(descriptor: int, holder: object, task: object) -> Ticket:
    """Keep `descriptor` open, by a `keep_alive`, until it is collected or `task` is dropped."""
    with as_sharing_error("pass a tensor to a pool's task"):
        server = _current.get(lifecycle.fork_count())
        if server is None:
            server = _current[lifecycle.fork_count()] = _Server()
        return server.deposit(descriptor, holder, task)


@contextlib.contextmanager
def collect(ticket: Ticket) -> Iterator[int]:
    """The descriptor, which closes with the block. A ticket works once."""
    with (
        as_sharing_error("get a task's tensor from the pool's owner"),
        socket.socket(socket.AF_UNIX) as link,
    ):
        link.settimeout(None)
        link.bind(ticket[1])
        link.connect(ticket[0])
        if not is_same_user(link):
            raise SharingError("a task's tensor can't come from another user's process.")
        with Wire(link) as wire:
            yield wire.read(math.inf).descriptors[0]


class _Server(forks.Inheritable):
    """Its socket and thread last only as long as something is in it."""

    def __init__(self) -> None:
        self._address = _new_address()
        self._contents: dict[bytes, Any] = {}
        self._listener = Socket()
        self._listener.setblocking(True)
        self._listener.bind(self._address)
        self._listener.listen()
        arguments = self._listener, self._contents
        threading.Thread(None, _serve, "allocator-core tasks", arguments, daemon=True).start()
        # Not `__del__`, during which another thread could still find this in `_current`.
        WhenDropped(self, _shut, self._listener)
        forks.watch(self)

    def deposit(self, descriptor: int, holder: object, task: object) -> Ticket:
        key = _new_address()
        self._contents[key] = descriptor, WhenDropped(task, self._discard, key, holder)
        return self._address, key

    def _discard(self, key: bytes, holder: object) -> None:
        """Until this call, its finaliser keeps `self` and `holder` alive."""
        self._contents.pop(key, None)

    def disown(self) -> None:
        self._listener.close()


def _shut(listener: Socket) -> None:
    with contextlib.suppress(OSError):  # A forked child has closed it.
        listener.shutdown(socket.SHUT_RDWR)


def _new_address() -> bytes:
    return b"\0allocator-core-task/" + secrets.token_hex().encode()


def _serve(listener: Socket, contents: dict[bytes, Any]) -> None:
    while True:
        try:
            link, key = listener.accept()
        except OSError as error:
            if error.errno == errno.EINVAL:  # It has been shut down.
                return
            time.sleep(_RETRY_SECONDS)  # The descriptor table is full.
            continue
        with link, contextlib.suppress(OSError, SharingError, KeyError):
            if is_same_user(link):
                _hand_over(link, *contents[key])


def _hand_over(link: socket.socket, descriptor: int, finaliser: Any) -> None:
    # With the finaliser's arguments in hand, the descriptor stays open even if the task is dropped.
    held = finaliser.peek()
    if held:
        with Wire(link) as wire:
            wire.write(Message(Kind.REGION, 0, b"", [descriptor]), math.inf)
        finaliser()
        _, _, (_, holder), _ = held
        stop_keeping(holder)
