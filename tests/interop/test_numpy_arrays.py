import asyncio
import contextvars
import ctypes
import gc
import itertools
import mmap
import os
import random
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import allocator_core as ac
from allocator_core.pool.attachment import Attachment
from support import KIB, MIB, Ledger, held, kernel, run_python, soon


@pytest.fixture
def host(open_backend):
    return open_backend("host")


def lies_in(ledger, array):
    starts = [(np.frombuffer(m, "u1").ctypes.data, size) for m, size in ledger.live.values()]
    return any(start <= array.ctypes.data < start + size for start, size in starts)


def resident_bytes():
    with open("/proc/self/statm") as figures:
        return int(figures.read().split()[1]) * mmap.PAGESIZE


class Calling(Ledger):
    """Does something of the test's choosing inside `allocate`."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def allocate(self, size, alignment):
        self.action()
        return super().allocate(size, alignment)


@pytest.mark.parametrize("count", [0, 1, 100, 5000, 1 << 20])
@pytest.mark.parametrize("pool", [True, False])
def test_arrays_are_aligned_and_lie_on_the_plugin(open_backend, count, pool):
    ledger = Ledger()
    backend = open_backend("host", ledger, pool=pool)
    with ac.use_for_numpy(backend):
        arrays = [np.empty(count), np.zeros(count), np.arange(count) * 2]
    assert all(lies_in(ledger, array) and array.ctypes.data % 64 == 0 for array in arrays)
    assert backend.stats().live_bytes == 3 * max(count * 8, 1)
    assert not lies_in(ledger, np.empty(count))
    del arrays
    assert backend.stats().live_regions == 0
    backend.trim()
    assert not ledger.live


def test_temporaries_are_pooled(host):
    with ac.use_for_numpy(host):
        x = np.ones(MIB // 8)
        x * 2 + x
        before = host.stats().upstream_allocations
        for _ in range(20):
            x * 2 + x
    assert host.stats().upstream_allocations == before


def test_a_trace_sees_even_the_smallest_arrays(host):
    with ac.use_for_numpy(host):
        np.empty(3)
        with ac.Tracer(host) as tracer:
            np.empty(3)
            kept = np.empty(3)
    trace = tracer.snapshot()
    assert [usage.regions for usage in trace.allocated_by_site()] == [1, 1]
    assert [region.size for region in trace.live_regions()] == [kept.nbytes]


@pytest.mark.guest
def test_blocks_nest_and_an_exception_restores_the_allocator(open_backend):
    outer, inner = open_backend("host"), open_backend("host")
    with ac.use_for_numpy(outer):
        with pytest.raises(KeyError), ac.use_for_numpy(inner):
            {}[np.empty(100).size]
        kept = np.empty(200)
    assert (outer.stats().live_bytes, inner.stats().peak_bytes) == (kept.nbytes, 800)
    assert get_handler_name() == "default_allocator"


@pytest.mark.parametrize("size", [24, 5000, 200 * KIB + 3, 40 * MIB + 5])
@pytest.mark.parametrize("shared", [False, True])
def test_zeros_clears_recycled_memory_and_nothing_else(open_backend, size, shared):
    with ac.use_for_numpy(open_backend("host", Ledger() if shared else None)):
        np.full(size * 3 + size // 4, 255, np.uint8)
        for _ in range(2):
            before, zeros, after = np.ones(size, "u1"), np.zeros(size, "u1"), np.ones(size, "u1")
            assert (before.all(), zeros.any(), after.all()) == (True, False, True)
            zeros[:] = 255
            del before, zeros, after


def test_zeros_clears_shared_pages_that_this_process_never_touched(open_backend, tmp_path):
    class OnFile(Ledger):
        def allocate(self, size, alignment):
            with tempfile.TemporaryFile(dir=tmp_path) as file:
                file.write(b"\xff" * size)
                file.flush()
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, size, os.POSIX_FADV_DONTNEED)
                return mmap.mmap(file.fileno(), size)

        def free(self, handle):
            handle.close()

    with ac.use_for_numpy(open_backend("host", OnFile())):
        assert not np.zeros(MIB, np.uint8).any()


def test_large_zeros_takes_no_pages_even_on_a_used_block(host):
    before = resident_bytes()
    with ac.use_for_numpy(host):
        np.ones(64 * MIB, np.uint8)
        arrays = [np.zeros(size, np.uint8) for size in (64 * MIB, 64 * MIB, *[8 * MIB] * 8)]
    assert resident_bytes() - before < 16 * MIB < sum(array.nbytes for array in arrays)


@pytest.mark.parametrize("size", [MIB + 100, 15 * MIB])
def test_zeros_that_are_barely_touched_stop_being_cleared(size):
    run_python(f"""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * PAGE

        with ac.use_for_numpy(ac.open_backend("host", cache_seconds=None)):
            _before = np.ones(100_001, np.uint8)
            np.ones({size}, np.uint8)
            full = resident()
            for _ in range(5):
                zeros = np.zeros({size}, np.uint8)
                assert resident() < full - {size} // 2
                assert not zeros[: 3 * PAGE].any() and not zeros[-3 * PAGE :].any()
                zeros[: 2 * PAGE] = zeros[-2 * PAGE :] = 1
                del zeros
    """)


def test_zeros_keeps_the_pages_of_a_plugin_that_may_have_pinned_them(open_backend):
    class Resident(Ledger):
        def allocate(self, size, alignment):
            return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)

        def free(self, handle):
            handle.close()

    before = resident_bytes()
    with ac.use_for_numpy(open_backend("host", Resident())):
        zeros = np.zeros(40 * MIB, np.uint8)
    assert resident_bytes() - before > zeros.nbytes // 2


def test_zeros_keeps_the_resident_pages_of_a_plugin_without_purge(open_backend):
    class Private(Ledger):
        def allocate(self, size, alignment):
            return mmap.mmap(-1, size, mmap.MAP_PRIVATE)

        def free(self, handle):
            handle.close()

    before = resident_bytes()
    with ac.use_for_numpy(open_backend("host", Private(), cache_seconds=None)):
        zeros = np.zeros(40 * MIB, np.uint8)
        assert resident_bytes() - before < 8 * MIB
        zeros[:] = 1
        del zeros
        zeros = np.zeros(40 * MIB, np.uint8)
    assert resident_bytes() - before > zeros.nbytes // 2
    assert not zeros.any()


def test_random_use_keeps_every_array_intact(host):
    choices, arrays = random.Random(1), {}
    with ac.use_for_numpy(host):
        for step in range(20_000):
            slot, count = choices.randrange(700), choices.choice([1, 7, 100, step % 3000 + 1])
            array, value = arrays.pop(slot, (np.empty(0, "i4"), 0))
            assert (array == value).all()
            if step % 3:
                array = np.full(count, step, "i4")
            else:
                kept = min(count, array.size)
                array.resize(count, refcheck=False)
                assert (array[:kept] == value).all()
                array[:] = step
            arrays[slot] = array, step
    del array
    assert host.stats().live_regions == len(arrays)
    arrays.clear()
    assert host.stats().live_bytes == 0


def test_files_and_text_are_read_onto_the_plugin(open_backend, tmp_path):
    ledger, numbers = Ledger(), np.arange(200_000.0)
    numbers.tofile(tmp_path / "binary")
    numbers.tofile(tmp_path / "text", sep="\n")
    with ac.use_for_numpy(open_backend("host", ledger)):
        arrays = [
            np.fromfile(tmp_path / "binary"),
            np.fromfile(tmp_path / "text", sep="\n"),
            np.fromstring((tmp_path / "text").read_text(), sep="\n"),
            np.loadtxt(tmp_path / "text"),
            np.fromiter(range(numbers.size), float),
        ]
    assert all(lies_in(ledger, array) and np.array_equal(array, numbers) for array in arrays)


def test_growing_in_small_steps_seldom_moves(host):
    with ac.use_for_numpy(host):
        array, addresses = np.empty(0), set()
        for count in range(1000, 1_000_000, 1000):
            array.resize(count, refcheck=False)
            addresses.add(array.ctypes.data)
    assert len(addresses) < 40


def test_arrays_outlive_the_backend_and_then_go_back():
    ledger = Ledger()
    with ac.open_backend("host", ledger) as backend, ac.use_for_numpy(backend):
        small, large, grown = np.arange(9), np.arange(MIB), np.arange(50)
        np.ones(3)
    assert backend.stats().live_regions == 3
    del backend
    gc.collect()
    grown.resize(5000, refcheck=False)
    assert (small.sum(), large[-1], grown.sum()) == (36, MIB - 1, 1225)
    del small, large
    assert not ledger.live


def test_numpy_takes_over_once_the_backend_is_closed(host):
    with ac.use_for_numpy(host):
        np.ones(10)
        host.close()
        assert (np.ones(10).sum(), np.zeros(MIB).sum()) == (10, 0)
        assert host.stats().reserved_bytes == 0
    with pytest.raises(ac.BackendUnavailableError, match="closed"), ac.use_for_numpy(host):
        pass


def test_exhaustion_is_a_memory_error_and_loses_nothing(open_backend):
    backend = open_backend("host", limit=MIB)
    with ac.use_for_numpy(backend):
        kept = np.arange(1000)
        for size in (MIB, 1 << 62):
            for make in (np.empty, np.zeros):
                with pytest.raises(MemoryError):
                    make(size, np.uint8)
        with pytest.raises(MemoryError):
            kept.resize(MIB, refcheck=False)
        assert kept.sum() == 499_500
        del kept
        for count in range(1, 60):
            np.empty(count * 200)
    assert backend.allocate(MIB).size == MIB


def test_a_fault_of_the_plugin_is_shown(open_backend, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))
    with ac.use_for_numpy(open_backend("host", Calling(lambda: 1 / 0))), pytest.raises(MemoryError):
        np.empty(10)
    assert seen == [ZeroDivisionError]


def test_ctrl_c_inside_a_callback_is_not_lost():
    run_python("""
        import signal, time
        class Interrupted(Ledger):
            def allocate(self, size, alignment):
                signal.raise_signal(signal.SIGINT)
                return super().allocate(size, alignment)
        try:
            with ac.use_for_numpy(ac.open_backend("host", Interrupted())):
                np.empty(10)
                time.sleep(0.01)
        except KeyboardInterrupt:
            pass
        else:
            raise AssertionError("lost")
    """)


def test_an_exception_in_flight_survives_the_last_free():
    ledger = Ledger()

    def last_array():
        with ac.open_backend("host", ledger) as backend, ac.use_for_numpy(backend):
            return np.ones(100)

    with pytest.raises(ZeroDivisionError):
        (last_array(), 1 / 0)
    assert not ledger.live


@pytest.mark.parametrize("first", ["array", "region"])
def test_the_plugin_may_itself_use_numpy(open_backend, first):
    class OnArrays(Ledger):
        def allocate(self, size, alignment):
            whole = np.zeros(size + alignment, np.uint8)
            return whole[-whole.ctypes.data % alignment :][:size]

        def free(self, handle):
            np.ones(MIB)

    backend = open_backend("host", OnArrays())
    with ac.use_for_numpy(backend):
        kept = np.empty(MIB, np.uint8) if first == "array" else backend.allocate(MIB)
        assert backend.stats().live_bytes == kept.size
        assert np.arange(MIB).sum() == MIB * (MIB - 1) // 2
        backend.trim()


def test_callbacks_work_without_the_gil(host):
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    from allocator_core.interop.numpy_handler import Handler

    capsule = Handler(host).capsule()
    get_pointer = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    handler = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"mem_handler")
    context, malloc, calloc, realloc, free = (pointer * 5).from_address(handler + 128)
    # Unlike PYFUNCTYPE, CFUNCTYPE lets go of the GIL.
    first = ctypes.CFUNCTYPE(pointer, pointer, size)(malloc)(context, MIB)
    second = ctypes.CFUNCTYPE(pointer, pointer, size, size)(calloc)(context, MIB, 2)
    first = ctypes.CFUNCTYPE(pointer, pointer, pointer, size)(realloc)(context, first, 4 * MIB)
    assert host.stats().live_bytes == 6 * MIB
    for data in (first, second):
        ctypes.CFUNCTYPE(None, pointer, pointer, size)(free)(context, data, MIB)
    assert host.stats().live_bytes == 0


def test_threads_share_a_backend(host):
    intact = []

    def work(seed):
        with ac.use_for_numpy(host):
            for count in random.Random(seed).choices([10, 3000, 70_000, 300_000], k=150):
                intact.append((np.zeros(count) + seed == seed).all())
                if count == 10:
                    host.trim()

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert intact == [True] * 600


@pytest.mark.guest
def test_other_tasks_keep_their_own_allocator(host):
    async def name(inside):
        if not inside:
            return get_handler_name()
        with ac.use_for_numpy(host):
            await asyncio.sleep(0.01)
            return get_handler_name()

    async def both():
        return await asyncio.gather(name(True), name(False))

    assert asyncio.run(both()) == ["allocator_core", "default_allocator"]


@pytest.mark.parametrize("setup", ["opencl-aligned_malloc", "opencl-aligned_malloc-mapped"])
def test_an_array_waits_for_the_kernel_of_the_blocks_last_owner(backend):
    fill, region = kernel(backend, "fill"), backend.allocate(4096)
    with held(backend.queue) as let_go, ac.use_for_numpy(backend):
        fill(1024, region, 7)
        del region
        soon(let_go)
        zeros = np.zeros(1024, np.uint32)
    backend.finish()
    assert backend.stats().peak_bytes == 4096
    assert not zeros.any()


@pytest.mark.parametrize(
    ("setup", "reason"), [("host-memfd", "descriptor"), ("opencl-cl_mem", "device")]
)
def test_other_sources_are_refused_with_the_reason(backend, reason):
    with pytest.raises(ac.BackendUnavailableError, match=reason), ac.use_for_numpy(backend):
        pass


@pytest.mark.parametrize("opened", ["'host'", "'host', Ledger()", "'opencl', Ledger()"])
def test_a_fork_leaves_each_process_its_own_arrays(opened):
    run_python(f"""
        with ac.use_for_numpy(ac.open_backend({opened})):
            arrays = [np.full(count, 1) for count in (10, MIB)]
            np.ones(20)
            readable, writable = os.pipe()
            if not (child := os.fork()):
                os.read(readable, 1)
                unchanged = all((array == 1).all() for array in arrays)
                for array in (*arrays, np.empty(20), np.empty(MIB)):
                    array[:] = 3
                del arrays, array
                os._exit(0 if unchanged and np.ones(MIB).all() else 1)
            arrays += [np.empty(20), np.empty(MIB)]
            for array in arrays:
                array[:] = 2
            os.write(writable, b"!")
            assert os.waitpid(child, 0)[1] == 0
            assert all((array == 2).all() for array in arrays)
    """)


def test_arrays_are_usable_and_freed_at_exit():
    printed = run_python("""
        import atexit
        atexit.register(lambda: print((kept + np.ones(MIB)).sum() / MIB))
        block = ac.use_for_numpy(ac.open_backend("host", Ledger()))
        block.__enter__()
        kept = np.ones(MIB)
        cycle = [np.ones(5), np.ones(MIB)]
        cycle.append(cycle)
        np.also_kept = os.also_kept = np.ones(2 * MIB)
    """)
    assert printed == "2.0\n"


def test_debug_mode_finds_an_overrun_of_an_array_and_nothing_else():
    with ac.open_backend("host", debug=True) as backend, ac.use_for_numpy(backend):
        assert not np.zeros(200 * KIB + 3, np.uint8).any()
        backend.finish()
        array = np.empty(100, np.uint8)
        ctypes.memset(array.ctypes.data + 100, 0, 8)
        with pytest.raises(ac.MemoryCorruptionError, match="test_numpy_arrays"):
            backend.finish()


@pytest.mark.parametrize("size", [1 << 10, 1 << 17])
def test_lasting_arrays_do_not_settle_in_larger_temporaries(open_backend, size):
    backend, lasting = open_backend("host"), []
    with ac.use_for_numpy(backend):
        for _ in range(500):
            np.empty(size, np.uint8)
            lasting.append(np.empty(size // 2 + 1, np.uint8))
    stats = backend.stats()
    assert stats.live_bytes == 500 * (size // 2 + 1)
    assert stats.peak_reserved_bytes < 1.6 * stats.peak_bytes


@pytest.mark.parametrize("size", [800, 1 << 15])
def test_many_freed_arrays_stay_within_the_cache_limit(size):
    ledger = Ledger()
    with ac.open_backend("host", ledger, cache_limit=2 * MIB) as backend, ac.use_for_numpy(backend):
        arrays = [np.empty(size, np.uint8) for _ in range(32 * MIB // size)]
        assert backend._pool.reserved_bytes >= 32 * MIB - size
        del arrays
        np.empty(1)
        assert backend._pool.reserved_bytes < 8 * MIB


@pytest.mark.parametrize("limit", [None, 8 * MIB])
def test_arrays_of_random_sizes_keep_their_bytes_and_are_counted_exactly(open_backend, limit):
    backend, rng, live = open_backend("host", limit=limit), random.Random(5), {}
    with ac.use_for_numpy(backend):
        for step in range(6000):
            place, size = rng.randrange(rng.choice([2, 40])), int(200_000 ** rng.random())
            if place in live:
                assert live[place].tobytes() == bytes([place]) * len(live[place])
            live[place] = np.full(size, place, np.uint8)
            if step % 1000 == 999:
                assert backend.stats().live_bytes == sum(map(len, live.values()))


def test_a_few_freed_arrays_do_not_hold_many_slabs_past_the_cache_limit():
    ledger = Ledger()
    with ac.open_backend("host", ledger, cache_limit=MIB) as backend, ac.use_for_numpy(backend):
        arrays = [np.empty(8000, np.uint8) for _ in range(4000)]
        arrays = arrays[::150]
        backend.stats()
        del arrays
        np.empty(1)
        assert ledger.live_bytes <= 2 * MIB


def test_a_child_takes_nothing_from_the_heap_of_its_parent():
    run_python("""
        backend = ac.open_backend("host", Ledger())
        with ac.use_for_numpy(backend):
            inherited = np.empty(MIB, np.uint8)
            if not (child := os.fork()):
                backend.stats()
                del inherited
                borrower = np.empty(100 * KIB, np.uint8)
                region = backend.allocate(500 * KIB)
                backend._pool.check()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_arrays_freed_before_a_fork_are_still_reused():
    run_python("""
        backend = ac.open_backend("host", limit=MIB)
        backend.allocate(MIB).free()
        with ac.use_for_numpy(backend):
            lasting = np.empty(100, np.uint8)
            np.empty(900 * KIB, np.uint8)
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        backend.allocate(900 * KIB)
    """)


