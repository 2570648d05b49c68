"""A reader's connection to one writer: joining it, and the buffers that it has sent."""

import fcntl
import math
import os
import socket
import struct
import time
import weakref
from typing import Literal, NamedTuple

from allocator_core.backends.base import Backend
from allocator_core.errors import SharingError
from allocator_core.regions import lending
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import forks
from allocator_core.sharing.channel import letters
from allocator_core.sharing.channel.bells import Bell
from allocator_core.sharing.channel.dispatch import MOST_SLOTS
from allocator_core.sharing.channel.letters import Letter, Subject
from allocator_core.sharing.channel.mailbox import MAILBOX_BYTES, MOST_MEMBERS, Inbox
from allocator_core.sharing.description import understand
from allocator_core.sharing.payload import import_arrival
from allocator_core.sharing.sockets import Descriptor, Link
from allocator_core.sharing.wire import Kind, Message, Wire
from allocator_core.system.cpython import HAS_NO_GIL
from allocator_core.tensors.info import TensorInfo

# Python lacks these two if it was built against an old C library, as conda's is.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
# How long a stuck member can put off the end of the stream for the others.
_PATIENCE_SECONDS = 5.0
_members_here: weakref.WeakValueDictionary[object, Descriptor] = weakref.WeakValueDictionary()


class Terms(NamedTuple):
    """How a reader joins a channel."""

    name: str
    group: str | None = None
    latest: bool = False
    reconnect: bool | Literal["always"] = False


class SharedBuffer:
    """One of the writer's buffers. It is imported for the first frame in it."""

    def __init__(self, letter: Letter, slots: int) -> None:
        self.size, self.slots = letter.size, slots
        self._descriptor: Descriptor | None = letter.descriptors[0]
        self.keeper = letter.descriptors[1] if len(letter.descriptors) > 1 else None
        """For a foreign buffer. See `foreign`."""
        self.region: MemoryRegion | None = None

    def import_into(self, backend: Backend) -> MemoryRegion:
        if self.region is None:
            assert self._descriptor is not None
            self.region = import_arrival(backend, self._descriptor.fileno(), self.size)
            self._descriptor.close()
        return self.region

    def let_go(self) -> None:
        """With no GIL, a finaliser would wait for the thread that made its object to run."""
        for descriptor in filter(None, (self._descriptor, self.keeper)):
            descriptor.close()
        if self.region is not None and not lending.may_be_busy(self.region):
            self.region.free()  # Any frame that is left keeps the memory.


