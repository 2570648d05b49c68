"""Each kind of memory that can be imported, and each that can't."""

import array
import ctypes
import fcntl
import inspect
import mmap
import os
import socket
import threading
import time

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import memfd
from support import (
    PAGE,
    held,
    kernel,
    open_descriptors,
    placed,
    read,
    run_python,
    sealed_memfd,
    words_of,
    write,
)

Malloc, DmaBuf = ac.MemorySource.Malloc, ac.MemorySource.DmaBuf
RAMP = np.arange(2048, dtype=np.uint32)


@pytest.mark.parametrize("past_page", [0, 4, 16, 128])
def test_kernel_reads_and_writes_the_callers_array(backend, past_page):
    words = placed(100, past_page)
    region = backend.import_memory(words)
    for start in (5, 50):
        words[:] = start
        kernel(backend, "add")((100,), region, region, 1)
        assert (read(region) == start + 1).all()
        assert (words == start + 1).all()
    assert region.zero_copy == (backend.stats().copied_bytes == 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(64),
        lambda: mmap.mmap(-1, 64),
        lambda: array.array("I", [0] * 16),
        lambda: (ctypes.c_uint32 * 16)(),
        lambda: memoryview(bytearray(80))[16:],
        lambda: np.zeros((2, 4), "datetime64[s]"),
        lambda: memoryview(np.zeros(16, [("One", "u4")])),
    ],
)
def test_any_buffer_object_serves(open_backend, backend_name, make):
    backend, memory = open_backend(backend_name), make()
    region = backend.import_memory(memory)
    kernel(backend, "fill")((16,), region, 0x07070707)
    backend.finish()
    assert (memory.tobytes() if isinstance(memory, np.ndarray) else bytes(memory)) == b"\7" * 64


def test_empty_array_gives_an_empty_region(backend):
    assert backend.import_memory(np.zeros(0)).size == 0


def test_import_is_not_the_plugins_memory(open_backend, setup):
    backend = open_backend(setup, limit=4096)
    region = backend.import_memory(placed(1 << 16))
    assert (region.size, region.source) == (1 << 18, Malloc)
    assert not any(backend.stats())


def test_address_is_imported(backend):
    words = placed(64)
    region = backend.import_memory(words.ctypes.data, Malloc, size=128, offset=128)
    kernel(backend, "fill")((32,), region, 9)
    backend.finish()
    assert words.tolist() == [0] * 32 + [9] * 32


