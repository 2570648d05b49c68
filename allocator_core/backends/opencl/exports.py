# cython: language_level=3, annotation_typing=False, infer_types=True, binding=True
# cython: auto_pickle=False
# cython: freethreading_compatible=False
"""The buffers that callers get. They, their slices and their maps keep the memory.

A storage keeps each range's sub-buffer. A caller gets a fresh pyopencl wrapper of that, with one
attribute, an `Export`, whose finaliser gives the memory back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cython
import pyopencl as cl
from cython.cimports.allocator_core.pool.size_classes import round_to_class
from pyopencl._cl import Buffer

from allocator_core.backends.opencl.caller_maps import MappedExports
from allocator_core.backends.opencl.queue_watch import EXPORT
from allocator_core.backends.opencl.queue_watch import is_marked_released as is_marked_released
from allocator_core.errors import AllocatorError
from allocator_core.pool.attachment import Attachment
from allocator_core.system import lifecycle

if not cython.compiled:  # the .pxd has these
    from allocator_core.access.allocation import Allocation, allocation_of
    from allocator_core.access.interface import hand_to_owner
    from allocator_core.backends.opencl.pyopencl_internals import address_in_loader
    from allocator_core.regions.manager import MemoryManager, show_in_tracemalloc
    from allocator_core.regions.pins import Pin, make_pin
    from allocator_core.regions.region import MemoryRegion, small_count

    GetBufferInfo = Any
    _CACHE_WAY = _LEAST_STAGGERED = _REMEMBERED = 0


class PooledBuffer(Buffer):
    """A `pyopencl.Buffer` on a backend's memory.

    It is a sub-buffer, which OpenCL can't divide, so its parts are made as its siblings.
    """

    __slots__ = ()

    def get_sub_region(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
        export = cython.declare(Export, vars(self)[EXPORT])
        if origin < 0 or size <= 0 or origin + size > self.size:
            # The driver words the error, as it would for any buffer.
            stand_in = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, self.size)
            stand_in.get_sub_region(origin, size, flags)
            # NVIDIA's lets it pass, and here it would reach into other regions.
            raise ValueError(f"bytes {origin} to {origin + size} exceed a buffer of {self.size}")
        storage, offset = export.view.place
        part = storage().part(offset + origin, size, flags)
        return export.exporter.wrap(part, export.pin, export.origin + origin)  # type: ignore[no-any-return]

    def __getitem__(self, part: slice) -> cl.Buffer:
        if isinstance(part, slice):
            start, stop, step = part.indices(self.size)
            if step == 1 and start < stop:
                return self.get_sub_region(start, stop - start)
        return Buffer.__getitem__(self, part)  # which raises pyopencl's error

    def _release_early(self) -> None:
        """As `__del__`: the plugin can have its memory back at once if the driver lets go first.

        The handle stays valid for other finalisers, since the `Export` holds the view.
        """
        export = cython.declare(Export, getattr(self, "_allocator_core_export", None))
        if export is not None and export.is_counted:
            self.release()
            export.note_release()


# In C variables, which outlast the module's names at exit.
_get_buffer_info = cython.cast(GetBufferInfo, address_in_loader("clGetMemObjectInfo"))
_REFERENCE_COUNT, _MAP_COUNT = cl.mem_info.REFERENCE_COUNT, cl.mem_info.MAP_COUNT
_from_int_ptr: Any = Buffer.from_int_ptr
_last_module = lifecycle.last_module


@cython.no_gc
@cython.cclass
class SubBuffer:
    """An attribute of a storage's view: its handle, and how many of our wrappers hold that."""

    if TYPE_CHECKING:
        wrappers: int

    def __init__(self, view: cl.Buffer, counts_maps: bool) -> None:
        self.handle = self.int_ptr = view.int_ptr
        self.counts_maps = counts_maps

    def seems_mapped(self) -> bool:
        """Whether more than the view and its wrappers hold it. Call it while you hold the view."""
        if self._count(_REFERENCE_COUNT) <= 1 + self.wrappers:
            return False
        return not self.counts_maps or self._count(_MAP_COUNT) > 0

    def _count(self, query: int) -> int:
        count = cython.declare(cython.uint, 0)
        size = cython.sizeof(count)
        _get_buffer_info(self.handle, query, size, cython.address(count), cython.NULL)
        return count  # type: ignore[no-any-return]


@cython.no_gc
@cython.freelist(16)
@cython.cclass
class Export:
    """Keeps one wrapper's memory. It goes just before the wrapper lets go of the sub-buffer."""

    if TYPE_CHECKING:
        exporter: Exporter
        sub_buffer: SubBuffer
        view: Any
        pin: Pin
        origin: int  # where the buffer starts in the pin's bytes
        is_counted: bool  # among `sub_buffer.wrappers`

    def note_release(self) -> None:
        """After `release()` the memory stays, since pyopencl would still pass the handle on."""
        if self.is_counted:
            self.is_counted = False
            self.sub_buffer.wrappers -= 1

    def __dealloc__(self) -> None:
        if self.pin is None:
            return
        is_mapped = not self.exporter.manager.pool.orphaned and self.sub_buffer.seems_mapped()
        self.note_release()
        if is_mapped and _last_module.intact:
            key = self.sub_buffer, self.pin.allocation, self.pin.lease
            seems_mapped = functools.partial(_seems_mapped, self.view)
            self.exporter.mapped_exports.hold(key, seems_mapped, self.pin)


def _seems_mapped(view: Any) -> bool:
    return cython.cast(SubBuffer, view.sub_buffer).seems_mapped()  # type: ignore[no-any-return]


