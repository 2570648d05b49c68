import mmap

import numpy as np
import pytest

import allocator_core as ac
from support import MIB, Ledger, kernel, read, run_python, write


@pytest.fixture
def unfinished(monkeypatch):
    """As on a busy GPU, a command is over only once somebody has waited for it."""
    from allocator_core.backends.gles.fences import Fence

    is_done, waits = Fence.is_done, []

    def only_when_waited_for(fence, nanoseconds=0):
        if nanoseconds:
            waits.append(fence)
        return bool(waits) and is_done(fence, nanoseconds) and made[fence] <= made[waits[-1]]

    made, create = {}, Fence.__init__

    def number(fence, display):
        create(fence, display)
        made[fence] = len(made)

    monkeypatch.setattr(Fence, "__init__", number)
    monkeypatch.setattr(Fence, "is_done", only_when_waited_for)
    return waits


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
    monkeypatch.setattr(
        storage, "_map", lambda *call: real(*call) + (call[3] == storage._LASTING_MAP)
    )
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


def test_a_non_blocking_map_waits_only_for_its_array(unfinished, gles):
    region = gles.allocate(4096)
    kernel(gles, "fill")(1024, region, 6)
    mapping = region.map("r", blocking=False)
    assert not unfinished
    assert set(mapping.array.view("u4")) == {6}
    assert unfinished


def test_an_abandoned_download_neither_waits_nor_lands_on_the_next_owner(unfinished, gles):
    fill, region = kernel(gles, "fill"), gles.allocate(4096)
    fill(1024, region, 6)
    region.map("r", blocking=False)
    region.unmap()
    assert not unfinished
    assert set(read(region)) == {6}
    fill(1024, region, 7)
    region.map("r", blocking=False)
    region.free()
    successor = gles.allocate(4096)
    write(successor, 8)
    gles.finish()
    assert set(read(successor)) == {8}


def test_a_descriptor_sees_each_launch_and_each_launch_sees_it(unfinished, open_backend):
    backend = open_backend("gles-memfd")
    region, add = backend.allocate(4096), kernel(backend, "add")
    with mmap.mmap(region.fileno(), 4096) as outside:
        outside[:] = np.full(1024, 10, "u4").tobytes()
        for _ in range(3):
            add(1024, region, region, 1)
        backend.finish()
        assert set(np.frombuffer(outside[:], "u4")) == {13}


@pytest.fixture
def reset(gles):
    """Stands in for the driver, which tells of a reset once, and signals every fence."""
    statuses = []
    gles._context._reset_status = lambda: statuses.pop() if statuses else 0
    return lambda: statuses.append(1)


def test_the_driver_is_asked_to_tell_of_resets(gles):
    from allocator_core.backends.gles.api import gl, integers

    if gles._context._reset_status is int:
        pytest.skip("this driver can't tell")
    strategy = integers(0)
    gles._context.run(gl.glGetIntegerv, gl.GL_RESET_NOTIFICATION_STRATEGY_KHR, strategy)
    assert strategy[0] == gl.GL_LOSE_CONTEXT_ON_RESET_KHR


def test_a_reset_during_a_kernel_gives_no_stale_data(unfinished, gles, reset):
    fill, earlier, region = kernel(gles, "fill"), gles.allocate(64), gles.allocate(64)
    fill(16, earlier, 1)
    gles.finish()
    fill(16, region, 2)
    reset()
    for call in (region.map, region.map, earlier.map, gles.finish, lambda: fill(16, region, 3)):
        with pytest.raises(ac.KernelError, match="GPU was reset"):
            call()


def test_a_reset_after_a_kernel_spoils_its_download(open_backend):
    backend = open_backend("gles", "aligned_malloc")
    region = backend.allocate(64)
    kernel(backend, "fill")(16, region, 1)
    backend.finish()
    backend._context._reset_status = lambda: 1
    with pytest.raises(ac.KernelError, match="GPU was reset"):
        read(region)


def test_gl_out_of_memory_comes_at_allocation_and_spoils_nothing():
    output = run_python(f"""
        import resource
        backend = ac.open_backend("gles")
        fill, kept = kernel(backend, "fill"), backend.allocate(64)
        fill(16, kept, 1)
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
