"""The two ends of a channel, as its users see them."""

import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Literal, Self

from numpy.typing import DTypeLike

from allocator_core.backends.base import Backend
from allocator_core.errors import SharingError
from allocator_core.regions.lending import lease_of
from allocator_core.sharing.backends import release_dropped, require_backend
from allocator_core.sharing.channel import names
from allocator_core.sharing.channel.dispatch import MOST_SLOTS, Dispatcher
from allocator_core.sharing.channel.frames import Frame
from allocator_core.sharing.channel.publisher import Publisher
from allocator_core.sharing.channel.server import Server
from allocator_core.sharing.channel.subscriber import Subscriber
from allocator_core.sharing.channel.subscription import Terms
from allocator_core.sharing.errors import EndOfStreamError, TimedOutError, as_sharing_error
from allocator_core.system import lifecycle
from allocator_core.system.arguments import byte_count, whole_number
from allocator_core.system.interrupts import Finaliser, uninterrupted
from allocator_core.system.waiting import deadline_after
from allocator_core.tensors.data_types import storage_dtype
from allocator_core.tensors.geometry import ShapeLike
from allocator_core.tensors.info import DataType, TensorInfo, info_from
from allocator_core.tensors.tensor import Tensor

_MOST_READERS = 1 << 16
_LONGEST_AWAIT_SECONDS = 1.0


