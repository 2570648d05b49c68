"""Mistakes that crash, hang or corrupt data with plain pyopencl, mmap, multiprocessing or pluggy.

Each is a program of its own, which must end quietly with the right result.
"""

import sys
import textwrap

import pytest

from installing import install_plugin, offering, run
from support import run_python

OPENCL = """
import pyopencl as cl, pytest
ledger = Ledger()
backend = ac.open_backend("opencl", ledger)
fill, add = kernel(backend, "fill"), kernel(backend, "add")
"""
ON_OPENCL = {
    "dropping a buffer or its parent while a kernel is queued": """
        backend = ac.open_backend("opencl", ledger, pool=False)
        fill = kernel(backend, "fill")
        with held(backend.queue):
            fill(MIB // 4, backend.allocate(MIB), 1)
            fill(MIB // 8, backend.allocate(MIB).subregion(MIB // 2, MIB // 2), 1)
            backend.stats()
            assert ledger.frees == 0
        backend.finish()
        assert ledger.frees == 2
    """,
    "freeing a buffer that is busy on another queue": """
        other = cl.CommandQueue(backend.context)
        with held(other) as let_go:
            buffer = backend.allocate(4096).cl_buffer(other)
            cl.enqueue_fill_buffer(other, buffer, np.uint32(1), 0, 4096)
            del buffer
            soon(let_go)
            successor = backend.allocate(4096)
            write(successor, 2)
        backend.finish()
        assert set(read(successor)) == {2}
    """,
    "keeping a mapped array after release": """
        region = backend.allocate(4096)
        kept = region.map().array[:]
        region.free()
        successor = backend.allocate(4096)
        write(successor, 2)
        kept[:] = 1
        assert set(read(successor)) == {2}
    """,
    "events that end while the process exits": """
        for _ in range(500):
            fill(1024, backend.allocate(4096), 1)
    """,
    "exiting with a kernel running on host memory": """
        region = backend.allocate(64 * MIB)
        for _ in range(10):
            add(16 * MIB, region, region, 1)
    """,
    "a vector kernel on an ordinary array": """
        source = "kernel void k(global float16 *v) { v[get_global_id(0)] += 1; }"
        values = np.zeros(1024 + 8, np.float32)
        values = values[4 if values.ctypes.data % 64 == 0 else 0 :][:1024]
        region = backend.import_memory(values)
        backend.kernel(source, "k")(64, region)
        region.map("r")
        assert (values == 1).all()
    """,
    "a kernel that writes to read-only pages": """
        import mmap
        pages = mmap.mmap(-1, 4096, prot=mmap.PROT_READ)
        region = backend.import_memory(pages)
        with pytest.raises(ac.MappingError, match="read-only"):
            fill(1024, region, 1)
        source = "kernel void k(global const uint *v) { *(global uint *)v = 1; }"
        backend.kernel(source, "k")(1, region)
        backend.finish()
        assert pages[0] == 0
    """,
    "a sub-buffer of a sub-buffer, at an odd offset": """
        parent = backend.allocate(4096)
        write(parent, 0)
        fill(2, parent.subregion(1024, 1024).subregion(12, 8), 1)
        assert np.flatnonzero(read(parent)).tolist() == [259, 260]
    """,
    "one kernel shared by threads": """
        from concurrent.futures import ThreadPoolExecutor
        def work(number):
            total = backend.allocate(4)
            write(total, 0)
            for _ in range(2000):
                add(1, total, total, number)
            return read(total)[0]
        assert list(ThreadPoolExecutor(4).map(work, range(4))) == [0, 2000, 4000, 6000]
    """,
    "forking after the driver started": """
        if os.fork() == 0:
            with pytest.raises(ac.BackendUnavailableError, match="spawn"):
                fill(1, backend.allocate(4), 1)
            os._exit(0)
        assert os.wait()[1] == 0
    """,
    "an integer for a float parameter": """
        out = backend.tensor(1, np.float32)
        source = "kernel void k(global float *o, float f) { *o = f; }"
        backend.kernel(source, "k")(1, out, np.int32(2))
        assert out.numpy()[0] == 2
    """,
    "mapping an idle buffer on a busy queue": """
        idle = backend.allocate(4096)
        fill(1024, idle, 1)
        with held(backend.queue):
            fill(1024, backend.allocate(4096), 2)
            assert set(read(idle)) == {1}
    """,
}

