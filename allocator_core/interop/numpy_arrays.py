"""Makes NumPy's own arrays come from a backend."""

import contextlib

from allocator_core.backends.base import Backend
from allocator_core.interop.numpy_handler import NumPyBlock


class UseForNumPy(NumPyBlock, contextlib.ContextDecorator):
    """A `with` block, or a decorator for a function."""


def use_for_numpy(backend: Backend) -> UseForNumPy:
    """Inside the block, arrays that this thread or task creates come from `backend`.

    They outlive the block and the backend. Exhaustion is NumPy's usual `MemoryError`.
    """
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from open_backend(), not be {backend!r}")
    return UseForNumPy(backend)
