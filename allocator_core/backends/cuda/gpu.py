"""CUDA's driver, on the primary context of one GPU, which PyTorch and CuPy use too."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from allocator_core.access.storage import Memory
from allocator_core.backends.cuda.c_calls import GraphCount, record_unless_capturing
from allocator_core.errors import BackendUnavailableError, KernelError, OutOfMemoryError
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.waiting import wait_until

try:
    from cuda.bindings import driver
except ImportError:
    raise BackendUnavailableError(
        "CUDA's libraries need cuda-bindings (the `cuda` extra): pip install cuda-bindings"
    ) from None

_WITH_CONTEXT_EVENTS = 12050
_SPIN_SECONDS = 0.002
_NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_CAPTURE_IMPLICIT = driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
_UNTIMED = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
_NO_SYNC = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
_MOVE = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

_gpus: dict[int, "Gpu"] = {}  # Backends share each, since its stream and events last for good.


def find_gpu(uuid: bytes | None) -> "Gpu":
    """The first, if there is no `uuid`."""
    try:
        _checked(*driver.cuInit(0))
    except (RuntimeError, KernelError) as error:
        raise BackendUnavailableError(f"CUDA doesn't start: {error}") from None
    if _checked(*driver.cuDriverGetVersion()) < _WITH_CONTEXT_EVENTS:
        raise BackendUnavailableError("sharing with CUDA needs a driver for CUDA 12.5 or later.")
    count = _checked(*driver.cuDeviceGetCount())
    devices = [_checked(*driver.cuDeviceGet(index)) for index in range(count)]
    for index, device in enumerate(devices):
        if uuid in (None, _checked(*driver.cuDeviceGetUuid(device)).bytes):
            return _gpus.get(index) or _gpus.setdefault(index, Gpu(index, devices))
    raise BackendUnavailableError(f"CUDA doesn't see the backend's GPU, {uuid and uuid.hex()}.")


class Gpu:
    """A `Borrower`. Any thread may call it, and keeps whatever context it had."""

    def __init__(self, index: int, devices: list[Any]) -> None:
        device, self.index = devices[index], index
        self.uuid: bytes = _checked(*driver.cuDeviceGetUuid(device)).bytes
        self.total_memory: int = _checked(*driver.cuDeviceTotalMem(device))
        self._context = _checked(*driver.cuDevicePrimaryCtxRetain(device))
        self._spare_events: list[Any] = []
        # A library that has enabled peer access reads across GPUs, and would fault without these.
        self._access = [_access_for(index)] + [
            _access_for(number)
            for number, peer in enumerate(devices)
            if number != index and _checked(*driver.cuDeviceCanAccessPeer(peer, device))
        ]

    def reserve(self, size: int) -> int:
        with self.current():
            return int(_checked(*driver.cuMemAddressReserve(size, 0, 0, 0)))

    def unreserve(self, address: int, size: int) -> None:
        with self.current():
            driver.cuMemAddressFree(address, size)

    def map_at(self, address: int, memory: Memory) -> None:
        size = memory.exported_size
        with self.current():
            handle = _checked(*driver.cuMemImportFromShareableHandle(memory.handle, _DESCRIPTOR))
            try:
                _checked(*driver.cuMemMap(address, size, 0, handle, 0))
            finally:
                driver.cuMemRelease(handle)
            if (status := driver.cuMemSetAccess(address, size, self._access, len(self._access)))[0]:
                driver.cuMemUnmap(address, size)
                _checked(*status)

    def unmap_at(self, address: int, size: int) -> None:
        with self.current():
            driver.cuMemUnmap(address, size)

    def map(self, memory: Memory) -> int:
        address = self.reserve(memory.exported_size)
        try:
            self.map_at(address, memory)
        except BaseException:
            self.unreserve(address, memory.exported_size)
            raise
        return address

    def unmap(self, address: int, size: int) -> None:
        self.unmap_at(address, size)
        self.unreserve(address, size)

    def mark(self) -> Any:
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = self._new_event()
        _checked(*driver.cuCtxRecordEvent(self._context, event))
        return event

    def has_passed(self, event: Any, wait: bool) -> bool:
        if _is_over(event):
            return True
        return wait and wait_until(functools.partial(_is_over, event), spin_seconds=_SPIN_SECONDS)

    def recycle(self, event: Any) -> None:
        self._spare_events.append(event)

    def finish(self) -> None:
        event = self.mark()
        try:
            self.has_passed(event, True)
        finally:
            self.recycle(event)

    def copy(self, target: int, source: int, size: int) -> None:
        with uninterrupted:
            with self.current():
                _checked(*driver.cuMemcpyDtoDAsync(target, source, size, 0))
            self.finish()

    def transfer(self, target: int, source: int, size: int) -> None:
        """Copy between the host and the device, behind no library's work, and wait for that."""
        with self.current():
            _checked(*driver.cuMemcpyAsync(target, source, size, self._own_stream))
            _checked(*driver.cuStreamSynchronize(self._own_stream))

    @functools.cached_property
    def _own_stream(self) -> Any:
        return _checked(*driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def finish_in_c(self) -> tuple[int, ...]:
        """`finish` for C: `cuCtxRecordEvent`, `cuEventSynchronize`, and their arguments."""
        functions = _addresses_of(b"cuCtxRecordEvent", b"cuEventSynchronize")
        return *functions, int(self._context), int(self._new_event())

    def mark_streams(self, streams: Iterable[int]) -> "Marks | None":
        """Unlike `mark`, this spoils no capture. It gives None if it meets one."""
        is_capturing, record = _addresses_of(b"cuStreamIsCapturing", b"cuEventRecord")
        marks = Marks([])
        for stream in streams:
            # A stream may be another GPU's, and its event must be too.
            with self.current(driver.cuStreamGetCtx(stream)[1] if stream else None):
                marks.events.append(event := _checked(*driver.cuEventCreate(_UNTIMED)))
                if record_unless_capturing(is_capturing, record, int(event), stream) < 0:
                    marks.destroy()
                    return None
        return marks

    def hold_up(self, stream: int, marks: "Marks") -> None:
        """Make the stream's later work wait on the GPU."""
        with self.current():
            for event in marks.events:
                _checked(*driver.cuStreamWaitEvent(stream, event, 0))

    def is_capturing(self, stream: int) -> bool:
        """Stream 0 counts as capturing while any stream that blocks on it is."""
        with self.current():
            error, status = driver.cuStreamIsCapturing(stream)
        return error is _CAPTURE_IMPLICIT if error else bool(status)

    def capture_on(self, stream: int) -> tuple[int, Any] | None:
        """The number and the graph of the capture that the stream is part of."""
        with self.current():
            error, status, number, graph = driver.cuStreamGetCaptureInfo(stream)[:4]
        return (int(number), graph) if not error and status == _CAPTURING else None

    def tie_to_graph(self, graph: Any, count: GraphCount) -> None:
        """Add 1 to `count` until the graph and all that was made of it have gone, and have run."""
        with self.current():
            function, argument = count.add(1)
            made = driver.cuUserObjectCreate(argument, driver.CUhostFn(function), 1, _NO_SYNC)
            if made[0]:
                count.add(-1)
            _checked(*driver.cuGraphRetainUserObject(graph, _checked(*made), 1, _MOVE))

    def _new_event(self) -> Any:
        with self.current():
            return _checked(*driver.cuEventCreate(_UNTIMED))

    @contextlib.contextmanager
    def current(self, context: Any = None) -> Iterator[None]:
        """Also lets this thread make calls that would spoil a capture in any other mode."""
        with uninterrupted:
            mode = driver.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
            driver.cuCtxPushCurrent(context or self._context)
            try:
                yield
            finally:
                driver.cuCtxPopCurrent()
                driver.cuThreadExchangeStreamCaptureMode(mode)


class Marks:
    """The work so far on some streams."""

    def __init__(self, events: list[Any]) -> None:
        self.events = events

    def have_passed(self, seconds: float = 0) -> bool:
        return wait_until(lambda: all(map(_is_over, self.events)), seconds, _SPIN_SECONDS)

    def destroy(self) -> None:
        while self.events:
            driver.cuEventDestroy(self.events.pop())


def _access_for(index: int) -> Any:
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = index
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


def _addresses_of(*names: bytes) -> tuple[int, ...]:
    found = (driver.cuGetProcAddress(name, _WITH_CONTEXT_EVENTS, 0)[:2] for name in names)
    return tuple(int(_checked(*each)) for each in found)


def _is_over(event: Any) -> bool:
    """After a fault, the GPU runs nothing more of the context's."""
    # In any other mode, asking would spoil a graph that another thread is capturing.
    mode = driver.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
    try:
        return driver.cuEventQuery(event)[0] is not _NOT_READY
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)


def _checked(status: Any, value: Any = None) -> Any:
    if not status:
        return value
    if status is driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("CUDA has no memory left to use this region with. Free regions.")
    raise KernelError(f"a call to CUDA failed ({status.name}).")
