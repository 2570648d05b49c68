"""Transfers between ordinary arrays and a device that doesn't share their memory."""

import collections
import os
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from allocator_core.backends.opencl import mirror
from allocator_core.backends.opencl.mirror import MirroredStorage
from allocator_core.backends.opencl.pinned import PinnedArrays
from allocator_core.backends.opencl.queues import Queues
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.parallel_copy import MOST_BYTES, ParallelCopy
from allocator_core.tensors.info import TensorInfo

# A driver copies from pageable memory on one core, so only more than that can beat it.
_LEAST_CORES, _MOST_CORES = 2, 6
_BYTES_A_CORE = 6 << 20
_STEP = 2 << 20


class ArrayTransfers:
    """Callers hold the timeline's lock."""

    def __init__(self, queues: Queues, cache_seconds: float) -> None:
        self._queues = queues
        # Apart, as the device is slow to write to memory that is in several cores' caches.
        self._results = self._outgoing = None
        if mirror.has_own_memory(queues.device):
            self._results = PinnedArrays(queues.context, cache_seconds)
            self._outgoing = PinnedArrays(queues.context, cache_seconds)
        self._most_cores = min(_MOST_CORES, len(os.sched_getaffinity(0)))

    def upload(self, storage: MirroredStorage, offset: int, data: NDArray[np.uint8]) -> None:
        view, lead = storage.view_around(offset, data.size)
        cores = min(self._most_cores, data.size // _BYTES_A_CORE)
        running: collections.deque[cl.Event] = collections.deque()
        with uninterrupted:
            try:
                for start in range(0, data.size, MOST_BYTES):
                    if len(running) > 1:
                        self._queues.wait_for(running.popleft())
                    part = data[start : start + MOST_BYTES]
                    running.append(self._start_upload(view, lead + start, part, cores))
            except BaseException:
                running.extend(self._queues.pending_transfers())
                raise
            finally:
                for event in running:
                    self._queues.wait_for(event)
                self._queues.drop_finished_transfers()

    def _start_upload(
        self, view: cl.Buffer, offset: int, data: NDArray[np.uint8], cores: int
    ) -> cl.Event:
        """Each step of the copy to pinned memory goes up while the next is being made."""
        pinned = None
        if self._outgoing is not None and cores >= _LEAST_CORES:
            pinned = self._outgoing.empty(data.size)
        if pinned is None:
            return self._queues.upload_aside(view, offset, data.data)
        with ParallelCopy(pinned, data, cores) as copy:
            for start in range(0, data.size, _STEP):
                copy.reach(start + _STEP)
                event = self._queues.upload_aside(view, offset + start, pinned[start:][:_STEP].data)
        return event

    def new_array(self, info: TensorInfo) -> NDArray[Any]:
        array = None if self._results is None else self._results.empty(info.nbytes, info)
        return np.empty(info.shape, info.dtype) if array is None else array

    def download(
        self, storage: MirroredStorage, offset: int, data: NDArray[np.uint8], after: cl.Event | None
    ) -> cl.Event:
        view, lead = storage.view_around(offset, data.size)
        return self._queues.download(view, lead, data.data, after, is_awaited=True)

    def forget_downloads(self) -> None:
        self._queues.drop_finished_transfers()

    def trim(self) -> None:
        for arrays in filter(None, (self._results, self._outgoing)):
            arrays.trim()
