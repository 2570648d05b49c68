"""A fixed ring of tensors, from one writer to any number of readers."""

import contextlib
import os
import select
import time
from typing import Any, Literal, Self

from numpy.typing import DTypeLike

from allocator_core.backends.base import Backend
from allocator_core.errors import SharingError
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import rendezvous, seals
from allocator_core.sharing.description import describe, understand
from allocator_core.sharing.frames import Frame, Slots
from allocator_core.sharing.parcel import import_arrival
from allocator_core.sharing.regions import gives_descriptors, release_dropped
from allocator_core.sharing.ring import MOST_SLOTS, ReadingEnd, WritingEnd
from allocator_core.sharing.transfer import require_backend
from allocator_core.sharing.waiting import EndOfStreamError, TimedOutError, deadline_after
from allocator_core.sharing.wire import Kind, Message, Wire
from allocator_core.system.arguments import whole_number
from allocator_core.tensors.geometry import ShapeLike
from allocator_core.tensors.info import DataType, TensorInfo, info_from

_POST_DESCRIPTORS = 4  # the reader's page and bell, then the writer's


class Channel:
    """One end of a named ring of frames. `Channel.create` gives the writer, `open` a reader."""

    def __init__(self, name: str, backend: Backend, info: TensorInfo, slots: Slots) -> None:
        self.name = name
        """The name that readers open."""
        self.info = info
        """What every frame is."""
        self._backend: Backend | None = backend
        self._slots: Any = slots
        self._selector: select.epoll | None = None
        rendezvous.inheritable.add(slots.end)

    @staticmethod
    def create(
        name: str,
        backend: Backend,
        shape: ShapeLike | TensorInfo,
        dtype: DataType | DTypeLike | None = None,
        *,
        slots: int = 4,
        when_full: Literal["block", "skip"] = "block",
        trust_readers: bool = False,
    ) -> "Writer":
        """Start a channel of frames with this shape and type, or this `TensorInfo`.

        With `when_full="skip"` the writer reuses unread slots, and slow readers go on to the newest
        frame. The kernel keeps readers from writing unless `trust_readers`, which dma-bufs need.
        """
        require_backend(backend)
        info = info_from(shape, dtype)
        if not info.nbytes:
            raise ValueError(f"a frame needs at least one element, and {info} has none")
        if not 2 <= whole_number(slots, "slots") <= MOST_SLOTS:
            raise ValueError(f"a channel has 2 to {MOST_SLOTS} slots, not {slots}")
        if when_full not in ("block", "skip"):
            raise ValueError(f"when_full must be 'block' or 'skip', not {when_full!r}")
        if backend.protected_mode:
            raise SharingError("protected memory is never shared, so it can't make a channel.")
        with rendezvous.as_sharing_error("create a channel"):
            return _start_writer(name, backend, info, slots, when_full == "skip", trust_readers)

    @staticmethod
    def open(name: str, backend: Backend, *, timeout: float | None = 5.0) -> "Reader":
        """Join a channel, waiting up to `timeout` for it to exist. Frames are `backend`'s tensors.

        The reader gets the frames that are published from now on.
        """
        require_backend(backend)
        deadline = deadline_after(timeout)
        with rendezvous.as_sharing_error("open a channel"), contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(rendezvous.connect(name, deadline))
            with Wire(link) as wire:
                greeting = _read_greeting(wire, name, deadline)
                info = understand(greeting.description)
                seat, seat_bell, board, board_bell, *descriptors = greeting.descriptors
                regions = []
                on_failure.callback(release_dropped, backend)
                for descriptor in descriptors:
                    region = import_arrival(backend, descriptor, info.nbytes)
                    on_failure.callback(region.free)
                    regions.append(region)
                end = ReadingEnd(
                    rendezvous.open_post(seat, seat_bell, False),
                    len(regions),
                    rendezvous.open_post(board, board_bell, True),
                    link,
                )
            on_failure.pop_all()
        return Reader(name, backend, info, Slots(end, info, regions))

    def fileno(self) -> int:
        """For `select` and asyncio: readable whenever `borrow` or `receive` needn't wait.

        Now and then it is readable too soon, so follow it with `timeout=0`.
        """
        descriptors = self._slots.end.watch()
        if self._selector is None:
            with rendezvous.as_sharing_error("watch a channel"):
                self._selector = select.epoll()
                for descriptor in descriptors:
                    self._selector.register(descriptor, select.EPOLLIN)
        return self._selector.fileno()

    def close(self) -> None:
        """Harmless twice. Frames that are still held stay valid, and are never overwritten."""
        self._close(finished=True, wait=True)

    def _close(self, finished: bool, wait: bool) -> None:
        slots, self._slots = self._slots, _CLOSED
        if slots is _CLOSED:
            return
        slots.end.close(finished)
        self._leave(wait)
        if self._selector is not None:
            self._selector.close()
        backend, self._backend = self._backend, None
        del slots
        if wait and backend is not None:
            release_dropped(backend)

    def _leave(self, wait: bool) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._close(finished=kind is None, wait=True)

    def __del__(self) -> None:
        if hasattr(self, "_selector"):
            self._close(finished=False, wait=False)

    def __reduce__(self) -> Any:
        raise TypeError("a Channel can't be pickled or copied: open it by name")

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} of channel {self.name!r}: {self.info}>"


