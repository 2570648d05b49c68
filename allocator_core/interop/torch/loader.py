"""PyTorch's `DataLoader`, with a `collate_fn` that sends batches through recycled memory.

PyTorch still starts the workers, deals out the indices, orders the results and reports failures.
All of our part is in `collate_fn`, so it survives libraries that rebuild a loader from its
attributes, as Accelerate does.
"""

import sys
from collections.abc import Callable
from typing import TypeVar

import torch.utils.data
from torch.utils.data import get_worker_info

from allocator_core.interop.torch.sender import sender_of_worker

_Sample_co = TypeVar("_Sample_co", covariant=True)
_SETTINGS = "collate_fn", "num_workers", "pin_memory", "prefetch_factor"
_WORKER_LOOP = "_worker_loop"  # PyTorch's function that puts each batch on the queue


class DataLoader(torch.utils.data.DataLoader[_Sample_co]):
    """PyTorch's, with the same arguments and results, on recycled shared memory.

    Workers collate straight into that memory, and with `pin_memory=True` it is pinned once. A batch
    is writable, and stays right for as long as it, or any view of it, is kept.
    """

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in _SETTINGS and all(each in vars(self) for each in _SETTINGS):
            collate = vars(self)["collate_fn"]
            if isinstance(collate, _RecyclingCollate):
                collate = collate.__wrapped__
            if self.num_workers:
                collate = _RecyclingCollate(collate, self.pin_memory, self.prefetch_factor or 1)
            super().__setattr__("collate_fn", collate)


class _RecyclingCollate:
    """The user's `collate_fn`, with its attributes, to every caller but a worker's own loop."""

    __wrapped__: Callable[..., object]

    def __init__(self, collate: Callable[..., object], pins: bool, prefetch: int) -> None:
        vars(self).update(__wrapped__=collate, _transport=(pins, prefetch))

    def __call__(self, *samples: object, **options: object) -> object:
        # The loop calls a fetcher, which calls us. Any other caller looks at the result.
        fetcher = sys._getframe().f_back
        loop = fetcher and fetcher.f_back
        if loop is None or loop.f_code.co_name != _WORKER_LOOP or not get_worker_info():
            return self.__wrapped__(*samples, **options)
        return sender_of_worker(*vars(self)["_transport"]).send(self.__wrapped__, *samples)

    def __getattr__(self, name: str) -> object:
        if name == "__deepcopy__":  # The function's own would leave this wrapper out.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        return _RecyclingCollate, (self.__wrapped__, *vars(self)["_transport"])
