"""Pins a channel's buffers for CUDA, and keeps each from reuse while a copy may be reading it.

PyTorch tracks `non_blocking` copies only from pinned memory of its own. So a dropped batch waits
here for all the work that any stream had by then. Where this can't be done, nothing is pinned here,
and PyTorch copies each batch to pin it.
"""

import collections
import contextlib
import ctypes
import functools
import math
import sys
import threading
import time
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import torch
from numpy.typing import NDArray

from allocator_core.access.storage import Memory, Storage
from allocator_core.backends.host import HostBackend
from allocator_core.interop.torch.pools import own_streams
from allocator_core.system import background, lifecycle
from allocator_core.system.interrupts import WhenDropped

_PORTABLE, _WITHOUT_TIMING, _RELAXED, _NOT_READY = 1, 2, 2, 600
_MOST_FRAMES_AHEAD = 8  # How many dropped frames the host may be ahead of the device.
# A mark asks 32 streams and covers every stream, so frames that go in quick succession share one.
_FRAMES_PER_MARK, _SHARING_SECONDS = 4, 0.003
_POLL_SECONDS = 0.1


@functools.cache
def pending_copies() -> "PendingCopies | None":
    """The process's, or None if nothing can be pinned here."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        return None
    driver = Driver()
    return PendingCopies(driver) if driver.can_mark else None


class Driver:
    """The CUDA driver, on the primary contexts, which PyTorch uses."""

    def __init__(self) -> None:
        # Calls that never wait keep the GIL, so no Python thread starts a capture between them.
        self._cuda, self._waiting_cuda = ctypes.PyDLL("libcuda.so.1"), ctypes.CDLL("libcuda.so.1")
        self._contexts: dict[int, tuple[c_void_p, list[c_void_p]]] = {}  # with PyTorch's streams
        self.can_mark = hasattr(self._cuda, "cuCtxRecordEvent")  # from CUDA 12.5

    def pin(self, address: int, size: int) -> int | None:
        """The device to unpin on, or None if the driver refuses."""
        device, register = torch.cuda.current_device(), self._waiting_cuda.cuMemHostRegister_v2
        with self._on(device):
            return None if register(c_void_p(address), c_size_t(size), _PORTABLE) else device

    def unpin(self, address: int, device: int) -> None:
        with self._on(device):
            self._waiting_cuda.cuMemHostUnregister(c_void_p(address))

    def mark(self) -> list[c_void_p] | None:
        """Events that follow all the work so far, on every device that is in use.

        None while a graph is being captured, which such an event would spoil.
        """
        if torch.cuda.is_current_stream_capturing():
            return None
        events, flags, is_active = list[c_void_p](), c_int(), c_int()
        for device in range(torch.cuda.device_count()):
            self._call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
            if is_active.value:
                with self._on(device) as (context, streams):
                    if self._any_is_capturing(streams + _cupys_stream()):
                        for event in events:
                            self._cuda.cuEventDestroy_v2(event)
                        return None
                    events.append(c_void_p())
                    self._call("cuEventCreate", byref(events[-1]), _WITHOUT_TIMING)
                    self._call("cuCtxRecordEvent", context, events[-1])
        return events

    def has_passed(self, events: list[c_void_p], wait: bool) -> bool:
        """Destroys the events that have passed. After a fault, the device reads nothing more."""
        ask = self._waiting_cuda.cuEventSynchronize if wait else self._cuda.cuEventQuery
        mode = self.set_capture_mode(_RELAXED)
        try:
            while events and ask(events[-1]) != _NOT_READY:
                self._cuda.cuEventDestroy_v2(events.pop())
        finally:
            self.set_capture_mode(mode)
        return not events

    def set_capture_mode(self, mode: int) -> int:
        """Return this thread's last. Unless it is relaxed, pinning and polling spoil a capture."""
        exchanged = c_int(mode)
        self._cuda.cuThreadExchangeStreamCaptureMode(byref(exchanged))
        return exchanged.value

    def _any_is_capturing(self, streams: list[c_void_p]) -> bool:
        ask, place = self._cuda.cuStreamIsCapturing, byref(status := c_int())
        return any(ask(stream, place) or status.value for stream in streams)

    @contextlib.contextmanager
    def _on(self, device: int) -> Iterator[tuple[c_void_p, list[c_void_p]]]:
        mode = self.set_capture_mode(_RELAXED)
        try:
            if device not in self._contexts:
                self._call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
                self._contexts[device] = context, list(map(c_void_p, own_streams(device, 0)))
            self._call("cuCtxPushCurrent_v2", self._contexts[device][0])
            try:
                yield self._contexts[device]
            finally:
                self._cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
        finally:
            self.set_capture_mode(mode)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._cuda, name)(*arguments):
            raise RuntimeError(f"CUDA error {code} in {name}, for a DataLoader's pinned memory")


