"""PyTorch's CUDA memory from a backend: all of it, or one `MemPool`."""

import ctypes
import functools
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from allocator_core.backends.base import Backend
from allocator_core.backends.cuda import c_calls
from allocator_core.errors import BackendUnavailableError, OutOfMemoryError
from allocator_core.interop.torch.cpp_errors import CppErrors
from allocator_core.system.cpython import never_drop
from allocator_core.system.interrupts import call_whole

if TYPE_CHECKING:
    from allocator_core.backends.cuda.stream_pool import StreamPool

_UNLOCKED = "release_lock_on_cudamalloc"
_ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)
# The device, and the two numbers that name a graph's pool.
_POOL_HOOK = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64)
_CAPTURE_STARTS_WITHIN_SECONDS = 1
_STREAMS, _MOST_TURNS = 32, 16

_lock = threading.Lock()
_installed: "_Allocator | None" = None
_for_mem_pools: weakref.WeakKeyDictionary[Backend, Any] = weakref.WeakKeyDictionary()


def use_for_torch(backend: Backend) -> None:
    """From now on, take all of PyTorch's memory on the backend's GPU straight from its pool.

    Call it before PyTorch first uses CUDA, or it raises `BackendUnavailableError`. With several
    GPUs, call it for a backend on each. The backend stays open until it is closed.
    """
    global _installed
    streams = backend._require_cuda("PyTorch").stream_pool(backend)
    with _lock:
        _installed = _installed or _Allocator()
        _installed.add(backend, streams)


class _Capture(NamedTuple):
    device: int
    stream: int
    pool: tuple[int, int]
    began: float

    def can_be_asked(self) -> bool:
        """An `ExternalStream` that isn't current may have been destroyed, after a failure."""
        return (
            _is_own(self.stream, self.device)
            or torch.cuda.current_stream(self.device).cuda_stream == self.stream
        )


class _Allocator:
    """PyTorch's allocator for the rest of the process, and the handler of `c_calls`."""

    def __init__(self) -> None:
        if not torch.backends.cuda.is_built():
            raise BackendUnavailableError("this build of PyTorch has no CUDA.")
        self._errors = CppErrors()
        self._pools: dict[int, tuple[Backend, StreamPool]] = {}
        self._ever_used: list[StreamPool] = []  # A closed backend's tensors may live on.
        self._captures: dict[int, _Capture] = {}  # by thread
        allocator = torch._C._cuda_customAllocator(c_calls.ALLOCATE, c_calls.FREE)
        allocator.set_record_stream_fn(c_calls.RECORD_STREAM)
        allocator.set_begin_allocate_to_pool(_callback(_POOL_HOOK, self._begin_capture))
        allocator.set_end_allocate_to_pool_fn(_callback(_POOL_HOOK, self._end_capture))
        allocator.set_reset_fn(_callback(ctypes.CFUNCTYPE(None), self._empty_cache))
        allocator.set_memory_fraction_fn(_callback(ctypes.CFUNCTYPE(None), _warn_of_fraction))
        c_calls.set_handler(self)
        try:
            torch._C._cuda_changeCurrentAllocator(allocator)
        except RuntimeError:
            raise BackendUnavailableError(
                "PyTorch already has an allocator at work. Call use_for_torch before anything that "
                "starts CUDA there, or use mem_pool."
            ) from None

    def add(self, backend: Backend, streams: "StreamPool") -> None:
        device = streams.gpu.index
        earlier = self._pools.get(device, (None,))[0]
        if earlier is not None and earlier is not backend and not earlier._pool.closed:
            raise BackendUnavailableError(f"PyTorch already uses {earlier} for GPU {device}.")
        if earlier is not backend:
            self._pools[device] = backend, streams
            self._ever_used.append(streams)
            c_calls.add_client(streams.lanes, device)

    def miss(self, size: int, device: int, stream: int) -> tuple[int, ...]:
        """An address, then how to throw an exception instead."""
        try:
            if device not in self._pools:
                raise BackendUnavailableError(
                    f"GPU {device} has no pool. Call use_for_torch with a backend for each GPU."
                )
            self._forget_failed_capture()
            streams, holder = self._pools[device][1], _holder_of(stream, device)
            return streams.allocate(size, stream, holder, self._shared_pool()), 0, 0, 0, 0
        except OutOfMemoryError as error:
            # Libraries that lower their batch size look for these words.
            return 0, *self._errors.make(f"CUDA out of memory. {error}", True)
        except BaseException as error:
            return 0, *self._errors.make(f"{type(error).__name__}: {error}", False)

    def keep(
        self, address: int, device: int, stream: int, pool: "StreamPool | None" = None
    ) -> bool:
        """Whether a graph keeps a block that its thread frees, or that belongs to its stream."""
        self._forget_failed_capture()
        captures = self._captures.copy()
        on_stream = (each for each in captures.values() if each.stream == stream)
        capture = captures.get(threading.get_ident()) or next(on_stream, None)
        if capture is None or capture.device != device or not capture.can_be_asked():
            return False
        holder, pool = _holder_of(capture.stream, device), pool or self._pool_of(address)
        return pool.drop_on(address, capture.stream, holder, self._shared_pool())

    def note_stream(self, address: int, stream: int) -> bool:
        """For `record_stream`, whose stream may be another GPU's."""
        pool = self._pool_of(address)
        pool.streams.named(stream, _holder_of(stream, pool.gpu.index, *self._pools))
        return True

    def _pool_of(self, address: int) -> "StreamPool":
        return next(pool for pool in self._ever_used if pool.lanes.has(address))

    def _shared_pool(self) -> tuple[int, int] | None:
        """Of two captures at once, neither can be told from the other, so neither shares."""
        captures = list(self._captures.values())
        return captures[0].pool if len(captures) == 1 else None

    def _begin_capture(self, device: int, *pool: int) -> None:
        if device not in self._pools:
            return
        stream = torch.cuda.current_stream(device).cuda_stream
        capture = _Capture(device, stream, (pool[0], pool[1]), time.monotonic())
        self._captures[threading.get_ident()] = capture
        self._note_capture(capture, True)

    def _end_capture(self, device: int, *pool: int) -> None:
        ended = [thread for thread, each in list(self._captures.items()) if each.pool == pool]
        capture = self._captures.pop(ended[0] if len(ended) == 1 else threading.get_ident(), None)
        if capture is not None:
            self._note_capture(capture, False)

    def _note_capture(self, capture: _Capture, is_on: bool) -> None:
        c_calls.set_captures(self._captures)
        streams = self._pools[capture.device][1].streams
        holder = _holder_of(capture.stream, capture.device)
        streams.note_capture(streams.named(capture.stream, holder), is_on)

    def _forget_failed_capture(self) -> None:
        """PyTorch doesn't announce the end of a capture that has failed."""
        capture = self._captures.get(threading.get_ident())
        if capture is None or time.monotonic() < capture.began + _CAPTURE_STARTS_WITHIN_SECONDS:
            return
        gpu = self._pools[capture.device][1].gpu
        if capture.can_be_asked() and not gpu.is_capturing(capture.stream):
            self._end_capture(capture.device, *capture.pool)

    def _empty_cache(self) -> None:
        for backend, _ in list(self._pools.values()):
            if not backend._pool.closed:
                backend.trim()


