"""How long imported memory is held, when it is wrapped again, and imports that overlap."""

import gc
import mmap
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator_core as ac
from support import (
    PAGE,
    held,
    kernel,
    open_descriptors,
    placed,
    read,
    run_python,
    sealed_memfd,
    soon,
    words_of,
    write,
)

DmaBuf = ac.MemorySource.DmaBuf


@pytest.fixture
def wrapped(backend, monkeypatch):
    """The size of each piece of memory that the backend has wrapped."""
    sizes, wrap_import = [], backend.wrap_import

    def record(memory, obstacle):
        sizes.append(memory.size)
        return wrap_import(memory, obstacle)

    monkeypatch.setattr(backend, "wrap_import", record)
    return sizes


def test_camera_loop_wraps_each_buffer_once(backend, wrapped):
    add, out = kernel(backend, "add"), backend.allocate(256)
    arrays = [placed(64), placed(64, 16)]
    with sealed_memfd([0] * 128) as descriptor:
        for frame in range(5):
            os.pwrite(descriptor, np.full(128, frame, np.uint32), 0)
            for words in arrays:
                words[:] = frame
            planes = [(descriptor, DmaBuf, 0), (descriptor, DmaBuf, 256)]
            for memory, source, offset in [*planes, *((words, None, 0) for words in arrays)]:
                add((64,), backend.import_memory(memory, source, offset=offset, size=256), out, 1)
                assert (read(out) == frame + 1).all()
    assert wrapped == [512, 256, 256]


def test_recycled_descriptor_number_is_new_memory(backend):
    for value in range(3):
        with sealed_memfd([value] * 16) as descriptor:
            assert (read(backend.import_memory(descriptor, DmaBuf)) == value).all()


def test_recycled_address_is_new_memory(backend):
    add, out = kernel(backend, "add"), backend.allocate(4096)
    for value in range(4):
        with mmap.mmap(-1, 4096) as pages:
            pages[:] = np.full(1024, value, np.uint32).tobytes()
            add((1024,), backend.import_memory(pages), out, 0)
            assert (read(out) == value).all()


def test_memfd_that_grew_is_seen_whole(backend):
    with sealed_memfd([1] * 1024) as descriptor:
        before = backend.import_memory(descriptor, DmaBuf)
        os.ftruncate(descriptor, 8192)
        after = backend.import_memory(descriptor, DmaBuf)
    assert (before.size, after.size) == (4096, 8192)
    with before.map(), pytest.raises(ac.MappingError):
        after.map("r")


@pytest.mark.parametrize("empty", ["trim", "close"])
def test_cache_is_bounded_and_can_be_emptied(backend, empty):
    gc.collect()  # An earlier test's context may hold a driver's descriptors.
    before = open_descriptors()
    for _ in range(200):
        with sealed_memfd([0]) as descriptor:
            backend.import_memory(descriptor, DmaBuf)
    assert before < open_descriptors() <= before + 65
    getattr(backend, empty)()
    assert open_descriptors() == before


def test_full_descriptor_table_empties_the_cache_before_it_raises():
    run_python("""
        import resource, pytest
        backend = ac.open_backend("host")
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        def import_one():
            with sealed_memfd([0]) as descriptor:
                return backend.import_memory(descriptor, ac.MemorySource.DmaBuf)
        for _ in range(100):
            import_one()
        kept = []
        with pytest.raises(ac.OutOfMemoryError, match="open files"):
            while True:
                kept.append(import_one())
        assert len(kept) > 20
    """)


def test_buffer_is_held_exactly_as_long_as_something_uses_it(backend):
    memory = bytearray(4096)
    part = backend.import_memory(memory).subregion(0, 64)
    with part.map() as view:
        pass
    part.free()
    with pytest.raises(BufferError):
        memory.clear()
    del view
    memory.clear()


@pytest.mark.parametrize("view", [np.asarray, memoryview, np.lib.stride_tricks.as_strided])
def test_array_does_not_let_its_pages_be_closed_under_a_region(backend, view):
    pages = mmap.mmap(-1, 4096)
    region = backend.import_memory(view(np.ndarray(4096, np.uint8, pages)))
    with pytest.raises(BufferError):
        pages.close()
    del region
    pages.close()


def test_close_lets_go_of_buffers_but_not_from_under_a_view(backend):
    plain, viewed = bytearray(64), bytearray(b"\7" * 64)
    regions = [backend.import_memory(plain), backend.import_memory(viewed)]
    view = regions[1].map().array
    backend.close()
    plain.clear()
    with pytest.raises(BufferError):
        viewed.clear()
    assert (view == 7).all()
    del view
    viewed.clear()


def test_queued_kernel_keeps_a_dropped_array(opencl):
    fill, words = kernel(opencl, "fill"), placed(1024)
    alive = weakref.ref(words)
    with held(opencl.queue):
        fill((1024,), opencl.import_memory(words), 1)
        del words
        opencl.stats()
        gc.collect()
        assert alive() is not None
    opencl.finish()
    assert alive() is None


