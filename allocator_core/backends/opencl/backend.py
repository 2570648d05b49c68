"""The `opencl` backend."""

import functools
import os
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from allocator_core.access.storage import Memory, Storage
from allocator_core.backends.base import Backend
from allocator_core.backends.opencl import native_import, queue_watch
from allocator_core.backends.opencl.array_transfers import ArrayTransfers
from allocator_core.backends.opencl.caller_buffers import CallerBuffer, inspect_buffer
from allocator_core.backends.opencl.context import ContextControl, is_profiling
from allocator_core.backends.opencl.device_copy import DeviceCopy
from allocator_core.backends.opencl.exports import ArrayAllocator, Exporter
from allocator_core.backends.opencl.import_routes import ImportRoutes
from allocator_core.backends.opencl.kernel import Kernel
from allocator_core.backends.opencl.mirror import MirroredStorage, reserve
from allocator_core.backends.opencl.profiling import Timing
from allocator_core.backends.opencl.queues import own_reference
from allocator_core.backends.opencl.sharing_probe import SharingProbe
from allocator_core.contract import ICustomAllocator, MemorySource
from allocator_core.errors import AllocatorError, MemoryImportError
from allocator_core.pool import handles
from allocator_core.pool.upstream import DEVICE_SOURCES
from allocator_core.regions.region import MemoryRegion
from allocator_core.regions.scratch import Place

_EXHAUSTION_CODES = (*native_import.OUT_OF_MEMORY, cl.status_code.INVALID_BUFFER_SIZE)
_RESTRICTING_FLAGS = (
    cl.mem_flags.READ_ONLY
    | cl.mem_flags.WRITE_ONLY
    | cl.mem_flags.HOST_READ_ONLY
    | cl.mem_flags.HOST_WRITE_ONLY
    | cl.mem_flags.HOST_NO_ACCESS
)


