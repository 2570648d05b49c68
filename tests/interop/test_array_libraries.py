"""Other libraries take a tensor as it is, and a tensor takes their arrays."""

import importlib
import os
import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import memfd
from support import kernel, run_python, sealed_memfd, words_of

MALLOC = ac.MemorySource.Malloc


def library(name):
    """CI, which sets REQUIRE_TORCH, must have them all. The newest Python may lack their wheels."""
    is_required = os.environ.get("REQUIRE_TORCH")
    return importlib.import_module(name) if is_required else pytest.importorskip(name)


@pytest.fixture
def host(open_backend):
    return open_backend("host")


def holding(backend, values):
    tensor = backend.tensor(values.shape, values.dtype)
    tensor.copy_from(values)
    return tensor


def address_of(tensor):
    return np.asarray(tensor).ctypes.data


def test_pytorch_and_kernels_take_turns(backend):
    torch = library("torch")
    tensor, add = holding(backend, np.zeros(16, np.uint32)), kernel(backend, "add")
    add(16, tensor, tensor, 2)
    shared = torch.from_dlpack(tensor.view(np.int32))[4:]
    shared.mul_(3)
    assert shared.data_ptr() == address_of(tensor) + 16
    with pytest.raises(ac.MappingError, match="from_dlpack"):
        add(16, tensor, tensor, 1)
    del shared
    add(16, tensor, tensor, 1)
    assert tensor.numpy().tolist() == [3] * 4 + [7] * 12


@pytest.mark.parametrize(
    "name", ["bool", "int64", "float16", "complex64", "bfloat16", "float8_e5m2"]
)
def test_types_and_strides_go_to_pytorch_and_back(host, name):
    torch = library("torch")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    tensor = holding(host, np.arange(6).reshape(2, 3).astype(dtype))[:, 1:]
    shared = torch.from_dlpack(tensor)
    assert (shared.dtype, shared.tolist()) == (getattr(torch, name), tensor.numpy().tolist())
    back = ac.open_backend("host").tensor(tensor.info, import_flags=MALLOC)
    back.import_memory(shared)
    assert address_of(back) == shared.data_ptr() == address_of(tensor)


def test_a_kernel_writes_into_a_pytorch_tensor(backend):
    torch = library("torch")
    theirs = torch.zeros(16, dtype=torch.int32)
    region = backend.import_memory(theirs)
    kernel(backend, "fill")(16, region, 5)
    region.free()
    assert theirs.tolist() == [5] * 16
    with pytest.raises(ac.MemoryImportError, match="detach"):
        backend.import_memory(torch.zeros(4, requires_grad=True))


def test_pytorchs_other_ways_in_keep_the_memory(open_backend):
    torch = library("torch")
    backend = open_backend("host", pool=False)
    tensor = holding(backend, np.full(1 << 18, 3, np.int32))
    taken = [torch.frombuffer(tensor.region, dtype=torch.int32), torch.as_tensor(tensor)]
    assert {each.data_ptr() for each in taken} == {address_of(tensor)}
    tensor.free()
    while taken:
        assert backend.stats().live_bytes
        assert taken.pop()[-1] == 3
    assert not backend.stats().live_bytes


def test_pytorch_writes_to_a_sealed_descriptor_privately(backend):
    torch = library("torch")
    with sealed_memfd(range(4096), memfd.SEAL_WRITE) as descriptor:
        region = backend.import_memory(descriptor, ac.MemorySource.DmaBuf, offset=8000)
        tensor = ac.Tensor(ac.TensorInfo((2, 2), np.int32, padding=((1, 0), (0, 0))), region)
        private = torch.from_dlpack(tensor).neg_()
        assert backend.stats().copied_bytes == 0
        assert tensor.numpy().tolist() == [[2002, 2003], [2004, 2005]]
        assert words_of(descriptor).tolist() == list(range(4096))
    backend.close()
    assert private.tolist() == [[-2002, -2003], [-2004, -2005]]


@pytest.fixture
def ends(open_backend):
    name, source = f"libraries-{os.getpid()}", open_backend("host-memfd")
    with (
        ac.Channel.create(name, source, (4, 2048), np.float32) as writer,
        ac.Channel.open(name, open_backend("host")) as reader,
    ):
        yield writer, reader


