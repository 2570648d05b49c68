"""Ctrl-C, signal handlers and finalisers in the middle of a backend's own calls.

Each test runs in a process of its own, since the usual failure is a crash or a hang.
"""

import textwrap

import pytest

from support import run_python

PRELUDE = '''
import itertools, sys, time
import pyopencl as cl

def interrupted(step, action, work):
    """Do `work`, with `action` at the `step`th place where Python would run a signal handler.

    Tell whether there were that many.
    """
    places = itertools.count()
    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(places) == step:
            action()
    try:
        sys.setprofile(profile)
        work()
    except (KeyboardInterrupt, ac.RegionFreedError, ac.BackendUnavailableError, ac.MappingError):
        pass
    finally:
        sys.setprofile(None)
    return next(places) > step

def ctrl_c():
    interrupt()

def submit_fill(backend, region, before=int, after=int):
    def command(views):
        before()
        event = cl.enqueue_fill_buffer(backend.queue, views[0], np.uint32(7), 0, region.size)
        backend.queue.flush()
        after()
        return event
    backend.submit(command, [region], [True])
'''


def run(source):
    run_python(PRELUDE + textwrap.dedent(source))


def test_a_command_interrupted_after_it_was_enqueued_keeps_its_memory():
    run("""
        ledger = Ledger()
        backend = ac.open_backend("opencl", ledger, pool=False)
        region = backend.allocate(MIB)
        with held(backend.queue):
            interrupted(-1, None, lambda: submit_fill(backend, region, after=ctrl_c))
            region.free()
            backend.stats()
            assert ledger.frees == 0
        backend.finish()
        assert ledger.frees == 1
    """)


def test_a_command_that_another_overtakes_keeps_its_memory():
    run("""
        ledger = Ledger()
        backend = ac.open_backend("opencl", ledger, pool=False)
        region, gate = backend.allocate(MIB), cl.UserEvent(backend.context)
        def finaliser():
            backend.finish()
            cl.enqueue_barrier(backend.queue, wait_for=[gate])
        submit_fill(backend, region, before=finaliser)
        region.free()
        frees_while_held = ledger.frees
        gate.set_status(cl.command_execution_status.COMPLETE)
        backend.finish()
        assert (frees_while_held, ledger.frees) == (0, 1)
    """)


def test_closing_in_the_middle_of_a_launch_waits_for_it():
    run("""
        ledger = Ledger()
        backend = ac.open_backend("opencl", ledger)
        submit_fill(backend, backend.allocate(MIB), before=backend.close)
        eventually(lambda: not ledger.live)
    """)


@pytest.mark.parametrize("source", ["Malloc", "DmaBuf"])
@pytest.mark.parametrize("action", ["backend.close", "lambda: [r.free() for r in regions]"])
def test_closing_or_freeing_at_any_point_loses_nothing(source, action):
    run(f"""
        def work():
            regions.append(backend.allocate(5000))
            regions[0].map()
            regions[0].unmap()
            kernel(backend, "fill")(4, regions[0], 1)
            if regions[0].source == ac.MemorySource.DmaBuf:
                regions[0].fileno()
            regions[0].free()
        for step in itertools.count():
            ledger, regions = Ledger(ac.MemorySource.{source}), []
            backend = ac.open_backend("host", ledger, cache_limit=step % 2 * MIB)
            if not interrupted(step, {action}, work):
                break
            del regions[:]
            if not backend._pool.closed:
                write(backend.allocate(5000), 1)
                assert backend.stats().live_regions == 0
            backend.close()
            eventually(lambda: not ledger.live)
        assert step > 20
    """)


@pytest.mark.parametrize("setup", ["host", "opencl", "gles"])
@pytest.mark.parametrize("pool", [True, False])
def test_ctrl_c_at_any_point_leaves_the_backend_whole(setup, pool):
    run(f"""
        sys.unraisablehook = lambda failure: None
        backend = ac.open_backend({setup!r}, Ledger(), pool={pool}, limit=MIB)
        fill = kernel(backend, "fill")
        def work():
            region = backend.allocate(5000)
            region.subregion(0, 4).map()
            fill(4, region, 1)
            read(region)
            region.free()
            backend.trim()
        work()  # pyopencl's first use takes locks that it doesn't guard from Ctrl-C.
        for step in itertools.count():
            if not interrupted(step, ctrl_c, work):
                break
            whole = backend.allocate(MIB)
            fill(MIB // 4, whole, step)
            assert read(whole)[-1] == step
            whole.free()
            backend.trim()
            backend._pool.check()
            assert backend.stats().live_regions == backend.stats().reserved_bytes == 0
        assert step > 20
    """)


