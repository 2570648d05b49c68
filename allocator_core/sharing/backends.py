"""All that sharing needs from a backend's pool."""

from allocator_core.backends.base import Backend
from allocator_core.contract import MemorySource
from allocator_core.pool.pool import Pool


def pool_of(backend: Backend) -> Pool:
    return backend._pool


def require_backend(backend: Backend) -> None:
    """Checked first, so that no message is lost to a slip."""
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must come from open_backend, not be {backend!r}")
    pool_of(backend).prepare()


def gives_descriptors(backend: Backend) -> bool:
    return pool_of(backend).source == MemorySource.DmaBuf


def could_allocate(backend: Backend, size: int) -> bool:
    """Whether `size` bytes would fit if nothing else were allocated."""
    try:
        pool_of(backend).refuse_impossible(size)
    except MemoryError:
        return False
    return True


def release_dropped(backend: Backend) -> None:
    """Close the descriptors of the regions that were dropped, without waiting for the device."""
    pool_of(backend).catch_up()
