"""Copies between buffers on the device, also where the driver's own copy command would fail."""

import functools
import struct

import pyopencl as cl

from allocator_core.backends.opencl import native_import
from allocator_core.backends.opencl.programs import Programs
from allocator_core.backends.opencl.pyopencl_internals import kernel_of, set_argument

# Offsets are within a view's alignment. The embedded profile needn't have 64-bit integers.
_SOURCE = """
kernel void copy_changes(global uchar *target, uint target_offset, global const uchar *source,
                         uint source_offset, global const uchar *baseline) {
    size_t index = get_global_id(0);
    uchar value = source[source_offset + index];
    if (!baseline || value != baseline[index]) target[target_offset + index] = value;
}
"""
_OFFSET = struct.Struct("I")


class DeviceCopy:
    """For one thread at a time."""

    def __init__(self, device: cl.Device, programs: Programs) -> None:
        self._programs = programs
        self._has_command = not native_import.imports_lack_transfers(device)

    def enqueue(
        self,
        queue: cl.CommandQueue,
        target: tuple[cl.Buffer, int],
        source: tuple[cl.Buffer, int],
        size: int,
        baseline: cl.Buffer | None = None,
        wait_for: list[cl.Event] | None = None,
    ) -> cl.Event:
        """Each place is a buffer and an offset. With a `baseline`, copy only what differs."""
        if baseline is None and self._has_command:
            offsets = {"dst_offset": target[1], "src_offset": source[1]}
            event: cl.Event = cl.enqueue_copy(
                queue, target[0], source[0], byte_count=size, wait_for=wait_for, **offsets
            )
            return event
        arguments = target[0], _OFFSET.pack(target[1]), source[0], _OFFSET.pack(source[1])
        for index, argument in enumerate([*arguments, baseline]):
            set_argument(self._kernel, index, argument)
        return cl.enqueue_nd_range_kernel(queue, self._kernel, (size,), None, wait_for=wait_for)

    @functools.cached_property
    def _kernel(self) -> cl.Kernel:
        return kernel_of(self._programs.build(_SOURCE), "copy_changes")
