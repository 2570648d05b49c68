"""Finds out whether a device works on host memory in place. `USE_HOST_PTR` doesn't promise it."""

import enum
import mmap

import numpy as np
import pyopencl as cl

from allocator_core.backends.opencl.programs import Programs
from allocator_core.backends.opencl.queues import Queues
from allocator_core.system.host import PAGE

_SOURCE = """
kernel void probe(global ulong *words) {
    words[1] = words[0] + 1;
    words[2] = (ulong)words;
}
"""
_CACHE_LINE = 64


class Sharing(enum.Enum):
    NONE = enum.auto()
    """The device works on a copy."""
    MAPPED = enum.auto()
    """The same bytes, which the specification lets the host touch only while they are mapped."""
    COHERENT = enum.auto()
    """The same address, on a CPU with fine-grained system SVM: waiting for an event is enough."""


_found: dict[tuple[cl.Device, int, bool], Sharing] = {}


class SharingProbe:
    """Tries scratch memory placed like the real thing, as drivers decide by alignment and size."""

    def __init__(self, queues: Queues, programs: Programs) -> None:
        self._queues = queues
        self._programs = programs

    def sharing(self, address: int, size: int) -> Sharing:
        key = self._queues.device, min(address & -address, PAGE), size % _CACHE_LINE == 0
        if key not in _found:
            _found[key] = self._try(*key[1:])
        return _found[key]

    def _try(self, alignment: int, whole_lines: bool) -> Sharing:
        queue = self._queues.ready
        kernel = cl.Kernel(self._programs.build(_SOURCE), "probe")
        # The buffer keeps this mapped for as long as the driver knows it, whatever is raised.
        scratch = np.frombuffer(mmap.mmap(-1, 2 * PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
        try:
            memory = scratch[alignment % PAGE :][: PAGE if whole_lines else PAGE - 8]
            words = memory.view(np.uint64)
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            buffer = cl.Buffer(self._queues.context, flags, hostbuf=memory)
            kernel.set_arg(0, buffer)
            # A driver that copies at first use passes one round.
            shared = True
            for value in (1, 5):
                words[0] = value
                cl.enqueue_nd_range_kernel(queue, kernel, (1,), None).wait()
                shared = shared and words[1] == value + 1
            same_address = words[2] == memory.ctypes.data
        finally:
            queue.finish()
        if not shared:
            return Sharing.NONE
        return Sharing.COHERENT if same_address and self._cpu_with_svm() else Sharing.MAPPED

    def _cpu_with_svm(self) -> bool:
        device = self._queues.device
        try:
            capabilities = device.svm_capabilities
        except cl.Error:  # OpenCL 1.2 has no such query.
            return False
        system = cl.device_svm_capabilities.FINE_GRAIN_SYSTEM
        return bool(device.type & cl.device_type.CPU and capabilities & system)
