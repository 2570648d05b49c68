# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Memory regions, and the compiled `allocate` that hands them out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, SupportsIndex

import cython
from cython.cimports.cpython.long import PyLong_AsLongAndOverflow

from allocator_core.errors import AllocatorError, MappingError, RegionFreedError, format_bytes
from allocator_core.pool.upstream import DESCRIPTOR_SOURCES
from allocator_core.system.arguments import byte_count, checked_alignment

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.contract import MemorySource
    from allocator_core.pool.blocks import Block
    from allocator_core.pool.observer import show_in_tracemalloc
    from allocator_core.pool.pool import Pool
    from allocator_core.regions.coherence import (
        catch_up_with_owner,
        end_device_access,
        publish,
        write_back,
    )
    from allocator_core.regions.mapping import Claim, Mapping, Pin, make_array, make_pin, open_claim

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
        block: Any  # None once freed
        pool: Pool
        start: int
        claim: Claim | None
        imported: bool
        read_only: bool
        """Whether it is imported memory that may not be written."""
        lease: Any  # None unless the block is an import
        _backend: Any

    def __init__(self) -> None:
        raise TypeError("a MemoryRegion comes from a backend: call backend.allocate(size)")

    def __dealloc__(self) -> None:
        if self.block is None:
            return
        if self.claim is not None and self.claim.is_open:
            self.pool.abandoned.append((self.claim, self.block))
            self.pool.needs_drain = True
        else:
            self.pool.drop(self.block)

    def require_live(self) -> Block:
        if self.block is None or self.pool.closed:
            when = "has been freed" if self.block is None else "was freed when its backend closed"
            raise RegionFreedError(f"this region of {format_bytes(self.size)} {when}.")
        block: Block = self.block
        return block

    def _require_unprotected(self, action: str) -> Block:
        block = self.require_live()
        if block.slab.protected:
            raise MappingError(f"cannot {action} protected memory: only kernels may use it.")
        return block

    def _pin(self, size: int) -> Pin:
        pin = make_pin(self.pool, self.require_live(), self.start, size)
        pin.writable = not self.read_only
        pin.lease = self.lease
        return pin

    @property
    def protected(self) -> bool:
        """Whether only kernels may use it: it is never mapped, copied out or sent."""
        return self.require_live().slab.protected

    @property
    def source(self) -> MemorySource:
        """The kind of memory behind the region."""
        source: MemorySource = self.require_live().slab.storage.memory.source
        return source

    @property
    def zero_copy(self) -> bool:
        """Whether the host and the device were found to work on the same bytes."""
        block = self.require_live()
        return block.slab.zero_copy and not (block.offset + self.start) % self.pool.view_alignment

    @property
    def address(self) -> int | None:
        """Where the host sees the first byte, or None unless the region is mapped."""
        claim = self.claim
        if claim is None or not claim.is_open:
            return None
        if not claim.is_ready:
            claim.wait()
        return claim.block.slab.address + claim.block.offset + self.start

    def map(self, mode: str = "rw", blocking: bool = True) -> Mapping:
        """Give the host access, as an array of bytes, once the commands on the region are done.

        `mode` is `"r"`, `"rw"`, or `"discard"` for a caller who overwrites every byte. With
        `blocking=False` the work starts now and the wait comes when the array is first taken.
        """
        return self._map(mode, blocking, None)

    def _map(self, mode: Any, blocking: bool, info: Any) -> Mapping:
        if mode not in _MODES:
            raise ValueError(f"mode must be 'r', 'rw' or 'discard', not {mode!r}")
        self.require_live()
        lock = self.pool.timeline.lock
        lock.enter()
        try:
            self.pool.prepare()
            block = self._require_unprotected("map")
            if self.read_only and mode != "r":
                advice = getattr(self.lease, "advice", "Map it 'r'.")
                raise MappingError(f"cannot map read-only memory {mode!r}. {advice}")
            if self.claim is not None and self.claim.is_open:
                raise MappingError(f"this region is already mapped {self.claim.mode!r}. Unmap it.")
            size = self.size if info is None else info.nbytes
            if size > self.size:
                raise ValueError(f"{info} doesn't fit in a region of {self.size} bytes")
            if info is not None and mode == "discard" and info.has_gaps:
                mode = "rw"  # The bytes between the elements aren't the caller's to discard.
            mapping = Mapping.__new__(Mapping)
            mapping.pin = self._pin(size)
            if type(mode) is not str:
                mode = _MODES[_MODES.index(mode)]  # `str` of an enum's member is its name
            self.claim = open_claim(self.pool, block, self.start, self.start + size, mode)
            mapping.claim = mapping.pin.claim = self.claim
            mapping.pin.keep = self
            mapping.info = info
            if self.block is None or self.pool.closed:  # by a finaliser or a signal handler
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
        """End host access. Does nothing if the region isn't mapped."""
        # A compiled call holds no reference of its own, and `free` may drop the region's.
        claim = self.claim
        if claim is not None:
            claim.end()

    def subregion(self, offset: SupportsIndex, size: SupportsIndex) -> MemoryRegion:
        """A region on part of these bytes. It stays valid after this one is freed."""
        first, count = byte_count(offset, "offset"), byte_count(size, "size")
        if first + count > self.size:
            raise ValueError(f"bytes {first} to {first + count} exceed a region of {self.size}")
        block = self.require_live()
        block.holders += 1
        part = make_region(self.pool, self._backend, block, self.start + first, count)
        part.imported, part.read_only, part.lease = self.imported, self.read_only, self.lease
        return part

    def free(self) -> None:
        """Unmap and let go of the memory. Optional, and harmless twice.

        An import first waits for its commands, so that the memory is the caller's again.
        """
        if self.block is None:
            return
        lease = self.lease
        if lease is not None:
            self.unmap()
            lease.wait()
        with self.pool.timeline.lock:
            self.unmap()
            block, self.block = self.block, None
            if block is not None:
                self.pool.drop(block)
            self.claim = self.lease = lease = None
            if self.pool.needs_drain:
                self.pool.drain()
        self._backend = None

    def cl_buffer(self, queue: Any) -> Any:
        """A `pyopencl.Buffer` for commands of your own on `queue`. While held, it keeps the memory.

        Those commands follow the backend's earlier ones, and `map` and reuse wait for them.
        """
        self.require_live()
        return self._backend.export_cl_buffer(self, queue)

    @property
    def gl_buffer(self) -> Any:
        """The GL buffer's `name`, and the region's `offset` and `size` in it. It keeps the memory.

        Use them inside `backend.make_current()`. `map` and reuse wait for those commands.
        """
        self.require_live()
        return self._backend.export_gl_buffer(self)

    def fileno(self) -> int:
        """The region's descriptor, borrowed. Its memory is shared from now on and never reused."""
        with self.pool.timeline.lock:
            block = self._require_unprotected("give out the descriptor of")
            _held = self._pin(0)  # A finaliser or a signal handler may free the region meanwhile.
            self.pool.prepare()
            memory = block.slab.storage.memory
            if memory.source not in DESCRIPTOR_SOURCES:
                raise AllocatorError(
                    f"{memory.source.name} memory has no descriptor. "
                    "Open the backend with an allocator such as 'memfd'."
                )
            # Another process's descriptor may be padded, and the lease then knows what it is for.
            if self.start or self.size != getattr(self.lease, "extent", block.size):
                raise AllocatorError(
                    "a subregion has no descriptor of its own, and its parent's would show more."
                )
            descriptor: int = memory.handle
            if block.shared:
                return descriptor
            if block in self.pool.imports.lent_buffers:
                raise MappingError(
                    "this region is staged, so your own commands and the descriptor's users would "
                    "overwrite each other. Drop its cl_buffer or gl_buffer first."
                )
            if block.exposed:
                catch_up_with_owner(self.pool, block)
            if not block.slab.zero_copy:
                write_back(self.pool, block, 0, block.size)
                block.exposed = False
            if block.slab.bracketed and not block.exposed:
                end_device_access(self.pool, block)
            self.pool.timeline.settle(block.ticket)
            self.pool.timeline.report(block.written)
            if self.pool.guards is not None:
                self.pool.guards.before_export(block)
            if block.capacity > block.size:
                memory.host.begin_access("rw")
                memory.host.array(block.offset + block.size, block.capacity - block.size).fill(0)
                memory.host.end_access("rw")
            self.pool.imports.note_export(block)
            block.shared = True
            block.epoch = -1
            return descriptor

    def _expose(self) -> tuple[Any, object]:
        """Ready the region for its owner's own commands. Return its view and a pin."""
        with self.pool.timeline.lock:
            block = self._require_unprotected("give out a buffer on")
            pin = self._pin(self.size)
            self.pool.prepare()
            if block.shared and not block.slab.zero_copy:
                raise MappingError(
                    "this memory is shared and staged, so your own commands and its other users "
                    "would overwrite each other. Use backend.kernel, or copy it into a new region."
                )
            offset = block.offset + self.start
            if not self.size or offset & (self.pool.view_alignment - 1):
                raise ValueError(
                    f"the device can't make a buffer of {self.size} bytes at offset {self.start}: "
                    f"it needs 1 byte or more, at a multiple of {self.pool.view_alignment}."
                )
            publish(self.pool, block, self.start, self.start + self.size)
            block.exposed = True
            if not block.slab.zero_copy and block.slab.storage.memory.source in DESCRIPTOR_SOURCES:
                pin.keep = self.pool.imports.lend(block)
            return block.slab.storage.view(offset, self.size), pin

    def _array(self, info: Any) -> NDArray[Any]:
        """The bytes with no mapping, for a backend whose device is the host."""
        return make_array(self._pin(self.size), info)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _pickling().reduce(self, protocol)

    def __copy__(self) -> Any:
        return _pickling().duplicate(self)

    def __deepcopy__(self, memo: object) -> Any:
        return _pickling().duplicate(self)

    def __repr__(self) -> str:
        if self.block is None or self.pool.closed:
            return f"<MemoryRegion of {self.size} bytes, freed>"
        mapped = f", mapped {self.claim.mode!r}" if self.claim and self.claim.is_open else ""
        return f"<MemoryRegion of {self.size} bytes, {self.source.name}{mapped}>"


