"""Looks over a `cl_mem` that a caller wants imported."""

import dataclasses
from typing import Any

import pyopencl as cl

from allocator_core.backends.opencl.queues import own_reference
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError
from allocator_core.memory.host import map_anonymous
from allocator_core.memory.storage import Memory

_READ_ONLY = cl.mem_flags.READ_ONLY | cl.mem_flags.HOST_READ_ONLY
_UNREADABLE = cl.mem_flags.WRITE_ONLY | cl.mem_flags.HOST_WRITE_ONLY | cl.mem_flags.HOST_NO_ACCESS


@dataclasses.dataclass
class CallerBuffer:
    """A range of a root buffer. The root is what gets wrapped, as sub-buffers can't be divided."""

    root: cl.Buffer
    offset: int
    size: int
    read_only: bool
    pin: Any
    """Set if it came from `region.cl_buffer`."""
    owners: object
    """The Python objects that keep its host memory, if it has any."""

    @property
    def identity(self) -> int:
        return self.root.int_ptr

    @property
    def root_is_read_only(self) -> bool:
        return bool(self.root.flags & _READ_ONLY)

    def open(self) -> Memory:
        root, size = own_reference(self.root), self.root.size
        staging = map_anonymous(size)
        return Memory(
            MemorySource.Gralloc, root, size, staging, root.release, self.root_is_read_only
        )


def inspect_buffer(buffer: Any, context: cl.Context) -> CallerBuffer:
    if not isinstance(buffer, cl.MemoryObjectHolder) or buffer.type != cl.mem_object_type.BUFFER:
        fault = "it isn't a pyopencl.Buffer"
    elif buffer.context != context:
        fault = "it belongs to another context. Open the backend with queue= of that context"
    elif buffer.flags & _UNREADABLE:
        fault = "its flags keep the host or kernels from reading it"
    else:
        root: Any = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or buffer
        pin = getattr(buffer, "_allocator_core_pin", None)
        read_only = bool((buffer.flags | root.flags) & _READ_ONLY)
        owners = buffer, getattr(buffer, "hostbuf", None)
        return CallerBuffer(own_reference(root), buffer.offset, buffer.size, read_only, pin, owners)
    raise MemoryImportError(f"cannot import this {type(buffer).__name__}: {fault}.")
