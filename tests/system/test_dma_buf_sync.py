"""The sync ioctl, against a model of a CPU cache that devices don't snoop."""

import itertools
import os

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import dma_buf_sync
from profiles.dma_bufs import END, READ, WRITE, DmaBufs, WriteBackCache
from support import kernel, placed, read, sealed_memfd, write

DmaBuf = ac.MemorySource.DmaBuf


@pytest.fixture
def dma_bufs(monkeypatch):
    return DmaBufs(monkeypatch, cached=True)


@pytest.fixture
def descriptor():
    with sealed_memfd(np.zeros(2048)) as descriptor:
        yield descriptor


def test_the_model_puts_a_stale_line_back_after_a_sync_for_writing(descriptor):
    cache = WriteBackCache(descriptor)
    cache.memory[:] = 1
    cache.sync(WRITE)
    cache.cpu[0] = 2
    assert cache.memory[0] == 1
    cache.sync(WRITE | END)
    assert cache.memory[:65].tolist() == [2] + [0] * 63 + [1]


@pytest.mark.parametrize("flags", [READ, READ | WRITE, READ | END])
def test_the_model_drops_written_lines_at_a_sync_for_reading(descriptor, flags):
    cache = WriteBackCache(descriptor)
    cache.memory[64], cache.cpu[0] = 1, 2
    cache.sync(flags)
    assert (cache.cpu[0], cache.cpu[64]) == (0, 1)


@pytest.mark.parametrize("name", ["mali", "intel"])
def test_a_partial_discard_keeps_the_devices_results_beside_it(profile, open_backend, name):
    driver = profile(name, dma_bufs=True, cached=True)
    backend = open_backend("opencl-memfd", require_zero_copy=True)
    tensor = backend.tensor(64, np.uint32)
    kernel(backend, "fill")(64, tensor, 9)
    tensor.subtensor((3,), (17,)).copy_from(np.ones(3, np.uint32))
    expected = [9] * 17 + [1] * 3 + [9] * 44
    assert tensor.numpy().tolist() == expected
    seen = driver.dma_bufs.device_view(tensor.region.fileno())
    assert seen.view(np.uint32)[:64].tolist() == expected


@pytest.mark.parametrize("modes", [*itertools.product(["r", "rw", "discard"], repeat=2)], ids=str)
@pytest.mark.parametrize("first_to_end", [0, 1])
@pytest.mark.parametrize("backends", [1, 2])
def test_maps_side_by_side_lose_nothing(
    dma_bufs, open_backend, descriptor, modes, first_to_end, backends
):
    wholes = [open_backend("host").import_memory(descriptor, DmaBuf) for _ in range(backends)]
    # The two meet inside a cache line, and share others with bytes that nobody maps.
    parts = wholes[0].subregion(8, 100), wholes[-1].subregion(108, 100)
    device = dma_bufs.device_view(descriptor)
    device[:] = 1
    expected, arrays = device.copy(), []
    for index, (part, mode) in enumerate(zip(parts, modes, strict=True)):
        arrays.append(part.map(mode).array)
        assert mode == "discard" or set(arrays[index]) == {1}
        if mode != "r":
            arrays[index][:] = expected[8 + 100 * index :][:100] = 2 + index
    for index in first_to_end, 1 - first_to_end:
        own = expected[8 + 100 * index :][:100]
        assert (arrays[index] == own).all()
        parts[index].unmap()
        assert (device[8 + 100 * index :][:100] == own).all()
    assert (device == expected).all()
    device[:] = 4
    assert set(read(wholes[0])) == {0x04040404}


def test_a_launch_beside_a_writable_map_loses_nothing(dma_bufs, open_backend, descriptor):
    backend = open_backend("opencl")
    whole = backend.import_memory(descriptor, DmaBuf)
    with whole.subregion(0, 4096).map("discard") as array:
        array[:] = 1
        kernel(backend, "fill")(1024, whole.subregion(4096, 4096), 0x02020202)
        backend.finish()
    assert dma_bufs.device_view(descriptor)[:8192].tolist() == [1] * 4096 + [2] * 4096


def test_a_child_does_not_count_its_parents_writers(dma_bufs, descriptor):
    sync = dma_buf_sync.DmaBufSync(descriptor)
    sync.begin("rw")
    if not (child := os.fork()):
        try:
            sync.begin("r")
        finally:
            os._exit(dma_bufs.syncs[-1])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == READ


@pytest.mark.parametrize("setup", ["opencl-memfd", "opencl-memfd-discrete", "host-memfd"])
def test_commands_through_our_mapping_are_synced(dma_bufs, open_backend, setup):
    backend, syncs = open_backend(setup), dma_bufs.syncs
    region, out = backend.allocate(4096), backend.import_memory(placed(1024))
    write(region, 1)
    syncs.clear()
    kernel(backend, "add")((1024,), region, out, 1)
    assert syncs[0] == (READ | WRITE if backend.name == "host" else READ)
    backend.finish()
    assert syncs[1:] == [syncs[0] | END]
    syncs.clear()
    kernel(backend, "fill")((1024,), region, 5)
    assert (read(region) == 5).all()
    assert syncs[-3:] == [READ | WRITE | END, READ, READ | END]
    assert set(dma_bufs.device_view(region.fileno())[:4096].view(np.uint32)) == {5}
