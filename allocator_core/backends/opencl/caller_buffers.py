"""Looks over a `cl_mem` that a caller wants imported."""

import ctypes
import dataclasses
from typing import Any

import pyopencl as cl

from allocator_core.access.storage import Memory
from allocator_core.backends.opencl.exports import pin_of
from allocator_core.backends.opencl.queue_watch import is_marked_released
from allocator_core.backends.opencl.queues import own_reference
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError
from allocator_core.system.host import PAGE, libc, map_anonymous

_MS_ASYNC = 1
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
    """Set if it is one of our exports."""
    pin_offset: int
    """Where it starts in the pin's bytes."""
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
        read_only = bool((buffer.flags | root.flags) & _READ_ONLY)
        owners = buffer, getattr(buffer, "hostbuf", None)
        return CallerBuffer(
            own_reference(root), buffer.offset, buffer.size, read_only, *pin_of(buffer), owners
        )
    raise MemoryImportError(f"cannot import this {type(buffer).__name__}: {fault}.")


def _lacks_its_host_memory(buffer: cl.MemoryObjectHolder) -> bool:
    return bool(
        buffer.flags & cl.mem_flags.USE_HOST_PTR
        and buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        and pin_of(buffer)[0] is None
    )


def _is_released(buffer: Any, context: cl.Context) -> bool:
    if not isinstance(buffer, cl.MemoryObject):
        return False
    if is_marked_released(buffer):
        return True
    # One that was released before the first backend opened has no mark. But by `cl_khr_icd` every
    # live object starts with its driver's dispatch table, through which each call would jump.
    if "cl_khr_icd" not in context.devices[0].platform.extensions:
        return False
    table = _first_word(buffer.int_ptr)
    if table == _first_word(context.int_ptr):
        return False
    live = cl.Buffer(context, cl.mem_flags.READ_WRITE, 1)
    return table != _first_word(live.int_ptr)


def _first_word(handle: int) -> int | None:
    if libc.msync(handle - handle % PAGE, 1, _MS_ASYNC):
        return None  # Its page is gone too.
    return ctypes.c_void_p.from_address(handle).value
