"""A worker's side: it collates into frames, and publishes them."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from allocator_core.backends.opening import open_backend
from allocator_core.interop.torch.batches import BatchPickler, Piece, is_plain
from allocator_core.interop.torch.receiver import Delivery, Place
from allocator_core.sharing import handover
from allocator_core.sharing.channel import Frame, Writer

try:
    from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
except ImportError:  # Then `default_collate` stacks into PyTorch's own shared memory.
    collate_tensor_fn, default_collate_fn_map = object(), {}

_OWN_FRAME_BYTES = 256 << 10  # A smaller tensor is copied into a frame with others.
_MOST_IN_PIPE_BYTES = 32 << 10  # Up to here, PyTorch's queue is quicker than a frame.
_SIZE_RATIO = 8  # Labels that the user keeps mustn't hold a frame with much larger images.
_ALIGNMENT = 256
_CACHE_SECONDS = 30  # A pause for validation or a checkpoint shouldn't mean pinning again.
# Only a very deep prefetch runs out of slots. Waiting for good would hold up a shutdown.
_PATIENCE_SECONDS = 0.25


class Sender:
    def __init__(self, pins: bool, prefetch: int) -> None:
        self._pins = pins
        # One more frame takes all that wasn't stacked into its own.
        self._most_own_frames = max(handover.MOST_UNREAD // (prefetch + 1) - 1, 1)
        self._writer: Writer | None = None
        self._frames: list[Frame] = []  # of the batch in hand
        self._index_by_address: dict[int, int] = {}

    def send(self, collate: Callable[..., object], *samples: object) -> Delivery:
        try:
            pickled, places = self._collate_into_frames(collate, samples)
            # No tensor is left on the frames by now, unless the user's function kept one.
            name = ""
            if self._writer is not None:
                name = self._writer.name
                for frame in self._frames:
                    self._writer.publish(frame)
            numbers = [frame.number for frame in self._frames]
            return Delivery((os.getpid(), name), self._pins, numbers, pickled, places)
        finally:
            self._frames, self._index_by_address = [], {}

    def _collate_into_frames(
        self, collate: Callable[..., object], samples: tuple[object, ...]
    ) -> tuple[bytes, list[Place | bytearray]]:
        with self._stacking_into_frames():
            batch = collate(*samples)
        pickler = BatchPickler(self._index_by_address)
        pickler.dump(batch)
        stacked = [self._find(piece) for piece in pickler.pieces]
        loose = [piece for piece, place in zip(pickler.pieces, stacked, strict=True) if not place]
        packed = self._pack(loose)
        return pickler.file.getvalue(), [place or next(packed) for place in stacked]

    @contextlib.contextmanager
    def _stacking_into_frames(self) -> Iterator[None]:
        """Take over `default_collate`'s step for tensors, unless the user has replaced it."""
        if default_collate_fn_map.get(torch.Tensor) is not collate_tensor_fn:
            yield
            return
        default_collate_fn_map[torch.Tensor] = functools.partial(self._stack, threading.get_ident())
        try:
            yield
        finally:
            default_collate_fn_map[torch.Tensor] = collate_tensor_fn

    def _stack(self, thread: int, batch: Sequence[torch.Tensor], **options: object) -> torch.Tensor:
        first = batch[0]
        if not is_plain(first) or thread != threading.get_ident():
            return collate_tensor_fn(batch, **options)
        shape, size = (len(batch), *first.shape), len(batch) * first.nbytes
        if (
            size >= _OWN_FRAME_BYTES
            and type(first) is torch.Tensor
            and len(self._frames) < self._most_own_frames
            and (contents := self._borrow(size)) is not None
        ):
            target = torch.from_numpy(contents).view(first.dtype).view(shape)
        else:
            target = first.new_empty(shape)
        return torch.stack(tuple(batch), out=target)

    def _borrow(self, size: int) -> NDArray[np.uint8] | None:
        """The bytes of a new frame, if a slot is free."""
        if self._writer is None:
            backend = open_backend("host", "aligned_malloc", cache_seconds=_CACHE_SECONDS)
            self._writer = handover.start_giving(backend)
        try:
            frame = self._writer.borrow(_PATIENCE_SECONDS, shape=size)
        except TimeoutError:
            return None
        contents = handover.bytes_of(frame)
        self._index_by_address[contents.ctypes.data] = len(self._frames)
        self._frames.append(frame)
        return contents

    def _find(self, piece: Piece) -> Place | None:
        """Where a piece is that was stacked into a frame."""
        index = self._index_by_address.get(piece.contents.ctypes.data) if self._frames else None
        return None if index is None else Place(index, 0, piece.contents.size, piece.is_storage)

    def _pack(self, pieces: list[Piece]) -> Iterator[Place | bytearray]:
        """Copy the pieces into one more frame."""
        sizes = [piece.contents.size for piece in pieces]
        *starts, total = itertools.accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0)
        frame = self._borrow(total) if sum(sizes) > _MOST_IN_PIPE_BYTES else None
        largest = max(sizes, default=0)
        for piece, start, size in zip(pieces, starts, sizes, strict=True):
            if frame is None:
                yield bytearray(piece.contents.data)
            else:
                frame[start : start + size] = piece.contents
                is_large = size * _SIZE_RATIO > max(largest, _MOST_IN_PIPE_BYTES)
                stays = piece.is_storage and is_large
                yield Place(len(self._frames) - 1, start, start + size, stays)


sender_of_worker = functools.cache(Sender)
"""A worker serves one loader, and starts no processes that could inherit its sender."""
