# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""DLPack, both ways. NumPy makes and takes the capsules.

It knows none of `ml_dtypes`' types, so those pass through it as unsigned integers. Nor does it
know a device's memory, which passes as the CPU's in an array whose elements are never touched.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cython
import numpy as np
from cython.cimports.allocator_core.system.arrays import array_on, make_read_only
from cython.cimports.cpython.pycapsule import PyCapsule_GetPointer, PyCapsule_IsValid

from allocator_core.regions.private import private_array

if not cython.compiled:  # the .pxd has these
    from numpy.typing import NDArray

    DLManagedTensorVersioned: Any = None
    DLTensor: Any = None

CPU = (1, 0)
CUDA = 2
HOST_DEVICE_TYPES = (1, 3, 11)
"""The CPU, and the host memory that CUDA and ROCm pin."""

_UNSIGNED = 1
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


def export(
    region: Any, info: Any, stream: Any, max_version: Any, device: Any, copy: bool | None
) -> Any:
    """A capsule on a view of the region, or of the tensor that `info` lays over it."""
    _require_cpu(stream, device)
    return export_array(region._view(info, not copy), None, max_version, None, copy)


def export_array(array: Any, stream: Any, max_version: Any, device: Any, copy: bool | None) -> Any:
    """A capsule on the array of a map or a view, or on what NumPy has made of that."""
    _require_cpu(stream, device)
    if not (copy or array.flags.writeable):
        # PyTorch would write to read-only memory and crash, and JAX refuses it.
        array = private_array(array, copy is None)
    return _capsule_on(array, max_version, copy)


def _require_cpu(stream: Any, device: Any) -> None:
    if stream is not None and stream != -1:
        raise BufferError(f"memory on the CPU has no stream, and {stream!r} was given")
    if device is not None and tuple(device) != CPU:
        raise BufferError(f"this memory is on the CPU, and can't be exported to device {device}")


def export_device_memory(
    owner: object,
    address: int,
    size: int,
    info: Any,
    read_only: bool,
    device: tuple[int, int],
    max_version: Any,
) -> Any:
    """A capsule that keeps `owner` alive, on bytes or on the tensor that `info` lays over them."""
    array = array_on(owner, address, size, info)
    if read_only:
        make_read_only(array)
    capsule = _capsule_on(array, max_version, None)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    return capsule


def _capsule_on(array: Any, max_version: Any, copy: bool | None) -> Any:
    code = _CODES.get(array.dtype.type.__name__)
    if code is not None:
        array = array.view(f"u{array.itemsize}")
    if max_version is None and not copy:
        capsule = array.__dlpack__()
    else:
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
    owner = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return DeviceArray(address, *layout, read_only, owner)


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
            tensor.device_type, tensor.device_id = CPU
        self.type_name = _NAMES.get(tensor.code)
        if self.type_name is not None:
            tensor.code = _UNSIGNED
        return capsule


def _tensor_in(capsule: Any) -> Any:
    if not PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        return cython.cast(cython.pointer[DLTensor], PyCapsule_GetPointer(capsule, b"dltensor"))
    managed = cython.cast(
        cython.pointer[DLManagedTensorVersioned],
        PyCapsule_GetPointer(capsule, b"dltensor_versioned"),
    )
    if managed.major != 1:
        raise BufferError(f"DLPack {managed.major} has a layout that this package doesn't know")
    return cython.address(managed.dl_tensor)
