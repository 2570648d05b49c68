# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""`malloc` and `free` on a pool, for a C library that calls them with or without the GIL."""

from __future__ import annotations

import weakref
from typing import Any

import cython
from cython.cimports.allocator_core.system.interrupts import raise_later
from cython.cimports.cpython.exc import PyErr_Fetch, PyErr_Restore
from cython.cimports.cpython.object import PyObject

from allocator_core.contract import MemorySource
from allocator_core.errors import BackendUnavailableError
from allocator_core.interop import private_fork
from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.interop.bare_pool import BarePool

    Pointer = Any
    place_of: Any = None
    UNKNOWN, DEFERRED = range(2)


class Malloc:
    """Each block is pinned, so it outlives the backend. A hit and its free don't take the GIL.

    A subclass gives memory from elsewhere when the pool can't be asked: after `close`, in a forked
    child of a device's backend, and from inside the pool's own calls.
    """

    def __init__(self, backend: Backend | BarePool, library: str) -> None:
        self.pool = backend._pool
        self.cache = self.pool.cache
        if self.pool.source != MemorySource.Malloc:
            obstacle = (
                "each allocation would hold a descriptor, and need mapping around every access"
                if self.pool.settings.by_descriptor
                else "it belongs to the device, and has no lasting address on the host"
            )
            raise BackendUnavailableError(
                f"{library} can't allocate {self.pool.source.name} memory from "
                f"{backend.allocator_name!r}: {obstacle}. "
                "Choose a Malloc source such as 'aligned_malloc', or map a tensor."
            )
        self.pool.prepare()
        # The collector can't see through the library, so a strong reference could leak a cycle.
        self.backend = weakref.ref(backend)
        private_fork.watch(self.pool)

    def allocate(self, size: int) -> Pointer:
        """At least one byte that no command uses, or NULL at exhaustion."""
        # A plugin that makes its slabs with this very library mustn't get the pool's own blocks.
        if self.pool.lock.is_mine():
            with cython.gil:
                return self.allocate_elsewhere(size or 1)
        block = self.pool.take_pinned(size or 1)
        if block and self.cache.is_idle(block):
            return cython.cast(cython.p_void, place_of(block).address)
        with cython.gil:
            return self._allocate_slowly(size or 1, block)

    def _allocate_slowly(self, size: int, block: Pointer) -> Pointer:
        """The only way in to Python code, which mustn't see or lose the caller's exception."""
        in_flight = cython.declare(cython.pointer[PyObject][3])
        PyErr_Fetch(in_flight, in_flight + 1, in_flight + 2)
        data = cython.declare(cython.p_void, cython.NULL)
        try:
            data = self._acquire(size, block)
        except BackendUnavailableError:  # Another thread has closed it meanwhile.
            data = self.allocate_elsewhere(size)
        except Exception as error:
            data = self.refuse(size, error)
        except BaseException as interrupt:
            data = self.allocate_elsewhere(size)
            raise_later(interrupt)
        PyErr_Restore(in_flight[0], in_flight[1], in_flight[2])
        return data

    def _acquire(self, size: int, block: Pointer) -> Pointer:
        pool = self.pool
        if not block:
            backend = self.backend()
            if pool.closed or pool.orphaned or backend is None:
                return self.allocate_elsewhere(size)
            block = pool.acquire_pinned(size, backend)
        address = place_of(block).address
        try:
            pool.wait_until_idle(block)
        except BaseException:
            pool.release(block, True, 0, False)
            raise
        return cython.cast(cython.p_void, address)

    def release(self, data: Pointer, size: int) -> None:
        """`size` is only passed on, for memory from elsewhere."""
        outcome = self.cache.release_at(cython.cast(cython.size_t, data))
        if outcome == UNKNOWN:
            self.release_elsewhere(data, size)
        elif outcome == DEFERRED:
            with cython.gil:
                self._release_slowly(data)

    def _release_slowly(self, data: Pointer) -> None:
        in_flight = cython.declare(cython.pointer[PyObject][3])
        PyErr_Fetch(in_flight, in_flight + 1, in_flight + 2)
        self.pool.release(self.cache.block_at(cython.cast(cython.size_t, data)), True, 0, False)
        PyErr_Restore(in_flight[0], in_flight[1], in_flight[2])

    def refuse(self, size: int, error: Exception) -> Pointer:
        """What the library gets when the pool raises. It turns NULL into an error of its own."""
        if not isinstance(error, (MemoryError, OverflowError)):
            report_unraisable(error)
        return cython.NULL

    def allocate_elsewhere(self, size: int) -> Pointer:
        return cython.NULL

    def release_elsewhere(self, data: Pointer, size: int) -> None:
        pass
