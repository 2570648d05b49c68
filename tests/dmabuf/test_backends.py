import contextlib
import mmap
import os

import numpy as np
import pytest

import allocator_core as ac
from allocator_core_dmabuf import UDMABUF_LIMIT
from support import kernel, write
from tensors import test_tensor

pytestmark = pytest.mark.dmabuf

READ, WRITE, END = 1, 2, 4
INVERT = """
kernel void invert(global uchar *pixels, int pitch) {
    global uchar *pixel = pixels + get_global_id(1) * pitch + get_global_id(0);
    *pixel = 255 - *pixel;
}
"""


@pytest.fixture(params=["host", "opencl"])
def backend(request, heap):
    with ac.open_backend(request.param, "dmabuf", allocator_options={"heap": heap}) as opened:
        yield opened


@pytest.mark.parametrize(
    "check",
    [
        test_tensor.test_padded_elements_lie_where_arm_nn_puts_them,
        test_tensor.test_floats_are_quantised_as_arm_nn_does,
        test_tensor.test_arm_nns_subtensors,
    ],
)
def test_arm_nns_values_hold_on_dmabufs(backend, check):
    check(backend)


def test_descriptor_shows_what_the_host_wrote(backend):
    region = backend.allocate(5000)
    with region.map("discard") as data:
        data[:] = 7
    assert region.source == ac.MemorySource.DmaBuf
    with mmap.mmap(region.fileno(), 5000) as seen:
        assert seen[:] == b"\7" * 5000


def test_kernel_works_in_the_dmabuf_itself(heap):
    with ac.open_backend("opencl", "dmabuf", allocator_options={"heap": heap}) as backend:
        frame = backend.tensor((48, 128), np.uint8)
        frame.copy_from(np.full((48, 128), 7, np.uint8))
        backend.kernel(INVERT, "invert")((128, 48), frame, 128)
        with frame.map("r") as pixels:
            assert (pixels == 248).all()
        assert backend.stats().copied_bytes == 0


@pytest.mark.parametrize("name", ["gles"])
def test_a_shader_reaches_the_dmabuf_by_bracketed_copies(name, heap, syncs):
    with ac.open_backend(name, "dmabuf", allocator_options={"heap": heap}) as backend:
        region = backend.allocate(4096)
        write(region, 7)
        with mmap.mmap(region.fileno(), 4096) as seen:
            syncs.clear()
            kernel(backend, "fill")(512, region, 8)
            backend.finish()
            assert np.frombuffer(seen[:], np.uint32).tolist() == [8] * 512 + [7] * 512
        assert backend.stats().copied_bytes == 8192
        assert syncs[-1] == READ | WRITE | END
        assert sum(-1 if flags & END else 1 for flags in syncs) == 0


@pytest.mark.parametrize(
    ("mode", "way"), [("r", READ), ("discard", READ | WRITE), ("rw", READ | WRITE)]
)
@pytest.mark.parametrize("raises", [False, True])
def test_host_access_is_bracketed(backend, syncs, mode, way, raises):
    region = backend.allocate(4096)
    syncs.clear()
    with contextlib.suppress(KeyError), region.map(mode):
        inside = syncs.copy()
        if raises:
            raise KeyError
    assert (inside, syncs) == ([way], [way, way | END])


def test_copies_are_bracketed(backend, syncs):
    tensor = backend.tensor((4, 4), np.uint8)
    syncs.clear()
    tensor.copy_from(np.ones((4, 4), np.uint8))
    tensor.numpy()
    assert syncs == [READ | WRITE, READ | WRITE | END, READ, READ | END]


def test_a_subtensor_is_bracketed(backend, syncs):
    part = backend.tensor((4, 4), np.uint8).subtensor((2, 2), (1, 1))
    syncs.clear()
    part.copy_from(np.ones((2, 2), np.uint8))
    assert syncs == [READ | WRITE, READ | WRITE | END]


def test_freeing_a_mapped_region_ends_its_access(backend, syncs):
    region = backend.allocate(4096)
    syncs.clear()
    mapping = region.map("r")
    assert mapping.array.size == 4096
    region.free()
    assert syncs == [READ, READ | END]


def test_closing_gives_every_dmabuf_back(heap):
    before = os.listdir("/proc/self/fd")
    with ac.open_backend("host", "dmabuf", allocator_options={"heap": heap}) as backend:
        regions = [backend.allocate(size) for size in (1, 4096, 1 << 20)]
        assert len(os.listdir("/proc/self/fd")) == len(before) + len(regions)
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize("heap", ["udmabuf"])
def test_udmabufs_limit_reaches_the_user(heap):
    with ac.open_backend("host", "dmabuf", allocator_options={"heap": heap}) as backend:
        limit = int(UDMABUF_LIMIT.read_text())
        with pytest.raises(ac.OutOfMemoryError, match=f"at most {limit} MiB"):
            backend.allocate((limit << 20) + 1)
        assert backend.allocate(limit << 20).size == limit << 20
