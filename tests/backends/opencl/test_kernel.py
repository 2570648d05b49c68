import numpy as np
import pyopencl as cl
import pyopencl.cltypes
import pytest

import allocator_core as ac
from allocator_core.backends.opencl.parameters import Parameter
from support import kernel, read, write

SOURCE = """
typedef struct { int a; float b; } pair;
kernel void numbers(global float *out, float f, int i, uchar c, ulong l, float3 v, pair p) {
    out[0] = f; out[1] = i; out[2] = c; out[3] = l >> 40; out[4] = v.z; out[5] = p.a + p.b;
}
kernel void reverse(global uint *words, local uint *scratch) {
    size_t i = get_local_id(0);
    scratch[i] = words[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    words[i] = scratch[get_local_size(0) - 1 - i];
}
kernel void both(global uint *first, global uint *second) { first[2] = 100; second[0] = 200; }
kernel void wide(global float16 *values) { values[get_global_id(0)] *= 2; }
kernel void grid(global uint *out) {
    out[get_global_id(1) * get_global_size(0) + get_global_id(0)] = get_global_id(1);
}
"""
PAIR = np.array((3, 0.5), "i4,f4")[()]
NUMBERS = [2, np.int64(-7), 255, 2**63, (1, 2, 3.5), PAIR]


@pytest.fixture
def device(open_backend):
    return open_backend("opencl")


def test_numbers_are_converted_by_the_declared_type(device):
    out = device.tensor(6, np.float32)
    device.kernel(SOURCE, "numbers")(1, out, *NUMBERS)
    with out.map("r") as values:
        assert values.tolist() == [2, -7, 255, 2**23, 3.5, 3.5]


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (0, 0x1000, TypeError, r"'float\* out' of numbers takes a region"),
        (0, np.int64(8), TypeError, "takes a region"),
        (0, None, TypeError, "takes a region"),
        (0, np.zeros(6, "f4"), TypeError, "not ndarray"),
        (1, "2", TypeError, "takes a number"),
        (1, np.zeros(4), TypeError, "takes a number, not ndarray"),
        (1, 1e300, ValueError, "out of range"),
        (2, 2.5, TypeError, "takes a whole number"),
        (3, 256, ValueError, "out of range"),
        (4, -1, ValueError, "out of range"),
        (4, "region", TypeError, "not MemoryRegion"),
        (5, (1, 2), TypeError, "takes 3 numbers"),
        (6, 1, TypeError, "NumPy scalar"),
    ],
)
def test_a_wrong_argument_is_named(device, index, value, error, message):
    arguments = [device.allocate(24), *NUMBERS]
    arguments[index] = arguments[0] if isinstance(value, str) and value == "region" else value
    with pytest.raises(error, match=message):
        device.kernel(SOURCE, "numbers")(1, *arguments)


def test_where_the_driver_tells_no_type_a_numpy_scalar_is_required():
    unknown = Parameter("parameter 0 of k")
    assert unknown.pack(np.float32(2)) == np.float32(2).tobytes()
    with pytest.raises(TypeError, match="NumPy scalar"):
        unknown.pack(2)


def test_local_memory_and_a_local_size(device):
    words = device.allocate(32)
    write(words, np.arange(8))
    device.kernel(SOURCE, "reverse")(8, words, cl.LocalMemory(32), local_size=8)
    assert read(words).tolist() == list(range(7, -1, -1))


def test_a_two_dimensional_launch(device):
    out = device.tensor((3, 5), np.uint32)
    device.kernel(SOURCE, "grid")([5, np.int32(3)], out)
    with out.map("r") as rows:
        assert (np.arange(3) == rows.T).all()


@pytest.mark.parametrize(
    ("global_size", "local_size", "error"),
    [
        (-1, None, ValueError),
        (1.0, None, TypeError),
        ((), None, ValueError),
        ((1, 1, 1, 1), None, ValueError),
        (2**64, None, ValueError),
        (8, 3, ValueError),
        (8, 0, ValueError),
        (8, (2, 2), ValueError),
        (1 << 20, 1 << 20, ac.KernelError),
    ],
)
def test_a_bad_launch_changes_nothing(opencl, global_size, local_size, error):
    region = opencl.allocate(4 << 20)
    write(region, 1)
    with pytest.raises(error, match="size"):
        kernel(opencl, "fill")(global_size, region, 2, local_size=local_size)
    assert (read(region) == 1).all()


def test_a_wrong_argument_count_or_name_is_named(device):
    with pytest.raises(TypeError, match="takes 2 arguments, not 0"):
        kernel(device, "fill")(1)
    with pytest.raises(ac.KernelError, match=r"no kernel 'wyde'.*wide"):
        device.kernel(SOURCE, "wyde")


def test_a_vector_kernel_on_a_misaligned_subregion_is_staged_and_counted(opencl):
    parent = opencl.tensor(65, np.float32)
    with parent.map("discard") as values:
        values[:] = 1
    opencl.kernel(SOURCE, "wide")(4, parent.region.subregion(4, 256))
    assert opencl.stats().copied_bytes >= 512
    with parent.map("r") as values:
        assert values.tolist() == [1] + [2] * 64


def test_staging_one_argument_keeps_writes_through_another(opencl):
    parent = opencl.allocate(16)
    write(parent, 0)
    opencl.kernel(SOURCE, "both")(1, parent, parent.subregion(4, 12))
    assert read(parent).tolist() == [0, 200, 100, 0]


