# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: embedsignature=True, embedsignature.format=clinic
"""Memory regions, and the compiled `allocate` that hands them out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, SupportsIndex

import cython
from cython.cimports.cpython.long import PyLong_AsLongAndOverflow

from allocator_core.errors import MappingError, RegionFreedError, format_bytes
from allocator_core.regions import buffers, dlpack
from allocator_core.system.arguments import byte_count, checked_alignment
from allocator_core.system.providers import provider

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.contract import MemorySource
    from allocator_core.pool.memory import Memory
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.allocation import Allocation, Segment
    from allocator_core.regions.buffers import export_buffer
    from allocator_core.regions.claims import Claim, abandon, open_claim, open_claims
    from allocator_core.regions.exporting import expose, share_descriptor
    from allocator_core.regions.fingerprints import take_fingerprints
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.regions.mapping import Mapping, safety_net
    from allocator_core.regions.pins import Pin, make_array, make_pin
    from allocator_core.regions.tracked import show_in_tracemalloc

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
        claim: Claim | None  # of its newest map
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
            if self.claim is not None and (self.claim.is_open or self.claim.earlier):
                for claim in open_claims(self.claim):
                    abandon(claim)
            self.manager.drop(self.allocation)

    def require_live(self) -> Allocation:
        # With no GIL, a region's critical section guards the fields that `map` and `free` replace.
        with cython.critical_section(self):
            allocation: Allocation | None = self.allocation
        if allocation is None:
            with cython.critical_section(self, self.manager.pool):
                if self.block and not self.manager.pool.closed:
                    self.allocation = self.manager.allocation_of(self.block)
                    self.block = cython.NULL
                allocation = self.allocation
        if allocation is None or self.manager.pool.closed:
            when = "has been freed" if self.is_freed() else "was freed when its backend closed"
            raise RegionFreedError(f"this region of {format_bytes(self.size)} {when}.")
        return allocation

    def is_freed(self) -> bool:
        with cython.critical_section(self):
            is_freed = not self.block and self.allocation is None
        return is_freed  # noqa: RET504, as a jump out of the section would leak

    def _live_backend(self) -> Any:
        with cython.critical_section(self):
            backend = self._backend
        self.require_live()
        return backend

    def _await_host_launches(self, writes: bool) -> int:
        if self.manager.host_launches.uses:
            stop = self.start + self.size
            self.manager.host_launches.wait(self.require_live(), self.start, stop, writes)
        return 0

    def _require_unprotected(self, action: str) -> Allocation:
        allocation = self.require_live()
        if allocation.segment.protected:
            raise MappingError(f"cannot {action} protected memory: only kernels may use it.")
        return allocation

    def _pin(self, size: int) -> Pin:
        lock = self.manager.timeline.lock
        lock.enter()  # or another thread could free the memory before it is pinned
        try:
            pin = make_pin(self.manager, self.require_live(), self.start, size)
            pin.lease = self.lease
        finally:
            lock.leave()
        if self.read_only:
            pin.writable = False
        return pin

    def _open_claim(self) -> Claim | None:
        with cython.critical_section(self):
            claim = self.claim
            has_ended = claim is not None and not claim.is_open
            earlier = open_claims(claim) if has_ended and claim.earlier else None  # type: ignore[union-attr]
        if not has_ended:
            return claim
        return earlier[-1] if earlier else None

    @property
    def protected(self) -> bool:
        """Whether only kernels may use it: it is never mapped, copied out or sent."""
        return self.require_live().segment.protected

    @property
    def source(self) -> MemorySource:
        """The kind of memory behind the region."""
        source: MemorySource = self.require_live().segment.source
        return source

    @property
    def zero_copy(self) -> bool:
        """Whether the host and the device were found to work on the same bytes."""
        allocation = self.require_live()
        return (
            allocation.segment.zero_copy
            and not (allocation.offset + self.start) % self.manager.view_alignment
        )

    @property
    def address(self) -> int | None:
        """Where the host sees the first byte, or None unless the region is mapped."""
        claim = self._open_claim()
        if claim is None:
            return None
        if not claim.is_ready:
            claim.wait()
        claim.is_in_bare_use = True
        return claim.allocation.segment.address + claim.allocation.offset + self.start

    def map(self, mode: str = "rw", blocking: bool = True) -> Mapping:
        """Give the host access, as an array of bytes, once the commands on the region are done.

        `mode` is `"r"`, `"rw"`, or `"discard"` for a caller who overwrites every byte. With
        `blocking=False` the work starts now and the wait comes when the array is first taken.
        """
        return self._map(mode, blocking, None)

    def _map(self, mode: Any, blocking: bool, info: Any) -> Mapping:
        # A literal is the very same object, which is much the quickest to recognise.
        if mode is not _MODES[1] and mode is not _MODES[2] and mode not in _MODES:
            raise ValueError(f"mode must be 'r', 'rw' or 'discard', not {mode!r}")
        self.require_live()
        size = cython.declare(cython.Py_ssize_t, self.size)
        lock = self.manager.timeline.lock
        lock.enter()
        try:
            self._await_host_launches(mode != "r")
            self.manager.pool.prepare()
            allocation = self._require_unprotected("map")
            if self.read_only and mode != "r":
                advice = (self.lease is not None and self.lease.advice) or "Map it 'r'."
                raise MappingError(f"cannot map read-only memory {mode!r}. {advice}")
            mapped = self._open_claim()
            if mapped is not None and (mapped.writes or mode != "r"):
                raise MappingError(f"this region is already mapped {mapped.mode!r}. Unmap it.")
            if info is not None:
                size = info.nbytes
            if size > self.size:
                raise ValueError(f"{info} doesn't fit in a region of {self.size} bytes")
            if info is not None and mode == "discard" and info.has_gaps:
                mode = "rw"  # The bytes between the elements aren't the caller's to discard.
            mapping = Mapping.__new__(Mapping)
            mapping.pin = self._pin(size)
            if type(mode) is not str:
                mode = _MODES[_MODES.index(mode)]  # `str` of an enum's member is its name
            claim = open_claim(self.manager, allocation, self.start, self.start + size, mode, False)
            with cython.critical_section(self):
                if mapped is not None and self.claim is not None:
                    claim.earlier, self.claim.earlier = open_claims(self.claim), None
                self.claim = mapping.claim = mapping.pin.claim = claim
            mapping.pin.keep = self
            mapping.info = info
            mapping.safety_net = safety_net(self.claim)
            if (
                self.allocation is None or self.manager.pool.closed
            ):  # by a finaliser or a signal handler
                self.unmap()
                self.require_live()
        finally:
            lock.leave()
        if blocking:
            try:
                mapping.claim.wait()
            except BaseException:
                mapping.claim.end()
                raise
        return mapping

    def unmap(self) -> None:
        """End each of the region's maps, if it has any. Views go on."""
        # A compiled call holds no reference of its own, and `free` may drop the region's.
        with cython.critical_section(self):
            claim = self.claim
            others = None if claim is None else claim.earlier
        if claim is not None:
            for earlier in others or ():
                earlier.end()
            claim.end()

    def _view(self, info: Any, writes: bool) -> NDArray[Any]:
        """An array on a subregion that nothing else refers to, so that its map ends with it."""
        size = self.size if info is None else info.nbytes
        if size > self.size:
            raise ValueError(f"{info} doesn't fit in a region of {self.size} bytes")
        writes = writes and not self.read_only
        part = self._part(0, size)
        lock = self.manager.timeline.lock
        lock.enter()
        try:
            part._await_host_launches(writes)
            self.manager.pool.prepare()
            allocation = part._require_unprotected("view")
            pin = part._pin(size)
            pin.keep = part
            if not writes:
                pin.writable = False
            part.claim = claim = open_claim(
                self.manager, allocation, part.start, part.start + size, _MODES[not writes], True
            )
        finally:
            lock.leave()
        claim.wait()
        if writes and not allocation.segment.zero_copy:
            with lock:
                claim.fingerprints = take_fingerprints(allocation, claim.start, claim.stop)
        return make_array(pin, info)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """A view of the bytes: a map that ends when its last holder goes."""
        return self._as_array(None, dtype, copy)

    def _as_array(self, info: Any, dtype: Any, copy: bool | None) -> NDArray[Any]:
        view = self._view(info, not copy)
        return view if dtype is None and not copy else view.__array__(dtype, copy=copy)

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __getbuffer__(self, buffer: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore
        export_buffer(self, buffer, flags)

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
        return self._part(first, count)

    def _part(self, first: int, count: int) -> MemoryRegion:
        allocation = self.require_live()
        with cython.critical_section(self):
            backend, lease = self._backend, self.lease
            if self.allocation is None:  # Another thread has freed it, so this raises.
                self.require_live()
            allocation.retain()
        part = make_region(self.manager, backend, allocation, self.start + first, count)
        part.imported, part.read_only, part.lease = self.imported, self.read_only, lease
        return part

    def free(self) -> None:
        """Unmap and let go of the memory. Optional, and harmless twice.

        An import first waits for its commands, so that the memory is the caller's again.
        """
        if self.is_freed():
            return
        with cython.critical_section(self):
            lease = self.lease
        if lease is not None:
            self.unmap()
            lease.wait()
        with self.manager.timeline.lock:
            self.unmap()
            with cython.critical_section(self):
                block, self.block = self.block, cython.NULL
                allocation, self.allocation = self.allocation, None
            if block:
                self.manager.pool.release(block, False, 0, False)
            if allocation is not None:
                self.manager.drop(allocation)
            with cython.critical_section(self):
                self.claim = self.lease = None
            if lease is not None:
                lease.after_free()
            lease = None
            self.manager.pool.drain()
        with cython.critical_section(self):
            self._backend = None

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
        with self.manager.timeline.lock:
            self._await_host_launches(False)
            allocation = self._require_unprotected("give out the descriptor of")
            # Another process's descriptor may be padded, and the lease then knows what it is for.
            extent = allocation.size if self.lease is None else self.lease.extent or allocation.size
            lease = self.lease
            descriptor = share_descriptor(self._pin(self.size), extent)
            if lease is not None:
                lease.before_export()
            return descriptor

    def _expose(self) -> tuple[Any, Pin]:
        """Ready the region for its owner's own commands. Return its view and a pin."""
        self.require_live()
        lock = self.manager.timeline.lock
        lock.enter()
        try:
            self._require_unprotected("give out a buffer on")
            pin = self._pin(self.size)
            return expose(pin), pin
        finally:
            lock.leave()

    def _array(self, info: Any) -> NDArray[Any]:
        """The bytes with no mapping, for a backend whose device is the host."""
        return make_array(self._pin(self.size), info)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return provider("pickling").reduce(self, protocol)

    def __copy__(self) -> Any:
        return provider("pickling").duplicate(self)

    def __deepcopy__(self, memo: object) -> Any:
        return provider("pickling").duplicate(self)

    def __repr__(self) -> str:
        if self.is_freed() or self.manager.pool.closed:
            return f"<MemoryRegion of {self.size} bytes, freed>"
        claim = self._open_claim()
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
        return Segment(self.wrap(memory), self._manager.segments)  # type: ignore[attr-defined]
