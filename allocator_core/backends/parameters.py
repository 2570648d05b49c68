# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: freethreading_compatible=False
"""Checks a launch's arguments against the parameters of a device's kernel.

Each backend that runs such kernels relies on the GIL, which loading this module turns on.
"""

import inspect
import struct
from collections.abc import Sequence
from typing import Any

import cython
import numpy as np

from allocator_core.backends.element_types import can_access
from allocator_core.tensors.tensor import Tensor

if not cython.compiled:  # the .pxd imports this
    from allocator_core.regions.region import MemoryRegion

_Tensor, _BOOL = Tensor, np.bool_

# For a compiled kernel's `__signature__`: `inspect` can't read that of a compiled `__call__`.
LAUNCH_SIGNATURE = inspect.Signature(
    [
        inspect.Parameter("global_size", inspect.Parameter.POSITIONAL_OR_KEYWORD),
        inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL),
        inspect.Parameter("local_size", inspect.Parameter.KEYWORD_ONLY, default=None),
    ]
)


class Parameter:
    """One parameter of a kernel. The defaults stand for one that the driver says nothing about.

    `scalar` is what a pointer's elements are made of, such as float32 for `float4*`. With None,
    a tensor of any type passes.
    """

    def __init__(
        self,
        label: str,
        takes_memory: bool = True,
        takes_value: bool = True,
        writable: bool = True,
        layout: struct.Struct | None = None,
        lanes: int = 1,
        scalar: np.dtype[Any] | None = None,
    ) -> None:
        self.label = label
        self.takes_memory = takes_memory
        self.takes_value = takes_value
        self.writable = writable
        self.layout = layout
        self.lanes = lanes
        self._pack: Any = None if layout is None else layout.pack
        self.scalar = scalar
        self._last_accepted = scalar

    def check_elements(self, stored: np.dtype[Any]) -> None:
        """Raise unless the kernel would read a tensor of this type as what it is."""
        if self.scalar is None or stored is self._last_accepted:
            return
        if not can_access(self.scalar, stored):
            raise TypeError(
                f"{self.label} takes {self.scalar} elements, and the tensor holds {stored}. "
                "Change either type, or pass tensor.region to reinterpret its bytes."
            )
        self._last_accepted = stored

    def pack(self, value: Any) -> Any:
        """What the driver takes for an argument that is neither a region nor a tensor."""
        if not self.takes_value:
            raise self.mismatch(value)
        if self.layout is None:
            if not isinstance(value, np.generic):
                raise self.mismatch(value)
            return value.tobytes()
        try:
            if self.lanes == 1:
                return self._pack(bool(value) if type(value) is _BOOL else value)
            lanes = value.item() if isinstance(value, np.void) else value
            is_padded = self.lanes == 3 and isinstance(value, np.void) and len(lanes) == 4
            return self._pack(*(lanes[:3] if is_padded else lanes))
        except (struct.error, OverflowError, TypeError) as error:
            is_whole = hasattr(value, "__index__") and not getattr(value, "ndim", 0)
            if self.lanes == 1 and (is_whole or isinstance(error, OverflowError)):
                raise ValueError(f"{value!r} is out of range for {self.label}") from None
            raise self.mismatch(value) from None

    def mismatch(self, value: Any) -> TypeError:
        return TypeError(f"{self.label} takes {self.wanted()}, not {type(value).__name__}")

    def wanted(self) -> str:
        if self.layout is not None:
            kind = "number" if self.layout.format.strip("=0123456789x") in "efd" else "whole number"
            return f"a {kind}" if self.lanes == 1 else f"{self.lanes} {kind}s"
        if self.takes_value:
            return "a NumPy scalar, as the driver doesn't tell its layout"
        return "a region or a tensor" if self.takes_memory else "nothing that can be passed"


def sort_arguments(
    parameters: list[Parameter], arguments: Sequence[Any]
) -> tuple[list[Any], list[MemoryRegion], list[bool]]:
    """Each argument packed (None for memory), then the regions and writes that `submit` takes."""
    values, regions, writes = [], [], []
    for index in range(len(arguments)):
        parameter = parameters[index]
        region = argument = arguments[index]
        if type(argument) is not MemoryRegion and issubclass(type(argument), _Tensor):
            region = argument._region or argument.region
            parameter.check_elements(argument.info.dtype)
        if type(region) is not MemoryRegion:
            values.append(parameter.pack(argument))
        elif parameter.takes_memory:
            values.append(None)
            regions.append(region)
            writes.append(parameter.writable)
        else:
            raise parameter.mismatch(argument)
    return values, regions, writes
