"""How a reader joins a channel, and with `reconnect` each later writer of that name."""

import collections
import contextlib
import math
import os
import select
import socket
import threading
import time
import weakref

from allocator_core.backends.base import Backend
from allocator_core.errors import AllocatorError, SharingError
from allocator_core.sharing import announcements, forks, names
from allocator_core.sharing.acceptor import GREETING_SECONDS
from allocator_core.sharing.announcements import Inbox
from allocator_core.sharing.description import understand
from allocator_core.sharing.errors import (
    EndOfStreamError,
    TimedOutError,
    WriterLostError,
    as_sharing_error,
)
from allocator_core.sharing.frames import Frame
from allocator_core.sharing.parties import open_party
from allocator_core.sharing.ring import MOST_SLOTS, READER_PAGE_BYTES, ReadingEnd, board_bytes
from allocator_core.sharing.subscriber import Subscriber
from allocator_core.sharing.wire import Kind, Wire
from allocator_core.system.waiting import deadline_after, wait_until
from allocator_core.tensors.info import TensorInfo


def join(name: str, backend: Backend, latest: bool, deadline: float) -> Subscriber:
    """Wait for a writer. One that goes away in the middle of the greeting doesn't count."""
    while (subscriber := try_to_join(name, backend, latest, deadline)) is None:
        if time.monotonic() >= deadline:
            raise TimedOutError(
                f"no channel named {name!r} let this user in. Start its writer, or wait longer "
                "with timeout=. A writer that has too many open files lets nobody in."
            )
        time.sleep(names.RETRY_SECONDS)
    return subscriber


def try_to_join(name: str, backend: Backend, latest: bool, deadline: float) -> Subscriber | None:
    """None if no writer is there. One that is has until `deadline` to answer, or a second."""
    deadline = max(deadline, deadline_after(GREETING_SECONDS))
    with as_sharing_error("open a channel"), contextlib.ExitStack() as on_failure:
        if (link := names.connect(name)) is None:
            return None
        on_failure.enter_context(link)
        try:
            end, info = _read_greeting(link, name, latest, deadline)
        except SharingError as error:
            if isinstance(error, EndOfStreamError) or isinstance(error.__cause__, ConnectionError):
                return None
            raise
        inbox = Inbox(end)
        inbox.request(announcements.JOIN_AS_LATEST if latest else announcements.JOIN)
        while not inbox.is_admitted:
            if inbox.has_ended:
                return None
            if not inbox.wait(deadline):
                raise TimedOutError(f"the writer of {name!r} didn't answer in the time allowed.")
            inbox.collect()
        end.start()
        subscriber = Subscriber(backend, end, inbox, info)
        on_failure.pop_all()
    return subscriber


def _read_greeting(
    link: socket.socket, name: str, latest: bool, deadline: float
) -> tuple[ReadingEnd, TensorInfo | None]:
    with Wire(link, announcements.VERSION) as wire:
        greeting = wire.read(deadline)
        slots, descriptors = greeting.size, greeting.descriptors
        if greeting.kind != Kind.CHANNEL or len(descriptors) != 4 or not 2 <= slots <= MOST_SLOTS:
            raise SharingError(f"what answers to the name {name!r} is no channel.")
        info = understand(greeting.description) if greeting.description else None
        own = open_party(descriptors[0], READER_PAGE_BYTES, descriptors[1], False)
        writer = open_party(descriptors[2], board_bytes(slots), descriptors[3], True)
    end = ReadingEnd(own, writer, link, slots, latest)
    forks.watch(end)
    return end, info


