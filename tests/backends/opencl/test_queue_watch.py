"""Every queue that pyopencl makes in a backend's context is safe, with no `add_queue`."""

import concurrent.futures
import gc
import threading
import time
import types
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
from allocator_core.backends.opencl.queue_watch import private_queue
from support import MIB, eventually, held, kernel, read, run_python, write

pytestmark = pytest.mark.guest
SIZE = 4096


class NamedQueue(cl.CommandQueue):
    def __init__(self, name, context):
        self.name = name
        super().__init__(context)


class DelegatingQueue(cl.CommandQueue):
    """None of its attributes can be read until its constructor is over."""

    def __init__(self, context):
        super().__init__(context)
        self.settings = types.SimpleNamespace(context=context, properties=0)

    context = property(lambda self: self.settings.context)
    properties = property(lambda self: self.settings.properties)

    def __getattr__(self, name):
        return getattr(self.settings, name)


def on_another_thread(backend):
    made = []
    thread = threading.Thread(target=lambda: made.append(cl.CommandQueue(backend.context)))
    thread.start()
    thread.join()
    return made.pop()


def of_another_library(backend):
    theirs = private_queue(backend.context, backend.device, 0)
    return cl.CommandQueue.from_int_ptr(theirs.int_ptr)


def back_from_an_event(backend, ask=lambda event: event.command_queue):
    event = cl.enqueue_marker(cl.CommandQueue(backend.context))
    backend.finish()
    backend.allocate(1).cl_buffer(backend.queue)
    return ask(event)


MAKERS = {
    "plain": lambda backend: cl.CommandQueue(backend.context),
    "by keyword": lambda backend: cl.CommandQueue(device=backend.device, context=backend.context),
    "subclass": lambda backend: NamedQueue("second", backend.context),
    "bare subclass": lambda backend: type("Bare", (cl.CommandQueue,), {})(backend.context),
    "delegating subclass": lambda backend: DelegatingQueue(backend.context),
    "thread": on_another_thread,
    "from_int_ptr": of_another_library,
    "from an event": back_from_an_event,
    "from an event's info": lambda backend: back_from_an_event(
        backend, lambda event: event.get_info(cl.event_info.COMMAND_QUEUE)
    ),
}


def fill(queue, buffer, value, wait_for=None):
    event = cl.enqueue_fill_buffer(queue, buffer, np.uint32(value), 0, SIZE, wait_for=wait_for)
    queue.flush()
    return event


def heir_is_safe(backend, make_queue):
    """A late write on a queue that is dropped at once mustn't reach the memory's next owner."""
    gate = cl.UserEvent(backend.context)
    buffer = backend.allocate(SIZE).cl_buffer(backend.queue)
    late = fill(make_queue(), buffer, 1, [gate])
    del buffer
    heir = backend.allocate(SIZE)
    write(heir, 2)
    gate.set_status(cl.command_execution_status.COMPLETE)
    late.wait()
    return set(read(heir)) == {2}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_queue_that_is_made_used_and_dropped_is_safe(open_backend, maker):
    backend = open_backend("opencl")
    assert heir_is_safe(backend, lambda: MAKERS[maker](backend))


@pytest.mark.unified_memory
def test_the_check_fails_for_a_queue_that_the_backend_cannot_see(open_backend):
    backend = open_backend("opencl")
    hidden = private_queue(backend.context, backend.device, 0)
    assert not heir_is_safe(backend, lambda: hidden)


TRACERS = {
    "wrapper": """
        for name in ("__init__", "from_int_ptr"):
            plain = getattr(cl.CommandQueue, name)
            setattr(cl.CommandQueue, name, functools.wraps(plain)(lambda *a, f=plain: f(*a)))
    """,
    "frozen callable": """
        cl.CommandQueue.__init__ = functools.partialmethod(cl.CommandQueue.__init__)
        cl.CommandQueue.from_int_ptr = functools.partial(cl.CommandQueue.from_int_ptr)
        gc.freeze()
    """,
    "subclass": """
        cl.CommandQueue = type("Traced", (cl.CommandQueue,), {})
    """,
}


@pytest.mark.parametrize(
    ("tracer", "when"), [*((tracer, "before") for tracer in TRACERS), ("wrapper", "after")]
)
def test_a_tracer_hides_no_queue(tracer, when):
    run_python(f"""
        import functools, pyopencl as cl
        if {when == "after"}:
            backend = ac.open_backend("opencl")
        {TRACERS[tracer]}
        if {when == "before"}:
            backend = ac.open_backend("opencl")
        sys.path.append({str(Path(__file__).parent)!r})
        from test_queue_watch import MAKERS, heir_is_safe
        for maker in ("plain", "subclass", "from_int_ptr"):
            assert heir_is_safe(backend, lambda: MAKERS[maker](backend)), maker
    """)


@pytest.mark.parametrize("unheard", ["__init__", "from_int_ptr", "get_info", "release"])
def test_no_buffer_is_shared_where_the_hook_fails(unheard):
    run_python(f"""
        import pyopencl as cl, pytest
        from allocator_core.backends.opencl import pyopencl_internals as internals
        observe = internals.observe
        internals.observe = lambda *given: given[0].__name__ == {unheard!r} or observe(*given)
        backend = ac.open_backend("opencl")
        region, theirs = backend.allocate(64), cl.Buffer(backend.context, 0, 64)
        for share in (
            lambda: region.cl_buffer(backend.queue),
            lambda: ac.pyopencl_allocator(backend),
            lambda: backend.import_memory(theirs),
        ):
            with pytest.raises(ac.AllocatorError, match="isn't told of"):
                share()
        kernel(backend, "fill")(16, region, 3)
        assert set(read(region)) == {{3}}
    """)