def test_address_is_checked_against_the_processes_mappings(backend):
    words = placed(3 * PAGE // 4)
    protect = ctypes.CDLL(None).mprotect
    protect(ctypes.c_void_p(words.ctypes.data + PAGE), PAGE, mmap.PROT_READ)
    protect(ctypes.c_void_p(words.ctypes.data + 2 * PAGE), PAGE, 0)
    assert not backend.import_memory(words.ctypes.data, Malloc, size=PAGE).read_only
    assert backend.import_memory(words.ctypes.data, Malloc, size=PAGE + 1).read_only
    for address, size in (words.ctypes.data, 2 * PAGE + 1), (0, 8), (-8, 8), (1 << 70, 8):
        with pytest.raises(ac.MemoryImportError, match="no readable memory"):
            backend.import_memory(address, Malloc, size=size)


@pytest.mark.parametrize("offset", [0, 4, 128, 4096, 4100])
def test_plane_of_a_descriptor_is_imported(backend, offset):
    with sealed_memfd(RAMP) as descriptor:
        plane = backend.import_memory(descriptor, DmaBuf, offset=offset, size=400)
        kernel(backend, "add")((100,), plane, plane, 7)
        backend.finish()
        expected = RAMP.copy()
        expected[offset // 4 :][:100] += 7
        assert (words_of(descriptor) == expected).all()
    assert plane.zero_copy == (backend.stats().copied_bytes == 0)
    assert (read(plane) == expected[offset // 4 :][:100]).all()


def test_caller_keeps_its_descriptor(backend):
    with sealed_memfd(RAMP) as descriptor:
        before = open_descriptors()
        region = backend.import_memory(np.int64(descriptor), DmaBuf)
        assert region.fileno() != descriptor
        assert os.path.sameopenfile(region.fileno(), descriptor)
        backend.close()
        assert open_descriptors() == before
        assert (words_of(descriptor) == RAMP).all()


@pytest.fixture(params=["bytes", "array", "pages", "reopened", "sealed", "future-sealed"])
def read_only(request, backend):
    if request.param in ("bytes", "array"):
        words = placed(len(RAMP))
        words[:] = RAMP
        words.setflags(write=False)
        return backend.import_memory(words if request.param == "array" else words.tobytes())
    seals = {"sealed": memfd.SEAL_WRITE, "future-sealed": memfd.SEAL_FUTURE_WRITE}
    with sealed_memfd(RAMP, seals.get(request.param, 0)) as descriptor:
        if request.param == "pages":
            return backend.import_memory(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        if request.param != "reopened":
            return backend.import_memory(descriptor, DmaBuf)
        with open(f"/proc/self/fd/{descriptor}", "rb") as reopened:
            return backend.import_memory(reopened.fileno(), DmaBuf)


def test_read_only_memory_can_be_read(backend, read_only):
    out = backend.allocate(RAMP.nbytes)
    kernel(backend, "add")((len(RAMP),), read_only, out, 1)
    assert (read(out) == RAMP + 1).all()
    assert (read(read_only) == RAMP).all()


def test_read_only_memory_cannot_be_written(backend, read_only):
    for region in read_only, read_only.subregion(4, 64):
        assert region.read_only
        for mode in "rw", "discard":
            with pytest.raises(ac.MappingError, match="read-only"):
                region.map(mode)
        with region.map("r") as data, pytest.raises(ValueError, match="WRITEABLE"):
            data.setflags(write=True)
        with pytest.raises((ac.MappingError, ValueError), match="read-only"):
            kernel(backend, "fill")((16,), region, 1)
    assert (read(read_only) == RAMP).all()


@pytest.mark.unified_memory
@pytest.mark.parametrize(
    ("head", "cast"), [("", "global uint *"), ("#define WORDS global uint *\n", "WORDS")]
)
def test_casting_const_away_harms_nothing(head, cast):
    source = f"{head}kernel void k(global const uint *a) {{ (({cast})a)[get_global_id(0)] = 1; }}"
    run_python(f"""
        import fcntl, pyopencl as cl
        backend = ac.open_backend("opencl")
        cheat = backend.kernel({source!r}, "k")
        with sealed_memfd([7] * 1024, memfd.SEAL_WRITE) as descriptor:
            by_descriptor = backend.import_memory(descriptor, ac.MemorySource.DmaBuf)
            pages = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)).toreadonly()
            for region in by_descriptor, backend.import_memory(pages):
                cheat((1024,), region)
                assert (read(region) == 7).all()
            buffer = by_descriptor.cl_buffer(backend.queue)
            cl.enqueue_fill_buffer(backend.queue, buffer, np.uint32(1), 0, 4096)
            assert (read(by_descriptor) == 7).all() and (words_of(descriptor) == 7).all()
    """)


@pytest.mark.parametrize("backend_name", ["host", "opencl"])
@pytest.mark.unified_memory
def test_read_only_memfd_is_not_copied_and_follows_its_writer(open_backend, backend_name):
    backend = open_backend(backend_name, require_zero_copy=True)
    with sealed_memfd(RAMP) as descriptor, mmap.mmap(descriptor, 0) as pages:
        writable = backend.import_memory(descriptor, DmaBuf)
        fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, memfd.SEAL_FUTURE_WRITE)
        region, out = backend.import_memory(descriptor, DmaBuf), backend.allocate(8192)
        assert (region.read_only, writable.read_only) == (True, False)
        for value in 1, 2:
            pages[:] = bytes([value]) * 8192
            kernel(backend, "add")((2048,), region, out, 0)
            assert (read(out) == value * 0x01010101).all()
            assert (read(region) == value * 0x01010101).all()


@pytest.mark.unified_memory
def test_read_only_pages_reach_a_const_parameter_in_place_and_no_other_command(open_backend):
    backend = open_backend("opencl", require_zero_copy=True)
    with sealed_memfd(RAMP) as descriptor:
        pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    heap = placed(len(RAMP))
    heap[:] = RAMP
    for memory in pages, memoryview(heap).toreadonly():
        region, out = backend.import_memory(memory), backend.allocate(RAMP.nbytes)
        kernel(backend, "add")(len(RAMP), region, out, 1)
        assert (read(out) == RAMP + 1).all()
        assert region.zero_copy
        with pytest.raises(ac.MappingError, match="read-only"):
            region.cl_buffer(backend.queue)


def test_misaligned_array_is_safe_for_a_vector_kernel():
    run_python("""
        backend = ac.open_backend("opencl")
        twice = backend.kernel(
            "kernel void twice(global float16 *a) { a[get_global_id(0)] *= 2; }", "twice"
        )
        values = placed(4096, 16).view(np.float32)
        values[:] = 3
        region = backend.import_memory(values)
        twice((256,), region)
        with region.map("r"):
            assert (values == 6).all()
        assert not region.zero_copy and backend.stats().copied_bytes == 2 * values.nbytes
    """)


@pytest.mark.unified_memory
def test_require_zero_copy_names_both_alignments(open_backend):
    backend = open_backend("opencl", require_zero_copy=True)
    message = f"aligned to 16 bytes and the device needs {backend.view_alignment}"
    with pytest.raises(ac.MemoryImportError, match=message):
        backend.import_memory(placed(64, 16))
    with sealed_memfd(RAMP) as descriptor, pytest.raises(ac.MemoryImportError, match=message):
        backend.import_memory(descriptor, DmaBuf, offset=16)
    assert backend.import_memory(placed(64)).zero_copy


def test_staged_import_gives_no_cl_buffer(open_backend):
    backend = open_backend("opencl")
    with pytest.raises(ac.MappingError, match="staged"):
        backend.import_memory(placed(64, 4)).cl_buffer(backend.queue)


@pytest.mark.parametrize(
    ("memory", "options", "cause"),
    [
        (np.zeros(64)[::2], {}, "strided"),
        (np.zeros(64)[::-1], {}, "strided"),
        (np.zeros((4, 8)).T, {}, "Fortran"),
        (np.zeros(4, object), {}, "Python objects"),
        (memoryview(np.zeros(4, [("a", "O")])), {}, "Python objects"),
        (ctypes.c_void_p(4096), {"source": Malloc, "size": 8}, "pointer"),
        (ctypes.pointer(ctypes.c_float()), {}, "pointer"),
        (bytearray(8), {"size": 9}, "too short, with 8 bytes"),
        (bytearray(8), {"offset": 9}, "too short"),
        (bytearray(8), {"offset": 4, "size": 5}, "too short"),
        (bytearray(8), {"size": 1 << 64}, "that large"),
        (bytearray(8), {"source": DmaBuf}, "Malloc memory, not DmaBuf"),
        (bytearray(8), {"source": ac.MemorySource.Undefined}, "exactly one of"),
        (bytearray(8), {"source": 256}, "exactly one of"),
        (bytearray(8), {"source": Malloc | DmaBuf}, "exactly one of"),
        (1 << 20, {"source": DmaBuf}, "closed"),
        (-1, {"source": DmaBuf}, "closed"),
        (4096, {"source": ac.MemorySource.Gralloc}, "from_int_ptr"),
    ],
)
def test_awkward_memory_is_refused_by_name(open_backend, backend_name, memory, options, cause):
    backend = open_backend(backend_name)
    assert not backend.can_import(memory, **options)
    with pytest.raises(ac.MemoryImportError, match=cause):
        backend.import_memory(memory, **options)


def test_awkward_descriptors_are_refused_by_name(backend, tmp_path):
    (tmp_path / "file").write_bytes(bytes(4096))
    unsealed = memfd.empty_memfd()
    os.ftruncate(unsealed, 4096)
    with sealed_memfd([]) as empty, sealed_memfd(RAMP) as good:
        backend.import_memory(good, DmaBuf).free()
        causes = {
            **dict.fromkeys(os.pipe(), "pipe"),
            socket.socket(socket.AF_UNIX).detach(): "socket",
            os.open("/dev/zero", os.O_RDWR): "device",
            os.open(tmp_path / "file", os.O_RDWR): "taken away|shrink",
            os.open(f"/proc/self/fd/{good}", os.O_WRONLY): "reading",
            os.open(f"/proc/self/fd/{good}", os.O_PATH): "reading",
            unsealed: "shrink",
            os.dup(empty): "empty",
        }
        with pytest.raises(ac.MemoryImportError, match="too short, with 8192 bytes"):
            backend.import_memory(good, DmaBuf, offset=4096, size=4097)
    before = open_descriptors()
    for descriptor, cause in causes.items():
        with pytest.raises(ac.MemoryImportError, match=cause):
            backend.import_memory(descriptor, DmaBuf)
        os.close(descriptor)
    assert open_descriptors() == before - len(causes)


@pytest.mark.parametrize(
    ("memory", "options", "error"),
    [
        (3, {}, TypeError),
        (4096, {"source": Malloc}, TypeError),
        ([1, 2], {}, TypeError),
        (bytearray(8), {"source": "Malloc"}, TypeError),
        (bytearray(8), {"size": 1.5}, TypeError),
        (bytearray(8), {"offset": -1}, ValueError),
    ],
)
def test_wrong_arguments(open_backend, memory, options, error):
    with pytest.raises(error):
        open_backend("host").import_memory(memory, **options)


def test_trial_keeps_nothing(backend):
    memory = bytearray(4096)
    with sealed_memfd(RAMP) as descriptor:
        assert backend.can_import(memory)
        before = open_descriptors()
        assert backend.can_import(descriptor, DmaBuf)
        assert open_descriptors() == before
        fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, memfd.SEAL_WRITE)  # fails if still mapped
    memory.clear()


def test_callers_cl_mem_stays_the_callers(opencl):
    import pyopencl as cl

    buffer = cl.Buffer(opencl.context, cl.mem_flags.READ_WRITE, RAMP.nbytes)
    whole = opencl.import_memory(buffer)
    half = opencl.import_memory(buffer.get_sub_region(4096, 4096), ac.MemorySource.Gralloc)
    cl.enqueue_copy(opencl.queue, buffer, RAMP)
    kernel(opencl, "add")((1024,), half, half, 1)
    assert (read(whole) == RAMP + (RAMP >= 1024)).all()
    with half.map(), pytest.raises(ac.MappingError):
        whole.map("r")
    write(half, 5)
    queue, seen = opencl.queue, np.empty_like(RAMP)
    opencl.close()
    cl.enqueue_copy(queue, seen, buffer)
    assert (seen == np.where(RAMP < 1024, RAMP, 5)).all()


def test_cl_mem_is_judged_by_its_context_and_flags(open_backend):
    import pyopencl as cl

    backend, flags = open_backend("opencl"), cl.mem_flags
    foreign = cl.Buffer(cl.Context([backend.device]), flags.READ_WRITE, 64)
    with pytest.raises(ac.MemoryImportError, match="another context"):
        backend.import_memory(foreign)
    with pytest.raises(ac.MemoryImportError, match="host backend"):
        open_backend("host").import_memory(foreign)
    with pytest.raises(ac.MemoryImportError, match="flags"):
        backend.import_memory(cl.Buffer(backend.context, flags.HOST_NO_ACCESS, 64))
    on_host = cl.Buffer(backend.context, flags.USE_HOST_PTR, hostbuf=placed(1024))
    with pytest.raises(ac.MemoryImportError, match="Import its parent"):
        backend.import_memory(on_host.get_sub_region(0, 128))
    assert backend.can_import(on_host, size=128)
    constant = cl.Buffer(backend.context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=RAMP)
    region = backend.import_memory(constant)
    constant.release()
    assert region.read_only
    assert (read(region) == RAMP).all()


def test_released_cl_mem_is_refused():
    run_python("""
        import pyopencl as cl, pytest
        backend = ac.open_backend("opencl")
        root = cl.Buffer(backend.context, cl.mem_flags.READ_WRITE, 4096)
        lent = backend.allocate(64).cl_buffer(backend.queue)
        for buffer in root.get_sub_region(0, 128), lent, root:
            assert backend.can_import(buffer)
            buffer.release()
            with pytest.raises(ac.MemoryImportError, match="released"):
                backend.import_memory(buffer)
    """)


def test_staged_region_has_a_descriptor_or_a_device_buffer_but_not_both(open_backend):
    import pyopencl as cl

    backend = open_backend("opencl-memfd-discrete")
    region, add = backend.allocate(4096), kernel(backend, "add")
    buffer = region.cl_buffer(backend.queue)
    cl.enqueue_fill_buffer(backend.queue, buffer, np.uint32(5), 0, 4096)
    with pytest.raises(ac.MappingError, match="Drop the device's buffers"):
        region.fileno()
    del buffer
    descriptor = region.fileno()
    assert (words_of(descriptor)[:1024] == 5).all()
    with pytest.raises(ac.MappingError, match="shared and staged"):
        region.cl_buffer(backend.queue)
    os.pwrite(descriptor, np.full(1024, 6, np.uint32), 0)
    assert (read(region) == 6).all()
    add(1024, region, region, 1)
    assert (read(region) == 7).all()


def test_address_of_mapped_read_only_memory_stays_read_only(open_backend):
    backend = open_backend("host")
    with backend.import_memory(bytes(64)).map("r") as data:
        assert backend.import_memory(data.ctypes.data, Malloc, size=64).read_only


@pytest.mark.parametrize("method", [ac.Backend.import_memory, ac.Backend.can_import])
def test_help_shows_the_parameters(method):
    more = ["on_release"] if method.__name__ == "import_memory" else []
    assert list(inspect.signature(method).parameters)[1:] == [
        "memory",
        "source",
        "size",
        "offset",
        *more,
    ]


def test_freeing_an_import_of_the_backends_own_descriptor_waits(open_backend):
    backend = open_backend("opencl-memfd")
    region, fill = backend.allocate(4096), kernel(backend, "fill")
    write(region, 1)
    imported = backend.import_memory(region.fileno(), DmaBuf)
    with held(backend.queue) as let_go:
        fill(1024, imported, 0x02020202)
        threading.Timer(0.05, let_go).start()
        imported.free()
        assert set(os.pread(region.fileno(), 4096, 0)) == {2}


def test_a_mapped_read_only_import_leaves_another_of_its_bytes_writable(backend):
    words = placed(64)
    first = backend.import_memory(words.data.toreadonly())
    with first.map("r"):
        regions = [backend.import_memory(words), backend.import_memory(words[32:].data)]
    for value, region in enumerate(regions, 1):
        kernel(backend, "fill")(32, region, value)
        region.free()
    assert words.tolist() == [1] * 32 + [2] * 32


SLOW_INCREMENT = """kernel void k(global const int *from, global int *to) {
    size_t i = get_global_id(0);
    for (volatile int n = 0; !i && n < 3000000; n++);
    to[i] = from[i] + 1;
}"""


def test_a_staged_import_sees_what_one_launch_moved_into_its_alias(open_backend):
    backend = open_backend("opencl")
    increment, words = backend.kernel(SLOW_INCREMENT, "k"), placed(3072)
    zeros, out = backend.import_memory(placed(2048)), backend.allocate(8192)
    for _ in range(5):
        later, staged = backend.import_memory(words[1024:]), backend.import_memory(words[:2048])
        increment(2048, zeros, staged)
        increment(1024, staged.subregion(0, 4096), later.subregion(0, 4096))
        increment(2048, staged, out)
        assert read(out)[1024] == 3
        later.free()
        staged.free()


def test_a_staged_strided_import_leaves_the_bytes_between_its_elements(open_backend):
    backend, rows = open_backend("opencl"), placed(128, past_page=4).reshape(2, 64)
    left = backend.tensor(ac.TensorInfo((2, 32), np.uint32, strides=rows.strides))
    left.import_memory(rows[:, :32])
    slower = backend.kernel(SLOW_INCREMENT.replace("3000000", "100000000"), "k")
    slower(32, backend.import_memory(placed(32)), left)
    time.sleep(0.005)  # for the upload
    rows[:, 32:] = 7
    backend.finish()
    assert rows[0].tolist() == [1] * 32 + [7] * 32


@pytest.mark.unified_memory
@pytest.mark.parametrize("cause", ["kernel", "cl_buffer", "mlock"])
def test_a_kernel_sees_each_new_frame_in_a_read_only_memfd(open_backend, cause):
    import pyopencl as cl

    backend = open_backend("opencl")
    cheat = backend.kernel("kernel void k(global const uint *a) { *(global uint *)a = 99; }", "k")
    out = backend.allocate(4)
    with sealed_memfd([0] * 1024) as descriptor:
        words = np.frombuffer(mmap.mmap(descriptor, 0), np.uint32)
        fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, memfd.SEAL_FUTURE_WRITE)
        for value in 1, 2, 3:
            words[0] = value
            frame = backend.import_memory(descriptor, DmaBuf)
            kernel(backend, "add")(1, frame, out, 0)
            assert read(out)[0] == value
            if cause == "kernel":
                cheat(1, frame)
            elif cause == "cl_buffer":
                buffer = frame.cl_buffer(backend.queue)
                cl.enqueue_fill_buffer(backend.queue, buffer, np.uint32(99), 0, 4).wait()
                del buffer
            else:  # as `mlockall` does to every mapping
                address = frame.cl_buffer(backend.queue).get_host_array(1, np.uint8).ctypes.data
                assert ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(1)) == 0
            frame.free()


def test_other_threads_go_on_while_a_launch_waits_for_a_strided_import(open_backend):
    backend, rows = open_backend("opencl"), placed(128, past_page=4).reshape(2, 64)
    left = backend.tensor(ac.TensorInfo((2, 32), np.uint32, strides=rows.strides))
    left.import_memory(rows[:, :32])
    launch = threading.Thread(target=kernel(backend, "fill"), args=(32, left, 1))
    with held(backend.queue):
        launch.start()
        time.sleep(0.05)
        assert left[0].shape == (32,)
        assert launch.is_alive()
    launch.join()