class OpenCLBackend(Backend):
    """Runs on `device` (a `pyopencl.Device`, an index or part of a name), or on `queue`."""

    name = "opencl"
    sources = (
        MemorySource.Malloc
        | MemorySource.DmaBuf
        | MemorySource.DmaBufProtected
        | MemorySource.Gralloc
        | MemorySource.OpaqueFd
    )

    def __init__(
        self,
        allocator: str | ICustomAllocator | None = None,
        *,
        device: cl.Device | int | str | None = None,
        queue: cl.CommandQueue | None = None,
        profiling: bool = False,
        tuning: str = "none",
        tuning_file: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if options.get("protected_mode") and (profiling or tuning != "none"):
            raise ValueError(
                "protected_mode=True can't go with profiling or tuning: timings and scratch "
                "copies would tell about protected memory. Stored tuning values still apply."
            )
        self._control = ContextControl(
            device, queue=queue, profiling=profiling, tuning=tuning, tuning_file=tuning_file
        )
        if options.get("protected_mode") and queue is not None and is_profiling(queue):
            raise ValueError("protected_mode=True can't go with a queue= that has profiling on")
        self._runtime = self._control.runtime
        self._queues, self._programs = self._runtime.queues, self._runtime.programs
        self._queues.main_is_private = queue is None
        if queue is not None:
            queue_watch.notice_existing(self._queues)
        self.context = self._control.context
        """The `pyopencl.Context` of every buffer and queue."""
        self.device = self._control.device
        """The `pyopencl.Device` that was chosen."""
        self.view_alignment = self._queues.view_alignment
        self.alignment = max(self.view_alignment, Backend.alignment)
        self.largest_allocation = self.device.max_mem_alloc_size
        self._routes = ImportRoutes(self._queues, SharingProbe(self._queues, self._programs))
        self._copier = DeviceCopy(self.device, self._programs)
        super().__init__(
            allocator, timeline=self._queues, allocator_context=self.context, **options
        )

    @property
    def queue(self) -> cl.CommandQueue:
        """The in-order queue on which kernels run."""
        self._queues.main_is_private = False
        return self._runtime.queue

    def kernel(self, source: str, name: str) -> Kernel:
        """Build OpenCL C. Raises `KernelError` with the compiler's log."""
        self._pool.prepare()
        return Kernel(self, self._runtime, source, name)

    def add_queue(self, queue: cl.CommandQueue) -> None:
        """Tell the backend of a queue that another library uses. It knows pyopencl's by itself."""
        self._pool.prepare()
        self._queues.add(queue)

    def clear_cache(self) -> None:
        """Drop the built programs. Regions and existing kernels stay valid."""
        self._control.clear_cache()

    def profile(self) -> list[Timing]:
        """Wait for the device, and return the time of each command since the last call."""
        if self._queues.profiler is None:
            raise AllocatorError("nothing was timed: open the backend with profiling=True.")
        self.finish()
        self._queues.finish_transfers()
        return self._queues.profiler.take()

    @functools.cached_property
    def _array_transfers(self) -> ArrayTransfers:
        return ArrayTransfers(self._queues, self._pool.settings.cache_seconds)

    def _trim_array_transfers(self) -> None:
        if "_array_transfers" in vars(self) and not self._pool.orphaned:
            with self._queues.lock:
                self._array_transfers.trim()

    def trim(self) -> None:
        super().trim()
        self._trim_array_transfers()

    def close(self) -> None:
        super().close()
        self._trim_array_transfers()
        self._control.clear_cache()

    def export_cl_buffer(self, region: MemoryRegion, queue: cl.CommandQueue) -> cl.Buffer:
        if queue is not self.queue or not self._queues.shares_buffers:
            self.add_queue(queue)
        return self._exporter.export(region)

    @functools.cached_property
    def _exporter(self) -> Exporter:
        return Exporter(self._manager)

    @functools.cached_property
    def divides_slabs(self) -> bool:  # type: ignore[override]
        # Arm bans a read and a write at once anywhere in one import, so no two regions share one.
        if not self._routes.driver.imports_host_memory:
            return True
        return self.allocator.GetMemorySourceType() in DEVICE_SOURCES

    def _array_allocator(self) -> Callable[[int], cl.Buffer]:
        self.add_queue(self.queue)  # Which also says that the caller has buffers from now on.
        allocate: Callable[[int], MemoryRegion] = self.allocate
        if not self.protected_mode and native_import.imports_lack_transfers(self.device):
            self._routes.stages_plugin_memory = True
            allocate = self._allocate_unimported
        return ArrayAllocator(self, allocate).buffer

    def _allocate_unimported(self, size: int) -> MemoryRegion:
        """Arrays need the driver's transfer commands. The cache may hold imports from before."""
        while (region := self.allocate(size)).size and region.zero_copy:
            region.free()
            self.trim()
        return region

    def pins_memory(self) -> bool:
        return self._routes.pins_memory()

    def wrap(self, memory: Memory) -> Storage:
        if memory.source == MemorySource.Gralloc:
            root, origin = self._root_of(memory)
            if root == memory.handle and not self.device.type & cl.device_type.CPU:
                reserve(self._queues, root)
            return MirroredStorage(memory, self._queues, root, origin)
        return self._routes.wrap(memory)

    def opaque_fd_uuid(self) -> bytes:
        return self._routes.driver.opaque_fd_uuid()

    def wrap_import(self, memory: Memory, obstacle: str | None) -> Storage:
        storage = self._routes.wrap_import(memory, obstacle)
        if isinstance(storage, MirroredStorage) and memory.source == MemorySource.Malloc:
            # It is cached by address. Pinned, it would go on using pages that the caller has freed.
            storage.may_pin = False
        return storage

    def inspect_buffer(self, buffer: Any) -> CallerBuffer:
        self._queues.share_buffers(MemoryImportError)
        return inspect_buffer(buffer, self.context)

    def _root_of(self, memory: Memory) -> tuple[cl.Buffer, int]:
        """Check a plugin's buffer. A sub-buffer can't be divided, so find its root and offset."""
        buffer = memory.handle
        if (
            not isinstance(buffer, cl.MemoryObjectHolder)
            or buffer.type != cl.mem_object_type.BUFFER
        ):
            fault = handles.mismatch(buffer, MemorySource.Gralloc)
        elif buffer.context != self.context:
            fault = "a buffer of another context than the backend's"
        elif buffer.size < memory.size:
            fault = f"a buffer of {buffer.size} bytes where {memory.size} were asked for"
        elif buffer.flags & _RESTRICTING_FLAGS:
            fault = "a buffer that the host or a kernel may not both read and write"
        else:
            root = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or buffer
            return own_reference(root), buffer.offset
        raise self._pool.upstream.bad_handle(fault)

    def is_exhaustion(self, error: BaseException) -> bool:
        if isinstance(error, cl.Error):
            return isinstance(error, cl.MemoryError) or _code(error) in _EXHAUSTION_CODES
        return super().is_exhaustion(error)

    def copy_between_views(
        self, target: Place, source: Place, size: int, baseline: cl.Buffer | None
    ) -> cl.Event:
        queue, wait_for = self._queues.main, self._queues.take_prerequisites()
        event = self._copier.enqueue(queue, target, source, size, baseline, wait_for)
        queue.flush()
        if self._queues.profiler is not None:
            self._queues.profiler.add(event, "copy", nbytes=size)
        return event


def _code(error: cl.Error) -> int | None:
    # One that a plugin made from a plain message has no code.
    return None if not error.args or isinstance(error.args[0], str) else error.code