@pytest.mark.parametrize("ending", ["free", "finish", "trim", "close"])
def test_staged_writes_outlive_their_region(opencl, ending):
    fill, words = kernel(opencl, "fill"), placed(1024, 4)
    region = opencl.import_memory(words)
    with held(opencl.queue) as let_go:
        fill((1024,), region, 3)
        soon(let_go)
        if ending == "free":
            region.free()
        else:
            del region
            getattr(opencl, ending)()
        assert (words == 3).all()


def test_overlapping_imports_conflict_by_byte_range(backend):
    words, fill = placed(512), kernel(backend, "fill")
    left, right = backend.import_memory(words[:256]), backend.import_memory(words[128:384])
    again, apart = backend.import_memory(words[:256]), backend.import_memory(words[384:])
    with left.map():
        for other in right, again:
            with pytest.raises(ac.MappingError, match="mapped"):
                other.map("r")
            with pytest.raises(ac.MappingError, match="mapped"):
                fill((1,), other, 1)
        write(apart, 1)
        write(right.subregion(512, 512), 1)


def test_map_waits_for_a_kernel_on_an_overlapping_import(opencl):
    words, fill = placed(512), kernel(opencl, "fill")
    left = opencl.import_memory(words[:256])
    with held(opencl.queue) as let_go:
        fill((256,), left, 3)
        right = opencl.import_memory(words[128:384])
        soon(let_go)
        assert read(right).tolist() == [3] * 128 + [0] * 128
    # OpenCL leaves commands on two buffers with overlapping host memory undefined.
    assert not right.zero_copy


@pytest.mark.unified_memory
def test_require_zero_copy_waits_out_a_dropped_overlapping_import(open_backend):
    backend, words = open_backend("opencl", require_zero_copy=True), placed(512)
    fill = kernel(backend, "fill")
    with held(backend.queue) as let_go:
        fill((256,), backend.import_memory(words[:256]), 3)
        soon(let_go)
        right = backend.import_memory(words[128:])
    assert right.zero_copy
    with pytest.raises(ac.MemoryImportError, match="overlaps another import"):
        backend.import_memory(words[:256])


def test_exit_with_kernels_queued_on_dropped_imports():
    run_python("""
        backend = ac.open_backend("opencl")
        add = kernel(backend, "add")
        for past_page in (0, 4) * 4:
            region = backend.import_memory(placed(MIB, past_page))
            add((MIB,), region, region, 1)
    """)


def test_overlapping_imports_cannot_both_be_written_by_one_kernel(opencl):
    words = placed(512)
    two = opencl.kernel("kernel void two(global uint *a, global uint *b) { *b = 1; }", "two")
    left, right = opencl.import_memory(words[:256]), opencl.import_memory(words[128:384])
    with pytest.raises(ac.MappingError, match="overlapping"):
        two((1,), right, left)


