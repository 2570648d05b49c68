"""A view is a map that ends when its last holder goes."""

import gc
import hashlib
import io
import os
import signal
import threading

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
from allocator_core.access.storage import Storage
from allocator_core.backends.host import HostBackend
from support import Ledger, held, kernel, read, run_python, soon, write


def by_buffer(subject):
    return np.asarray(memoryview(subject))


def by_array_method(subject):
    return subject.__array__()


PROTOCOLS = [np.asarray, np.from_dlpack, by_buffer, by_array_method]
STAGED = ["opencl-cl_mem", "opencl-memfd-discrete", "gles-memfd"]


def words(backend, values):
    tensor = backend.tensor(len(values), np.uint32)
    tensor.copy_from(np.asarray(values, np.uint32))
    return tensor


def test_views_show_kernels_writes_and_kernels_theirs(backend):
    tensor, out = words(backend, [0] * 16), words(backend, [0] * 16)
    fill, add = kernel(backend, "fill"), kernel(backend, "add")
    for turn, view_of in enumerate(PROTOCOLS):
        fill(16, tensor, turn)
        view = view_of(tensor)
        assert (view.dtype, view.tolist()) == (np.uint32, [turn] * 16)
        view[3] = 50
        with pytest.raises(ac.MappingError, match=r"launch.*drop what np\.asarray"):
            add(16, tensor, out, 1)
        del view
        add(16, tensor, out, 1)
        assert out.numpy()[2:5].tolist() == [turn + 1, 51, turn + 1]


@pytest.mark.parametrize("view_of", PROTOCOLS)
def test_a_regions_view_is_its_own_bytes(open_backend, view_of):
    region = open_backend("host").allocate(100)
    view = view_of(region)
    assert (view.dtype, view.shape) == (np.uint8, (100,))
    with region.map("r"):
        assert view.ctypes.data == region.address


def test_a_view_waits_for_the_device(opencl):
    tensor, fill = words(opencl, [0] * 16), kernel(opencl, "fill")
    with held(opencl.queue) as let_go:
        fill(16, tensor, 7)
        soon(let_go)
        assert set(np.asarray(tensor)) == {7}


def test_views_copies_and_maps_live_together(backend):
    tensor, out = words(backend, [0] * 64), words(backend, [0] * 64)
    kernel(backend, "fill")(64, tensor, 1)
    low = np.asarray(tensor[:40])
    low[:] = 2
    high, whole = np.from_dlpack(tensor[24:]), memoryview(tensor)
    assert tensor.numpy().tolist() == whole.tolist() == [2] * 40 + [1] * 24
    assert np.array_equal(tensor, tensor.numpy())
    tensor.copy_from(np.full(64, 3, np.uint32))
    del low
    with tensor.map() as mapped:
        mapped[0] = 4
        np.asarray(tensor)[1] = 5
    del whole
    high[-1] = 6
    del high
    kernel(backend, "add")(64, tensor, out, 0)
    assert out.numpy().tolist() == [4, 5, *[3] * 61, 6]


def test_what_is_made_from_a_view_keeps_it_open(backend):
    tensor, fill = words(backend, [0] * 128), kernel(backend, "fill")
    for derive in (lambda t: np.asarray(t)[2:], np.frombuffer, lambda t: memoryview(t)[1:]):
        derived = derive(tensor[:64])
        with pytest.raises(ac.MappingError, match="view"):
            fill(128, tensor, 1)
        fill(64, tensor[64:], 1)
        del derived
        fill(128, tensor, 1)


def test_a_view_of_a_part_holds_only_that_part(backend):
    tensor, fill = words(backend, [0] * 128), kernel(backend, "fill")
    whole, low = np.asarray(tensor), np.asarray(tensor[:64])
    del whole
    fill(64, tensor[64:], 1)
    low[:] = 2
    del low
    kernel(backend, "add")(128, tensor, tensor, 1)
    assert tensor.numpy().tolist() == [3] * 64 + [2] * 64


