"""How a channel's readers find its writer, and how each side learns that the other is gone.

The name is an abstract Unix socket, which the kernel takes away with the process.
"""

import contextlib
import errno
import os
import select
import socket
import struct
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError, SharingError
from allocator_core.imports import foreign
from allocator_core.sharing import seals
from allocator_core.sharing.ring import PAGE_BYTES, Post, WritingEnd
from allocator_core.sharing.waiting import TimedOutError, deadline_after
from allocator_core.sharing.wire import Message, Wire

_MOST_NAME_BYTES = 80
_CREDENTIALS = struct.Struct("iII")
GREETING_SECONDS = 1.0
RETRY_SECONDS = 0.02

inheritable: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""What a forked child must `disown`."""


def _disown_all() -> None:
    for each in list(inheritable):
        each.disown()


os.register_at_fork(after_in_child=_disown_all)


def address_of(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a channel's name is a str, not {name!r}")
    encoded = os.fsencode(name)
    if not 0 < len(encoded) <= _MOST_NAME_BYTES:
        raise ValueError(f"a channel's name has 1 to {_MOST_NAME_BYTES} bytes, not {len(encoded)}")
    return b"\0allocator-core/%d/%s" % (os.geteuid(), encoded)


def is_same_user(link: socket.socket) -> bool:
    peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


def open_post(page: int, bell: int | None, read_only: bool) -> Post:
    """On duplicates of the descriptors, or with a new bell."""
    memory = foreign.open_descriptor(page, MemorySource.DmaBuf, PAGE_BYTES, read_only)
    try:
        own = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) if bell is None else os.dup(bell)
    except BaseException:
        memory.release()
        raise
    return Post(memory, own)


def new_post() -> Post:
    with seals.new_memfd(PAGE_BYTES) as page:
        return open_post(page, None, False)


@contextlib.contextmanager
def as_sharing_error(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, AllocatorError) as error:
        # The frames hold descriptors, and an error may be kept, or sit in a cycle.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, AllocatorError):
            raise
        raise SharingError(f"cannot {action}: {error}.") from error


def connect(name: str, deadline: float) -> socket.socket:
    address = address_of(name)
    with contextlib.ExitStack() as on_failure:
        link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        link.setblocking(False)
        while code := link.connect_ex(address):
            if code not in (errno.ECONNREFUSED, errno.EAGAIN):
                raise OSError(code, os.strerror(code))
            if time.monotonic() >= deadline:
                raise TimedOutError(
                    f"no channel named {name!r} is open for this user. Start its writer, "
                    "or wait longer with timeout=."
                )
            time.sleep(RETRY_SECONDS)
        if not is_same_user(link):
            raise SharingError(f"the name {name!r} is held by another user's process.")
        on_failure.pop_all()
    return link


class Doorman:
    """A thread that lets readers in and sees them go, whatever the writer is doing."""

    def __init__(self, name: str) -> None:
        address = address_of(name)
        self._listener = socket.socket(socket.AF_UNIX)
        self._seats: dict[int, tuple[socket.socket, Post | None]] = {}
        self._shared: list[int] = []
        self._poller = select.poll()
        self._thread: threading.Thread | None = None
        self._is_closing = False
        inheritable.add(self)
        try:
            self._listener.bind(address)
        except OSError as error:
            self._listener.close()
            if error.errno != errno.EADDRINUSE:
                raise
            raise SharingError(f"a channel named {name!r} already has a writer.") from None

    def start(self, end: WritingEnd, greeting: Message) -> None:
        """Each reader gets `greeting`, after the descriptors of a page and a bell of its own."""
        # The backend may close first, and its descriptors' numbers then go to other files.
        self._shared.extend(map(os.dup, greeting.descriptors))
        self._listener.setblocking(False)
        self._listener.listen()
        self._poller.register(self._listener, select.POLLIN)
        thread = threading.Thread(
            None, self._serve, "allocator-core channel", (end, greeting), daemon=True
        )
        thread.start()
        self._thread = thread

    def close(self, wait: bool) -> None:
        if self._thread is None:
            self._close_all()
            return
        self._is_closing = True
        with contextlib.suppress(OSError):  # The thread may have closed it already.
            self._listener.shutdown(socket.SHUT_RDWR)
        if wait:
            self._thread.join()

    def disown(self) -> None:
        self._thread = None
        self._close_all()

    def _close_all(self) -> None:
        self._listener.close()
        while self._shared:
            os.close(self._shared.pop())
        for link, _ in self._seats.values():
            link.close()
        self._seats.clear()

    def _serve(self, end: WritingEnd, greeting: Message) -> None:
        try:
            while not self._is_closing:
                for descriptor, _ in self._poller.poll():
                    if descriptor in self._seats:
                        self._see_off(end, descriptor)
                    elif not self._is_closing:
                        self._let_in(end, greeting)
        finally:
            self._close_all()

    def _let_in(self, end: WritingEnd, greeting: Message) -> None:
        try:
            link, _ = self._listener.accept()
        except OSError:
            # With a full descriptor table the caller stays in the queue, and poll won't block.
            time.sleep(RETRY_SECONDS)
            return
        self._seats[link.fileno()] = link, None
        self._poller.register(link, select.POLLIN)
        try:
            if not is_same_user(link):
                raise SharingError("another user")
            seat = new_post()
            self._seats[link.fileno()] = link, seat
            end.admit(seat)
            descriptors = [seat.descriptor, seat.bell, *self._shared]
            message = Message(greeting.kind, greeting.size, greeting.description, descriptors)
            with Wire(link) as wire:
                wire.write(message, deadline_after(GREETING_SECONDS))
        except (OSError, AllocatorError):
            self._see_off(end, link.fileno())

    def _see_off(self, end: WritingEnd, descriptor: int) -> None:
        link, seat = self._seats.pop(descriptor)
        self._poller.unregister(descriptor)
        link.close()
        if seat is not None:
            end.dismiss(seat)
