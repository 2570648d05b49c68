import multiprocessing
import os
import socket

import numpy as np
import pytest

import allocator_core as ac
from support import kernel, read, write

pytestmark = pytest.mark.dmabuf


@pytest.fixture
def source(heap):
    with ac.open_backend("host", "dmabuf", allocator_options={"heap": heap}) as opened:
        yield opened


def test_a_dma_buf_is_sent_in_place_and_never_as_read_only(source):
    left, right = socket.socketpair()
    with left, right, ac.open_backend("host") as sink:
        region = source.allocate(100)
        with pytest.raises(ac.SharingError, match="read-only"):
            ac.send(left, region, read_only=True)
        ac.send(left, region)
        write(ac.receive(right, sink), 3)
    assert read(region).tolist() == [3] * 25
    assert source.stats().copied_bytes == 0


def test_a_dma_buf_reaches_a_pools_worker_in_place(source):
    region = source.allocate(100)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(write, (region, 3))
    assert read(region).tolist() == [3] * 25
    assert source.stats().copied_bytes == 0


def test_a_channel_of_dma_bufs_needs_trusted_readers(source):
    name = f"test-dmabuf-{os.getpid()}"
    with pytest.raises(ac.SharingError, match="trust_readers"):
        ac.Channel.create(name, source, 64, np.uint32)
    with (
        ac.open_backend("host") as sink,
        ac.Channel.create(name, source, 64, np.uint32, slots=2, trust_readers=True) as writer,
        ac.Channel.open(name, sink, timeout=60) as reader,
    ):
        for value in range(4):
            frame = writer.borrow(60)
            kernel(source, "fill")(64, frame, value)
            writer.publish(frame)
            assert (read(reader.receive(60)) == value).all()
        assert source.stats().copied_bytes == sink.stats().copied_bytes == 0


def test_a_leftover_slice_of_a_dma_buf_frame_costs_a_counted_copy(source):
    name = f"test-dmabuf-{os.getpid()}"
    with (
        ac.open_backend("host") as sink,
        ac.Channel.create(name, source, dtype=np.uint32, trust_readers=True) as writer,
        ac.Channel.open(name, sink, timeout=60) as reader,
    ):
        frame = writer.borrow(60, shape=5)
        with frame.map() as words:
            words[:] = 1
            leftover = words[:2]
        writer.publish(frame)
        leftover[:] = 9
        assert read(reader.receive(60)).tolist() == [1] * 5
        assert source.stats().copied_bytes == 20
