"""A caller's buffer behaves as a plain one, and its slices and maps keep the memory."""

import gc

import numpy as np
import pyopencl as cl
import pytest
from pyopencl import enqueue_map_buffer

import allocator_core as ac
from allocator_core.backends.opencl import exports, storage
from allocator_core.backends.opencl.queue_watch import is_marked_released
from support import eventually, held, kernel, read, run_python, write

pytestmark = pytest.mark.guest
SIZE = 16384


def words(queue, buffer):
    result = np.empty(buffer.size // 4, np.uint32)
    cl.enqueue_copy(queue, result, buffer)
    return result


@pytest.fixture
def counted(opencl):
    """The buffer of a region, which isn't its slab's first, of words that count from 0."""
    opencl.allocate(4 * SIZE)
    _first, region = opencl.allocate(SIZE), opencl.allocate(SIZE)
    write(region, np.arange(SIZE // 4))
    return [region.cl_buffer(opencl.queue)]


@pytest.mark.parametrize(
    "cut",
    [
        lambda buffer: buffer[8192:8200],
        lambda buffer: buffer[-8192:-8184],
        lambda buffer: buffer[4096:][4096:4104],
        lambda buffer: buffer.get_sub_region(8192, 8),
        lambda buffer: buffer.get_sub_region(size=8, origin=8192, flags=cl.mem_flags.READ_ONLY),
    ],
)
def test_a_slice_has_the_right_bytes_and_keeps_them(opencl, counted, cut):
    part = cut(counted.pop())
    for heir in [opencl.allocate(SIZE) for _ in range(3)]:
        write(heir, 9)
    assert words(opencl.queue, part).tolist() == [2048, 2049]
    del part, heir
    assert opencl.stats().live_regions == 0


def test_a_write_to_a_slice_shows_in_the_region(opencl):
    region = opencl.allocate(SIZE)
    write(region, 0)
    part = region.cl_buffer(opencl.queue)[4096:8192]
    cl.enqueue_fill_buffer(opencl.queue, part, np.uint32(1), 0, part.size)
    assert read(region).tolist() == [0] * 1024 + [1] * 1024 + [0] * 2048


def test_a_slice_is_imported_at_its_own_offset(opencl, counted):
    assert read(opencl.import_memory(counted[0][4096:][4096:4104])).tolist() == [2048, 2049]


@pytest.mark.parametrize(
    "cut",
    [
        lambda buffer: buffer[::2],
        lambda buffer: buffer[64:64],
        lambda buffer: buffer[3],
        lambda buffer: buffer.get_sub_region(0, 0),
        lambda buffer: buffer.get_sub_region(4096, SIZE),
        lambda buffer: buffer.get_sub_region(-4096, 8),
    ],
)
def test_a_bad_slice_fails_as_on_a_plain_buffer(open_backend, cut):
    backend = open_backend("opencl")
    expected = ValueError  # where the driver checks no bounds, as NVIDIA's
    try:
        cut(cl.Buffer(backend.context, cl.mem_flags.READ_WRITE, SIZE))
    except (cl.Error, TypeError) as error:
        expected = type(error)
    with pytest.raises(expected):
        cut(backend.allocate(4 * SIZE).subregion(SIZE, SIZE).cl_buffer(backend.queue))


def test_a_slice_past_the_end_is_refused_where_the_driver_allows_it(open_backend, monkeypatch):
    backend = open_backend("opencl")
    buffer = backend.allocate(4 * SIZE).subregion(0, SIZE).cl_buffer(backend.queue)
    monkeypatch.setattr(cl.Buffer, "get_sub_region", lambda *_: None)
    with pytest.raises(ValueError, match="exceed"):
        buffer.get_sub_region(4096, SIZE)


@pytest.mark.parametrize("start", [0, 4096])
def test_a_callers_map_keeps_the_memory(opencl, counted, start):
    buffer = counted.pop()[start:] if start else counted.pop()
    mapped, _ = enqueue_map_buffer(
        opencl.queue, buf=buffer, flags=cl.map_flags.READ, offset=0, shape=2, dtype=np.uint32
    )
    del buffer
    for heir in [opencl.allocate(SIZE) for _ in range(3)]:
        write(heir, 9)
    assert mapped.tolist() == [start // 4, start // 4 + 1]
    del mapped, heir
    opencl.finish()
    assert opencl.stats().live_regions == 0


def first_words(queue, buffer, **options):
    return enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, 2, np.uint32, **options)[0]


def overwrite_free_memory(backend):
    for heir in [backend.allocate(SIZE) for _ in range(3)]:
        kernel(backend, "fill")(SIZE // 4, heir, 9)


def test_a_map_that_has_not_run_yet_keeps_the_memory(opencl, counted):
    with held(opencl.queue):
        mapped = first_words(opencl.queue, counted.pop(), is_blocking=False)
        overwrite_free_memory(opencl)
    opencl.finish()
    assert mapped.tolist() == [0, 1]
    assert opencl.stats().live_regions == 1


@pytest.mark.parametrize("released", [(), (0,), (1,), (0, 1)])
def test_a_map_keeps_the_memory_whichever_wrappers_were_released(opencl, counted, released):
    whole = counted.pop()
    twins = [whole[:8], whole[:8]]
    mapped = first_words(opencl.queue, twins[0])
    for index in released:
        cl.MemoryObject.release(twins[index])
    del whole, twins
    overwrite_free_memory(opencl)
    opencl.finish()
    assert mapped.tolist() == [0, 1]
    assert opencl.stats().live_regions == 1


def test_a_map_is_seen_whatever_else_has_held_its_class():
    """On a driver with no map count, as rusticl, the class's reference count has a say."""
    run_python("""
        import pyopencl as cl
        cl.Buffer.map_count = 0
        holder = [cl.MemoryMap]
        backend = ac.open_backend("opencl")
        buffer = backend.allocate(4096).cl_buffer(backend.queue)
        holder.clear()
        mapped = cl.enqueue_map_buffer(backend.queue, buffer, cl.map_flags.READ, 0, 2, "u4")[0]
        del buffer
        assert backend.stats().live_regions == 1
    """)


def test_with_no_map_a_buffer_under_a_command_goes_back_at_once():
    run_python("""
        import pyopencl as cl, pyopencl.array, pyopencl.tools
        cl.Buffer.map_count = 0
        backend = ac.open_backend("opencl")
        buffer = backend.allocate(4096).cl_buffer(backend.queue)
        gate = cl.UserEvent(backend.context)
        cl.enqueue_fill_buffer(backend.queue, buffer, np.uint32(1), 0, 4, wait_for=[gate])
        del buffer
        live = backend.stats().live_regions
        gate.set_status(0)
        assert live == 0
    """)


def test_a_dropped_maps_memory_goes_back_with_no_further_call(opencl, counted):
    mapped = first_words(opencl.queue, counted.pop())
    del mapped
    opencl.queue.finish()
    eventually(lambda: not opencl._pool.figures()["live_blocks"])


def test_exports_beside_a_lasting_map_do_not_pile_up(opencl):
    region = opencl.allocate(SIZE)
    _mapped = first_words(opencl.queue, region.cl_buffer(opencl.queue))
    for _ in range(50):
        region.cl_buffer(opencl.queue)
    assert len(opencl._exporter.mapped_exports._held) == 1


def test_a_buffer_of_a_closed_backend_serves_the_finalisers_in_its_cycle(open_backend):
    backend, seen = open_backend("opencl"), []

    class Reader:
        def __del__(self):
            seen.extend(words(backend.queue, self.buffer[:8]))

    region = backend.allocate(SIZE)
    write(region, 5)
    buffer, reader = region.cl_buffer(backend.queue), Reader()
    reader.buffer, reader.cycle = buffer, reader
    backend.close()
    del buffer, reader
    gc.collect()
    assert seen == [5, 5]


def test_pyopencls_buffer_class_is_left_as_it_was():
    run_python("""
        import ctypes, pyopencl as cl
        def look():
            get_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)
            destructor = get_slot(("PyType_GetSlot", ctypes.pythonapi))(cl.Buffer, 52)
            call_slot = ctypes.string_at(id(cl.enqueue_map_buffer) + 24, 8)
            return destructor, call_slot, dict(vars(cl.Buffer))
        before = look()
        backend = ac.open_backend("opencl")
        assert backend.allocate(256).cl_buffer(backend.queue)[:128].size == 128
        assert look() == before
    """)


def test_a_buffer_class_that_cannot_be_assigned_is_refused(open_backend, monkeypatch):
    monkeypatch.setattr(exports, "PooledBuffer", type("Wider", (cl.Buffer,), {"__slots__": ["a"]}))
    backend = open_backend("opencl")
    with pytest.raises(ac.AllocatorError, match="can't be made to keep"):
        backend.allocate(64).cl_buffer(backend.queue)


def test_views_stay_bounded_on_a_busy_queue_under_a_live_export(open_backend, monkeypatch):
    backend = open_backend("opencl")
    if backend._queues.release_order_matters:
        pytest.skip("this driver needs views to go newest first")
    made, real = [], storage.BufferStorage.make_view
    monkeypatch.setattr(storage, "_VIEWS_KEPT", 16)
    monkeypatch.setattr(
        storage.BufferStorage, "make_view", lambda *given: made.append(given[0]) or real(*given)
    )
    region, add = backend.allocate(SIZE), kernel(backend, "add")
    write(region, 0)
    made.clear()
    buffers = []
    with held(backend.queue):
        for size in range(4, 404, 4):
            part = region.subregion(0, size)
            add(1, part, part, 1)
            buffers.append(part.cl_buffer(backend.queue))
            assert len(made[0]._views) <= 16
    assert len(made) == 100
    assert read(region)[0] == words(backend.queue, buffers[0])[0] == 100


def test_a_buffer_that_was_released_before_any_backend_opened_is_refused(opencl):
    if opencl.queue.device.platform.name != "Portable Computing Language":
        pytest.skip("needs a released handle to look different, as PoCL's does")
    run_python("""
        import pyopencl as cl, pytest
        from allocator_core.backends.opencl.devices import choose_device
        queue = cl.CommandQueue(cl.Context([choose_device()]))
        buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 64) for _ in range(2)]
        backend = ac.open_backend("opencl", queue=queue)
        assert backend.can_import(buffers[0])
        buffers[1].release()
        vars(buffers[1]).clear()  # The mark, which an earlier release wouldn't have got.
        with pytest.raises(ac.MemoryImportError, match="released"):
            backend.import_memory(buffers[1])
    """)


def test_a_subclass_with_attribute_hooks_works_as_without_a_backend(opencl):
    class Sealed(cl.Buffer):
        def __getattr__(self, name):
            raise KeyError(name)

        def __setattr__(self, name, value):
            raise AttributeError("sealed")

    buffer = Sealed(opencl.context, cl.mem_flags.READ_WRITE, SIZE)
    assert buffer[:128].size == buffer.get_sub_region(0, 128).size == 128
    enqueue_map_buffer(opencl.queue, buffer, cl.map_flags.READ, 0, 4, np.uint8)[0].base.release()
    opencl.queue.finish()
    buffer.release()
    assert is_marked_released(buffer)
