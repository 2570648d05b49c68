# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""NumPy's four allocation callbacks (NEP 49), served from a pool."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.interop.numpy_api import (
    Py_AddPendingCall,
    PyArray_ImportNumPyAPI,
    PyCapsule_New,
    PyDataMem_DefaultHandler,
    PyDataMem_Handler,
    PyDataMem_SetHandler,
    PyGILState_Ensure,
    PyGILState_GetThisThreadState,
    PyGILState_Release,
    capsule_context,
    running_thread_state,
)
from cython.cimports.cpython.exc import PyErr_Fetch, PyErr_Restore
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.pycapsule import PyCapsule_GetPointer, PyCapsule_SetContext
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.libc.string import memcpy, memset, strcpy

from allocator_core.errors import BackendUnavailableError
from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.base import Backend
    from allocator_core.interop.array_blocks import ArrayBlocks
    from allocator_core.interop.pages import is_resident, zero_lazily
    from allocator_core.pool.blocks import Block

    Pointer = Any

# NumPy's own cache of these sizes has no lock, so it never asks for them without the GIL.
_CACHED_BY_NUMPY = 1024
# From the first size glibc's calloc is lazy on new memory, and from the second on any.
_MAPPED_BY_MALLOC = 128 << 10
_ALWAYS_MAPPED_BY_MALLOC = 32 << 20

PyArray_ImportNumPyAPI()
_numpy = cython.address(
    cython.cast(
        cython.pointer[PyDataMem_Handler],
        PyCapsule_GetPointer(cython.cast(object, PyDataMem_DefaultHandler), b"mem_handler"),
    ).allocator
)


