"""No owner sees another's writes: proved with work that user events hold back."""

import gc
import time

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
from support import KIB, MIB, Ledger, finish, held, kernel, read, soon, write

WORDS = 1024
SIZE = 4 * WORDS


def fill_on(queue, buffer, value):
    cl.enqueue_fill_buffer(queue, buffer, np.uint32(value), 0, buffer.size)
    queue.flush()


def read_on(queue, buffer):
    words = np.empty(buffer.size // 4, np.uint32)
    cl.enqueue_copy(queue, words, buffer)
    return words


def test_a_busy_block_goes_at_once_to_new_work_on_the_same_queue(opencl):
    add, fill = kernel(opencl, "add"), kernel(opencl, "fill")
    x = opencl.allocate(MIB)
    fill(MIB // 4, x, 0)
    with held(opencl.queue):
        for _ in range(300):
            y = opencl.allocate(MIB)
            add(MIB // 4, x, y, 1)
            x = y
        assert opencl.stats().reserved_bytes <= 2 * MIB
    assert set(read(x)) == {300}


def test_busy_temporaries_of_changing_sizes_stay_small(open_backend):
    backend = open_backend("opencl")
    fill = kernel(backend, "fill")
    backend.allocate(4 * MIB)
    with held(backend.queue):
        for size in range(MIB, 4 * MIB, 50_000):
            fill(1, backend.allocate(size), 0)
        assert backend.stats().reserved_bytes < 12 * MIB


@pytest.mark.parametrize("successor_size", [SIZE, SIZE // 2, 64 * KIB])
def test_the_host_waits_for_the_earlier_owner(opencl, successor_size):
    earlier = [opencl.allocate(SIZE) for _ in range(16)]
    fill = kernel(opencl, "fill")
    with held(opencl.queue) as let_go:
        while earlier:
            fill(WORDS, earlier.pop(), 1)
        successor = opencl.allocate(successor_size)
        soon(let_go)
        write(successor, 2)
    opencl.finish()
    assert set(read(successor)) == {2}


@pytest.mark.parametrize("own_queue", [True, False])
@pytest.mark.parametrize("successor_uses", ["host", "kernel", "third queue"])
def test_the_callers_commands_never_reach_the_next_owner(opencl, own_queue, successor_uses):
    queue = cl.CommandQueue(opencl.context) if own_queue else opencl.queue
    third = cl.CommandQueue(opencl.context)
    earlier = opencl.allocate(SIZE)
    buffer = earlier.cl_buffer(queue)
    with held(queue) as let_go:
        fill_on(queue, buffer, 1)
        del earlier, buffer
        successor = opencl.allocate(SIZE)
        soon(let_go)
        if successor_uses == "host":
            write(successor, 2)
        elif successor_uses == "kernel":
            kernel(opencl, "fill")(WORDS, successor, 2)
            finish(opencl.queue)
        else:
            fill_on(third, successor.cl_buffer(third), 2)
            finish(third)
    opencl.finish()
    assert set(read(successor)) == {2}


def test_a_queue_added_later_does_not_overtake_the_earlier_owner(opencl):
    queue = cl.CommandQueue(opencl.context)
    with held(opencl.queue) as let_go:
        kernel(opencl, "fill")(WORDS, opencl.allocate(SIZE), 1)
        successor = opencl.allocate(SIZE)
        buffer = successor.cl_buffer(opencl.queue)
        opencl.add_queue(queue)
        soon(let_go)
        fill_on(queue, buffer, 2)
        finish(queue)
    assert set(read(successor)) == {2}


def test_host_kernels_and_another_queue_take_turns_on_one_region(opencl):
    queue = cl.CommandQueue(opencl.context)
    region, add = opencl.allocate(SIZE), kernel(opencl, "add")
    write(region, 1)
    buffer = region.cl_buffer(queue)
    assert set(read_on(queue, buffer)) == {1}
    write(region, 2)
    assert set(read_on(queue, buffer)) == {2}
    with held(queue) as let_go:
        fill_on(queue, buffer, 3)
        add(WORDS, region, region, 10)
        soon(let_go)
        assert set(read_on(queue, buffer)) == {13}
    with held(queue) as let_go:
        fill_on(queue, buffer, 4)
        soon(let_go)
        assert set(read(region)) == {4}


def test_exhaustion_waits_for_pending_blocks_first(open_backend):
    backend = open_backend("opencl", limit=MIB)
    queue = cl.CommandQueue(backend.context)
    with held(queue) as let_go:
        fill_on(queue, backend.allocate(MIB).cl_buffer(queue), 1)
        soon(let_go)
        successor = backend.allocate(MIB)
        write(successor, 2)
    finish(queue)
    assert set(read(successor)) == {2}


def test_blocks_from_another_queue_are_reused_once_it_is_done(opencl):
    queue = cl.CommandQueue(opencl.context)
    for _ in range(50):
        fill_on(queue, opencl.allocate(MIB).cl_buffer(queue), 1)
        finish(queue)
    assert opencl.stats().peak_reserved_bytes <= 3 * MIB


def test_an_idle_region_maps_while_the_queue_is_busy(opencl):
    idle, busy, fill = opencl.allocate(SIZE), opencl.allocate(SIZE), kernel(opencl, "fill")
    fill(WORDS, idle, 5)
    finish(opencl.queue)
    with held(opencl.queue):
        fill(WORDS, busy, 6)
        waiting = busy.map("r", blocking=False)
        assert set(read(idle)) == {5}
        write(idle, 7)
        assert set(read(idle)) == {7}
    assert set(waiting.array.view("u4")) == {6}


def test_a_held_buffer_keeps_its_memory_past_free_and_close(opencl):
    region = opencl.allocate(SIZE)
    write(region, 1)
    queue = opencl.queue
    buffer = region.cl_buffer(queue)
    region.free()
    write(opencl.allocate(SIZE), 2)
    opencl.close()
    assert set(read_on(queue, buffer)) == {1}
    del buffer
    assert opencl.stats().reserved_bytes == 0


def test_releasing_an_exported_buffer_leaves_the_region_whole(opencl):
    region = opencl.allocate(SIZE)
    region.cl_buffer(opencl.queue).release()
    kernel(opencl, "fill")(WORDS, region, 3)
    assert set(read(region)) == {3}


@pytest.mark.parametrize("last_holder", ["region", "buffer after close"])
def test_memory_outlives_a_dropped_backend_while_a_command_needs_it(last_holder):
    ledger = Ledger()
    backend = ac.open_backend("opencl", ledger)
    queue, region = backend.queue, backend.allocate(SIZE)
    if last_holder == "region":
        with held(queue):
            kernel(backend, "fill")(WORDS, region, 1)
            del backend, region
            gc.collect()
            assert ledger.live
    else:
        buffer = region.cl_buffer(queue)
        backend.close()
        with held(queue):
            fill_on(queue, buffer, 1)
            del buffer
            assert ledger.live
    deadline = time.monotonic() + 20
    while ledger.live and time.monotonic() < deadline:
        time.sleep(0.005)
    assert ledger.frees == 1


def test_an_unpooled_region_goes_back_only_after_its_kernel(open_backend):
    ledger = Ledger()
    backend = open_backend("opencl", ledger, pool=False)
    with held(backend.queue):
        region = backend.allocate(SIZE)
        kernel(backend, "fill")(WORDS, region, 1)
        region.free()
        assert backend.stats().reserved_bytes == SIZE
    backend.finish()
    assert not ledger.live


def test_a_buffer_needs_a_queue_of_the_context_and_an_aligned_offset(opencl):
    region = opencl.allocate(SIZE)
    with pytest.raises(TypeError, match="CommandQueue"):
        region.cl_buffer(None)
    with pytest.raises(ValueError, match="another context"):
        region.cl_buffer(cl.CommandQueue(cl.Context([opencl.device])))
    with pytest.raises(ValueError, match="multiple of"):
        region.subregion(4, 4).cl_buffer(opencl.queue)


@pytest.mark.parametrize("notice", ["by polling", "by a map"])
def test_a_finished_command_is_still_waited_for(open_backend, monkeypatch, notice):
    """By the specification, asking for an event's status is no synchronisation point."""
    backend = open_backend("opencl")
    region, waited, wait = backend.allocate(SIZE), [], cl.Event.wait
    kernel(backend, "fill")(WORDS, region, 1)
    finish(backend.queue)
    monkeypatch.setattr(cl.Event, "wait", lambda e: (waited.append(e.command_type), wait(e)))
    backend.stats() if notice == "by polling" else read(region)
    assert cl.command_type.NDRANGE_KERNEL in waited


@pytest.mark.parametrize("interruption", ["Ctrl-C", "finaliser"])
def test_an_interrupted_poll_leaves_a_finished_command_independent_of_later_ones(
    open_backend, monkeypatch, interruption
):
    backend, seen, wait = open_backend("opencl"), [], cl.Event.wait
    fill, first, second = kernel(backend, "fill"), backend.allocate(SIZE), backend.allocate(SIZE)
    fill(WORDS, second, 0)
    backend.finish()

    def interrupted_wait(event):
        monkeypatch.setattr(cl.Event, "wait", wait)
        if interruption == "Ctrl-C":
            raise KeyboardInterrupt
        seen.extend(read(first))
        wait(event)

    fill(WORDS, first, 1)
    finish(backend.queue)
    with held(backend.queue):
        fill(WORDS, second, 2)
        monkeypatch.setattr(cl.Event, "wait", interrupted_wait)
        try:
            backend.stats()
        except KeyboardInterrupt:
            seen.extend(read(first))
    assert set(seen) == {1}
