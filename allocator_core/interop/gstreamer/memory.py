"""A `GstMemory` on a region's bytes, and a `Gst.Buffer` on a tensor's."""

import contextlib
import os
from typing import Any

import numpy as np

from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError
from allocator_core.interop.gstreamer import callbacks
from allocator_core.interop.gstreamer import library as c
from allocator_core.interop.gstreamer.formats import usual_planes
from allocator_core.interop.gstreamer.layout import end_of, video_meta_of
from allocator_core.interop.gstreamer.library import GObject, Gst, GstAllocators, GstVideo
from allocator_core.regions import lending
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing.channel import Frame
from allocator_core.system.host import is_dma_buf
from allocator_core.system.interrupts import uninterrupted
from allocator_core.tensors.tensor import Tensor

_FD_FLAGS = GstAllocators.FdMemoryFlags
_BORROWED, _PRIVATE = int(_FD_FLAGS.DONT_CLOSE | _FD_FLAGS.KEEP_MAPPED), int(_FD_FLAGS.MAP_PRIVATE)
_READ_ONLY = int(Gst.MemoryFlags.READONLY)
_FOR_MEMFDS, _FOR_DMA_BUFS = map(
    GObject.new, (GstAllocators.FdAllocator, GstAllocators.DmaBufAllocator)
)


def memory_on(
    holder: object, address: int, size: int, descriptor: int | None, read_only: bool
) -> int:
    """`holder` keeps the bytes and the descriptor valid, and goes with the memory's last user."""
    if descriptor is None:
        memory = c.wrap_address(0, address, size, 0, size, None, None)
    else:
        allocator, flags = _FOR_DMA_BUFS, _BORROWED
        if not is_dma_buf(descriptor):
            # Before Linux 6.7, a memfd that is sealed against writing can't be mapped shared.
            allocator, flags = _FOR_MEMFDS, flags | (_PRIVATE if read_only else 0)
        memory = c.wrap_descriptor(c.pointer_to(allocator), descriptor, size, flags)
    c.set_memory_data(memory, c.HOLDER, callbacks.hold(holder), callbacks.DROP)
    if read_only:  # An element that works in place then makes a copy first.
        c.MiniObject.from_address(memory).flags |= _READ_ONLY
    return int(memory)


def buffer_on(tensor: Tensor | MemoryRegion, keep_layout: bool) -> Any:
    meta = video_meta_of(tensor)
    timestamp = tensor.timestamp if isinstance(tensor, Frame) else None
    region = tensor if isinstance(tensor, MemoryRegion) else _bytes_of(tensor, meta is not None)
    descriptor, size = _descriptor_of(tensor, region), region.size
    if meta is not None:
        room = size if descriptor is None else os.fstat(descriptor).st_size
        shape = meta["format"], meta["width"], meta["height"], "interlaced" in meta
        usual, usual_size = usual_planes(*shape)
        if not keep_layout and (usual != meta["planes"] or room < usual_size):
            region = _repacked(region, meta["planes"], usual, usual_size)
            descriptor, room = _descriptor_of(region, region), usual_size
            meta = meta | {"planes": usual}
        # A frame may end with its last pixel, and some elements want the padding after that too.
        size = min(room, max(usual_size, *map(end_of, meta["planes"])))
    view, buffer = np.asarray(region), Gst.Buffer.new()
    if not size:
        return buffer
    with uninterrupted:
        memory = memory_on(view, view.ctypes.data, size, descriptor, region.read_only)
        c.append_memory(c.pointer_to(buffer), memory)
    if meta is not None:
        _add_video_meta(buffer, meta)
        if timestamp is not None and timestamp >= 0:
            buffer.pts = timestamp
    return buffer


def _descriptor_of(tensor: Tensor | MemoryRegion, region: MemoryRegion) -> int | None:
    if region.size and region.source == MemorySource.DmaBuf:
        with contextlib.suppress(AllocatorError):  # A part has no descriptor of its own.
            return tensor.borrow_fileno() if isinstance(tensor, Frame) else region.fileno()
    return None


def _repacked(
    source: MemoryRegion, planes: list[dict[str, Any]], usual: list[dict[str, Any]], size: int
) -> MemoryRegion:
    """Muxers and file sinks ignore a video meta, and an appsrc doesn't ask whether they do."""
    lending.count_copy(source, size, "to give GStreamer a padded frame without keep_layout=True")
    target: MemoryRegion = source._live_backend().allocate(size)
    with source.subregion(0, source.size).map("r") as old, target.map("discard") as new:
        new[:] = 0
        for before, after in zip(planes, usual, strict=True):
            _array_on(new, after)[...] = _array_on(old, before)
    return target


def _array_on(data: Any, plane: dict[str, Any]) -> Any:
    return np.ndarray(plane["shape"], plane["dtype"], data, plane["offset"], plane["strides"])


def _bytes_of(tensor: Tensor, is_video: bool) -> MemoryRegion:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_buffer takes a Tensor or a MemoryRegion, not {type(tensor).__name__}")
    if is_video:
        return tensor.region
    if tensor.info.has_gaps or not np.asarray(tensor).flags.c_contiguous:
        raise ValueError(
            f"GStreamer can't tell where the elements of {tensor.info} lie. Copy them into a "
            "packed tensor, or pass tensor.region for its bytes as they are."
        )
    return tensor.region.subregion(0, tensor.nbytes)


def _add_video_meta(buffer: Any, meta: dict[str, Any]) -> None:
    planes, unused = meta["planes"], [0] * (GstVideo.VIDEO_MAX_PLANES - len(meta["planes"]))
    GstVideo.buffer_add_video_meta_full(
        buffer,
        GstVideo.VideoFrameFlags.NONE,
        GstVideo.VideoFormat.from_string(meta["format"]),
        meta["width"],
        meta["height"],
        len(planes),
        [plane["offset"] for plane in planes] + unused,
        [plane["strides"][0] for plane in planes] + unused,
    )
