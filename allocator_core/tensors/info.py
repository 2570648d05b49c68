"""What a tensor's bytes mean: shape, element type, strides and quantisation."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from allocator_core.tensors import geometry
from allocator_core.tensors.data_types import DataLayout, DataType, data_type_of, storage_dtype
from allocator_core.tensors.geometry import NO_PADDING, Extents, Padding, ShapeLike
from allocator_core.tensors.quantisation import Scale, checked_quantisation

__all__ = ["DataLayout", "DataType", "TensorInfo", "dense_info", "info_from", "remembered_info"]


class TensorInfo:
    """An immutable description of a tensor, in C order unless `strides` says otherwise.

    `dtype` is a `DataType` or any plain NumPy type. `layout` names the axes and moves nothing.
    `strides` are in bytes. `padding` is `((top, bottom), (left, right))`, in elements, around the
    two innermost axes. A `scale` makes the tensor quantised; give one for each index of
    `scale_axis` to quantise per axis. Each argument is also an attribute.
    """

    shape: Extents
    dtype: np.dtype[Any]
    data_type: DataType | None
    """Arm NN's name for `dtype`, if it has one."""
    layout: DataLayout | None
    strides: Extents
    padding: Padding
    scale: Scale | None
    zero_point: int
    scale_axis: int | None
    offset: int
    """Bytes before the first element."""
    span: int
    """Bytes from the start of the first element to the end of the last."""
    nbytes: int
    """All the bytes that the tensor needs, padding included. An empty tensor needs none."""
    has_gaps: bool
    """Whether some of those bytes belong to no element."""

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DataType | DTypeLike,
        *,
        layout: DataLayout | None = None,
        strides: ShapeLike | None = None,
        padding: Sequence[Sequence[int]] | None = None,
        scale: ArrayLike | None = None,
        zero_point: int = 0,
        scale_axis: int | None = None,
    ) -> None:
        shape = geometry.extents(shape, "shape")
        stored = storage_dtype(dtype)
        data_type = dtype if isinstance(dtype, DataType) else data_type_of(stored)
        _check_layout(layout, shape)
        margins = NO_PADDING if padding is None else geometry.checked_padding(padding, shape)
        strides, offset, span, nbytes = _place(shape, stored, strides, margins)
        scale, zero_point, scale_axis = checked_quantisation(
            shape, data_type, scale, zero_point, scale_axis
        )
        vars(self).update(
            shape=shape,
            dtype=stored,
            data_type=data_type,
            layout=layout,
            strides=strides,
            padding=margins,
            scale=scale,
            zero_point=zero_point,
            scale_axis=scale_axis,
            offset=offset,
            span=span,
            nbytes=nbytes,
            has_gaps=nbytes != math.prod(shape) * stored.itemsize,
        )

    def _arguments(self) -> dict[str, Any]:
        """The fewest constructor arguments that give an equal description."""
        padded = self.padding != NO_PADDING
        packed = self.strides == geometry.packed_strides(self.shape, self.dtype.itemsize)[0]
        arguments = {
            "shape": self.shape,
            "dtype": self.data_type or self.dtype,
            "layout": self.layout,
            "strides": None if padded or packed else self.strides,
            "padding": self.padding if padded else None,
            "scale": self.scale,
            "zero_point": self.zero_point or None,
            "scale_axis": self.scale_axis,
        }
        return {name: value for name, value in arguments.items() if value is not None}

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a TensorInfo is immutable: make a new one to change {name!r}")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a TensorInfo is immutable: {name!r} can't be deleted")

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, TensorInfo) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype, self.strides, self.scale))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(TensorInfo, **self._arguments()), ()

    def __repr__(self) -> str:
        shown = self._arguments()
        # Arm NN's only names for small integers are those of quantised types.
        if self.scale is None and self.data_type is data_type_of(self.dtype):
            shown["dtype"] = self.dtype
        arguments = ", ".join(f"{name}={value}" for name, value in shown.items())
        return f"TensorInfo({arguments})"


def _check_layout(layout: object, shape: Extents) -> None:
    if layout is None:
        return
    if not isinstance(layout, DataLayout):
        raise TypeError(f"layout must be a DataLayout, such as DataLayout.NHWC, not {layout!r}")
    if len(layout.name) != len(shape):
        raise ValueError(f"layout {layout.name} needs {len(layout.name)} axes, not shape {shape}")


def _place(
    shape: Extents, dtype: np.dtype[Any], strides: ShapeLike | None, padding: Padding
) -> tuple[Extents, int, int, int]:
    """Where the elements lie: strides, offset, span and bytes in all."""
    strides_packed, nbytes = geometry.packed_strides(shape, dtype.itemsize)
    if padding != NO_PADDING:
        if strides is not None:
            raise ValueError("give strides or padding, not both: padding sets the strides")
        (top, bottom), (left, right) = padding
        outer = (*shape[:-2], top + shape[-2] + bottom, left + shape[-1] + right)
        strides, nbytes = geometry.packed_strides(outer, dtype.itemsize)
        span = geometry.span_of(shape, strides, dtype.itemsize)
        offset = top * strides[-2] + left * strides[-1]
        return (strides, offset, span, nbytes) if span else (strides, 0, 0, 0)
    if strides is not None:
        strides = geometry.checked_strides(strides, shape, dtype)
        span = geometry.span_of(shape, strides, dtype.itemsize)
        return strides, 0, span, span
    return strides_packed, 0, nbytes, nbytes


remembered_info = functools.lru_cache(1024)(TensorInfo)
"""For arguments that are checked already. A loop, or the tiles of an image, repeat the same few."""


def dense_info(shape: ShapeLike, dtype: DataType | DTypeLike) -> TensorInfo:
    """`TensorInfo(shape, dtype)`, remembered where that is safe."""
    shape = geometry.extents(shape, "shape")  # 2.0 and True equal ints as keys.
    is_fixed = isinstance(dtype, (type, np.dtype, str, DataType))
    describe: Any = remembered_info if is_fixed else TensorInfo
    return describe(shape, dtype)  # type: ignore[no-any-return]


def info_from(shape: ShapeLike | TensorInfo, dtype: DataType | DTypeLike | None) -> TensorInfo:
    if isinstance(shape, TensorInfo) and dtype is None:
        return shape
    if isinstance(shape, TensorInfo) or dtype is None:
        raise TypeError("give a shape and a dtype, or a TensorInfo alone")
    return dense_info(shape, dtype)