def test_a_capsule_that_nobody_takes_ends_its_view(backend):
    tensor = words(backend, [0] * 4)
    tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0))
    kernel(backend, "fill")(4, tensor, 1)
    assert set(tensor.numpy()) == {1}


def test_files_and_hashes_take_a_tensor(backend):
    tensor = words(backend, [0, 0])
    assert io.BytesIO(b"abcdefgh").readinto(tensor) == 8
    assert hashlib.sha256(tensor).digest() == hashlib.sha256(b"abcdefgh").digest()
    assert bytes(tensor.region) == tensor.tobytes() == b"abcdefgh"
    with pytest.raises(ValueError, match="contiguous"):
        hashlib.sha256(backend.tensor((2, 2), np.uint32)[:, 0])


def test_copies_that_are_asked_for_are_copies(open_backend):
    tensor = words(open_backend("host"), [1, 2])
    copies = np.array(tensor), tensor.__array__(copy=True), np.asarray(tensor, np.float32)
    for copy in (*copies, np.from_dlpack(tensor, copy=True)):
        copy[0] = 9
    kernel(tensor._backend, "add")(2, tensor, tensor, 1)
    assert tensor.numpy().tolist() == [2, 3]


def test_dlpack_refuses_a_stream_or_another_device(open_backend):
    tensor = words(open_backend("host"), [1])
    assert tensor.__dlpack_device__() == (1, 0)
    with pytest.raises(BufferError, match="stream"):
        tensor.__dlpack__(stream=1)
    with pytest.raises(BufferError, match="device"):
        tensor.__dlpack__(dl_device=(2, 0))


@pytest.mark.parametrize("view_of", PROTOCOLS)
def test_a_tensor_with_no_memory_has_no_view(open_backend, view_of):
    backend = open_backend("host")
    with pytest.raises(ac.MappingError, match="no memory yet"):
        view_of(backend.tensor(4, np.uint32, import_flags=ac.MemorySource.Malloc))
    tensor = words(backend, [1])
    tensor.free()
    for freed in (tensor, tensor.region):
        with pytest.raises(ac.RegionFreedError):
            view_of(freed)


@pytest.mark.parametrize("setup", STAGED)
def test_a_writable_view_goes_back_whole_and_a_read_map_does_not(backend):
    tensor, out, add = words(backend, [5] * 1000), words(backend, [0]), kernel(backend, "add")

    def uploaded():
        before = backend.stats().copied_bytes
        add(1, tensor, out, 0)
        return backend.stats().copied_bytes - before

    add(1, tensor, out, 0)
    assert tensor.numpy().sum() == 5000
    assert uploaded() == 0
    np.from_dlpack(tensor)[0] = 6
    assert uploaded() == 4000
    assert out.numpy()[0] == 6


@pytest.mark.parametrize("setup", STAGED)
def test_writing_what_new_memory_happens_to_hold_is_uploaded(backend):
    tensor, out = backend.tensor(64, np.uint32), backend.tensor(64, np.uint32)
    kernel(backend, "fill")(64, tensor, 9)  # The next owner's device copy holds this.
    tensor.free()
    tensor = backend.tensor(64, np.uint32)
    np.asarray(tensor)[:] = 0
    kernel(backend, "add")(64, tensor, out, 1)
    assert set(out.numpy()) == {1}


def test_the_owners_commands_see_a_dropped_views_writes(opencl):
    tensor, seen = words(opencl, [1] * 16), np.zeros(16, np.uint32)
    buffer = tensor.region.cl_buffer(opencl.queue)
    first = np.asarray(tensor)
    first[:8] = 2
    np.asarray(tensor)[8:] = 3
    del first
    cl.enqueue_copy(opencl.queue, seen, buffer)
    assert seen.tolist() == [2] * 8 + [3] * 8


