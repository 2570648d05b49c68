"""Reads from the driver what a kernel's parameters are declared to take."""

import re
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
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
_NUMERIC_TYPE = re.compile(rf"(?:atomic_)?({'|'.join(_FORMATS)})(2|3|4|8|16)?")
# The driver would take any bytes given for one of these as a pointer.
_OBJECT_TYPE = re.compile(r"(image[123]d\w*|sampler|queue)_t")


class _TakesLocalMemory(Parameter):
    def pack(self, value: Any) -> Any:
        return value if isinstance(value, cl.LocalMemory) else super().pack(value)

    def wanted(self) -> str:
        return super().wanted() if self.takes_value else "a pyopencl.LocalMemory"


def describe(kernel: cl.Kernel, index: int, typedefs: Mapping[str, str]) -> Parameter:
    info = cl.kernel_arg_info
    try:
        name, space, qualifiers, declared = (
            kernel.get_arg_info(index, query)
            for query in (info.NAME, info.ADDRESS_QUALIFIER, info.TYPE_QUALIFIER, info.TYPE_NAME)
        )
    except cl.Error:
        return _TakesLocalMemory(f"parameter {index} of {kernel.function_name}")
    return _from_declaration(kernel.function_name, name, space, qualifiers, declared, typedefs)


def _from_declaration(
    kernel: str, name: Any, space: Any, qualifiers: Any, declared: Any, typedefs: Mapping[str, str]
) -> Parameter:
    spaces = cl.kernel_arg_address_qualifier
    written = declared.removesuffix("*").strip()
    resolved = typedefs.get(written, written).replace("unsigned ", "u")
    opaque = bool(_OBJECT_TYPE.fullmatch(resolved))
    constant = space == spaces.CONSTANT or qualifiers & cl.kernel_arg_type_qualifier.CONST
    layout, lanes, scalar = None, 1, None
    numeric = _NUMERIC_TYPE.fullmatch("uint" if resolved == "unsigned" else resolved)
    if numeric and declared.endswith("*"):
        takes_tensors = space != spaces.LOCAL
        scalar = np.dtype(_FORMATS[numeric[1]]) if takes_tensors else None
    elif numeric:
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
        scalar=scalar,
    )
