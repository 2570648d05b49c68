"""Turns what a caller passes to `import_memory` into a region."""

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from allocator_core.access import kinds
from allocator_core.access.allocation import Allocation, Segment
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError, OutOfMemoryError
from allocator_core.imports import foreign, wrapping
from allocator_core.imports.cache import Import, ImportCache
from allocator_core.imports.exports import Export, array_of, has_buffer, is_on_a_device
from allocator_core.imports.torch_storage import storage_lease
from allocator_core.regions.region import BufferExporter, MemoryRegion, RegionSource, manager_of
from allocator_core.system.address_space import survey, unreadable
from allocator_core.system.arguments import byte_count
from allocator_core.system.interrupts import uninterrupted

_MALLOC, _DMA_BUF = MemorySource.Malloc, MemorySource.DmaBuf
_PROTECTED, _GRALLOC = MemorySource.DmaBufProtected, MemorySource.Gralloc
_SOURCES = {int(source): source for source in (_MALLOC, _DMA_BUF, _PROTECTED, _GRALLOC)}
_TOO_LARGE = 1 << 62


class Importer(RegionSource):
    """The base of `Backend` that imports."""

    def import_memory(
        self,
        memory: Any,
        source: MemorySource | None = None,
        *,
        size: int | None = None,
        offset: int = 0,
        on_release: Callable[[], object] | None = None,
    ) -> MemoryRegion:
        """A region on `size` bytes at `offset` in memory that someone else made, and keeps.

        `memory` is a buffer object, a DLPack producer, a `pyopencl.Buffer`, or with `source` an
        address or a descriptor. Raises `MemoryImportError` if it can't be used safely.
        `on_release()` is called once, perhaps on another thread, when the region, its views, its
        commands and a channel's readers have all let go. After an error it is never called.
        """
        return Request(self, size, offset).take(memory, source, on_release)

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
            Request(self, size, offset, is_trial=True).take(memory, source)
        except (MemoryImportError, OutOfMemoryError):
            return False
        finally:
            manager_of(self).prepare()
        return True


