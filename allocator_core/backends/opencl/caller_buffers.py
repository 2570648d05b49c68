"""Looks over a `cl_mem` that a caller wants imported."""

import dataclasses
import os
import struct
from typing import Any

import pyopencl as cl

from allocator_core.backends.opencl.queues import own_reference
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError
from allocator_core.regions.storage import Memory
from allocator_core.system.host import map_anonymous

_READ_ONLY = cl.mem_flags.READ_ONLY | cl.mem_flags.HOST_READ_ONLY
_UNREADABLE = cl.mem_flags.WRITE_ONLY | cl.mem_flags.HOST_WRITE_ONLY | cl.mem_flags.HOST_NO_ACCESS
_INSTANCE = struct.Struct("i")  # the offset of the C++ object, or of its address
_MEMORY_OBJECT = struct.Struct("P?P")  # its virtual table, whether it is valid, and its handle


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
    if _is_released(buffer, context):
        fault = "it has been released"
    elif not isinstance(buffer, cl.MemoryObjectHolder) or buffer.type != cl.mem_object_type.BUFFER:
        fault = "it isn't a pyopencl.Buffer"
    elif buffer.context != context:
        fault = "it belongs to another context. Open the backend with queue= of that context"
    elif buffer.flags & _UNREADABLE:
        fault = "its flags keep the host or kernels from reading it"
    elif _lacks_its_host_memory(buffer):
        fault = (
            "it is a sub-buffer, which doesn't keep the host memory under it alive. "
            "Import its parent, with offset= and size="
        )
    else:
        root: Any = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or buffer
        pin = getattr(buffer, "_allocator_core_pin", None)
        read_only = bool((buffer.flags | root.flags) & _READ_ONLY)
        owners = buffer, getattr(buffer, "hostbuf", None)
        return CallerBuffer(own_reference(root), buffer.offset, buffer.size, read_only, pin, owners)
    raise MemoryImportError(f"cannot import this {type(buffer).__name__}: {fault}.")


def _lacks_its_host_memory(buffer: cl.MemoryObjectHolder) -> bool:
    return bool(
        buffer.flags & cl.mem_flags.USE_HOST_PTR
        and buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        and not hasattr(buffer, "_allocator_core_pin")
    )


def _is_released(buffer: Any, context: cl.Context) -> bool:
    """pyopencl keeps this to itself, and any question to the driver would use a dangling handle."""
    if not isinstance(buffer, cl.MemoryObject) or not _looks_released(buffer):
        return False
    # Under another layout, live buffers could look so too.
    return not _looks_released(cl.Buffer(context, cl.mem_flags.READ_WRITE, 1))


def _looks_released(buffer: cl.MemoryObject) -> bool:
    """Reads through the kernel, so that a wrong guess about the layout can't crash."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:

            def read(layout: struct.Struct, address: int) -> tuple[Any, ...]:
                return layout.unpack(os.pread(memory.fileno(), layout.size, address))

            (offset,) = read(_INSTANCE, id(buffer) + object.__basicsize__)
            pointer, is_valid, handle = read(_MEMORY_OBJECT, id(buffer) + offset)
            if handle != buffer.int_ptr:
                _, is_valid, handle = read(_MEMORY_OBJECT, pointer)
    except (OSError, OverflowError, struct.error):
        return False
    return bool(handle == buffer.int_ptr and not is_valid)
