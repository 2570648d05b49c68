import mmap
import runpy
import time
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
from allocator_core.backends.opencl import mirror, queues, release_order, storage
from allocator_core.backends.opencl.mirror import MirroredStorage
from allocator_core.backends.opencl.storage import BufferStorage
from discrete import make_discrete
from support import KIB, MIB, Ledger, held, kernel, read, run_python, write

SIZE = 8 * KIB
WORDS = SIZE // 4


@pytest.fixture
def gpu(open_backend):
    return open_backend("opencl-aligned_malloc-discrete", profiling=True)


def moved(backend):
    return [(each.kind, each.nbytes) for each in backend.profile() if each.kind != "kernel"]


def round_trip(backend, value, size=SIZE):
    source, result = backend.allocate(size), backend.allocate(size)
    write(source, value)
    kernel(backend, "add")(size // 4, source, result, 1)
    return set(read(result))


@pytest.fixture
def pins(monkeypatch):
    """The size of each piece of host memory that gets pinned."""
    sizes = []

    def pin(context, host):
        sizes.append(len(host))
        return real(context, host)

    real = mirror.pin
    monkeypatch.setattr(mirror, "pin", pin)
    return sizes


def test_round_trip_moves_each_byte_once(gpu):
    assert round_trip(gpu, 4) == {5}
    assert moved(gpu) == [("upload", SIZE), ("download", SIZE)]
    assert gpu.stats().copied_bytes == 2 * SIZE


def test_discard_downloads_nothing(gpu):
    region = gpu.allocate(SIZE)
    kernel(gpu, "fill")(WORDS, region, 1)
    write(region, 2)
    assert set(read(region)) == {2}
    assert moved(gpu) == []


def test_nothing_goes_up_after_reading_or_comes_down_twice(gpu):
    source, result = gpu.allocate(SIZE), gpu.allocate(SIZE)
    kernel(gpu, "fill")(WORDS, source, 1)
    for _ in range(2):
        assert set(read(source)) == {1}
        kernel(gpu, "add")(WORDS, source, result, 1)
    assert moved(gpu) == [("download", SIZE)]


def test_only_the_mapped_range_moves(gpu):
    region = gpu.allocate(SIZE)
    kernel(gpu, "fill")(WORDS, region, 1)
    with region.subregion(1028, 12).map("rw") as part:
        part.view(np.uint32)[:] += 6
    assert moved(gpu) == [("download", 12)]
    kernel(gpu, "add")(WORDS, region, region, 1)
    assert moved(gpu) == [("upload", 12)]
    assert read(region).tolist() == [2] * 257 + [8] * 3 + [2] * (WORDS - 260)


def test_a_finished_frame_comes_down_while_later_ones_wait(gpu):
    add = kernel(gpu, "add")
    first, second = gpu.allocate(MIB), gpu.allocate(MIB)
    write(first, 1)
    write(second, 10)
    add(MIB // 4, first, first, 1)
    gpu.finish()
    with held(gpu.queue):
        add(MIB // 4, second, second, 1)
        pending = second.map("r", blocking=False)
        assert set(read(first)) == {2}
    with pending as array:
        assert set(array.view(np.uint32)) == {11}


def test_an_upload_goes_ahead_of_the_kernels_before_it(open_backend, monkeypatch):
    backend = open_backend("opencl-aligned_malloc-discrete")
    events, real = [], MirroredStorage.upload
    monkeypatch.setattr(MirroredStorage, "upload", lambda *a: events.append(real(*a)) or events[-1])
    add, region = kernel(backend, "add"), backend.allocate(MIB)
    write(region, 1)
    with held(backend.queue):
        add(MIB // 4, region, region, 1)
        events[0].wait()
    assert set(read(region)) == {2}


def test_a_small_round_trip_stays_on_one_queue_until_the_caller_has_it(open_backend, monkeypatch):
    used = []

    def watched(enqueue):
        return lambda queue, *rest: used.append(queue.int_ptr) or enqueue(queue, *rest)

    backend = open_backend("opencl-cl_mem")
    for name in ("_enqueue_read_buffer", "_enqueue_write_buffer"):
        monkeypatch.setattr(queues, name, watched(getattr(queues, name)))
    add, region, main = kernel(backend, "add"), backend.allocate(SIZE), backend._queues.main
    write(region, 1)
    add(WORDS, region, region, 0)
    for download_is_inline in (True, False):
        write(region, 1)
        used.clear()
        with held(main if download_is_inline else backend.queue):
            add(WORDS, region, region, 1)
            pending = region.map("r", blocking=False)
        with pending as array:
            assert set(array.view(np.uint32)) == {2}
        assert [queue == main.int_ptr for queue in used] == [True, download_is_inline]


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd", "cl_mem", Ledger])
def test_every_allocator_is_pinned_once(open_backend, pins, allocator):
    allocator = allocator if isinstance(allocator, str) else allocator()
    backend = open_backend("opencl--discrete", allocator)
    for value in range(3):
        assert round_trip(backend, value, MIB) == {value + 1}
    assert sum(pins) == backend.stats().reserved_bytes


def test_memory_that_stays_on_the_device_is_not_pinned(gpu, pins):
    region = gpu.allocate(4 * MIB)
    kernel(gpu, "fill")(MIB, region, 3)
    assert read(region.subregion(0, 4)).tolist() == [3]
    assert pins == []


def test_a_refusal_to_pin_only_slows_transfers(gpu, monkeypatch):
    monkeypatch.setattr(mirror, "pin", lambda context, _: cl.Buffer(context, 0, 0))
    assert round_trip(gpu, 1) == {2}


def test_new_pages_at_an_imported_address_are_the_ones_that_move(gpu, pins):
    add, pages = kernel(gpu, "add"), mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE)
    words = np.frombuffer(pages, np.uint32)
    for value in range(3):
        pages.madvise(mmap.MADV_DONTNEED)
        words[:] = value
        region = gpu.import_memory(words)
        add(words.size, region, region, 1)
        region.free()
        assert set(words) == {value + 1}
    assert pins == []


def test_a_full_device_raises_at_allocation(open_backend, monkeypatch):
    def refuse(*_, **__):
        raise cl.MemoryError("no room on the device")

    ledger = Ledger()
    backend = open_backend("opencl--discrete", ledger)
    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_migrate_mem_objects", refuse)
        with pytest.raises(ac.OutOfMemoryError, match="no room on the device"):
            backend.allocate(MIB)
    assert not ledger.live
    assert round_trip(backend, 1) == {2}


@pytest.mark.parametrize("transfer", ["upload", "download"])
@pytest.mark.parametrize("fault", ["left out", "not waited for"])
def test_the_stand_in_shows_a_faulty_transfer(open_backend, monkeypatch, transfer, fault):
    backend = open_backend("opencl-aligned_malloc-discrete", profiling=True)
    if fault != "left out" and not backend.device.type & cl.device_type.CPU:
        pytest.skip("only a CPU's transfers are held back")
    assert round_trip(backend, 1) == {2}
    make_discrete(monkeypatch, delay=0.2)
    real = getattr(MirroredStorage, transfer)

    def faulty(*arguments):
        if fault != "left out":
            real(*arguments)

    monkeypatch.setattr(MirroredStorage, transfer, faulty)
    assert round_trip(backend, 7) != {8}
    backend.profile()  # waits for the stray transfer


def test_the_streaming_example_gives_every_frame_in_order(gpu):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/stream_frames.py"))
    corners = []
    for result in example["stream"](gpu, example["grey_frame"], 7):
        with result as pixels:
            corners.append((pixels[0, 0, 0], pixels[-1, -1, -1]))
    assert corners == [(255 - number,) * 2 for number in range(7)]
    assert gpu.stats().copied_bytes == 7 * 2 * 1080 * 1920 * 3


def test_overlapping_views_are_bounded_and_go_newest_first(open_backend, monkeypatch):
    monkeypatch.setattr(release_order, "matters", lambda _: True)
    alive, out_of_turn, real = [], [], BufferStorage.make_view

    class Tag:
        def __init__(self):
            alive.append(id(self))

        def __del__(self):
            if alive[-1] != id(self):
                out_of_turn.append(id(self))
            alive.remove(id(self))

    def tagged(*arguments):
        view = real(*arguments)
        vars(view)["tag"] = Tag()
        return view

    monkeypatch.setattr(BufferStorage, "make_view", tagged)
    monkeypatch.setattr(storage, "_VIEWS_KEPT", 8)
    backend = open_backend("opencl-cl_mem")
    add, region = kernel(backend, "add"), backend.allocate(SIZE)
    write(region, 0)
    most = 0
    for words in range(1, 60):
        add(1, region.subregion(0, 8 * words), region.subregion(0, 8 * words + 4), 1)
        assert read(region)[0] == words
        most = max(most, len(alive))
    backend.close()
    assert 8 <= most < 24
    assert (alive, out_of_turn) == ([], [])


def test_views_wait_for_a_newer_one_that_an_export_still_holds(open_backend):
    backend = open_backend("opencl")
    root = cl.Buffer(backend.context, cl.mem_flags.READ_WRITE, 4096)
    buffers = [root, *(root.get_sub_region(0, size) for size in (1024, 2048, 4096))]
    export = cl.Buffer.from_int_ptr(buffers[2].int_ptr)
    release_order.release(buffers, order_matters=True)
    assert [buffer.size for buffer in buffers[1:]] == [1024, 2048]
    del export
    deadline = time.monotonic() + 20
    while buffers and time.monotonic() < deadline:
        time.sleep(0.001)
    assert not buffers


def test_an_overlapping_export_may_be_the_last_holder_after_close():
    run_python("""
        import pyopencl as cl
        for _ in range(10):
            with ac.open_backend("opencl") as backend:
                region, fill = backend.allocate(16384), kernel(backend, "fill")
                for size in (16384, 1024, 8192, 64):
                    fill(size // 4, region.subregion(0, size), 1)
                buffer = region.subregion(512, 4096).cl_buffer(backend.queue)
                cl.enqueue_fill_buffer(backend.queue, buffer, np.uint32(2), 0, 4096)
            del buffer
            assert backend.stats().reserved_bytes == 0
    """)
