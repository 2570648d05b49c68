# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""The holders that keep an allocation in place for an array or an export."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.buffer import PyBuffer_FillInfo

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.regions.allocation import Allocation
    from allocator_core.regions.claims import Claim
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.system.arrays import array_on, make_read_only

    increase: Any = None


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Pin:
    """Keeps an allocation in place. It is an array's base, so it offers no way to let go."""

    if TYPE_CHECKING:
        manager: MemoryManager
        allocation: Allocation
        start: int
        size: int
        writable: bool
        claim: Claim | None  # if set, the bytes are writable only while it is open
        is_device_export: bool
        keep: object
        lease: Any  # as the region's

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __getbuffer__(self, view: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore
        if self.allocation is None:
            raise BufferError("this Pin holds no memory")
        address = self.allocation.segment.address + self.allocation.offset + self.start
        writable = self.writable and (self.claim is None or self.claim.is_open)
        PyBuffer_FillInfo(
            view, self, cython.cast(cython.p_void, address), self.size, not writable, flags
        )

    def _without_view(self) -> Pin:
        """Another on the same bytes, which keeps only the memory."""
        if self.allocation is None:
            raise BufferError("this Pin holds no memory")
        pin = make_pin(self.manager, self.allocation, self.start, self.size)
        pin.writable, pin.lease = False, self.lease
        return pin

    def __dealloc__(self) -> None:
        unpin(self)


def unpin(pin: Pin) -> None:
    """For its finaliser, or for the only user of its array."""
    allocation, pin.allocation = pin.allocation, None  # type: ignore[assignment]
    if allocation is None:
        return
    pool = pin.manager.pool
    pins = increase(cython.address(allocation.pins), -1) - 1
    if pin.is_device_export:
        increase(cython.address(allocation.device_exports), -1)
    if pool.closed and allocation.exposed:
        pool.expect_work()
    if allocation.block:
        pool.release(allocation.block, True, 0, False)
    elif pool.closed and not pins:
        pool.unpinned_after_close()
    pin.manager.drop(allocation)


def make_pin(manager: MemoryManager, allocation: Allocation, start: int, size: int) -> Pin:
    pin = Pin.__new__(Pin)
    allocation.retain()
    increase(cython.address(allocation.pins), 1)
    if allocation.block:
        manager.pool.retain(allocation.block)
    pin.manager = manager
    pin.allocation = allocation
    pin.start = start
    pin.size = size
    pin.writable = True
    return pin


def make_array(pin: Pin, info: Any) -> NDArray[Any]:
    array = array_on(
        pin, pin.allocation.segment.address + pin.allocation.offset + pin.start, pin.size, info
    )
    if not pin.writable:
        make_read_only(array)
    return array
