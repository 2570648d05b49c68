import ctypes
import mmap
import os
import re
import sys

import numpy as np
import pytest

import allocator_core as ac
from support import KIB, MIB, PAGE, Ledger, held, kernel, read, run_python, soon, write

POKE = {
    "host": """import ctypes
def poke(n, out, index): ctypes.memset(out.ctypes.data + 4 * index, 1, 4)""",
    "opencl": "kernel void poke(global uint *out, int index) { out[index] = 0x01010101; }",
}


@pytest.fixture
def backend(open_backend, setup):
    return open_backend(setup, debug=True)


def allocate(backend, size, alignment=0):
    """A region, and a pattern for the words that name this line."""
    region, line = backend.allocate(size, alignment), sys._getframe().f_lineno
    return region, re.escape(f"allocated at {__file__}:{line} in allocate")


def overrun(region, index):
    with region.map():
        ctypes.memset(region.address + index, 0, 1)


def poke(backend):
    if backend.name not in POKE:
        # A driver may drop a shader's stray writes, so this stands in: a copy on the device.
        def copy(_, region, index):
            def command(views):
                return backend.copy_between_views((views[0], 4 * index), (views[1], 0), 4, None)

            write(ones := backend.allocate(4), 0x01010101)
            backend.submit(command, [region, ones], [True, False])

        return copy
    return backend.kernel(POKE[backend.name], "poke")


@pytest.mark.parametrize("size", [0, 1001, MIB])
@pytest.mark.parametrize("alignment", [0, 64 * KIB])
def test_a_correct_program_sees_no_difference(backend, size, alignment):
    words = size // 4
    for value in (1, 2):
        region = backend.allocate(size, alignment)
        assert backend.stats().live_bytes == size
        with region.map("discard") as array:
            array[:] = 0
            assert region.address % max(alignment, backend.alignment) == 0
        if words:
            part = region.subregion(0, 4 * words) if backend.name == "host" else region
            kernel(backend, "add")((words,), part, part, value)
            del part
        with region.map("r") as array:
            assert (array[: 4 * words].view("u4") == value).all()
        del array, region
    backend.finish()
    backend.trim()
    assert backend.stats().reserved_bytes == 0


def test_guards_count_as_no_copies(backend):
    backend.allocate(KIB).free()
    backend.finish()
    assert backend.stats().copied_bytes == 0


@pytest.mark.parametrize(
    ("index", "place"), [(100, "past its end"), (4195, "past its end"), (-1, "before its start")]
)
def test_an_overrun_by_the_host_is_reported_once_at_the_next_map(backend, index, place):
    region, line = allocate(backend, 100)
    overrun(region, index)
    fault = f"the host.* wrote to bytes {index} to {index + 1} of a region of 100 bytes, {place}"
    with pytest.raises(ac.MemoryCorruptionError, match=f"{fault}.*{line}"):
        region.map()
    write(region, 1)
    backend.finish()


@pytest.mark.parametrize(("index", "place"), [(25, "past its end"), (-2, "before its start")])
@pytest.mark.parametrize("wait", ["map", "finish", "close"])
def test_an_overrun_by_a_kernel_is_reported_at_the_next_wait(backend, index, place, wait):
    region, line = allocate(backend, 100)
    poke(backend)((1,), region, index)
    fault = f"a kernel wrote to bytes {4 * index} to {4 * index + 4} .* {place}"
    with pytest.raises(ac.MemoryCorruptionError, match=f"{fault}.*{line}"):
        getattr(region if wait == "map" else backend, wait)()
    backend.close()
    assert backend.stats().reserved_bytes == 0


def test_an_overrun_of_a_dropped_region_is_raised_by_the_next_call(open_backend):
    backend = open_backend("host", debug=True)
    region, line = allocate(backend, 100)
    overrun(region, 100)
    del region
    with pytest.raises(ac.MemoryCorruptionError, match=line):
        backend.allocate(1)
    assert backend.stats().live_bytes == 0
    backend.allocate(1)


def test_an_overrun_of_a_numpy_array_waits_for_the_backends_own_call(open_backend):
    backend = open_backend("host", debug=True)
    with ac.use_for_numpy(backend):
        array, line = np.zeros(100, np.uint8), sys._getframe().f_lineno
        np.lib.stride_tricks.as_strided(array, (101,))[100] = 1
        del array
        assert np.ones(100).sum() == 100
    with pytest.raises(ac.MemoryCorruptionError, match=f"100 to 101.*test_guards.py:{line} "):
        backend.finish()


def test_a_region_dropped_under_a_kernel_is_checked_after_it(open_backend):
    backend = open_backend("opencl", debug=True)
    region, line = allocate(backend, 100)
    launch = poke(backend)
    with held(backend.queue):
        launch((1,), region, 25)
        del region
        backend.allocate(100)
    with pytest.raises(ac.MemoryCorruptionError, match=line):
        backend.finish()


