"""Turns the numbers in a launch into the bytes that a kernel's parameters are declared to take."""

import dataclasses
import re
import struct
from typing import Any

import numpy as np
import pyopencl as cl

_FORMATS = {
    "char": "b",
    "uchar": "B",
    "short": "h",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "long": "q",
    "ulong": "Q",
    "half": "e",
    "float": "f",
    "double": "d",
}
_NUMERIC_TYPE = re.compile(rf"({'|'.join(_FORMATS)})(2|3|4|8|16)?")
# The driver would take any bytes given for one of these as a pointer.
_OBJECT_TYPE = re.compile(r"(image[123]d\w*|sampler|queue)_t")


@dataclasses.dataclass(frozen=True, slots=True)
class Parameter:
    """One parameter of a kernel. The defaults stand for one that the driver says nothing about."""

    label: str
    takes_memory: bool = True
    takes_value: bool = True
    takes_local: bool = True
    writable: bool = True
    layout: struct.Struct | None = None
    lanes: int = 1

    def pack(self, value: Any) -> Any:
        """What `set_arg` takes for an argument that is neither a region nor a tensor."""
        if self.takes_local and isinstance(value, cl.LocalMemory):
            return value
        if not self.takes_value:
            raise self.mismatch(value)
        if self.layout is None:
            if not isinstance(value, np.generic):
                raise self.mismatch(value)
            return value.tobytes()
        try:
            if self.lanes == 1:
                return self.layout.pack(bool(value) if isinstance(value, np.bool_) else value)
            lanes = value.item()[: self.lanes] if isinstance(value, np.void) else value
            return self.layout.pack(*lanes)
        except (struct.error, OverflowError, TypeError) as error:
            if self.lanes == 1 and (
                isinstance(error, OverflowError) or hasattr(value, "__index__")
            ):
                raise ValueError(f"{value!r} is out of range for {self.label}") from None
            raise self.mismatch(value) from None

    def mismatch(self, value: Any) -> TypeError:
        if self.layout is not None:
            kind = "number" if self.layout.format.strip("=0123456789x") in "efd" else "whole number"
            wanted = f"a {kind}" if self.lanes == 1 else f"{self.lanes} {kind}s"
        elif self.takes_value:
            wanted = "a NumPy scalar, as the driver doesn't tell its layout"
        elif self.takes_memory:
            wanted = "a region or a tensor"
        else:
            wanted = "a pyopencl.LocalMemory" if self.takes_local else "nothing that can be passed"
        return TypeError(f"{self.label} takes {wanted}, not {type(value).__name__}")


def describe(kernel: cl.Kernel, index: int) -> Parameter:
    info = cl.kernel_arg_info
    try:
        name, space, qualifiers, declared = (
            kernel.get_arg_info(index, query)
            for query in (info.NAME, info.ADDRESS_QUALIFIER, info.TYPE_QUALIFIER, info.TYPE_NAME)
        )
    except cl.Error:
        return Parameter(f"parameter {index} of {kernel.function_name}")
    return _from_declaration(kernel.function_name, name, space, qualifiers, declared)


def _from_declaration(
    kernel: str, name: Any, space: Any, qualifiers: Any, declared: Any
) -> Parameter:
    spaces = cl.kernel_arg_address_qualifier
    opaque = bool(_OBJECT_TYPE.fullmatch(declared))
    constant = space == spaces.CONSTANT or qualifiers & cl.kernel_arg_type_qualifier.CONST
    layout, lanes = None, 1
    if numeric := _NUMERIC_TYPE.fullmatch(declared.replace("unsigned ", "u")):
        code, lanes = _FORMATS[numeric[1]], int(numeric[2] or 1)
        # A vector of three has the size of one of four.
        layout = struct.Struct(f"={lanes}{code}{struct.calcsize(code) * (lanes == 3)}x")
    return Parameter(
        f"parameter '{declared} {name}' of {kernel}",
        takes_memory=space in (spaces.GLOBAL, spaces.CONSTANT) and not opaque,
        takes_value=space == spaces.PRIVATE and not opaque,
        takes_local=space == spaces.LOCAL,
        writable=not constant,
        layout=layout,
        lanes=lanes,
    )