def _cupys_stream() -> list[c_void_p]:
    """The current one, if CuPy is in use and that isn't the default."""
    library = getattr(sys.modules.get("cupy"), "cuda", None)
    handle = library.get_current_stream().ptr if library else 0
    return [c_void_p(handle)] if handle else []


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
        self._driver, self._fork_count = driver, lifecycle.fork_count()
        self._device = driver.pin(memory.host.address, memory.size)

    def release(self) -> None:
        super().release()
        if self._device is not None and self._fork_count == lifecycle.fork_count():
            self._driver.unpin(self.memory.host.address, self._device)


class PendingCopies:
    """The frames that the user has dropped, and that a device may still be reading.

    Only the thread that drops a frame marks the device's work: the same thread can't be starting a
    capture at that moment. A finaliser may come in at any step, so each takes what it works on.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver, self._fork_count = driver, lifecycle.fork_count()
        self._in_use: set[int] = set()  # the ids of the frames that are yet to be dropped
        self._unmarked, self._marked_at = collections.deque[object](), -math.inf
        self._marks = collections.deque[tuple[list[c_void_p], list[object]]]()
        self._is_polled = False

    def guard(self, frame: NDArray[np.uint8]) -> memoryview:
        """The same bytes. The frame comes here when the last view of them goes."""
        view = frame[:]
        self._in_use.add(id(frame))
        WhenDropped(view, self._add, frame)
        return view.data

    def prepare_for_batch(self) -> None:
        """On PyTorch's thread for pinning, whose own calls then spoil no capture either."""
        if threading.current_thread() is not threading.main_thread():
            self.driver.set_capture_mode(_RELAXED)
        self._release(_MOST_FRAMES_AHEAD)

    def _add(self, frame: object) -> None:
        if self._fork_count != lifecycle.fork_count():
            return
        self._unmarked.append(frame)
        self._in_use.discard(id(frame))
        is_soon = time.monotonic() < self._marked_at + _SHARING_SECONDS
        if is_soon and self._in_use and len(self._unmarked) < _FRAMES_PER_MARK:
            return  # A later drop marks this frame too.
        frames, self._marked_at = [], time.monotonic()
        with contextlib.suppress(IndexError):
            while True:
                frames.append(self._unmarked.popleft())
        try:
            if (events := self.driver.mark()) is not None:
                self._marks.append((events, frames))
                frames = []
        finally:
            self._unmarked.extend(frames)
        self._release()
        if not self._is_polled:
            self._is_polled = True
            background.add(self._poll, _POLL_SECONDS)

    def _poll(self) -> float | None:
        """For the last frames, after which no batch comes."""
        self._release()
        self._is_polled = False  # Before the look, so that a frame dropped meanwhile is polled.
        if not self._marks:
            return None
        self._is_polled = True
        return _POLL_SECONDS

    def _release(self, most_frames: float = math.inf) -> None:
        """Let go of the frames whose marks have passed, waiting for any beyond `most_frames`."""
        with contextlib.suppress(IndexError):
            while True:
                count = len(self._unmarked) + sum(len(each[1]) for each in self._marks.copy())
                oldest = self._marks.popleft()
                try:
                    if not self.driver.has_passed(oldest[0], count > most_frames):
                        return
                finally:
                    if oldest[0]:
                        self._marks.appendleft(oldest)
