"""Where a frame's planes lie, as its `meta` records it. Reading that needs no GStreamer."""

import functools
from typing import Any

from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.tensor import Tensor

_KEYS = frozenset(("format", "width", "height", "planes"))


def video_meta_of(tensor: Any) -> dict[str, Any] | None:
    """Raises if the planes don't fit, as when a result was published with its frame's `meta`."""
    meta = getattr(tensor, "meta", None)
    if not (isinstance(meta, dict) and meta.keys() >= _KEYS):
        return None
    for plane in meta["planes"]:
        if not 0 <= plane["offset"] <= tensor.region.size - info_of(plane).nbytes:
            raise ValueError(
                f"this tensor's meta describes a {meta['width']} x {meta['height']} "
                f"{meta['format']} frame, which its {tensor.region.size} bytes can't hold. Publish "
                "it without that frame's 'planes'."
            )
    return meta


def end_of(plane: dict[str, Any]) -> int:
    """Where its last row ends, with that row's padding."""
    end: int = plane["offset"] + plane["shape"][0] * plane["strides"][0]
    return end


def info_of(plane: dict[str, Any]) -> TensorInfo:
    return _info(tuple(plane["shape"]), plane["dtype"], tuple(plane["strides"]))


@functools.lru_cache(64)
def _info(shape: tuple[int, ...], dtype: str, strides: tuple[int, ...]) -> TensorInfo:
    return TensorInfo(shape, dtype, strides=strides)


def planes(frame: Tensor) -> list[Tensor]:
    """The planes of a frame from `frames`, or of one that was published, on the same memory.

    Each has its real strides, and the shape (height, width), with a third axis if interleaved.
    """
    meta = video_meta_of(frame)
    if meta is None:
        raise ValueError(
            "planes takes a frame whose meta has the 'format', 'width', 'height' and 'planes' that "
            "frames() gave it. To add your own, publish it with meta=frame.meta | {...}."
        )
    found = []
    for plane in meta["planes"]:
        info = info_of(plane)
        found.append(Tensor(info, frame.region.subregion(plane["offset"], info.nbytes)))
    return found