def test_an_overrun_by_the_callers_own_kernel_is_reported(open_backend):
    import pyopencl as cl

    backend = open_backend("opencl-cl_mem", debug=True)
    region, line = allocate(backend, 100)
    queue = cl.CommandQueue(backend.context)
    program = cl.Program(backend.context, POKE["opencl"]).build()
    program.poke(queue, (1,), None, region.cl_buffer(queue), np.int32(30))
    del region
    with pytest.raises(ac.MemoryCorruptionError, match=f"a kernel.*{line}"):
        backend.finish()


def test_freed_memory_is_poisoned_and_a_write_to_it_is_reported(backend):
    region, line = allocate(backend, 100)
    with region.map():
        address = region.address
    del region
    backend.finish()
    assert ctypes.string_at(address, 100) == b"\xdd" * 100
    ctypes.memset(address + 10, 0, 5)
    with pytest.raises(ac.MemoryCorruptionError, match=f"10 to 15 .* after it was freed.*{line}"):
        backend.finish()


@pytest.mark.parametrize("setup", ["opencl-aligned_malloc", "opencl-cl_mem"])
def test_a_kernels_write_after_free_is_reported(backend):
    import pyopencl as cl

    region, line = allocate(backend, 128)
    stale = cl.Buffer.from_int_ptr(region.cl_buffer(backend.queue).int_ptr)
    del region
    backend.finish()
    cl.enqueue_fill_buffer(backend.queue, stale, np.uint32(0), 8, 4)
    with pytest.raises(ac.MemoryCorruptionError, match=f"kernel.* 8 to 12 .* freed.*{line}"):
        backend.finish()


def test_a_write_after_free_is_found_when_the_region_leaves_quarantine(open_backend):
    backend = open_backend("host", debug=True, cache_limit=150)
    region, line = allocate(backend, 100)
    address = region.map().array.ctypes.data
    region.free()
    ctypes.memset(address, 0, 1)
    backend.allocate(100).free()
    with pytest.raises(ac.MemoryCorruptionError, match=line):
        backend.allocate(1)


def test_a_program_that_outruns_its_device_is_held_back(open_backend):
    backend = open_backend("opencl", debug=True, cache_limit=0)
    fill = kernel(backend, "fill")
    with held(backend.queue) as let_go:
        soon(let_go)
        for _ in range(20):
            fill((1,), backend.allocate(16 * MIB), 1)
    assert backend.stats().peak_reserved_bytes < 128 * MIB


def test_quarantine_gives_way_to_the_limit(open_backend, setup):
    backend = open_backend(setup, debug=True, limit=MIB + 4 * PAGE)
    for value in range(4):
        write(backend.allocate(MIB), value)


@pytest.mark.parametrize("setup", ["host-memfd", "opencl-memfd", "opencl-memfd-discrete"])
def test_a_descriptor_shows_only_its_region_and_is_never_poisoned(backend):
    region = backend.allocate(100)
    kernel(backend, "fill")((25,), region, 0x07070707)
    assert os.fstat(region.fileno()).st_size <= mmap.PAGESIZE
    with mmap.mmap(region.fileno(), 0) as shown:
        again = backend.import_memory(region.fileno(), ac.MemorySource.DmaBuf, size=100)
        assert (read(again) == 0x07070707).all()
        again.free()
        region.free()
        backend.finish()
        backend.trim()
        assert shown[:] == b"\7" * 100 + bytes(len(shown) - 100)


def test_what_was_live_at_a_fork_is_not_poisoned():
    run_python("""
        backend = ac.open_backend("host", "memfd", debug=True)
        region, dropped_by_child = backend.allocate(100), backend.allocate(100)
        write(region, 7), write(dropped_by_child, 8)
        reading, writing = os.pipe()
        if not (child := os.fork()):
            dropped_by_child.free()
            backend.finish()
            os.read(reading, 1)
            os._exit(int((read(region) != 7).any()))
        region.free()
        backend.finish()
        os.write(writing, b"x")
        assert os.waitpid(child, 0)[1] == 0
        assert (read(dropped_by_child) == 8).all()
    """)


def test_imported_memory_and_its_neighbours_are_left_alone(backend):
    pages = mmap.mmap(-1, 12 * KIB)
    region = backend.import_memory(pages, size=4 * KIB, offset=4 * KIB)
    kernel(backend, "fill")((KIB,), region, 0x07070707)
    region.free()
    backend.close()
    assert pages[:] == bytes(4 * KIB) + b"\7" * 4 * KIB + bytes(4 * KIB)


def test_protected_memory_is_left_alone(open_backend):
    ledger = Ledger(ac.MemorySource.DmaBufProtected)
    backend = open_backend("opencl", ledger, protected_mode=True, debug=True)
    backend.allocate(100).free()
    backend.finish()
    [(descriptor, size)] = ledger.live.values()
    assert os.pread(descriptor, size, 0) == bytes(size)


def test_a_fault_that_nobody_heard_of_is_told_when_the_backend_goes(monkeypatch):
    heard = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: heard.append(str(report.exc_value)))
    backend = ac.open_backend("host", debug=True)
    overrun(backend.allocate(100), 100)
    del backend
    assert len(heard) == 1
    assert "past its end" in heard[0]
