"""Device memory that another API has exported. The host reaches it by copies."""

import pyopencl as cl

from allocator_core.access.storage import Memory
from allocator_core.backends.opencl.mirror import MirroredStorage, PinnedRanges
from allocator_core.backends.opencl.native_import import Driver, ExternalStorage
from allocator_core.backends.opencl.queues import Queues


class OpaqueStorage(ExternalStorage, MirroredStorage):
    """A slab has many regions, so it stays acquired until one of them is lent to another API.

    `hand_back` comes only once the commands on it are over, and takes effect at once.
    """

    native = False

    def __init__(self, memory: Memory, queues: Queues, root: cl.Buffer, driver: Driver) -> None:
        super().__init__(memory, queues, root, driver)
        self._pinned = PinnedRanges(queues, self._bytes) if self.may_pin else None
        self.may_pin = False  # All at once would take as much host memory as the device's.
        self.acquire()

    def _hand_over(self, name: str, queue: cl.CommandQueue) -> None:
        # NVIDIA's driver blocks in this call until the queue is idle, and the main one may not be.
        super()._hand_over(name, self._queues.ready)
        self._queues.ready.finish()

    def view_around(self, offset: int, size: int) -> tuple[cl.Buffer, int]:
        self.acquire()
        return super().view_around(offset, size)

    def _place(self, offset: int, size: int) -> tuple[cl.Buffer, int, memoryview]:
        if self._pinned is not None:
            self._pinned.note_transfer(offset, size)
        return super()._place(offset, size)

    def release(self) -> None:
        self.hand_back()
        self._pinned = None
        super().release()
