"""Ctrl-C comes during a call into C, which then drops its arguments before Python raises it."""

import ctypes
import functools
import gc
import operator
import os
import signal
import time
import uuid

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
import gpus
from allocator_core.system.interrupts import call_from_finaliser
from support import MIB, Ledger, eventually, interrupt

# Unlike `signal.raise_signal`, it leaves Python's handler due.
_SIGNAL = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT)
_EARLIER_FINALISER = functools.partial(call_from_finaliser, interrupt)


@pytest.fixture(params=[_SIGNAL, _EARLIER_FINALISER], ids=["due", "put off"])
def drop(request):
    """Empties a list with Ctrl-C on its way, which must still arrive."""

    def work(held):
        list(map(operator.call, [request.param, held.clear]))
        for _ in range(1000):
            time.sleep(0.001)

    def drop(held):
        with pytest.raises(KeyboardInterrupt):
            work(held)
        assert not held

    gc.disable()  # A finaliser of some other test's garbage would get the interrupt.
    yield drop
    gc.enable()


def test_an_import_calls_on_release(drop, open_backend):
    backend, calls = open_backend("host"), []
    drop([backend.import_memory(np.zeros(64), on_release=lambda: calls.append(1)) for _ in "ab"])
    eventually(lambda: calls == [1, 1])


def test_a_backend_closes(drop):
    ledger = Ledger()
    held = [ac.open_backend("host", ledger, cache_seconds=1000)]
    held[0].allocate(MIB).free()
    drop(held)
    eventually(lambda: not ledger.live)


def test_an_array_that_outlived_its_backend_gives_its_memory_back(drop):
    ledger = Ledger()
    with ac.open_backend("host", ledger) as backend:
        held = [np.asarray(backend.allocate(MIB))]
    assert ledger.live
    drop(held)
    eventually(lambda: not ledger.live)


def test_memory_that_is_not_reusable_goes_back_at_once(drop, open_backend):
    ledger = Ledger()
    ledger.reusable = False
    backend = open_backend("host", ledger)
    drop([backend.allocate(MIB)])
    assert not ledger.live


def test_a_loan_to_cuda_ends(drop, open_backend, cuda_for):
    backend = open_backend("opencl-cuda", cache_seconds=0.02)
    library = gpus.library_named(gpus.library_names()[0], cuda_for("opencl"))
    drop([library.view(backend.tensor(64, np.int32))])
    eventually(lambda: backend.stats().reserved_bytes == 0)


def test_a_writer_closes(drop, open_backend):
    backend, name = open_backend("host", "memfd"), uuid.uuid4().hex
    held = [ac.Channel.create(name, backend, ac.TensorInfo((4,), np.uint8))]
    with ac.Channel.open(name, backend) as reader:
        drop(held)
        with pytest.raises(ac.SharingError):
            reader.receive(timeout=10)


def test_a_tracer_stops(drop, open_backend):
    backend = open_backend("host")
    held = [ac.Tracer(backend)]
    recorder = held[0]._recorder
    drop(held)
    backend.allocate(1)
    recorder.drain()
    assert not recorder.tables.sites


def test_frames_give_their_slots_back(drop, open_backend):
    backend, name = open_backend("host", "memfd"), uuid.uuid4().hex
    info = ac.TensorInfo((4,), np.uint8)
    with (
        ac.Channel.create(name, backend, info, slots=2) as writer,
        ac.Channel.open(name, backend) as reader,
    ):
        for _ in range(3):
            writer.publish(writer.borrow(timeout=10))
            drop([np.asarray(reader.receive(timeout=10)), writer.borrow(timeout=10)])


def test_a_forwarded_import_calls_on_release(drop, open_backend):
    backend, name, calls = open_backend("host", "memfd"), uuid.uuid4().hex, []
    descriptor = ac.create_memfd(4096)
    with ac.Channel.create(name, backend) as writer, ac.Channel.open(name, backend) as reader:
        region = backend.import_memory(
            descriptor, ac.MemorySource.DmaBuf, on_release=lambda: calls.append(1)
        )
        held = [ac.Tensor(ac.TensorInfo((4096,), np.uint8), region)]
        del region
        writer.publish(held[0])
        held.append(reader.receive(timeout=10))
        drop(held)
        eventually(lambda: calls == [1])
    os.close(descriptor)


def test_views_maps_and_buffers_end(drop, backend):
    regions = [backend.allocate(MIB) for _ in range(3)]
    regions[1].map()
    held = [np.asarray(regions[0]), regions]
    if backend.name == "opencl":
        held.append(regions[2].cl_buffer(backend.queue))
    del regions
    drop(held)
    backend.finish()
    backend.trim()
    assert backend.stats().live_regions == backend.stats().reserved_bytes == 0


def test_a_callers_own_map_keeps_the_memory_of_a_dropped_buffer(drop, open_backend):
    backend = open_backend("opencl")
    held = [backend.allocate(MIB).cl_buffer(backend.queue)]
    mapped, _ = cl.enqueue_map_buffer(backend.queue, held[0], cl.map_flags.WRITE, 0, MIB, np.uint8)
    drop(held)
    backend.trim()
    assert backend.stats().reserved_bytes >= MIB
    mapped.base.release(backend.queue)
    del mapped
    eventually(lambda: backend.stats().live_regions == 0)


def test_numpys_arrays_go_back(drop, open_backend):
    backend = open_backend("host", pool=False)
    with ac.use_for_numpy(backend):
        held = [np.ones(MIB), np.ones(10)]
    drop(held)
    eventually(lambda: backend.stats().reserved_bytes == 0)