@pytest.mark.parametrize("action", ["ctrl_c", "backend.stats", "backend.trim"])
def test_a_loan_to_cuda_that_is_interrupted_at_any_point_is_kept_whole_or_ended(action):
    run(f"""
        import gpus, pytest
        from profiles import PROFILES
        sys.unraisablehook = lambda failure: None
        patch, cuda = pytest.MonkeyPatch(), None
        if not gpus.has_cuda():
            cuda = gpus.stand_in_for("opencl", patch, lambda name: PROFILES[name](patch))
        library = gpus.library_named(gpus.library_names()[0], cuda)
        gpus.LATE_SECONDS = 0.002
        backend = ac.open_backend("opencl", gpus.CudaAllocator())
        def work():
            capsules.append(tensor.__dlpack__())
            capsules.append(tensor.__dlpack__())
            del capsules[:]
            backend.stats()
        for step in itertools.count():
            tensor, capsules = backend.tensor(16, np.int32), []
            view = library.view(tensor)
            if not interrupted(step, {action}, work):
                break
            library.fill_late(view, step) if cuda else view.fill_(step)
            assert (tensor.numpy() == step).all()
            tensor = view = capsules = None
            backend.trim()
            assert backend.stats().live_regions == backend.stats().reserved_bytes == 0
        assert step > 20
    """)


@pytest.mark.parametrize("call", ["region.free", "backend.close"])
def test_ctrl_c_at_any_point_loses_no_on_release_and_no_slab(call):
    run(f"""
        gc.freeze()
        for step in itertools.count():
            ledger, calls = Ledger(), []
            backend = ac.open_backend("host", ledger)
            backend.allocate(MIB)
            region = backend.import_memory(np.zeros(8), on_release=lambda: calls.append(step))
            if not interrupted(step, ctrl_c, {call}):
                break
            assert not backend._pool.lock.is_mine()
            del backend, region
            eventually(lambda: calls == [step] and not ledger.live)
        assert step > 5
    """)


@pytest.mark.parametrize("transfer", ["download", "upload"])
def test_a_transfer_interrupted_after_it_was_enqueued_keeps_its_memory(transfer):
    run(f"""
        from allocator_core.backends.opencl.mirror import MirroredStorage
        backend = ac.open_backend("opencl", "cl_mem", pool=False)
        region, fill = backend.allocate(MIB), kernel(backend, "fill")
        write(region, 1)
        if {transfer!r} == "download":
            fill(4, region, 2)
        backend.finish()
        enqueue = MirroredStorage.{transfer}
        MirroredStorage.{transfer} = lambda *arguments: (enqueue(*arguments), ctrl_c())
        with held(backend._manager.timeline.ready), held(backend._manager.timeline.uploads):
            interrupted(-1, None, lambda: (fill(4, region, 3), backend.finish(), region.map()))
            region.free()
            assert backend.stats().reserved_bytes == MIB
        backend.finish()
        assert backend.stats().reserved_bytes == 0
    """)


def test_ctrl_c_at_any_point_keeps_views_going_newest_first():
    run("""
        from allocator_core.backends.opencl import release_order, storage
        sys.unraisablehook = lambda failure: None
        release_order.matters = lambda device: True
        backend = ac.open_backend("opencl", "cl_mem", pool=False)
        fill, made, real = kernel(backend, "fill"), [], storage.BufferStorage.make_view
        class Tag:
            def __init__(self, order, number):
                self.order, self.number = order, number
            def __del__(self):
                self.order.append(self.number)
        def tagged(self, offset, size):
            view = real(self, offset, size)
            view.tag = Tag(made[-1], size)
            return view
        storage.BufferStorage.make_view = tagged
        for step in itertools.count():
            made.append([])
            region = backend.allocate(4096)
            for size in (1024, 2048, 4096):
                fill(1, region.subregion(0, size), 1)
                read(region.subregion(0, size))
            backend.finish()
            if not interrupted(step, ctrl_c, region.free):
                break
            del region
            backend.trim()
        assert step > 10
        assert [order for order in made if order != sorted(order, reverse=True)] == []
    """)


@pytest.mark.parametrize(
    "opened",
    ["'host', 'memfd'", "'host', Ledger()", "'opencl'", "'opencl', 'memfd'", "'opencl', 'cl_mem'"],
)
def test_a_thousand_random_interrupts_leave_no_map_open_and_nothing_leaked(opened):
    run_python(f"""
        backend = ac.open_backend({opened})
        tensor, fill, owner = backend.tensor(64, np.uint32), kernel(backend, "fill"), placed(64)
        def work():
            fill(64, tensor, 1)
            with tensor.map() as values:
                values[0] = 2
            tensor.copy_from(tensor.numpy())
            fill(64, backend.import_memory(owner), 3)
            write(backend.allocate(100 * KIB), 4)
            backend.trim()
        work()
        before = open_descriptors(), backend.stats().reserved_bytes
        for _ in interrupted_at_random(work, 1000, 1e-3):
            assert tensor.region.address is None
            fill(64, tensor, 5)
        gc.collect()
        backend.trim()
        assert set(tensor.numpy()) == {{5}} and backend.stats().live_regions == 1
        assert (open_descriptors(), backend.stats().reserved_bytes) == before
        backend.close()
        assert not getattr(backend.allocator, "live", None)
    """)


def test_a_map_that_was_taken_without_with_survives_an_unrelated_exception(open_backend):
    region, arrays = open_backend("host").allocate(8), []

    def taken():
        mapping = region.map()
        arrays.append(mapping.array)
        return mapping

    with pytest.raises(ZeroDivisionError):
        (taken(), 1 / 0)
    assert arrays[0].flags.writeable
    region.unmap()
    with pytest.raises(ZeroDivisionError):
        (region.map(), 1 / 0)
    assert region.address is None
