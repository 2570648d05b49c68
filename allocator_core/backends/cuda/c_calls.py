# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False, freethreading_compatible=False
"""What PyTorch, CuPy and the driver call where no Python code may run.

PyTorch's hits and frees take no GIL and call no driver. A `MemPool` frees under its own lock, for
which another thread may be waiting with the GIL. Those functions have no Python object as a local,
since Cython would take the GIL to drop it at every return.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.libc.stdlib import calloc

from allocator_core.system import lifecycle
from allocator_core.system.cpython import never_drop
from allocator_core.system.interrupts import call_whole

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.lanes import Lanes
    from allocator_core.system.background import wake_within
    from allocator_core.system.interrupts import call_from_finaliser

    Pointer = Any
    Client = ClientPointer = increase = pthread_self = syscall = SYS_gettid = Pointer
    _CAPTURE_IMPLICIT = _KNOWN_STREAMS = _first_client = 0
    _captures = _capturing_thread = _capturing_stream = 0
    _handler: Any = None

# Declared, so that it outlasts the wiping of the module.
_is_finalizing = cython.declare(object, sys.is_finalizing)


def add_client(lanes: Lanes, device: int, finish: tuple[int, ...] = (0, 0, 0, 0)) -> None:
    """Let PyTorch's functions use `lanes`. A `MemPool` has no `device`, and `Gpu.finish_in_c`."""
    global _first_client
    client = cython.cast(ClientPointer, calloc(1, cython.sizeof(Client)))
    if not client:
        raise MemoryError
    never_drop(lanes)
    client.lanes, client.device = cython.cast(cython.p_void, lanes), device
    client.record, client.wait, client.context, client.event = finish
    client.following = _first_client
    _first_client = cython.cast(cython.size_t, client)


def set_handler(handler: object) -> None:
    """It has `miss`, `keep` and `note_stream`, for all that takes Python."""
    global _handler
    _handler = handler


def set_captures(by_thread: dict[int, Any]) -> None:
    """While graphs are captured, only the handler can tell which blocks are theirs."""
    global _captures, _capturing_thread, _capturing_stream
    for thread, capture in by_thread.items():
        _capturing_thread = cython.cast(cython.size_t, thread)
        _capturing_stream = cython.cast(cython.size_t, capture.stream)
    _captures = len(by_thread)


# A capture that failed is never ended, and PyTorch frees some tensors once there is no GIL to take.
lifecycle.at_exit(functools.partial(set_captures, {}))


def key_of(stream: int) -> int:
    """One number for each stream. The handle 2 is each thread's own, and real handles are even."""
    if stream == 2:
        return 2 * syscall(SYS_gettid) + 1  # type: ignore[no-any-return]
    return 0 if stream == 1 else stream


def _client_of(device: int) -> Pointer:
    client = cython.cast(ClientPointer, cython.cast(cython.size_t, _first_client))
    while client and client.device != device:
        client = cython.cast(ClientPointer, client.following)
    return client


def _allocate(size: int, device: int, stream: int) -> int:
    if not size:
        return 0
    client, address = _client_of(device), 0
    if client and not (stream and _captures):
        address = cython.cast(Lanes, client.lanes).take(size, stream)
    return address or _miss(size, device, stream)


def _miss(size: int, device: int, stream: int) -> int:
    """PyTorch takes a null result for memory, so a failure has to be thrown."""
    address = throw = exception = kind = destructor = 0
    with cython.gil:
        address, throw, exception, kind, destructor = call_whole(
            _handler.miss, size, device, stream
        )
    if throw:
        cython.cast("Throw", throw)(exception, kind, destructor)
    return address  # type: ignore[no-any-return]


def _may_be_in_a_capture(stream: int) -> bool:
    """For a block of `stream` that this thread frees. Autograd's thread works in captures too."""
    if _captures != 1:
        return _captures > 0
    if stream == cython.cast(cython.size_t, _capturing_stream):
        return True
    return bool(pthread_self() == cython.cast(cython.size_t, _capturing_thread))


