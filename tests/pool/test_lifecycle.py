"""Forks and exits. Each runs in a process of its own, since the usual failure is a crash."""

import os
import sys
from pathlib import Path

import pytest

from installing import run
from support import run_python

SLOW_KERNEL = """
kernel void slow(global uint *out) {
    for (uint i = 0; i < 300; i++) out[(get_global_id(0) * 7919 + i * 104729) % (1 << 22)] += i;
}
"""


@pytest.mark.parametrize("ending", ["", "del region, backend, slow", "backend.close()"])
def test_ending_with_a_kernel_running_is_safe_and_frees_everything(ending):
    printed = run_python(f"""
        class Loud(Ledger):
            def free(self, handle):
                super().free(handle)
                print("freed")
        backend = ac.open_backend("opencl", Loud())
        region = backend.allocate(16 * MIB)
        slow = backend.kernel({SLOW_KERNEL!r}, "slow")
        slow(1 << 16, region)
        {ending}
    """)
    assert printed == "freed\n"


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd", "cl_mem"])
def test_exit_with_everything_still_held_is_quiet(allocator):
    run_python(f"""
        backend = ac.open_backend("opencl", {allocator!r})
        array = backend.allocate(MIB).map().array
        buffer = backend.allocate(MIB).cl_buffer(backend.queue)
        region = backend.allocate(MIB)
        kernel(backend, "fill")(MIB // 4, region, 1)
        mapping = region.map("r", blocking=False)
    """)


@pytest.mark.parametrize(
    "holding",
    [
        "held = [backend.allocate(99).map().array]",
        "with ac.use_for_numpy(backend): held = np.ones(99)",
        "import pyopencl.array; held = pyopencl.array.empty("
        "backend.queue, 99, 'u1', allocator=ac.pyopencl_allocator(backend))",
    ],
)
def test_memory_that_a_global_holds_is_freed_at_exit(tmp_path, holding):
    (tmp_path / "loud.py").write_text(
        "import os, support\n"
        "class Loud(support.Ledger):\n"
        "    def free(self, handle): os.write(1, b'freed')"
    )
    printed = run_python(f"""
        import sys
        sys.path.append({str(tmp_path)!r})
        from loud import Loud
        backend = ac.open_backend("opencl", Loud())
        {holding}
    """)
    assert printed == "freed"


@pytest.mark.parametrize("source", ["Malloc", "DmaBuf"])
def test_parent_and_child_never_take_the_same_block(source):
    run_python(f"""
        ledger = Ledger(ac.MemorySource.{source})
        backend = ac.open_backend("host", ledger)
        inherited, cached = backend.allocate(4096), backend.allocate(4096)
        write(inherited, 1)
        cached.free()
        (child_waits, parent_says), (parent_waits, child_says) = os.pipe(), os.pipe()
        if os.fork() == 0:
            own = backend.allocate(4096)
            write(own, 2)
            os.write(child_says, b".")
            os.read(child_waits, 1)
            intact = set(read(inherited)) == {{1}} and set(read(own)) == {{2}}
            backend._pool.check()
            backend.close()
            os._exit(0 if intact and ledger.frees == 1 else 1)
        os.read(parent_waits, 1)
        inherited.free()
        regions = [backend.allocate(4096) for _ in range(20)]
        for region in regions:
            write(region, 3)
        os.write(parent_says, b".")
        assert os.wait()[1] == 0
        del regions, region
        backend.trim()
        assert not ledger.live
    """)


def test_opencl_in_a_forked_child_raises_and_advises_spawn():
    run_python("""
        import pytest, sys
        ledger = Ledger()
        backend = ac.open_backend("opencl", ledger)
        region, fill = backend.allocate(64), kernel(backend, "fill")
        unready = backend.allocate(64).map(blocking=False)
        if os.fork() == 0:
            uses = [
                lambda: backend.allocate(64),
                region.map,
                lambda: unready.array,
                lambda: fill(1, region, 0),
                backend.finish,
                lambda: ac.open_backend("opencl"),
            ]
            for use in uses:
                with pytest.raises(ac.BackendUnavailableError, match="spawn"):
                    use()
            region.free()
            backend.close()
            sys.exit(ledger.frees)
        assert os.wait()[1] == 0
        fill(16, region, 4)
        assert set(read(region)) == {4}
    """)


def test_importing_and_the_host_backend_start_no_driver():
    run_python("""
        import sys
        ac.list_plugins()
        ac.open_backend("host").allocate(8)
        assert "pyopencl" not in sys.modules
    """)


def test_buffers_dropped_after_close_on_a_busy_queue_share_one_wait():
    run_python("""
        import time
        ledger = Ledger()
        backend = ac.open_backend("opencl", ledger, pool=False)
        buffers = [backend.allocate(64).cl_buffer(backend.queue) for _ in range(20)]
        backend.close()
        threads = len(os.listdir('/proc/self/task'))
        with held(backend.queue):
            del buffers
            assert len(os.listdir('/proc/self/task')) <= threads + 1 and len(ledger.live) == 20
        while ledger.live:
            time.sleep(0.001)
    """)


@pytest.mark.parametrize("setup", ["host", "opencl", "gles"])
def test_an_exit_handler_from_before_the_import_finds_its_tensors(setup):
    program = f"""
import atexit
@atexit.register
def save():
    from support import kernel
    kernel(backend, "fill")(2, tensor, 7)
    print(tensor.numpy())
import allocator_core as ac
backend = ac.open_backend({setup!r})
tensor = backend.tensor(3, "u4")
tensor.copy_from([1, 2, 3])
"""
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    result = run(sys.executable, "-c", program, PYTHONPATH=path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[7 7 3]\n", "")


def test_ctrl_c_while_the_last_array_of_a_closed_backend_goes_is_not_lost():
    run_python("""
        import pytest, time
        ledger = Ledger()
        backend = ac.open_backend("opencl", ledger)
        buffer = backend.allocate(64).cl_buffer(backend.queue)
        backend.close()
        with held(backend.queue), pytest.raises(KeyboardInterrupt):
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            del buffer
            time.sleep(0.1)
        eventually(lambda: not ledger.live)
    """)


@pytest.mark.parametrize("hook", ["settrace", "setprofile"])
@pytest.mark.guest
def test_a_fork_ends_under_a_debugger_or_a_profiler(hook):
    run_python(
        f"""
        import sys
        backend = ac.open_backend("host", cache_seconds=0.05)
        backend.allocate(MIB)
        sys.{hook}(lambda *_: None)
        os.waitpid(os.fork() or os._exit(0), 0)
        eventually(lambda: not backend.stats().reserved_bytes)
        """,
        timeout=30,
    )