def test_trim_gives_back_an_array_that_only_a_kernel_still_held(open_backend):
    backend = open_backend("opencl", "aligned_malloc")
    fill = kernel(backend, "fill")
    with held(backend.queue) as let_go, ac.use_for_numpy(backend):
        fill(1024, backend.import_memory(np.empty(1025, np.uint32)[1:]), 7)
        soon(let_go)
        backend.trim()
    assert backend.stats().reserved_bytes == 0


def test_an_array_freed_in_the_middle_of_close_goes_back():
    class Keeper(Attachment):
        def closing(self):
            arrays.clear()

    ledger, arrays = Ledger(), []
    with ac.open_backend("host", ledger) as backend:
        backend._pool.attach(Keeper())
        with ac.use_for_numpy(backend):
            arrays.append(np.empty(10))
    assert not ledger.live


def test_a_hit_and_its_free_never_take_the_gil(host, tmp_path):
    """A C thread allocates while this one keeps the GIL, and would wait for ever if it asked."""
    from allocator_core.interop.numpy_handler import Handler

    (tmp_path / "churn.c").write_text("""
        #define _GNU_SOURCE
        #include <pthread.h>
        #include <time.h>
        struct callbacks {
            void *context, *(*malloc)(void *, size_t), *(*calloc)(void *, size_t, size_t), *realloc;
            void (*free)(void *, void *, size_t);
        };
        static void *churn(void *handler) {
            struct callbacks *c = (void *) ((char *) handler + 128);
            for (size_t size = 1; size < 1 << 20; size += size / 2 + 1) {
                c->free(c->context, c->malloc(c->context, size), size);
                c->free(c->context, c->calloc(c->context, size, 1), size);
            }
            return 0;
        }
        int run(void *handler) {
            pthread_t thread;
            struct timespec deadline = {time(0) + 10, 0};
            pthread_create(&thread, 0, churn, handler);
            return pthread_timedjoin_np(thread, 0, &deadline);
        }
    """)
    library = tmp_path / "churn.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, tmp_path / "churn.c"], check=True)
    capsule = Handler(host).capsule()
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handler = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"mem_handler")
    [host.allocate(size) for size in [63 * KIB] * 16 + [MIB]]
    assert ctypes.PyDLL(library).run(ctypes.c_void_p(handler)) == 0
    assert host.stats().live_bytes == 0


