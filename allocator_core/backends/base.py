"""What every backend shares: its allocator, its pool, and the safety of its commands."""

import functools
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from numpy.typing import DTypeLike

from allocator_core import registry
from allocator_core.access.storage import Memory, Storage
from allocator_core.contract import ICustomAllocator, MemorySource
from allocator_core.errors import (
    AllocatorError,
    BackendUnavailableError,
    MemoryImportError,
    PluginError,
)
from allocator_core.imports.cache import ImportCache
from allocator_core.imports.importing import Importer
from allocator_core.imports.notices import Notices
from allocator_core.ordering.timeline import Event, Timeline
from allocator_core.planning import DEFAULT_TIME_LIMIT
from allocator_core.pool import upstream
from allocator_core.pool.pool import Pool
from allocator_core.pool.settings import CACHE_SECONDS, HOST_ALIGNMENT, Settings
from allocator_core.regions import dlpack, launch
from allocator_core.regions.manager import MemoryManager
from allocator_core.regions.region import MemoryRegion
from allocator_core.regions.scratch import Place
from allocator_core.system.interrupts import Finaliser
from allocator_core.system.providers import provider
from allocator_core.tensors.geometry import ShapeLike
from allocator_core.tensors.info import DataType, TensorInfo, info_from
from allocator_core.tensors.tensor import Tensor

if TYPE_CHECKING:
    from allocator_core.backends.cuda.arrays import CudaArrays
    from allocator_core.planning.planner import Plan, Strategy
    from allocator_core.tensors.group import MemoryGroup

opening_hooks: list[Callable[["Backend"], object]] = []
"""Each hears of every new backend."""


class Stats(NamedTuple):
    """A backend's figures at one moment."""

    live_bytes: int
    """In regions, as requested, with freed ones that an array or an export still holds."""
    peak_bytes: int
    """The most that `live_bytes` has been."""
    reserved_bytes: int
    """Held from the plugin, in use or cached. Pages that it has purged don't count."""
    peak_reserved_bytes: int
    """The most that `reserved_bytes` has been."""
    live_regions: int
    """A region and its subregions count as one."""
    upstream_allocations: int
    """How many handles the plugin has returned so far."""
    copied_bytes: int
    """Every byte that was staged or transferred so far."""


