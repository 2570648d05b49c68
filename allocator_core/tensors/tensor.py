"""A region with a shape and a type."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from allocator_core.contract import MemorySource
from allocator_core.errors import MappingError, MemoryImportError, RegionFreedError
from allocator_core.imports.importing import Request
from allocator_core.regions import array_transfers
from allocator_core.regions.pins import Mapping
from allocator_core.regions.region import BufferExporter, MemoryRegion
from allocator_core.system.garbage import collect_until
from allocator_core.system.providers import provider
from allocator_core.system.weak import add_weakly, alive_in
from allocator_core.tensors import indexing
from allocator_core.tensors.conversion import has_same_codes, storable
from allocator_core.tensors.geometry import ShapeLike, packed_strides
from allocator_core.tensors.import_checks import check_source, importable
from allocator_core.tensors.info import DataType, TensorInfo
from allocator_core.tensors.quantisation import dequantise

_NO_SOURCE = MemorySource.Undefined
_EVERY_SOURCE = ~_NO_SOURCE


class Tensor(BufferExporter):
    """`info` laid over the start of `region`.

    A kernel gets a pointer to the region, so the first element is `info.offset` bytes on. That is
    0 unless the tensor is padded, and then the kernel may read the padding too.

    `np.asarray`, `from_dlpack` and `memoryview` give a view: a map that ends with its last holder.
    """

    # Under the backend's lock, `_parts` is made, a live part leaves it, and parts change memory.
    __slots__ = (
        "__weakref__", "_backend", "_cut_from", "_flags", "_offset", "_parts", "_region", "_whole",
        "info",
    )  # fmt: skip
    info: TensorInfo
    """Its `TensorInfo`."""
    _parts: "set[weakref.ref[Tensor]] | None"  # with the parts of those
    _whole: "Tensor | None"  # for a sub-tensor, as are the next two
    _offset: int  # in the whole's bytes
    _cut_from: "weakref.ref[Tensor]"  # Weak, or its region would outlast every `free`.

    def __init__(self, info: TensorInfo, region: MemoryRegion) -> None:
        if not isinstance(info, TensorInfo) or not isinstance(region, MemoryRegion):
            raise TypeError(
                f"Tensor takes a TensorInfo and a MemoryRegion, not {info!r}, {region!r}"
            )
        if info.nbytes > region.size:
            raise ValueError(f"{info} needs {info.nbytes} bytes, and the region has {region.size}")
        self._set_up(info, region, region._backend, _EVERY_SOURCE)

    def _set_up(
        self, info: TensorInfo, region: MemoryRegion | None, backend: Any, flags: MemorySource
    ) -> None:
        """`__init__` with no checks, for a tensor from `__new__`."""
        self.info = info
        self._region = region
        self._backend = backend
        self._flags = flags
        self._parts = self._whole = None

    @classmethod
    def _without_memory(cls, info: TensorInfo, backend: Any, flags: MemorySource) -> "Tensor":
        tensor = cls.__new__(cls)
        tensor._set_up(info, None, backend, _NO_SOURCE)
        tensor.import_flags = flags
        return tensor

    @property
    def region(self) -> MemoryRegion:
        """The memory under it. Raises `MappingError` while it has yet to import any."""
        region = self._region
        if region is None:
            raise MappingError("this tensor has no memory yet. Give it some with import_memory().")
        return region

    @property
    def parent(self) -> "Tensor | None":
        """What a sub-tensor was cut from, or the whole tensor once that has been dropped."""
        cut_from = None if self._whole is None else self._cut_from()
        return self._whole if cut_from is None else cut_from

    @property
    def shape(self) -> tuple[int, ...]:
        """The elements along each axis."""
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The NumPy type of the stored elements."""
        return self.info.dtype

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return len(self.info.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its elements, as in NumPy. `info.nbytes` also counts the padding."""
        return math.prod(self.info.shape) * self.info.dtype.itemsize

    def map(self, mode: str = "rw", blocking: bool = True) -> Mapping:
        """As `MemoryRegion.map`, with an array of the tensor's shape and type."""
        return (self._region or self.region)._map(mode, blocking, self.info, True)

    def unmap(self) -> None:
        """End host access. Does nothing if the tensor isn't mapped."""
        if self._region is not None:
            self._region.unmap()

    def subtensor(self, shape: ShapeLike, origin: ShapeLike) -> "Tensor":
        """The box of `shape` that starts at index `origin`, on the same memory and strides."""
        return self._part(*indexing.window(self.info, shape, origin))

    def __getitem__(self, key: Any) -> "Tensor":
        """NumPy's basic indexing, with no negative step. The result is a sub-tensor."""
        return self._part(*indexing.sliced(self.info, key))

    def reshape(self, shape: ShapeLike, *more: SupportsIndex) -> "Tensor":
        """The same elements in another shape, as a sub-tensor. It raises where NumPy would copy."""
        return self._part(*indexing.reshaped(self.info, (shape, *more) if more else shape))

    def view(self, dtype: DataType | DTypeLike) -> "Tensor":
        """The same bytes as another type, as a sub-tensor. Its last axis is resized to fit."""
        return self._part(*indexing.retyped(self.info, dtype))

    def __len__(self) -> int:
        if not self.info.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.info.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return value in self.region._view(self.info, False)

    def __bool__(self) -> bool:
        # With axes it is true whatever it holds, so that `if frame:` asks whether there is one.
        return bool(self.info.shape) or bool(self.numpy())

    # Without these, `int` and `float` would parse the buffer's bytes as text.
    def __int__(self) -> int:
        return int(self._element())

    def __float__(self) -> float:
        return float(self._element())

    def __complex__(self) -> complex:
        return complex(self._element())

    def _element(self) -> Any:
        if self.info.shape:
            raise TypeError(f"only a tensor with no axes is a number, and this is {self.shape}")
        return self.numpy()[()]

    def _part(self, info: TensorInfo, offset: int) -> "Tensor":
        if self._backend is None:
            raise RegionFreedError("this tensor was made on a freed region.")
        whole, start = (self, 0) if self._whole is None else (self._whole, self._offset)
        part = Tensor.__new__(Tensor)
        part.info, part._backend, part._flags, part._parts = info, self._backend, _NO_SOURCE, None
        part._whole, part._offset, part._cut_from = whole, start + offset, weakref.ref(self)
        with self._backend._pool.lock:
            parts = whole._parts = set() if whole._parts is None else whole._parts
            region = self._region
            part._region = None if region is None else region.subregion(offset, info.nbytes)
            add_weakly(parts, part)
        return part

    @property
    def import_flags(self) -> MemorySource:
        """The sources that `import_memory` accepts: at first, all of them."""
        return self._flags

    @import_flags.setter
    def import_flags(self, flags: MemorySource) -> None:
        if type(flags) is not MemorySource:
            if isinstance(flags, bool) or not isinstance(flags, int):
                raise TypeError(f"import_flags must be MemorySource flags, not {flags!r}")
            flags = MemorySource(flags)
        self._flags = flags

    def import_memory(
        self,
        memory: Any,
        source: MemorySource | None = None,
        *,
        offset: int = 0,
        on_release: Callable[[], object] | None = None,
    ) -> None:
        """Put this tensor and its sub-tensors on other memory, as in `Backend.import_memory`.

        Commands already queued keep the old memory. If this raises, nothing has changed.
        `on_release()` can come once the tensor has been freed, dropped or put on yet other memory.
        """
        usable = self._importable(memory, source, offset)
        request = Request(self._backend, self.info.nbytes, offset)
        region = request.take(usable, source, on_release, memory)
        if self.info.has_gaps and usable is not memory:
            region._allocation().has_gaps = True
        if self._parts is None:
            self._region = region
        if self._parts is not None:  # Another thread may have cut the first part just now.
            self._bind(region)

    def can_import(
        self, memory: Any, source: MemorySource | None = None, *, offset: int = 0
    ) -> bool:
        """Whether `import_memory` works, found by trying it. Nothing changes."""
        try:
            memory = self._importable(memory, source, offset)
        except MemoryImportError:
            return False
        return bool(self._backend.can_import(memory, source, size=self.info.nbytes, offset=offset))

    def _importable(self, memory: Any, source: MemorySource | None, offset: int) -> Any:
        if self._whole is not None:
            raise MemoryImportError("a sub-tensor lies on its parent's memory: import into that.")
        if self._backend is None:
            raise MemoryImportError("this tensor was made on a freed region.")
        allocated = self._region is not None and not self._region.imported
        check_source(memory, source, self._flags, allocated)
        if type(memory) is not int:
            memory = importable(memory, self.info, offset)
        if self._is_mapped() and not collect_until(lambda: not self._is_mapped()):
            raise MemoryImportError("this tensor or a sub-tensor is mapped. Unmap it first.")
        return memory

    def _is_mapped(self) -> bool:
        for tensor in (self, *self._live_parts()):
            if tensor._region is not None and tensor._region._is_mapped():
                return True
        return False

    def _live_parts(self) -> list["Tensor"]:
        return alive_in(self._parts) if self._parts else []

    def _bind(self, region: MemoryRegion) -> None:
        with self._backend._pool.lock:
            parts = self._live_parts()
            # Kept past the lock, as dropping them may run an owner's code.
            _replaced = [each._region for each in (self, *parts)]
            self._region = region
            for part in parts:
                part._region = region.subregion(part._offset, part.info.nbytes)

    def copy_from(self, array: ArrayLike) -> None:
        """Overwrite every element. A wrong shape or a lossy type raises, and writes nothing.

        A tensor with a scale quantises floats, and takes an array of its own type as codes.
        """
        if isinstance(array, Tensor):
            array = array._values_for(self.info)
        elif isinstance(array, list | tuple):
            array = _stacked(array, self.info)
        values = storable(array, self.info)
        is_large = values.nbytes >= array_transfers.LEAST_BYTES
        if is_large and array_transfers.write(self.region, self.info, values):
            return
        with self._map_aside("discard") as elements:
            elements[...] = values

    def _values_for(self, target: TensorInfo) -> NDArray[Any]:
        """Codes mean the same only under the same quantisation. Otherwise the real values go."""
        info = self.info
        if info.scale is None or has_same_codes(info, target):
            return self.region._view(info, False)
        return self.dequantize()

    def tobytes(self) -> bytes:
        """A copy of the elements' bytes, in C order."""
        return self.region._view(self.info, False).tobytes()

    def numpy(self) -> NDArray[Any]:
        """A copy of the elements as they are stored, in C order."""
        if self.info.nbytes >= array_transfers.LEAST_BYTES:
            array = array_transfers.read(self.region, self.info)
            if array is not None:
                return array
        with self._map_aside("r") as elements:
            return elements.copy()

    def dequantize(self) -> NDArray[np.float32]:
        """The real values that a quantised tensor's codes stand for, in a new array."""
        info = self.info
        if info.scale is None:
            raise ValueError(f"{info} has no scale: read it with numpy()")
        with self._map_aside("r") as codes:
            return dequantise(codes, info.scale, info.zero_point, info.scale_axis)

    def _map_aside(self, mode: str) -> Mapping:
        """On a region of its own, so that another thread's `unmap` doesn't end it."""
        return self._bytes()._map(mode, True, self.info, False)

    def _bytes(self) -> MemoryRegion:
        return self.region.subregion(0, self.info.nbytes)

    def free(self) -> None:
        """Free the region."""
        if self._whole is not None and self._whole._parts is not None:
            with self._backend._pool.lock:
                self._whole._parts.discard(weakref.ref(self))
        if self._region is not None:
            self._region.free()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """A view of the elements as they are stored."""
        return (self._region or self.region)._as_array(self.info, dtype, copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """For Pillow. It holds no address, which nothing would keep valid: the buffer has that."""
        info = self.info
        if info.dtype.kind not in "biufc" or info.dtype.type.__module__ != "numpy":
            raise AttributeError(f"the array interface can't describe {info.dtype}")
        is_packed = info.strides == packed_strides(info.shape, info.dtype.itemsize)[0]
        return {
            "version": 3,
            "shape": info.shape,
            "typestr": info.dtype.str,
            "strides": None if is_packed else info.strides,
            "data": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.region.__dlpack_device__()

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A view for any library's `from_dlpack`. Writes to a read-only tensor stay private."""
        return self.region._dlpack(self.info, stream, max_version, dl_device, copy)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return provider("pickling").reduce(self, protocol)

    def __deepcopy__(self, memo: object = None) -> Any:
        return provider("pickling").duplicate(self)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"Tensor({self.info}, {self._region or 'no memory yet'})"


def _stacked(values: Any, target: TensorInfo) -> Any:
    """Nested lists, in which NumPy would take any quantised tensor's codes."""
    if target.scale is not None and target.scale_axis is None:
        codes = np.asarray(_dequantised(values, target))
        if codes.dtype == target.dtype:
            return codes
    return _dequantised(values, None)


def _dequantised(values: Any, unless_like: TensorInfo | None) -> Any:
    if type(values) in (list, tuple) and not {*map(type, values)} <= {int, float}:
        return [_dequantised(each, unless_like) for each in values]
    if not isinstance(values, Tensor) or values.info.scale is None:
        return values
    is_alike = unless_like is not None and has_same_codes(values.info, unless_like)
    return values if is_alike else values.dequantize()
