"""PyTorch's `DataLoader`, with another way for its batches to leave the workers.

PyTorch still starts the workers, deals out the indices, orders the results and reports failures.
Its queue carries a small pickle of each batch, and a channel for each worker carries the bytes.
"""

import copy
import sys
from typing import Any, TypeVar

import torch.utils.data
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from allocator_core.interop.torch.receiver import Receiver
from allocator_core.interop.torch.sender import Sender

_Sample_co = TypeVar("_Sample_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_Sample_co]):
    """PyTorch's, with the same arguments and results, on recycled shared memory.

    Workers collate straight into that memory, and with `pin_memory=True` it is pinned once. A batch
    is writable, and stays right for as long as it, or any view of it, is kept.
    """

    def _get_iterator(self) -> _BaseDataLoaderIter:
        if not self.num_workers:
            return super()._get_iterator()
        self.check_worker_number_rationality()
        return _Iterator(self)


class _Iterator(_MultiProcessingDataLoaderIter):
    _is_exiting = staticmethod(sys.is_finalizing)  # The class outlasts the module's names.

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._receiver = Receiver(loader.pin_memory)
        sender = Sender(
            self._receiver.key,
            loader.collate_fn,
            loader.worker_init_fn,
            loader.prefetch_factor or 1,
        )
        wrapped = copy.copy(loader)
        wrapped.collate_fn, wrapped.worker_init_fn = sender.collate, sender.start
        super().__init__(wrapped)

    def __next__(self) -> Any:
        self._receiver.recycle()
        try:
            return super().__next__()
        except StopIteration:
            self._receiver.rest()
            raise

    def _shutdown_workers(self) -> None:
        try:
            super()._shutdown_workers()
        finally:
            if not self._is_exiting():
                self._receiver.close()
