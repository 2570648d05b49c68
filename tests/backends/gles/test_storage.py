import mmap

import numpy as np
import pytest

import allocator_core as ac
from support import MIB, Ledger, kernel, read, run_python, write


def round_trip(backend):
    source, result = backend.allocate(4096), backend.allocate(4096)
    write(source, 1)
    kernel(backend, "add")(1024, source, result, 2)
    assert (set(read(source)), set(read(result))) == ({1}, {3})
    return result.zero_copy, backend.stats().copied_bytes


def test_gls_own_buffers_copy_nothing(open_backend):
    assert round_trip(open_backend("gles", require_zero_copy=True)) == (True, 0)


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd"])
def test_a_plugins_memory_is_staged_once_each_way(open_backend, allocator):
    assert round_trip(open_backend("gles", allocator)) == (False, 8192)
    with pytest.raises(ac.MappingError, match="require_zero_copy"):
        round_trip(open_backend("gles", allocator, require_zero_copy=True))


def test_a_driver_without_lasting_mappings_is_staged(open_backend, monkeypatch):
    monkeypatch.setattr("allocator_core.backends.gles.context.words", lambda text: [])
    assert round_trip(open_backend("gles")) == (False, 8192)


def test_a_mapping_that_no_binding_can_align_is_staged(open_backend, monkeypatch):
    from allocator_core.backends.gles import storage

    backend, real = open_backend("gles"), storage._map
    monkeypatch.setattr(storage, "_map", lambda *call: real(*call) + 1)
    assert round_trip(backend) == (False, 8192)


@pytest.mark.parametrize(
    ("allocator", "cause"),
    [
        ("cl_mem", "needs the opencl backend"),
        (Ledger(ac.MemorySource.Gralloc), "Gralloc"),
        (Ledger(ac.MemorySource.DmaBufProtected), "(?i)protected"),
    ],
)
def test_device_only_memory_is_refused(allocator, cause):
    with pytest.raises(ac.BackendUnavailableError, match=cause):
        ac.open_backend("gles", allocator)


def test_a_non_blocking_map_waits_only_for_its_array(busy_device, gles):
    region = gles.allocate(4096)
    with busy_device():
        kernel(gles, "fill")(1024, region, 6)
        mapping = region.map("r", blocking=False)
    assert set(mapping.array.view("u4")) == {6}


def test_an_abandoned_download_neither_waits_nor_lands_on_the_next_owner(busy_device, gles):
    fill, region = kernel(gles, "fill"), gles.allocate(4096)
    with busy_device():
        fill(1024, region, 6)
        region.map("r", blocking=False)
        region.unmap()
    assert set(read(region)) == {6}
    with busy_device():
        fill(1024, region, 7)
        region.map("r", blocking=False)
        region.free()
        successor = gles.allocate(4096)
    write(successor, 8)
    gles.finish()
    assert set(read(successor)) == {8}


def test_a_descriptor_sees_each_launch_and_each_launch_sees_it(busy_device, open_backend):
    backend = open_backend("gles-memfd")
    region, add = backend.allocate(4096), kernel(backend, "add")
    with mmap.mmap(region.fileno(), 4096) as outside:
        outside[:] = np.full(1024, 10, "u4").tobytes()
        with busy_device():
            for _ in range(3):
                add(1024, region, region, 1)
        backend.finish()
        assert set(np.frombuffer(outside[:], "u4")) == {13}


def test_gl_out_of_memory_comes_at_allocation_and_spoils_nothing():
    output = run_python(f"""
        import resource
        backend = ac.open_backend("gles")
        fill, kept = kernel(backend, "fill"), backend.allocate(64)
        fill(16, kept, 1)
        backend.finish()
        used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + {128 * MIB}, -1))
        try:
            backend.allocate({512 * MIB})
        except ac.OutOfMemoryError as error:
            print(error)
        kernel(backend, "add")(16, kept, kept, 1)
        assert set(read(kept)) == {{2}}
    """)
    assert "GL_OUT_OF_MEMORY" in output


@pytest.mark.parametrize("size", [4, 4100, MIB + 4, 5 * MIB])
def test_any_part_of_a_large_buffer_is_staged_alone(open_backend, size):
    gles = open_backend("gles", "aligned_malloc")
    whole = gles.allocate(6 * MIB)
    write(whole, 1)
    source, result = gles.allocate(size), whole.subregion(8192, size)
    words = np.arange(size // 4, dtype="u4")
    with source.map("discard") as array:
        array.view("u4")[:] = words
    kernel(gles, "add")(len(words), source, result, 2)
    assert np.array_equal(read(result), words + 2)
    assert np.count_nonzero(read(whole) != 1) == len(words)


def test_options_with_no_allocator_go_to_the_one_that_other_backends_take(open_backend):
    backend = open_backend("gles", allocator_options={"huge_pages": False})
    assert backend.allocator_name == "aligned_malloc"
