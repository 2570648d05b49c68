"""Finds out whether a device works on host memory in place. `USE_HOST_PTR` doesn't promise it.

Drivers decide by alignment, by size and by the kind of pages. Intel's copies what isn't whole
cache lines. AMD's kernel driver takes only anonymous pages, and rusticl then copies the others,
once and with no error. So a verdict holds only for memory like that which was tried.
"""

import enum
import mmap
import os
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from allocator_core.backends.opencl.programs import Programs
from allocator_core.backends.opencl.pyopencl_internals import kernel_of
from allocator_core.backends.opencl.queues import Queues
from allocator_core.system import memfd
from allocator_core.system.backing import Backing
from allocator_core.system.host import PAGE, HostMemory

# The embedded profile needn't have 64-bit integers, and `size_t` may be 32 bits wide.
_SOURCE = """
kernel void probe(global const uint *memory, global uint *report) {
    size_t address = (size_t)memory;
    report[1] = report[0] + 1;
    report[2] = (uint)address;
    report[3] = (uint)(address >> 16 >> 16);
}
"""
_CACHE_LINE = 64
_FLAGS = cl.mem_flags


class Sharing(enum.Enum):
    NONE = enum.auto()
    """The device works on a copy, or there is no telling."""
    MAPPED = enum.auto()
    """The same bytes, which the specification lets the host touch only while they are mapped."""
    COHERENT = enum.auto()
    """The same address, on a CPU with fine-grained system SVM: waiting for an event is enough."""


_found: dict[tuple[cl.Device, Backing, int, bool], Sharing] = {}


class SharingProbe:
    def __init__(self, queues: Queues, programs: Programs) -> None:
        self._queues = queues
        self._programs = programs
        self.is_cpu = bool(queues.device.type & cl.device_type.CPU)

    def sharing(self, backing: Backing, address: int = PAGE, size: int = PAGE) -> Sharing:
        """The verdict for memory like this. For a file or a dma-buf, the range must be real."""
        alignment, whole_lines = min(address & -address, PAGE), size % _CACHE_LINE == 0
        key = self._queues.device, backing, alignment, whole_lines
        if key not in _found:
            try:
                if backing in (Backing.ANONYMOUS, Backing.SHARED_MEMORY):
                    scratch = _scratch(backing)[alignment % PAGE :]
                    _found[key] = self._try_scratch(scratch[: PAGE if whole_lines else PAGE - 8])
                else:
                    _found[key] = self._try_unwritten(HostMemory(address, size).array(0, size))
            except cl.LogicError:  # It refuses such memory outright.
                _found[key] = Sharing.NONE
            finally:
                self._queues.ready.finish()
        return _found[key]

    def _try_scratch(self, memory: NDArray[np.uint8]) -> Sharing:
        words = memory.view(np.uint32)
        buffer = self._buffer(memory, _FLAGS.READ_WRITE | _FLAGS.USE_HOST_PTR)
        # A driver that copies at first use passes one round.
        for value in (1, 5):
            words[0] = value
            self._run(buffer, buffer)
            if words[1] != value + 1:
                return Sharing.NONE
        is_coherent = _address(words) == memory.ctypes.data and self._is_cpu_with_svm()
        return Sharing.COHERENT if is_coherent else Sharing.MAPPED

    def _try_unwritten(self, memory: NDArray[np.uint8]) -> Sharing:
        """Files and dma-bufs have no scratch of their kind, and their bytes aren't ours to write.

        A kernel that is given the host's own address proves it too, but only on a CPU: any other
        device has addresses of its own.
        """
        if not self.is_cpu:
            return Sharing.NONE
        words = np.zeros(4, np.uint32)
        report = self._buffer(words, _FLAGS.READ_WRITE | _FLAGS.COPY_HOST_PTR)
        self._run(self._buffer(memory, _FLAGS.READ_ONLY | _FLAGS.USE_HOST_PTR), report)
        cl.enqueue_copy(self._queues.ready, words, report)
        if _address(words) != memory.ctypes.data:
            return Sharing.NONE
        return Sharing.COHERENT if self._is_cpu_with_svm() else Sharing.MAPPED

    def _buffer(self, memory: NDArray[Any], flags: int) -> cl.Buffer:
        return cl.Buffer(self._queues.context, flags, hostbuf=memory)

    def _run(self, memory: cl.Buffer, report: cl.Buffer) -> None:
        kernel = kernel_of(self._programs.build(_SOURCE), "probe")
        kernel.set_arg(0, memory)
        kernel.set_arg(1, report)
        cl.enqueue_nd_range_kernel(self._queues.ready, kernel, (1,), None).wait()

    def _is_cpu_with_svm(self) -> bool:
        device = self._queues.device
        if not self.is_cpu or device.version.startswith("OpenCL 1."):  # which has no such query
            return False
        return bool(device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_SYSTEM)


def _scratch(backing: Backing) -> NDArray[np.uint8]:
    if backing is Backing.ANONYMOUS:
        return np.frombuffer(mmap.mmap(-1, 2 * PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    descriptor = memfd.empty_memfd()
    try:
        os.ftruncate(descriptor, 2 * PAGE)
        return np.frombuffer(mmap.mmap(descriptor, 2 * PAGE), np.uint8)
    finally:
        os.close(descriptor)


def _address(report: NDArray[np.uint32]) -> int:
    return int(report[2]) | int(report[3]) << 32
