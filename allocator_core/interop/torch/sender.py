"""A worker's side: it collates into frames, and publishes them."""

import itertools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from allocator_core.backends.opening import open_backend
from allocator_core.interop.torch.batches import BatchPickler, is_plain
from allocator_core.interop.torch.receiver import Delivery, Place
from allocator_core.sharing import handover
from allocator_core.sharing.channel import Writer
from allocator_core.sharing.frames import Frame

_OWN_FRAME_BYTES = 256 << 10  # A smaller tensor is copied into a frame with others.
_SIZE_RATIO = 8  # Tensors that differ by this much get separate frames.
_ALIGNMENT = 256
_CACHE_SECONDS = 30  # A pause for validation or a checkpoint shouldn't mean pinning again.
# Only a very deep prefetch runs out of slots. Waiting for good would hold up a shutdown.
_PATIENCE_SECONDS = 0.25


class Sender:
    """Stands in for the user's `collate_fn` and `worker_init_fn`. Each worker has a copy."""

    def __init__(
        self,
        key: str,
        collate_fn: Callable[[Any], Any],
        init_fn: Callable[[int], object] | None,
        prefetch: int,
    ) -> None:
        self._key, self._collate_fn, self._init_fn = key, collate_fn, init_fn
        # One more frame takes all that wasn't stacked into its own.
        self._most_own_frames = max(handover.MOST_UNREAD // (prefetch + 1) - 1, 1)
        self._writer: Writer | None = None
        self._frames: list[Frame] = []
        self._indices: dict[int, int] = {}  # of those frames, by address
        self._collating_thread: int | None = None

    def start(self, worker_id: int) -> None:
        if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = self._stack
        if self._init_fn is not None:
            self._init_fn(worker_id)

    def collate(self, samples: Any) -> Delivery:
        self._collating_thread = threading.get_ident()
        try:
            pickled, places = self._place(samples)
            # No tensor is left on the frames by now, unless the user's function kept one.
            for frame in self._frames:
                assert self._writer is not None
                self._writer.publish(frame)
            name = "" if self._writer is None else self._writer.name
            numbers = [frame.number for frame in self._frames]
            return Delivery(self._key, name, numbers, pickled, places)
        finally:
            self._frames, self._indices, self._collating_thread = [], {}, None

    def _stack(self, batch: Sequence[torch.Tensor], **options: Any) -> Any:
        """`default_collate`'s step for tensors, also where the user's function calls that."""
        first = batch[0]
        if not is_plain(first):
            return collate_tensor_fn(batch, **options)
        shape, size, stored = (len(batch), *first.shape), len(batch) * first.nbytes, None
        if (
            size >= _OWN_FRAME_BYTES
            and type(first) is torch.Tensor
            and len(self._frames) < self._most_own_frames
            and self._collating_thread == threading.get_ident()
        ):
            stored = self._borrow(size)
        if stored is None:
            return torch.stack(tuple(batch), out=first.new_empty(shape))
        target = torch.from_numpy(stored).view(first.dtype).view(shape)
        return torch.stack(tuple(batch), out=target)

    def _borrow(self, size: int) -> Any:
        """The bytes of a new frame, or None."""
        if self._writer is None:
            backend = open_backend("host", "aligned_malloc", cache_seconds=_CACHE_SECONDS)
            self._writer = handover.start_giving(backend)
        try:
            frame = self._writer.borrow(_PATIENCE_SECONDS, shape=size)
        except TimeoutError:
            return None
        stored = handover.bytes_of(frame)
        self._indices[_address(stored)] = len(self._frames)
        self._frames.append(frame)
        return stored

    def _place(self, samples: Any) -> tuple[bytes, list[Place]]:
        batch = self._collate_fn(samples)
        pickled, buffers = BatchPickler(self._indices.__contains__).dumps(batch)
        places: list[Any] = [self._find(buffer) for buffer in buffers]
        loose = {i: buffers[i].raw().nbytes for i, place in enumerate(places) if place is None}
        for group in _alike(loose, self._most_own_frames + 1 - len(self._frames)):
            for index, place in zip(group, self._pack([buffers[i] for i in group]), strict=True):
                places[index] = place
        return pickled, places

    def _find(self, buffer: pickle.PickleBuffer) -> Place | None:
        stored = np.frombuffer(buffer.raw(), np.uint8)
        index = self._indices.get(_address(stored))
        return None if index is None else (index, 0, stored.size)

    def _pack(self, buffers: list[pickle.PickleBuffer]) -> list[Place]:
        pieces = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        sizes = (piece.size + -piece.size % _ALIGNMENT for piece in pieces)
        *offsets, total = itertools.accumulate(sizes, initial=0)
        stored = self._borrow(total)
        if stored is None:
            return [bytearray(piece.data) for piece in pieces]
        places: list[Place] = []
        for offset, piece in zip(offsets, pieces, strict=True):
            stored[offset : offset + piece.size] = piece
            places.append((len(self._frames) - 1, offset, piece.size))
        return places


def _alike(sizes: dict[int, int], most_groups: int) -> list[list[int]]:
    """The keys, grouped by size, so that labels which the user keeps don't hold the images."""
    groups: list[list[int]] = []
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        largest = sizes[groups[-1][0]] if groups else 0
        is_apart = largest >= max(_OWN_FRAME_BYTES, sizes[key] * _SIZE_RATIO)
        if not groups or (is_apart and len(groups) < most_groups):
            groups.append([])
        groups[-1].append(key)
    return groups


def _address(stored: Any) -> int:
    return int(stored.__array_interface__["data"][0])
