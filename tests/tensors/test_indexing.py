"""Slices, reshapes and views of another type do as NumPy's do, on the same memory."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import allocator_core as ac
from support import kernel

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def host():
    with ac.open_backend("host") as backend:
        yield backend


def counting(backend, shape, dtype=np.uint16, **options):
    tensor = backend.tensor(ac.TensorInfo(shape, dtype, **options))
    tensor.copy_from(np.arange(math.prod(shape)).astype(dtype).reshape(shape))
    return tensor


def assert_same(tensor, array):
    view = np.asarray(tensor)
    assert (tensor.shape, tensor.ndim, tensor.nbytes) == (array.shape, array.ndim, array.nbytes)
    assert view.tolist() == array.tolist()
    assert not array.size or view.ctypes.data == array.ctypes.data


def any_slice(backend, data):
    """A tensor with any strides, and what NumPy makes of the same steps."""
    shape = data.draw(SHAPES)
    padded = len(shape) > 1 and data.draw(st.booleans())
    tensor = counting(backend, shape, padding=((1, 0), (2, 2)) if padded else None)
    array = np.asarray(tensor)
    for _ in range(data.draw(st.integers(0, 2))):
        key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True))
        key = key if isinstance(key, tuple) else (key,)
        expected = array[key if ... in key else (*key, ...)]
        axes = zip(expected.shape, expected.strides, strict=True)
        try:
            tensor, array = tensor[key], expected
        except ValueError:
            assert not expected.size or any(size > 1 and step < 0 for size, step in axes)
    return tensor, array


@quick
@given(st.data())
def test_slices_are_numpys(host, data):
    assert_same(*any_slice(host, data))


@quick
@given(st.data())
def test_reshape_works_wherever_numpys_needs_no_copy(host, data):
    tensor, array = any_slice(host, data)
    shape, left = [], array.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 17) if left % n == 0])))
        left //= shape[-1]
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.sampled_from([-1, left])))
    expected = array.reshape(shape)
    if array.size and not np.shares_memory(expected, array):
        with pytest.raises(ValueError, match="without a copy"):
            tensor.reshape(shape)
    else:
        assert_same(tensor.reshape(shape), expected)
        assert_same(tensor.reshape(*shape), expected)


@quick
@given(st.data(), st.sampled_from(["u1", "i2", "u4", "u8"]))
def test_view_works_where_numpys_does_and_is_aligned(host, data, dtype):
    tensor, array = any_slice(host, data)
    try:
        expected = array.view(dtype)
    except ValueError:
        with pytest.raises(ValueError, match="cannot view"):
            tensor.view(dtype)
        return
    axes = zip(expected.shape, expected.strides, strict=True)
    if any(size > 1 and step % expected.itemsize for size, step in axes):
        if array.size:
            with pytest.raises(ValueError, match="misaligns"):
                tensor.view(dtype)
    else:
        assert_same(tensor.view(dtype), expected)


@pytest.mark.parametrize(
    ("key", "error", "cause"),
    [
        (2, IndexError, "out of bounds for axis 0"),
        ((0, -4), IndexError, "out of bounds for axis 1"),
        ((0, 0, 0), IndexError, "too many"),
        ((..., ...), IndexError, "one ellipsis"),
        ([0, 1], IndexError, "not list"),
        (np.array([0]), IndexError, "not ndarray"),
        (True, IndexError, "not bool"),
        (0.0, IndexError, "not float"),
        (slice(None, None, -1), ValueError, "negative"),
        (slice(None, None, 0), ValueError, "zero"),
    ],
)
def test_a_bad_index_names_its_fault(host, key, error, cause):
    with pytest.raises(error, match=cause):
        counting(host, (2, 3))[key]


@pytest.mark.parametrize("shape", [5, (-1, -1), (-2, -3), (4, -1), (0, -1), ()])
def test_reshape_keeps_the_count(host, shape):
    with pytest.raises(ValueError, match="cannot reshape"):
        counting(host, (2, 3)).reshape(shape)


def test_a_tensor_is_a_sequence_of_its_rows_and_an_element_a_number(host):
    tensor = counting(host, (2, 3))
    assert [row.numpy().tolist() for row in tensor] == [[0, 1, 2], [3, 4, 5]]
    assert (len(tensor), 4 in tensor, 6 in tensor) == (2, True, False)
    assert tensor[:0]
    assert (bool(tensor[0, 0]), int(tensor[0, 1]), float(tensor[0, 2])) == (False, 1, 2.0)
    assert np.array(list(tensor[1])).tolist() == [3, 4, 5]
    with pytest.raises(TypeError, match="is a number"):
        int(tensor)
    with pytest.raises(TypeError, match="no axes"):
        iter(tensor[0, 0])


def test_scales_follow_their_axis(host):
    tensor = counting(host, (2, 3, 4), np.int8, scale=[1, 2, 4], scale_axis=1)
    real = tensor.dequantize()
    for key in np.s_[1, (None, 0), (..., 1, slice(None)), (0, slice(None, None, 2)), (0, slice(0))]:
        assert tensor[key].dequantize().tolist() == real[key].tolist()
    assert np.array_equal(tensor.reshape(1, 2, 3, 2, 2).dequantize(), real.reshape(1, 2, 3, 2, 2))
    with pytest.raises(ValueError, match="axis 1 has scales"):
        tensor.reshape(3, 2, 4)
    assert tensor.view(np.uint8).info.scale is None


def test_a_layout_stays_while_the_axes_do(host):
    tensor = counting(host, (1, 2, 3, 4), layout=ac.DataLayout.NHWC)
    assert tensor[:, 1:].info.layout is tensor.view(np.int16).info.layout is ac.DataLayout.NHWC
    assert tensor[0, None].info.layout is tensor.reshape(1, 4, 3, 2).info.layout is None


def test_a_kernel_takes_a_slice_that_has_outlived_its_tensor(backend):
    tensor = counting(backend, (4, 256), np.uint8)
    whole, row = tensor.reshape(-1), tensor[2].view(np.uint32)
    tensor.free()
    kernel(backend, "fill")(64, row, 0)
    assert whole.numpy().tolist() == [*range(256)] * 2 + [0] * 256 + [*range(256)]


def test_slices_follow_an_import(host):
    tensor = host.tensor((2, 3), np.uint8, import_flags=ac.MemorySource.Malloc)
    column = tensor.reshape(3, 2)[:, 1].view(np.int8)
    for first in (0, 10):
        tensor.import_memory(np.arange(first, first + 6, dtype=np.uint8))
        assert column.numpy().tolist() == [first + 1, first + 3, first + 5]
