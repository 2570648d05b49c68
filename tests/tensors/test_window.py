import numpy as np
import pytest

from allocator_core import DataLayout, DataType, TensorInfo
from allocator_core.tensors.indexing import window

PARENT = TensorInfo((224, 224, 1, 1), DataType.Float32, layout=DataLayout.NHWC)


def test_window_keeps_its_parents_strides_and_layout():
    info, offset = window(PARENT, (16, 16, 1, 1), (1, 1, 0, 0))
    assert (info.strides, info.layout, offset) == (PARENT.strides, DataLayout.NHWC, 900)
    assert info.nbytes == (15 * 224 + 16) * 4


@pytest.mark.parametrize(
    ("shape", "origin", "error", "message"),
    [
        ((16, 16), (0, 0, 0, 0), ValueError, "shape .* each axis"),
        ((16, 16, 1, 1), (0, 0), ValueError, "origin .* each axis"),
        ((16, 16, 1, 1), (0, -1, 0, 0), ValueError, "origin on axis 1 is negative"),
        ((16, 16, 1, 1), (0, 0.0, 0, 0), TypeError, "origin on axis 1"),
        ((0, 0, 1, 1), (0, 225, 0, 0), ValueError, "axis 1"),
    ],
)
def test_bad_window_names_its_cause(shape, origin, error, message):
    with pytest.raises(error, match=message):
        window(PARENT, shape, origin)


def test_window_takes_its_share_of_the_scales():
    parent = TensorInfo((2, 4), DataType.QSymmS8, scale=[1, 2, 3, 4], scale_axis=1)
    info, _ = window(parent, (1, 2), (1, 1))
    assert (info.scale, info.scale_axis, info.data_type) == ((2, 3), 1, DataType.QSymmS8)


def test_empty_window_at_the_far_corner_stays_inside():
    info, offset = window(TensorInfo((2, 4), np.int8, scale=[1, 2], scale_axis=0), (0, 0), (2, 4))
    assert (info.nbytes, offset) == (0, 0)
