import ml_dtypes
import numpy as np
import pytest

from allocator_core.backends.element_types import can_access

BFLOAT16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("scalar", "accepted", "refused"),
    [
        ("f4", ["f4", "c8", "f4,f4", "(3,)f4,f4", "V12"], ["f8", "f2", "u1", "i4", "c16", ">f4"]),
        ("f4", [[("point", "f4,f4")]], ["i4,f4", [("point", "f4,>f4")], "S4", "?"]),
        ("f8", ["f8", "c16"], ["f4", "c8", "i8"]),
        ("f2", ["f2"], [BFLOAT16, "u2", "f4"]),
        ("u2", ["u2", "i2", "f2", BFLOAT16], ["u1", "u4", ">u2"]),
        ("i2", ["i2", "u2"], ["f2", BFLOAT16]),
        ("u4", ["u4", "i4", "f4", "i4,f4", "u1,u1,u1,u1"], ["u1", "?", "i8", "f8", "i4,f8"]),
        ("i4", ["i4", "u4"], ["f4", "i8", "?", "i2"]),
        ("i8", ["i8", "u8", "M8[ns]"], ["i4", "f8"]),
        ("u1", ["u1", "i1", "?", "f8", ">f4", BFLOAT16, "i4,f8"], []),
        ("i1", ["u1", "S5", "c8"], []),
    ],
)
def test_a_pointer_takes_the_types_that_it_reads_rightly(scalar, accepted, refused):
    passing = [each for each in accepted + refused if can_access(np.dtype(scalar), np.dtype(each))]
    assert passing == accepted
