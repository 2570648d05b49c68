"""A stream of tensors, from one writer to any number of readers."""

import contextlib
import os
import select
import threading
from typing import Any, Literal, Self

from numpy.typing import DTypeLike

from allocator_core.backends.base import Backend
from allocator_core.errors import SharingError
from allocator_core.sharing import names
from allocator_core.sharing.acceptor import Acceptor
from allocator_core.sharing.description import describe
from allocator_core.sharing.errors import EndOfStreamError, TimedOutError, as_sharing_error
from allocator_core.sharing.frames import Frame
from allocator_core.sharing.joining import Follower, join
from allocator_core.sharing.publisher import Publisher
from allocator_core.sharing.regions import release_dropped
from allocator_core.sharing.ring import MOST_SLOTS, WritingEnd
from allocator_core.sharing.transfer import require_backend
from allocator_core.system import lifecycle
from allocator_core.system.arguments import byte_count, whole_number
from allocator_core.system.waiting import deadline_after
from allocator_core.tensors.data_types import storage_dtype
from allocator_core.tensors.geometry import ShapeLike
from allocator_core.tensors.info import DataType, TensorInfo, info_from

_MOST_READERS = 1 << 16


class Channel:
    """One end of a named stream of frames. `Channel.create` gives the writer, `open` a reader."""

    def __init__(self, name: str, backend: Backend, stream: Any) -> None:
        self.name = name
        """The name that readers open."""
        self._info: TensorInfo | None = stream.info
        self._backend: Backend | None = backend
        self._stream = stream  # a `Publisher`, a `Subscriber` or a `Follower`
        self._closing = threading.Lock()
        self._process, self._selecting = os.getpid(), threading.RLock()
        self._selector: select.epoll | None = None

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
        description = b"" if info is None else describe(info)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(release_dropped, backend)
            with as_sharing_error("create a channel"):
                acceptor = Acceptor(name)
                on_failure.callback(acceptor.close, True)
                end = WritingEnd(int(slots), when_full == "skip", int(min_readers))
                on_failure.callback(end.close, False)
                publisher = Publisher(backend, end, info, trust_readers)
                on_failure.callback(publisher.close, False, True)
                acceptor.start(publisher, description)
            on_failure.pop_all()
        return Writer(name, backend, publisher, acceptor, dtype)

    @staticmethod
    def open(
        name: names.Name,
        backend: Backend,
        timeout: float | None = 5.0,
        *,
        latest: bool = False,
        reconnect: bool = False,
    ) -> "Reader":
        """Join a channel, waiting up to `timeout` for it to exist. Frames are `backend`'s tensors.

        The reader gets the frames that are published from now on. With `latest` it gets only the
        newest each time, and never stalls the writer. `reconnect` follows a restarted writer.
        """
        require_backend(backend)
        name = names.checked(name)
        subscriber = join(name, backend, bool(latest), deadline_after(timeout))
        try:
            with as_sharing_error("open a channel"):
                subscriber.import_arrived()
                stream = Follower(name, backend, subscriber) if reconnect else subscriber
        except BaseException:
            subscriber.close(False, True)
            del subscriber
            release_dropped(backend)
            raise
        return Reader(name, backend, stream)

    @property
    def info(self) -> TensorInfo | None:
        """What a frame is unless it brings a shape of its own. None if the writer gave none."""
        stream = self._stream
        return self._info if stream is _CLOSED else stream.info

    def fileno(self) -> int:
        """For `select` and asyncio: readable whenever `borrow` or `receive` needn't wait.

        Now and then it is readable too soon, so follow it with `timeout=0`.
        """
        with self._selector_lock(), as_sharing_error("watch a channel"):
            watch = self._stream.watch
            self._selector = self._selector or select.epoll()
            watch(self._selector)
            return self._selector.fileno()

    def _selector_lock(self) -> contextlib.AbstractContextManager[object]:
        """A forked child does without, as a thread that is gone may hold it."""
        return self._selecting if self._process == os.getpid() else contextlib.nullcontext()

    def close(self) -> None:
        """Harmless twice. Frames that are still held stay valid, and are never overwritten."""
        self._close(finished=True, wait=True)

    def _close(self, finished: bool, wait: bool) -> None:
        stream = self._stream
        if stream is _CLOSED:
            return
        self._info, self._stream = stream.info, _CLOSED
        if not self._closing.acquire(False):  # Another thread has got this far too.
            return
        stream.close(finished, wait)
        self._leave(wait)
        with self._selector_lock():
            if self._selector is not None:
                self._selector.close()
        backend, self._backend = self._backend, None
        del stream
        if wait and backend is not None:
            release_dropped(backend)

    def _leave(self, wait: bool) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._close(finished=kind is None, wait=True)

    def __del__(self, last_module: Any = lifecycle.last_module) -> None:
        # Once an exiting interpreter has wiped the modules, the kernel does the closing.
        # A child drops what the other threads had before the hooks that disown it have run.
        if last_module.intact and hasattr(self, "_selector") and not lifecycle.awaits_fork_hooks():
            self._close(finished=False, wait=False)

    def __reduce__(self) -> Any:
        raise TypeError("a Channel can't be pickled or copied: open it by name")

    def __repr__(self) -> str:
        frames = self.info or "frames of any shape"
        return f"<{type(self).__name__.lower()} of channel {self.name!r}: {frames}>"


