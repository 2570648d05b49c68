"""A batch as a pickle, and apart from it the bytes of its tensors and arrays: its pieces."""

import io
import pickle
from collections.abc import Container
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

_SMALL_BYTES = 4 << 10
_ANY_ELEMENT = bytearray(16)

Arrival: TypeAlias = memoryview | bytearray | NDArray[np.uint8]
"""A piece's bytes in the main process. A batch gets a copy of an array, and the others to keep."""
_pieces = ContextVar[list[Arrival]]("pieces")  # of the batch that is being unpickled


class Piece(NamedTuple):
    contents: NDArray[np.uint8]
    is_storage: bool
    """Otherwise it is a NumPy array's."""


class BatchPickler(ForkingPickler):
    """PyTorch's own reducers, less the one that moves each storage to new memory in /dev/shm."""

    def __init__(self, frame_addresses: Container[int]) -> None:
        self.file, self.pieces = io.BytesIO(), list[Piece]()
        self._frame_addresses, self._sent_whole = frame_addresses, set[int]()
        super().__init__(self.file)

    def reducer_override(self, item: object) -> object:  # type: ignore[override]
        if type(item) is np.ndarray:
            return self._reduce_array(item)
        if type(item) is torch.Tensor:
            return self._reduce_tensor(item)
        if isinstance(item, torch.UntypedStorage):
            return self._reduce_storage(item)
        return NotImplemented

    def _reduce_array(self, array: NDArray[np.generic]) -> object:
        # What NumPy's own pickle does to byte order and to fields depends on the protocol.
        if array.dtype.kind not in "biufc" or not array.dtype.isnative or not array.size:
            return NotImplemented
        order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
        number = self._add(array.ravel(order).view(np.uint8), is_storage=False)
        return _array_on, (number, array.dtype, array.shape, order)

    def _reduce_tensor(self, tensor: torch.Tensor) -> object:
        if not is_plain(tensor) or tensor.is_shared():
            return NotImplemented
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        # A slice of the whole data set mustn't take all of that along.
        is_slice = storage.nbytes() > 2 * tensor.nbytes + _SMALL_BYTES
        if is_slice and address not in self._sent_whole and address not in self._frame_addresses:
            tensor = tensor.clone()
        else:
            self._sent_whole.add(address)
        place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _tensor_on, (tensor.untyped_storage(), tensor.dtype, *place)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> object:
        # PyTorch passes shared memory by reference, so that writes reach the data set.
        if storage.device.type != "cpu" or storage.is_shared() or not storage.nbytes():
            return NotImplemented
        contents = _tensor_on(storage, torch.uint8).numpy()
        return _storage_on, (self._add(contents, is_storage=True),)

    def _add(self, contents: NDArray[np.uint8], is_storage: bool) -> int:
        self.pieces.append(Piece(contents, is_storage))
        return len(self.pieces) - 1


def unpickle(pickled: bytes, pieces: list[Arrival]) -> object:
    token = _pieces.set(pieces)
    try:
        return pickle.loads(pickled)
    finally:
        _pieces.reset(token)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is no more than its elements in the host's memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _array_on(
    number: int, dtype: np.dtype, shape: tuple[int, ...], order: Literal["C", "F"]
) -> NDArray[np.generic]:
    """A copy, since PyTorch's arrays are private: a forked child's writes don't show."""
    return np.frombuffer(_pieces.get()[number], dtype).reshape(shape, order=order).copy(order)


def _storage_on(number: int) -> torch.UntypedStorage:
    piece = _pieces.get()[number]
    contents = piece.copy() if isinstance(piece, np.ndarray) else piece
    storage = torch.frombuffer(contents, dtype=torch.uint8).untyped_storage()
    # `share_memory_()` moves a storage, but not the NumPy arrays that were made of it.
    storage.allocator_core_contents = contents
    return storage


def _tensor_on(storage: torch.UntypedStorage, dtype: torch.dtype, *place: object) -> torch.Tensor:
    # Unlike `torch.empty`, `frombuffer` keeps the GIL, which the training loop would take.
    return torch.frombuffer(_ANY_ELEMENT, dtype=dtype).set_(storage, *place)