def batches(backend):
    with ac.use_for_numpy(backend):
        yield from (np.ones(100) for _ in range(3))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_blocks_may_end_in_any_order(open_backend, order):
    backends = [open_backend("host") for _ in range(3)]
    generators = dict(enumerate(map(batches, backends)))
    for generator in generators.values():
        next(generator)
    for index in order:
        array = np.empty(7)
        assert backends[max(generators)].stats().live_bytes == array.nbytes
        del array
        generators.pop(index).close()
    assert get_handler_name() == "default_allocator"


@pytest.mark.guest
def test_a_block_that_ends_on_another_thread_serves_no_more(host):
    def start_and_end_elsewhere():
        generator = batches(host)
        next(generator)
        thread = threading.Thread(target=generator.close)
        thread.start()
        thread.join()
        return np.empty(100), get_handler_name()

    _array, name = contextvars.copy_context().run(start_and_end_elsewhere)
    assert (name, host.stats().live_bytes) == ("default_allocator", 0)


def test_ctrl_c_never_leaves_a_block_installed():
    run_python("""
        from numpy._core.multiarray import get_handler_name
        backend = ac.open_backend("host")
        def work():
            with ac.use_for_numpy(backend):
                np.empty(10)
        for _ in interrupted_at_random(work, 1000):
            assert get_handler_name() == "default_allocator"
        assert backend.stats().live_bytes == 0
    """)


