"""Device memory that another API has exported. The host reaches it by copies."""

import pyopencl as cl

from allocator_core.backends.opencl.mirror import MirroredStorage, PinnedRanges
from allocator_core.backends.opencl.native_import import Driver, ExternalStorage
from allocator_core.backends.opencl.queues import Queues
from allocator_core.regions.storage import Memory


class OpaqueStorage(ExternalStorage, MirroredStorage):
    """A slab has many regions, so it stays acquired until one of them is lent to another API."""

    native = False

    def __init__(self, memory: Memory, queues: Queues, root: cl.Buffer, driver: Driver) -> None:
        super().__init__(memory, queues, root, driver)
        self._pinned = PinnedRanges(queues, self._bytes) if self.may_pin else None
        self.may_pin = False  # All at once would take as much host memory as the device's.
        self._acquiring: cl.Event | None = None
        self._released: cl.Event | None = None
        # Not behind the main queue's kernels, for which a transfer would then have to wait.
        self._hand_over("clEnqueueAcquireExternalMemObjectsKHR", queues.ready)
        queues.ready.finish()
        self._acquired = self._is_acquire_over = True

    def hand_back(self) -> bool:
        self._is_acquire_over, self._acquiring = False, None
        return super().hand_back()

    def _ready_for_transfer(self, after: cl.Event | None) -> cl.Event | None:
        self.acquire()
        if self._acquiring is not None and self._queues.has_ended(self._acquiring):
            self._is_acquire_over, self._acquiring = True, None
        if not self._is_acquire_over:
            after = self._acquiring = self._queues.enqueue_marker([])
        return after

    def _place(self, offset: int, size: int) -> tuple[cl.Buffer, int, memoryview]:
        if self._pinned is not None:
            self._pinned.note_transfer(offset, size)
        return super()._place(offset, size)

    def release(self) -> None:
        if self.hand_back():
            self._released = self._queues.enqueue_marker([])
        self._pinned = None
        super().release()

    def is_released(self) -> bool:
        return self._released is None or self._queues.has_ended(self._released)
