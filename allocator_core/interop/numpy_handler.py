# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""NumPy's allocation handler (NEP 49), served from a pool, and the block that installs it."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.interop.numpy_api import (
    PyArray_ImportNumPyAPI,
    PyCapsule_New,
    PyDataMem_DefaultHandler,
    PyDataMem_Handler,
    PyDataMem_SetHandler,
    capsule_context,
)
from cython.cimports.allocator_core.system.bits import leading_zeros
from cython.cimports.allocator_core.system.interrupts import raise_later
from cython.cimports.allocator_core.system.pages import is_resident, resident_eighths
from cython.cimports.cpython.exc import PyErr_Fetch, PyErr_Restore
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.pycapsule import (
    PyCapsule_GetPointer,
    PyCapsule_SetContext,
    PyCapsule_SetPointer,
)
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.libc.string import memcpy, memset, strcpy
from cython.cimports.posix.mman import MADV_DONTNEED, MADV_FREE, madvise

from allocator_core.interop.malloc import Malloc
from allocator_core.system.host import PAGE

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.interop.bare_pool import BarePool

    Pointer = Any
    _clearings: Any = None  # for each magnitude of size, how many in a row were found resident
    atomics: Any = None
    place_of: Any = None

# From the first size glibc's calloc is lazy on new memory, and from the second on any.
_MAPPED_BY_MALLOC = 128 << 10
_ALWAYS_MAPPED_BY_MALLOC = 32 << 20
# Below this, finding the file under an array takes longer than clearing it.
_WORTH_A_FILE_LOOKUP = 1 << 20
_WORTH_A_TRIAL, _CLEARINGS_PER_TRIAL = 1 << 20, 256
_page_mask = PAGE - 1

_open_entries: contextvars.ContextVar[tuple[object, tuple[Entry, ...]]]
_open_entries = contextvars.ContextVar("NumPy's allocators", default=(None, ()))

PyArray_ImportNumPyAPI()
_numpy = cython.address(
    cython.cast(
        cython.pointer[PyDataMem_Handler],
        PyCapsule_GetPointer(cython.cast(object, PyDataMem_DefaultHandler), b"mem_handler"),
    ).allocator
)


class Handler(Malloc):
    """Serves one backend's arrays, each of which keeps it alive through a capsule."""

    if TYPE_CHECKING:
        callbacks: Any

    def __init__(self, backend: Backend | BarePool) -> None:
        Malloc.__init__(self, backend, "NumPy")
        self.has_device = backend.name != "host"
        self.has_margins = self.pool.settings.margin > 0
        # Dropping resident pages that a plugin or a driver has pinned would cut its device off.
        self.may_drop_pages = self.pool.upstream.can_purge and not self.has_device
        self.is_bypassed = False
        strcpy(self.callbacks.name, b"allocator_core")
        self.callbacks.version = 1
        self.callbacks.allocator.ctx = cython.cast(cython.p_void, self)
        self.callbacks.allocator.malloc = _malloc
        self.callbacks.allocator.calloc = _calloc
        self.callbacks.allocator.realloc = _realloc
        self.callbacks.allocator.free = _free

    def capsule(self) -> object:
        capsule = PyCapsule_New(cython.address(self.callbacks), b"mem_handler", _destroy)
        Py_INCREF(self)
        PyCapsule_SetContext(capsule, cython.cast(cython.p_void, self))
        return capsule

    def become_default(self) -> None:
        """Serve every thread and context that has no other handler, for good.

        Arrays from before hold the same capsule. They are freed as any memory from elsewhere is.
        """
        Py_INCREF(self)
        default = cython.cast(object, PyDataMem_DefaultHandler)
        atomics.fence(atomics.RELEASE)
        PyCapsule_SetPointer(default, cython.address(self.callbacks))

    def bypass(self) -> None:
        """Leave new arrays to NumPy, in a context from which this can't be uninstalled."""
        self.is_bypassed = True
        strcpy(self.callbacks.name, b"default_allocator")

    def allocate_elsewhere(self, size: int) -> Pointer:
        return _numpy.malloc(_numpy.ctx, size)

    def release_elsewhere(self, data: Pointer, size: int) -> None:
        with cython.gil:  # It guards NumPy's own cache, which a free-threaded NumPy doesn't share.
            _numpy.free(_numpy.ctx, data, size)

    def zero(self, data: Pointer, size: int) -> None:
        if size < _MAPPED_BY_MALLOC:
            memset(data, 0, size)
            return
        address = cython.cast(cython.size_t, data)
        # One page says little of an array that is touched here and there. Pinned ones are resident.
        lazy = is_sparse = not is_resident(address + size // 2) or (
            size >= _WORTH_A_TRIAL and resident_eighths(address, size) < 5
        )
        # Clearing resident pages is cheaper than faulting them in again, up to a point. But they
        # then stay resident, so now and then a trial shows whether the program touches them.
        magnitude = leading_zeros(size)
        if is_sparse:
            _clearings[magnitude] = 0
        elif self.may_drop_pages and size >= _WORTH_A_TRIAL:
            count = atomics.increase(cython.address(_clearings[magnitude]), 1)
            lazy = count % _CLEARINGS_PER_TRIAL == 0 or size >= _ALWAYS_MAPPED_BY_MALLOC
        least = _WORTH_A_FILE_LOOKUP if lazy else _ALWAYS_MAPPED_BY_MALLOC
        may_ask_file = size >= least and not self.has_device
        block = self.cache.block_at(address)
        capacity = place_of(block).capacity if block and not self.has_margins else size
        with cython.nogil:
            if lazy and _zero_lazily(address, size, capacity, is_sparse):
                return
            if may_ask_file:
                with cython.gil:
                    if _zero_through_file(address, size, self.may_drop_pages):
                        return
            memset(data, 0, size)

    def reallocate(self, data: Pointer, size: int) -> Pointer:
        block = self.cache.block_at(cython.cast(cython.size_t, data))
        if not block:
            with cython.gil:
                return _numpy.realloc(_numpy.ctx, data, size)
        held = place_of(block).size
        if held - held // 4 <= size <= held:
            return data
        # NumPy's text readers grow by a fixed step, which would take quadratic time without slack.
        roomy = held + held // 4
        moved = self.allocate(roomy) if held < size < roomy else cython.NULL
        if not moved:
            moved = self.allocate(size)
        if not moved:
            return data if size <= held else cython.NULL
        memcpy(moved, data, min(size, held))
        self.release(data, held)
        return moved


