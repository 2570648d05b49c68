"""DLPack, both ways. NumPy makes and takes the capsules.

NumPy knows none of `ml_dtypes`' types, so those pass through it as unsigned integers. Nor does it
know a device's memory, which passes as the CPU's in an array whose elements are never touched.
"""

import ctypes
from ctypes import c_char_p, c_int, c_int32, c_uint8, c_uint32, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

CPU = (1, 0)
CUDA = 2
HOST_DEVICE_TYPES = (1, 3, 11)
"""The CPU, and the host memory that CUDA and ROCm pin."""

_UNSIGNED = 1
_IS_COPIED = 2
_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_NAMES = {code: name for name, code in _CODES.items()}
_VERSIONED = b"dltensor_versioned"
_is_named = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of dlpack.h's `DLTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of its `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def export(
    region: Any, info: Any, stream: Any, max_version: Any, device: Any, copy: bool | None
) -> Any:
    """A capsule on a view of the region, or of the tensor that `info` lays over it."""
    _require_cpu(stream, device)
    return _harmless_capsule(region._view(info, not copy), max_version, copy)


def _harmless_capsule(array: Any, max_version: Any, copy: bool | None) -> Any:
    """No capsule is read-only: PyTorch would write to it all the same, and JAX would refuse it."""
    pin = _owner_of(array)
    if copy or array.flags.writeable:
        return _capsule_on(array, max_version, copy)
    if array.size and hasattr(pin, "_count_copy"):
        if (pages := pin._array(None, True)).flags.writeable:  # so they are private
            offset = array.ctypes.data - pages.ctypes.data
            alias = np.ndarray(array.shape, array.dtype, pages, offset, array.strides)
            return _capsule_on(alias, max_version, copy)
        if copy is not None:
            raise BufferError(
                "this memory is read-only, which not every DLPack consumer respects, and it has "
                "no memfd to map privately. Allow a copy, or take np.asarray() of it."
            )
        pin._count_copy(array.nbytes, "of read-only memory for a DLPack consumer")
    return _capsule_on(array, max_version, True)


class ReadOnlyArray(np.ndarray[Any, Any]):
    """The array of a map of read-only memory, where a plain one's DLPack capsule wouldn't do.

    It and its slices give `from_dlpack` what the region would. In all else it is a plain ndarray.
    """

    __slots__ = ()

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None,
        copy: Any = None,
    ) -> Any:  # fmt: skip
        _require_cpu(stream, dl_device)
        return _harmless_capsule(np.asarray(self), max_version, copy)

    def __array_wrap__(self, array: Any, context: Any = None, is_scalar: bool = False, /) -> Any:
        return array[()] if is_scalar else array

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _require_cpu(stream: Any, device: Any) -> None:
    if stream is not None and stream != -1:
        raise BufferError(f"memory on the CPU has no stream, and {stream!r} was given")
    if device is not None and tuple(device) != CPU:
        raise BufferError(f"this memory is on the CPU, and can't be exported to device {device}")


class Addresses:
    """Bytes for `np.asarray` to lay an array over, which then keeps `base` alive."""

    def __init__(self, base: object, address: int, size: int, read_only: bool) -> None:
        self.base = base
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, read_only),
        }


def export_device_memory(
    memory: Addresses, info: Any, device: tuple[int, int], max_version: Any, is_copy: bool
) -> Any:
    """A capsule on a device's bytes, or on the tensor that `info` lays over them."""
    array = np.asarray(memory)
    if info is not None:
        array = np.ndarray(info.shape, info.dtype, array, info.offset, info.strides)
    capsule = _capsule_on(array, max_version, None)
    _tensor_in(capsule).device = device
    if is_copy and _is_named(capsule, _VERSIONED):
        _Versioned.from_address(_pointer_in(capsule, _VERSIONED)).flags |= _IS_COPIED
    return capsule


def _capsule_on(array: Any, max_version: Any, copy: bool | None) -> Any:
    code = _CODES.get(array.dtype.type.__name__)
    if code is not None:
        array = array.view(f"u{array.itemsize}")
    capsule = array.__dlpack__(max_version=max_version, copy=copy)
    if code is not None:
        _tensor_in(capsule).code = code
    return capsule


def array_from(producer: Any, on_device: bool = False) -> NDArray[Any]:
    """`np.from_dlpack`, for more types."""
    relabelled = _Relabelled(producer, on_device)
    array = np.from_dlpack(relabelled)
    if relabelled.type_name is None:
        return array
    import ml_dtypes  # Few programs need it, so the others don't pay for the import.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, relabelled.type_name))
    return array.view(dtype)


class DeviceArray(NamedTuple):
    """What a producer has on a device. It stays there while `owner` lives."""

    address: int
    nbytes: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_contiguous: bool
    read_only: bool
    owner: object


def device_array_from(producer: Any) -> DeviceArray:
    array = array_from(producer, on_device=True)
    layout = array.nbytes, array.dtype, array.shape, array.strides, array.flags.c_contiguous
    address, read_only = array.__array_interface__["data"]
    return DeviceArray(address, *layout, read_only, _owner_of(array))


def _owner_of(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


class _Relabelled:
    def __init__(self, producer: Any, on_device: bool) -> None:
        self._producer, self._on_device = producer, on_device
        self.type_name: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        if "copy" in options:
            options["copy"] = False
        capsule = self._producer.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if self._on_device:
            tensor.device = CPU
        self.type_name = _NAMES.get(tensor.code)
        if self.type_name is not None:
            tensor.code = _UNSIGNED
        return capsule


def _tensor_in(capsule: Any) -> _Tensor:
    if not _is_named(capsule, _VERSIONED):
        return _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    managed = _Versioned.from_address(_pointer_in(capsule, _VERSIONED))
    if (major := managed.version[0]) != 1:
        raise BufferError(f"DLPack {major} has a layout that this package doesn't know")
    tensor: _Tensor = managed.tensor
    return tensor