def test_threads_that_share_a_decorated_function_each_leave_their_own_block(open_backend):
    entered, may_leave, seen = threading.Event(), threading.Event(), []

    @ac.use_for_numpy(open_backend("host"))
    def within(action):
        action()
        seen.append(get_handler_name())

    thread = threading.Thread(target=within, args=[lambda: (entered.set(), may_leave.wait(10))])
    within(lambda: (thread.start(), entered.wait(10)))
    seen.append(get_handler_name())
    may_leave.set()
    thread.join()
    assert seen == ["allocator_core", "default_allocator", "allocator_core"]


def test_a_plugin_that_makes_its_slabs_with_numpy_gets_none_from_its_own_pool(open_backend):
    class FromNumPy(ac.ICustomAllocator):
        def allocate(self, size, alignment):
            raw = np.empty(size + mmap.PAGESIZE, np.uint8)
            return raw[-raw.ctypes.data % mmap.PAGESIZE :][:size]

        def free(self, handle):
            pass

        def GetMemorySourceType(self):
            return ac.MemorySource.Malloc

    backend = open_backend("host", FromNumPy())
    with ac.use_for_numpy(backend):
        np.ones(MIB)
        kept = [np.full(100, value) for value in range(5000)][1::2]
        later = [np.full(10_000, -1) for _ in range(50)]
    assert [array[0] for array in kept] == list(range(1, 5000, 2))
    del kept, later
    assert backend.stats().live_bytes == 0


