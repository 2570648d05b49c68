"""The writer's thread, which works whatever the writer's program is doing.

It lets readers in, sees them go, gives foreign memory back to its owner, and reports stalls.
"""

import contextlib
import gc
import os
import select
import socket
import threading
import time

from allocator_core.errors import AllocatorError
from allocator_core.sharing import forks
from allocator_core.sharing.channel import letters, names
from allocator_core.sharing.channel.bells import Bell
from allocator_core.sharing.channel.letters import ReaderLink, Subject
from allocator_core.sharing.channel.publisher import Publisher
from allocator_core.sharing.description import describe
from allocator_core.sharing.sockets import Descriptor, Socket, is_same_user, poll
from allocator_core.sharing.wire import Kind, Message, Wire
from allocator_core.system.waiting import deadline_after

_TICK_SECONDS = 0.25
_SPARE_LETTERS, _LAST_LETTERS = 4, 1024


class Server(forks.Inheritable):
    """After `close`, its thread goes on for as long as readers have foreign memory."""

    def __init__(self, name: str, publisher: Publisher) -> None:
        self.publisher, self.info = publisher, publisher.info
        self._dispatcher = self.waiter = publisher.dispatcher
        self._description = b"" if self.info is None else describe(self.info)
        self._links: dict[int, ReaderLink] = {}  # also those of readers that have yet to join
        self._has_finished: bool | None = None  # until `close`
        self._has_ended_stream = False
        self._published_at_tick = -1
        listener = names.Listener(name)
        self._listener: names.Listener | None = listener
        try:
            forks.watch(self)
            publisher.buffers.start(0 if self.info is None else self.info.nbytes)
            self._thread = threading.Thread(None, self._serve, "allocator-core writer", daemon=True)
            self._thread.start()
        except BaseException:
            listener.give_up()
            self._has_finished = False
            self._stop_listening()
            raise

    def close(self, finished: bool) -> None:
        """Safe in a finaliser. The thread does all that needs the lock."""
        dispatcher, listener = self._dispatcher, self._listener
        if dispatcher.is_inherited():
            return
        try:
            if listener is not None:
                listener.give_up()
        finally:
            self._has_finished = self._has_finished or finished
            dispatcher.close()
            dispatcher.server_bell.ring()

    def finish_closing(self) -> None:
        dispatcher = self._dispatcher
        if not (dispatcher.is_inherited() or dispatcher.lock.is_mine()):
            with dispatcher.lock:
                self._end_stream()
                dispatcher.settle()
                lingers = self.publisher.foreign.is_with_readers()
            if not lingers and self._thread is not threading.current_thread():
                self._thread.join()

    def _end_stream(self) -> None:
        if not self._has_ended_stream:
            for link in self.publisher.links:
                link.limit_unread(_LAST_LETTERS)
                link.catch_up()
            self._dispatcher.end_stream(bool(self._has_finished))
            for link in self._links.copy().values():
                with contextlib.suppress(OSError):
                    link.socket.shutdown(socket.SHUT_WR)
            self._has_ended_stream = True

    def disown(self) -> None:
        if self._listener is not None:
            self._listener.disown()
        for link in self._links.values():
            link.socket.close()

    def _serve(self) -> None:
        tick = deadline_after(_TICK_SECONDS)
        try:
            while self._respond(poll(self._events(), tick)):
                if time.monotonic() >= tick:
                    self._tick()
                    tick = deadline_after(_TICK_SECONDS)
        finally:
            self._dispatcher.close()
            self._stop_listening()
            with self._dispatcher.lock:
                while self._links:
                    self._links.popitem()[1].socket.close()
                self._dispatcher.settle()
                del self.publisher.links[:], self._dispatcher.groups[:]

    def _events(self) -> dict[int, int]:
        events = {self._dispatcher.server_bell.number: select.POLLIN}
        if self._listener is not None:
            events[self._listener.socket.fileno()] = select.POLLIN
        for descriptor, link in self._links.items():
            events[descriptor] = select.POLLIN | (select.POLLOUT if link.is_full else 0)
        return events | dict.fromkeys(self.publisher.foreign.retired.copy(), select.POLLIN)

    def _respond(self, ready: list[int]) -> bool:
        """Tell whether to go on."""
        dispatcher, publisher = self._dispatcher, self.publisher
        dispatcher.server_bell.clear()
        is_closed = self._has_finished is not None
        for descriptor in ready:
            if descriptor in self._links:
                self._answer(self._links[descriptor])
        with dispatcher.lock:
            if is_closed:
                self._end_stream()
            dispatcher.settle(True)
            for link in publisher.links:
                if link.is_behind:
                    link.catch_up()
            dispatcher.wake_readers()
        publisher.foreign.end_finished()
        publisher.foreign.end_retired(ready)
        if is_closed:
            self._stop_listening()
            with dispatcher.lock:
                return publisher.foreign.is_with_readers() or bool(dispatcher.finished)
        if self._listener is not None and self._listener.socket.fileno() in ready:
            self._accept(self._listener)
        return True

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.socket.close()
            self.publisher.buffers.close()

    def _accept(self, listener: names.Listener) -> None:
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError, AllocatorError):
            try:
                link = Socket(descriptor=listener.socket.accept()[0].detach())
            except OSError:
                # With a full descriptor table the reader stays in the queue, and poll won't block.
                poll({self._dispatcher.server_bell.number: select.POLLIN}, deadline_after(0.02))
                raise
            on_failure.enter_context(link)
            if is_same_user(link):
                with Wire(link, letters.VERSION) as wire:
                    greeting = Message(Kind.GREETING, self._dispatcher.slots, self._description, [])
                    wire.write(greeting, deadline_after(letters.GREETING_SECONDS))
                self._links[link.fileno()] = ReaderLink(link)
                on_failure.pop_all()

    def _answer(self, link: ReaderLink) -> None:
        """A reader sends one request to join, and then nothing until its socket closes."""
        try:
            stays = self._admit(link) if link.group is None else bool(link.socket.recv(1))
        except (OSError, AllocatorError, UnicodeError) as error:
            stays = isinstance(error, BlockingIOError)
        if not stays:
            self._dismiss(link)

    def _admit(self, link: ReaderLink) -> bool:
        dispatcher, publisher = self._dispatcher, self.publisher
        with Wire(link.socket, letters.VERSION) as wire:
            request = wire.read(0)
            if request.kind != Kind.JOIN or len(request.descriptors) != 1:
                return False
            bell = Bell(Descriptor(os.dup(request.descriptors[0])))
        name = request.description.decode("utf-8", "surrogatepass") or None
        is_latest = bool(request.size & letters.LATEST)
        with dispatcher.lock:
            dispatcher.require_open()
            group = dispatcher.group_for(name, is_latest, bool(request.size & letters.RETURNING))
            if group.is_latest != is_latest:
                link.send(Subject.GROUP_DIFFERS)
                return False
            if not (member := group.add_member(bell)):
                link.send(Subject.GROUP_IS_FULL)
                return False
            link.group, link.member = group, member
            publisher.links.append(link)
            for buffer in (*publisher.buffers.all, *publisher.foreign.all):
                buffer.is_announced = False
            for own in publisher.buffers.all:
                if own.is_reserved:
                    link.announce(own)
            link.catch_up()
            bells = dispatcher.bell.number, dispatcher.server_bell.number
            is_welcome = link.send(Subject.WELCOME, member, 0, (group.descriptor.fileno(), *bells))
            link.limit_unread(dispatcher.slots + _SPARE_LETTERS)
            dispatcher.refresh()
            return is_welcome

    def _dismiss(self, link: ReaderLink) -> None:
        with self._dispatcher.lock:
            if link.group is not None:
                link.group.remove_member(link.member)
                self.publisher.links.remove(link)
            del self._links[link.socket.fileno()]
            link.socket.close()
            self._dispatcher.refresh()

    def _tick(self) -> None:
        """Free what is unused. If frames in hand have stopped the stream, look for garbage."""
        dispatcher, publisher = self._dispatcher, self.publisher
        publisher.buffers.tidy()
        with dispatcher.lock:
            publisher.foreign.forget_unused()
            is_waited_for = (
                dispatcher.is_full() or publisher.has_waited or publisher.foreign.is_with_readers()
            )
            is_idle = dispatcher.published == self._published_at_tick and not publisher.has_unread()
            self._published_at_tick, publisher.has_waited = dispatcher.published, False
            if not (is_waited_for and is_idle) or self._has_ended_stream:
                return
            if dispatcher.is_full() and not dispatcher.has_stalled:
                dispatcher.has_stalled = True
                dispatcher.bell.ring()
            for link in publisher.links:
                if link.group is not None and link.group.count_held(link.member):
                    link.send(Subject.STALLED)
            holds_slots = dispatcher.borrowed and dispatcher.is_full()
        # A program that turns the collector off has said where its finalisers may run.
        if holds_slots and gc.isenabled():
            publisher.collect_garbage(is_stalled=True)
