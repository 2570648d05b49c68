"""A batch as a pickle, and apart from it the bytes of its tensors and arrays: its pieces."""

import io
import pickle
from collections.abc import Callable, Container
from multiprocessing.reduction import ForkingPickler
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_SMALL_BYTES = 4 << 10
_ANY_ELEMENT = bytearray(16)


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
        piece = self._add(array.ravel(order).view(np.uint8), is_storage=False)
        return _array_on, (piece, array.dtype, array.shape, order)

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

    def _add(self, contents: NDArray[np.uint8], is_storage: bool) -> "_PieceNumber":
        self.pieces.append(Piece(contents, is_storage))
        return _PieceNumber(len(self.pieces) - 1)


class _PieceNumber(int):
    """`BatchUnpickler` puts the piece in its place."""

    def __reduce__(self) -> tuple[object, ...]:
        return _PieceNumber, (int(self),)


class BatchUnpickler(pickle.Unpickler):
    """A piece that is a `memoryview` of a frame stays there. The others are copied."""

    def __init__(self, pickled: bytes, pieces: list[memoryview | NDArray[np.uint8]]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._pieces = pieces

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        found: Callable[..., object] = super().find_class(module, name)
        return self._pieces.__getitem__ if found is _PieceNumber else found


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is no more than its elements in the host's memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _array_on(
    piece: NDArray[np.uint8], dtype: np.dtype, shape: tuple[int, ...], order: Literal["C", "F"]
) -> NDArray[np.generic]:
    """A copy, since PyTorch's arrays are private: a forked child's writes don't show."""
    return np.frombuffer(piece, dtype).reshape(shape, order=order).copy(order)


def _storage_on(piece: memoryview | NDArray[np.uint8]) -> torch.UntypedStorage:
    contents = piece if isinstance(piece, memoryview) else piece.copy()
    storage = torch.frombuffer(contents, dtype=torch.uint8).untyped_storage()
    # `share_memory_()` moves a storage, but not the NumPy arrays that were made of it.
    storage.allocator_core_contents = contents
    return storage


def _tensor_on(storage: torch.UntypedStorage, dtype: torch.dtype, *place: object) -> torch.Tensor:
    # Unlike `torch.empty`, `frombuffer` keeps the GIL, which the training loop would take.
    return torch.frombuffer(_ANY_ELEMENT, dtype=dtype).set_(storage, *place)