HOST = """
import pytest, resource, socket
backend = ac.open_backend("host", "memfd")
left, right = socket.socketpair()
"""
ON_HOST = {
    "forking with a pool of shared memory": """
        backend.allocate(4096)
        child = os.fork()
        region = backend.allocate(4096)
        if child == 0:
            right.recv(1)
            write(region, 1)
            os._exit(0)
        write(region, 2)
        left.send(b".")
        assert os.wait()[1] == 0
        assert set(read(region)) == {2}
    """,
    "closing the memory under an array": """
        array = backend.allocate(MIB).map().array
        array[:] = 3
        backend.close()
        assert not hasattr(array.base, "release") and not hasattr(array.base, "close")
        assert (array == 3).all()
    """,
    "a peer that truncates a mapped memfd": """
        region = backend.allocate(MIB)
        with pytest.raises(PermissionError):
            os.ftruncate(region.fileno(), 0)
        write(region, 1)
    """,
    "asking for a tebibyte of memfd": """
        with pytest.raises(ac.OutOfMemoryError):
            backend.allocate(1 << 40)
        assert backend.stats().upstream_allocations == 0
    """,
    "many mappings under a low descriptor limit": """
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        arrays = [backend.allocate(4096).map().array for _ in range(1000)]
    """,
    "receiving at the descriptor limit": """
        ac.send(left, backend.tensor(8, "u1"))
        ac.send(left, backend.tensor(9, "u1"))
        before = set(os.listdir("/proc/self/fd"))
        receive, hoard = ac.receive, []
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with pytest.raises(OSError):
            while True:
                hoard.append(os.dup(0))
        with pytest.raises(ac.AllocatorError, match="open files|descriptor"):
            receive(right, backend)
        for descriptor in hoard:
            os.close(descriptor)
        tensor = receive(right, backend)
        assert tensor.shape == (9,)
        for descriptor in map(int, set(os.listdir("/proc/self/fd")) - before):
            if os.path.exists(f"/proc/self/fd/{descriptor}"):
                assert not os.get_inheritable(descriptor)
    """,
    "a sender that has left": """
        if os.fork() == 0:
            tensor = backend.tensor(8, "u4")
            write(tensor, 5)
            ac.send(left, tensor)
            os._exit(0)
        os.wait()
        assert set(read(ac.receive(right, backend))) == {5}
    """,
    "an exception inside NumPy's allocation callback": """
        with ac.use_for_numpy(ac.open_backend("host", Ledger(capacity=MIB))):
            for make in (np.empty, np.zeros, lambda n: np.ones(8).resize(n, refcheck=False)):
                with pytest.raises(MemoryError):
                    make(MIB)
            assert np.fromstring("1 " * 20_000, sep=" ").sum() == 20_000
    """,
}


@pytest.mark.parametrize("mistake", ON_OPENCL)
def test_a_mistake_with_opencl_does_no_harm(mistake):
    run_python(OPENCL + textwrap.dedent(ON_OPENCL[mistake]))


@pytest.mark.parametrize("mistake", ON_HOST)
def test_a_mistake_on_the_host_does_no_harm(mistake):
    run_python(HOST + textwrap.dedent(ON_HOST[mistake]))


def test_a_broken_plugin_and_twins_hide_nothing(tmp_path):
    install_plugin(tmp_path, "broken", "1 / 0")
    for distribution in ("one-twin", "other-twin"):
        install_plugin(tmp_path, distribution, offering("{'twin': Pages}"))
    program = (
        "import allocator_core as ac; ac.load_allocator('memfd');"
        "print(*sorted(record.distribution for record in ac.list_plugins() if record.error))"
    )
    result = run(sys.executable, "-c", program, PYTHONPATH=tmp_path)
    assert result.stdout == "broken one-twin other-twin\n"