class StrictMaps(Storage):
    """As OpenCL has it: no two maps for writing overlap."""

    maps = None

    def map(self, offset, size, mode, after):
        for start, length, other in self.maps:
            assert other == "r" or offset >= start + length or start >= offset + size
        self.maps.append((offset, size, mode))

    def unmap(self, offset, size, mode):
        self.maps.remove((offset, size, mode))


def test_overlapping_views_share_the_drivers_maps(monkeypatch):
    maps = []
    monkeypatch.setattr(StrictMaps, "maps", maps)
    monkeypatch.setattr(HostBackend, "wrap", lambda _, memory: StrictMaps(memory))
    random = np.random.default_rng(1)
    with ac.open_backend("host") as backend:
        tensor, views = backend.tensor(32, np.uint8), []
        for _ in range(500):
            if len(views) > random.integers(5):
                views.pop(random.integers(len(views)))
            else:
                start, stop = sorted(random.integers(33, size=2))
                views.append((start, stop, np.asarray(tensor[start:stop])))
            tensor[random.integers(32) :].numpy()
            mapped = {byte for start, size, _ in maps for byte in range(start, start + size)}
            assert all(mapped >= set(range(start, stop)) for start, stop, _ in views)
            assert views or not maps
            for first, size, _ in maps:
                assert any(max(first, a) < min(first + size, b) for a, b, _ in views)


def test_two_read_maps_of_one_region(backend):
    region = backend.allocate(64)
    write(region, 3)
    first, second = region.map("r"), region.map("r")
    with second as array:
        assert first.array.tolist() == array.tolist()
    assert region.address == first.array.ctypes.data
    with pytest.raises(ac.MappingError, match="already mapped 'r'"):
        region.map()
    region.map("r")
    region.unmap()
    write(region, 4)

    part = region.subregion(0, 64)
    part.map("r"), part.map("r")
    del part
    write(region, 5)


def test_a_const_launch_runs_during_a_read_map(backend):
    if backend.name == "host":
        pytest.skip("a Python function declares nothing const")
    source, out = backend.allocate(64), backend.allocate(64)
    write(source, 3)
    with source.map("r") as array:
        kernel(backend, "add")(16, source, out, 1)
        assert (set(read(out)), set(array.view("u4"))) == ({4}, {3})
        with pytest.raises(ac.MappingError, match="Unmap"):
            kernel(backend, "add")(16, out, source, 1)


@pytest.mark.parametrize("view_of", PROTOCOLS)
@pytest.mark.parametrize("source", [ac.MemorySource.Malloc, ac.MemorySource.DmaBuf])
def test_a_view_outlives_free_and_close(backend_name, source, view_of):
    ledger = Ledger(source)
    with ac.open_backend(backend_name, ledger) as backend:
        tensor = words(backend, [1, 2])
        view = view_of(tensor)
        tensor.free()
        words(backend, [8, 8])
        view[0] = 3
    del tensor, backend
    view[1] = 4
    assert view.tolist() == [3, 4]
    assert ledger.live
    del view
    assert not ledger.live


def test_a_dropped_view_gives_its_memory_back(backend):
    view = np.asarray(words(backend, [1, 2]))
    assert backend.stats().live_bytes == 8
    del view
    assert backend.stats().live_bytes == 0


def test_an_array_that_keeps_only_the_tensor_outlives_free():
    """NumPy lets go of this buffer at once."""
    ledger = Ledger()
    with ac.open_backend("host", ledger) as backend:
        tensor = words(backend, [1, 2])
        arrays = [np.ndarray(2, np.uint32, buffer=each) for each in (tensor, tensor.region)]
        tensor.free()
    del tensor
    while arrays:
        assert ledger.live
        assert arrays.pop().tolist() == [1, 2]
    assert not ledger.live


@pytest.mark.parametrize("name", ["host", "opencl"])
def test_a_view_outlives_a_fork_and_the_program(name):
    program = f"""
        backend = ac.open_backend({name!r})
        tensor = backend.tensor(4, np.uint32)
        view, kept = np.from_dlpack(tensor), np.asarray(backend.tensor(4, np.uint32))
        view[:] = 5
        if not os.fork():
            view += 1
            seen = view.tolist()
            del view, tensor, kept
            os._exit(seen != [6] * 4)
        print(os.wait()[1], view.tolist())
    """
    assert run_python(program) == "0 [5, 5, 5, 5]\n"


