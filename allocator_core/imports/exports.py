"""Takes the memory of a caller's DLPack producer or strided array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator_core.errors import MemoryImportError
from allocator_core.regions import dlpack


def is_on_a_device(memory: Any) -> bool:
    """Whether it is a DLPack producer whose memory the host can't address."""
    if not hasattr(memory, "__dlpack_device__"):
        return False
    try:
        return memory.__dlpack_device__()[0] not in dlpack.HOST_DEVICE_TYPES
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _no_export(memory, error) from error


def array_of(producer: Any) -> NDArray[Any]:
    """An array on a DLPack producer's host memory, which it keeps alive."""
    try:
        return dlpack.array_from(producer)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _no_export(producer, error) from error


def device_array_of(producer: Any) -> dlpack.DeviceArray:
    try:
        return dlpack.device_array_from(producer)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _no_export(producer, error) from error


def _no_export(producer: Any, error: Exception) -> MemoryImportError:
    return MemoryImportError(
        f"cannot import this {type(producer).__name__}: it gives no access to its memory ({error})."
    )


def bytes_around(strided: Any, before: int, size: int) -> NDArray[np.uint8]:
    """The `size` bytes that start `before` an array's first element. No stride is negative."""
    start = strided.ctypes.data - before
    whole = strided
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    first, last = np.lib.array_utils.byte_bounds(whole)
    if start < first or start + size > last:
        raise MemoryImportError(
            "cannot import this array: the tensor's padding would lie outside its memory. "
            "Describe the tensor with strides= in place of padding=."
        )
    return np.asarray(dlpack.Addresses(strided, start, size, not strided.flags.writeable))