class Subscription(forks.Inheritable):
    """It never waits. The reader's lock guards it, but for one call on `buffers` or `inbox`."""

    inbox: Inbox  # once it is welcome

    def __init__(self, link: Link, terms: Terms, bell: Bell, is_returning: bool) -> None:
        """The first frame of a reader that `is_returning` counts the earlier ones as missed."""
        self.link, self._terms = link, terms
        self.buffers: dict[int, SharedBuffer] = {}
        self.has_hung_up = self.is_welcome = False
        self.slots = 0  # until the greeting
        self.info: TensorInfo | None = None
        self._patience_ends = math.inf
        forks.watch(self)
        flags = letters.LATEST * terms.latest | letters.RETURNING * is_returning
        group = (terms.group or "").encode("utf-8", "surrogatepass")
        try:
            with Wire(link, letters.VERSION) as wire:
                wire.write(Message(Kind.JOIN, flags, group, [bell.number]), 0)
        except SharingError as error:
            # If the writer has hung up, its greeting may say why.
            if not isinstance(error.__cause__, ConnectionError):
                raise

    def read_letters(self) -> set[int]:
        """Act on all that has come, and return the subjects."""
        subjects = set()
        try:
            if not self.slots:
                self.link.recv(1, socket.MSG_PEEK)  # It raises if the greeting is yet to come.
                self._read_greeting()
            while not self.has_hung_up and (letter := letters.read_letter(self.link)) is not None:
                self._act_on(letter)
                letters.discard_letter(self.link)
                subjects.add(letter.subject)
        except BlockingIOError:
            pass
        except (EOFError, ConnectionError):
            if self.is_welcome:
                self.inbox.note_hang_up()
                self.forget_unneeded()
            self.has_hung_up = True
            subjects.add(Subject.FORGET)
        return subjects

    def _read_greeting(self) -> None:
        with Wire(self.link, letters.VERSION) as wire:
            greeting = wire.read(0)
        if greeting.kind != Kind.GREETING or not 2 <= greeting.size <= MOST_SLOTS:
            raise SharingError(f"what answers to the name {self._terms.name!r} is no channel.")
        self.info = understand(greeting.description) if greeting.description else None
        self.slots = greeting.size

    def _act_on(self, letter: Letter) -> None:
        """Ctrl-C may make this come twice for one letter."""
        name, group = self._terms.name, self._terms.group
        if letter.subject == Subject.BUFFER and letter.descriptors:
            self.buffers.setdefault(letter.number, SharedBuffer(letter, self.slots))
        elif letter.subject == Subject.FORGET and self.is_welcome:
            self._forget(letter.number)
        elif letter.subject == Subject.WELCOME and not self.is_welcome:
            self._open_mailbox(letter)
        elif letter.subject == Subject.GROUP_IS_FULL:
            raise SharingError(
                f"group {group!r} of channel {name!r} is full, with {MOST_MEMBERS} members."
            )
        elif letter.subject == Subject.GROUP_DIFFERS:
            raise SharingError(
                f"group {group!r} of channel {name!r} reads with latest={not self._terms.latest}. "
                "Pass the same for every member, or name another group."
            )

    def _open_mailbox(self, letter: Letter) -> None:
        is_whole = len(letter.descriptors) == 3 and 0 < letter.number <= MOST_MEMBERS
        if not is_whole or os.fstat(letter.descriptors[0].fileno()).st_size != MAILBOX_BYTES:
            raise SharingError(f"what answers to the name {self._terms.name!r} is no channel.")
        mailbox, *bells = letter.descriptors
        redelivers = self._terms.group is not None and not self._terms.latest
        self.inbox = Inbox(
            mailbox.fileno(), redelivers, letter.number, self.link, list(map(Bell, bells))
        )
        forks.watch(self.inbox)
        if redelivers:
            # A lock belongs to one opening of a file, and goes when its process dies.
            life_sign = self.inbox.life_sign = Descriptor(f"/proc/self/fd/{mailbox.fileno()}")
            self._lock_byte(_F_OFD_SETLK, fcntl.F_RDLCK, letter.number)
            _members_here[self._key_of(letter.number)] = life_sign
        self.is_welcome = True

    def _lock_byte(self, command: int, kind: int, member: int) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, member, 1, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self.inbox.life_sign, command, request))[0])

    def _key_of(self, member: int) -> tuple[int, int, int]:
        return os.getpid(), os.fstat(self.inbox.life_sign.fileno()).st_ino, member

    def awaits_buffers(self) -> bool:
        """Whether a frame is on offer whose buffer the writer has yet to send."""
        offered = {
            buffer_id for _, member, buffer_id in self.inbox.frames_of_others() if not member
        }
        return not self.has_hung_up and not offered <= self.buffers.keys()

    def watch_others(self) -> None:
        """With the writer gone, offer dead members' frames again, and note any that may yet die.

        Members in this process don't count, as one thread may be reading for both.
        """
        self._patience_ends = min(self._patience_ends, time.monotonic() + _PATIENCE_SECONDS)
        are_busy = False
        for index, member, _ in self.inbox.frames_of_others() if self.inbox.redelivers else ():
            if member and self._lock_byte(_F_OFD_GETLK, fcntl.F_WRLCK, member) == fcntl.F_UNLCK:
                self.inbox.reclaim(index, member)
            are_busy = are_busy or self._key_of(member) not in _members_here
        self.inbox.await_others(are_busy and time.monotonic() < self._patience_ends)

    def forget_unneeded(self) -> None:
        """Once the writer is gone, keep only the buffers whose frames this reader may yet get."""
        needed = {buffer_id for *_, buffer_id in self.inbox.frames_of_others()}
        for buffer_id in self.buffers.copy().keys() - needed:
            self._forget(buffer_id)

    def _forget(self, buffer_id: int) -> None:
        buffer = self.buffers.pop(buffer_id, None)
        if HAS_NO_GIL and buffer is not None and not self.inbox.has_frame_in(buffer_id):
            buffer.let_go()

    def close(self, finished: bool) -> None:
        """A finaliser may call this."""
        if self.is_welcome:
            self.inbox.close(finished)
        self.buffers.clear()

    def disown(self) -> None:
        self.link.close()
        self.buffers.clear()