class Writer(Channel):
    """Closing it ends the stream. If it fails or dies instead, its readers get `SharingError`."""

    def __init__(
        self,
        name: str,
        backend: Backend,
        info: TensorInfo,
        slots: Slots,
        doorman: rendezvous.Doorman,
    ) -> None:
        self._doorman = doorman
        super().__init__(name, backend, info, slots)

    def borrow(self, timeout: float | None = None) -> Frame:
        """A tensor to fill, with unspecified contents. Dropping it unpublished returns the slot."""
        return self._slots.borrow(timeout)  # type: ignore[no-any-return]

    def publish(self, frame: Frame) -> None:
        """Wait for the commands that use `frame`, hand it to the readers, and free it here."""
        self._slots.publish(frame)

    @property
    def readers(self) -> int:
        """How many have the channel open."""
        return self._slots.end.count_readers()  # type: ignore[no-any-return]

    def wait_for_readers(self, count: int = 1, timeout: float | None = None) -> None:
        """Frames that are published before a reader joins never reach it."""
        if not self._slots.end.wait_for_readers(count, timeout):
            raise TimedOutError(f"{self.readers} of {count} readers joined in the time allowed.")

    def drain(self, timeout: float | None = None) -> None:
        """Wait until every reader is done with every frame so far."""
        if not self._slots.end.drain(timeout):
            raise TimedOutError("the readers weren't done with their frames in the time allowed.")

    def _leave(self, wait: bool) -> None:
        self._doorman.close(wait)


class Reader(Channel):
    """Iterate over it, with `for` or `async for`, to get each frame until the stream ends."""

    def receive(self, timeout: float | None = None) -> Frame:
        """The next frame, a read-only tensor. Raises `EOFError` at the end, and `TimeoutError`.

        Its slot is released once the frame, its views and the commands on it are all done.
        """
        return self._slots.receive(timeout)  # type: ignore[no-any-return]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        try:
            return self._slots.receive(None)  # type: ignore[no-any-return]
        except EndOfStreamError:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        import asyncio

        loop = asyncio.get_running_loop()
        while True:
            try:
                return self.receive(0)
            except EndOfStreamError:
                raise StopAsyncIteration from None
            except TimedOutError:
                readable = asyncio.Event()
            # These two outlast a `close` by another task, which must still wake this one.
            _end, descriptor = self._slots.end, os.dup(self.fileno())
            try:
                loop.add_reader(descriptor, readable.set)
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
                os.close(descriptor)
                del _end


class _Closed:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise SharingError("this channel is closed.")


_CLOSED = _Closed()


def _start_writer(
    name: str, backend: Backend, info: TensorInfo, slots: int, skips: bool, trust_readers: bool
) -> Writer:
    description = describe(info)
    with contextlib.ExitStack() as on_failure:
        doorman = rendezvous.Doorman(name)
        on_failure.callback(doorman.close, True)
        regions, descriptors = _make_slots(backend, info.nbytes, slots, on_failure)
        board = rendezvous.new_post()
        sealed = [board.descriptor] if trust_readers else [board.descriptor, *descriptors]
        if not all(map(seals.forbid_writing, sealed)):
            raise SharingError(
                f"the kernel can't keep readers from writing to {backend.allocator_name!r} "
                "memory. Use the 'memfd' allocator, or pass trust_readers=True."
            )
        end = WritingEnd(board, slots, skips)
        descriptors = [board.descriptor, board.bell, *descriptors]
        doorman.start(end, Message(Kind.CHANNEL, info.nbytes, description, descriptors))
        on_failure.pop_all()
    return Writer(name, backend, info, Slots(end, info, regions), doorman)


def _make_slots(
    backend: Backend, size: int, count: int, on_failure: contextlib.ExitStack
) -> tuple[list[MemoryRegion], list[int]]:
    """Regions and their descriptors: the allocator's if it has any, or else memfds of our own."""
    regions, descriptors = [], []
    on_failure.callback(release_dropped, backend)
    for _ in range(count):
        if gives_descriptors(backend):
            region = backend.allocate(size)
            on_failure.callback(region.free)
            # Readers can see a slot before it is published, so an earlier owner's bytes must go.
            with region.map("discard") as contents:
                contents.fill(0)
            del contents
        else:
            with seals.new_memfd(size) as descriptor:
                region = import_arrival(backend, descriptor, size)
            on_failure.callback(region.free)
        descriptors.append(region.fileno())
        if not seals.forbid_shrinking(descriptors[-1]):
            raise SharingError(
                f"{backend.allocator_name!r} gives descriptors that could be shrunk while in use. "
                "A channel needs dma-bufs, or memfds that take seals."
            )
        regions.append(region)
    return regions, descriptors


def _read_greeting(wire: Wire, name: str, deadline: float) -> Message:
    try:
        greeting = wire.read(max(deadline, time.monotonic() + rendezvous.GREETING_SECONDS))
    except EndOfStreamError:
        raise SharingError(
            f"the writer of {name!r} let no reader in: it is closing, or has too many open files."
        ) from None
    slots = len(greeting.descriptors) - _POST_DESCRIPTORS
    if greeting.kind != Kind.CHANNEL or not 2 <= slots <= MOST_SLOTS:
        raise SharingError(f"what answers to the name {name!r} is no channel.")
    return greeting
