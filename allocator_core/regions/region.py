# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: embedsignature=True, embedsignature.format=clinic
"""Memory regions, and the compiled `allocate` that hands them out."""

from __future__ import annotations

import copy
import functools
from typing import TYPE_CHECKING, Any, SupportsIndex

import cython
from cython.cimports.cpython.buffer import PyBUF_FORMAT, PyObject_GetBuffer
from cython.cimports.cpython.long import PyLong_AsLongAndOverflow

from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError, MappingError, RegionFreedError, format_bytes
from allocator_core.regions import buffers, dlpack
from allocator_core.regions.written_pages import drop_written_pages
from allocator_core.system.arguments import byte_count, checked_alignment
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.providers import provider

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.access.allocation import Allocation, Segment, allocation_of
    from allocator_core.access.interface import access_of, hand_to_owner, share_with_others
    from allocator_core.pool.memory import Memory
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.manager import (
        MAP,
        VIEW,
        WAIT,
        HostClaim,
        MemoryManager,
        show_in_tracemalloc,
    )
    from allocator_core.regions.pins import Lease, Mapping, Pin, make_pin, safety_net

_MODES = ("rw", "r", "discard")
_ZERO = 0


@cython.no_gc
@cython.freelist(64)
@cython.cclass
class MemoryRegion:
    """Bytes from a backend's allocator. Dropping the last reference frees them.

    Arrays, subregions, exported buffers and queued commands keep the memory alive for as long as
    they need it, whatever happens to the region.
    """

    if TYPE_CHECKING:
        size: int
        """In bytes, as requested."""
        block: Any  # all that a new region has, until its first use makes `allocation` of it
        allocation: Any  # None before that, and once freed
        manager: MemoryManager
        start: int
        maps: Any  # the set of its open maps, from the first on
        imported: bool
        read_only: bool
        """Whether it is imported memory that may not be written."""
        lease: Any  # a `Lease`, where the memory is only borrowed
        _backend: Any

        def __buffer__(self, flags: int) -> memoryview: ...

    def __init__(self) -> None:
        raise TypeError("a MemoryRegion comes from a backend: call backend.allocate(size)")

    def __dealloc__(self) -> None:
        if self.block:
            self.manager.pool.release(self.block, False, 0, False)
        elif self.allocation is not None:
            for claim in list(self.maps) if self.maps else ():
                cython.cast(HostClaim, claim).abandon()
            self.allocation.drop()

    def require_live(self) -> Allocation:
        # With no GIL, a region's critical section guards the fields that `map` and `free` replace.
        with cython.critical_section(self):
            allocation: Allocation | None = self.allocation
        if allocation is None:
            with cython.critical_section(self, self.manager.pool):
                if self.block and not self.manager.is_closed():
                    self.allocation = allocation_of(self.block)
                    self.block = cython.NULL
                allocation = self.allocation
        if allocation is None or self.manager.is_closed():
            when = "has been freed" if self.is_freed() else "was freed when its backend closed"
            raise RegionFreedError(f"this region of {format_bytes(self.size)} {when}.")
        return allocation

    def _allocation(self) -> Allocation:
        """`require_live`, for code that isn't compiled."""
        return self.require_live()

    def is_freed(self) -> bool:
        with cython.critical_section(self):
            is_freed = not self.block and self.allocation is None
        return is_freed  # noqa: RET504, as a jump out of the section would leak

    def _live_backend(self) -> Any:
        with cython.critical_section(self):
            backend = self._backend
        self.require_live()
        return backend

    def _require_usable(self, action: str) -> Allocation:
        """Begin any use but a kernel's. Hold the lock."""
        self.require_live()
        self.manager.prepare()
        allocation = self.require_live()
        if allocation.protected:
            raise MappingError(f"cannot {action} protected memory: only kernels may use it.")
        if self.lease is not None:
            self.lease.check()
        return allocation

    def _size_of(self, info: Any) -> int:
        size: int = self.size if info is None else info.nbytes
        if size > self.size:
            raise ValueError(f"{info} doesn't fit in a region of {self.size} bytes")
        return size

    def _pin(self, size: int) -> Pin:
        """Hold the lock, or another thread could free the memory before it is pinned."""
        pin = make_pin(self.manager, self.require_live(), self.start, size, self.lease)
        if self.read_only:
            pin.writable = False
        return pin

    def _pin_for_host(self, size: int) -> Pin:
        """`_pin`, for an array that a user gets."""
        pin = self._pin(size)
        if self.read_only and pin.lease is not None:
            pin.show_privately()
        return pin

    def _open_map(self) -> HostClaim | None:
        """Any one, as there are several only if all read."""
        with cython.critical_section(self):
            maps = self.maps
        if not maps:
            return None
        with cython.critical_section(maps):
            claim = next(iter(maps), None)
        return claim  # noqa: RET504, as above

    def _is_mapped(self) -> bool:
        return self._open_map() is not None

    def _add_lease(self, lease: Lease) -> int:
        """For a region that nobody else has yet."""
        if self.lease is not None:
            lease.extent, lease.advice = self.lease.extent, self.lease.advice
            lease.is_recycled = lease.is_recycled or self.lease.is_recycled
        lease.inner, self.lease = self.lease, lease
        return 0

    def _refresh_device(self) -> int:
        """An earlier lease's command, or `mlockall`, may have cut the device off from the file."""
        if self.read_only and self.lease is not None and not self.lease.was_on_device:
            self.lease.was_on_device = True
            if (pages := access_of(self.require_live()).storage.private_pages) is not None:
                drop_written_pages(pages)
        return 0

    def _lead(self) -> int:
        """How many bytes it starts past an offset at which the device can make a view."""
        offset = self.require_live().offset + self.start
        return offset & (self.manager.view_alignment - 1) if self.size else 0

    @property
    def protected(self) -> bool:
        """Whether only kernels may use it: it is never mapped, copied out or sent."""
        return self.require_live().protected

    @property
    def source(self) -> MemorySource:
        """The kind of memory behind the region."""
        return self.require_live().source

    @property
    def zero_copy(self) -> bool:
        """Whether the host and the device were found to work on the same bytes."""
        return access_of(self.require_live()).zero_copy and not self._lead()

    @property
    def address(self) -> int | None:
        """Where the host sees the first byte, or None unless the region is mapped."""
        claim = self._open_map()
        if claim is None:
            return None
        if not claim.is_ready:
            claim.wait()
        claim.is_in_bare_use = True
        return claim.address

    def map(self, mode: str = "rw", blocking: bool = True) -> Mapping:
        """Give the host access, as an array of bytes, once the commands on the region are done.

        `mode` is `"r"`, `"rw"`, or `"discard"` for a caller who overwrites every byte. With
        `blocking=False` the work starts now and the wait comes when the array is first taken.
        """
        return self._map(mode, blocking, None, True)

    def _map(self, mode: Any, blocking: bool, info: Any, is_users: bool) -> Mapping:
        """Unless the array `is_users`, it shows no private pages: a copy gets the true bytes."""
        # A literal is the very same object, which is much the quickest to recognise.
        if mode is not _MODES[1] and mode is not _MODES[2] and mode not in _MODES:
            raise ValueError(f"mode must be 'r', 'rw' or 'discard', not {mode!r}")
        if type(mode) is not str:
            mode = _MODES[_MODES.index(mode)]  # `str` of an enum's member is its name
        manager, size = self.manager, self._size_of(info)
        if info is not None and mode == "discard" and info.has_gaps:
            mode = "rw"  # The bytes between the elements aren't the caller's to discard.
        with cython.critical_section(self):
            is_first = self.maps is None
        if is_first:
            maps: set[HostClaim] = set()  # Making it may run a finaliser, which may map too.
            with cython.critical_section(self):
                self.maps = maps if self.maps is None else self.maps
        manager.lock.enter()
        try:
            while True:
                allocation = self._require_usable("map")
                if self.read_only and mode != "r":
                    advice = (self.lease is not None and self.lease.advice) or "Map it 'r'."
                    raise MappingError(f"cannot map read-only memory {mode!r}. {advice}")
                mapped = self._open_map()
                if mapped is not None and (mapped.writes or mode != "r"):
                    raise MappingError(f"this region is already mapped {mapped.mode!r}. Unmap it.")
                if not manager.make_way(
                    allocation, self.start, self.start + size, mode != "r", MAP
                ):
                    break
            mapping = Mapping.__new__(Mapping)
            mapping.pin = self._pin_for_host(size) if is_users else self._pin(size)
            mapping.info, mapping.is_users = info, is_users
            claim = manager.open_claim(allocation, self.start, self.start + size, mode, MAP)
            claim.address, mapping.pin.keep = mapping.pin.address, self
            claim.siblings = self.maps
            self.maps.add(claim)
            mapping.claim = mapping.pin.claim = claim
            mapping.safety_net = safety_net(claim)
            if self.allocation is None or manager.is_closed():  # by a finaliser or a signal handler
                self.unmap()
                self.require_live()
        finally:
            manager.lock.leave()
        if blocking:
            try:
                claim.wait()
            except BaseException:
                claim.end()
                raise
        return mapping

    def unmap(self) -> None:
        """End each of the region's maps, if it has any. Views go on."""
        with cython.critical_section(self):
            maps = self.maps
        for claim in list(maps) if maps else ():
            claim.end()

    def _view(self, info: Any, is_users: bool) -> NDArray[Any]:
        """An array whose claim ends with its pin. Only one that `is_users` may be written."""
        manager, size, writes = self.manager, self._size_of(info), is_users and not self.read_only
        stop = self.start + size
        manager.lock.enter()
        try:
            while manager.make_way(self._require_usable("view"), self.start, stop, writes, VIEW):
                pass
            pin = self._pin_for_host(size) if is_users else self._pin(size)
            pin.keep, pin.writable = self._backend, writes
            pin.claim = manager.open_claim(
                pin.allocation, self.start, stop, _MODES[not writes], VIEW
            )
        finally:
            manager.lock.leave()
        pin.claim.wait()
        return pin._array(info, writes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """A view of the bytes: a map that ends when its last holder goes."""
        return self._as_array(None, dtype, copy)

    def _as_array(self, info: Any, dtype: Any, copy: bool | None) -> NDArray[Any]:
        view = self._view(info, not copy)
        return view if dtype is None and not copy else view.__array__(dtype, copy=copy)

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __getbuffer__(self, buffer: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore
        _export_buffer(self, buffer, flags)

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __releasebuffer__(self, buffer: cython.pointer[cython.Py_buffer]):  # type: ignore
        """Without this slot, `np.frombuffer` wouldn't hold on to the buffer."""

    @property
    def __array_struct__(self) -> Any:
        return buffers.repeat_failure(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._live_backend().dlpack_device(self)  # type: ignore[no-any-return]

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A view of the bytes for any library's `from_dlpack`."""
        return self._dlpack(None, stream, max_version, dl_device, copy)

    def _dlpack(self, info: Any, stream: Any, max_version: Any, device: Any, copy: Any) -> Any:
        if self.__dlpack_device__() == dlpack.CPU or device == dlpack.CPU:
            return dlpack.export(self, info, stream, max_version, device, copy)
        return self._live_backend().export_dlpack(self, info, stream, max_version, device, copy)

    def subregion(self, offset: SupportsIndex, size: SupportsIndex) -> MemoryRegion:
        """A region on part of these bytes. It stays valid after this one is freed."""
        first, count = byte_count(offset, "offset"), byte_count(size, "size")
        if first + count > self.size:
            raise ValueError(f"bytes {first} to {first + count} exceed a region of {self.size}")
        return self._part(first, count, self.imported)

    def _part(self, first: int, count: int, is_import: bool) -> MemoryRegion:
        allocation = self.require_live()
        with cython.critical_section(self):
            backend, lease = self._backend, self.lease
            if self.allocation is None:  # Another thread has freed it, so this raises.
                self.require_live()
            allocation.retain()
        part = make_region(self.manager, backend, allocation, self.start + first, count)
        part.imported, part.read_only, part.lease = is_import, self.read_only, lease
        return part

    def free(self) -> None:
        """Unmap and let go of the memory. Optional, and harmless twice.

        An import first waits for its commands, so that the memory is the caller's again.
        """
        if self.is_freed():
            return
        with cython.critical_section(self):
            lease, allocation = self.lease, self.allocation
        lock, pool, last_step = self.manager.lock, self.manager.pool, None
        if lease is not None:
            self.unmap()
            lease.wait()
        # An import of the pool's own descriptor has no lease that waits.
        is_own_import = self.imported and allocation is not None and allocation.block != cython.NULL
        if is_own_import and allocation.shared and not (pool.closed or pool.orphaned):
            allocation.wait()
        lock.enter()
        try:
            self.unmap()
            with cython.critical_section(self):
                block, self.block = self.block, cython.NULL
                allocation, self.allocation = self.allocation, None
                self.lease = None
            if block:
                pool.release(block, False, 0, False)
            if allocation is not None:
                allocation.drop()
            if lease is not None:
                last_step, lease = lease.after_free(), None
            pool.drain()
        finally:
            lock.leave()
        with cython.critical_section(self):
            _backend, self._backend = self._backend, None
        if last_step is not None and not lock.is_mine():
            last_step()

    def cl_buffer(self, queue: Any) -> Any:
        """A `pyopencl.Buffer` for commands of your own on `queue`. While held, it keeps the memory.

        Those commands follow the backend's earlier ones, and `map` and reuse wait for them.
        """
        return self._live_backend().export_cl_buffer(self, queue)

    @property
    def gl_buffer(self) -> Any:
        """The GL buffer's `name`, and the region's `offset` and `size` in it. It keeps the memory.

        Use them inside `backend.make_current()`. `map` and reuse wait for those commands.
        """
        return self._live_backend().export_gl_buffer(self)

    def fileno(self) -> int:
        """The region's descriptor, borrowed. Its memory is shared from now on and never reused."""
        with self.manager.lock:
            allocation = self._require_usable("give out the descriptor of")
            memory, lease = allocation.memory(), self.lease
            if memory.source == MemorySource.OpaqueFd:
                raise AllocatorError(
                    "OpaqueFd memory has one descriptor for a slab, which would show its other "
                    "regions. Use from_dlpack, cl_buffer or gl_buffer."
                )
            if memory.source != MemorySource.DmaBuf:
                raise AllocatorError(
                    f"{memory.source.name} memory has no descriptor. "
                    "Open the backend with an allocator such as 'memfd'."
                )
            # Another process's descriptor may be padded, and the lease then knows what it is for.
            if self.start or self.size != ((lease is not None and lease.extent) or allocation.size):
                raise AllocatorError(
                    "a subregion has no descriptor of its own, and its parent's would show more."
                )
            if memory.handle < 0:
                raise AllocatorError(
                    "this region's descriptor was closed on arrival, as the process had used half "
                    "of those that it may open. Raise `ulimit -n` to keep them."
                )
            descriptor = self._share()
            if lease is not None:
                lease.before_export()
            return descriptor

    def _share(self) -> int:
        """Let others use its allocation's descriptor, and return that. Hold the lock."""
        manager, pin = self.manager, self._pin(self.size)
        allocation = pin.allocation
        while manager.make_way(allocation, 0, allocation.size, False, WAIT):
            manager.prepare()
        if not allocation.shared and access_of(allocation).obstacle_to_sharing(allocation):
            manager.refuse_for(functools.partial(allocation.access.obstacle_to_sharing, allocation))
        if not allocation.shared:
            share_with_others(allocation)
            with uninterrupted:
                manager.imports.note_shared(allocation)
                allocation.mark_as_shared()
        return allocation.memory().handle  # type: ignore[no-any-return]

    def _expose(self) -> tuple[Any, Pin]:
        """Ready the region for its owner's own commands. Return the device's view and a pin."""
        manager = self.manager
        manager.lock.enter()
        try:
            allocation = self._require_usable("give out a buffer on")
            access, pin = access_of(allocation), self._pin(self.size)
            if access.obstacle_to_export(allocation, pin.writable) is not None:
                find_obstacle = allocation.access.obstacle_to_export
                manager.refuse_for(functools.partial(find_obstacle, allocation, not self.read_only))
            if not self.size or self._lead():
                raise ValueError(
                    f"the device can't make a buffer of {self.size} bytes at offset {self.start}: "
                    f"it needs 1 byte or more, at a multiple of {manager.view_alignment}."
                )
            self._refresh_device()
            hand_to_owner(allocation, self.start, self.start + self.size)
            allocation.note_device_export()
            pin.is_device_export = True
            return allocation.view(self.start, self.size), pin
        finally:
            manager.lock.leave()

    def _hold_for_transfer(self, info: Any) -> tuple[Pin, Allocation, int] | None:
        """A pin, its allocation and its start, if a tensor can move past the host's unused copy."""
        if self.imported or not access_of(self.require_live()).moves_arrays:
            return None
        with self.manager.lock:
            self.manager.prepare()
            pin = self._pin(self._size_of(info))
            allocation, claims = pin.allocation, pin.allocation.claims
            if allocation.shared or allocation.protected or pin.lease is not None:
                return None
            if claims is not None and (claims.count or claims.frozen):
                return None
        return pin, allocation, self.start

    def _array(self, info: Any) -> NDArray[Any]:
        """The host's bytes with no claim, for a caller who knows that nothing else uses them."""
        with self.manager.lock:
            return self._pin(self.size)._array(info, True)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return provider("pickling").reduce(self, protocol)

    def __copy__(self) -> Any:
        return provider("pickling").duplicate(self)

    def __deepcopy__(self, memo: object) -> Any:
        return provider("pickling").duplicate(self)

    def __repr__(self) -> str:
        if self.is_freed() or self.manager.is_closed():
            return f"<MemoryRegion of {self.size} bytes, freed>"
        claim = self._open_map()
        mapped = "" if claim is None else f", mapped {claim.mode!r}"
        return f"<MemoryRegion of {self.size} bytes, {self.source.name}{mapped}>"


def make_region(
    manager: MemoryManager, backend: Any, allocation: Allocation, start: int, size: int
) -> MemoryRegion:
    """Wrap an allocation for which the caller has already counted a holder."""
    region = MemoryRegion.__new__(MemoryRegion)
    region.allocation = allocation
    region.manager = manager
    region._backend = backend
    region.start = start
    region.size = size
    return region


def small_count(number: Any) -> int:
    """A plain `int` as a machine word. Negative for anything that needs a closer look."""
    if type(number) is not int:
        return -1
    overflow = 0
    return PyLong_AsLongAndOverflow(number, cython.address(overflow))  # type: ignore[no-any-return]


def manager_of(backend: Any) -> MemoryManager:
    manager: MemoryManager | None = backend._manager
    if manager is None:
        raise TypeError(f"{type(backend).__name__}.__init__ must call Backend.__init__")
    return manager


def _export_buffer(exporter: Any, buffer: Any, flags: int) -> int:
    """The ndarray of a view fills in the buffer."""
    try:
        is_typed = flags & PyBUF_FORMAT
        array = exporter.__array__() if is_typed else buffers.array_for_bytes(exporter, flags)
    except BaseException as error:
        # A copy, as the traceback would keep the caller's variables.
        buffers.failures.last = id(exporter), copy.copy(error)
        raise
    buffers.failures.last = None
    return PyObject_GetBuffer(array, buffer, flags)  # type: ignore[no-any-return]


class BufferExporter:
    """Gives a class with `__array__` the buffer protocol, which before Python 3.12 only C can."""

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __getbuffer__(self, buffer: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore
        _export_buffer(self, buffer, flags)

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __releasebuffer__(self, buffer: cython.pointer[cython.Py_buffer]):  # type: ignore
        """Without this slot, `np.frombuffer` wouldn't hold on to the buffer."""

    @property
    def __array_struct__(self) -> Any:
        return buffers.repeat_failure(self)

    if TYPE_CHECKING:

        def __buffer__(self, flags: int) -> memoryview: ...
        def _bytes(self) -> MemoryRegion: ...


class RegionSource:
    """The compiled base of `Backend`, so that a cache hit runs no Python code."""

    if TYPE_CHECKING:
        _manager: MemoryManager
        _pool: Pool

    def allocate(self, size: SupportsIndex, alignment: SupportsIndex = 0) -> MemoryRegion:
        """A region of `size` bytes with unspecified contents, aligned as the device needs.

        `alignment`, a power of two, asks for more. Raises `OutOfMemoryError` at exhaustion.
        """
        if self._manager is None:  # Asked here first, as the call would slow a hit.
            manager_of(self)
        region: MemoryRegion = cython.declare(MemoryRegion, MemoryRegion.__new__(MemoryRegion))
        region.manager, region._backend = self._manager, self
        region.size = small_count(size)
        if region.size >= 0 and alignment is _ZERO:
            region.block = self._pool.take(region.size)
        if not region.block:
            self._acquire(region, size, alignment)
        show_in_tracemalloc(self._manager, region.block, region.size)
        return region

    def _acquire(self, region: MemoryRegion, size: Any, alignment: Any) -> int:
        boundary = small_count(alignment)
        if region.size < 0 or boundary < 0 or boundary & (boundary - 1) or boundary >> 30:
            size = byte_count(size, "size")
            self._pool.refuse_impossible(size)
            region.size = size
            boundary = cython.cast(cython.Py_ssize_t, checked_alignment(alignment))
        self._pool.prepare()
        region.block = self._pool.acquire(region.size, boundary, self)  # type: ignore[arg-type]
        return 0

    def _wrap_slab(self, memory: Memory) -> Segment:
        return self._manager.add_segment(self.wrap(memory))  # type: ignore[attr-defined]
