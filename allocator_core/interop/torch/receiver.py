"""The loader's side: unpickling a worker's `Delivery` gives the batch, on that worker's frames."""

import functools
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator_core.backends.opening import open_backend
from allocator_core.interop.torch import pinning
from allocator_core.interop.torch.batches import Arrival, unpickle
from allocator_core.sharing import handover
from allocator_core.sharing.channel import Reader
from allocator_core.system import background, lifecycle

_readers: dict[tuple[int, str], Reader] = {}
"""By the worker's process id and the name of its channel."""


class Place(NamedTuple):
    """Of a piece, in one of its batch's frames."""

    frame: int
    start: int
    stop: int
    stays: bool
    """Whether the batch uses it there. Otherwise it is copied out."""


class Delivery(NamedTuple):
    """What a worker puts on PyTorch's queue. It comes off as the batch.

    So PyTorch can pin it, and a batch that PyTorch discards gives its frames back.
    """

    worker: tuple[int, str]
    pins: bool
    frame_numbers: list[int | None]
    pickled: bytes
    places: list[Place | bytearray]

    def __reduce__(self) -> tuple[object, ...]:
        # Plain tuples, as the main process would have to import and call any other class.
        places = [tuple(each) if isinstance(each, Place) else each for each in self.places]
        return _unpack, (*self[:-1], places)


def _unpack(
    worker: tuple[int, str],
    pins: bool,
    frame_numbers: list[int | None],
    pickled: bytes,
    places: list[tuple[int, int, int, bool] | bytearray],
) -> object:
    copies = pinning.pending_copies() if pins else None
    if copies is not None:
        copies.prepare_for_batch()
    frames = [_receive(worker, number, copies) for number in frame_numbers]
    lent: dict[int, memoryview] = {}
    pieces: list[Arrival] = []
    for place in places:
        if isinstance(place, bytearray):
            pieces.append(place)
            continue
        index, start, stop, stays = place
        if stays and index not in lent:
            lent[index] = frames[index].data if copies is None else copies.guard(frames[index])
        pieces.append((lent[index] if stays else frames[index])[start:stop])
    return unpickle(pickled, pieces)


def _receive(
    worker: tuple[int, str], number: int | None, copies: pinning.PendingCopies | None
) -> NDArray[np.uint8]:
    reader = _readers.get(worker)
    if reader is None:
        _close_readers()  # The last epoch's memory goes before this one's comes.
        backend = (
            open_backend("host", "aligned_malloc")
            if copies is None
            else pinning.PinningBackend(copies.driver)
        )
        background.call_when(functools.partial(_has_ended, worker[0]), _close_readers)
        reader = _readers[worker] = handover.start_taking(worker[1], backend)
    # A batch that failed may have left frames behind.
    while (frame := reader.receive()).number != number:
        pass
    return handover.bytes_of(frame)


def _has_ended(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)
    except OSError:
        return True
    return False


def _close_readers(everything: bool = False) -> None:
    """Those whose workers have ended. Batches that the user still has stay valid."""
    for worker in _readers.copy():
        if (everything or _has_ended(worker[0])) and (reader := _readers.pop(worker, None)):
            reader.close()


# The next epoch's workers would otherwise hold this one's memory.
lifecycle.at_fork(in_child=functools.partial(_close_readers, everything=True))
