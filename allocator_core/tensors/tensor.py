"""A region with a shape and a type."""

import math

import numpy as np

from allocator_core.memory.mapping import Mapping
from allocator_core.memory.region import MemoryRegion
from allocator_core.tensors.info import TensorInfo


class Tensor:
    """`info` laid over the start of `region`.

    A kernel gets a pointer to the region, so the first element is `info.offset` bytes on. That is
    0 unless the tensor is padded, and then the kernel may read the padding too.
    """

    __slots__ = ("__weakref__", "info", "region")

    def __init__(self, info: TensorInfo, region: MemoryRegion) -> None:
        if not isinstance(info, TensorInfo) or not isinstance(region, MemoryRegion):
            raise TypeError(
                f"Tensor takes a TensorInfo and a MemoryRegion, not {info!r}, {region!r}"
            )
        if info.nbytes > region.size:
            raise ValueError(f"{info} needs {info.nbytes} bytes, and the region has {region.size}")
        self.info = info
        self.region = region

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

    def free(self) -> None:
        """Free the region."""
        self.region.free()

    def __repr__(self) -> str:
        return f"Tensor({self.info}, {self.region})"
