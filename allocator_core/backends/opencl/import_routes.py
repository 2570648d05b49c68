"""Chooses how memory that the driver didn't allocate reaches the device.

In order: `cl_arm_import_memory`, `cl_khr_external_memory_dma_buf`, a mapping with `USE_HOST_PTR`,
and last a device buffer that is kept in step by copies.
"""

import functools
from collections.abc import Callable

import pyopencl as cl

from allocator_core.access.storage import Memory, Storage
from allocator_core.backends.opencl import native_import
from allocator_core.backends.opencl.mirror import MirroredStorage, reserved_buffer
from allocator_core.backends.opencl.opaque import OpaqueStorage
from allocator_core.backends.opencl.queues import Queues, own_reference
from allocator_core.backends.opencl.sharing_probe import Sharing, SharingProbe
from allocator_core.backends.opencl.storage import BufferStorage, MappedStorage, buffer_on_host
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError
from allocator_core.system.address_space import MappedFile
from allocator_core.system.backing import Backing, backing_at, backing_of
from allocator_core.system.host import map_copy_on_write

_READ_ONLY = cl.mem_flags.READ_ONLY | cl.mem_flags.HOST_READ_ONLY


class ImportRoutes:
    def __init__(self, queues: Queues, probe: SharingProbe) -> None:
        self._queues = queues
        self._probe = probe
        self.driver = native_import.Driver(queues)
        self.stages_plugin_memory = False

    def pins_memory(self) -> bool:
        """To a CPU device that works in place, a buffer is only an address. Others hold pages."""
        if self.driver.imports_host_memory or not self._probe.is_cpu:
            return True
        return self._probe.sharing(Backing.ANONYMOUS) is Sharing.NONE

    def wrap(self, memory: Memory) -> Storage:
        """Take on the plugin's host memory or descriptor."""
        if memory.source == MemorySource.OpaqueFd:
            root = self.driver.import_opaque(memory)
            return OpaqueStorage(memory, self._queues, root, self.driver)
        return self._staged(memory) if self.stages_plugin_memory else self._first_route(memory)

    def _first_route(self, memory: Memory) -> Storage:
        if memory.protected and not memory.host.address:
            return self.driver.import_protected(memory)
        backing = self._backing(memory)
        if storage := self._native(memory, backing):
            return storage
        if memory.read_only:
            return self._read_only(memory, backing)
        kind = self._in_place(memory, backing)
        if kind is None:
            return self._staged(memory)
        return kind(memory, self._queues, buffer_on_host(self._queues.context, memory))

    def wrap_import(self, memory: Memory, obstacle: str | None) -> Storage:
        try:
            if memory.source == MemorySource.Gralloc:
                return MirroredStorage(memory, self._queues, own_reference(memory.handle))
            if obstacle is not None:
                return self._staged(memory)
            storage = self._first_route(memory)
        except cl.LogicError as error:
            raise MemoryImportError(f"the driver refused this memory ({error}).") from None
        if self._probe.is_cpu and not storage.native:
            storage.outlives_memory = True
        return storage

    def _backing(self, memory: Memory) -> Backing:
        if memory.host.dma_buf is not None:
            return Backing.DMA_BUF
        if memory.source != MemorySource.Malloc:
            return backing_of(memory.handle)
        # Before Linux 6.11, looking an address up takes longer than all the rest of an import.
        if self._ignores_backing and not isinstance(memory.host, MappedFile):
            return Backing.ANONYMOUS
        return backing_at(memory.host.address, memory.size)

    @functools.cached_property
    def _ignores_backing(self) -> bool:
        """Whether the device copies everything, or is a CPU that takes a file's pages as any."""
        if self.driver.imports_host_memory:
            return False
        anonymous = self._probe.sharing(Backing.ANONYMOUS)
        return anonymous is Sharing.NONE or (
            self._probe.is_cpu and self._probe.sharing(Backing.SHARED_MEMORY) is anonymous
        )

    def _native(self, memory: Memory, backing: Backing) -> Storage | None:
        if backing is Backing.DMA_BUF:
            is_whole_descriptor = memory.source != MemorySource.Malloc and not memory.host.lead
            return self.driver.import_dma_buf(memory) if is_whole_descriptor else None
        # Arm leaves a host import of a dma-buf's pages undefined, and any file may hide those.
        return None if backing is Backing.FILE else self.driver.import_host(memory)

    def _in_place(self, memory: Memory, backing: Backing) -> type[BufferStorage] | None:
        sharing = self._probe.sharing(backing, memory.host.address, memory.size)
        if sharing is Sharing.NONE:
            return None
        return BufferStorage if sharing is Sharing.COHERENT else MappedStorage

    def _staged(self, memory: Memory) -> Storage:
        return MirroredStorage(memory, self._queues, reserved_buffer(self._queues, memory.size))

    def _read_only(self, memory: Memory, backing: Backing) -> Storage:
        """Nothing stops a command from writing to a `READ_ONLY` buffer, and the pages may fault."""
        # Another kind of device would pin the pages for writing, which fails or makes stale copies.
        kind = self._in_place(memory, backing) if self._probe.is_cpu else None
        if kind is None:
            return self._staged(memory)
        pages = memory.host
        if memory.source != MemorySource.Malloc and backing is Backing.SHARED_MEMORY:
            pages = map_copy_on_write(memory.handle, memory.size)
            memory.give_back = functools.partial(_both, pages.close, memory.give_back)
        flags = _READ_ONLY | cl.mem_flags.USE_HOST_PTR
        root = cl.Buffer(self._queues.context, flags, hostbuf=pages.array(0, memory.size))
        storage = kind(memory, self._queues, root)
        storage.faults_on_write = pages is memory.host
        storage.private_pages = None if pages is memory.host else pages
        return storage


def _both(first: Callable[[], object], second: Callable[[], object]) -> None:
    first()
    second()
