# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The `OrtAllocator` that ONNX Runtime calls, on any thread, for as long as the process lasts.

Nothing tells us when the runtime has made its last call, so the struct is never freed. The pool
behind it goes once it is closed and empty, and from then on the struct serves libc's memory.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.posix.dlfcn import RTLD_NOW, dlopen, dlsym
from cython.cimports.posix.stdlib import posix_memalign

from allocator_core.errors import BackendUnavailableError
from allocator_core.interop.malloc import Malloc
from allocator_core.pool.attachment import Attachment

if not cython.compiled:  # the .pxd has these
    from collections.abc import Callable

    from allocator_core.backends.base import Backend
    from allocator_core.system.interrupts import raise_later

    Pointer = Any
    OrtAllocator: Any = None
    Thrower: Any = None
    Trimmer: Any = None
    atomics: Any = None
    _ALIGNMENT = _OVERREAD = _TRIM_STEP = 0
    _api_base: Any = None

API_VERSION = 9
"""The first that can register an allocator. Its `OrtAllocator` has only our three functions."""

# The runtime writes through a NULL without a look. Its own allocators throw, and so must this.
_throw_bad_alloc = cython.cast(
    Thrower, dlsym(dlopen(b"libstdc++.so.6", RTLD_NOW), b"_ZSt17__throw_bad_allocv")
)
_malloc_trim = cython.cast(Trimmer, dlsym(dlopen(cython.NULL, RTLD_NOW), b"malloc_trim"))


class Allocator(Malloc):
    """`on_refusal(size, error)` hears of each failure, and says whether libc is to step in."""

    if TYPE_CHECKING:
        callbacks: Pointer

    def __init__(
        self, backend: Backend, memory_info: int, on_refusal: Callable[[int, Exception], bool]
    ) -> None:
        Malloc.__init__(self, backend, "ONNX Runtime")
        if self.pool.unit < _ALIGNMENT:
            raise BackendUnavailableError(
                f"ONNX Runtime needs memory aligned to {_ALIGNMENT} bytes, and the {backend.name} "
                f"backend aligns to {self.pool.unit}. Open the session on a host backend."
            )
        if not _throw_bad_alloc:
            raise BackendUnavailableError("ONNX Runtime's allocator needs libstdc++.so.6")
        self.on_refusal = on_refusal
        tether = Tether()
        callbacks = cython.cast(
            cython.pointer[OrtAllocator], calloc(1, cython.sizeof(OrtAllocator))
        )
        if not callbacks:
            raise MemoryError
        callbacks.version = API_VERSION
        callbacks.allocate, callbacks.free, callbacks.describe = _allocate, _free, _describe
        callbacks.memory_info = cython.cast(cython.p_void, cython.cast(cython.size_t, memory_info))
        callbacks.owner, callbacks.users = cython.cast(cython.p_void, self), 1
        Py_INCREF(self)
        self.callbacks = tether.callbacks = callbacks
        with self.pool.lock:
            self.pool.prepare()
            self.pool.attach(tether)

    @property
    def address(self) -> int:
        return int(cython.cast(cython.size_t, self.callbacks))

    def set_loading(self, is_loading: bool) -> None:
        callbacks = self.callbacks
        atomics.store(cython.address(callbacks.loaded), 0, atomics.RELAXED)
        atomics.store(cython.address(callbacks.trim_at), _TRIM_STEP * is_loading, atomics.RELAXED)

    def refuse(self, size: int, error: Exception) -> Pointer:
        try:
            return _from_libc(size) if self.on_refusal(size, error) else cython.NULL
        except BaseException as interrupt:
            raise_later(interrupt)
            return _from_libc(size)

    def allocate_elsewhere(self, size: int) -> Pointer:
        return _from_libc(size)

    def release_elsewhere(self, data: Pointer, size: int) -> None:
        free(data)


class Tether(Attachment):
    """Keeps an `Allocator` alive. A pool drops its attachments when its last slab has gone."""

    if TYPE_CHECKING:
        callbacks: Pointer

    def __dealloc__(self) -> None:
        if self.callbacks:
            _drop_user(self.callbacks)


def RegisterCustomOps(options: Pointer, api_base: Pointer) -> Pointer:
    """What the runtime calls in a library of custom operators."""
    global _api_base
    _api_base = api_base
    return cython.NULL


def api_base() -> int:
    return int(cython.cast(cython.size_t, _api_base))


def _allocate(callbacks: Pointer, size: int) -> Pointer:
    size = max(size, size + _OVERREAD)  # The sum may wrap around.
    _trim_while_loading(callbacks, size)
    if not _add_user(callbacks):
        data = _from_libc(size)
    else:
        # `allocate` would take the GIL to learn that the pool is closed.
        if cython.cast(Allocator, callbacks.owner).pool.closed:
            data = _from_libc(size)
        else:
            data = cython.cast(Allocator, callbacks.owner).allocate(size)
        _drop_user(callbacks)
    if not data:
        _throw_bad_alloc()  # It unwinds this frame, which by now has nothing to undo.
    return data


def _trim_while_loading(callbacks: Pointer, size: int) -> None:
    """The runtime frees the parser's copy of each weight that it moves here. Unless libc gives
    those pages up meanwhile, the load's peak has the weights twice."""
    trim_at = atomics.load(cython.address(callbacks.trim_at), atomics.RELAXED)
    if trim_at and _malloc_trim:
        loaded = atomics.add(cython.address(callbacks.loaded), size, atomics.RELAXED)
        # A trim walks the whole heap, so the steps grow with the model.
        if loaded >= trim_at and atomics.replace(
            cython.address(callbacks.trim_at), trim_at, loaded + max(_TRIM_STEP, loaded >> 4)
        ):
            _malloc_trim(0)


def _free(callbacks: Pointer, data: Pointer) -> None:
    if data and _add_user(callbacks):
        cython.cast(Allocator, callbacks.owner).release(data, 0)
        _drop_user(callbacks)
    else:
        free(data)


def _describe(callbacks: Pointer) -> Pointer:
    return callbacks.memory_info


def _from_libc(size: int) -> Pointer:
    data = cython.NULL
    return cython.NULL if posix_memalign(cython.address(data), _ALIGNMENT, size) else data


def _add_user(callbacks: Pointer) -> bool:
    """False if the `Allocator` has gone."""
    while True:
        users = atomics.load(cython.address(callbacks.users), atomics.ACQUIRE)
        if not users:
            return False
        if atomics.replace(cython.address(callbacks.users), users, users + 1):
            return True


def _drop_user(callbacks: Pointer) -> None:
    if not atomics.add(cython.address(callbacks.users), -1, atomics.ACQUIRE_RELEASE):
        with cython.gil:
            Py_DECREF(cython.cast(object, callbacks.owner))
