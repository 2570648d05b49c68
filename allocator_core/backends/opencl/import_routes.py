"""Chooses how memory that the driver didn't allocate reaches the device.

In order: `cl_arm_import_memory`, `cl_khr_external_memory_dma_buf`, a mapping with `USE_HOST_PTR`,
and last a device buffer that is kept in step by copies.
"""

import functools
from collections.abc import Callable

import pyopencl as cl

from allocator_core.backends.opencl import native_import
from allocator_core.backends.opencl.mirror import MirroredStorage, reserved_buffer
from allocator_core.backends.opencl.queues import Queues, own_reference
from allocator_core.backends.opencl.sharing_probe import Sharing, SharingProbe
from allocator_core.backends.opencl.storage import BufferStorage, MappedStorage, buffer_on_host
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError
from allocator_core.regions.storage import Memory, Storage
from allocator_core.system.host import HostMemory, map_copy_on_write

_READ_ONLY = cl.mem_flags.READ_ONLY | cl.mem_flags.HOST_READ_ONLY


class ImportRoutes:
    def __init__(self, queues: Queues, probe: SharingProbe) -> None:
        self._queues = queues
        self._probe = probe
        self._is_cpu = bool(queues.device.type & cl.device_type.CPU)
        # Arm's driver refuses them on an import before version 1.1.0 of its extension.
        self.takes_copy_commands = "cl_arm_import_memory" not in native_import.extensions(
            queues.device
        )

    @functools.cached_property
    def _driver(self) -> native_import.Driver:
        return native_import.Driver(self._queues)

    def wrap(self, memory: Memory) -> Storage:
        """Take on host memory or a descriptor, from the plugin or from a caller."""
        if memory.protected and not memory.host.address:
            return self._driver.import_protected(memory)
        whole_dma_buf = memory.host.dma_buf is not None and not memory.host.lead
        if whole_dma_buf and (storage := self._driver.import_dma_buf(memory)):
            return storage
        if memory.read_only:
            return self._read_only(memory)
        kind = self._in_place(memory.host)
        if kind is None:
            return self._staged(memory)
        return kind(memory, self._queues, buffer_on_host(self._queues.context, memory))

    def wrap_import(self, memory: Memory, obstacle: str | None) -> Storage:
        try:
            if memory.source == MemorySource.Gralloc:
                return MirroredStorage(memory, self._queues, own_reference(memory.handle))
            if obstacle is not None:
                return self._staged(memory)
            if memory.source == MemorySource.Malloc and (own := self._driver.import_host(memory)):
                return own
            storage = self.wrap(memory)
        except cl.LogicError as error:
            raise MemoryImportError(f"the driver refused this memory ({error}).") from None
        # To a CPU device a buffer is only an address, where a GPU holds on to the pages.
        storage.outlives_memory = storage.outlives_memory or self._is_cpu
        return storage

    def _in_place(self, host: HostMemory) -> type[BufferStorage] | None:
        sharing = self._probe.sharing(host.address, host.size)
        if sharing is Sharing.NONE:
            return None
        return BufferStorage if sharing is Sharing.COHERENT else MappedStorage

    def _staged(self, memory: Memory) -> Storage:
        return MirroredStorage(memory, self._queues, reserved_buffer(self._queues, memory.size))

    def _read_only(self, memory: Memory) -> Storage:
        """Nothing stops a kernel from writing to a `READ_ONLY` buffer, so it needs other pages."""
        is_memfd = memory.source != MemorySource.Malloc and memory.host.dma_buf is None
        # Another kind of device would pin the pages for writing, which makes stale copies of them.
        kind = self._in_place(memory.host) if is_memfd and self._is_cpu else None
        if kind is None:
            return self._staged(memory)
        decoy = map_copy_on_write(memory.handle, memory.size)
        memory.give_back = functools.partial(_both, decoy.close, memory.give_back)
        flags = _READ_ONLY | cl.mem_flags.USE_HOST_PTR
        root = cl.Buffer(self._queues.context, flags, hostbuf=decoy.array(0, memory.size))
        return kind(memory, self._queues, root)


def _both(first: Callable[[], object], second: Callable[[], object]) -> None:
    first()
    second()
