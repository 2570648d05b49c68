"""Where a sub-tensor lies in its parent."""

import functools
from typing import Any

from allocator_core.tensors.geometry import Extents, ShapeLike, extents
from allocator_core.tensors.info import TensorInfo


def window(parent: TensorInfo, shape: ShapeLike, origin: ShapeLike) -> tuple[TensorInfo, int]:
    """Describe a box of `parent`, and give its first element's offset in the parent's bytes."""
    limits, strides = parent.shape, parent.strides
    shape, origin = _per_axis(shape, "shape", limits), _per_axis(origin, "origin", limits)
    offset = parent.offset
    for axis in range(len(limits)):
        start = origin[axis]
        if start + shape[axis] > limits[axis]:
            raise ValueError(
                f"the sub-tensor leaves its parent on axis {axis}: it runs from {start} to "
                f"{start + shape[axis]}, and the parent ends at {limits[axis]}"
            )
        offset += start * strides[axis]
    scale, scale_axis = parent.scale, parent.scale_axis
    if scale_axis is not None and isinstance(scale, tuple):
        scale = scale[origin[scale_axis] :][: shape[scale_axis]]
    info = described(
        shape, parent.dtype, parent.data_type, parent.layout, strides, scale, parent.zero_point,
        scale_axis,
    )  # fmt: skip
    return info, offset if info.span else 0


def _per_axis(given: Any, name: str, limits: Extents) -> Extents:
    checked = extents(given, name)
    if len(checked) != len(limits):
        raise ValueError(f"{name} {checked} must have one entry for each axis of {limits}")
    return checked


@functools.lru_cache(256)
def described(
    shape: Extents,
    dtype: Any,
    data_type: Any,
    layout: Any,
    strides: Extents,
    scale: Any,
    zero_point: int,
    scale_axis: int | None,
) -> TensorInfo:
    """Remembered, as the tiles of an image differ only in where they start."""
    return TensorInfo(
        shape,
        data_type or dtype,
        layout=layout,
        strides=strides,
        scale=scale,
        zero_point=zero_point,
        scale_axis=scale_axis,
    )
