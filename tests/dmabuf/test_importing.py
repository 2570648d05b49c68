"""Importing real dma-bufs."""

import fcntl
import mmap
import os

import numpy as np
import pytest

import allocator_core as ac
import arm_nn
from allocator_core_dmabuf import DMA_HEAP_IOCTL_ALLOC, HEAP_REQUEST
from support import kernel, open_descriptors, read

pytestmark = pytest.mark.dmabuf

DmaBuf = ac.MemorySource.DmaBuf
READ, WRITE, END = 1, 2, 4


@pytest.fixture
def dma_buf(heap):
    descriptor = ac.load_allocator("dmabuf", heap=heap).allocate(8192, 0)
    yield descriptor
    os.close(descriptor)


def test_arm_nn_values(heap):
    with ac.open_backend("opencl", "dmabuf", allocator_options={"heap": heap}) as backend:
        arm_nn.check_fully_connected(backend)
        arm_nn.check_relu(backend)
        arm_nn.check_convolution(backend, ["imported", "copied", "imported"])
        assert backend.stats().copied_bytes == 0


@pytest.mark.parametrize("backend_name", ["host", "opencl"])
def test_kernel_between_planes_is_bracketed(open_backend, backend_name, dma_buf, syncs):
    backend = open_backend(backend_name, require_zero_copy=True)
    add = kernel(backend, "add")
    before = open_descriptors()
    first, second = (backend.import_memory(dma_buf, DmaBuf, offset=n, size=4096) for n in (0, 4096))
    assert open_descriptors() == before + 1
    add((1024,), second, first, 3)
    backend.finish()
    both = READ | WRITE
    # A host kernel claims its arguments one by one, and the inner claim must drop no cache line.
    expected = {
        "host": [both, WRITE, WRITE | END, both | END],
        "opencl": [READ, READ | END, both, both | END],
    }
    assert syncs == expected[backend_name]
    assert (read(first) == 3).all()
    with mmap.mmap(dma_buf, 8192) as seen:
        assert np.frombuffer(seen[:], np.uint32).tolist() == [3] * 1024 + [0] * 1024


@pytest.mark.parametrize("backend_name", ["host", "opencl"])
def test_a_callers_mapping_is_bracketed(open_backend, backend_name, dma_buf, syncs):
    backend = open_backend(backend_name, require_zero_copy=True)
    words = np.frombuffer(mmap.mmap(dma_buf, 8192), np.uint32)
    region = backend.import_memory(words)
    kernel(backend, "fill")((2048,), region, 3)
    region.free()
    assert set(words) == {3}
    assert syncs == [WRITE, WRITE | END, READ | WRITE, READ | WRITE | END]


def test_read_only_dma_buf_is_read_in_place(open_backend, syncs):
    heap = os.open("/dev/dma_heap/system", os.O_RDONLY)
    request = bytearray(HEAP_REQUEST.pack(4096, 0, os.O_RDONLY, 0))
    fcntl.ioctl(heap, DMA_HEAP_IOCTL_ALLOC, request)
    descriptor, backend = HEAP_REQUEST.unpack(request)[1], open_backend("opencl")
    region, out = backend.import_memory(descriptor, DmaBuf), backend.allocate(4096)
    os.close(descriptor)
    os.close(heap)
    kernel(backend, "add")((1024,), region, out, 3)
    assert (read(out) == 3).all()
    assert (region.read_only, backend.stats().copied_bytes) == (True, 0)
    assert syncs == [READ, READ | END]


def test_protected_dma_buf_needs_the_arm_route(open_backend, dma_buf):
    options = {"allocator_options": {"protected": True}, "protected_mode": True}
    with pytest.raises(ac.MemoryImportError, match="cl_arm_import_memory_protected"):
        open_backend("opencl-memfd", **options).import_memory(
            dma_buf, ac.MemorySource.DmaBufProtected
        )
