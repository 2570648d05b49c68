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
from allocator_core.errors import AllocatorError
from allocator_core.pool.attachment import Attachment
from allocator_core.system import lifecycle
from allocator_core.system.interrupts import call_whole

if not cython.compiled:  # the .pxd has these
    from allocator_core.access.allocation import Allocation, Segment, allocation_of
    from allocator_core.access.interface import Access
    from allocator_core.backends.opencl.pyopencl_internals import address_in_loader
    from allocator_core.regions.manager import MemoryManager, show_in_tracemalloc
    from allocator_core.regions.pins import Pin, make_pin
    from allocator_core.regions.region import MemoryRegion, small_count

    GetBufferInfo = Any
    _CACHE_WAY = _LEAST_STAGGERED = _REMEMBERED = _RECENT_BITS = 0
    _recent: Any = None
    origin_of: Any = None
    place_of: Any = None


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
        return export.exporter.wrap(part, export.take_pin(), export.origin + origin)  # type: ignore[no-any-return]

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
_MULTIPLIER = 0x9E3779B97F4A7C15  # Fibonacci hashing


@cython.no_gc
@cython.cclass
class SubBuffer:
    """An attribute of a storage's view: its handle, and how many of our wrappers hold that."""

    if TYPE_CHECKING:
        wrappers: int
        # The rest is set once it has served an array, and says for which block.
        views: Any  # of the block's segment, which they identify
        address: int
        start: int  # in the block

    def __init__(self, view: cl.Buffer, counts_maps: bool) -> None:
        self.handle = self.int_ptr = view.int_ptr
        self.size, self.counts_maps = view.size, counts_maps
        self.view = cython.cast(cython.p_void, view)  # Borrowed: whoever holds this holds the view.

    def serve_block(self, allocation: Allocation, start: int) -> None:
        """Let the next array of this size on the same block find it in `_recent`."""
        self._forget_block()
        self.views, self.address, self.start = allocation.segment.views, allocation.address, start
        _recent[_slot_of(self.address, self.size)] = cython.cast(cython.p_void, self)

    def _forget_block(self) -> None:
        slot = _slot_of(self.address, self.size)
        if _recent[slot] == cython.cast(cython.p_void, self):
            _recent[slot] = cython.NULL

    def __dealloc__(self) -> None:
        self._forget_block()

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


def _slot_of(address: int, size: int) -> int:
    mixed = cython.cast(cython.ulonglong, address + size) * _MULTIPLIER
    return mixed >> (64 - _RECENT_BITS)  # type: ignore[no-any-return]


@cython.no_gc
@cython.freelist(16)
@cython.cclass
class Export:
    """Keeps one wrapper's memory. It goes just before the wrapper lets go of the sub-buffer."""

    if TYPE_CHECKING:
        exporter: Exporter
        sub_buffer: SubBuffer
        view: Any
        block: Any  # an array's, owned and pinned, until `take_pin` makes `pin` of it
        start: int  # in that block
        pin: Pin
        origin: int  # where the buffer starts in the pin's bytes
        is_counted: bool  # among `sub_buffer.wrappers`

    def note_release(self) -> None:
        """After `release()` the memory stays, since pyopencl would still pass the handle on."""
        if self.is_counted:
            self.is_counted = False
            self.sub_buffer.wrappers -= 1

    def take_pin(self) -> Pin:
        if self.block:
            manager = self.exporter.manager
            allocation = allocation_of(self.block)
            self.block = cython.NULL
            self.pin = make_pin(manager, allocation, self.start, self.sub_buffer.size, None)
            self.pin.is_device_export = True
            allocation.note_device_export()
            manager.pool.release(allocation.block, True, 0, False)
            allocation.drop()
        return self.pin

    def __dealloc__(self) -> None:
        if self.exporter is None:
            return
        pool, timeline = self.exporter.manager.pool, self.exporter.manager.timeline
        is_mapped = not pool.orphaned and self.sub_buffer.seems_mapped()
        self.note_release()
        if self.block and not (is_mapped or pool.closed or timeline.may_have_other_queues):
            pool.release(self.block, True, 0, False)
            pool.release(self.block, False, timeline.issued + 1, False)  # as in `Allocation.drop`
            return
        self.take_pin()
        if is_mapped and _last_module.intact:
            key = self.sub_buffer, self.pin.allocation, self.pin.lease
            seems_mapped = functools.partial(_seems_mapped, self.view)
            call_whole(self.exporter.mapped_exports.hold, key, seems_mapped, self.pin)


def _seems_mapped(view: Any) -> bool:
    return cython.cast(SubBuffer, view.sub_buffer).seems_mapped()  # type: ignore[no-any-return]