def test_every_copy_is_counted_and_none_is_needless(opencl):
    a, out, add = opencl.allocate(4096), opencl.allocate(4096), kernel(opencl, "add")
    write(a, 1)
    write(a, 2)
    add(1024, a, out, 1)
    add(1024, a, out, 2)
    assert set(read(a)) == {2}
    assert set(read(out.subregion(0, 400))) == set(read(out)) == set(read(out)) == {4}
    assert opencl.stats().copied_bytes == (0 if a.zero_copy else 8192)


def test_zero_copy_is_what_the_device_really_does(open_backend):
    backend = open_backend("opencl")
    region = backend.allocate(64)
    with region.map("discard") as array:
        array[:] = 0
    kernel(backend, "fill")(16, region, 0x01010101)
    backend.finish()
    assert region.zero_copy == (array == 1).all()
    assert not open_backend("opencl-cl_mem").allocate(64).zero_copy


def test_require_zero_copy_raises_instead_of_copying(open_backend):
    backend = open_backend("opencl-cl_mem", require_zero_copy=True)
    region = backend.allocate(64)
    with pytest.raises(ac.MappingError, match="require_zero_copy"):
        region.map()
    with pytest.raises(ac.MappingError, match="require_zero_copy"):
        kernel(backend, "fill")(1, region.subregion(4, 4), 0)
    assert backend.stats().copied_bytes == 0


def first_byte_kernel(backend, declared):
    """Sets the first byte of its argument, whatever the pointer's type."""
    source = f"""
    typedef float real;
    typedef real weight;
    typedef struct {{ int a; float b; }} pair;
    kernel void mark(global {declared} *data) {{ *(global uchar *)data = 7; }}
    """
    return backend.kernel(source, "mark")


@pytest.mark.parametrize(
    ("declared", "accepted", "refused"),
    [
        ("float", ["f4", "c8"], ["f8", "u1", "i4", ">f4", "i4,f4"]),
        ("float4", ["f4", cl.cltypes.float4], ["f8", "u1"]),
        ("weight", ["f4"], ["f8"]),
        ("volatile unsigned int", ["u4", "i4", "f4"], ["i8", "?", "u1"]),
        ("long", ["i8", "u8"], ["i4", "f8"]),
        ("half", ["f2"], ["bfloat16", "f4"]),
        ("uchar", ["u1", "?", "f8"], []),
        ("void", ["f8"], []),
        ("pair", ["i4,f4", "u1"], []),
    ],
)
def test_a_tensor_must_have_its_pointers_type(device, declared, accepted, refused):
    mark = first_byte_kernel(device, declared)

    def first_byte_after(launch, dtype):
        tensor = device.tensor(16, dtype)
        write(tensor.region, 0)
        launch(tensor)
        return read(tensor.region).view("u1")[0]

    def refuse(tensor):
        with pytest.raises(TypeError, match=r"\* data' of mark takes .*tensor\.region") as caught:
            mark(1, tensor)
        assert f"holds {tensor.dtype}." in str(caught.value)

    for dtype in accepted:
        assert first_byte_after(lambda tensor: mark(1, tensor), dtype) == 7
    for dtype in refused:
        assert first_byte_after(refuse, dtype) == 0
        assert first_byte_after(lambda tensor: mark(1, tensor.region), dtype) == 7


def test_a_quantised_tensor_has_the_type_of_its_codes(device):
    codes = device.tensor(ac.TensorInfo(8, ac.DataType.QSymmS16, scale=0.5))
    with pytest.raises(TypeError, match="takes float32 elements, and the tensor holds int16"):
        first_byte_kernel(device, "float")(1, codes)
    codes.copy_from(np.zeros(8))
    first_byte_kernel(device, "short")(1, codes)
    assert codes.dequantize()[0] == 3.5


def test_a_number_is_converted_through_a_typedef(device):
    source = "typedef float real; kernel void set(global real *out, real x) { *out = x; }"
    out = device.tensor(1, np.float32)
    device.kernel(source, "set")(1, out, np.int32(2))
    assert out.numpy() == [2]


DETECTIONS = """
kernel void total(global const float *scores, int count, global float *out) {
    float sum = scores[0];
    for (int i = 1; i < count; i++) sum += scores[i];
    *out = count ? sum : sum - 1;
}
kernel void unguarded(global float16 *values) { values[get_global_id(0)] = 1; }
"""


def test_an_empty_tensor_reads_as_zero_and_its_writes_go_nowhere(opencl):
    parent, out = opencl.tensor(1024, np.float32), opencl.tensor(1, np.float32)
    parent.copy_from(np.full(1024, 5, np.float32))
    unguarded, total = (opencl.kernel(DETECTIONS, name) for name in ("unguarded", "total"))
    for empty in opencl.tensor((0, 4), np.float32), parent.subtensor(0, 32), opencl.allocate(0):
        for items in 0, 1, 1024:
            unguarded(items, empty)
        out.copy_from([9])
        total(1, empty, 0, out)
        assert out.numpy() == [-1]
    assert (parent.numpy() == 5).all()


def test_a_vector_of_another_length_is_refused(opencl):
    out = opencl.tensor(1, np.float32)
    add = opencl.kernel(
        "kernel void k(global float *o, float2 a, float3 b) { *o = a.y + b.z; }", "k"
    )
    three, four = cl.cltypes.make_float3(1, 2, 3)[()], cl.cltypes.make_float4(1, 2, 3, 4)[()]
    add(1, out, (1, 2), three)
    assert out.numpy()[0] == 5
    with pytest.raises(TypeError, match="takes 2 numbers"):
        add(1, out, four, three)
