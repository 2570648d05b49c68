"""What a tensor asks of memory before it imports it."""

import contextlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError
from allocator_core.imports import exports
from allocator_core.regions import dlpack
from allocator_core.regions.region import BufferExporter, MemoryRegion
from allocator_core.tensors.conversion import has_same_codes
from allocator_core.tensors.info import TensorInfo

_MALLOC, _GRALLOC = MemorySource.Malloc, MemorySource.Gralloc
_BYTE = np.dtype(np.uint8)
_Layout: TypeAlias = NDArray[Any] | TensorInfo | dlpack.DeviceArray


def check_source(memory: Any, source: Any, flags: MemorySource, is_allocated: bool) -> None:
    """Arguments of the wrong type pass, for the backend to name."""
    if source is None and not isinstance(memory, int):
        source = _GRALLOC if hasattr(memory, "int_ptr") else _MALLOC
        if exports.is_on_a_device(memory):
            if memory.__dlpack_device__()[0] != dlpack.CUDA:
                return  # The backend names the device.
            source = MemorySource.OpaqueFd
    if not isinstance(source, int):
        return
    # Plain integers, as an operator of a flag runs Python code.
    if not int.__and__(source, flags):
        raise MemoryImportError(
            f"cannot import from {MemorySource(source)!r}: the tensor's import_flags are {flags!r}."
        )
    if is_allocated and source == _GRALLOC:
        raise MemoryImportError(
            "a cl_mem can't replace a tensor's own allocation. "
            "Make the tensor with backend.tensor(..., import_flags=MemorySource.Gralloc)."
        )


def importable(memory: Any, info: TensorInfo, offset: int) -> Any:
    """What to give the backend, once `memory` has been judged as an array.

    What is none, or is unusable, passes for the backend to name.
    """
    if isinstance(memory, np.ndarray):
        array = memory
    elif isinstance(memory, BufferExporter):
        return _importable_tensor(memory, info, offset)
    elif isinstance(memory, MemoryRegion):
        return memory
    elif exports.is_on_a_device(memory):
        if memory.__dlpack_device__()[0] == dlpack.CUDA:
            _check_array(exports.device_array_of(memory), info, offset)
        return memory
    elif (found := _array_of_buffer(memory)) is not None:
        array = found
    elif hasattr(memory, "__dlpack__"):
        memory = array = exports.array_of(memory)
    else:
        return memory
    is_whole = array.flags.c_contiguous and array.nbytes >= info.nbytes
    if not (is_whole or offset) and _is_laid_out_as(array, info):
        return exports.bytes_around(array, info.offset, info.nbytes)
    _check_array(array, info, offset)
    return memory


def _array_of_buffer(memory: Any) -> NDArray[Any] | None:
    with contextlib.suppress(TypeError, ValueError, BufferError, NotImplementedError):
        view = memoryview(memory)
        if (view.itemsize > 1 and view.ndim) or not view.c_contiguous:
            return np.asarray(view)
    return None


def _importable_tensor(tensor: Any, info: TensorInfo, offset: int) -> Any:
    given: TensorInfo = tensor.info
    _check_array(given, info, offset)
    if given.scale is not None and info.scale is not None and not has_same_codes(given, info):
        raise MemoryImportError(
            f"cannot import a tensor of {given} into one of {info}: their codes mean different "
            "values. Use copy_from, or pass tensor.region to mean its bytes."
        )
    is_packed = not given.has_gaps and _steps(given) == sorted(_steps(given), reverse=True)
    if not (is_packed or (_is_laid_out_as(given, info) and given.offset == info.offset)):
        raise MemoryImportError(
            f"cannot import a tensor of {given} into one of {info}: their elements lie "
            "differently. Use copy_from, or pass tensor.region to mean its bytes."
        )
    return tensor


def _is_laid_out_as(array: _Layout, info: TensorInfo) -> bool:
    return array.dtype == info.dtype and array.shape == info.shape and _steps(array) == _steps(info)


def _check_array(array: _Layout, info: TensorInfo, offset: int) -> None:
    """An array of bytes is raw memory, and a flat one has no shape to get wrong."""
    if array.dtype != info.dtype:
        if array.dtype != _BYTE:
            raise MemoryImportError(
                f"cannot import an array of {array.dtype} into a tensor of {info.dtype}. "
                "Convert it, or pass array.view(np.uint8) to mean its bytes."
            )
    elif len(array.shape) <= 1 or (array.shape == info.shape and array.strides == info.strides):
        return
    elif _squeezed(array.shape) == _squeezed(info.shape):
        if info.span and _steps(array) != _steps(info):
            raise MemoryImportError(
                f"cannot import an array with strides {array.strides} into a tensor with "
                f"{info.strides}. Give its TensorInfo strides=array.strides, use copy_from, "
                "or pass a flat array in the tensor's order."
            )
    elif not (offset or (info.has_gaps and _share_rows(array, info))):
        raise MemoryImportError(
            f"cannot import an array of shape {array.shape} into a tensor of {info.shape}. "
            "Reshape it."
        )


def _share_rows(array: _Layout, info: TensorInfo) -> bool:
    """Whether the array can be the whole of which the tensor, with its gaps, is a part."""
    theirs, ours = ({*each.strides, info.dtype.itemsize} for each in (array, info))
    return {*_steps(array)} <= ours or {*_steps(info)} <= theirs


def _steps(layout: _Layout) -> list[int]:
    return [step for step, extent in zip(layout.strides, layout.shape, strict=True) if extent > 1]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]
