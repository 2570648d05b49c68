"""The array of a read map, on memory that a write must not reach."""

from typing import Any, SupportsIndex

import numpy as np

from allocator_core.system.providers import provider


class ReadOnlyArray(np.ndarray[Any, Any]):
    """An ndarray that, like its slices, gives `from_dlpack` memory whose writes stay private.

    PyTorch ignores DLPack's read-only flag, and JAX refuses it. In all else it is a plain ndarray.
    """

    __slots__ = ()

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        return provider("dlpack").export_array(
            np.asarray(self), stream, max_version, dl_device, copy
        )

    def __array_wrap__(
        self, array: Any, context: Any = None, return_scalar: bool = False, /
    ) -> Any:
        return array[()] if return_scalar else array

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))
