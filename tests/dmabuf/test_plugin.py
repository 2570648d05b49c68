import mmap
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import allocator_core as ac
import allocator_core_dmabuf
from allocator_core.system import machine
from allocator_core_dmabuf import DmaBufAllocator

MIB = 1 << 20


@pytest.fixture
def devices(tmp_path, monkeypatch):
    """An empty folder that the plugin takes for /dev."""
    monkeypatch.setattr(allocator_core_dmabuf, "HEAPS", tmp_path / "dma_heap")
    monkeypatch.setattr(allocator_core_dmabuf, "UDMABUF", tmp_path / "udmabuf")
    return tmp_path


def test_machine_without_an_exporter_says_so(devices):
    with pytest.raises(ac.BackendUnavailableError, match=r"neither .*dma_heap nor .*udmabuf"):
        ac.load_allocator("dmabuf")


def test_system_heap_is_preferred_to_udmabuf(devices):
    (devices / "udmabuf").touch()
    assert DmaBufAllocator().heap == "udmabuf"
    (devices / "dma_heap").mkdir()
    (devices / "dma_heap/system").touch()
    assert DmaBufAllocator().heap == "system"


@pytest.mark.parametrize("name", ["system", "", "../udmabuf"])
def test_named_heap_never_falls_back(devices, name):
    (devices / "udmabuf").touch()
    with pytest.raises(ac.BackendUnavailableError, match=r"no heap .* one of: udmabuf"):
        DmaBufAllocator(heap=name)


@pytest.mark.parametrize("device", ["dma_heap/system", "udmabuf"])
def test_a_cgroups_limit_is_kept(devices, monkeypatch, device):
    (devices / "dma_heap").mkdir()
    (devices / device).touch()
    cgroup = SimpleNamespace(limit=100 * MIB, room=lambda _: 30 * MIB)
    monkeypatch.setattr(machine, "_cgroups", lambda: [cgroup])
    with pytest.raises(MemoryError, match=r"available: 30\.0 MiB, for 40\.0 MiB"):
        DmaBufAllocator().allocate(40 * MIB, 0)


@pytest.mark.dmabuf
def test_handle_is_a_real_dmabuf_of_whole_pages(heap):
    allocator = DmaBufAllocator(heap)
    before = os.listdir("/proc/self/fd")
    descriptor = allocator.allocate(mmap.PAGESIZE + 1, 0)
    assert f"exp_name:\t{heap}" in Path(f"/proc/self/fdinfo/{descriptor}").read_text()
    assert os.lseek(descriptor, 0, os.SEEK_END) == 2 * mmap.PAGESIZE
    assert not os.get_inheritable(descriptor)
    with mmap.mmap(descriptor, 5000) as first, mmap.mmap(descriptor, 5000) as second:
        first[4999] = 7
        assert second[4998:] == b"\0\7"
    allocator.free(descriptor)
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.dmabuf
def test_request_beyond_memory_never_reaches_the_kernel(heap):
    with pytest.raises(MemoryError, match="too little memory available"):
        DmaBufAllocator(heap).allocate(1 << 40, 0)


@pytest.mark.dmabuf
@pytest.mark.parametrize("heap", ["udmabuf"])
def test_udmabufs_limit_is_named(heap):
    limit = int(allocator_core_dmabuf.UDMABUF_LIMIT.read_text())
    allocator = DmaBufAllocator(heap)
    allocator.free(allocator.allocate(limit * MIB, 0))
    with pytest.raises(MemoryError, match=f"at most {limit} MiB"):
        allocator.allocate(limit * MIB + 1, 0)
