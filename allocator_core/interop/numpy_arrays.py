"""Makes NumPy's own arrays come from a backend."""

import atexit
import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from allocator_core.backends.base import Backend
from allocator_core.contract import MemorySource
from allocator_core.errors import BackendUnavailableError
from allocator_core.interop import private_fork
from allocator_core.interop.numpy_handler import Handler, install


@contextlib.contextmanager
def use_for_numpy(backend: Backend) -> Iterator[None]:
    """Inside the block, arrays that this thread or task creates come from `backend`.

    They outlive the block and the backend. Exhaustion is NumPy's usual `MemoryError`.
    """
    previous = install(_capsule_for(backend))
    try:
        yield
    finally:
        install(previous)


def use_for_program(backend: Backend) -> None:
    """The same for good, on this thread and on every one that `threading` starts from now on."""
    capsule = _capsule_for(backend)
    # This also keeps the backend open for the program's threads and its exit handlers.
    atexit.register(backend.close)

    def adopt_thread(frame: FrameType, event: str, argument: object) -> None:
        # The first Python call is `run`, which is already in the thread's own context.
        if event == "call":
            sys.setprofile(None)
            install(capsule)

    threading.setprofile(adopt_thread)
    install(capsule)


def _capsule_for(backend: Backend) -> object:
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from open_backend(), not be {backend!r}")
    pool = backend._pool
    if pool.source != MemorySource.Malloc:
        obstacle = (
            "it belongs to the device, and has no lasting address on the host"
            if pool.source == MemorySource.Gralloc
            else "each array would hold a descriptor, and need mapping around every access"
        )
        raise BackendUnavailableError(
            f"NumPy can't allocate {pool.source.name} memory from {backend.allocator_name!r}: "
            f"{obstacle}. Choose a Malloc source such as 'aligned_malloc', or map a tensor."
        )
    with pool.timeline.lock:
        pool.prepare()
        if Handler not in pool.front:
            pool.front[Handler] = Handler(backend)
            private_fork.handlers.add(pool.front[Handler])
        return pool.front[Handler].capsule()
