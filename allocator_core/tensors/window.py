"""Where a sub-tensor lies in its parent."""

from allocator_core.tensors.geometry import ShapeLike, extents
from allocator_core.tensors.info import TensorInfo


def window(parent: TensorInfo, shape: ShapeLike, origin: ShapeLike) -> tuple[TensorInfo, int]:
    """Describe a box of `parent`, and give its first element's offset in the parent's bytes."""
    shape, origin = extents(shape, "shape"), extents(origin, "origin")
    for name, given in ("shape", shape), ("origin", origin):
        if len(given) != len(parent.shape):
            raise ValueError(f"{name} {given} must have one entry for each axis of {parent.shape}")
    offset = parent.offset
    for axis, (start, extent, limit) in enumerate(zip(origin, shape, parent.shape, strict=True)):
        if start + extent > limit:
            raise ValueError(
                f"the sub-tensor leaves its parent on axis {axis}: "
                f"it runs from {start} to {start + extent}, and the parent ends at {limit}"
            )
        offset += start * parent.strides[axis]
    scale = parent.scale
    if isinstance(scale, tuple) and parent.scale_axis is not None:
        scale = scale[origin[parent.scale_axis] :][: shape[parent.scale_axis]]
    info = TensorInfo(
        shape,
        parent.data_type or parent.dtype,
        layout=parent.layout,
        strides=parent.strides,
        scale=scale,
        zero_point=parent.zero_point,
        scale_axis=parent.scale_axis,
    )
    return info, offset if info.span else 0
