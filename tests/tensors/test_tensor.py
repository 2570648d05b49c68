import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator_core as ac
from allocator_core import DataType, TensorInfo

pytestmark = pytest.mark.profiles
GEOMETRIES = [{}, {"padding": ((1, 2), (3, 4))}, {"strides": (16, 32, 96)}]
RECORD = np.dtype([("x", "f4"), ("tag", "u1")])
SOURCE = """
#define AT(box) box[get_global_id(1) * (row_bytes / 4) + get_global_id(0)]

kernel void add(global int *box, int row_bytes, int amount) { AT(box) += amount; }

kernel void swap(global int *left, global int *right, int row_bytes) {
    int held = AT(left);
    AT(left) = AT(right);
    AT(right) = held;
}

kernel void look_up(global const int *padded, int offset, int row_bytes, global int *out) {
    out[get_global_id(1) * get_global_size(0) + get_global_id(0)] =
        AT((padded + (offset - row_bytes) / 4));
}
"""
GLSL_ADD = """#version 310 es
layout(local_size_x = 1) in;
layout(std430, binding = 0) buffer Box { int box[]; };
uniform uint row_bytes;
uniform int amount;
void main() { box[gl_GlobalInvocationID.y * (row_bytes / 4u) + gl_GlobalInvocationID.x] += amount; }
"""


def counting(backend, shape, **options):
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    tensor = backend.tensor(TensorInfo(shape, np.int32, **options))
    tensor.copy_from(values)
    return tensor, values


def fill_bytes(tensor, byte):
    with tensor.region.map("discard") as data:
        data[:] = byte


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=["dense", "padded", "strided"])
def test_every_type_comes_back_bit_for_bit_from_any_order(backend, geometry):
    random = np.random.default_rng(0)
    for kind in [*DataType, np.float64, np.complex128, ">u2", RECORD]:
        dtype = np.dtype(kind)
        bits = random.integers(0, 2 if dtype.kind == "b" else 256, 48 * dtype.itemsize, np.uint8)
        wide = bits.view(dtype).reshape(2, 3, 8)
        tensor = backend.tensor(TensorInfo((2, 3, 4), kind, **geometry))
        for values in wide[..., :4].copy("C"), wide[..., 4:].copy("F"), wide[::-1, :, ::2]:
            tensor.copy_from(values)
            back = tensor.numpy()
            assert (back.dtype, back.shape, back.flags.c_contiguous) == (dtype, (2, 3, 4), True)
            assert back.tobytes() == values.tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_tensors_copy(backend, shape):
    tensor = backend.tensor(shape, np.float32)
    tensor.copy_from(np.full(shape, 3, np.uint8))
    np.testing.assert_array_equal(tensor.numpy(), np.full(shape, 3, np.float32), strict=True)


def test_numpy_is_a_copy(backend):
    tensor, values = counting(backend, (4,))
    tensor.numpy()[:] = 9
    assert tensor.numpy().tolist() == values.tolist()


@pytest.mark.parametrize(
    ("values", "error"),
    [(np.zeros(3, np.int32), ValueError), (np.zeros(2), TypeError), ([7, 0.5], ValueError)],
)
def test_refused_copy_writes_nothing(backend, values, error):
    tensor, _ = counting(backend, (2,))
    with pytest.raises(error):
        tensor.copy_from(values)
    assert tensor.numpy().tolist() == [0, 1]


def test_copies_conflict_only_with_writers(backend):
    tensor, values = counting(backend, (4,))
    with tensor.map("r"):
        assert tensor.numpy().tolist() == values.tolist()
        with pytest.raises(ac.MappingError):
            tensor.copy_from(values)
    with tensor.map("rw"), pytest.raises(ac.MappingError):
        tensor.numpy()


def test_threads_may_read_one_tensor(backend):
    tensor, values = counting(backend, (1 << 18,))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: np.array_equal(tensor.numpy(), values), range(40)))


def test_freed_tensor_says_so(backend):
    tensor, values = counting(backend, (4,))
    tensor.free()
    for use in tensor.numpy, lambda: tensor.copy_from(values), lambda: tensor.subtensor(1, 0):
        with pytest.raises(ac.RegionFreedError):
            use()


def test_padded_elements_lie_where_arm_nn_puts_them(backend):
    tensor = backend.tensor(TensorInfo((5, 10), DataType.Float32, padding=((4, 4), (4, 36))))
    fill_bytes(tensor, 0xEE)
    values = np.arange(50, dtype=np.float32).reshape(5, 10)
    tensor.copy_from(values)
    expected = bytearray(b"\xee" * 2600)
    for row in range(5):
        expected[816 + 200 * row : 856 + 200 * row] = values[row].tobytes()
    with tensor.region.map("r") as data:
        assert data.tobytes() == expected


def test_kernel_may_read_the_padding(opencl):
    tensor = opencl.tensor(TensorInfo((2, 3), np.int32, padding=((1, 0), (2, 1))))
    fill_bytes(tensor, 0xFF)
    tensor.copy_from([[1, 2, 3], [4, 5, 6]])
    out = opencl.tensor((2, 3), np.int32)
    opencl.kernel(SOURCE, "look_up")(
        (3, 2), tensor, tensor.info.offset, tensor.info.strides[0], out
    )
    assert out.numpy().tolist() == [[-1, -1, -1], [1, 2, 3]]