def _free(address: int, size: int, device: int, stream: int) -> None:
    is_kept = False
    if address and _may_be_in_a_capture(stream):
        with cython.gil:
            is_kept = _ask("keep", (address, device, stream))
    client = cython.cast(ClientPointer, cython.cast(cython.size_t, _first_client))
    while client and not is_kept:
        if client.event and cython.cast(Lanes, client.lanes).has(address):
            # A `MemPool` counts on this wait, which `cudaFree` makes.
            cython.cast("DriverCall", client.record)(client.context, client.event)
            cython.cast("WaitForEvent", client.wait)(client.event)
        if cython.cast(Lanes, client.lanes).release(address):
            return
        client = cython.cast(ClientPointer, client.following)


def _record_stream(address: int, stream: int) -> None:
    client = cython.cast(ClientPointer, cython.cast(cython.size_t, _first_client))
    while client:
        if client.device >= 0 and cython.cast(Lanes, client.lanes).has(address):
            if stream and client.known[stream % _KNOWN_STREAMS] != stream:
                with cython.gil:
                    if _ask("note_stream", (address, stream)):
                        client.known[stream % _KNOWN_STREAMS] = stream
            # Work on the default streams is all covered by an event on stream 0.
            cython.cast(Lanes, client.lanes).note_use(address, stream if stream > 2 else 0)
        client = cython.cast(ClientPointer, client.following)


def _ask(name: str, arguments: tuple[Any, ...]) -> bool:
    if _is_finalizing():
        return False
    return bool(call_whole(getattr(_handler, name), *arguments))


def record_unless_capturing(is_capturing: int, record: int, event: int, stream: int) -> int:
    """`cuStreamIsCapturing` and `cuEventRecord`, with no wait for the GIL between them.

    A capture that began there could be spoilt. Return -1 for a capture, or else CUDA's result.
    """
    status = 0
    with cython.nogil:
        where = cython.cast(cython.size_t, cython.address(status))
        error = cython.cast("DriverCall", is_capturing)(stream, where)
        if not error and not status:
            error = cython.cast("DriverCall", record)(event, stream)
            error = error or cython.cast("DriverCall", is_capturing)(stream, where)
    return -1 if status or error == _CAPTURE_IMPLICIT else error


class GraphCount:
    """How many of CUDA's graphs hold something. The driver counts down, on a thread of its own."""

    if TYPE_CHECKING:
        count: int

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, change: int) -> tuple[int, int]:
        """Return a C function that takes 1 off, and its argument."""
        increase(cython.address(self.count), change)
        where = cython.cast(cython.size_t, cython.address(self.count))
        return cython.cast(cython.size_t, _graph_ended), where


def _graph_ended(count: Pointer) -> None:
    increase(count, -1)
    wake_within(0)


@cython.no_gc
@cython.cclass
class CupyBlock:
    """Owns the memory of a CuPy array. No Ctrl-C can come between that and this."""

    def __init__(self, pool: Any, size: int, current_stream: Any) -> None:
        stream = current_stream()
        self.pool, self.lanes, self.current_stream = pool, pool.streams.lanes, current_stream
        self.key = key_of(stream.ptr)
        if not (self.key and stream.is_capturing()):
            self.address = self.lanes.take(size, self.key)
        if not self.address:
            self.address = pool.streams.allocate(size, stream.ptr, pool.holder_of(stream))
        self.size = size
        pool.used += size

    def __dealloc__(self) -> None:
        if not self.address or self.lanes.pool.orphaned or _is_finalizing():
            return
        self.pool.used -= self.size
        if _may_be_in_a_capture(self.key):  # one of PyTorch's
            device = self.pool.streams.gpu.index
            if _ask("keep", (self.address, device, self.key, self.pool.streams)):
                return
        stream: Any = call_from_finaliser(self.current_stream)
        key = 0 if stream is None else key_of(stream.ptr)
        if not key:
            self.lanes.note_use(self.address, 0)
        elif key != self.key or call_from_finaliser(stream.is_capturing):
            is_taken_over = call_whole(self.pool.drop_on, self.address, stream)
            if is_taken_over:
                return
        self.lanes.release(self.address)


ALLOCATE: int = cython.cast(cython.size_t, _allocate)
FREE: int = cython.cast(cython.size_t, _free)
RECORD_STREAM: int = cython.cast(cython.size_t, _record_stream)
