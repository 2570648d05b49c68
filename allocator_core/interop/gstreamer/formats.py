"""Turns caps and a buffer's video meta into the `meta` of a frame."""

import functools
import re
from typing import Any

from allocator_core.errors import MemoryImportError
from allocator_core.interop.gstreamer.library import Gst, GstVideo

_FLAGS = GstVideo.VideoFormatFlags
_INTERLACED = re.compile(r"interlace-mode=(\(string\))?(?!progressive)\w")


@functools.lru_cache(16)
def video_info(caps_text: str) -> Any:
    """A `GstVideo.VideoInfo`, or None unless the caps are raw video in plain rows."""
    if not caps_text.startswith("video/x-raw"):
        return None
    info = GstVideo.VideoInfo.new_from_caps(Gst.Caps.from_string(caps_text))
    if info is None or info.finfo.flags & (_FLAGS.TILED | _FLAGS.PALETTE):
        return None
    return info if info.finfo.n_planes and info.finfo.pixel_stride[0] else None


def describe(caps_text: str, video_meta: tuple[Any, ...]) -> dict[str, Any]:
    """Offsets count from the buffer's start. As in GStreamer, a video meta overrules the caps."""
    layout = video_info(caps_text)
    if layout is None:
        raise MemoryImportError(
            f"frames() takes raw video in plain rows, and the appsink got {caps_text}. Put a "
            "decoder before it, or `videoconvert ! video/x-raw,format=NV12`."
        )
    pixels = layout.finfo
    _, width, height, offsets, strides = video_meta or (
        pixels.format, layout.width, layout.height, layout.offset, layout.stride,
    )  # fmt: skip
    planes = [
        {"offset": offsets[number], **_plane(pixels, number, width, height, strides[number])}
        for number in range(pixels.n_planes)
    ]
    meta = {"format": pixels.name, "width": width, "height": height, "planes": planes}
    return meta | {"interlaced": True} if _INTERLACED.search(caps_text) else meta


@functools.lru_cache(16)
def usual_planes(
    format_name: str, width: int, height: int, is_interlaced: bool
) -> tuple[list[dict[str, Any]], int]:
    """Where the caps alone put the planes, and the size of such a frame."""
    caps = f"video/x-raw,format={format_name},width={width},height={height}"
    caps += ",interlace-mode=interleaved" * is_interlaced
    return describe(caps, ())["planes"], video_info(caps).size


def _plane(pixels: Any, number: int, width: int, height: int, stride: int) -> dict[str, Any]:
    components = [each for each in range(pixels.n_components) if pixels.plane[each] == number]
    first = components[0]
    height = -(-height >> pixels.h_sub[first])
    width = -(-width >> pixels.w_sub[first])
    # In YUY2 two pixels share a U and a V, so the last V of an odd row is in the next pixel.
    width += -width % (1 << (pixels.w_sub[components[-1]] - pixels.w_sub[first]))
    step = pixels.pixel_stride[first]
    dtype, size = "u1", 1
    # Components that share their words, as in RGB10A2, stay bytes.
    if pixels.depth[first] > 8 and step == 2 * len(components):
        dtype, size = "<u2" if pixels.flags & _FLAGS.LE else ">u2", 2
    axes = 2 if pixels.n_planes > 1 and step == size else 3
    return {
        "shape": [height, width, step // size][:axes],
        "strides": [stride, step, size][:axes],
        "dtype": dtype,
    }
