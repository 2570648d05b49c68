"""Collects the device's own times for kernels and transfers."""

import collections
import threading
from typing import NamedTuple

import pyopencl as cl


class Timing(NamedTuple):
    """One finished command."""

    kind: str
    """`"kernel"`, `"upload"`, `"download"`, or `"copy"` within the device."""
    name: str
    """The kernel's name, or else empty."""
    nbytes: int
    """How much was moved, which is 0 for a kernel."""
    start: float
    """In seconds on the device's clock, so only differences mean anything."""
    seconds: float
    """How long it ran."""


class Profiler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: collections.deque[tuple[str, str, int, cl.Event]] = collections.deque()
        self._finished: list[Timing] = []

    def add(self, event: cl.Event, kind: str, name: str = "", nbytes: int = 0) -> None:
        self._running.append((kind, name, nbytes, event))
        # A finaliser may get here from inside `take`, so this mustn't wait for the lock.
        if self._lock.acquire(blocking=False):
            try:
                self._read_finished()
            finally:
                self._lock.release()

    def take(self) -> list[Timing]:
        """The commands that have finished since the last call, in the order of enqueueing."""
        with self._lock:
            self._read_finished()
            taken, self._finished = self._finished, []
        return taken

    def _read_finished(self) -> None:
        while self._running and (status := self._running[0][3].command_execution_status) <= 0:
            kind, name, nbytes, event = self._running.popleft()
            if status == 0:
                start, end = event.profile.start, event.profile.end
                self._finished.append(Timing(kind, name, nbytes, start / 1e9, (end - start) / 1e9))