def test_one_queue_may_take_anothers_place(open_backend):
    backend = open_backend("opencl")
    queues = [cl.CommandQueue(backend.context)]

    def replace():
        queues.clear()
        queues.append(cl.CommandQueue(backend.context))
        return queues[0]

    assert all(heir_is_safe(backend, replace) for _ in range(3))


def test_a_queue_made_after_the_buffer_follows_the_earlier_owner(opencl):
    with held(opencl.queue):
        fill(opencl.queue, opencl.allocate(SIZE).cl_buffer(opencl.queue), 1)
        heir = opencl.allocate(SIZE)
        buffer = heir.cl_buffer(opencl.queue)
        fill(cl.CommandQueue(opencl.context), buffer, 2)
        time.sleep(0.03)
    assert set(read(heir)) == {2}


def test_a_queue_made_later_follows_a_kernel_on_a_held_buffer(opencl):
    region = opencl.allocate(SIZE)
    buffer = region.cl_buffer(opencl.queue)
    with held(opencl.queue):
        kernel(opencl, "fill")(SIZE // 4, region, 1)
        fill(cl.CommandQueue(opencl.context), buffer, 2)
        time.sleep(0.03)
    assert set(read(region)) == {2}


def test_an_idle_queue_holds_back_a_bounded_amount(open_backend):
    backend = open_backend("opencl", "cl_mem")
    _idle = cl.CommandQueue(backend.context)
    with held(backend.queue):
        for _ in range(60):
            fill(backend.queue, backend.allocate(4 * MIB).cl_buffer(backend.queue), 1)
        assert backend.stats().reserved_bytes <= 64 * MIB


def test_a_stuck_queue_does_not_stop_the_backends_own(open_backend):
    backend = open_backend("opencl")
    fill(backend.queue, backend.allocate(SIZE).cl_buffer(backend.queue), 1)
    with held(stuck := cl.CommandQueue(backend.context)):
        for number in range(30):
            event = fill(backend.queue, backend.allocate(SIZE).cl_buffer(backend.queue), number)
        eventually(lambda: event.command_execution_status == 0)
    del stuck


def test_each_backend_of_a_context_knows_its_queues_and_no_others(open_backend):
    first, elsewhere = open_backend("opencl"), open_backend("opencl")
    queue = cl.CommandQueue(first.context)
    second = open_backend("opencl", queue=queue)
    assert heir_is_safe(first, lambda: queue)
    assert heir_is_safe(second, lambda: first.queue)
    assert [len(each._queues.others) for each in (first, second, elsewhere)] == [1, 1, 0]


@pytest.mark.parametrize("freeze", ["", "gc.freeze()"])
def test_queues_that_are_older_than_the_backend_are_found(freeze):
    assert run_python(f"""
        import pyopencl as cl, warnings
        from allocator_core.backends.opencl.devices import choose_device
        warnings.simplefilter("error")
        context = cl.Context([choose_device()])
        nested = {{"queues": [cl.CommandQueue(context)]}}
        with cl.CommandQueue(context) as ended:
            pass

        def main():
            local = cl.CommandQueue(context)
            {freeze}
            frozen = gc.get_freeze_count()
            backend = ac.open_backend("opencl", queue=cl.CommandQueue(context))
            assert {{local.int_ptr, nested["queues"][0].int_ptr}} <= set(backend._queues.others)
            assert gc.get_freeze_count() <= frozen
            print("found")
        main()
    """)


def test_a_queue_in_each_round_takes_no_pass_over_the_heap_and_is_forgotten(
    open_backend, monkeypatch
):
    backend = open_backend("opencl")
    monkeypatch.setattr(gc, "get_objects", None)
    for _ in range(100):
        buffer = backend.allocate(SIZE).cl_buffer(backend.queue)
        fill(cl.CommandQueue(backend.context), buffer, 1).wait()
    eventually(lambda: not backend._queues.has_other_queues())


def test_queues_that_two_backends_were_told_of_are_forgotten(open_backend):
    first = open_backend("opencl")
    backends = first, open_backend("opencl", queue=first.queue)
    for _ in range(60):
        queue = cl.CommandQueue(first.context)
        for backend in backends:
            fill(queue, backend.allocate(SIZE).cl_buffer(queue), 1).wait()
            backend.finish()
    assert all(len(backend._queues.others) < 10 for backend in backends)


def test_a_named_queue_stays_known_while_another_library_holds_it(open_backend):
    backend = open_backend("opencl")
    theirs = private_queue(backend.context, backend.device, 0)
    backend.add_queue(cl.CommandQueue.from_int_ptr(theirs.int_ptr))
    assert all(heir_is_safe(backend, lambda: theirs) for _ in range(2))


def test_other_queues_delay_nothing_until_a_buffer_is_shared():
    backend = ac.open_backend("opencl")
    with held(cl.CommandQueue(backend.context)):
        region = backend.allocate(SIZE)
        write(region, 3)
        backend.finish()
        assert set(read(region)) == {3}
        backend.close()


def test_threads_make_use_and_drop_queues_at_once(open_backend):
    backend = open_backend("opencl")
    allocator = ac.pyopencl_allocator(backend)

    def work(number):
        result = np.empty(SIZE // 4, np.uint32)
        for _ in range(40):
            fill(cl.CommandQueue(backend.context), allocator(SIZE), 0xBAD)
            queue, buffer = cl.CommandQueue(backend.context), allocator(SIZE)
            fill(queue, buffer, number)
            cl.enqueue_copy(queue, result, buffer)
            assert set(result) == {number}

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