class Backend(Importer):
    """Loads an allocator and turns its memory into regions that one device can use.

    A subclass sets `name` and `sources`, and overrides `wrap` unless its device is the host. If
    its commands are asynchronous it passes a `Timeline`. Its kernels go through `submit`.
    """

    name: ClassVar[str]
    """Which backend this is, such as `"opencl"`."""
    sources: ClassVar[MemorySource]
    """The kinds of handle that `wrap` takes."""
    default_allocator: ClassVar[str] = "aligned_malloc"
    """The allocator that is loaded when neither the caller nor the environment names one."""
    alignment = HOST_ALIGNMENT
    """What every region is aligned to: a power of two, at most a page."""
    view_alignment = 1
    """What the offset of a `Storage.make_view` must be a multiple of; at most `alignment`."""
    word_size = 1
    """The fewest bytes that a kernel can write. A view must reach to the end of its last word."""
    largest_allocation: int | None = None
    """The device's bound on one allocation, if it has one."""
    divides_slabs = True
    """If false, every region gets an allocation of the plugin to itself. Those are still reused."""
    _array_transfers: Any = None  # for `regions.array_transfers`, where the backend has such a way

    def __init__(
        self,
        allocator: str | ICustomAllocator | None = None,
        *,
        allocator_options: Mapping[str, object] | None = None,
        limit: int | None = None,
        cache_limit: int | None = None,
        cache_seconds: float | None = CACHE_SECONDS,
        pool: bool = True,
        require_zero_copy: bool = False,
        debug: bool = False,
        protected_mode: bool = False,
        timeline: Timeline | None = None,
        allocator_context: object | None = None,
    ) -> None:
        if getattr(self, "_pool", None) is not None:
            raise TypeError("this backend was opened before. Open another.")
        named, instance = registry.resolve_allocator(
            allocator, allocator_options, allocator_context, self.default_allocator
        )
        self.allocator_name = named
        """The name that the allocator was loaded by, or else that of its class."""
        self.allocator = instance
        """The `ICustomAllocator` in use."""
        plugin = upstream.Upstream(self.allocator, self.allocator_name)
        self.protected_mode = bool(protected_mode)
        """Whether everything that it allocates is protected."""
        if self.protected_mode != (plugin.source == MemorySource.DmaBufProtected):
            raise BackendUnavailableError(
                "protected_mode=True and a DmaBufProtected allocator go together, but "
                f"protected_mode is {self.protected_mode} and allocator {self.allocator_name!r} "
                f"gives {plugin.source.name} memory."
            )
        if plugin.source not in self.sources:
            raise BackendUnavailableError(
                f"the {self.name} backend takes {self.sources.name} memory, and allocator "
                f"{self.allocator_name!r} gives {plugin.source.name}. Choose another of either."
            )
        if plugin.source == MemorySource.OpaqueFd:
            self._require_same_gpu()
        guarded = bool(debug) and not self.protected_mode
        settings = Settings(
            plugin,
            self.alignment,
            limit=limit,
            cache_limit=cache_limit,
            cache_seconds=cache_seconds,
            pool=pool,
            guarded=guarded,
            divides_slabs=self.divides_slabs,
            largest_allocation=self.largest_allocation,
        )
        plugin.has_margins = guarded and settings.by_descriptor
        timeline = timeline or Timeline()
        self._pool = Pool(plugin, timeline, settings)
        manager = MemoryManager(
            self._pool, timeline, self.view_alignment, self.word_size, require_zero_copy
        )
        manager.imports = ImportCache(manager)
        if guarded:
            self._pool.attach(provider("guards").Guards(manager))
        self._manager = manager
        for hook in opening_hooks[:]:
            hook(self)

    def _require_same_gpu(self) -> None:
        ours, theirs = self.opaque_fd_uuid(), self.allocator.device_uuid
        if theirs is None:
            return
        if not isinstance(theirs, bytes) or len(theirs) != len(ours):
            raise PluginError(
                f"device_uuid of {self.allocator_name!r} must be 16 bytes or None, not {theirs!r}."
            )
        if theirs != ours:
            raise BackendUnavailableError(
                f"allocator {self.allocator_name!r} gives memory of GPU {theirs.hex()}, and the "
                f"{self.name} backend runs on {ours.hex()}. Choose the same device for both."
            )

    def tensor(
        self,
        shape: ShapeLike | TensorInfo,
        dtype: DataType | DTypeLike | None = None,
        *,
        import_flags: MemorySource | None = None,
    ) -> Tensor:
        """A tensor with unspecified contents, from a shape and a type or from a `TensorInfo`.

        With `import_flags` it has no memory until it imports some, from one of those sources.
        """
        info = info_from(shape, dtype)
        if import_flags is not None:
            return Tensor._without_memory(info, self, import_flags)
        return Tensor(info, self.allocate(info.nbytes))

    def memory_group(
        self, strategy: "Strategy" = "greedy", *, time_limit: float = DEFAULT_TIME_LIMIT
    ) -> "MemoryGroup[Plan]":
        """A group in which tensors with separate lifetimes share bytes. See `plan_offsets`."""
        from allocator_core.planning.planner import Planner
        from allocator_core.tensors.group import MemoryGroup

        planner = Planner(self.alignment, strategy, time_limit)
        return MemoryGroup(self.allocate, planner, self._pool.lock)

    def kernel(self, source: Any, name: str) -> Callable[..., None]:
        """A callable `kernel(global_size, *args, local_size=None)`, the size in work items.

        `source` is text in the backend's language. The host backend also takes a function.
        """
        raise NotImplementedError(f"the {self.name} backend runs no kernels")

    def stats(self) -> Stats:
        """The figures as they are now. It also works after `close`."""
        self._pool.catch_up()
        figures = self._pool.figures()
        return Stats(
            figures["live_bytes"],
            figures["peak_bytes"],
            figures["reserved_bytes"],
            figures["peak_reserved_bytes"],
            figures["live_blocks"],
            self._pool.upstream.allocations,
            self._manager.copies.total,
        )

    def finish(self) -> None:
        """Wait for every command on every known queue. Raises `KernelError` if one failed."""
        self._pool.prepare()
        self._manager.timeline.finish()
        self._pool.check_everything()
        self._pool.catch_up()

    def trim(self) -> None:
        """Give cached memory back to the plugin, waiting for the commands that still use it."""
        self._pool.trim()

    def close(self) -> None:
        """Wait for the device, free every region and end. Harmless twice.

        Memory that an array or an exported buffer still holds goes back when the last one does.
        """
        try:
            self._pool.check_everything()
        finally:
            try:
                self._pool.close()
                self._pool.release_unpinned()
            except BaseException:
                if self._pool.closed:  # After Ctrl-C, the background thread does the waiting.
                    self._pool.release_unpinned(from_finaliser=True)
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    @Finaliser
    def __del__(self) -> None:
        # Regions refer to their backend, so this runs only once the last of them is gone.
        pool: Pool | None = self._pool
        if pool is not None and not pool.closed:
            pool.close()
            pool.release_unpinned(from_finaliser=True)

    def __reduce__(self) -> Any:
        raise TypeError("a Backend can't be pickled or copied: open one in the other process")

    def __repr__(self) -> str:
        return f"<{self.name} backend on {self.allocator_name!r}>"

    def submit(
        self,
        command: Callable[[list[Any]], Event | None],
        regions: list[MemoryRegion],
        writes: list[bool],
    ) -> None:
        """For subclasses: run one command on `regions`, of which it may write those in `writes`.

        `command` gets each region's `Storage.view` (None if it is empty). It enqueues the work
        after `timeline.take_prerequisites()` and returns its event, or does it and returns None.
        """
        launch.submit(self, command, regions, writes)

    def wrap(self, memory: Memory) -> Storage:
        """For subclasses: take on memory from the plugin. The storage mustn't refer to `self`."""
        return Storage(memory)

    def wrap_import(self, memory: Memory, obstacle: str | None) -> Storage:
        """For subclasses: `wrap` for a caller's memory, which may be read-only.

        An `obstacle` says why the device mustn't use it in place. This serves a `wrap` that stages.
        """
        storage = self.wrap(memory)
        if storage.zero_copy and (obstacle or memory.read_only):
            storage.release()
            raise MemoryImportError(
                f"cannot import this memory: {obstacle or 'it is read-only'}, "
                f"and the {self.name} backend can't stage it."
            )
        return storage

    def pins_memory(self) -> bool:
        """For subclasses: whether the device may hold on to the pages that `wrap` gives it.

        Only if not does the pool have the plugin purge free pages, and ask for large slabs.
        """
        return True

    def opaque_fd_uuid(self) -> bytes:
        """For subclasses that take `OpaqueFd`: the device's UUID, unless it can't import that."""
        raise BackendUnavailableError(f"the {self.name} backend names no GPU for OpaqueFd memory.")

    def inspect_buffer(self, buffer: Any) -> Any:
        raise MemoryImportError(f"the {self.name} backend can't import an OpenCL buffer.")

    def is_exhaustion(self, error: BaseException) -> bool:
        """For subclasses: whether an error of the plugin or of `wrap` means "no more memory"."""
        return upstream.is_exhaustion(error)

    def copy_between_views(
        self, target: Place, source: Place, size: int, baseline: Any | None
    ) -> Event | None:
        """For subclasses with a `view_alignment`: a command that copies bytes on the device.

        A place is a view and an offset. With a `baseline` view, copy only what differs from it.
        """
        raise NotImplementedError(f"the {self.name} backend can't use a misaligned subregion")

    def export_cl_buffer(self, region: MemoryRegion, queue: Any) -> Any:
        raise AllocatorError(f"a region of the {self.name} backend has no OpenCL buffer.")

    def dlpack_device(self, region: MemoryRegion) -> tuple[int, int]:
        """For subclasses: DLPack's device for a region. If not the CPU, `export_dlpack` follows."""
        if self._cuda is None or region.source != MemorySource.OpaqueFd:
            return dlpack.CPU
        return self._cuda.device

    def export_dlpack(
        self,
        region: MemoryRegion,
        info: TensorInfo | None,
        stream: Any,
        max_version: tuple[int, int] | None,
        device: tuple[int, int] | None,
        copy: bool | None,
    ) -> Any:
        """For subclasses: the capsule of a region on a device, or of the tensor `info` on it."""
        if self._cuda is None:
            raise BufferError(f"the {self.name} backend exports no device memory by DLPack.")
        return self._cuda.export(region, info, max_version, device, copy)

    def import_dlpack(self, producer: Any, size: int | None, offset: int) -> MemoryRegion:
        """For subclasses: `import_memory` of a DLPack producer that isn't on the CPU."""
        device = tuple(map(int, producer.__dlpack_device__()))
        if self._cuda is not None and device == self._cuda.device:
            return self._cuda.take(self, producer, size, offset)
        other_way = ", or use the 'cuda' allocator on its GPU" if device[0] == dlpack.CUDA else ""
        raise MemoryImportError(
            f"cannot import this {type(producer).__name__}: it is on DLPack device {device}, which "
            f"the {self.name} backend can't reach. Move it to the CPU first{other_way}."
        )

    @functools.cached_property
    def _notices(self) -> Notices:
        return Notices(self._manager)

    @functools.cached_property
    def _cuda(self) -> "CudaArrays | None":
        """None unless the memory is that of a GPU which CUDA knows."""
        try:
            return self._require_cuda("CUDA")
        except BackendUnavailableError:
            return None

    def _require_cuda(self, user: str) -> "CudaArrays":
        if self._pool.source != MemorySource.OpaqueFd:
            raise BackendUnavailableError(
                f"{user} needs a backend on the 'cuda' allocator, and {self.allocator_name!r} "
                f"gives {self._pool.source.name} memory."
            )
        from allocator_core.backends.cuda.arrays import CudaArrays

        with self._pool.lock:
            self._pool.prepare()
            if vars(self).get("_cuda") is None:
                self._cuda = CudaArrays(self._manager, self.opaque_fd_uuid())
        return cast(CudaArrays, self._cuda)

    def export_gl_buffer(self, region: MemoryRegion) -> Any:
        raise AllocatorError(f"a region of the {self.name} backend has no OpenGL buffer.")
