"""Where a slice, a reshaped tensor or one of another type lies in its parent, by NumPy's rules.

Each function gives a description, and the offset of its first element in the parent's bytes.
"""

import functools
import math
import operator
from typing import Any

import numpy as np

from allocator_core.system.arguments import whole_number
from allocator_core.tensors.geometry import Extents, extents, packed_strides
from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.window import described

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
    info = described(
        tuple(shape), parent.dtype, parent.data_type, layout, tuple(strides), scale,
        parent.zero_point, scale_axis,
    )  # fmt: skip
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


def reshaped(parent: TensorInfo, shape: Any) -> tuple[TensorInfo, int]:
    shape = _resolved(shape, parent.shape)
    info = described(
        shape, parent.dtype, parent.data_type, parent.layout if shape == parent.shape else None,
        _strides_for(parent, shape), parent.scale, parent.zero_point, _scale_axis_in(parent, shape),
    )  # fmt: skip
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
        refuse = functools.partial(_refusal, parent, element)
        if not shape:
            raise refuse("it has no axis to resize")
        if shape[-1] > 1 and parent.span and strides[-1] != old:
            raise refuse("its last axis isn't contiguous")
        if shape[-1] * old % new:
            raise refuse(f"the {shape[-1] * old} bytes of its last axis aren't a multiple of {new}")
        shape, strides = (*shape[:-1], shape[-1] * old // new), (*strides[:-1], new)
    if not parent.span:
        strides = packed_strides(shape, new)[0]
    info = described(shape, element.dtype, element.data_type, parent.layout, strides, None, 0, None)
    return info, parent.offset


def _refusal(parent: TensorInfo, element: TensorInfo, reason: str) -> ValueError:
    return ValueError(f"cannot view a tensor of {parent.dtype} as {element.dtype}: {reason}")