@cython.cclass
class Entry:
    """One entry into a `NumPyBlock`, which may be open in several threads or tasks at once."""

    def __init__(self, handler: Handler) -> None:
        self.handler, self.capsule = handler, handler.capsule()
        self.token: Any = None


@cython.cclass
class NumPyBlock:
    """The `with` block of `use_for_numpy`.

    Generators end their blocks in any order, so each context lists its open entries. The newest is
    installed. With none left, NumPy gets back what it had before the first.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.entries: dict[Entry, bool] = {}

    def __enter__(self) -> None:
        entry = Entry(Handler(self.backend))
        original, others = _open_entries.get()
        replaced = PyDataMem_SetHandler(entry.capsule)
        entry.token = _open_entries.set((original if others else replaced, (*others, entry)))
        self.entries[entry] = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        original, entries = _open_entries.get()
        # Several threads or tasks may be in this one block, and each leaves by its own entry.
        for entry in reversed(entries):
            if self.entries.pop(entry, False):
                break
        else:
            entry, _ = self.entries.popitem()
        token, entry.token = entry.token, None
        try:
            _open_entries.reset(token)
        except ValueError:
            # A generator has moved to another thread or task, and the first is out of reach.
            entry.handler.bypass()
            return
        others = tuple(
            [each for each in entries if each is not entry and not each.handler.is_bypassed]
        )
        _open_entries.set((original if others else None, others))
        PyDataMem_SetHandler(others[-1].capsule if others else original)

    def __del__(self) -> None:
        # On Python 3.14, Ctrl-C can come between a `with`'s entry and its block.
        while self.entries:
            self.__exit__(None, None, None)


def _zero_lazily(start: int, size: int, capacity: int, is_sparse: bool) -> bool:
    """Zero `size` of `capacity` bytes by dropping pages. False where the memory forbids that."""
    first = (start + _page_mask) & ~_page_mask
    last = min(start + size + _page_mask, start + capacity) & ~_page_mask
    # A program that touches little often touches the ends, and each would take a new huge page.
    keeps_first, keeps_last = is_sparse and is_resident(first), is_sparse and is_resident(last - 1)
    first, last = first + keeps_first * (_page_mask + 1), last - keeps_last * (_page_mask + 1)
    pages = cython.cast(cython.p_void, first)
    # Only private anonymous pages come back as zeros, and MADV_FREE refuses every other kind.
    if madvise(pages, last - first, MADV_FREE) or madvise(pages, last - first, MADV_DONTNEED):
        return False
    _zero_edge(start, first, keeps_first)
    _zero_edge(last, start + size, keeps_last)
    return True


def _zero_edge(start: int, stop: int, has_pages: bool) -> None:
    # Reading costs no memory, where a write may bring in a whole huge page.
    while not has_pages and start < stop and not cython.cast(cython.p_char, start)[0]:
        start += 1
    if start < stop:
        memset(cython.cast(cython.p_void, start), 0, stop - start)


def _zero_through_file(address: int, size: int, may_drop_pages: bool) -> bool:
    """Python code, which mustn't see or lose the caller's exception, nor swallow a Ctrl-C."""
    in_flight = cython.declare(cython.pointer[PyObject][3])
    PyErr_Fetch(in_flight, in_flight + 1, in_flight + 2)
    done = False
    try:
        from allocator_core.interop import file_pages

        done = file_pages.zero(address, size, may_drop_pages)
    except Exception:
        pass  # The caller clears it the plain way.
    except BaseException as interrupt:
        done = _zero_through_file(address, size, may_drop_pages)
        raise_later(interrupt)
    PyErr_Restore(in_flight[0], in_flight[1], in_flight[2])
    return done


def _malloc(handler: Pointer, size: int) -> Pointer:
    if cython.cast(Handler, handler).is_bypassed:
        with cython.gil:
            return _numpy.malloc(_numpy.ctx, size)
    return cython.cast(Handler, handler).allocate(size)


def _calloc(handler: Pointer, count: int, size: int) -> Pointer:
    total = count * size
    if (count | size) >> 32 and size and total // size != count:
        return cython.NULL
    data = _malloc(handler, total)
    if data:
        cython.cast(Handler, handler).zero(data, total)
    return data


def _realloc(handler: Pointer, data: Pointer, size: int) -> Pointer:
    return cython.cast(Handler, handler).reallocate(data, size) if data else _malloc(handler, size)


def _free(handler: Pointer, data: Pointer, size: int) -> None:
    cython.cast(Handler, handler).release(data, size)


def _destroy(capsule: Pointer) -> None:
    Py_DECREF(cython.cast(object, capsule_context(capsule)))