class Follower(forks.Inheritable):
    """A `Subscriber` for one writer after another.

    Its thread joins each new writer at once, so that a busy reader loses no more than it must.
    """

    def __init__(self, name: str, backend: Backend, first: Subscriber) -> None:
        self.info = first.info
        self._current: Subscriber | None = first
        self._successors: collections.deque[Subscriber | AllocatorError] = collections.deque()
        self._switching = threading.RLock()  # for all that changes here
        self._selector: select.epoll | None = None
        self._is_closed = self._is_inherited = False
        self._arrival, self._closing = self._new_eventfd(), self._new_eventfd()
        self._thread = threading.Thread(
            None, self._follow, "allocator-core reconnect", (name, backend, [first]), daemon=True
        )
        self._thread.start()
        forks.watch(self)

    def _new_eventfd(self) -> int:
        descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def _follow(self, name: str, backend: Backend, first: list[Subscriber]) -> None:
        newest: Subscriber | None = first.pop()
        assert newest is not None
        latest = newest.end.is_latest
        while self._pause(newest):
            newest = None
            try:
                newest = try_to_join(name, backend, latest, 0)
            except TimedOutError:
                continue
            except AllocatorError as error:
                if not self._successors:
                    self._hand_over(error)
            if newest is not None:
                newest.last_number = 0  # All that this writer has published was missed.
                self._hand_over(newest)
        self._close_successors()

    def _pause(self, newest: Subscriber | None) -> bool:
        """Until that writer is gone, or the next try is due. Tell whether to go on."""
        poller = select.poll()
        poller.register(self._closing, select.POLLIN)
        if newest is not None:
            poller.register(newest.end.link, select.POLLRDHUP)
        poller.poll(names.RETRY_SECONDS * 1000 if newest is None else None)
        return not self._is_closed

    def _hand_over(self, successor: Subscriber | AllocatorError) -> None:
        with self._switching:
            if self._successors and isinstance(self._successors[0], AllocatorError):
                self._successors.popleft()  # The error no longer holds.
            self._successors.append(successor)
        os.eventfd_write(self._arrival, 1)

    def receive(self, timeout: float | None) -> Frame:
        deadline = deadline_after(timeout)
        while True:
            current = self._current
            try:
                if current is not None:
                    return current.receive(timeout)
            except EndOfStreamError:
                if not self._successors:
                    raise
            except WriterLostError:
                pass
            except SharingError:
                if current is self._current:  # or else another thread has moved on
                    raise
            self._move_on(current)
            if not wait_until(self._has_news, deadline - time.monotonic()):
                raise TimedOutError("the writer is gone, and no other came in the time allowed.")
            timeout = None if deadline == math.inf else max(deadline - time.monotonic(), 0)

    def _has_news(self) -> bool:
        return self._current is not None or bool(self._successors) or self._is_closed

    def _require_own(self) -> None:
        if self._is_inherited:
            raise SharingError("this channel belongs to the parent process. Open it here by name.")

    def _move_on(self, ended: Subscriber | None) -> None:
        self._require_own()
        with self._switching:
            if self._is_closed:
                raise SharingError("this channel is closed.")
            if ended is not self._current:
                return
            self._watch_current(False)
            self._current = None
            if ended is not None:
                ended.close(True, False)
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._arrival)
            try:
                successor = self._successors.popleft() if self._successors else None
                if isinstance(successor, AllocatorError):
                    raise successor
                if successor is not None:
                    self._current, self.info = successor, successor.info
            finally:
                self._watch_current(True)

    def watch(self, selector: select.epoll) -> None:
        self._require_own()
        with self._switching:
            if self._selector is None or self._current is not None:
                self._selector = selector
                self._watch_current(True)

    def _watch_current(self, watches: bool) -> None:
        selector, current = self._selector, self._current
        if selector is None:
            return
        if current is not None:
            (current.end.watch if watches else current.end.unwatch)(selector)
        elif watches:
            selector.register(self._arrival, select.EPOLLIN)
        else:
            selector.unregister(self._arrival)

    def disown(self) -> None:
        self._is_inherited = self._is_closed = True

    def close(self, finished: bool, wait: bool) -> None:
        # A finaliser mustn't wait, and there no other thread is receiving.
        with self._switching if wait and not self._is_inherited else contextlib.nullcontext():
            self._is_closed, current = True, self._current
        if current is not None:
            current.close(finished, wait)
        if not self._is_inherited:
            os.eventfd_write(self._arrival, 1)
            os.eventfd_write(self._closing, 1)
            if wait:
                self._thread.join()

    def _close_successors(self) -> None:
        while self._successors:
            successor = self._successors.pop()
            if isinstance(successor, Subscriber):
                successor.close(False, False)
