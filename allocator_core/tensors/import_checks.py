"""What a tensor asks of memory before it imports it."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator_core.contract import MemorySource
from allocator_core.errors import MemoryImportError
from allocator_core.tensors.info import TensorInfo

_MALLOC, _GRALLOC = MemorySource.Malloc, MemorySource.Gralloc
_BYTE = np.dtype(np.uint8)


def check_source(memory: Any, source: Any, flags: MemorySource, is_allocated: bool) -> None:
    """Arguments of the wrong type pass, for the backend to name."""
    if source is None and not isinstance(memory, int):
        source = _GRALLOC if hasattr(memory, "int_ptr") else _MALLOC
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


def check_buffer(memory: Any, info: TensorInfo, offset: int) -> None:
    """Judge any buffer object as an array. What is none, or is unusable, the backend names."""
    if not isinstance(memory, np.ndarray):
        array = None
        with contextlib.suppress(TypeError, ValueError, BufferError, NotImplementedError):
            view = memoryview(memory)
            array = np.asarray(view) if view.itemsize > 1 and view.ndim else None
        if array is None:
            return
        memory = array
    _check_array(memory, info, offset)


def _check_array(array: NDArray[Any], info: TensorInfo, offset: int) -> None:
    """An array of bytes is raw memory, and a flat one has no shape to get wrong."""
    if array.dtype != info.dtype:
        if array.dtype != _BYTE:
            raise MemoryImportError(
                f"cannot import an array of {array.dtype} into a tensor of {info.dtype}. "
                "Convert it, or pass array.view(np.uint8) to mean its bytes."
            )
    elif array.shape == info.shape and array.ndim > 1:
        if array.strides != info.strides and array.size and _steps(array) != _steps(info):
            raise MemoryImportError(
                f"cannot import an array with strides {array.strides} into a tensor with "
                f"{info.strides}. Use copy_from, or pass a flat array in the tensor's order."
            )
    elif array.ndim > 1 and not offset:
        is_dense = info.nbytes == np.prod(info.shape) * info.dtype.itemsize
        if is_dense and _squeezed(array.shape) != _squeezed(info.shape):
            raise MemoryImportError(
                f"cannot import an array of shape {array.shape} into a tensor of {info.shape}. "
                "Reshape it."
            )


def _steps(layout: NDArray[Any] | TensorInfo) -> list[int]:
    return [step for step, extent in zip(layout.strides, layout.shape, strict=True) if extent > 1]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]
