"""Makes Numba take a tensor or a region as an array, where it would see a buffer with no shape.

Numba loads this itself, by the entry point `numba_extensions`.
"""

from typing import Any

import numpy as np
from numba.core import boxing, types
from numba.extending import NativeValue, lower_cast, models, register_model, typeof_impl, unbox

from allocator_core.regions.region import MemoryRegion
from allocator_core.tensors.tensor import Tensor


class ViewType(types.Array):
    """An array that is yet to be taken from its tensor."""

    def __init__(self, array: Any) -> None:
        name = f"view of {array}"
        super().__init__(
            array.dtype, array.ndim, array.layout, not array.mutable, name, array.aligned
        )

    @property
    def key(self) -> Any:
        return (*super().key, "view")


def _type_of(subject: Any, context: Any) -> ViewType:
    return ViewType(typeof_impl(np.asarray(subject), context))


def _unbox(kind: ViewType, subject: Any, c: Any) -> NativeValue:
    array = c.pyapi.call_method(subject, "__array__")
    failed = c.builder.icmp_unsigned("==", array, array.type(None))
    # `unbox_array` reports anything that is no ndarray.
    native = boxing.unbox_array(kind, c.builder.select(failed, subject, array), c)
    return NativeValue(native.value, native.is_error, cleanup=lambda: c.pyapi.decref(array))


def _cast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return value  # Inside compiled code it is an array like any other.


def init() -> None:
    register_model(ViewType)(models.ArrayModel)
    unbox(ViewType)(_unbox)
    for pair in ((ViewType, types.Array), (types.Array, ViewType), (ViewType, ViewType)):
        lower_cast(*pair)(_cast)
    for kind in (Tensor, MemoryRegion):
        typeof_impl.register(kind)(_type_of)