def _pickling() -> Any:
    """Python looks for these hooks on the class, so this one import points upwards."""
    from allocator_core.sharing import pickling

    return pickling


def make_region(pool: Pool, backend: Any, block: Block, start: int, size: int) -> MemoryRegion:
    """Wrap a block for which the caller has already counted a holder."""
    region = MemoryRegion.__new__(MemoryRegion)
    region.block = block
    region.pool = pool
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


def pool_of(backend: Any) -> Pool:
    pool: Pool | None = backend._pool
    if pool is None:
        raise TypeError(f"{type(backend).__name__}.__init__ must call Backend.__init__")
    return pool


class RegionSource:
    """The compiled base of `Backend`, so that a cache hit runs no Python code."""

    if TYPE_CHECKING:
        _pool: Pool

    def allocate(self, size: SupportsIndex, alignment: SupportsIndex = 0) -> MemoryRegion:
        """A region of `size` bytes with unspecified contents, aligned as the device needs.

        `alignment`, a power of two, asks for more. Raises `OutOfMemoryError` at exhaustion.
        """
        pool = self._pool
        if pool is None:  # Asked here first, as the call would slow a hit.
            pool = pool_of(self)
        count = small_count(size)
        block = cython.declare(Block, None)
        if count >= 0 and alignment is _ZERO and not pool.needs_drain:
            block = pool.take(count, 0)
        if block is None:
            block = self._acquire(size, alignment)
        show_in_tracemalloc(pool, block, block.size)
        return make_region(pool, self, block, 0, block.size)

    def _acquire(self, size: Any, alignment: Any) -> Block:
        pool = self._pool
        count = small_count(size)
        boundary = small_count(alignment)
        if count < 0 or boundary < 0 or boundary & (boundary - 1) or boundary >> 30:
            size = byte_count(size, "size")
            pool.refuse_impossible(size)
            count = cython.cast(cython.Py_ssize_t, size)
            boundary = cython.cast(cython.Py_ssize_t, checked_alignment(alignment))
        pool.prepare()
        return pool.acquire(count, max(boundary, pool.unit), self)
