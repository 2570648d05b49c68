import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

from allocator_core import DataLayout, DataType, TensorInfo
from allocator_core.tensors.info import dense_info

STORAGE = {
    "Float16": "float16",
    "Float32": "float32",
    "QAsymmU8": "uint8",
    "Signed32": "int32",
    "Boolean": "bool",
    "QSymmS16": "int16",
    "QSymmS8": "int8",
    "QAsymmS8": "int8",
    "BFloat16": "bfloat16",
    "Signed64": "int64",
}
RECORD = [("x", "f4"), ("tag", "u1")]


def test_every_data_type_has_its_storage():
    assert {kind.name: TensorInfo(3, kind).dtype.name for kind in DataType} == STORAGE


@pytest.mark.parametrize("kind", [kind for kind in DataType if kind is not DataType.QSymmS8])
def test_numpy_type_and_data_type_describe_the_same_tensor(kind):
    assert TensorInfo(3, np.dtype(kind)) == TensorInfo(3, kind)


@pytest.mark.parametrize("shape", [5, np.int64(5), [2, 3], np.array([2, 3, 4]), (), (1, 1)])
@pytest.mark.parametrize("dtype", [np.uint8, float, "complex64", ">u2", RECORD])
@pytest.mark.parametrize("describe", [TensorInfo, dense_info])
def test_dense_geometry_is_numpys(describe, shape, dtype):
    info, array = describe(shape, dtype), np.empty(shape, dtype)
    assert (info.shape, info.dtype, info.strides) == (array.shape, array.dtype, array.strides)
    assert (info.offset, info.span, info.nbytes) == (0, array.nbytes, array.nbytes)
    assert all(type(extent) is int for extent in info.shape)


@pytest.mark.parametrize("options", [{}, {"padding": ((1, 1), (1, 1))}, {"strides": (0, 0)}])
def test_empty_tensor_needs_no_bytes(options):
    info = TensorInfo((0, 3), np.float32, **options)
    assert (info.offset, info.span, info.nbytes) == (0, 0, 0)


def test_padding_gives_arm_nns_strides():
    info = TensorInfo((5, 10), DataType.Float32, padding=((4, 4), (4, 36)))
    assert (info.strides, info.offset, info.nbytes, info.span) == ((200, 4), 816, 2600, 840)


def test_each_plane_is_padded():
    info = TensorInfo((3, 5, 10), DataType.Float32, padding=((4, 4), (4, 36)))
    assert (info.strides, info.offset, info.nbytes) == ((2600, 200, 4), 816, 7800)


@pytest.mark.parametrize(("strides", "nbytes"), [((4, 8), 24), ((64, 4), 76), ((64, 8), 84)])
def test_strides_set_the_size(strides, nbytes):
    assert TensorInfo((2, 3), np.float32, strides=strides).nbytes == nbytes


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shape": (2, -1)}, ValueError, "axis 1 is negative"),
        ({"shape": (2.0, 3)}, TypeError, "axis 0 must be an integer"),
        ({"shape": (True, 3)}, TypeError, "axis 0 must be an integer"),
        ({"shape": "23"}, TypeError, "must be an integer"),
        ({"shape": None}, TypeError, "must be an integer"),
        ({"shape": 10**30}, ValueError, "too large"),
        ({"shape": (2**40, 2**40)}, ValueError, "too large"),
        ({"shape": (2**40, 0, 2**40)}, ValueError, "too large"),
        ({"shape": range(10**9)}, ValueError, "the most is 64"),
        ({"dtype": object}, TypeError, "other objects"),
        ({"dtype": [("name", object)]}, TypeError, "other objects"),
        ({"dtype": str}, TypeError, "no size"),
        ({"dtype": None}, TypeError, "dtype is None"),
        ({"dtype": ("f4", 3)}, TypeError, "shape of its own"),
        ({"layout": DataLayout.NHWC}, ValueError, "needs 4 axes"),
        ({"layout": "NHWC"}, TypeError, "must be a DataLayout"),
        ({"strides": (4,)}, ValueError, "each axis"),
        ({"strides": (8, 4)}, ValueError, "axis 0 .* overlap"),
        ({"strides": (0, 4)}, ValueError, "axis 0 .* overlap"),
        ({"strides": (18, 4)}, ValueError, "axis 0 .* misaligns"),
        ({"strides": (-12, 4)}, ValueError, "negative"),
        ({"strides": (2**62, 2**61)}, ValueError, "overlap|too large"),
        ({"padding": (1, 1, 1, 1)}, ValueError, "top, bottom"),
        ({"padding": ((0, -1), (0, 0))}, ValueError, "negative"),
        ({"padding": ((1, 0), (0, 0)), "shape": 3}, ValueError, "two innermost"),
        ({"padding": ((1, 0), (0, 0)), "strides": (12, 4)}, ValueError, "not both"),
        ({"scale": 0.5, "dtype": np.float32}, ValueError, "QAsymmU8"),
        ({"scale": 0}, ValueError, "positive and finite"),
        ({"scale": 1e-60}, ValueError, "positive and finite"),
        ({"scale": float("nan")}, ValueError, "positive and finite"),
        ({"scale": "1"}, TypeError, "a number"),
        ({"scale": [1, 2]}, ValueError, "need scale_axis"),
        ({"scale": [1, 2], "scale_axis": 1}, ValueError, "axis 1 needs 3 scales"),
        ({"scale": [1, 2], "scale_axis": 2}, ValueError, "scale_axis"),
        ({"zero_point": 3}, ValueError, "need a scale"),
        ({"scale": 1, "zero_point": 256, "dtype": np.uint8}, ValueError, "0 to 255"),
        ({"scale": 1, "zero_point": 1, "dtype": DataType.QSymmS8}, ValueError, "symmetric"),
    ],
)
def test_bad_description_names_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        TensorInfo(**{"shape": (2, 3), "dtype": np.int32, **arguments})