def pin_of(buffer: object) -> tuple[Any, int]:
    """The pin and the origin of one of our buffers, or else None and 0."""
    if not issubclass(type(buffer), PooledBuffer):
        return None, 0
    export = cython.declare(Export, vars(buffer)[EXPORT])
    return export.take_pin(), export.origin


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
        export = Export.__new__(Export)
        export.pin, export.origin = pin, origin
        return self.fill(export, self.sub_buffer_of(view))

    def sub_buffer_of(self, view: Any) -> SubBuffer:
        sub_buffer = getattr(view, "sub_buffer", None)
        if sub_buffer is None:
            made = SubBuffer(view, self.mapped_exports.counts_maps)
            sub_buffer = vars(view).setdefault("sub_buffer", made)
        return sub_buffer  # type: ignore[no-any-return]

    def fill(self, export: Export, sub_buffer: SubBuffer) -> cl.Buffer:
        """Make the wrapper for an `Export` that has its memory."""
        export.exporter, export.sub_buffer = self, sub_buffer
        export.view = cython.cast(object, sub_buffer.view)
        buffer = _from_int_ptr(sub_buffer.int_ptr)
        sub_buffer.wrappers += 1
        export.is_counted = True
        buffer.__class__ = self.buffer_class
        buffer._allocator_core_export = export
        return buffer  # type: ignore[no-any-return]


def _try_subclass(context: cl.Context, subclass: type) -> None:
    """pyopencl can't make a subclass's instance from a handle, and doesn't promise this way."""
    plain = Buffer(context, cl.mem_flags.READ_WRITE, 4)
    wrapper = _from_int_ptr(plain.int_ptr)
    try:
        wrapper.__class__ = subclass
        wrapper._allocator_core_export = None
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

    def __init__(self, backend: Any, allocate: Callable[[int], MemoryRegion]) -> None:
        self.exporter: Exporter = backend._exporter
        self.allocate = allocate
        settings = self.exporter.manager.pool.settings
        self.unit: int = settings.unit
        self.largest: int = settings.largest
        self.staggers = settings.pooled and bool(backend.device.type & cl.device_type.CPU)
        self.turns: dict[int, int] = {}

    def buffer(self, size: int) -> cl.Buffer:
        manager, wanted = self.exporter.manager, small_count(size)
        timeline, slack = manager.timeline, self._slack(wanted)
        # A hit makes no region. It is for when `hand_to_owner` would only note the block's ticket.
        is_quiet = not (timeline.may_have_other_queues or timeline.prerequisites)
        is_quiet = is_quiet and not manager.lock.depth  # Its holder may be taking in a queue.
        is_quiet = is_quiet and wanted > 0
        block = manager.pool.take_for_device(wanted + slack) if is_quiet else cython.NULL
        if not block:
            return self._buffer_of_region(size, slack)
        origin, sub_buffer = origin_of(block), _sub_buffer_for(block, wanted)
        if sub_buffer is None:
            manager.pool.release(block, False, 0, False)
            return self._buffer_of_region(size, slack)
        timeline.others_are_behind = max(timeline.others_are_behind, origin.ticket)
        manager.pool.retain(block)
        export = Export.__new__(Export)
        export.block, export.start = block, sub_buffer.start
        buffer = self.exporter.fill(export, sub_buffer)
        show_in_tracemalloc(manager, block, wanted + slack)
        return buffer

    def _buffer_of_region(self, size: int, slack: int) -> cl.Buffer:
        region = self.allocate(size + slack if slack else size)
        if slack:
            region.start, region.size = self._start(region.require_live().address, slack), size
        view, pin = region._expose()
        self.exporter.sub_buffer_of(view).serve_block(pin.allocation, pin.start)
        return self.exporter.wrap(view, pin, 0)

    def _slack(self, size: int) -> int:
        """How far an array may be moved within its size class, to start elsewhere in a page.

        pyopencl's kernels stride by a power of two, so on a CPU operands that start alike fight
        for one cache set, and take several times as long.
        """
        if not (self.staggers and _LEAST_STAGGERED <= size <= self.largest - _CACHE_WAY):
            return 0
        capacity: int = round_to_class(size + 1, self.unit)
        return min(capacity - size, _CACHE_WAY - self.unit) & -self.unit

    def _start(self, address: int, slack: int) -> int:
        """Each new block takes the next place, and keeps it so that its view is made only once."""
        if len(self.turns) >= _REMEMBERED:
            self.turns.clear()
        turn = self.turns.setdefault(address, len(self.turns))
        return (turn * self.unit - address) % (slack + self.unit)


def _sub_buffer_for(block: Any, size: int) -> SubBuffer | None:
    """That of the block's last array of this size, if it is still there and needs no hook."""
    address, segment = place_of(block).address, cython.cast(Segment, origin_of(block).wrapper)
    found = _recent[_slot_of(address, size)]
    if not found or not cython.cast(Access, segment.access).exports_freely:
        return None
    sub_buffer = cython.cast(SubBuffer, found)
    if sub_buffer.views is not segment.views or sub_buffer.address != address:
        return None
    fits = sub_buffer.size == size and sub_buffer.start + size <= place_of(block).size
    return sub_buffer if fits else None
