import os

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.interop.gstreamer import planes, to_buffer
from allocator_core.system.host import is_dma_buf
from pipelines import GstAllocators, plain_bytes, playing, source

pytestmark = pytest.mark.dmabuf
FIRST_BYTE = "kernel void first(global const uchar *a, global uchar *b) { b[0] = a[0]; }"


def camera(number, name, options=""):
    caps = f"video/x-raw,format={name},width=320,height=180"
    return f"v4l2src name=source device=/dev/video{number} num-buffers=16 {options} ! {caps}"


@pytest.mark.parametrize("name", ["YUY2", "NV12"])
def test_v4l2srcs_own_buffers_reach_a_kernel_and_a_channel(open_backend, name):
    backend, channel, inodes = open_backend("opencl"), f"v4l2src-{os.getpid()}", []
    first, byte = backend.kernel(FIRST_BYTE, "first"), backend.tensor(1, np.uint8)
    with (
        ac.Channel.create(channel, backend, trust_readers=True) as writer,
        ac.Channel.open(channel, open_backend("host"), 120) as reader,
        playing(camera(0, name), backend) as (stream, _),
    ):
        kept = next(stream)
        pixels = kept.numpy()
        for frame in stream:
            first(1, frame, byte)
            writer.publish(frame)
            arrived = reader.receive(120)
            assert os.path.sameopenfile(arrived.borrow_fileno(), frame.borrow_fileno())
            assert byte.numpy()[0] == planes(arrived)[0].numpy().flat[0] > 16
            inodes.append(os.fstat(frame.borrow_fileno()).st_ino)
        assert is_dma_buf(kept.borrow_fileno())
        assert np.array_equal(kept.numpy(), pixels)
    assert len(set(inodes)) < len(inodes) == 15
    assert (backend.stats().copied_bytes, backend.stats().peak_bytes) == (0, 1)


def test_a_multi_planar_cameras_frames_are_right_whatever_its_descriptors(open_backend):
    backend = open_backend("host")
    with playing(camera(1, "NV12"), backend) as (stream, _):
        luma, chroma = planes(frame := next(stream))
        assert (luma.shape, chroma.shape) == ((180, 320), (90, 160, 2))
        # The first bar is grey, and the last is black.
        assert (luma.numpy()[-1, 0] > 150, luma.numpy()[-1, -1]) == (True, 16)
        assert set(chroma.numpy()[-1, 0]) == {128}
        assert frame.region.imported == (backend.stats().copied_bytes == 0)


def test_elements_write_into_the_plugins_dma_bufs_between_syncs(open_backend, heap, syncs):
    backend = open_backend("host", "dmabuf", allocator_options={"heap": heap})
    with playing(source(12), backend) as (stream, _):
        for frame, expected in zip(stream, plain_bytes(source(12)), strict=True):
            assert syncs.count(7) > 0  # The element's turn has ended with a sync for writing.
            assert np.array_equal(frame.numpy()[: expected.size], expected)
        assert GstAllocators.is_dmabuf_memory(to_buffer(frame).peek_memory(0))
    assert backend.stats().copied_bytes == 0


def test_a_camera_captures_into_the_plugins_dma_bufs(open_backend):
    backend = open_backend("host", "dmabuf")
    with playing(camera(0, "YUY2", "io-mode=dmabuf-import"), backend) as (stream, _):
        assert [frame.numpy()[-1, 0, 0] > 150 for frame in stream] == [True] * 16
    assert backend.stats().peak_bytes >= 2 * 320 * 180 * 2
    assert backend.stats().copied_bytes == 0
