import math
from fractions import Fraction

import numpy as np
import pytest

from allocator_core import DataType, TensorInfo
from allocator_core.tensors.conversion import storable
from allocator_core.tensors.quantisation import dequantise

QUANTISED = [
    DataType.QAsymmU8,
    DataType.QAsymmS8,
    DataType.QSymmS8,
    DataType.QSymmS16,
    DataType.Signed32,
]


def codes(values, kind=DataType.QAsymmS8, **options):
    return storable(values, TensorInfo(np.shape(values), kind, **options)).tolist()


def test_halves_round_away_from_zero():
    assert codes([0.5, 2.5, -2.5, 0.49999997, -0.49999997], scale=1) == [1, 3, -3, 0, 0]


def test_zero_point_is_added_after_rounding():
    assert codes([-2.5], scale=1, zero_point=10) == [7]


def test_division_is_in_float32():
    assert 0.35 / 0.1 < 3.5
    assert codes([0.35], scale=0.1) == [4]


@pytest.mark.parametrize("kind", QUANTISED)
def test_values_out_of_range_clamp(kind):
    ends = np.iinfo(kind.dtype)
    assert (
        codes([-np.inf, -1e300, 1e30, np.inf], kind, scale=1e-9) == [ends.min] * 2 + [ends.max] * 2
    )


@pytest.mark.parametrize("kind", QUANTISED)
def test_rounding_agrees_with_exact_arithmetic(kind):
    random = np.random.default_rng(0)
    halves = (np.arange(-200, 200) + 0.5).astype(np.float32)
    spread = (random.normal(size=1000) * 2.0 ** random.integers(0, 33, 1000)).astype(np.float32)
    values = np.concatenate([halves, np.nextafter(halves, 0), spread])
    ends = np.iinfo(kind.dtype)
    rounded = (math.copysign(int(abs(Fraction(x)) + Fraction(1, 2)), x) for x in values.tolist())
    assert codes(values, kind, scale=1) == [min(max(x, ends.min), ends.max) for x in rounded]


def test_nan_is_refused_with_its_place():
    with pytest.raises(ValueError, match=r"at \(1, 0\) is NaN"):
        codes([[1.0], [np.nan]], scale=1)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", DataType.BFloat16])
def test_every_float_type_is_quantised(dtype):
    assert codes(np.array([1.5, -3], dtype), scale=0.5) == [3, -6]


def test_rank_zero_is_quantised():
    assert codes(1.5, scale=0.5) == 3


@pytest.mark.parametrize(("axis", "expected"), [(0, [[8, 8], [2, 2]]), (-1, [[8, 2], [8, 2]])])
def test_scales_run_along_their_axis(axis, expected):
    assert codes(np.full((2, 2), 4.0), scale=[0.5, 2], scale_axis=axis) == expected


def test_dequantising_does_not_wrap():
    assert dequantise(np.array([0, 255], np.uint8), 0.5, 200, None).tolist() == [-100, 27.5]
    assert dequantise(np.array([2**31 - 1], np.int32), 1.0, 2**31 - 2, None).tolist() == [1]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_large_array_in_any_order_meets_the_right_scales(axis):
    random = np.random.default_rng(0)
    expected = random.integers(-128, 128, (7, 101, 149))
    scales = 2.0 ** random.integers(-5, 5, expected.shape[axis])
    values = np.moveaxis(np.moveaxis(expected, axis, -1) * scales, -1, axis)
    for ordered in values.copy("C"), values.astype(np.float32, "F"), values[::-1].copy()[::-1]:
        assert codes(ordered, scale=scales, scale_axis=axis) == expected.tolist()