def test_random_windows_agree_with_numpy(backend):
    chance, add = random.Random(3), kernel(backend, "add")
    words, expected, windows = placed(1024), np.zeros(1024, np.uint32), {}
    for step in range(300):
        start = chance.randrange(0, 1000, chance.choice([1, 32]))
        window = slice(start, start + chance.randint(1, 300))
        windows[chance.randrange(6)] = backend.import_memory(words[window]), window
        region, window = chance.choice(list(windows.values()))
        if chance.random() < 0.7:
            add((region.size // 4,), region, region, step)
            expected[window] += step
        else:
            assert (read(region) == expected[window]).all()
    backend.finish()
    assert (words == expected).all()


def test_backends_own_mapped_array_is_its_region(backend):
    region, fill = backend.allocate(1024), kernel(backend, "fill")
    with region.map() as data:
        data[:] = 0
        half = backend.import_memory(data[512:])
        with pytest.raises(ac.MappingError, match="mapped"):
            fill((128,), half, 1)
    fill((128,), half, 1)
    assert read(region).tolist() == [0] * 128 + [1] * 128
    with pytest.raises(ac.MemoryImportError, match="backend's own"):
        backend.import_memory(data)


@pytest.mark.parametrize(
    "setup", ["opencl-aligned_malloc", "opencl-aligned_malloc-mapped", "host-aligned_malloc"]
)
@pytest.mark.unified_memory
def test_array_from_use_for_numpy_is_used_in_place(backend):
    with ac.use_for_numpy(backend):
        arrays = [np.zeros(1024, np.uint32) for _ in range(2)]
    kernel(backend, "fill")((512,), backend.import_memory(arrays[1][512:]), 1)
    assert (read(backend.import_memory(arrays[1])) == np.arange(1024) // 512).all()
    assert not arrays[0].any()
    assert backend.stats().copied_bytes == 0
    region = backend.import_memory(arrays.pop())
    backend.close()
    arrays.clear()
    assert (backend.stats().reserved_bytes, region.imported) == (0, True)


def test_forked_child_leaves_its_parents_imports_alone():
    run_python("""
        backend, words = ac.open_backend("host"), placed(16)
        with sealed_memfd([1] * 16) as descriptor:
            region = backend.import_memory(descriptor, ac.MemorySource.DmaBuf)
        if os.fork() == 0:
            kernel(backend, "add")((16,), region, backend.import_memory(words), 1)
            backend.close()
            os._exit(0)
        assert os.wait()[1] == 0
        assert (read(region) == 1).all() and (words == 2).all()
    """)


def test_threads_import_the_same_frames(backend):
    add = kernel(backend, "add")

    def work(_):
        out = backend.allocate(256)
        for step in range(150):
            memory = (descriptor, DmaBuf) if step % 3 else (words[step % 2 :],)
            add((64,), backend.import_memory(*memory, size=256), out, step)
            assert (read(out) == step + 1).all()
            if step % 40 == 0:
                backend.trim()

    words = placed(128)
    words[:] = 1
    with sealed_memfd(words) as descriptor, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_array_on_an_imported_descriptor_is_refused_once_unmapped(backend):
    with sealed_memfd([0]) as descriptor, backend.import_memory(descriptor, DmaBuf).map() as data:
        assert backend.can_import(data)
    assert not backend.can_import(data)


def test_backends_own_descriptor_is_its_region(open_backend, backend_name):
    backend = open_backend(backend_name, "memfd")
    region = backend.allocate(1000)
    again = backend.import_memory(region.fileno(), DmaBuf)
    with open(f"/proc/self/fd/{region.fileno()}", "rb") as reopened:
        read_only = backend.import_memory(reopened.fileno(), DmaBuf, size=1000)
    kernel(backend, "fill")((250,), region, 4)
    for other in read_only, again:
        assert read(other).tolist() == [4] * 250
        with region.map(), pytest.raises(ac.MappingError):
            other.map("r")


def test_descriptor_of_a_freed_region_waits_for_its_kernel(open_backend):
    backend = open_backend("opencl-memfd")
    region, fill = backend.allocate(PAGE), kernel(backend, "fill")
    descriptor = os.dup(region.fileno())
    with held(backend.queue) as let_go:
        fill((PAGE // 4,), region, 4)
        region.free()
        again = backend.import_memory(descriptor, DmaBuf)
        soon(let_go)
        assert (read(again) == 4).all()
    assert (words_of(descriptor) == 4).all()
    os.close(descriptor)


def test_backends_own_cl_buffer_is_its_region(opencl):
    region = opencl.allocate(1024)
    write(region, 0)
    half = opencl.import_memory(region.subregion(512, 512).cl_buffer(opencl.queue))
    kernel(opencl, "fill")((128,), half, 1)
    assert read(region).tolist() == [0] * 128 + [1] * 128
    with region.map(), pytest.raises(ac.MappingError):
        half.map("r")


@pytest.mark.parametrize("use", ["map", "launch"])
@pytest.mark.parametrize("own_queue", [False, True])
@pytest.mark.unified_memory
def test_overlapping_import_waits_for_the_owners_commands(open_backend, use, own_queue):
    import pyopencl as cl

    backend, words = open_backend("opencl"), placed(512)
    queue = cl.CommandQueue(backend.context) if own_queue else backend.queue
    add, out = kernel(backend, "add"), backend.allocate(1024)
    left, right = backend.import_memory(words[:256]), backend.import_memory(words[128:384])
    buffer = left.cl_buffer(queue)
    add(256, out, out, 0)
    backend.finish()
    with held(queue) as let_go:
        cl.enqueue_fill_buffer(queue, buffer, np.uint32(3), 0, 1024)
        soon(let_go)
        if use == "launch":
            add(256, right, out, 0)
        assert read(out if use == "launch" else right).tolist() == [3] * 128 + [0] * 128


def test_each_of_many_mapped_arrays_is_its_own_region_only_while_mapped(open_backend):
    backend = open_backend("host")
    regions, arrays = [backend.allocate(256) for _ in range(40)], []
    for region in regions:
        arrays.append(region.map().array[:])
        for array in arrays:
            with pytest.raises(ac.MappingError, match="mapped 'rw'"):
                backend.import_memory(array).map()
    for region in regions[::2]:
        region.unmap()
    assert [backend.can_import(array) for array in arrays] == [False, True] * 20


def test_a_map_by_a_finaliser_during_an_import_leaves_no_trace():
    run_python("""
        import itertools
        for step in range(12):
            with ac.open_backend("host") as backend:
                first, second, late = backend.allocate(256), backend.allocate(256), []
                array, collections = first.map().array, itertools.count()
                backend.import_memory(bytearray(8))
                def finaliser(phase, details):
                    if phase == "stop":
                        late.append([[] for _ in range(100)])  # so the next object collects too
                        if next(collections) == step:
                            late.insert(0, second.map().array[:])
                gc.callbacks.append(finaliser)
                gc.set_threshold(1)
                backend.import_memory(array)
                gc.set_threshold(700)
                gc.callbacks.remove(finaliser)
                if late and isinstance(late[0], np.ndarray):
                    second.unmap()
                    assert not backend.can_import(late[0]), step
    """)
