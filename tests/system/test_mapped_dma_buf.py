"""Importing a caller's own mapping of a dma-buf, behind a cache that devices don't snoop."""

import mmap
import os

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import host
from profiles import DmaBufs
from support import kernel, open_descriptors, read, sealed_memfd


@pytest.fixture
def descriptor():
    with sealed_memfd(np.zeros(2048)) as descriptor:
        yield descriptor


@pytest.mark.parametrize("setup", ["host", "opencl", "opencl--mali", "opencl--intel", "gles"])
def test_it_is_synced_and_never_imported_as_host_memory(
    profile, open_backend, monkeypatch, descriptor, setup
):
    driver = profile(setup.split("--")[1]) if "--" in setup else None
    device = DmaBufs(monkeypatch, driver, cached=True).device_view(descriptor).view(np.uint32)
    backend, words = open_backend(setup), np.frombuffer(mmap.mmap(descriptor, 0), np.uint32)
    add = kernel(backend, "add")
    for frame in (1, 2, 3):
        device[:1024] = frame
        words[1024:] = 10 * frame  # The owner knows nothing of syncs.
        region = backend.import_memory(words)
        add(2048, region, region, 100)
        region.free()
        assert device[:2048].tolist() == [100 + frame] * 1024 + [100 + 10 * frame] * 1024


def test_it_takes_turns_with_a_native_import_of_its_descriptor(profile, open_backend, descriptor):
    profile("mali", dma_bufs=True, cached=True)
    backend = open_backend("opencl")
    native = backend.import_memory(descriptor, ac.MemorySource.DmaBuf)
    mapped = backend.import_memory(mmap.mmap(descriptor, 0))
    add = kernel(backend, "add")
    for region in [native, mapped] * 5:
        add(2048, region, region, 1)
    assert set(read(native)) == {10}


def test_its_duplicate_descriptor_is_closed(open_backend, monkeypatch, descriptor):
    DmaBufs(monkeypatch)
    backend, pages = open_backend("host"), mmap.mmap(descriptor, 0)
    before = open_descriptors()
    backend.import_memory(pages).free()
    backend.trim()
    assert open_descriptors() == before


def test_it_is_refused_once_no_descriptor_is_open(open_backend, monkeypatch):
    with sealed_memfd(np.zeros(1024)) as descriptor:
        mapping = host.map_descriptor(descriptor, os.fstat(descriptor).st_size)
    DmaBufs(monkeypatch)
    with pytest.raises(ac.MemoryImportError, match=r"closed.*Import the descriptor"):
        open_backend("host").import_memory(mapping.address, ac.MemorySource.Malloc, size=4096)
    mapping.close()
