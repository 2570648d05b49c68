"""Keeps the memory of an imported PyTorch tensor, which an export of the tensor doesn't.

A storage frees its memory and takes other in `resize_`, in `share_memory_` and on its way through a
queue. So while it is imported, a second storage of ours owns that memory.
"""

import functools
import sys
import weakref
from typing import Any

import numpy as np

from allocator_core.errors import MemoryImportError
from allocator_core.regions.dlpack import Addresses
from allocator_core.regions.pins import Lease


class StorageLease(Lease):
    """Raises once the tensor has gone on to other memory, which the region wouldn't show."""

    __slots__ = ("_address", "_size", "_storage", "held")

    def __init__(self, storage: Any) -> None:
        self._storage, self._address, self._size = storage, storage.data_ptr(), storage.nbytes()
        self.held = _hold(storage) if _can_hold(storage) else None

    def check(self) -> None:
        if self._storage.data_ptr() != self._address or self._storage.nbytes() < self._size:
            raise MemoryImportError(
                "PyTorch has moved this imported tensor to other memory, as it does in resize_(), "
                "share_memory_() and a multiprocessing queue. Import the tensor again."
            )
        super().check()


def storage_lease(owner: Any) -> StorageLease | None:
    """None unless `owner` is a PyTorch tensor."""
    is_tensor = isinstance(owner, getattr(sys.modules.get("torch"), "Tensor", ()))
    return StorageLease(owner.untyped_storage()) if is_tensor else None


class _HeldMemory:
    """From `take` until this is dropped, the storage only borrows its memory, and can't resize."""

    def __init__(self, storage: Any) -> None:
        self._storage, self._address, self._is_taken = storage, storage.data_ptr(), False
        self._bytes = Addresses(None, self._address, storage.nbytes(), False)
        self._owner = sys.modules["torch"].from_numpy(np.asarray(self._bytes)).untyped_storage()

    def take(self) -> None:
        self._bytes.base = self._owner  # So the storage is safe even if it never gets it back.
        self._storage._swap_data_ptr_(self._owner)
        self._is_taken = True

    def __del__(self) -> None:
        if getattr(self, "_is_taken", False) and self._storage.data_ptr() == self._address:
            self._storage._swap_data_ptr_(self._owner)
            self._bytes.base = None


_held: dict[int, weakref.ref[_HeldMemory]] = {}


def _hold(storage: Any) -> _HeldMemory | None:
    """The imports of one storage share one, as two could give the memory back out of order."""
    key = id(storage)
    if key not in _held:
        new = _HeldMemory(storage)
        reference = weakref.ref(new, functools.partial(_held.pop, key))
        if _held.setdefault(key, reference) is reference:
            new.take()
            return new
    known = _held.get(key)
    return None if known is None else known()


def _can_hold(storage: Any) -> bool:
    """PyTorch knows shared and pinned memory by its owner. Shared memory moves no further."""
    is_plain = storage.device.type == "cpu" and storage.nbytes() and not storage.is_shared()
    return bool(is_plain and not storage.is_pinned() and _swapping_works())


@functools.cache
def _swapping_works() -> bool:
    """`_swap_data_ptr_` is a private name."""
    first, second = (sys.modules["torch"].UntypedStorage(8) for _ in range(2))
    before = first.data_ptr(), second.data_ptr()
    try:
        first._swap_data_ptr_(second)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return (second.data_ptr(), first.data_ptr()) == before
