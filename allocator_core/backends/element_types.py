"""Which tensors a kernel may be given through a pointer to some scalar type."""

from typing import Any

import numpy as np


def can_access(scalar: np.dtype[Any], stored: np.dtype[Any]) -> bool:
    """Whether a pointer to `scalar`, or to vectors of it, suits elements stored as `stored`."""
    if scalar.itemsize == 1 or stored == scalar:
        return True
    if not stored.isnative:
        return False
    # An unsigned word is how kernels handle bits: atomics on floats, and types that they lack.
    if scalar.kind == "u" and stored.itemsize == scalar.itemsize:
        return True
    if stored.type is np.void or stored.names:
        # Plain void has no fields, and is as untyped as a region.
        return all(can_access(scalar, stored[name].base) for name in stored.names or ())
    if stored.kind == "c":
        return can_access(scalar, np.finfo(stored).dtype)
    return scalar.kind == "i" and stored.kind in "iumM" and stored.itemsize == scalar.itemsize