class Channel:
    """One end of a named stream of frames. `Channel.create` gives the writer, `open` a reader."""

    def __init__(self, name: str, backend: Backend, end: Server | Subscriber) -> None:
        self.name = name
        """The name that readers open."""
        self._info = end.info
        self._backend: Backend | None = backend
        self._end: Any = end

    @staticmethod
    def create(
        name: names.Name,
        backend: Backend,
        shape: ShapeLike | TensorInfo | None = None,
        dtype: DataType | DTypeLike | None = None,
        *,
        slots: int = 4,
        when_full: Literal["block", "skip"] = "block",
        trust_readers: bool = False,
        min_readers: int = 0,
    ) -> "Writer":
        """Start a channel. A name that starts with `/` is a socket's path.

        Frames have this shape and type, or this `TensorInfo`, unless they bring their own. With
        `when_full="skip"` the writer reuses unread slots, and slow readers go on to the newest
        frame. The kernel keeps readers from writing unless `trust_readers`, which dma-bufs need.
        `borrow` waits while fewer than `min_readers` are there.
        """
        require_backend(backend)
        name = names.checked(name)
        info = None if shape is None else info_from(shape, dtype)
        if info is None and dtype is not None:
            storage_dtype(dtype)
        if info is not None and not info.nbytes:
            raise ValueError(
                f"a channel's own shape needs at least one element, and {info} has none. "
                "Leave it out, and give each frame's to borrow."
            )
        if not 2 <= whole_number(slots, "slots") <= MOST_SLOTS:
            raise ValueError(f"a channel has 2 to {MOST_SLOTS} slots, not {slots}")
        if when_full not in ("block", "skip"):
            raise ValueError(f"when_full must be 'block' or 'skip', not {when_full!r}")
        if byte_count(min_readers, "min_readers") > _MOST_READERS:
            raise ValueError(f"min_readers is at most {_MOST_READERS}, not {min_readers}")
        if backend.protected_mode:
            raise SharingError("protected memory is never shared, so it can't make a channel.")
        writer = None
        try:
            with as_sharing_error("create a channel"), uninterrupted:
                policy = int(slots), when_full == "skip", int(min_readers)
                server = Server(name, Publisher(backend, Dispatcher(*policy), info, trust_readers))
                writer = Writer(name, backend, server, dtype)
                del server  # A traceback would keep it.
        except BaseException:
            _abandon(writer, backend)
            raise
        return writer

    @staticmethod
    def open(
        name: names.Name,
        backend: Backend,
        timeout: float | None = 5.0,
        *,
        latest: bool = False,
        group: str | None = None,
        reconnect: bool | Literal["always"] = False,
    ) -> "Reader":
        """Join a channel, waiting up to `timeout` for it to exist. Frames are `backend`'s tensors.

        The reader gets the frames that are published from now on. With `latest` it gets only the
        newest each time, and never stalls the writer. Each frame goes to one of the readers that
        name the same `group`. `reconnect=True` follows a writer that restarts after a failure.
        `"always"` also follows one that closes, and returns at once if there is none yet.
        """
        require_backend(backend)
        name, deadline = names.checked(name), deadline_after(timeout)
        if group is not None:
            names.check_group(group)
        if isinstance(reconnect, str) and reconnect != "always":
            raise ValueError(f"reconnect must be True, False or 'always', not {reconnect!r}")
        terms, reader = Terms(name, group, bool(latest), reconnect), None
        try:
            with as_sharing_error("open a channel"):
                reader = Reader(name, backend, Subscriber(backend, terms))
                _join(reader._end, terms, deadline)
        except BaseException:
            _abandon(reader, backend)
            raise
        return reader

    @property
    def info(self) -> TensorInfo | None:
        """What a frame is unless it brings a shape of its own. None if the writer gave none."""
        end = self._end
        return self._info if end is _CLOSED else end.info

    def fileno(self) -> int:
        """For `select` and asyncio: readable whenever `borrow` or `receive` needn't wait.

        Now and then it is readable too soon, so follow it with `timeout=0`.
        """
        return int(self._end.waiter.fileno())

    def close(self) -> None:
        """Harmless twice. Frames that are still held stay valid, and are never overwritten."""
        self._close(finished=True, wait=True)

    def _close(self, finished: bool, wait: bool) -> None:
        end, backend = self._end, self._backend
        if end is not _CLOSED:
            with uninterrupted:
                self._info, self._end, self._backend = end.info, _CLOSED, None
                end.close(finished)
            if wait and backend is not None:
                end.finish_closing()
                del end
                release_dropped(backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._close(finished=kind is None, wait=True)

    @Finaliser
    def __del__(self, last_module: Any = lifecycle.last_module) -> None:
        # Once an exiting interpreter has wiped the modules, the kernel does the closing.
        if last_module.intact and hasattr(self, "_end"):
            self._close(finished=False, wait=False)

    def __reduce__(self) -> Any:
        raise TypeError("a Channel can't be pickled or copied: open it by name")

    def __repr__(self) -> str:
        frames = self.info or "frames of any shape"
        return f"<{type(self).__name__.lower()} of channel {self.name!r}: {frames}>"


class Writer(Channel):
    """Closing it ends the stream. If it fails or dies instead, its readers get `SharingError`."""

    def __init__(self, name: str, backend: Backend, server: Server, dtype: Any) -> None:
        self._dtype = dtype
        super().__init__(name, backend, server)

    @property
    def _publisher(self) -> Publisher:
        publisher: Publisher = self._end.publisher
        publisher.dispatcher.require_open()
        return publisher

    def borrow(
        self,
        timeout: float | None = None,
        *,
        shape: ShapeLike | TensorInfo | None = None,
        dtype: DataType | DTypeLike | None = None,
    ) -> Frame:
        """A tensor to fill, with unspecified contents. Dropping it unpublished returns the slot.

        `shape`, which may be a `TensorInfo`, and `dtype` each default to the channel's.
        """
        info = self._info
        if shape is not None or dtype is not None or info is None:
            info = self._info_for(shape, dtype)
        return self._end.publisher.borrow(timeout, info)  # type: ignore[no-any-return]

    def _info_for(self, shape: Any, dtype: Any) -> TensorInfo:
        usual = self._info
        if isinstance(shape, TensorInfo):
            return info_from(shape, dtype)
        if shape is None and usual is not None:
            shape = usual.shape
        if dtype is None:
            dtype = self._dtype if usual is None else usual.data_type or usual.dtype
        if shape is None or dtype is None:
            missing = "shape" if shape is None else "dtype"
            raise TypeError(f"this channel has no {missing} of its own: give borrow {missing}=")
        info = info_from(shape, dtype)
        if usual is not None and usual.scale is not None and info.dtype == usual.dtype:
            if info.shape != usual.shape:
                raise TypeError(
                    "this channel is quantised, and a shape alone would lose its scale: "
                    "give borrow a TensorInfo as shape="
                )
            return usual
        return info

    def publish(
        self,
        frame: Tensor,
        *,
        meta: Any = None,
        timestamp: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Wait for the commands that use `frame`, and hand it to the readers.

        A borrowed frame is then freed here. Any other tensor waits up to `timeout` for a slot, and
        stays the caller's. With a descriptor of its own it goes with no copy, and can't be written
        until every reader is done. Otherwise it goes by one counted copy.

        `meta` is anything that JSON holds, or small arrays, up to 256 KiB. `timestamp` is an
        integer. They default to the frame's own, and else to None and `time.monotonic_ns()`. If
        either is refused, nothing is published and the frame stays.
        """
        self._end.publisher.publish(frame, meta, timestamp, timeout)

    @property
    def readers(self) -> int:
        """How many have the channel open. A group counts as one."""
        return self._publisher.dispatcher.count_readers()

    def wait_for_readers(self, count: int = 1, timeout: float | None = None) -> None:
        """Frames that are published before a reader joins never reach it."""
        publisher, count = self._publisher, whole_number(count, "count")
        dispatcher = publisher.dispatcher
        if not publisher.wait_until(lambda: dispatcher.present >= count, deadline_after(timeout)):
            raise TimedOutError(f"{self.readers} of {count} readers joined in the time allowed.")

    def drain(self, timeout: float | None = None) -> None:
        """Wait until every reader but the `latest` ones is done with every frame so far.

        A reader is done with a frame once it has let go of it, or its `for` loop has gone on.
        """
        publisher = self._publisher
        if not publisher.wait_until(publisher.dispatcher.is_drained, deadline_after(timeout)):
            raise TimedOutError(
                f"the readers weren't done in the time allowed: {publisher.occupants()}."
            )


class Reader(Channel):
    """Iterate over it, with `for` or `async for`, to get each frame until the stream ends."""

    def receive(self, timeout: float | None = None) -> Frame:
        """The next frame, a read-only tensor. Raises `EOFError` at the end, and `TimeoutError`.

        Its slot is released once the frame, its views and the commands on it are all done.
        """
        return self._end.receive(timeout)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Frame]:
        return _Loop(self)

    def __next__(self) -> Frame:
        try:
            return self._end.receive(None)  # type: ignore[no-any-return]
        except EndOfStreamError:
            raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[Frame]:
        return _Loop(self)

    async def __anext__(self) -> Frame:
        import asyncio

        # Other tasks get a turn even while frames are ready, and before one is taken, so that a
        # cancellation loses none.
        await asyncio.sleep(0)
        loop = asyncio.get_running_loop()
        while True:
            try:
                return self.receive(0)
            except EndOfStreamError:
                raise StopAsyncIteration from None
            except TimedOutError:
                readable = asyncio.Event()
            # These two outlast a `close` by another task, which must still wake this one.
            end, descriptor = self._end, os.dup(self.fileno())
            # The background thread may be held up, and then only `receive` finds a new writer.
            timer = loop.call_later(_LONGEST_AWAIT_SECONDS, readable.set)
            end.loops.append(None)
            try:
                loop.add_reader(descriptor, readable.set)
                await readable.wait()
            finally:
                end.loops.pop()
                timer.cancel()
                loop.remove_reader(descriptor)
                os.close(descriptor)
                del end


class _Loop:
    """One `for` over a reader. It tells `drain` of each frame that it has gone past.

    It has no `close`, which a generator that fails in `yield from` would call as if all were well.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._pass_last: Callable[[], object] = int

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        self._pass_last()
        return self._remember(next(self._reader))

    async def __anext__(self) -> Frame:
        self._pass_last()
        return self._remember(await anext(self._reader))

    def _remember(self, frame: Frame) -> Frame:
        self._pass_last = lease_of(frame.region).marker()
        return frame


def _join(subscriber: Subscriber, terms: Terms, deadline: float) -> None:
    while not subscriber.join(deadline) and terms.reconnect != "always":
        if time.monotonic() >= deadline:
            raise TimedOutError(
                f"no channel named {terms.name!r} let this user in. Start its writer, or wait "
                "longer with timeout=. A writer that has too many open files lets nobody in."
            )
        time.sleep(names.RETRY_SECONDS)
    subscriber.start()


def _abandon(channel: Channel | None, backend: Backend) -> None:
    """After a failure to make one. The exception may be kept for long, and it with that."""
    if channel is not None:
        channel._close(finished=False, wait=True)
    release_dropped(backend)


class _Closed:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise SharingError("this channel is closed.")


_CLOSED = _Closed()
