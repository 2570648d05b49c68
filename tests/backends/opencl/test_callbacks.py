"""Waits that Ctrl-C ends, and the driver's word that it is done with memory."""

import mmap
import os
import signal
import threading

import numpy as np
import pyopencl as cl
import pytest

from allocator_core.backends.opencl.storage import DestructorWatch
from support import eventually, held, kernel, read, run_python, soon, write


@pytest.mark.parametrize("wait", ["map", "finish"])
@pytest.mark.parametrize("target", ["process", "another thread"])
def test_ctrl_c_ends_a_wait_for_a_device_that_is_still_busy(opencl, wait, target):
    region, add = opencl.allocate(4096), kernel(opencl, "add")
    write(region, 1)
    with held(opencl.queue):
        add(1024, region, region, 1)
        if target == "process":
            soon(lambda: os.kill(os.getpid(), signal.SIGINT))
        else:
            soon(lambda: signal.pthread_kill(threading.get_ident(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            region.map("r") if wait == "map" else opencl.finish()
        add(1024, region, region, 1)
    assert set(read(region)) == {3}


def test_another_thread_waits_too(opencl):
    region, seen = opencl.allocate(4096), []
    with held(opencl.queue):
        kernel(opencl, "fill")(1024, region, 5)
        thread = threading.Thread(target=lambda: seen.extend(read(region)))
        thread.start()
        thread.join(0.03)
        assert not seen
    thread.join()
    assert set(seen) == {5}


@pytest.mark.unified_memory
def test_a_root_is_destroyed_only_after_the_commands_on_its_parts(open_backend):
    backend, memory = open_backend("opencl"), mmap.mmap(-1, 8192)
    root = cl.Buffer(backend.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
    watch = DestructorWatch(root)
    DestructorWatch(root)  # Its callback comes after it is gone.
    with held(backend.queue):
        cl.enqueue_fill_buffer(backend.queue, root.get_sub_region(0, 64), np.uint8(1), 0, 64)
        root.release()
        assert not watch.has_fired()
    backend.queue.finish()
    eventually(watch.has_fired)
    assert memory[0] == 1


@pytest.mark.unified_memory
def test_random_interrupts_leave_no_map_of_the_drivers_open():
    run_python("""
        import pyopencl as cl, random
        from allocator_core.backends.opencl.sharing_probe import Sharing, SharingProbe
        SharingProbe.sharing = lambda *_: Sharing.MAPPED
        backend = ac.open_backend("opencl")
        region, add = backend.allocate(4096), kernel(backend, "add")
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def frame():
            write(region, 1)
            add(1024, region, region, 1)
            assert set(read(region)) == {2}

        frame()
        random.seed(0)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                while True:
                    frame()
            except KeyboardInterrupt:
                region.unmap()
        backend.finish()
        frame()
        def maps():
            return sum(isinstance(each, cl.MemoryMap) for each in gc.get_objects())
        assert maps() <= 1  # the region's spare one
        backend.close()
        assert maps() == 0
    """)
