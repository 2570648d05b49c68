"""A `TensorInfo` as JSON, which can name no code."""

import functools
import json
from typing import Any

import numpy as np

from allocator_core.errors import SharingError
from allocator_core.tensors.info import DataLayout, DataType, TensorInfo


@functools.lru_cache(maxsize=32)
def describe(info: TensorInfo) -> bytes:
    fields = info._arguments()
    fields["dtype"] = info.data_type.name if info.data_type else _spell(info.dtype)
    if info.layout is not None:
        fields["layout"] = info.layout.name
    description = json.dumps(fields, separators=(",", ":")).encode()
    try:
        if understand(description) == info:
            return description
    except SharingError:
        pass
    raise TypeError(f"{info.dtype} can't be described to another process: send the region")


@functools.lru_cache(maxsize=32)
def understand(description: bytes) -> TensorInfo:
    try:
        fields = json.loads(description)
        fields["dtype"] = _element_type(fields["dtype"])
        if "layout" in fields:
            fields["layout"] = DataLayout[fields["layout"]]
        return TensorInfo(**fields)
    except Exception as error:  # NumPy's parser of type names alone raises half a dozen kinds.
        reason = f"{type(error).__name__}: {error}"[:200]
        raise SharingError(f"the message describes no valid tensor ({reason}).") from None


def _spell(dtype: np.dtype[Any]) -> object:
    if dtype.type.__module__ == "ml_dtypes":
        return f"ml_dtypes.{dtype.name}"
    return np.lib.format.dtype_to_descr(dtype)


def _element_type(spelling: Any) -> DataType | np.dtype[Any]:
    if isinstance(spelling, str):
        if spelling in DataType.__members__:
            return DataType[spelling]
        if spelling.startswith("ml_dtypes."):
            import ml_dtypes  # noqa: F401  # It teaches NumPy these names.

            return np.dtype(spelling.removeprefix("ml_dtypes."))
    return np.lib.format.descr_to_dtype(spelling)
