"""Where a slice, a box, a reshaped tensor or one of another type lies in its parent.

The rules are NumPy's. Each function gives a description, and its offset in the parent's bytes.
"""

import math
import operator
from typing import Any

import numpy as np

from allocator_core.system.arguments import whole_number
from allocator_core.tensors.geometry import Extents, extents, packed_strides
from allocator_core.tensors.info import TensorInfo, remembered_info

_USE_NUMPY = "Index np.asarray(tensor) instead"


def sliced(parent: TensorInfo, key: Any) -> tuple[TensorInfo, int]:
    shape: list[int] = []
    strides: list[int] = []
    offset, layout, scale, scale_axis = parent.offset, parent.layout, parent.scale, None
    axis = 0
    for index in _one_for_each_axis(key, len(parent.shape)):
        if index is None:
            shape.append(1)
            strides.append(0)
            layout = None
            continue
        extent, stride = parent.shape[axis], parent.strides[axis]
        if type(index) is slice:
            chosen = range(extent)[index]
            if chosen.step < 0 and len(chosen) > 1:
                raise ValueError(f"a tensor's strides can't be negative. {_USE_NUMPY}.")
            if axis == parent.scale_axis:
                scale_axis = len(shape)
            offset += chosen.start * stride
            shape.append(len(chosen))
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
        else:
            index = _position(index, axis, extent)
            offset += index * stride
            layout = None
        if axis == parent.scale_axis and isinstance(scale, tuple):
            scale = scale[index]
        axis += 1
    info = _like(parent, tuple(shape), tuple(strides), layout, scale, scale_axis)
    return info, offset if info.span else 0


def _one_for_each_axis(key: Any, rank: int) -> list[Any]:
    indices = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, index in enumerate(indices) if index is ...]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    given = len([index for index in indices if index is not None]) - len(ellipses)
    if given > rank:
        raise IndexError(f"too many indices: the tensor has {rank} axes, and {given} were indexed")
    place = ellipses[0] if ellipses else len(indices)
    indices[place : place + 1] = [slice(None)] * (rank - given)
    return indices


def _position(index: Any, axis: int, extent: int) -> int:
    is_scalar = hasattr(index, "__index__") and not getattr(index, "ndim", 0)
    if not is_scalar or isinstance(index, bool | np.bool_):
        raise IndexError(
            "a tensor takes integers, slices, ... and None as indices, "
            f"not {type(index).__name__}. {_USE_NUMPY}."
        )
    position = operator.index(index)
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {extent}")
    return position % extent


def window(parent: TensorInfo, shape: Any, origin: Any) -> tuple[TensorInfo, int]:
    shape, origin = extents(shape, "shape"), extents(origin, "origin")
    for name, given in ("shape", shape), ("origin", origin):
        if len(given) != len(parent.shape):
            raise ValueError(f"{name} {given} must have one entry for each axis of {parent.shape}")
    for axis, limit in enumerate(parent.shape):
        if origin[axis] + shape[axis] > limit:
            raise ValueError(
                f"the sub-tensor leaves its parent on axis {axis}: it runs from {origin[axis]} to "
                f"{origin[axis] + shape[axis]}, and the parent ends at {limit}"
            )
    scale, scale_axis = parent.scale, parent.scale_axis
    if scale_axis is not None and isinstance(scale, tuple):
        scale = scale[origin[scale_axis] :][: shape[scale_axis]]
    info = _like(parent, shape, parent.strides, parent.layout, scale, scale_axis)
    return info, parent.offset + sum(map(operator.mul, origin, parent.strides)) if info.span else 0


def reshaped(parent: TensorInfo, shape: Any) -> tuple[TensorInfo, int]:
    shape = _resolved(shape, parent.shape)
    layout = parent.layout if shape == parent.shape else None
    strides, scale_axis = _strides_for(parent, shape), _scale_axis_in(parent, shape)
    info = _like(parent, shape, strides, layout, parent.scale, scale_axis)
    return info, parent.offset


def _resolved(given: Any, old: Extents) -> Extents:
    """The shape, with a number in place of -1."""
    if not (isinstance(given, tuple | list | range) or getattr(given, "ndim", None)):
        given = (given,)
    shape = [whole_number(extent, "shape") for extent in given]
    count, known = math.prod(old), -math.prod(shape)
    if shape.count(-1) == 1 and known > 0:
        shape[shape.index(-1)] = count // known
    if min(shape, default=0) < 0 or math.prod(shape) != count:
        raise ValueError(f"cannot reshape a tensor of shape {old} into {tuple(given)}")
    return extents(shape, "shape")


def _strides_for(parent: TensorInfo, shape: Extents) -> Extents:
    """Deal the parent's axes out to the new ones, innermost first."""
    itemsize = parent.dtype.itemsize
    if not parent.span:
        return packed_strides(shape, itemsize)[0]
    axes = [axis for axis in zip(parent.shape, parent.strides, strict=True) if axis[0] > 1]
    strides = []
    left, step = 1, itemsize  # so many evenly spaced elements are yet to be dealt
    for extent in reversed(shape):
        while left % extent:
            outer_extent, outer_stride = axes.pop()
            if left == 1:
                step = outer_stride
            elif outer_stride != left * step:
                raise ValueError(
                    f"cannot reshape a tensor of shape {parent.shape} and strides {parent.strides} "
                    f"into {shape} without a copy. Reshape tensor.numpy() instead."
                )
            left *= outer_extent
        strides.append(step)
        left, step = left // extent, step * extent
    return tuple(reversed(strides))


def _scale_axis_in(parent: TensorInfo, shape: Extents) -> int | None:
    old = parent.scale_axis
    if old is None:
        return None
    for axis, extent in enumerate(shape):
        if extent == parent.shape[old] and math.prod(shape[:axis]) == math.prod(parent.shape[:old]):
            return axis
    raise ValueError(f"cannot reshape into {shape}: axis {old} has scales, so it must stay whole")


def retyped(parent: TensorInfo, dtype: Any) -> tuple[TensorInfo, int]:
    """The codes of a quantised tensor become plain numbers."""
    element = TensorInfo((), dtype)
    shape, strides = parent.shape, parent.strides
    old, new = parent.dtype.itemsize, element.dtype.itemsize
    if new != old:
        refusal = f"cannot view a tensor of {parent.dtype} as {element.dtype}"
        if not shape:
            raise ValueError(f"{refusal}: it has no axis to resize")
        if shape[-1] > 1 and parent.span and strides[-1] != old:
            raise ValueError(f"{refusal}: its last axis isn't contiguous")
        if (row := shape[-1] * old) % new:
            raise ValueError(f"{refusal}: its last axis has {row} bytes, not a multiple of {new}")
        shape, strides = (*shape[:-1], row // new), (*strides[:-1], new)
    if not parent.span:
        strides = packed_strides(shape, new)[0]
    return _like(element, shape, strides, parent.layout, None, None), parent.offset


def _like(
    model: TensorInfo, shape: Extents, strides: Extents, layout: Any, scale: Any, axis: int | None
) -> TensorInfo:
    """A description with the type and the zero point of `model`."""
    dtype, zero_point = model.data_type or model.dtype, model.zero_point
    return remembered_info(
        shape, dtype, layout=layout, strides=strides, scale=scale, zero_point=zero_point,
        scale_axis=axis,
    )  # fmt: skip
