"""The writer's thread, which lets readers in and sees them go whatever the writer is doing."""

import contextlib
import select
import socket
import threading
import time

from allocator_core.errors import AllocatorError
from allocator_core.sharing import announcements, forks, names
from allocator_core.sharing.announcements import Outbox
from allocator_core.sharing.publisher import Publisher
from allocator_core.sharing.ring import Peer
from allocator_core.sharing.wire import Kind, Message, Wire
from allocator_core.system.waiting import deadline_after, wait_until

GREETING_SECONDS = 1.0


class Acceptor(forks.Inheritable):
    """Takes the name at once, and answers to it from `start`."""

    def __init__(self, name: str) -> None:
        self._listener = names.Listener(name)
        self._links: dict[int, Outbox] = {}
        self._poller = select.poll()
        self._thread: threading.Thread | None = None
        self._is_closing = self._has_given_up = False
        forks.watch(self)

    def start(self, publisher: Publisher, description: bytes) -> None:
        self._poller.register(self._listener.socket, select.POLLIN)
        thread = threading.Thread(
            None, self._serve, "allocator-core channel", (publisher, description), daemon=True
        )
        thread.start()
        self._thread = thread

    def close(self, wait: bool) -> None:
        self._is_closing = True
        try:
            self._listener.give_up()
        finally:
            self._has_given_up = True
        if self._thread is None:
            self._listener.socket.close()
        elif wait:
            self._thread.join()

    def disown(self) -> None:
        self._thread = None
        self._listener.disown()
        while self._links:
            self._links.popitem()[1].link.close()

    def _serve(self, publisher: Publisher, description: bytes) -> None:
        try:
            while not self._is_closing:
                for descriptor, _ in self._poller.poll():
                    if descriptor in self._links:
                        self._answer(publisher, self._links[descriptor])
                    elif not self._is_closing:
                        self._accept(publisher, description)
        finally:
            while self._links:
                self._links.popitem()[1].hang_up()
            # Or `give_up` might shut down another socket that has been given the number.
            wait_until(lambda: self._has_given_up or not self._is_closing, GREETING_SECONDS)
            self._listener.socket.close()

    def _accept(self, publisher: Publisher, description: bytes) -> None:
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError, AllocatorError):
            link = on_failure.enter_context(self._next_link())
            if not names.is_same_user(link):
                return
            end, peer = publisher.end, Peer(names.peer_process(link))
            pages = [peer.party.descriptor, peer.party.wakeup, end.own.descriptor, end.own.wakeup]
            with Wire(link, announcements.VERSION) as wire:
                greeting = Message(Kind.CHANNEL, end.slots, description, pages)
                wire.write(greeting, deadline_after(GREETING_SECONDS))
            self._links[link.fileno()] = Outbox(link, peer, end.slots)
            self._poller.register(link, select.POLLIN)
            on_failure.pop_all()

    def _next_link(self) -> socket.socket:
        try:
            link, _ = self._listener.socket.accept()
        except OSError:
            # With a full descriptor table the caller stays in the queue, and poll won't block.
            time.sleep(names.RETRY_SECONDS)
            raise
        link.setblocking(False)
        return link

    def _answer(self, publisher: Publisher, outbox: Outbox) -> None:
        try:
            data = outbox.link.recv(announcements.REQUEST.size)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if len(data) == announcements.REQUEST.size:
            (request,) = announcements.REQUEST.unpack(data)
            if outbox.is_admitted:
                publisher.announce(outbox, request)
            else:
                publisher.admit(outbox, request == announcements.JOIN_AS_LATEST)
                outbox.confirm_admission()
            return
        if outbox.is_admitted:
            publisher.dismiss(outbox)
        self._poller.unregister(outbox.link)
        del self._links[outbox.link.fileno()]
        outbox.hang_up()
