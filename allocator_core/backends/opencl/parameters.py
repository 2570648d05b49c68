"""Reads from the driver what a kernel's parameters are declared to take."""

import re
import struct
from typing import Any

import pyopencl as cl

from allocator_core.backends.parameters import Parameter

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


class _TakesLocalMemory(Parameter):
    def pack(self, value: Any) -> Any:
        return value if isinstance(value, cl.LocalMemory) else super().pack(value)

    def wanted(self) -> str:
        return super().wanted() if self.takes_value else "a pyopencl.LocalMemory"


def describe(kernel: cl.Kernel, index: int) -> Parameter:
    info = cl.kernel_arg_info
    try:
        name, space, qualifiers, declared = (
            kernel.get_arg_info(index, query)
            for query in (info.NAME, info.ADDRESS_QUALIFIER, info.TYPE_QUALIFIER, info.TYPE_NAME)
        )
    except cl.Error:
        return _TakesLocalMemory(f"parameter {index} of {kernel.function_name}")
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
    kind = _TakesLocalMemory if space == spaces.LOCAL else Parameter
    return kind(
        f"parameter '{declared} {name}' of {kernel}",
        takes_memory=space in (spaces.GLOBAL, spaces.CONSTANT) and not opaque,
        takes_value=space == spaces.PRIVATE and not opaque,
        writable=not constant,
        layout=layout,
        lanes=lanes,
    )
