"""Makes a frame of an appsink's sample: on the backend's block, on an import, or on a copy."""

import functools
import os
from typing import Any, NamedTuple

import numpy as np

from allocator_core.backends.base import Backend
from allocator_core.contract import MemorySource
from allocator_core.errors import BackendUnavailableError, MemoryImportError
from allocator_core.interop.gstreamer import formats
from allocator_core.interop.gstreamer import library as c
from allocator_core.interop.gstreamer.callbacks import BlockUse, Loan
from allocator_core.interop.gstreamer.layout import end_of, info_of
from allocator_core.regions import lending
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing.channel.frames import Frame, encode_meta
from allocator_core.system.host import PAGE
from allocator_core.tensors.info import TensorInfo

_ADVICE = "A frame from GStreamer can't be changed: write to a copy."

Pieces = tuple[tuple[int, int, int], ...]
"""For each of a buffer's memories: its start and size, and the size of the block or file."""


class Layout(NamedTuple):
    info: TensorInfo
    start: int
    size: int
    meta: bytes


class Converter:
    def __init__(self, backend: Backend) -> None:
        if backend.allocator.GetMemorySourceType() not in MemorySource.Malloc | MemorySource.DmaBuf:
            raise BackendUnavailableError(
                f"GStreamer can't write to the memory of {backend.allocator_name!r}. Choose a "
                "Malloc or DmaBuf allocator, such as 'memfd'."
            )
        self._backend = backend
        self._last: tuple[object, Layout] | None = None

    def frame_of(self, loan: Loan) -> Frame:
        layout, region = self._in_place(loan) or self._copy(loan)
        return Frame(layout.info, region, self._backend, loan.timestamp, layout.meta)

    def _in_place(self, loan: Loan) -> tuple[Layout, MemoryRegion] | None:
        owner, *others = [self._owner_of(*each) for each in loan.owners] or [None]
        if owner is None or (others and not all(_is_same(owner, other) for other in others)):
            return None
        _, start, size, _ = layout = self._layout(loan, loan.pieces)
        if isinstance(owner, BlockUse):
            loan.use, whole = owner, owner.block.region
            whole = whole.subregion(start, size) if start else whole
        else:
            try:
                whole = self._backend.import_memory(
                    owner, MemorySource.DmaBuf, size=size, offset=start
                )
            except MemoryImportError:  # such as a file that could shrink
                return None
        loan.advice = _ADVICE
        region = lending.lend(whole, loan, size, True)
        if isinstance(owner, BlockUse) and owner.block.needs_map:
            owner.block.begin_frame(loan)
        return layout, region

    def _owner_of(self, memory: int, holder: object) -> BlockUse | int | None:
        """The backend's block, or else the descriptor, that a memory lies on."""
        if isinstance(holder, BlockUse) and holder.block.backend is self._backend:
            return holder
        return c.descriptor_of(memory) if c.has_descriptor(memory) else None

    def _copy(self, loan: Loan) -> tuple[Layout, MemoryRegion]:
        size = sum(size for _, size, _ in loan.pieces)
        layout = self._layout(loan, ((0, size, size),))
        region = self._backend.allocate(layout.size)
        cause = "as the element before the appsink gave neither the backend's memory nor a dma-buf"
        lending.count_copy(region, layout.size, cause)
        with region.map("discard") as target:
            copied = c.extract(loan.buffer, layout.start, target.ctypes.data, layout.size)
        if copied != layout.size:
            raise MemoryImportError("cannot read this frame: GStreamer can't map its memory.")
        lending.mark_as_snapshot(region, _ADVICE)
        return layout, region

    def _layout(self, loan: Loan, pieces: Pieces) -> Layout:
        """A video meta is far quicker to read than the caps."""
        video = loan.video_meta or c.caps_text(c.caps_of(loan.sample))
        key, last = (video, loan.interlace_mode, pieces), self._last
        if last is None or last[0] != key:
            caps = c.caps_text(c.caps_of(loan.sample))
            last = self._last = key, _lay_out(caps, loan.video_meta, pieces)
        return last[1]


def _is_same(owner: BlockUse | int, other: BlockUse | int | None) -> bool:
    if isinstance(owner, int) and isinstance(other, int):
        return os.path.sameopenfile(owner, other)
    return owner is other


@functools.lru_cache(64)
def _lay_out(caps: str, video_meta: tuple[Any, ...], pieces: Pieces) -> Layout:
    """A packed frame starts at its first pixel, and a planar one at the start of a page."""
    meta = formats.describe(caps, video_meta)
    planes, stop = meta["planes"], 0
    for plane in planes:
        plane["offset"], room = _find(plane["offset"], pieces)
        if info_of(plane).nbytes > room:
            size = sum(size for _, size, _ in pieces)
            raise MemoryImportError(f"a buffer of {size} bytes is too short for {caps}")
        stop = max(stop, min(plane["offset"] + room, end_of(plane)))
    start, is_packed = min(plane["offset"] for plane in planes), len(planes) == 1
    # A channel shares only whole descriptors, so take all of one that has no room for two frames.
    if is_whole := pieces[0][2] < 2 * (stop - start):
        stop = max(stop, pieces[0][2])
    if not is_packed:
        start = 0 if is_whole else start - start % PAGE
    for plane in planes:
        plane["offset"] -= start
    info = info_of(planes[0]) if is_packed else TensorInfo(stop - start, np.uint8)
    return Layout(info, start, stop - start, encode_meta(meta))


def _find(offset: int, pieces: Pieces) -> tuple[int, int]:
    """Where a buffer's byte lies in the block or file, and how many of its memory's start there."""
    for start, size, _ in pieces:
        if offset < size:
            return start + offset, size - offset
        offset -= size
    return 0, 0
