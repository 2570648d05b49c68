"""Makes NumPy's own arrays come from a backend."""

import atexit
import contextlib
import sys
import threading
from types import FrameType

from allocator_core.backends.base import Backend
from allocator_core.interop.numpy_blocks import NumPyBlock
from allocator_core.interop.numpy_handler import Handler, install


def use_for_numpy(backend: Backend) -> contextlib.AbstractContextManager[None]:
    """Inside the block, arrays that this thread or task creates come from `backend`.

    They outlive the block and the backend. Exhaustion is NumPy's usual `MemoryError`.
    """
    return NumPyBlock(_checked(backend))


def use_for_program(backend: Backend) -> None:
    """The same for good, on this thread and on every one that `threading` starts from now on."""
    capsule = Handler(_checked(backend)).capsule()
    # This also keeps the backend open for the program's threads and its exit handlers.
    atexit.register(backend.close)

    def adopt_thread(frame: FrameType, event: str, argument: object) -> None:
        # The first Python call is `run`, which is already in the thread's own context.
        if event == "call":
            sys.setprofile(None)
            install(capsule)

    threading.setprofile(adopt_thread)
    install(capsule)


def _checked(backend: Backend) -> Backend:
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from open_backend(), not be {backend!r}")
    return backend
