"""Pins a channel's buffers for CUDA, and keeps each from reuse while a copy may be reading it.

PyTorch tracks `non_blocking` copies only from pinned memory of its own. So a dropped batch waits
here for all the work that any stream had by then. Where this can't be done, nothing is pinned here,
and PyTorch copies each batch to pin it.
"""

import collections
import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from allocator_core.backends.host import HostBackend
from allocator_core.regions.storage import Memory, Storage
from allocator_core.system import lifecycle

_PORTABLE, _WITHOUT_TIMING, _NOT_READY = 1, 2, 600
_MOST_MARKS = 8  # How many batches the host may be ahead of the device.
_MOST_DROPPED = 64


def find_driver() -> "Driver | None":
    if not (torch.version.cuda and torch.cuda.is_available()):
        return None
    library = ctypes.CDLL("libcuda.so.1")
    return Driver(library) if hasattr(library, "cuCtxRecordEvent") else None  # from CUDA 12.5


class Driver:
    """The CUDA driver, on the primary contexts, which PyTorch uses."""

    def __init__(self, library: Any) -> None:
        self._cuda = library
        self._contexts: dict[int, ctypes.c_void_p] = {}

    def pin(self, address: int, size: int) -> int | None:
        """The device to unpin on, or None if the driver refuses."""
        device = torch.cuda.current_device()
        with self._on(device):
            place = ctypes.c_void_p(address), ctypes.c_size_t(size)
            return None if self._cuda.cuMemHostRegister_v2(*place, _PORTABLE) else device

    def unpin(self, address: int, device: int) -> None:
        with self._on(device):
            self._call("cuMemHostUnregister", ctypes.c_void_p(address))

    def mark(self) -> list[ctypes.c_void_p]:
        """Events that follow all the work so far, on every device that is in use."""
        events, flags, is_active = [], ctypes.c_uint(), ctypes.c_int()
        for device in range(torch.cuda.device_count()):
            state = ctypes.byref(flags), ctypes.byref(is_active)
            self._call("cuDevicePrimaryCtxGetState", device, *state)
            if is_active.value:
                with self._on(device) as context:
                    events.append(ctypes.c_void_p())
                    self._call("cuEventCreate", ctypes.byref(events[-1]), _WITHOUT_TIMING)
                    self._call("cuCtxRecordEvent", context, events[-1])
        return events

    def has_passed(self, events: list[ctypes.c_void_p], wait: bool) -> bool:
        """It uses up the events that have. After a fault, the device reads nothing more."""
        ask = self._cuda.cuEventSynchronize if wait else self._cuda.cuEventQuery
        while events and ask(events[-1]) != _NOT_READY:
            self._cuda.cuEventDestroy_v2(events.pop())
        return not events

    @contextlib.contextmanager
    def _on(self, device: int) -> Iterator[ctypes.c_void_p]:
        if device not in self._contexts:
            context = ctypes.c_void_p()
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            self._contexts[device] = context
        self._call("cuCtxPushCurrent_v2", self._contexts[device])
        try:
            yield self._contexts[device]
        finally:
            self._cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._cuda, name)(*arguments):
            raise RuntimeError(f"CUDA error {code} in {name}, for a DataLoader's pinned memory")


class PinningBackend(HostBackend):
    """What it imports is pinned for as long as it is mapped."""

    def __init__(self, driver: Driver) -> None:
        super().__init__("aligned_malloc")
        self._driver = driver

    def wrap_import(self, memory: Memory, obstacle: str | None) -> Storage:
        return _PinnedStorage(memory, self._driver)


class _PinnedStorage(Storage):
    def __init__(self, memory: Memory, driver: Driver) -> None:
        super().__init__(memory)
        self._driver, self._generation = driver, lifecycle.fork_count()
        self._device = driver.pin(memory.host.address, memory.size)

    def release(self) -> None:
        super().release()
        if self._device is not None and self._generation == lifecycle.fork_count():
            self._driver.unpin(self.memory.host.address, self._device)


class PendingCopies:
    """The frames that the user has dropped, and that a device may still be reading.

    While batches are asked for, only that thread calls the driver: an event that another thread
    recorded would spoil a CUDA graph's capture.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver, self._generation = driver, lifecycle.fork_count()
        self._dropped: collections.deque[object] = collections.deque()
        self._marks: collections.deque[tuple[Any, list[object]]] = collections.deque()
        self._is_polled = True

    def guard(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The same bytes, which come here when the last view of them goes."""
        return np.asarray(_Guarded(stored, self))

    def add(self, stored: object) -> None:
        if self._generation == lifecycle.fork_count():
            self._dropped.append(stored)
            if not self._is_polled or len(self._dropped) > _MOST_DROPPED:
                self._release(0)

    def poll(self) -> None:
        self._is_polled = True
        self._release(_MOST_MARKS)

    def finish(self) -> None:
        """Wait for the device now, and at each drop until the next `poll`."""
        self._is_polled = False
        self._release(0)

    def _release(self, most_marks: int) -> None:
        """A finaliser may come in at any step, so each takes what it works on."""
        frames = []
        with contextlib.suppress(IndexError):
            while True:
                frames.append(self._dropped.popleft())
        try:
            if frames:
                self._marks.append((self._driver.mark(), frames))
        except BaseException:
            self._dropped.extend(frames)
            raise
        del frames
        with contextlib.suppress(IndexError):
            while True:
                oldest = self._marks.popleft()
                try:
                    if not self._driver.has_passed(oldest[0], len(self._marks) >= most_marks):
                        return
                finally:
                    if oldest[0]:
                        self._marks.appendleft(oldest)


class _Guarded:
    _is_exiting = staticmethod(
        sys.is_finalizing
    )  # On the class, which outlasts the module's names.

    def __init__(self, stored: NDArray[np.uint8], copies: PendingCopies) -> None:
        self._stored, self._copies = stored, copies
        self.__array_interface__ = stored.__array_interface__

    def __del__(self) -> None:
        if not self._is_exiting():
            self._copies.add(self._stored)
