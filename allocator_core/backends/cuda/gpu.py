"""CUDA's driver, on the primary context of one GPU, which PyTorch and CuPy use too."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from allocator_core.access.storage import Memory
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
_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def find_gpu(uuid: bytes) -> "Gpu":
    try:
        _checked(*driver.cuInit(0))
    except (RuntimeError, KernelError) as error:
        raise BackendUnavailableError(f"CUDA doesn't start: {error}") from None
    if _checked(*driver.cuDriverGetVersion()) < _WITH_CONTEXT_EVENTS:
        raise BackendUnavailableError("sharing with CUDA needs a driver for CUDA 12.5 or later.")
    for index in range(_checked(*driver.cuDeviceGetCount())):
        device = _checked(*driver.cuDeviceGet(index))
        if _checked(*driver.cuDeviceGetUuid(device)).bytes == uuid:
            return Gpu(index, _checked(*driver.cuDevicePrimaryCtxRetain(device)))
    raise BackendUnavailableError(f"CUDA doesn't see the backend's GPU, {uuid.hex()}.")


class Gpu:
    """A `Borrower`. Any thread may call it, and keeps whatever context it had."""

    def __init__(self, index: int, context: Any) -> None:
        self.index, self._context = index, context
        self._spare_events: list[Any] = []

    def map(self, memory: Memory) -> int:
        size, access = memory.exported_size, driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with self._current(), contextlib.ExitStack() as undo:
            address = int(_checked(*driver.cuMemAddressReserve(size, 0, 0, 0)))
            undo.callback(driver.cuMemAddressFree, address, size)
            handle = _checked(*driver.cuMemImportFromShareableHandle(memory.handle, _DESCRIPTOR))
            try:
                _checked(*driver.cuMemMap(address, size, 0, handle, 0))
            finally:
                driver.cuMemRelease(handle)
            undo.callback(driver.cuMemUnmap, address, size)
            _checked(*driver.cuMemSetAccess(address, size, [access], 1))
            undo.pop_all()
        return address

    def unmap(self, address: int, size: int) -> None:
        with self._current():
            driver.cuMemUnmap(address, size)
            driver.cuMemAddressFree(address, size)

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
            with self._current():
                _checked(*driver.cuMemcpyDtoDAsync(target, source, size, 0))
            self.finish()

    def finish_in_c(self) -> tuple[int, int, int, int]:
        """`finish` for C: `cuCtxRecordEvent`, `cuEventSynchronize`, and their arguments."""
        record, wait = (
            int(_checked(*driver.cuGetProcAddress(name, _WITH_CONTEXT_EVENTS, 0)[:2]))
            for name in (b"cuCtxRecordEvent", b"cuEventSynchronize")
        )
        return record, wait, int(self._context), int(self._new_event())

    def _new_event(self) -> Any:
        with self._current():
            return _checked(*driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with uninterrupted:
            mode = driver.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
            driver.cuCtxPushCurrent(self._context)
            try:
                yield
            finally:
                driver.cuCtxPopCurrent()
                driver.cuThreadExchangeStreamCaptureMode(mode)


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