class Handler:
    """Serves one backend's arrays. Each keeps this alive through a capsule, and pins its block.

    NumPy's own allocator steps in where the pool can't be asked: after `close`, in a forked child
    of a device's backend, and from inside the pool's own calls. Those addresses aren't in `blocks`.
    """

    if TYPE_CHECKING:
        callbacks: Any

    def __init__(self, backend: Backend) -> None:
        self.pool = backend._pool
        # The collector can't see through a capsule, so a strong reference could leak a cycle.
        self.backend = weakref.ref(backend)
        self.blocks = ArrayBlocks(self.pool)
        self.has_device = backend.name != "host"
        self.may_drop_pages = False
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

    def flush(self) -> None:
        """Give the spare blocks to the pool, which asks before it grows or trims."""
        self.blocks.flush()

    def close(self) -> None:
        self.blocks.largest_spare = 0  # Nobody would flush an array freed later in the closing.
        self.flush()

    def allocate(self, size: int, zeroed: bool) -> Pointer:
        size = size or 1
        if size > cython.cast(cython.size_t, self.pool.largest):
            return self._allocate_slowly(size, zeroed, None)
        entry = self.blocks.take_spare(size)
        if not entry:
            return self._allocate_from_pool(size, zeroed)
        if zeroed:
            self._zero(entry, size)
        return entry.data

    def _allocate_from_pool(self, size: int, zeroed: bool) -> Pointer:
        block = None if self.pool.needs_drain else self.blocks.take_free(size)
        if block is None or block.ticket > self.pool.timeline.completed:
            return self._allocate_slowly(size, zeroed, block)
        return self._hand_out(block, size, zeroed)

    def _allocate_slowly(self, size: int, zeroed: bool, block: Block | None) -> Pointer:
        """The only way in to Python code, which mustn't see or lose the caller's exception."""
        kind = cython.declare(cython.pointer[PyObject])
        value = cython.declare(cython.pointer[PyObject])
        trace = cython.declare(cython.pointer[PyObject])
        PyErr_Fetch(cython.address(kind), cython.address(value), cython.address(trace))
        data = cython.declare(cython.p_void, cython.NULL)
        try:
            block = self._acquire(size, block)
            if block is None:
                data = _from_numpy(size, zeroed)
            else:
                data = self._hand_out(block, size, zeroed)
        except (MemoryError, OverflowError):
            pass
        except BackendUnavailableError:  # another thread closed it meanwhile
            data = _from_numpy(size, zeroed)
        except Exception as error:
            # NumPy turns any failure into a MemoryError of its own.
            report_unraisable(error)
        except BaseException as interrupt:
            data = _from_numpy(size, zeroed)
            Py_INCREF(interrupt)
            Py_AddPendingCall(_raise_later, cython.cast(cython.p_void, interrupt))
        PyErr_Restore(kind, value, trace)
        return data

    def _acquire(self, size: int, block: Block | None) -> Block | None:
        """A block, the given one if any, that no command uses. None if the pool can't be asked."""
        pool = self.pool
        if block is None:
            backend = self.backend()
            if pool.closed or pool.orphaned or backend is None or pool.timeline.lock.is_mine():
                return None
            pool.refuse_impossible(size)
            block = pool.acquire(size, pool.unit, backend)
        # Pinned while it waits, in case another thread closes the backend.
        pool.pin(block)
        try:
            pool.timeline.settle(block.ticket)
        except BaseException:
            pool.drop(block)
            raise
        finally:
            pool.unpin(block)
        if block.slab.detached:
            return None
        if size >= _MAPPED_BY_MALLOC and not self.may_drop_pages and not self.has_device:
            # Dropping pages that a plugin or a driver has pinned would cut its device off from
            # them. Those are always resident, so one absent page clears the plugin.
            self.may_drop_pages = not is_resident(block.slab.address + block.offset + size // 2)
        return block

    def _hand_out(self, block: Block, size: int, zeroed: bool) -> Pointer:
        entry = self.blocks.add(block)
        if not entry:
            return _from_numpy(size, zeroed)
        if zeroed:
            self._zero(entry, size)
        return entry.data

    def _zero(self, entry: Pointer, size: int) -> None:
        if size < _MAPPED_BY_MALLOC or size <= entry.resident:
            memset(entry.data, 0, size)
            return
        address = cython.cast(cython.size_t, entry.data)
        # Clearing pages that are there is cheaper than faulting them in again, up to a point.
        always_lazy = self.may_drop_pages and size >= _ALWAYS_MAPPED_BY_MALLOC
        lazy = always_lazy or not is_resident(address + size // 2)
        capacity = size if self.pool.guard_size else cython.cast(Block, entry.block).capacity
        # With the GIL, as the pool may otherwise cut off the block's spare capacity meanwhile.
        if lazy and zero_lazily(address, size, capacity):
            return
        entry.resident = size
        with cython.nogil:
            memset(entry.data, 0, size)

    def reallocate(self, data: Pointer, size: int) -> Pointer:
        if not data:
            return self.allocate(size, False)
        entry = self.blocks.find(data)
        if not entry:
            return _numpy.realloc(_numpy.ctx, data, size)
        held = cython.cast(cython.size_t, entry.size)
        if held - held // 4 <= size <= held:
            return data
        # NumPy's text readers grow by a fixed step, which would take quadratic time without slack.
        roomy = held + held // 4
        moved = self.allocate(roomy, False) if held < size < roomy else cython.NULL
        if not moved:
            moved = self.allocate(size, False)
        if not moved:
            return data if size <= held else cython.NULL
        memcpy(moved, data, min(size, held))
        self.release(data, held)
        return moved

    def release(self, data: Pointer, size: int) -> None:
        if not self.blocks.release(data):
            _numpy.free(_numpy.ctx, data, size)


def install(capsule: object) -> object:
    """Make NumPy allocate through `capsule` in the current context. Return the one it replaces."""
    return PyDataMem_SetHandler(capsule)


def _from_numpy(size: int, zeroed: bool) -> Pointer:
    return _numpy.calloc(_numpy.ctx, size, 1) if zeroed else _numpy.malloc(_numpy.ctx, size)


def _has_gil(size: int) -> bool:
    if size < _CACHED_BY_NUMPY:
        return True
    running = running_thread_state()
    return bool(running != cython.NULL and running == PyGILState_GetThisThreadState())


def _raise_later(error: Pointer) -> int:
    """Deliver the Ctrl-C or the exit that a signal handler raised inside a callback."""
    interrupt = cython.cast(object, error)
    Py_DECREF(interrupt)
    raise interrupt


def _malloc(handler: Pointer, size: int) -> Pointer:
    if _has_gil(size):
        return cython.cast(Handler, handler).allocate(size, False)
    state = PyGILState_Ensure()
    data = cython.cast(Handler, handler).allocate(size, False)
    PyGILState_Release(state)
    return data


def _calloc(handler: Pointer, count: int, size: int) -> Pointer:
    total = count * size
    if (count | size) >> 32 and size and total // size != count:
        return cython.NULL
    if _has_gil(total):
        return cython.cast(Handler, handler).allocate(total, True)
    state = PyGILState_Ensure()
    data = cython.cast(Handler, handler).allocate(total, True)
    PyGILState_Release(state)
    return data


def _realloc(handler: Pointer, data: Pointer, size: int) -> Pointer:
    state = PyGILState_Ensure()
    moved = cython.cast(Handler, handler).reallocate(data, size)
    PyGILState_Release(state)
    return moved


def _free(handler: Pointer, data: Pointer, size: int) -> None:
    if _has_gil(size):
        cython.cast(Handler, handler).release(data, size)
        return
    state = PyGILState_Ensure()
    cython.cast(Handler, handler).release(data, size)
    PyGILState_Release(state)


def _destroy(capsule: Pointer) -> None:
    Py_DECREF(cython.cast(object, capsule_context(capsule)))
