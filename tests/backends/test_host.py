"""Kernels of the host backend, which are the user's own Python code."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator_core as ac
from support import run_python


@pytest.fixture
def host(open_backend):
    return open_backend("host")


def test_kernels_on_different_bytes_run_side_by_side(host):
    meeting, whole = threading.Barrier(2), host.tensor((2, 4), np.int32)

    def meet(count, out, value):
        meeting.wait(10)
        out[:] = value

    launch, rows = host.kernel(meet), [whole.subtensor((1, 4), (row, 0)) for row in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(launch, [1, 1], rows, [5, 6]))
    assert whole.numpy().tolist() == [[5] * 4, [6] * 4]


def test_a_kernel_may_wait_for_a_thread_that_uses_the_backend(host):
    result, table = host.tensor(3, np.int32), host.tensor(3, np.int32)
    table.copy_from([1, 2, 3])

    def elsewhere():
        host.allocate(1 << 20)
        host.trim()
        return table.numpy()

    def look_up(count, out):
        with ThreadPoolExecutor(1) as threads:
            out[:] = threads.submit(elsewhere).result(10)

    host.kernel(look_up)(1, result)
    assert result.numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize("use", ["map", "launch", "free"])
def test_another_thread_waits_for_a_kernel_on_the_same_bytes(host, use):
    owner, started, seen = np.zeros(2, np.int32), threading.Event(), []
    tensor = host.tensor(2, np.int32, import_flags=ac.MemorySource.Malloc)
    tensor.import_memory(owner)

    def slow(count, out):
        started.set()
        threading.Event().wait(0.1)
        out[:] = 9

    with ThreadPoolExecutor(1) as threads:
        threads.submit(host.kernel(slow), 1, tensor)
        started.wait()
        if use == "map":
            seen += tensor.numpy().tolist()
        elif use == "launch":
            host.kernel(lambda count, values: seen.extend(values))(1, tensor)
        else:
            tensor.free()
            seen += owner.tolist()
    assert seen == [9, 9]


def test_a_kernel_that_raises_leaves_its_arguments_usable(host):
    tensor = host.tensor(1, np.int32)
    with pytest.raises(ZeroDivisionError):
        host.kernel(lambda count, out: (out.fill(4), 1 / 0))(1, tensor)
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(tensor.numpy).result(10) == [4]


def test_a_kernel_that_never_ends_blocks_neither_close_nor_exit():
    run_python(
        """
        backend, started = ac.open_backend("host", Ledger()), threading.Event()
        def spin(count, out):
            started.set()
            while True:
                out[:] = 1
        launch = backend.kernel(spin)
        threading.Thread(target=launch, args=(1, backend.allocate(MIB)), daemon=True).start()
        started.wait()
        backend.close()
    """,
        timeout=60,
    )