@pytest.mark.parametrize("step", ["backend.trim()", "pass"])
def test_the_records_of_many_small_arrays_go_back_with_them(step):
    run_python(f"""
        from allocator_core.testing.process import footprint

        backend, before = ac.open_backend("host", cache_seconds=0.1), footprint().resident
        with ac.use_for_numpy(backend):
            arrays = [np.empty(3) for _ in range(400_000)]
        above = [bytes(1000) for _ in range(100)]  # or the heap would shrink by itself
        del arrays
        {step}
        eventually(lambda: footprint().resident - before < 16 * MIB)
    """)


def may_lock_everything():
    """CAP_IPC_LOCK lifts the limit of a few MiB."""
    with open("/proc/self/status") as status:
        return any(int(line.split()[1], 16) >> 14 & 1 for line in status if "CapEff" in line)


@pytest.mark.skipif(not may_lock_everything(), reason="it needs CAP_IPC_LOCK")
@pytest.mark.parametrize("when", ["before", "after"])
def test_resident_memory_follows_the_pool_under_mlockall(when):
    run_python(f"""
        import ctypes
        from allocator_core.testing.process import footprint

        libc, future, on_fault = ctypes.CDLL(None), 2, 4
        backend = ac.open_backend("host")
        if {when!r} == "after":
            backend.allocate(MIB)
        assert libc.mlockall(future if {when!r} == "before" else 1 | future | on_fault) == 0
        before = footprint().resident
        with ac.use_for_numpy(backend):
            kept = np.ones(MIB, np.uint8)
            np.ones(64 * MIB, np.uint8)
        backend.trim()
        # The background thread's stack and the modules that load are locked too.
        grown, reserved = footprint().resident - before, backend.stats().reserved_bytes
        assert grown - 24 * MIB < reserved < 16 * MIB, (grown, reserved)
    """)
