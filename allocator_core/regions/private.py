# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Read-only memory for a library that would write to it all the same."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
import numpy as np

from allocator_core.contract import MemorySource
from allocator_core.system import host

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.regions.coherence import count_copy
    from allocator_core.regions.pins import Pin
    from allocator_core.system.arrays import array_on


@cython.no_gc
@cython.cclass
class PrivatePages:
    """A copy-on-write mapping. Its unwritten pages are the file's, so it holds the view of them."""

    if TYPE_CHECKING:
        memory: host.HostMemory | None
        view: NDArray[Any]

    def __dealloc__(self) -> None:
        if self.memory is not None:
            self.memory._release()  # type: ignore[misc]


def private_array(view: Any, may_copy: bool) -> NDArray[Any]:
    """The elements of a read-only view, in an array whose writes nobody else sees."""
    if not view.size:
        return view.copy()  # type: ignore[no-any-return]
    owner = view.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, Pin):  # a copy, which its user made read-only
        return view  # type: ignore[no-any-return]
    pin = owner
    with pin.manager.timeline.lock:
        memory = pin.allocation.segment.storage.memory
        # An exporter of dma-bufs may refuse a private mapping, or crash whoever writes to one.
        if memory.source == MemorySource.DmaBuf and host.is_shared_memory(memory.handle):
            start = pin.allocation.offset + pin.start - memory.host.lead
            pages = PrivatePages.__new__(PrivatePages)
            pages.view = view
            pages.memory = host.map_copy_on_write(memory.handle, start + pin.size)
            stored = array_on(pages, pages.memory.address + start, pin.size, None)
            first = pin.allocation.segment.address + pin.allocation.offset + pin.start
            offset = view.__array_interface__["data"][0] - first
            return np.ndarray(view.shape, view.dtype, stored, offset, view.strides)
        if not may_copy:
            raise BufferError(
                "this memory is read-only, which not every DLPack consumer respects, and it has "
                "no memfd to map privately. Allow a copy, or take np.asarray() of it."
            )
        count_copy(pin.manager, view.nbytes, "of read-only memory for a DLPack consumer")
    return view.copy()  # type: ignore[no-any-return]
