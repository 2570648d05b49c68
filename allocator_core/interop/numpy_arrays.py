"""Makes NumPy's own arrays come from a backend."""

import contextlib

from allocator_core.backends.base import Backend
from allocator_core.interop.numpy_blocks import NumPyBlock


def use_for_numpy(backend: Backend) -> contextlib.AbstractContextManager[None]:
    """Inside the block, arrays that this thread or task creates come from `backend`.

    They outlive the block and the backend. Exhaustion is NumPy's usual `MemoryError`.
    """
    return NumPyBlock(_checked(backend))


def _checked(backend: Backend) -> Backend:
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from open_backend(), not be {backend!r}")
    return backend
