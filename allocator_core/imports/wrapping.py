"""Has the backend wrap memory that the import cache doesn't hold."""

from collections.abc import Callable
from typing import Any

from allocator_core.access.kinds import copies_for_commands
from allocator_core.access.storage import Memory, Storage
from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError, OutOfMemoryError, format_bytes
from allocator_core.system import mapped_dma_buf
from allocator_core.system.address_space import MappedFile
from allocator_core.system.host import HostMemory


def wrap(
    backend: Any, open_memory: Callable[[], Memory], size: int, obstacle: str | None = None
) -> Storage:
    """An `obstacle` says why the device mustn't use the memory in place."""
    for is_last_try in (False, True):
        memory = None
        try:
            memory = open_memory()
            return _storage_for(backend, memory, obstacle)
        except BaseException as error:
            if memory is not None:
                memory.release()
            if not backend.is_exhaustion(error):
                raise
            if is_last_try:
                raise OutOfMemoryError(
                    f"cannot import {format_bytes(size)}: {error}. Free regions."
                ) from None
        backend._manager.collect_until(bool)
        backend._pool.trim()
    raise AssertionError


def _storage_for(backend: Any, memory: Memory, obstacle: str | None) -> Storage:
    if int(memory.source) & ~int(backend.sources):
        raise MemoryImportError(f"the {backend.name} backend takes no {memory.source.name} memory.")
    if memory.size > (backend.largest_allocation or memory.size):
        raise MemoryImportError(
            f"cannot import {format_bytes(memory.size)}: the device takes at most "
            f"{format_bytes(backend.largest_allocation)} in one piece."
        )
    storage: Storage = backend.wrap_import(memory, obstacle)
    if backend._manager.copies.are_forbidden and copies_for_commands(storage):
        storage.release()
        if memory.read_only and obstacle is None:
            obstacle = "it is read-only, and the device could write to it in place"
        raise forbidden(memory.size, obstacle or "this device doesn't work on host memory")
    return storage


def open_host_memory(start: int, size: int, read_only: bool, place: Any) -> Memory:
    """`place` is as `address_space.survey` gave it."""
    if place is None:
        view = HostMemory(start, size)
    elif mapped_dma_buf.is_dma_buf_at(start):
        view = mapped_dma_buf.MappedDmaBuf(start, size, place[0])
    else:
        view = MappedFile(start, size)
    return Memory(MemorySource.Malloc, start, size, view, _keep, read_only)


def _keep() -> None:
    """The caller keeps what it passed."""


def misaligned(what: str, number: int, needed: int) -> str:
    return f"its {what} is aligned to {number & -number} bytes and the device needs {needed}"


def forbidden(size: int, obstacle: str) -> MemoryImportError:
    return MemoryImportError(
        f"require_zero_copy=True forbids importing {format_bytes(size)} by copy: {obstacle}."
    )