def pin_of(buffer: object) -> tuple[Any, int]:
    """The pin and the origin of one of our buffers, or else None and 0."""
    export = vars(buffer)[EXPORT] if issubclass(type(buffer), PooledBuffer) else None
    return (None, 0) if export is None else (export.pin, export.origin)


class Exporter(Attachment):
    """Makes one backend's buffers."""

    def __init__(self, manager: MemoryManager) -> None:
        self.manager = manager
        queues: Any = manager.timeline
        # A class of its own, which gets a `__del__` only when that is worth its 60 ns.
        self.buffer_class: Any = type("PooledBuffer", (PooledBuffer,), {"__slots__": ()})
        _try_subclass(queues.context, self.buffer_class)
        if not manager.pool.upstream.reusable:
            self.closing()
        self.mapped_exports = MappedExports(queues)
        manager.pool.attach(self)

    def collect(self, wait: bool) -> bool:
        self.mapped_exports.collect(wait)
        return False

    def closing(self) -> None:
        self.buffer_class.__del__ = self.buffer_class._release_early

    def export(self, region: MemoryRegion) -> cl.Buffer:
        view, pin = region._expose()
        return self.wrap(view, pin, 0)

    def wrap(self, view: Any, pin: Pin, origin: int) -> cl.Buffer:
        """A buffer of the caller's own on a storage's view, which starts at `origin` in `pin`."""
        sub_buffer = getattr(view, "sub_buffer", None)
        if sub_buffer is None:
            made = SubBuffer(view, self.mapped_exports.evidence.counts_maps)
            sub_buffer = vars(view).setdefault("sub_buffer", made)
        export = Export.__new__(Export)
        buffer = _from_int_ptr(sub_buffer.int_ptr)
        sub_buffer.wrappers += 1
        export.exporter, export.sub_buffer, export.view = self, sub_buffer, view
        export.pin, export.origin, export.is_counted = pin, origin, True
        buffer._allocator_core_export = export
        buffer.__class__ = self.buffer_class
        return buffer  # type: ignore[no-any-return]


def _try_subclass(context: cl.Context, subclass: type) -> None:
    """pyopencl can't make a subclass's instance from a handle, and doesn't promise this way."""
    plain = Buffer(context, cl.mem_flags.READ_WRITE, 4)
    wrapper = _from_int_ptr(plain.int_ptr)
    try:
        wrapper._allocator_core_export = None
        wrapper.__class__ = subclass
        works = wrapper == plain and plain.reference_count == 2
        del wrapper
        works = works and plain.reference_count == 1
    except (TypeError, AttributeError):
        works = False
    if not works:
        raise AllocatorError(
            f"cannot share buffers with pyopencl {cl.VERSION_TEXT}: its Buffer can't be made to "
            "keep a region's memory. Use backend.kernel and map, or another version of pyopencl."
        )


class ArrayAllocator:
    """`buffer` is the callable for pyopencl's `allocator=`."""

    if TYPE_CHECKING:
        turn: int
        addresses: Any  # of recent blocks, by a hash
        starts: Any  # where the array starts in each of those

    def __init__(self, backend: Any, allocate: Callable[[int], MemoryRegion]) -> None:
        self.exporter: Exporter = backend._exporter
        self.allocate = allocate
        settings = self.exporter.manager.pool.settings
        self.unit, self.largest = settings.unit, settings.largest
        self.staggers = settings.pooled and bool(backend.device.type & cl.device_type.CPU)
        self.is_direct = allocate == backend.allocate and not backend.protected_mode

    def buffer(self, size: int) -> cl.Buffer:
        manager, wanted = self.exporter.manager, small_count(size)
        slack = self._slack(wanted)
        block = manager.pool.take(wanted + slack) if self.is_direct and wanted > 0 else cython.NULL
        if not block:
            region = self.allocate(wanted + slack if slack else size)
            if slack:
                region.start, region.size = self._start(region.require_live(), slack), wanted
            return self.exporter.export(region)
        # A hit. It is `allocate` and `_expose` without the region, and the checks that one needs.
        allocation = allocation_of(block)
        try:
            start = self._start(allocation, slack) if slack else 0
            pin = make_pin(manager, allocation, start, wanted, None)
        finally:
            allocation.drop()
        show_in_tracemalloc(manager, block, wanted + slack)
        manager.lock.enter()
        try:
            hand_to_owner(allocation, start, start + wanted)
            allocation.note_device_export()
            pin.is_device_export = True
            view = allocation.view(start, wanted)
        finally:
            manager.lock.leave()
        return self.exporter.wrap(view, pin, 0)

    def _slack(self, size: int) -> int:
        """How far an array may be moved within its size class, to start elsewhere in a page.

        pyopencl's kernels stride by a power of two, so on a CPU operands that start alike fight
        for one cache set, and take several times as long.
        """
        if not (self.staggers and _LEAST_STAGGERED <= size <= self.largest - _CACHE_WAY):
            return 0
        return min(round_to_class(size + 1, self.unit) - size, _CACHE_WAY - self.unit) & -self.unit

    def _start(self, allocation: Allocation, slack: int) -> int:
        """Each new block takes the next place, and keeps it so that its view is made only once."""
        index = allocation.address // _CACHE_WAY % _REMEMBERED
        if self.addresses[index] != allocation.address or self.starts[index] > slack:
            self.turn += self.unit
            self.addresses[index] = allocation.address
            self.starts[index] = (self.turn - allocation.address) % (slack + self.unit)
        return self.starts[index]  # type: ignore[no-any-return]
