"""Keeps the memory of an imported PyTorch tensor, which an export of the tensor doesn't.

A storage frees its memory and takes other in `resize_`, in `share_memory_` and on its way through a
queue. So a second storage takes that memory over, and the first borrows it as from a NumPy array.
The memory is never handed back, as that would let `resize_` free it under a later `numpy()`.

PyTorch 2.11 can't hand memory over. There, a lazy clone takes a share of it as the storage moves.
"""

import functools
import sys
import weakref
from typing import Any

import numpy as np

from allocator_core.errors import MemoryImportError
from allocator_core.regions.dlpack import Addresses
from allocator_core.regions.pins import Lease
from allocator_core.system.interrupts import uninterrupted


class StorageLease(Lease):
    """Raises once the tensor has gone on to other memory, which the region wouldn't show."""

    __slots__ = ("_address", "_size", "_storage", "held")

    def __init__(self, storage: Any) -> None:
        self._storage, self._address, self._size = storage, storage.data_ptr(), storage.nbytes()
        self.held = None
        if _can_hold(storage):
            self.held = _hold(storage) if _swapping_works() else _watch(storage)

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


def _hold(storage: Any) -> object:
    """What keeps the storage's present memory, for it and for all of its imports."""
    held: Any = getattr(storage, "allocator_core_memory", lambda: None)()
    if held is None or held.base.data_ptr() != storage.data_ptr():
        held = Addresses(None, storage.data_ptr(), storage.nbytes(), False)
        # Until the swap, these two keep each other in a cycle that no collector sees.
        with uninterrupted:
            held.base = sys.modules["torch"].from_numpy(np.asarray(held)).untyped_storage()
            storage._swap_data_ptr_(held.base)
            storage.allocator_core_memory = weakref.ref(held)
    return held


class _Share:
    """A storage's present memory, for all of its imports."""

    clone: object = None


def _watch(storage: Any) -> _Share:
    share: _Share | None = getattr(storage, "allocator_core_share", lambda: None)()
    if share is None or share.clone is not None:
        share = _Share()
        _bytes_of(storage).numpy()  # From now on `resize_` refuses to move it.
        storage.allocator_core_share = weakref.ref(share)
        for name in "_share_fd_cpu_", "_share_filename_cpu_":
            setattr(storage, name, functools.partial(_move, weakref.ref(storage), name))
    return share


def _move(storage_of: Any, name: str) -> Any:
    storage = storage_of()
    if (share := storage.allocator_core_share()) is not None and share.clone is None:
        try:
            share.clone = _bytes_of(storage)._lazy_clone()
        except (AttributeError, RuntimeError):  # PyTorch didn't allocate it.
            raise MemoryImportError(
                "moving this tensor to shared memory would free it under an import. Free the "
                "import and drop its views first, move a clone(), or upgrade PyTorch."
            ) from None
    return getattr(type(storage), name)(storage)


def _bytes_of(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _can_hold(storage: Any) -> bool:
    """PyTorch knows shared and pinned memory by its owner. Shared memory moves no further."""
    is_plain = storage.device.type == "cpu" and storage.nbytes() and not storage.is_shared()
    return bool(is_plain and not _bytes_of(storage).is_pinned())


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
