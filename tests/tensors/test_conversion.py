import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest

from allocator_core import DataType, TensorInfo
from allocator_core.tensors.conversion import storable

NUMBERS = [
    np.dtype(name)
    for name in ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]
] + [DataType.BFloat16.dtype]


def hardest_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    limits = ml_dtypes.finfo(dtype)
    values = np.array([limits.min, 1 + limits.eps, limits.smallest_subnormal], dtype)
    return values * (1 + 1j) if dtype.kind == "c" else values


def test_a_type_is_accepted_exactly_when_it_loses_nothing():
    for source, target in itertools.product(NUMBERS, repeat=2):
        values = hardest_values(source)
        with warnings.catch_warnings(action="ignore"):
            survives = values.astype(target).tolist() == values.tolist()
        if survives:
            assert storable(values, TensorInfo(values.shape, target)).tolist() == values.tolist()
        else:
            with pytest.raises(TypeError, match="can't hold every"):
                storable(values, TensorInfo(values.shape, target))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("i4", "S20"),
        ("S5", "S3"),
        ("M8[s]", "M8[ns]"),
        ("O", "f8"),
        ([("x", "f4"), ("y", "f4")], [("y", "f4"), ("x", "f4")]),
    ],
)
def test_casts_that_change_the_meaning_are_refused(source, target):
    with pytest.raises(TypeError, match="astype"):
        storable(np.zeros(2, source), TensorInfo(2, target))


@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (3, 2), (6,)])
def test_nothing_is_broadcast_or_reshaped(shape):
    with pytest.raises(ValueError, match=r"into a tensor of shape \(2, 3\)"):
        storable(np.zeros(shape, np.float32), TensorInfo((2, 3), np.float32))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 255], "u1"),
        ([3, -0.5], "bfloat16"),
        ([np.nan, np.inf], "f2"),
        (2.0, "i4"),
        ([], "i1"),
        (range(3), "f4"),
    ],
)
def test_python_numbers_that_fit_are_accepted(values, dtype):
    stored = storable(values, TensorInfo(np.shape(values), dtype))
    assert stored.dtype == dtype
    np.testing.assert_array_equal(stored.astype(float), values)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([256], "u1"),
        ([-1], "u8"),
        (0.5, "i4"),
        ([0.1, 1e39], "f4"),
        ([70000.0], "f2"),
        ([0.1, 2**24 + 1], "f4"),
        ([np.nan], "i4"),
        ([2], "?"),
        ([2**53 + 1, 0.5], "f8"),
    ],
)
def test_python_numbers_that_would_change_are_refused(values, dtype):
    with pytest.raises(ValueError, match="exactly"):
        storable(values, TensorInfo(np.shape(values), dtype))


@pytest.mark.parametrize("dtype", ["f2", "f4", "bfloat16", "c8"])
@pytest.mark.parametrize("values", [0.1, [0.1, 0.2], [[1, 1 / 3], [np.nan, -np.inf]]])
def test_python_floats_go_to_the_nearest_value(values, dtype):
    stored = storable(values, TensorInfo(np.shape(values), dtype))
    assert stored.tobytes() == np.array(values, dtype).tobytes()


def test_masked_elements_are_refused():
    with pytest.raises(ValueError, match="filled"):
        storable(np.ma.array([1.0, 2.0], mask=[True, False]), TensorInfo(2, float))


def test_floats_need_a_scale_to_become_codes():
    with pytest.raises(TypeError, match="give the TensorInfo a scale"):
        storable(np.ones(2, np.float32), TensorInfo(2, DataType.QAsymmU8))


def test_other_integers_are_neither_codes_nor_values():
    with pytest.raises(TypeError, match="could be either"):
        storable([1, 2], TensorInfo(2, DataType.QAsymmU8, scale=0.5))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_pytorchs_types_that_numpy_lacks(open_backend, name):
    torch, backend = pytest.importorskip("torch"), open_backend("host")
    values = torch.tensor([[1.5, -2.0], [0.25, 8.0]]).to(getattr(torch, name)).T
    for dtype in getattr(ml_dtypes, name), np.float32:
        tensor = backend.tensor((2, 2), dtype)
        tensor.copy_from(values)
        assert tensor.numpy().astype(float).tolist() == [[1.5, 0.25], [-2, 8]]
    with pytest.raises(TypeError, match="can't hold"):
        backend.tensor((2, 2), ml_dtypes.float8_e3m4).copy_from(values)