def _warn_of_fraction() -> None:
    message = "set_per_process_memory_fraction does nothing after use_for_torch. Pass limit=."
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _holder_of(stream: int, *devices: int) -> object:
    from allocator_core.backends.cuda.streams import FOREIGN, LASTING  # It needs cuda-bindings.

    return LASTING if any(_is_own(stream, device) for device in devices) else FOREIGN


def _is_own(stream: int, device: int) -> bool:
    """PyTorch never destroys the streams that it makes, but an `ExternalStream` is not its own."""
    return stream <= 2 or any(stream in own_streams(device, -level) for level in range(4))


@functools.cache
def own_streams(device: int, priority: int) -> frozenset[int]:
    """PyTorch hands them out in a circle, so a full turn leaves its place there as it was."""
    handles: set[int] = set()
    for _ in range(_MOST_TURNS):  # A turn lacks those that other threads took meanwhile.
        handles.update(torch.cuda.Stream(device, priority).cuda_stream for _ in range(_STREAMS))
        if len(handles) >= _STREAMS:
            break
    return frozenset(handles)


def _callback(signature: Any, function: Callable[..., Any]) -> int:
    """The address of a C function that lasts for good. It gives 0 for any failure."""

    def call(*arguments: int) -> Any:
        try:
            return function(*arguments)
        except OutOfMemoryError:
            return 0

    never_drop(callback := signature(functools.partial(call_whole, call)))
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


def mem_pool(backend: Backend) -> Any:
    """A `torch.cuda.MemPool` that draws on `backend`, whose allocator is `cuda`.

    Use it in `with torch.cuda.use_mem_pool(pool):`, which covers only the calling thread. Its cache
    goes back when it is dropped.
    """
    streams = backend._require_cuda("PyTorch's pool").stream_pool(backend)
    with _lock:
        if _installed is not None:
            raise BackendUnavailableError("after use_for_torch, PyTorch makes no MemPool.")
        if backend not in _for_mem_pools:
            functions = functions_for_mem_pool(backend)
            _for_mem_pools[backend] = torch._C._cuda_customAllocator(*functions)
            never_drop(_for_mem_pools[backend])  # Some releases keep only a bare pointer to it.
    with torch.cuda.device(streams.gpu.index):
        _allocate_without_lock()
        pool = torch.cuda.MemPool(_for_mem_pools[backend])
    pool.backend = backend
    return pool


def functions_for_mem_pool(backend: Backend) -> tuple[int, int]:
    """`allocate` isn't told its pool, and gives 0 for a failure. So each backend has its own."""
    streams = backend._require_cuda("PyTorch's pool").stream_pool(backend)
    alive = weakref.ref(streams)

    def allocate(size: int, device: int, stream: int) -> int:
        if (streams := alive()) is None:
            raise BackendUnavailableError("this pool's backend is closed. Open another.")
        if device != streams.gpu.index:
            raise ValueError(f"this pool is for GPU {streams.gpu.index}, not {device}")
        return streams.allocate(size, stream, _holder_of(stream, device))

    c_calls.add_client(streams.lanes, -1, streams.gpu.finish_in_c())
    return _callback(_ALLOCATE, allocate), c_calls.FREE


def _allocate_without_lock() -> None:
    """Our function takes the GIL, whose holder may be waiting for the allocator's lock."""
    torch.cuda.init()
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if not settings[_UNLOCKED]:
        # Some of the others would go back to their defaults if they weren't named again.
        named = filter(None, [settings["PYTORCH_CUDA_ALLOC_CONF"], f"{_UNLOCKED}:True"])
        change = getattr(torch._C, "_accelerator_setAllocatorSettings", None)  # from 2.10
        (change or torch.cuda.memory._set_allocator_settings)(",".join(named))
