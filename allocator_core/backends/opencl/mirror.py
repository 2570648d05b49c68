"""Memory that the host and the device don't share: a copy on each side, and the transfers."""

import contextlib

import pyopencl as cl

from allocator_core.access.storage import Memory
from allocator_core.backends.opencl.queues import Queues
from allocator_core.backends.opencl.storage import BufferStorage
from allocator_core.system import machine
from allocator_core.system.host import PAGE
from allocator_core.system.intervals import RangeSet

# Pinning is slow and commits every page, so memory that mostly stays on the device is left alone.
_PIN_AFTER_ONE_BYTE_IN = 64
_LEAST_PINNED = 64 << 10


def has_own_memory(device: cl.Device) -> bool:
    try:
        return not device.host_unified_memory
    except cl.Error:  # Deprecated since OpenCL 2.0.
        return not device.type & cl.device_type.CPU


def reserved_buffer(queues: Queues, size: int) -> cl.Buffer:
    """Device memory that is really there."""
    buffer = cl.Buffer(queues.context, cl.mem_flags.READ_WRITE, size)
    reserve(queues, buffer)
    return buffer


def reserve(queues: Queues, buffer: cl.Buffer) -> None:
    """A driver may put off allocating until first use, and fail only then."""
    no_contents = cl.mem_migration_flags.CONTENT_UNDEFINED
    cl.enqueue_migrate_mem_objects(queues.ready, [buffer], flags=no_contents).wait()


def pin(context: cl.Context, host: memoryview) -> cl.Buffer:
    """While this buffer lives, a GPU's driver copies straight from and to the memory under it.

    No command uses it, so it takes no device memory and the driver has nothing to write back.
    """
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, hostbuf=host)


def try_to_pin(context: cl.Context, host: memoryview) -> cl.Buffer | None:
    """Copies work without it, only slower."""
    if len(host) < machine.available_memory() // 2:
        with contextlib.suppress(cl.Error):
            return pin(context, host)
    return None


class PinnedRanges:
    """Pins only those parts of some host memory that are moved more than once."""

    def __init__(self, queues: Queues, host: memoryview) -> None:
        self._queues, self._host = queues, host
        self._moved = RangeSet()
        self._pins: dict[tuple[int, int], cl.Buffer] = {}

    def note_transfer(self, offset: int, size: int) -> None:
        """Afterwards the range lies within one pin or touches none, as a driver may require."""
        start, stop = offset, offset + size
        touched = [each for each in self._pins if each[0] < stop and start < each[1]]
        if touched and touched[0][0] <= start and stop <= touched[0][1]:
            return
        if not touched and (size < _LEAST_PINNED or not self._moved.within(start, stop)):
            self._moved.assign(start, stop, True)
            return
        start -= start % PAGE
        stop = min(stop + -stop % PAGE, len(self._host))
        if touched:
            for transfer in self._queues.pending_transfers():
                self._queues.wait_quietly(transfer)
        for first, last in touched:
            start, stop = min(start, first), max(stop, last)
            del self._pins[first, last]
        if (pinned := try_to_pin(self._queues.context, self._host[start:stop])) is not None:
            self._pins[start, stop] = pinned


class MirroredStorage(BufferStorage):
    """A device buffer and host memory, kept in step by copies."""

    zero_copy = False

    def __init__(self, memory: Memory, queues: Queues, root: cl.Buffer, origin: int = 0) -> None:
        super().__init__(memory, queues, root, origin)
        self.may_pin = not memory.read_only and has_own_memory(queues.device)
        self._pin: cl.Buffer | None = None
        self._bytes_until_pinning = memory.size // _PIN_AFTER_ONE_BYTE_IN
        self._bytes = memory.host.array(0, memory.size).data

    def download(self, offset: int, size: int, after: cl.Event | None) -> cl.Event:
        return self._queues.download(*self._place(offset, size), after)

    def upload(self, offset: int, size: int, after: cl.Event | None) -> cl.Event:
        return self._queues.upload(*self._place(offset, size), after)

    def _place(self, offset: int, size: int) -> tuple[cl.Buffer, int, memoryview]:
        """Get a range ready to be moved. Return its view, its offset there and the host's copy."""
        if self.may_pin:
            self._pin_when_due(size)
        view, lead = self.view_around(offset, size)
        return view, lead, self._bytes[offset : offset + size]

    def _pin_when_due(self, size: int) -> None:
        self._bytes_until_pinning -= size
        if self._bytes_until_pinning <= 0:
            self.may_pin = False
            self._pin = try_to_pin(self._queues.context, self._bytes)

    def release(self) -> None:
        self._queues.drop_finished_transfers()
        self._pin = None
        super().release()