@pytest.mark.parametrize(
    "part",
    [lambda a: a, lambda a: a[1:, 5::3], lambda a: a.T[7], lambda a: a.reshape(-1)[:0], np.ravel],
)
def test_pytorch_writes_to_a_read_map_privately(ends, part):
    torch, (writer, reader) = library("torch"), ends
    values = np.arange(8192, dtype=np.float32).reshape(4, -1)
    frame = writer.borrow()
    frame.copy_from(values)
    writer.publish(frame)
    received = reader.receive()
    with received.map("r") as array:
        changed = torch.from_dlpack(part(array)).sub_(0.5)
        assert np.array_equal(received.numpy(), values)
    assert np.array_equal(changed, part(values) - 0.5)
    del array, changed
    assert np.array_equal(torch.from_dlpack(received).neg_(), -values)


def test_a_read_map_with_no_descriptor_is_copied_for_pytorch(host):
    torch, constant = library("torch"), bytes(range(8))
    with host.import_memory(constant).map("r") as array:
        assert torch.from_dlpack(array[2:]).add_(1).tolist() == [3, 4, 5, 6, 7, 8]
    assert (list(constant), host.stats().copied_bytes) == (list(range(8)), 6)


def test_a_read_only_map_is_otherwise_a_plain_array(host):
    with host.import_memory(bytes(range(4))).map("r") as array:
        for result in array + 1, np.sqrt(array[1:]), pickle.loads(pickle.dumps(array)):
            assert type(result) is np.ndarray
        assert type(array.max()) is np.uint8
        assert repr(array) == "array([0, 1, 2, 3], dtype=uint8)"
        copy = array.copy()
        assert np.from_dlpack(copy).ctypes.data == copy.ctypes.data


def test_a_pytorch_tensor_in_place_of_the_maps_variable_is_cut_loose(ends):
    torch, (writer, reader) = library("torch"), ends
    frame = writer.borrow()
    with frame.map() as pixels:
        pixels = torch.from_numpy(pixels)
        pixels.fill_(1)
    writer.publish(frame)
    held = reader.receive()
    pixels.fill_(2)
    assert (held.numpy() == 1).all()


def test_read_only_memory_with_no_descriptor_is_a_counted_copy(host, open_backend):
    torch = library("torch")
    constant = bytes(range(8))
    region = host.import_memory(constant)
    assert torch.from_dlpack(region).zero_().tolist() == [0] * 8
    assert (list(constant), host.stats().copied_bytes) == (list(range(8)), 8)
    assert not np.asarray(region).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        torch.from_dlpack(region, copy=False)
    with pytest.raises(ac.MappingError, match="require_zero_copy"):
        torch.from_dlpack(open_backend("host", require_zero_copy=True).import_memory(constant))


def test_a_reader_in_another_process_changes_only_its_own_frame():
    library("torch")
    name = f"torch-{os.getpid()}"
    reader = f"""if True:
        import allocator_core as ac, torch
        backend = ac.open_backend("host")
        with ac.Channel.open({name!r}, backend) as channel:
            print("open", flush=True)
            frame = channel.receive(60)
            kept = torch.from_dlpack(frame[1:]).reshape(-1)
            changed = torch.from_dlpack(frame).sub_(0.5)
            print(changed.unique().tolist(), frame.numpy().max(), flush=True)
            del frame, changed
            for _ in range(8):
                channel.receive(60).free()
            print(kept.unique().tolist(), backend.stats().copied_bytes)
    """
    program = f"""
        import subprocess, sys
        backend = ac.open_backend("host", "memfd")
        with ac.Channel.create({name!r}, backend, (4, 4096), np.float32, slots=3) as writer:
            command = sys.executable, "-c", {reader!r}
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
                child.stdout.readline()
                witness = ac.Channel.open({name!r}, ac.open_backend("host"))
                for number in range(1, 10):
                    frame = writer.borrow(60)
                    np.asarray(frame)[:] = number
                    writer.publish(frame)
                    if number == 1:
                        print(child.stdout.readline(), end="")
                    assert set(np.unique(witness.receive(60))) == {{number}}
                print(child.stdout.read(), end="")
    """
    assert run_python(program) == "[0.5] 1.0\n[0.5] 0\n"  # A frame's views alias each other.


