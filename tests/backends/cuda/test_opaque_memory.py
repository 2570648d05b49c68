"""`OpaqueFd` memory in both backends, with no library beside them."""

import pickle

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import machine
from allocator_core.system.memfd import empty_memfd
from allocator_core.testing import process
from allocator_core_cuda import CudaAllocator
from support import KIB, MIB, kernel, open_descriptors, read, write


@pytest.fixture
def allocator(cuda_for, api):
    cuda_for(api)
    return CudaAllocator()


def test_regions_share_slabs_of_whole_granules(gpu):
    regions = [gpu.allocate(4 * KIB) for _ in range(100)]
    assert gpu.stats().upstream_allocations == 1
    assert gpu.stats().reserved_bytes == 2 * MIB
    assert regions[0].source == ac.MemorySource.OpaqueFd == 16
    assert not regions[0].zero_copy


@pytest.mark.parametrize("options", [{"limit": 100 * KIB}, {"pool": False}, {"debug": True}])
def test_it_works_under_each_kind_of_pool(open_gpu, options):
    gpu = open_gpu(**options)
    source, result = gpu.allocate(4000), gpu.allocate(4000)
    write(source, 1)
    kernel(gpu, "add")(1000, source, result, 2)
    assert (read(result) == 3).all()


def test_no_descriptor_shows_a_slab(gpu):
    with pytest.raises(ac.AllocatorError, match="other regions"):
        gpu.allocate(2 * MIB).fileno()


def test_it_is_pickled_by_value(gpu):
    tensor = gpu.tensor(4, np.uint32)
    kernel(gpu, "fill")(4, tensor, 7)
    assert pickle.loads(pickle.dumps(tensor)).numpy().tolist() == [7] * 4


def test_the_device_bounds_it_and_the_host_pays_only_for_maps(open_gpu, monkeypatch):
    monkeypatch.setattr(machine, "total_memory", lambda: 16 * MIB)
    gpu = open_gpu()
    write(gpu.allocate(MIB), 0)
    before = process.footprint().resident
    region = gpu.allocate(256 * MIB)
    part = region.subregion(128 * MIB, 4 * MIB)
    for value in range(3):
        write(part, value)
        kernel(gpu, "add")(MIB, part, part, 1)
        assert (read(part) == value + 1).all()
    assert process.footprint().resident - before < 128 * MIB
    with pytest.raises(ac.OutOfMemoryError, match="at most"):
        gpu.allocate(gpu.allocator.capacity + 1)


def test_maps_that_overlap_earlier_ones_keep_every_byte(gpu):
    region, add = gpu.allocate(MIB), kernel(gpu, "add")
    expected, random = np.zeros(MIB // 4, np.uint32), np.random.default_rng(0)
    write(region, 0)
    for value in range(12):
        start, count = 1024 * random.integers(200) + 128, random.choice([16, 20_000, 50_000])
        part = region.subregion(4 * start, 4 * count)
        write(part, value)
        add(count, part, part, 1)
        expected[start : start + count] = value + 1
        assert (read(part) == value + 1).all()
    assert np.array_equal(read(region), expected)


def test_no_descriptor_stays_open(gpu):
    def use_a_slab():
        kernel(gpu, "fill")(1, gpu.allocate(8 * MIB), 1)
        gpu.trim()

    use_a_slab()
    before = open_descriptors()
    for _ in range(3):
        use_a_slab()
    assert open_descriptors() <= before


def test_memory_of_another_gpu_is_refused(open_gpu, allocator):
    allocator.device_uuid = b"\xab" * 16
    with pytest.raises(ac.BackendUnavailableError, match=r"GPU abab.*same device"):
        open_gpu(allocator)
    allocator.device_uuid = "abab"
    with pytest.raises(ac.PluginError, match="16 bytes"):
        open_gpu(allocator)


def test_a_plugin_needs_only_three_methods(open_gpu, allocator):
    class Bare(ac.ICustomAllocator):
        allocate, free = allocator.allocate, allocator.free
        GetMemorySourceType = allocator.GetMemorySourceType

    gpu = open_gpu(Bare())
    region = gpu.allocate(4)
    kernel(gpu, "fill")(1, region, 7)
    assert read(region) == [7]


def test_a_handle_of_another_kind_is_named(open_gpu, allocator):
    allocator.allocate, allocator.free = lambda *_: b"bytes", lambda _: None
    with pytest.raises(ac.PluginError, match="OpaqueFd, needs a file descriptor"):
        open_gpu(allocator).allocate(1)


@pytest.mark.parametrize("api", ["opencl"])
def test_a_descriptor_that_the_driver_refuses_is_closed(open_gpu, allocator):
    allocator.allocate = lambda *_: empty_memfd()
    gpu, before = open_gpu(allocator), open_descriptors()
    with pytest.raises(ac.PluginError, match="refused the allocator's descriptor"):
        gpu.allocate(1)
    assert open_descriptors() <= before