class Request:
    """One call. What a trial wraps is never cached."""

    def __init__(self, backend: Any, size: int | None, offset: int, is_trial: bool = False) -> None:
        self._backend, self._manager, self._is_trial = backend, manager_of(backend), is_trial
        self._cache: ImportCache = self._manager.imports
        self._offset = _count(offset, "offset")
        self._size = -1 if size is None else _count(size, "size")  # -1 until it is known

    def take(
        self,
        memory: Any,
        source: MemorySource | None,
        on_release: Callable[[], object] | None = None,
        origin: object = None,
    ) -> MemoryRegion:
        """`origin` is what the user passed, if `memory` is an array that was made of that."""
        if on_release is not None and not callable(on_release):
            raise TypeError(f"on_release must be a function of no arguments, not {on_release!r}")
        try:
            region = self._take(memory, _checked_source(source, memory), origin)
        except BaseException as error:
            # Its exports and views would keep the caller from closing or using the memory.
            traceback.clear_frames(error.__traceback__)
            raise
        if on_release is not None:
            with self._manager.lock:
                region._add_lease(self._backend._notices.lease(region._allocation(), on_release))
        return region

    def _take(self, memory: Any, source: MemorySource | None, origin: object) -> MemoryRegion:
        if isinstance(memory, (int, np.integer)) and not isinstance(memory, bool):
            with self._manager.lock:
                self._manager.prepare()
                return self._number(int(memory), source)
        # Before the lock is taken, as a producer runs code of its own and a view may wait.
        if isinstance(memory, BufferExporter):
            memory = memory._bytes()
        is_region = isinstance(memory, MemoryRegion)
        if is_region and memory._backend is self._backend and source in (None, _MALLOC):
            self._fit(memory.size)
            return memory._part(self._offset, self._size, True)  # type: ignore[no-any-return]
        if is_on_a_device(memory):
            return self._device_array(memory, source)
        if is_region:
            memory = memory.__array__()
        elif not has_buffer(memory) and hasattr(memory, "__dlpack__"):
            origin, memory = memory, array_of(memory)
        is_buffer = has_buffer(memory)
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
        with self._manager.lock:
            self._manager.prepare()
            return self._buffer(memory, origin) if is_buffer else self._device_buffer(memory)

    def _fit(self, available: int) -> None:
        if self._offset + max(self._size, 0) > available:
            wanted = "" if self._size < 0 else f"{self._size} bytes "
            raise MemoryImportError(
                f"cannot import {wanted}at offset {self._offset}: the memory is too short, "
                f"with {available} bytes."
            )
        if self._size < 0:
            self._size = available - self._offset

    def _number(self, number: int, source: MemorySource | None) -> MemoryRegion:
        if source is _DMA_BUF or source is _PROTECTED:
            return self._descriptor(number, source)
        if source is None:
            raise TypeError("an int needs source=: Malloc for an address, or DmaBuf")
        if source is _GRALLOC:
            raise MemoryImportError(
                "a bare cl_mem can't be checked: wrap it with pyopencl.Buffer.from_int_ptr."
            )
        if self._size < 0:
            raise TypeError("an address needs size=")
        start = number + self._offset
        if number < 0 or start >= _TOO_LARGE:
            raise unreadable(start, self._size, start)
        return self._host_memory(start, False, None)

    def _descriptor(self, descriptor: int, source: MemorySource) -> MemoryRegion:
        """The whole file is wrapped once, so that the planes of a frame share one allocation."""
        space, size, read_only = foreign.file_of(descriptor)
        entry = self._cache.find(space, 0, self._offset + max(self._size, 1), source, read_only)
        # A file may have grown since it was wrapped. Past our own region lies only padding.
        if entry is not None and (entry.is_own or entry.allocation.size == size):
            self._fit(entry.allocation.size)
            with contextlib.suppress(ReferenceError):  # Our own region was dropped just now.
                return self._region(entry.allocation, self._offset, read_only, None)

        if source is _PROTECTED and not self._backend.protected_mode:
            raise MemoryImportError("protected memory needs a backend with protected_mode=True.")
        for other in self._cache.make_way(space, 0, size):
            if (other.source is _PROTECTED) != (source is _PROTECTED):
                raise MemoryImportError(
                    f"cannot import descriptor {descriptor} as {source.name}: "
                    f"its memory is in use as {other.source.name}."
                )
        if size:
            self._fit(size)
        opener = functools.partial(foreign.open_descriptor, descriptor, source, size, read_only)
        with uninterrupted:  # Only a lease's end closes the duplicate.
            storage = wrapping.wrap(self._backend, opener, size)
            entry = self._cache.add(space, 0, storage, not self._is_trial, None)
            return self._region(entry.allocation, self._offset, read_only, None)

    def _buffer(self, memory: Any, origin: object) -> MemoryRegion:
        export = Export(memory)
        self._fit(export.size)
        lease = None if self._is_trial else storage_lease(origin) or storage_lease(export.base)
        if lease is not None and export.size:
            lease.require_address(export.address)
            export.held = lease.held  # An export also outlasts the commands.
        region = self._host_memory(export.address + self._offset, export.read_only, export)
        if lease is not None:
            region._add_lease(lease)
        return region

    def _host_memory(self, start: int, read_only: bool, export: Export | None) -> MemoryRegion:
        if not self._size:
            return self._backend.allocate(0)  # type: ignore[no-any-return]
        cache, stop = self._cache, start + self._size
        if (allocation := self._manager.claimed_around(start, stop)) is not None:
            segment = allocation.segment
            # A caller's object can be writable though its bytes were imported read-only before.
            if export is None or read_only or not (segment.is_callers and segment.read_only):
                read_only = read_only or segment.read_only
                return self._region(allocation, start - allocation.address, read_only, export)
        entry = None if export is None else cache.find(None, start, stop, _MALLOC, read_only)
        if entry is None or export is None or not _is_unchanged(entry, export):
            place = None
            if export is None or not export.is_on_heap:
                try:
                    place, has_read_only_pages = survey(start, self._size)
                except OSError as error:
                    raise MemoryImportError(f"cannot check this memory ({error}).") from None
                read_only = read_only or has_read_only_pages
                entry = cache.find(None, start, stop, _MALLOC, read_only)
            if entry is None or not (entry.exports or entry.place == place):
                entry = self._add_host_memory(start, read_only, place, export)
            if export is not None and not export.is_on_heap and not entry.exports:
                with contextlib.suppress(TypeError):
                    entry.witness = weakref.ref(export.base)
        return self._region(entry.allocation, start - entry.start, read_only, export)

    def _add_host_memory(
        self, start: int, read_only: bool, place: Any, export: Export | None
    ) -> Import:
        manager, size = self._manager, self._size
        segment = self._segment_under(start)
        # An array from `use_for_numpy` owns its bytes. Any other view may have outlived its region.
        if segment is not None and (export is None or not export.is_numpys):
            raise MemoryImportError(
                "cannot import this memory: it is this backend's own, and no open mapping "
                "holds all of it. Use its region, or import the array while it is mapped."
            )
        if manager.copies.are_forbidden and not self._is_alone(start):
            # Whether this is refused mustn't depend on garbage, or on how soon a kernel ends.
            manager.collect_until(functools.partial(self._is_alone, start, True))
            manager.prepare()
        obstacle, overlaps = None, not self._is_alone(start)
        if start % manager.view_alignment:
            obstacle = wrapping.misaligned("address", start, manager.view_alignment)
        elif overlaps:
            obstacle = "it overlaps another import, and a device can't have both in place"
        elif segment and export and kinds.is_taken_whole(segment) and export.base.nbytes != size:
            obstacle = "it is part of an array that the device takes whole"
        opener = functools.partial(wrapping.open_host_memory, start, size, read_only, place)
        storage = None
        if segment is not None and not (obstacle or read_only):
            storage = kinds.window_on(segment, opener)
        storage = storage or wrapping.wrap(self._backend, opener, size, obstacle)
        reusable = storage.outlives_memory and not overlaps and not self._is_trial
        return self._cache.add(None, start, storage, reusable, place)

    def _is_alone(self, start: int, waits: bool = False) -> bool:
        """Whether no import that is in use overlaps these addresses."""
        if waits:
            self._cache.collect(True)
        return not self._cache.make_way(None, start, start + self._size)

    def _segment_under(self, start: int) -> Segment | None:
        """The plugin's memory, or an imported descriptor's, that the range reaches into."""
        segments = self._manager.segments.overlapping(start, start + self._size)
        return next((segment for segment in segments if not segment.is_callers), None)

    def _device_array(self, producer: Any, source: MemorySource | None) -> MemoryRegion:
        if source is not None:
            raise MemoryImportError(f"an array on a device is OpaqueFd, not {source.name}.")
        size = None if self._size < 0 else self._size
        region: MemoryRegion = self._backend.import_dlpack(producer, size, self._offset)
        if (lease := storage_lease(producer)) is not None:
            region._add_lease(lease)
        return region

    def _device_buffer(self, buffer: Any) -> MemoryRegion:
        found = self._backend.inspect_buffer(buffer)
        self._fit(found.size)
        if found.pin is not None and (ours := found.pin._place_in(self._manager)) is not None:
            allocation, start, read_only = ours
            start += found.pin_offset + self._offset
            return self._region(allocation, start, read_only, None)
        space, start = (found.identity,), found.offset + self._offset
        entry = self._cache.find(space, 0, 1, _GRALLOC, found.root_is_read_only)
        if entry is None:
            self._cache.make_way(space, 0, 1)
            storage = wrapping.wrap(self._backend, found.open, self._size)
            entry = self._cache.add(space, 0, storage, False, None)
        return self._region(entry.allocation, start, found.read_only, found.owners)

    def _region(
        self, allocation: Allocation, start: int, read_only: bool, export: object
    ) -> MemoryRegion:
        manager = self._manager
        region = self._cache.region(self._backend, allocation, start, self._size, read_only, export)
        if manager.copies.are_forbidden and region._lead():
            offset, alignment = allocation.offset + start, manager.view_alignment
            raise wrapping.forbidden(self._size, wrapping.misaligned("offset", offset, alignment))
        return region


def _count(value: Any, name: str) -> int:
    count = byte_count(value, name)
    if count >= _TOO_LARGE:
        raise MemoryImportError(f"cannot import with {name}={count}: no memory is that large.")
    return count


def _checked_source(source: Any, memory: Any) -> MemorySource | None:
    if source is None or (source is MemorySource.OpaqueFd and is_on_a_device(memory)):
        return None
    if isinstance(source, bool) or not isinstance(source, int):
        raise TypeError(f"source must be a MemorySource, not {source!r}")
    if (known := _SOURCES.get(int(source))) is None:
        raise MemoryImportError(
            f"cannot import from source {source!r}: it must be exactly one of "
            "MemorySource.Malloc, DmaBuf, DmaBufProtected and Gralloc. OpaqueFd memory comes only "
            "as a CUDA array."
        )
    return known


def _is_unchanged(entry: Import, export: Export) -> bool:
    """Whether the pages at its addresses are known to be those that were wrapped."""
    if entry.exports:
        return True
    if export.is_on_heap:
        return entry.place is None
    return entry.witness is not None and entry.witness() is export.base