def test_jax_takes_tensors_and_frames_and_gives_arrays():
    """In a process of its own, as JAX's threads don't survive the forks of other tests."""
    if not os.environ.get("REQUIRE_TORCH") and not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    program = """
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax, jax.numpy as jnp

        backend = ac.open_backend("host", "memfd")
        for dtype in (jnp.float32, jnp.bfloat16):
            tensor = backend.tensor(4, dtype.dtype)
            tensor.copy_from([1, 2, 3, 4])
            taken = jnp.from_dlpack(tensor)
            assert taken.unsafe_buffer_pointer() == np.asarray(tensor).ctypes.data
            assert taken.dtype == dtype and taken.tolist() == jnp.asarray(tensor).tolist()
            doubled = (taken * 2).block_until_ready()
            tensor.import_memory(doubled)
            assert np.asarray(tensor).ctypes.data == doubled.unsafe_buffer_pointer()
            assert tensor.region.read_only and tensor.numpy().tolist() == [2, 4, 6, 8]

        writer = ac.Channel.create(f"jax-{os.getpid()}", backend, 4096, np.float32, slots=3)
        reader = ac.Channel.open(writer.name, ac.open_backend("host"))
        kept = []
        for number in range(8):
            frame = writer.borrow(30)
            np.asarray(frame)[:] = number
            writer.publish(frame)
            frame = reader.receive(30)
            if number < 2:
                kept.append((jnp.from_dlpack, jnp.asarray)[number](frame).block_until_ready())
            assert jnp.from_dlpack(frame[16:]).max() == number
            with frame.map("r") as data:
                assert not data.flags.writeable and jnp.from_dlpack(data[16:]).max() == number
                assert jnp.from_dlpack(data).unsafe_buffer_pointer() == data.ctypes.data
            del data
            frame.free()
        print([float(each.max()) for each in kept])
    """
    assert run_python(program) == "[0.0, 1.0]\n"


@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 3), (4, 6, 4)])
def test_pillow_takes_a_tensor_and_a_crop(host, shape):
    from PIL import Image

    pixels = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    tensor = holding(host, pixels)
    whole, crop = Image.fromarray(tensor), Image.fromarray(tensor[1:3, 2:5])
    tensor.free()
    holding(host, np.zeros_like(pixels))
    assert np.array_equal(whole, pixels)
    assert np.array_equal(crop, pixels[1:3, 2:5])


@pytest.mark.guest
def test_numba_takes_a_tensor_as_an_array(host):
    numba = library("numba")

    @numba.njit
    def double(values):
        for row in range(values.shape[0]):
            values[row] += values[row]
        return (values if len(values) else np.zeros((1, 1), np.uint32))[-1]

    tensor, add = holding(host, np.ones((2, 3), np.uint32)), kernel(host, "add")
    for _ in range(2):
        double(tensor)
        add(1, tensor[0], tensor[0], 1)
    last_row = double(tensor)
    assert double(np.ones((1, 3), np.uint32)).tolist() == [2, 2, 2]
    assert numba.njit(lambda values: values.sum())(tensor[:, 1:]) == 32
    assert (tensor.numpy().tolist(), last_row.tolist()) == ([[14, 8, 8], [8, 8, 8]], [8, 8, 8])
    with pytest.raises(ac.MappingError, match="view"):
        add(1, tensor[1], tensor[1], 1)
    del last_row
    tensor.free()
    assert host.stats().live_bytes == 0
    with pytest.raises(ac.RegionFreedError):
        double(tensor)


def test_opencv_reads_one_view_and_writes_into_another(host):
    cv2 = library("cv2")
    pixels = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    source = holding(host, pixels)
    target = host.tensor(ac.TensorInfo((4, 6), np.uint8, padding=((0, 0), (0, 10))))
    cv2.cvtColor(np.asarray(source), cv2.COLOR_RGB2GRAY, dst=np.asarray(target))
    assert np.array_equal(target, cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))


def test_opencvs_outputs_come_from_use_for_numpy(host):
    cv2 = library("cv2")
    image = np.full((480, 640, 3), 9, np.uint8)
    with ac.use_for_numpy(host):
        small = cv2.resize(image, (320, 240))
        assert host.stats().live_bytes == small.nbytes
    assert set(small.ravel()) == {9}
    del small
    assert host.stats().live_bytes == 0


def test_arrow_shares_memory_both_ways(host):
    pa = library("pyarrow")
    tensor = holding(host, np.arange(4, dtype=np.float32))
    column = pa.Array.from_buffers(pa.float32(), 4, [None, pa.py_buffer(tensor)])
    assert column.buffers()[1].address == address_of(tensor)
    tensor.free()
    assert column.to_pylist() == [0, 1, 2, 3]
    del column
    assert host.stats().live_bytes == 0

    theirs = pa.array([1, 2, 3], pa.int32())
    ours = host.tensor(3, np.int32, import_flags=MALLOC)
    ours.import_memory(theirs)
    assert (address_of(ours), ours.region.read_only) == (theirs.buffers()[1].address, True)
    # NumPy takes Arrow's TypeError for a sign of old DLPack, and asks again in that way.
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(ac.MemoryImportError, match="null"),
    ):
        ours.import_memory(pa.array([1, None, 3], pa.int32()))
