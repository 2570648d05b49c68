"""A region with a shape and a type."""

import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allocator_core.memory.mapping import Mapping
from allocator_core.memory.region import MemoryRegion
from allocator_core.tensors.conversion import storable
from allocator_core.tensors.geometry import ShapeLike
from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.quantisation import dequantise
from allocator_core.tensors.window import window


class Tensor:
    """`info` laid over the start of `region`.

    A kernel gets a pointer to the region, so the first element is `info.offset` bytes on. That is
    0 unless the tensor is padded, and then the kernel may read the padding too.
    """

    __slots__ = ("__weakref__", "info", "parent", "region")

    def __init__(self, info: TensorInfo, region: MemoryRegion) -> None:
        if not isinstance(info, TensorInfo) or not isinstance(region, MemoryRegion):
            raise TypeError(
                f"Tensor takes a TensorInfo and a MemoryRegion, not {info!r}, {region!r}"
            )
        if info.nbytes > region.size:
            raise ValueError(f"{info} needs {info.nbytes} bytes, and the region has {region.size}")
        self.info = info
        self.region = region
        self.parent: Tensor | None = None
        """The tensor that this one was cut from, if it is a sub-tensor."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.info.dtype

    def map(self, mode: str = "rw", blocking: bool = True) -> Mapping:
        """As `MemoryRegion.map`, with an array of the tensor's shape and type."""
        info = self.info
        if mode == "discard" and info.nbytes != math.prod(info.shape) * info.dtype.itemsize:
            # The bytes between the elements aren't the caller's to discard.
            mode = "rw"
        return self.region._map(mode, blocking, info)

    def unmap(self) -> None:
        self.region.unmap()

    def subtensor(self, shape: ShapeLike, origin: ShapeLike) -> "Tensor":
        """The box of `shape` that starts at index `origin`, on the same memory and strides."""
        info, offset = window(self.info, shape, origin)
        part = Tensor(info, self.region.subregion(offset, info.nbytes))
        part.parent = self
        return part

    def copy_from(self, array: ArrayLike) -> None:
        """Overwrite every element. A wrong shape or a lossy type raises, and writes nothing.

        A tensor with a scale quantises floats, and takes an array of its own type as codes.
        """
        values = storable(array, self.info)
        with self._alias().map("discard") as elements:
            elements[...] = values

    def numpy(self) -> NDArray[Any]:
        """A copy of the elements as they are stored, in C order."""
        with self._alias().map("r") as elements:
            return elements.copy()

    def dequantize(self) -> NDArray[np.float32]:
        """The real values that a quantised tensor's codes stand for, in a new array."""
        info = self.info
        if info.scale is None:
            raise ValueError(f"{info} has no scale: read it with numpy()")
        with self._alias().map("r") as codes:
            return dequantise(codes, info.scale, info.zero_point, info.scale_axis)

    def _alias(self) -> "Tensor":
        """A region maps once at a time, so each copy has its own: readers mustn't collide."""
        return Tensor(self.info, self.region.subregion(0, self.info.nbytes))

    def free(self) -> None:
        """Free the region."""
        self.region.free()

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        # NumPy would otherwise wrap the tensor in an array of one object.
        raise TypeError("a Tensor is no array: take a copy with numpy(), or a view with map()")

    def __repr__(self) -> str:
        return f"Tensor({self.info}, {self.region})"
