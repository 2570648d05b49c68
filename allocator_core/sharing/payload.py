"""A tensor or region on its way out, by descriptor or by value, and what it becomes on arrival."""

import contextlib
import math
import resource
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator_core.backends.base import Backend
from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError, MappingError
from allocator_core.regions import lending
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import seals
from allocator_core.tensors.geometry import NO_PADDING
from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.tensor import Tensor

Item = Tensor | MemoryRegion


class Payload:
    """`info`, which is None for a region, and `size` tell what the receiver gets."""

    def __init__(self, item: Item) -> None:
        if not isinstance(item, Item):
            raise TypeError(
                f"only a Tensor or a MemoryRegion can be sent, not {type(item).__name__}. "
                "Put an array in a tensor with copy_from."
            )
        self.region = item.region if isinstance(item, Tensor) else item
        if self.region.protected:
            raise MappingError("cannot send or pickle protected memory: only kernels may use it.")
        self.info = self._source_info = item.info if isinstance(item, Tensor) else None
        if isinstance(item, Tensor) and item.parent is not None and has_gaps(item.info):
            packed: dict[str, Any] = item.info._arguments() | {"strides": None}
            self.info = TensorInfo(**packed)
        self.size = self.region.size if self.info is None else self.info.nbytes
        self.holder: object = None
        """Keeps `descriptor` open, even if another thread frees the region."""

    def descriptor(self) -> int | None:
        """The borrowed descriptor, with the device's work done, if it shows these bytes alone."""
        region = self.region
        if not self.size or self.size != region.size or region.source != MemorySource.DmaBuf:
            return None
        if lending.is_recycled(region):
            return None
        lending.finish_writes(region)
        self.holder = lending.keep_alive(region)
        try:
            descriptor = region.fileno()
        except AllocatorError as error:
            if type(error) is not AllocatorError:
                raise
            return None  # a subregion
        return descriptor if seals.forbid_shrinking(descriptor) else None

    @contextlib.contextmanager
    def copied(self) -> Iterator[int]:
        """A new memfd with the bytes, which closes with the block."""
        with contextlib.ExitStack() as cleanup:
            with self.contents("to send it, as it has no descriptor of its own") as contents:
                descriptor = cleanup.enter_context(seals.new_memfd(self.size, contents))
            yield descriptor

    @contextlib.contextmanager
    def contents(self, cause: str) -> Iterator[NDArray[np.uint8]]:
        """The bytes, for one copy that this counts. Those between the elements are not shown."""
        source = self._source_info
        extent = self.size if source is None else source.nbytes
        with self.region.subregion(0, extent).map("r") as stored:
            if self.size:
                lending.count_copy(self.region, self.size, cause)
            if source is None or self.info is None or not has_gaps(source):
                yield stored
            else:
                gathered = np.zeros(self.size, np.uint8)
                _elements(gathered, self.info)[...] = _elements(stored, source)
                yield gathered


def has_gaps(info: TensorInfo) -> bool:
    """Padding is a tensor's own, where what its strides step over may be another's."""
    dense = math.prod(info.shape) * info.dtype.itemsize
    return info.padding == NO_PADDING and info.nbytes != dense


def _elements(stored: NDArray[np.uint8], info: TensorInfo) -> NDArray[Any]:
    return np.ndarray(info.shape, info.dtype, stored, info.offset, info.strides)


def import_arrival(
    backend: Backend, descriptor: int, size: int, will_recur: bool = False
) -> MemoryRegion:
    """The import checks the descriptor's kind, seals and real size."""
    region = backend.import_memory(descriptor, MemorySource.DmaBuf, size=size)
    lending.mark_as_arrival(region, will_recur)
    return region


def are_descriptors_scarce(arrival: MemoryRegion) -> bool:
    """Judged by a new import's, as the kernel gives out the lowest number that is free."""
    in_use = lending.descriptor_number(arrival)
    return 2 * in_use >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 0


def as_item(region: MemoryRegion, info: TensorInfo | None) -> Item:
    return region if info is None else Tensor(info, region)
