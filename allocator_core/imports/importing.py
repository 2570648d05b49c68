# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: embedsignature=True, embedsignature.format=clinic
"""Turns what a caller passes to `import_memory` into a region."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.cpython.buffer import PyObject_CheckBuffer
from cython.cimports.posix.fcntl import F_GETFL, O_ACCMODE, O_RDWR, O_WRONLY, fcntl
from cython.cimports.posix.stat import fstat, struct_stat

from allocator_core.access.storage import Memory, Window
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError, OutOfMemoryError, format_bytes
from allocator_core.imports import foreign
from allocator_core.regions.region import RegionSource
from allocator_core.system import mapped_dma_buf, memfd
from allocator_core.system.address_space import MappedFile, unreadable
from allocator_core.system.arguments import byte_count
from allocator_core.system.host import HostMemory

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from allocator_core.access.storage import Storage
    from allocator_core.imports.book import Import, Imports
    from allocator_core.imports.exports import Export, array_of, export_of, is_on_a_device
    from allocator_core.regions.allocation import Allocation, Segment
    from allocator_core.regions.buffers import BufferExporter
    from allocator_core.regions.claims import claim_around
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.regions.region import MemoryRegion, make_region, manager_of, small_count

_MALLOC, _DMA_BUF = MemorySource.Malloc, MemorySource.DmaBuf
_PROTECTED, _GRALLOC = MemorySource.DmaBufProtected, MemorySource.Gralloc
_OPAQUE_FD = MemorySource.OpaqueFd
_SOURCES = {source: source for source in (_MALLOC, _DMA_BUF, _PROTECTED, _GRALLOC)}
_ARRAY, _INTEGERS = np.ndarray, (int, np.integer)
_F_GET_SEALS = cython.declare(cython.int, memfd.F_GET_SEALS)
_WRITE_SEALS = cython.declare(cython.int, memfd.SEAL_WRITE | memfd.SEAL_FUTURE_WRITE)
_O_PATH = cython.declare(cython.int, os.O_PATH)


class Importer(RegionSource):
    """The compiled base of `Backend` that imports."""

    def import_memory(
        self,
        memory: Any,
        source: MemorySource | None = None,
        *,
        size: int | None = None,
        offset: int = 0,
    ) -> MemoryRegion:
        """A region on `size` bytes at `offset` in memory that someone else made, and keeps.

        `memory` is a buffer object, a DLPack producer, a `pyopencl.Buffer`, or with `source` an
        address or a descriptor. Raises `MemoryImportError` if it can't be used safely.
        """
        return _import(self, memory, source, size, offset, False)

    def can_import(
        self,
        memory: Any,
        source: MemorySource | None = None,
        *,
        size: int | None = None,
        offset: int = 0,
    ) -> bool:
        """Whether `import_memory` works, found by trying it. Nothing is kept."""
        try:
            _import(self, memory, source, size, offset, True)
        except (MemoryImportError, OutOfMemoryError):
            return False
        finally:
            manager_of(self).pool.prepare()
        return True


def _import(
    backend: Any, memory: Any, source: Any, size: Any, offset: Any, is_trial: bool
) -> MemoryRegion:
    """What a trial wraps is never cached."""
    request = Request.__new__(Request)
    request.backend = backend
    request.manager = manager_of(backend)
    request.offset = _count(offset, "offset")
    request.size = -1 if size is None else _count(size, "size")
    request.is_trial = is_trial
    if source is _OPAQUE_FD and is_on_a_device(memory):
        source = None
    if source is not None and source is not _MALLOC and source is not _DMA_BUF:
        source = _checked_source(source)
    if type(memory) is not _ARRAY and type(memory) is not int:
        # Before the lock is taken, as a producer runs code of its own and a view may wait.
        if isinstance(memory, BufferExporter):
            memory = memory._bytes()
        if (
            type(memory) is MemoryRegion
            and memory._backend is backend
            and source in (None, _MALLOC)
        ):
            return request.own_region(memory)
        if is_on_a_device(memory):
            if source is not None:
                raise MemoryImportError(f"an array on a device is OpaqueFd, not {source.name}.")
            return backend.import_dlpack(memory, size, request.offset)  # type: ignore[no-any-return]
        if type(memory) is MemoryRegion:
            memory = memory.__array__()
        elif not PyObject_CheckBuffer(memory) and hasattr(memory, "__dlpack__"):
            memory = array_of(memory)
    lock = request.manager.timeline.lock
    lock.enter()
    try:
        request.manager.pool.prepare()
        request.book = request.manager.imports
        return request.take(memory, source)
    finally:
        lock.leave()


def _count(value: Any, name: str) -> int:
    count = small_count(value)
    if count < 0 or count >> 62:
        value = byte_count(value, name)
        if value >> 62:
            raise MemoryImportError(f"cannot import with {name}={value}: no memory is that large.")
        count = value
    return count


def _checked_source(source: Any) -> MemorySource:
    if isinstance(source, bool) or not isinstance(source, int):
        raise TypeError(f"source must be a MemorySource, not {source!r}")
    known = _SOURCES.get(source)  # type: ignore[call-overload]
    if known is None:
        raise MemoryImportError(
            f"cannot import from source {source!r}: it must be exactly one of "
            "MemorySource.Malloc, DmaBuf, DmaBufProtected and Gralloc. OpaqueFd memory comes only "
            "as a CUDA array."
        )
    return known  # type: ignore[no-any-return]


@cython.no_gc
@cython.freelist(2)
@cython.cclass
class Request:
    """One call."""

    if TYPE_CHECKING:
        backend: Any
        manager: MemoryManager
        book: Imports
        offset: int
        size: int  # -1 until known, if the caller left it out
        is_trial: bool

    def take(self, memory: Any, source: MemorySource | None) -> MemoryRegion:
        if type(memory) is int or (
            type(memory) is not _ARRAY
            and isinstance(memory, _INTEGERS)
            and type(memory) is not bool
        ):
            number = int(memory)
            if source is _DMA_BUF or source is _PROTECTED:
                return self.descriptor(number, source)
            if source is None:
                raise TypeError("an int needs source=: Malloc for an address, or DmaBuf")
            if source is _GRALLOC:
                raise MemoryImportError(
                    "a bare cl_mem can't be checked: wrap it with pyopencl.Buffer.from_int_ptr."
                )
            if self.size < 0:
                raise TypeError("an address needs size=")
            start = small_count(number)
            if start < 0 or start >> 62 or (start + self.offset) >> 62:
                raise unreadable(number + self.offset, self.size, number + self.offset)
            return self.host_memory(start + self.offset, False, None)
        is_buffer = PyObject_CheckBuffer(memory)
        if not is_buffer and not hasattr(memory, "int_ptr"):
            raise TypeError(
                "memory must be a buffer object, a DLPack producer, an address, a descriptor or a "
                f"pyopencl.Buffer, not {type(memory).__name__}"
            )
        actual = _MALLOC if is_buffer else _GRALLOC
        if source is not None and source is not actual:
            raise MemoryImportError(
                f"a {type(memory).__name__} is {actual.name} memory, not {source.name}."
            )
        if not is_buffer:
            return self.device_buffer(memory)
        export = export_of(memory)
        self.fit(export.view.len)
        address = cython.cast(cython.Py_ssize_t, export.view.buf)
        return self.host_memory(address + self.offset, export.view.readonly, export)

    def own_region(self, whole: MemoryRegion) -> MemoryRegion:
        """The backend has this memory already, so nothing is mapped or wrapped."""
        self.fit(whole.size)
        region = whole._part(self.offset, self.size)
        region.imported = True
        return region

    def fit(self, available: int) -> int:
        if self.offset + max(self.size, 0) > available:
            wanted = "" if self.size < 0 else f"{self.size} bytes "
            raise MemoryImportError(
                f"cannot import {wanted}at offset {self.offset}: the memory is too short, "
                f"with {available} bytes."
            )
        if self.size < 0:
            self.size = available - self.offset
        return 0

    def descriptor(self, descriptor: int, source: MemorySource) -> MemoryRegion:
        """The whole file is wrapped once, so that the planes of a frame share one allocation."""
        status = cython.declare(struct_stat)
        if not 0 <= descriptor <= 0x7FFFFFFF or fstat(descriptor, cython.address(status)):
            raise MemoryImportError(f"cannot import descriptor {descriptor}: it is closed.")
        flags = fcntl(descriptor, F_GETFL)
        if flags & O_ACCMODE == O_WRONLY or flags & _O_PATH:
            raise MemoryImportError(
                f"cannot import descriptor {descriptor}: it isn't open for reading, or is a pipe."
            )
        seals = fcntl(descriptor, _F_GET_SEALS)
        read_only = flags & O_ACCMODE != O_RDWR or (seals > 0 and seals & _WRITE_SEALS != 0)
        space = (status.st_dev, status.st_ino)
        least = self.offset + max(self.size, 1)
        entry = self.book.find(space, 0, least, source, read_only)
        # A file may have grown since it was wrapped. Past our own region lies only padding.
        if (
            entry is not None
            and (entry.is_own or entry.allocation.size == status.st_size)
            and entry.allocation.retain_if_held()
        ):
            try:
                self.fit(entry.allocation.size)
                return self.region(entry.allocation, self.offset, read_only, None)
            finally:
                self.manager.drop(entry.allocation)

        if source is _PROTECTED and self.manager.pool.source is not _PROTECTED:
            raise MemoryImportError("protected memory needs a backend with protected_mode=True.")
        for other in self.book.make_way(space, 0, status.st_size):
            if (other.source is _PROTECTED) != (source is _PROTECTED):
                raise MemoryImportError(
                    f"cannot import descriptor {descriptor} as {source.name}: "
                    f"its memory is in use as {other.source.name}."
                )
        if status.st_size:
            self.fit(status.st_size)
        opener = functools.partial(
            foreign.open_descriptor, descriptor, source, status.st_size, read_only
        )
        entry = self.book.add(space, 0, self.wrap(opener, None), not self.is_trial)
        return self.region(entry.allocation, self.offset, read_only, None)

    def host_memory(self, start: int, read_only: bool, export: Export | None) -> MemoryRegion:
        if not self.size:
            return self.backend.allocate(0)  # type: ignore[no-any-return]
        stop = start + self.size
        claim = claim_around(self.manager, start, stop) if self.manager.claims else None
        if claim is not None:
            allocation = claim.allocation
            read_only = read_only or allocation.segment.storage.memory.read_only
            return self.region(
                allocation,
                start - allocation.segment.address - allocation.offset,
                read_only,
                export,
            )
        entry = None if export is None else self.book.find(None, start, stop, _MALLOC, read_only)
        if entry is None or not _is_unchanged(entry, export):
            place = None
            if export is None or not export.is_on_heap:
                place = self.survey(start)
                read_only = read_only or self.book.addresses.found_read_only
            entry = self.book.find(None, start, stop, _MALLOC, read_only)
            if entry is None or not (entry.exports or entry.place == place):
                entry = self.add_host_memory(start, read_only, place, export)
            if export is not None and not export.is_on_heap and not entry.exports:
                with contextlib.suppress(TypeError):
                    entry.witness = weakref.ref(export.base)
        return self.region(entry.allocation, start - entry.start, read_only, export)

    def survey(self, start: int) -> Any:
        try:
            return self.book.addresses.survey(start, self.size)
        except OSError as error:
            raise MemoryImportError(f"cannot check this memory ({error}).") from None
        finally:
            if self.is_trial:
                self.book.addresses.close()

    def add_host_memory(
        self, start: int, read_only: bool, place: Any, export: Export | None
    ) -> Import:
        stop = start + self.size
        segment = self.segment_under(start, stop)
        # An array from `use_for_numpy` owns its bytes. Any other view may have outlived its region.
        if segment is not None and (export is None or not export.is_numpys):
            raise MemoryImportError(
                "cannot import this memory: it is this backend's own, and no open mapping "
                "holds all of it. Use its region, or import the array while it is mapped."
            )
        obstacle = None
        overlaps = bool(self.book.make_way(None, start, stop))
        if overlaps and self.manager.require_zero_copy:
            # Whether this is refused mustn't depend on how soon a dropped import's kernel ends.
            self.book.collect(True)
            overlaps = bool(self.book.make_way(None, start, stop))
        if start % self.manager.view_alignment:
            obstacle = _misaligned("address", start, self.manager.view_alignment)
        elif overlaps:
            obstacle = "it overlaps another import, and a device can't have both in place"
        elif segment is not None and segment.storage.native and not self.is_all_of(export):
            obstacle = "it is part of an array that the device takes whole"
        opener = functools.partial(_open_host_memory, start, self.size, read_only, place)
        if segment is not None and segment.zero_copy and not (obstacle or read_only):
            storage: Storage = Window(opener(), segment.storage)
        else:
            storage = self.wrap(opener, obstacle)
        reusable = storage.outlives_memory and not overlaps and not self.is_trial
        entry = self.book.add(None, start, storage, reusable)
        self.book.note_place(entry, place)
        return entry

    def is_all_of(self, export: Export | None) -> bool:
        return export is not None and bool(export.base.nbytes == self.size)

    def segment_under(self, start: int, stop: int) -> Segment | None:
        """The plugin's memory, or an imported descriptor's, that a range reaches into."""
        for segment in self.manager.segments.overlapping(start, stop):
            if not segment.is_callers:
                return segment  # type: ignore[no-any-return]
        return None

    def device_buffer(self, buffer: Any) -> MemoryRegion:
        found = self.backend.inspect_buffer(buffer)
        self.fit(found.size)
        if found.pin is not None:
            pin = found.pin
            if pin.manager is self.manager:
                start = pin.start + found.pin_offset + self.offset
                return self.region(pin.allocation, start, not pin.writable, None)
        space = (found.identity,)
        entry = self.book.find(space, 0, 1, _GRALLOC, found.root_is_read_only)
        if entry is None:
            self.book.make_way(space, 0, 1)
            entry = self.book.add(space, 0, self.wrap(found.open, None), False)
        return self.region(
            entry.allocation, found.offset + self.offset, found.read_only, found.owners
        )

    def wrap(self, open_memory: Callable[[], Memory], obstacle: str | None) -> Storage:
        for is_last_try in (False, True):
            memory = None
            try:
                memory = open_memory()
                return _storage_for(self.backend, memory, obstacle)
            except BaseException as error:
                if memory is not None:
                    memory.release()
                if not self.backend.is_exhaustion(error):
                    raise
                if is_last_try:
                    raise OutOfMemoryError(
                        f"cannot import {format_bytes(max(self.size, 0))}: {error}. Free regions."
                    ) from None
            self.manager.pool.trim()
        raise AssertionError

    def region(
        self, allocation: Allocation, start: int, read_only: bool, export: object
    ) -> MemoryRegion:
        allocation.retain()
        region = make_region(self.manager, self.backend, allocation, start, self.size)
        region.imported, region.read_only = True, read_only
        entry = self.book.by_allocation.get(allocation)
        if entry is not None:
            region.lease = self.book.lease(entry, export)
        offset = allocation.offset + start
        if self.manager.require_zero_copy and self.size and offset % self.manager.view_alignment:
            region = None  # type: ignore[assignment]
            raise _forbidden(self.size, _misaligned("offset", offset, self.manager.view_alignment))
        return region


def _open_host_memory(start: int, size: int, read_only: bool, place: Any) -> Memory:
    if place is None:
        view = HostMemory(start, size)
    elif mapped_dma_buf.is_dma_buf_at(start):
        view = mapped_dma_buf.MappedDmaBuf(start, size, place[0])
    else:
        view = MappedFile(start, size)
    return Memory(_MALLOC, start, size, view, _nothing, read_only)


def _is_unchanged(entry: Import, export: Any) -> bool:
    """Whether the pages at its addresses are known to be those that were wrapped."""
    if entry.exports:
        return True
    if export.is_on_heap:
        return entry.place is None
    return entry.witness is not None and entry.witness() is export.base


def _storage_for(backend: Any, memory: Memory, obstacle: str | None) -> Storage:
    if int(memory.source) & ~int(backend.sources):
        raise MemoryImportError(f"the {backend.name} backend takes no {memory.source.name} memory.")
    if memory.size > (backend.largest_allocation or memory.size):
        raise MemoryImportError(
            f"cannot import {format_bytes(memory.size)}: the device takes at most "
            f"{format_bytes(backend.largest_allocation)} in one piece."
        )
    storage: Storage = backend.wrap_import(memory, obstacle)
    if (
        backend._manager.require_zero_copy
        and not storage.zero_copy
        and memory.source is not _GRALLOC
    ):
        storage.release()
        if memory.read_only and obstacle is None:
            obstacle = "it is read-only, and the device could write to it in place"
        raise _forbidden(memory.size, obstacle or "this device doesn't work on host memory")
    return storage


def _misaligned(what: str, number: int, needed: int) -> str:
    return f"its {what} is aligned to {number & -number} bytes and the device needs {needed}"


def _forbidden(size: int, obstacle: str) -> MemoryImportError:
    return MemoryImportError(
        f"require_zero_copy=True forbids importing {format_bytes(size)} by copy: {obstacle}."
    )


def _nothing() -> None:
    """The caller keeps what it passed."""