class Writer(Channel):
    """Closing it ends the stream. If it fails or dies instead, its readers get `SharingError`."""

    def __init__(
        self, name: str, backend: Backend, publisher: Publisher, acceptor: Acceptor, dtype: Any
    ) -> None:
        self._acceptor, self._dtype = acceptor, dtype
        super().__init__(name, backend, publisher)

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
        return self._stream.borrow(timeout, info)  # type: ignore[no-any-return]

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

    def publish(self, frame: Frame, *, meta: Any = None, timestamp: int | None = None) -> None:
        """Wait for the commands that use `frame`, hand it to the readers, and free it here.

        `meta` is anything that JSON holds, up to 256 KiB. `timestamp` is an integer, by default
        `time.monotonic_ns()`. If either is refused, nothing is published and the frame stays.
        """
        self._stream.publish(frame, meta, timestamp)

    @property
    def readers(self) -> int:
        """How many have the channel open."""
        return self._stream.end.count_readers()  # type: ignore[no-any-return]

    def wait_for_readers(self, count: int = 1, timeout: float | None = None) -> None:
        """Frames that are published before a reader joins never reach it."""
        if not self._stream.end.wait_for_readers(count, deadline_after(timeout)):
            raise TimedOutError(f"{self.readers} of {count} readers joined in the time allowed.")

    def drain(self, timeout: float | None = None) -> None:
        """Wait until every reader but the `latest` ones is done with every frame so far."""
        stream = self._stream
        if not stream.end.drain(deadline_after(timeout)):
            raise TimedOutError(
                f"the readers weren't done in the time allowed: {stream.occupants()}."
            )

    def _leave(self, wait: bool) -> None:
        self._acceptor.close(wait)


class Reader(Channel):
    """Iterate over it, with `for` or `async for`, to get each frame until the stream ends."""

    def receive(self, timeout: float | None = None) -> Frame:
        """The next frame, a read-only tensor. Raises `EOFError` at the end, and `TimeoutError`.

        Its slot is released once the frame, its views and the commands on it are all done.
        """
        return self._stream.receive(timeout)  # type: ignore[no-any-return]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        try:
            return self._stream.receive(None)  # type: ignore[no-any-return]
        except EndOfStreamError:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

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
            _stream, descriptor = self._stream, os.dup(self.fileno())
            try:
                loop.add_reader(descriptor, readable.set)
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
                os.close(descriptor)
                del _stream


class _Closed:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise SharingError("this channel is closed.")


_CLOSED = _Closed()