def test_floats_are_quantised_as_arm_nn_does(backend):
    tensor = backend.tensor(TensorInfo(4, DataType.QAsymmU8, scale=1, zero_point=10))
    tensor.copy_from(np.array([0.5, 2.5, -2.5, 1e9], np.float32))
    tensor.copy_from(tensor.numpy())
    assert tensor.numpy().tolist() == [11, 13, 7, 255]
    np.testing.assert_array_equal(tensor.dequantize(), np.float32([1, 3, -3, 245]), strict=True)


def test_subtensor_quantises_with_its_own_channels_scales(backend):
    tensor = backend.tensor(TensorInfo((3, 2), DataType.QSymmS8, scale=[1, 2, 4], scale_axis=0))
    tensor.copy_from(np.zeros((3, 2)))
    tensor.subtensor((2, 1), (1, 1)).copy_from([[8.0], [8.0]])
    assert tensor.numpy().tolist() == [[0, 0], [0, 4], [0, 2]]
    assert tensor.dequantize().tolist() == [[0, 0], [0, 8], [0, 8]]


def test_dequantize_needs_a_scale(open_backend):
    with pytest.raises(ValueError, match="no scale"):
        open_backend("host").tensor(3, np.uint8).dequantize()


def test_arm_nns_subtensors(backend):
    parent, values = counting(backend, (224, 224, 1, 1))
    part = parent.subtensor((16, 16, 1, 1), (1, 1, 0, 0))
    assert (part.parent, parent.parent) == (parent, None)
    assert np.array_equal(part.numpy(), values[1:17, 1:17])
    for shape, origin, axis in [
        ((16, 16, 1, 1), (0, 0, 1, 1), 2),
        ((16, 16, 2, 2), (1, 1, 0, 0), 2),
        ((224, 224, 1, 1), (1, 1, 0, 0), 0),
    ]:
        with pytest.raises(ValueError, match=f"axis {axis}"):
            parent.subtensor(shape, origin)


def test_nested_subtensor_is_bounded_by_its_own_parent(backend):
    with pytest.raises(ValueError, match="axis 1"):
        backend.tensor((8, 8), np.uint8).subtensor((4, 4), (0, 0)).subtensor((2, 2), (0, 3))


@pytest.mark.parametrize("let_go", ["drop", "free"])
def test_subtensor_keeps_its_memory(backend, let_go):
    parent, values = counting(backend, (8, 8))
    part = parent.subtensor((2, 2), (3, 3))
    alive = weakref.ref(parent)
    if let_go == "free":
        parent.free()
    del parent
    gc.collect()
    fill_bytes(backend.tensor((8, 8), np.int32), 0)
    assert part.parent is alive() is not None
    assert np.array_equal(part.numpy(), values[3:5, 3:5])
    del part
    assert backend.stats().live_bytes == 0


@pytest.mark.parametrize("padding", [None, ((1, 2), (3, 1))])
def test_nested_subtensors_act_as_slices_under_host_and_kernel_writes(backend, padding):
    if backend.name == "host":
        add = backend.kernel(lambda _size, box, _pitch, amount: np.add(box, amount, out=box))
    elif backend.name == "gles":
        add = backend.kernel(GLSL_ADD, "main")
    else:
        add = backend.kernel(SOURCE, "add")
    random = np.random.default_rng(1)
    root, expected = counting(backend, (24, 40), padding=padding)
    for step in range(60):
        part, view = root, expected
        for _ in range(random.integers(1, 4)):
            origin = random.integers(0, np.array(view.shape) // 2 + 1)
            shape = random.integers(step > 5, view.shape - origin + 1)
            part = part.subtensor(shape, origin)
            view = view[origin[0] :, origin[1] :][: shape[0], : shape[1]]
        if random.integers(2):
            add(part.shape[::-1], part, part.info.strides[0], step)
            view += step
        else:
            view[...] = random.integers(-99, 99, view.shape)
            part.copy_from(view)
        if random.integers(3) == 0:
            assert np.array_equal(part.numpy(), view)
    assert np.array_equal(root.numpy(), expected)


@pytest.mark.parametrize(("first", "second"), [(0, 3), (1, 4), (0, 32), (32, 5)])
def test_one_kernel_writes_side_by_side_subtensors(opencl, first, second):
    root, expected = counting(opencl, (4, 64))
    left, right = root.subtensor((4, 3), (0, first)), root.subtensor((4, 3), (0, second))
    opencl.kernel(SOURCE, "swap")((3, 4), left, right, 256)
    a, b = [*range(first, first + 3)], [*range(second, second + 3)]
    expected[:, a + b] = expected[:, b + a]
    assert np.array_equal(root.numpy(), expected)


def test_top_and_bottom_halves_map_together(backend):
    root, _ = counting(backend, (2, 2))
    top, bottom = root.subtensor((1, 2), (0, 0)), root.subtensor((1, 2), (1, 0))
    with top.map("discard") as upper, bottom.map("discard") as lower:
        upper[:], lower[:] = 5, 6
    assert root.numpy().tolist() == [[5, 5], [6, 6]]
