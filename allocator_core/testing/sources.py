"""All that the rules know about each `MemorySource`: how to check, touch and exhaust its memory."""

import ctypes
import mmap
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator_core.contract import Handle, MemorySource
from allocator_core.errors import format_bytes
from allocator_core.pool.memory import OPAQUE_GRANULE
from allocator_core.system import machine
from allocator_core.system.address_space import writable_bytes
from allocator_core.system.host import PAGE
from allocator_core.testing import process
from allocator_core.testing.process import Limit
from allocator_core.testing.verdict import Violation

MIB = 1 << 20


class Shortage(NamedTuple):
    """Requests that, one after another and under `limits`, should soon be refused."""

    sizes: Iterable[int]
    limits: list[Limit]


class Opaque:
    """A descriptor whose memory the host can't map. The other kinds start from this too."""

    granule = 1

    def request(self, size: int) -> int:
        """What a backend would ask the allocator for."""
        return size + -size % self.granule

    def verify(self, handle: Handle, size: int) -> None:
        """Raise `Violation` unless `size` bytes lie behind `handle`. Touches none of them."""
        self._status(handle)

    def address(self, handle: Handle) -> int | None:
        """Where the handle itself says that the memory is."""
        return None

    def touch(self, handle: Handle, offset: int, size: int) -> None:
        """Write to a part of the memory, so that it takes real pages."""

    def shortage(self) -> Shortage:
        return Shortage([PAGE] * 16, [process.descriptors_left(4)])

    def guard(self, size: int) -> list[Limit] | None:
        """Limits under which asking for a huge `size` does no harm. None if there are none."""
        return []

    def _status(self, handle: Handle) -> os.stat_result:
        try:
            return os.fstat(handle)
        except (OSError, TypeError, OverflowError):
            raise Violation(f"allocate returned {handle!r}, which is no open descriptor") from None


class Exported(Opaque):
    granule = OPAQUE_GRANULE


class Protected(Opaque):
    def verify(self, handle: Handle, size: int) -> None:
        _require_size(self._status(handle).st_size, size)

    def guard(self, size: int) -> list[Limit] | None:
        # No limit holds back a dma-heap.
        return [process.files_of_at_most(size // 2)] if _has_room_for(size) else None


class Descriptor(Protected):
    def touch(self, handle: Handle, offset: int, size: int) -> None:
        with mmap.mmap(handle, offset + size) as pages:
            pages[offset:] = b"\1" * size


class Host(Opaque):
    def verify(self, handle: Handle, size: int) -> None:
        if not isinstance(handle, int):
            _require_size(_bytes_of(handle).size, size)
        address = self.address(handle)
        if not 0 < address < 1 << 63:
            raise Violation(f"allocate returned {address:#x}, a null or impossible address")
        if (there := writable_bytes(address)) < size:
            raise Violation(
                f"allocate returned {address:#x} for {size} bytes, and only {there} bytes of "
                "writable memory lie there"
            )

    def address(self, handle: Handle) -> int:
        return handle if isinstance(handle, int) else int(_bytes_of(handle).ctypes.data)

    def view(self, handle: Handle, size: int) -> NDArray[np.uint8]:
        """Unlike an export of the handle, this doesn't stop the allocator from closing it."""
        return _bytes_of((ctypes.c_char * size).from_address(self.address(handle)))

    def touch(self, handle: Handle, offset: int, size: int) -> None:
        ctypes.memset(self.address(handle) + offset, 1, size)

    def shortage(self) -> Shortage:
        # Growing sizes reach the end of any arena, which no limit on addresses holds back.
        sizes = [1 << power for power in range(16, 32) for _ in range(4)]
        return Shortage(sizes, [process.addresses_left(256 * MIB)])

    def guard(self, size: int) -> list[Limit] | None:
        # A file in /dev/shm may take its pages before it is mapped.
        files = [] if _has_room_for(size) else [process.files_of_at_most(size // 2)]
        return [process.addresses_left(256 * MIB), *files]


class OpenCLBuffer(Opaque):
    def verify(self, handle: Handle, size: int) -> None:
        import pyopencl as cl

        if not isinstance(handle, cl.MemoryObjectHolder):
            raise Violation(f"allocate returned {handle!r}, which is no pyopencl.Buffer")
        _require_size(handle.size, size)

    def touch(self, handle: Handle, offset: int, size: int) -> None:
        import pyopencl as cl

        with cl.CommandQueue(handle.context) as queue:
            cl.enqueue_copy(queue, handle, np.ones(size, np.uint8), dst_offset=offset)

    def shortage(self) -> Shortage:
        # A driver refuses at once what is over its largest allocation.
        return Shortage([1 << 50], [])


def kind_of(source: MemorySource) -> Opaque:
    kinds = {
        MemorySource.Malloc: Host,
        MemorySource.DmaBuf: Descriptor,
        MemorySource.DmaBufProtected: Protected,
        MemorySource.Gralloc: OpenCLBuffer,
        MemorySource.OpaqueFd: Exported,
    }
    return kinds[source]()


def _bytes_of(handle: Handle) -> NDArray[np.uint8]:
    try:
        array: NDArray[np.uint8] = np.frombuffer(handle, np.uint8)
    except (TypeError, ValueError, BufferError):
        raise Violation(f"allocate returned {handle!r}, neither an address nor a buffer") from None
    return array


def _require_size(actual: int, size: int) -> None:
    if actual < size:
        raise Violation(
            f"allocate returned {actual} bytes where {size} were asked for ({format_bytes(size)})"
        )


def _has_room_for(size: int) -> bool:
    return machine.available_memory(pinned=True) > size + size // 2
