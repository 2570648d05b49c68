"""Keeps the memory of an imported PyTorch tensor, which an export of the tensor doesn't.

A storage frees its memory and takes other in `resize_`, in `share_memory_` and on its way through a
queue. So a second storage takes that memory over, and the first borrows it as from a NumPy array.
The memory is never handed back, as that would let `resize_` free it under a later `numpy()`.

PyTorch knows shared and pinned memory by its owner, and 2.11 can't hand any over. Such a storage is
watched instead, and its memory is kept just as it moves.
"""

import contextlib
import functools
import sys
import weakref
from typing import Any

import numpy as np

from allocator_core.errors import MemoryImportError
from allocator_core.regions.dlpack import Addresses
from allocator_core.regions.pins import Lease
from allocator_core.system.interrupts import uninterrupted

_TO_DESCRIPTOR, _TO_NAME = _MOVES = "_share_fd_cpu_", "_share_filename_cpu_"
_HAS_MOVED = (
    "PyTorch has moved this imported tensor to other memory, as it does in resize_(), "
    "share_memory_() and a multiprocessing queue. Import the tensor again."
)


class StorageLease(Lease):
    """Raises once the tensor has gone on to other memory, which the region wouldn't show."""

    __slots__ = ("_address", "_size", "_storage", "held")

    def __init__(self, storage: Any) -> None:
        self._storage, self._address, self._size = storage, storage.data_ptr(), storage.nbytes()
        self.held = None
        if storage.device.type == "cpu" and self._size:
            is_plain = not (storage.is_shared() or _bytes_of(storage).is_pinned())
            held = _hold_unless_moved(storage) if is_plain and _swapping_works() else None
            self.held = held or _watch(storage)

    def require_address(self, address: int) -> None:
        """A queue's thread may have moved the tensor since an export found it at `address`."""
        if not self._address <= address <= self._address + self._size:
            raise MemoryImportError(_HAS_MOVED)
        self.check()

    def check(self) -> None:
        if self._storage.data_ptr() != self._address or self._storage.nbytes() < self._size:
            raise MemoryImportError(_HAS_MOVED)
        super().check()


def storage_lease(owner: Any) -> StorageLease | None:
    """None unless `owner` is a PyTorch tensor."""
    is_tensor = isinstance(owner, getattr(sys.modules.get("torch"), "Tensor", ()))
    if not is_tensor:
        return None
    try:
        return StorageLease(owner.untyped_storage())
    except RuntimeError as error:  # as inside `torch.func`
        raise MemoryImportError(f"cannot keep this PyTorch tensor's memory: {error}") from error


def _hold_unless_moved(storage: Any) -> object:
    """A queue's thread may move the storage first, which must then keep its new memory."""
    with uninterrupted:
        held = _hold(storage)
        if not held.base.is_shared():
            return held
        storage._swap_data_ptr_(held.base)
        del storage.allocator_core_memory
        held.base = None
    return None


def _hold(storage: Any) -> Any:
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
    """A watched storage's present memory, for all of its imports."""

    kept: object = None


def _watch(storage: Any) -> _Share:
    if not _watching_works():
        raise MemoryImportError(
            "cannot keep this tensor's memory with this version of PyTorch. Use copy_from."
        )
    share: _Share | None = getattr(storage, "allocator_core_share", lambda: None)()
    if share is None or share.kept is not None:
        share = _Share()
        storage.allocator_core_share = weakref.ref(share)
    if _TO_NAME not in vars(storage):
        # A lazy clone needs the storage's allocator, and only a resizable one is sure to have one.
        can_clone = storage.resizable()
        _bytes_of(storage).numpy()  # From now on `resize_` refuses to move it.
        for name in _MOVES:
            setattr(storage, name, functools.partial(_move, weakref.ref(storage), name, can_clone))
        # This waits for a move that a queue's thread has begun.
        sys.modules["torch"].storage._share_memory_lock_protected(id)(storage)
    return share


def _move(storage_of: Any, name: str, can_clone: bool) -> Any:
    storage = storage_of()
    move, share = getattr(type(storage), name), storage.allocator_core_share()
    if share is None or share.kept is not None or _shared_by(storage) == name:
        return move(storage)
    if _swapping_works():
        share.kept = _hold(storage)
    elif can_clone and not storage.is_shared():
        with contextlib.suppress(AttributeError, RuntimeError):
            share.kept = _bytes_of(storage)._lazy_clone()
    if share.kept is None:
        raise MemoryImportError(
            "moving this tensor to shared memory would free it under an import. Free the import "
            "and drop its views first, move a clone(), or upgrade PyTorch."
        )
    try:
        return move(storage)
    finally:
        if not storage.is_shared():  # Beside a lazy clone, its next write would move it.
            share.kept = None


def _shared_by(storage: Any) -> str | None:
    """The method that leaves this storage where it is, if either does."""
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return _TO_NAME if storage.is_shared() else None
    return _TO_DESCRIPTOR


def _bytes_of(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


@functools.cache
def _watching_works() -> bool:
    """It takes private names too."""
    torch, calls = sys.modules["torch"], list[None]()
    storage = torch.UntypedStorage(8)
    has_names = all(hasattr(storage, name) for name in (*_MOVES, "_get_shared_fd"))
    for name in _MOVES:
        setattr(storage, name, lambda: calls.append(None))
    storage.share_memory_()
    return bool(calls and has_names and hasattr(torch.storage, "_share_memory_lock_protected"))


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