def test_description_is_an_immutable_value():
    infos = [
        TensorInfo((2, 3), np.float64),
        TensorInfo((2, 3), RECORD),
        TensorInfo((2, 3), DataType.BFloat16),
        TensorInfo((2, 3), np.int8),
        TensorInfo((2, 3), DataType.QSymmS8),
        TensorInfo((2, 3), np.int8, strides=(1, 2)),
        TensorInfo((2, 3), np.int8, padding=((0, 1), (0, 0))),
        TensorInfo((2, 3), np.int8, scale=0.1),
        TensorInfo((2, 3), np.int8, scale=0.1, zero_point=-3),
        TensorInfo((2, 3), np.int8, scale=[0.1, 0.2], scale_axis=-2),
        TensorInfo((1, 2, 3, 4), np.int8, layout=DataLayout.NCHW),
        TensorInfo((1, 2, 3, 4), np.int8, layout=DataLayout.NHWC),
    ]
    copies = pickle.loads(pickle.dumps(infos))
    assert copies == infos
    assert len({*infos, *copies}) == len({repr(info) for info in infos}) == len(infos)
    with pytest.raises(AttributeError, match="immutable"):
        infos[0].shape = (4,)


@pytest.mark.parametrize(("good", "equal"), [((2,), (2.0,)), ((1,), (True,)), (1, True), (2, 2.0)])
def test_cache_does_not_let_a_bad_shape_through(good, equal):
    assert dense_info(good, np.uint8) is dense_info(good, np.uint8)
    with pytest.raises(TypeError):
        dense_info(equal, np.uint8)


def test_cache_is_bounded():
    first = weakref.ref(dense_info(77_777, np.uint8))
    for size in range(2000):
        dense_info(size, np.uint8)
    assert first() is None


def test_ml_dtypes_loads_only_for_bfloat16():
    script = (
        "import sys, allocator_core as ac\n"
        "ac.TensorInfo(1, ac.DataType.Float32); assert 'ml_dtypes' not in sys.modules\n"
        "assert ac.TensorInfo(1, 'bfloat16').nbytes == 2"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "float32"])
def test_a_plain_type_prints_as_numpy_names_it(dtype):
    assert repr(TensorInfo(4, dtype)) == f"TensorInfo(shape=(4,), dtype={dtype})"


def test_a_quantised_type_prints_as_arm_nn_names_it():
    assert "QAsymmU8" in repr(TensorInfo(4, np.uint8, scale=0.5))
    assert "QSymmS8" in repr(TensorInfo(4, DataType.QSymmS8))