def test_ctrl_c_while_a_view_waits_leaves_nothing_mapped(opencl):
    tensor, fill = words(opencl, [0] * 16), kernel(opencl, "fill")
    for view_of in (np.from_dlpack, memoryview, np.asarray):
        with held(opencl.queue):
            fill(16, tensor, 7)
            soon(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                view_of(tensor)
        fill(16, tensor, 8)
        assert set(tensor.numpy()) == {8}


def test_ctrl_c_while_a_view_ends_is_not_lost(monkeypatch):
    class WithHooks(Storage):
        def unmap(self, offset, size, mode):
            pass

    monkeypatch.setattr(ac.Backend, "wrap", lambda _, memory: WithHooks(memory))
    tensor = words(ac.open_backend("host"), [1])

    def drop_a_view():
        np.asarray(tensor)
        for _ in range(100):
            gc.isenabled()

    with monkeypatch.context() as patch:
        patch.setattr(WithHooks, "unmap", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            drop_a_view()
    kernel(tensor._backend, "fill")(1, tensor, 2)


def test_threads_take_and_drop_views_together(backend):
    tensor, out = words(backend, [0] * 4), words(backend, [0] * 4)

    def count(index):
        for _ in range(200):
            np.asarray(tensor)[index] += 1
            tensor.numpy()

    threads = [threading.Thread(target=count, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    kernel(backend, "add")(4, tensor, out, 0)
    assert out.numpy().tolist() == [200] * 4


def test_a_view_that_the_writer_keeps_cant_change_a_published_frame(backend_name):
    with (
        ac.open_backend(backend_name, "memfd") as backend,
        ac.Channel.create(f"views-{os.getpid()}", backend, 16, np.uint32) as writer,
        ac.Channel.open(writer.name, ac.open_backend("host")) as reader,
    ):
        for number, view_of in enumerate(PROTOCOLS * 2):
            frame = writer.borrow(10)
            view, part = view_of(frame), frame[4:]
            view[:] = number
            writer.publish(frame)
            view[:] = 99
            with pytest.raises(ac.MappingError, match="readers"):
                view_of(part)
            assert set(np.asarray(reader.receive(10))) == {number}


def test_copy_from_takes_a_tensor(backend):
    source, target = words(backend, range(4)), backend.tensor(4, np.int64)
    target.copy_from(source)
    source[1:].copy_from(source[:-1])
    assert (target.numpy().tolist(), source.numpy().tolist()) == ([0, 1, 2, 3], [0, 0, 1, 2])
    with pytest.raises(TypeError, match="int64"):
        source.copy_from(target)
    halves, same, quarters = (
        backend.tensor(ac.TensorInfo(1, np.uint8, scale=scale)) for scale in (0.5, 0.5, 0.25)
    )
    halves.copy_from([3.0])
    for each in (same, quarters):
        each.copy_from(halves)
        assert each.dequantize().tolist() == [3]


@pytest.mark.parametrize("allocator", ["memfd", "cl_mem"])
def test_ctrl_c_at_random_leaves_no_view_open_and_loses_no_write(allocator):
    program = f"""
        import random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        backend = ac.open_backend("opencl", {allocator!r})
        tensor, out = backend.tensor(64, np.uint32), backend.tensor(64, np.uint32)
        add, random = kernel(backend, "add"), random.Random(0)
        tensor.copy_from([0] * 64)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                for view_of in [np.asarray, np.from_dlpack] * 10_000:
                    view_of(tensor[1:])[0] += 1
                raise SystemExit("the interrupt was lost")
            except KeyboardInterrupt:
                pass
            add(64, tensor, out, 0)
            assert np.array_equal(out, tensor)
    """
    run_python(program)
