"""What only unreachable garbage holds refuses nothing."""

import gc
import threading

import numpy as np
import pytest

from support import kernel, placed


@pytest.fixture(autouse=True)
def _no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def litter(*held):
    cycle = [held]
    cycle.append(cycle)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.guest
def test_a_dead_view_refuses_no_launch(backend, is_old):
    tensor = backend.tensor(16, np.uint32)
    cycle = [np.asarray(tensor), memoryview(tensor[4:])]
    cycle.append(cycle)
    cycle[0][:] = 5
    if is_old:
        gc.collect()
    del cycle
    kernel(backend, "add")(16, tensor, tensor, 1)
    assert set(tensor.numpy()) == {6}


def test_a_dead_map_refuses_no_map_and_no_import(open_backend):
    tensor = open_backend("host").tensor(16, np.uint32)
    litter(tensor[:8].map())
    with tensor.map():
        pass
    part = tensor[:8]
    litter(part, part.map())
    del part
    tensor.import_memory(np.ones(16, np.uint32))
    assert tensor.numpy().sum() == 16


def test_a_dead_buffer_refuses_no_descriptor(open_backend):
    backend = open_backend("opencl-memfd-discrete")
    region = backend.allocate(4096)
    litter(region.cl_buffer(backend.queue))
    assert region.fileno() >= 0


def test_a_dead_view_keeps_no_buffer_from_the_device(open_backend):
    backend = open_backend("opencl-memfd-intel-dmabuf", require_zero_copy=True)
    whole = backend.allocate(8192)
    litter(np.asarray(whole.subregion(0, 4096)))
    kernel(backend, "fill")(16, whole.subregion(4096, 4096), 1)
    litter(np.asarray(whole.subregion(0, 4096)))
    assert whole.subregion(4096, 4096).cl_buffer(backend.queue).size == 4096


@pytest.mark.unified_memory
def test_a_dead_import_refuses_no_other(open_backend):
    backend, words = open_backend("opencl", require_zero_copy=True), placed(4096)
    litter(backend.import_memory(words[:2048]))
    assert backend.import_memory(words[1024:]).zero_copy


def test_finalisers_run_outside_the_backends_lock(open_backend):
    backend = open_backend("host")
    tensor, results = backend.tensor(16, np.uint32), []

    class WaitsForAThread:
        def __del__(self):
            thread = threading.Thread(target=lambda: results.append(backend.stats()))
            thread.start()
            thread.join(10)
            results.append(thread.is_alive())

    litter(np.asarray(tensor), WaitsForAThread())
    kernel(backend, "fill")(16, tensor, 1)
    assert results[-1] is False
