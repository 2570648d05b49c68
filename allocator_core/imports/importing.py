# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: embedsignature=True, embedsignature.format=clinic
"""Turns what a caller passes to `import_memory` into a region."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import os
import re
import weakref
from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports.cpython.buffer import (
    PyBUF_FORMAT,
    PyBUF_STRIDES,
    PyBuffer_IsContiguous,
    PyBuffer_Release,
    PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cython.cimports.posix.fcntl import F_GETFL, O_ACCMODE, O_RDWR, O_WRONLY, fcntl
from cython.cimports.posix.stat import fstat, struct_stat

from allocator_core.access import kinds
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError, OutOfMemoryError
from allocator_core.imports import foreign, wrapping
from allocator_core.imports.exports import array_of, is_on_a_device
from allocator_core.imports.torch_storage import storage_lease
from allocator_core.regions.region import RegionSource
from allocator_core.system import memfd
from allocator_core.system.address_space import unreadable
from allocator_core.system.arguments import byte_count

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from allocator_core.access.allocation import Allocation, Segment
    from allocator_core.imports.cache import Import, ImportCache, ImportLease
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.regions.pins import Lease
    from allocator_core.regions.region import (
        BufferExporter,
        MemoryRegion,
        make_region,
        manager_of,
        small_count,
    )

_MALLOC, _DMA_BUF = MemorySource.Malloc, MemorySource.DmaBuf
_PROTECTED, _GRALLOC = MemorySource.DmaBufProtected, MemorySource.Gralloc
_OPAQUE_FD = MemorySource.OpaqueFd
_SOURCES = {source: source for source in (_MALLOC, _DMA_BUF, _PROTECTED, _GRALLOC)}
_ARRAY, _INTEGERS = np.ndarray, (int, np.integer)
_ON_HEAP = (bytes, bytearray, array.array)
_POINTERS = (ctypes._Pointer, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p)
_FIELD_NAME = re.compile(rb":[^:]*:")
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
        on_release: Callable[[], object] | None = None,
    ) -> MemoryRegion:
        """A region on `size` bytes at `offset` in memory that someone else made, and keeps.

        `memory` is a buffer object, a DLPack producer, a `pyopencl.Buffer`, or with `source` an
        address or a descriptor. Raises `MemoryImportError` if it can't be used safely.
        `on_release()` is called once, perhaps on another thread, when the region, its views, its
        commands and a channel's readers have all let go. After an error it is never called.
        """
        require_callable(on_release)
        region = _import(self, memory, source, size, offset, False)
        if on_release is not None:
            call_on_release(region, on_release)
        return region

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
            manager_of(self).prepare()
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
    request.cache, region, producer = request.manager.imports, None, None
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
            producer, region = memory, backend.import_dlpack(memory, size, request.offset)
        elif type(memory) is MemoryRegion:
            memory = memory.__array__()
        elif not PyObject_CheckBuffer(memory) and hasattr(memory, "__dlpack__"):
            producer, memory = memory, array_of(memory)
    if region is None:
        lock = request.manager.lock
        lock.enter()
        try:
            request.manager.prepare()
            region = request.take(memory, source)
        finally:
            lock.leave()
    watch_storage(region, request.owner if producer is None else producer)
    return region


def watch_storage(region: MemoryRegion, owner: object) -> None:
    """If `owner` is a PyTorch tensor, have its new import keep its memory and notice a move."""
    if owner is None or (lease := storage_lease(owner)) is None:
        return
    if isinstance(region.lease, ImportLease):  # Its export also outlasts the commands.
        imported = cython.cast(ImportLease, region.lease)
        export = imported.entry.exports.get(imported.number)
        if isinstance(export, Export):
            cython.cast(Export, export).held = lease.held
    region._add_lease(lease)


def require_callable(on_release: object) -> None:
    if on_release is not None and not callable(on_release):
        raise TypeError(f"on_release must be a function of no arguments, not {on_release!r}")


def call_on_release(region: MemoryRegion, on_release: Callable[[], object]) -> None:
    """For a new import."""
    with region.manager.lock:
        region._add_lease(region._backend._notices.lease(region.require_live(), on_release))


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
        cache: ImportCache
        offset: int
        size: int  # -1 until known, if the caller left it out
        is_trial: bool
        owner: object  # what lies under a buffer object's views, unless that is a plain heap object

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
        self.owner = None if export.is_on_heap else export.base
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
        entry = self.cache.find(space, 0, least, source, read_only)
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
                entry.allocation.drop()

        if source is _PROTECTED and not self.backend.protected_mode:
            raise MemoryImportError("protected memory needs a backend with protected_mode=True.")
        for other in self.cache.make_way(space, 0, status.st_size):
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
        storage = wrapping.wrap(self.backend, opener, status.st_size)
        entry = self.cache.add(space, 0, storage, not self.is_trial)
        return self.region(entry.allocation, self.offset, read_only, None)

    def host_memory(self, start: int, read_only: bool, export: Export | None) -> MemoryRegion:
        if not self.size:
            return self.backend.allocate(0)  # type: ignore[no-any-return]
        stop = start + self.size
        allocation = self.manager.claimed_around(start, stop)
        if allocation is not None:
            read_only = read_only or allocation.memory().read_only
            return self.region(allocation, start - allocation.address, read_only, export)
        entry = None if export is None else self.cache.find(None, start, stop, _MALLOC, read_only)
        if entry is None or not _is_unchanged(entry, export):
            place = None
            if export is None or not export.is_on_heap:
                place = self.survey(start)
                read_only = read_only or self.cache.addresses.found_read_only
            entry = self.cache.find(None, start, stop, _MALLOC, read_only)
            if entry is None or not (entry.exports or entry.place == place):
                entry = self.add_host_memory(start, read_only, place, export)
            if export is not None and not export.is_on_heap and not entry.exports:
                with contextlib.suppress(TypeError):
                    entry.witness = weakref.ref(export.base)
        return self.region(entry.allocation, start - entry.start, read_only, export)

    def survey(self, start: int) -> Any:
        try:
            return self.cache.addresses.survey(start, self.size)
        except OSError as error:
            raise MemoryImportError(f"cannot check this memory ({error}).") from None
        finally:
            if self.is_trial:
                self.cache.addresses.close()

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
        obstacle, is_alone = None, functools.partial(self.is_alone, start)
        if self.manager.copies.are_forbidden and not is_alone():
            # Whether this is refused mustn't depend on garbage, or on how soon a kernel ends.
            self.manager.collect_until(functools.partial(is_alone, True))
            self.manager.prepare()
        overlaps = not is_alone()
        if start % self.manager.view_alignment:
            obstacle = wrapping.misaligned("address", start, self.manager.view_alignment)
        elif overlaps:
            obstacle = "it overlaps another import, and a device can't have both in place"
        elif segment is not None and kinds.is_taken_whole(segment) and not self.is_all_of(export):
            obstacle = "it is part of an array that the device takes whole"
        opener = functools.partial(wrapping.open_host_memory, start, self.size, read_only, place)
        storage = None
        if segment is not None and not (obstacle or read_only):
            storage = kinds.window_on(segment, opener)
        storage = storage or wrapping.wrap(self.backend, opener, self.size, obstacle)
        reusable = storage.outlives_memory and not overlaps and not self.is_trial
        entry = self.cache.add(None, start, storage, reusable)
        self.cache.note_place(entry, place)
        return entry

    def is_alone(self, start: int, waits: bool = False) -> bool:
        """Whether no import that is in use overlaps these addresses."""
        if waits:
            self.cache.collect(True)
        return not self.cache.make_way(None, start, start + self.size)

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
        entry = self.cache.find(space, 0, 1, _GRALLOC, found.root_is_read_only)
        if entry is None:
            self.cache.make_way(space, 0, 1)
            entry = self.cache.add(
                space, 0, wrapping.wrap(self.backend, found.open, self.size), False
            )
        return self.region(
            entry.allocation, found.offset + self.offset, found.read_only, found.owners
        )

    def region(
        self, allocation: Allocation, start: int, read_only: bool, export: object
    ) -> MemoryRegion:
        allocation.retain()
        region = make_region(self.manager, self.backend, allocation, start, self.size)
        region.imported, region.read_only = True, read_only
        entry = self.cache.by_allocation.get(allocation)
        if entry is not None:
            region.lease = self.cache.lease(entry, export)
        elif read_only:
            region.lease = Lease()  # for the private pages of its arrays
        offset = allocation.offset + start
        if self.manager.copies.are_forbidden and region._lead():
            region = None  # type: ignore[assignment]
            obstacle = wrapping.misaligned("offset", offset, self.manager.view_alignment)
            raise wrapping.forbidden(self.size, obstacle)
        return region


def _is_unchanged(entry: Import, export: Any) -> bool:
    """Whether the pages at its addresses are known to be those that were wrapped."""
    if entry.exports:
        return True
    if export.is_on_heap:
        return entry.place is None
    return entry.witness is not None and entry.witness() is export.base


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Export:
    """While this exists, its owner can be neither resized nor closed."""

    if TYPE_CHECKING:
        view: Any
        beneath: Export | None
        base: Any  # the object under all the views
        held: object  # whatever else keeps that object's memory
        is_numpys: bool  # NumPy allocated the memory
        is_on_heap: bool  # so no file lies under it

    def take(self, owner: object, flags: int) -> int:
        # With no GIL, an `mmap` may count its exports under no lock of its own.
        with cython.critical_section(owner):
            PyObject_GetBuffer(owner, cython.address(self.view), flags)
        return 0

    def release(self) -> None:
        """End it ahead of its finaliser, which with no GIL may be left to an idle thread."""
        self._release_view()
        self.held = None
        if self.beneath is not None:
            self.beneath._release_view()

    def __dealloc__(self) -> None:
        self._release_view()

    def _release_view(self) -> None:
        if cython.cast(cython.p_void, self.view.obj):
            owner = self.view.obj
            with cython.critical_section(owner):
                PyBuffer_Release(cython.address(self.view))


def export_of(owner: Any) -> Export:
    """Raises `MemoryImportError` unless the owner is plain bytes in C order."""
    export = Export.__new__(Export)
    is_array = isinstance(owner, _ARRAY)
    try:
        # NumPy has no format to give for some types, such as bfloat16.
        flags = PyBUF_STRIDES if is_array else PyBUF_STRIDES | PyBUF_FORMAT
        export.take(owner, flags)
        base = owner
        while True:
            if isinstance(base, _ARRAY) and base.base is not None:
                base = base.base
            elif type(base) is memoryview and base.obj is not None:
                base = base.obj
            elif not PyObject_CheckBuffer(base) and isinstance(getattr(base, "base", None), _ARRAY):
                base = base.base  # what `as_strided` puts between two arrays
            else:
                break
        export.base = base
        export.is_numpys = isinstance(base, _ARRAY)
        export.is_on_heap = export.is_numpys or type(base) in _ON_HEAP
        if base is not owner and not export.is_numpys and PyObject_CheckBuffer(base):
            # An array doesn't keep the object that it lies on from being closed.
            export.beneath = Export.__new__(Export)
            export.beneath.take(base, PyBUF_STRIDES)
    except (BufferError, ValueError) as error:
        fault = f"it gives no access to its memory ({error})"
    else:
        if is_array:
            has_objects = owner.dtype.hasobject
        else:
            layout = b""
            if export.view.format != cython.NULL:
                layout = export.view.format
            has_objects = b"O" in layout and b"O" in _FIELD_NAME.sub(b"", layout)
        if has_objects:
            fault = "it holds Python objects"
        elif not export.view.ndim and isinstance(owner, _POINTERS):
            fault = "it is a pointer. Pass its address as an int, with source= and size="
        elif PyBuffer_IsContiguous(cython.address(export.view), ord("C")):
            return export
        elif PyBuffer_IsContiguous(cython.address(export.view), ord("F")):
            fault = "it is in Fortran order, not C-contiguous. Import its transpose, or copy it"
        else:
            fault = (
                "it is strided, not contiguous. Import it into a tensor with the same strides, "
                "import the array it is a view of, or copy it"
            )
    raise MemoryImportError(f"cannot import this {type(owner).__name__}: {fault}.")
