"""A batch as a pickle whose tensors and arrays keep their bytes out of band."""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

# Below the first, or within the second in all, a pipe is quicker than a frame. Nor does a label
# that the user keeps then hold the images' memory.
_SMALL_BYTES, _MOST_IN_BAND_BYTES = 4 << 10, 32 << 10


class BatchPickler(pickle.Pickler):
    """As `multiprocessing`'s, which would move each storage to new memory in /dev/shm."""

    def __init__(self, is_shared: Callable[[int], bool]) -> None:
        self._file, self._is_shared = io.BytesIO(), is_shared
        self.dispatch_table = ForkingPickler(self._file).dispatch_table
        self._buffers, self._sent = _Buffers(), set[int]()
        super().__init__(self._file, 5, buffer_callback=self._buffers.stays_in_band)

    def dumps(self, batch: object) -> tuple[bytes, list[pickle.PickleBuffer]]:
        self.dump(batch)
        return self._file.getvalue(), self._buffers.out_of_band

    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor and is_plain(item):
            storage = item.untyped_storage()
            address = storage.data_ptr()
            # A slice of the whole data set mustn't take all of that along.
            is_part = storage.nbytes() > 2 * item.nbytes + _SMALL_BYTES
            if is_part and address not in self._sent and not self._is_shared(address):
                item = item.clone()
            else:
                self._sent.add(address)
            place = item.storage_offset(), tuple(item.shape), item.stride()
            return _tensor_on, (item.untyped_storage(), item.dtype, *place)
        if isinstance(item, torch.UntypedStorage) and item.device.type == "cpu":
            stored = torch.empty(0, dtype=torch.uint8, device="cpu").set_(item).numpy()
            return _storage_on, (pickle.PickleBuffer(stored),)
        if type(item) is np.ndarray and not item.flags.writeable:
            return item.copy("K").__reduce_ex__(5)  # From PyTorch's workers it arrives writable.
        return NotImplemented


class _Buffers:
    """Apart from the pickler, which would otherwise keep the batch in a cycle."""

    def __init__(self) -> None:
        self.out_of_band: list[pickle.PickleBuffer] = []
        self._in_band_bytes = 0

    def stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        size = buffer.raw().nbytes
        if size < _SMALL_BYTES or self._in_band_bytes + size <= _MOST_IN_BAND_BYTES:
            self._in_band_bytes += size
            return True
        self.out_of_band.append(buffer)
        return False


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is no more than its elements in the host's memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _storage_on(stored: Any) -> torch.UntypedStorage:
    if not len(stored):
        return torch.UntypedStorage(0)
    tensor = torch.frombuffer(stored, dtype=torch.uint8)
    return (tensor.clone() if isinstance(stored, bytearray) else tensor).untyped_storage()


def _tensor_on(storage: torch.UntypedStorage, dtype: torch.dtype, *place: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)
