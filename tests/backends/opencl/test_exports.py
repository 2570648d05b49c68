"""A caller's buffer behaves as a plain one, and its slices and maps keep the memory."""

import numpy as np
import pyopencl as cl
import pytest
from pyopencl import enqueue_map_buffer

from allocator_core.backends.opencl import storage
from allocator_core.backends.opencl.queue_watch import is_marked_released
from support import held, kernel, read, run_python, write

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
    monkeypatch.setattr("allocator_core.backends.opencl.exports._plain_sub_region", lambda *_: None)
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
    assert opencl.stats().live_regions == 0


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
    exports = []
    with held(backend.queue):
        for size in range(4, 404, 4):
            part = region.subregion(0, size)
            add(1, part, part, 1)
            exports.append(part.cl_buffer(backend.queue))
            assert len(made[0]._views) <= 16
    assert len(made) == 100
    assert read(region)[0] == words(backend.queue, exports[0])[0] == 100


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
