import os

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.interop.gstreamer import planes, to_buffer
from allocator_core.system import memfd
from pipelines import RECODING, Gst, GstAllocators, feed, plain_bytes, playing, source
from places import address_of, address_of_buffer, place_of
from support import KIB, eventually, kernel, sealed_memfd

GREY = "video/x-raw,format=GRAY8,width=64,height=48"
BGRX = "video/x-raw,format=BGRx,width=64,height=48"


@pytest.fixture(params=["aligned_malloc", "memfd"])
def host(open_backend, request):
    return open_backend("host", request.param)


def test_fifty_queued_frames_all_keep_their_values(backend):
    def buffers():
        for number in range(50):
            tensor = backend.tensor((48, 64), np.uint32)
            kernel(backend, "fill")(64 * 48, tensor, number)
            yield to_buffer(tensor)
            tensor.free()

    found = plain_bytes("appsrc name=source", feed(buffers(), BGRX))
    assert [set(data.view(np.uint32)) for data in found] == [{number} for number in range(50)]
    eventually(lambda: backend.stats().live_bytes == 0)


@pytest.mark.guest
def test_the_buffer_is_the_tensors_memory_and_a_descriptor_goes_as_such(host):
    tensor = host.tensor((48, 64), np.uint8)
    buffer = to_buffer(tensor)
    assert buffer.get_size() == tensor.nbytes
    assert place_of(address_of_buffer(buffer)) == place_of(address_of(tensor))
    if host.allocator_name == "memfd":
        assert GstAllocators.fd_memory_get_fd(buffer.peek_memory(0)) == tensor.region.fileno()
    assert not GstAllocators.is_fd_memory(to_buffer(tensor[:8]).peek_memory(0))
    assert address_of_buffer(to_buffer(tensor[8:])) == address_of(tensor) + 8 * 64
    assert host.stats().copied_bytes == 0


def test_a_part_of_the_buffer_keeps_the_memory_past_close(host):
    tensor = host.tensor(8 * KIB, np.uint8)
    tensor.copy_from(np.full(8 * KIB, 5, np.uint8))
    part = to_buffer(tensor).copy_region(Gst.BufferCopyFlags.MEMORY, 5000, 3)
    host.close()
    assert part.extract_dup(0, 3) == bytes([5, 5, 5])
    del part
    eventually(lambda: host.stats().reserved_bytes == 0)


def test_no_kernel_writes_under_gstreamer(host):
    tensor = host.tensor(16, np.uint32)
    buffer = to_buffer(tensor)
    with pytest.raises(ac.MappingError):
        kernel(host, "fill")(16, tensor, 1)
    del buffer
    kernel(host, "fill")(16, tensor, 1)


@pytest.mark.parametrize("kind", ["bytes", "sealed memfd", "frame"])
def test_an_element_that_works_in_place_leaves_read_only_memory_alone(host, kind):
    words = np.arange(64 * 48, dtype=np.uint32)
    with (
        sealed_memfd(words, seals=memfd.SEAL_WRITE) as descriptor,
        playing(source(1, "BGRx"), host) as (stream, _),
    ):
        tensor = {
            "bytes": lambda: host.import_memory(words.tobytes()),
            "sealed memfd": lambda: host.import_memory(descriptor, ac.MemorySource.DmaBuf),
            "frame": lambda: next(stream),
        }[kind]()
    before = np.array(tensor).ravel()
    prepare = feed(map(to_buffer, [tensor]), BGRX)
    (after,) = plain_bytes("appsrc name=source ! videobalance brightness=0.5", prepare)
    assert np.array_equal(np.ravel(tensor), before)
    assert not np.array_equal(after, before)


@pytest.mark.parametrize("name", ["RGB", "NV12", "I420", "YUY2"])
def test_a_received_frame_brings_its_layout_and_gives_its_slot_back(host, name):
    description = source(8, name, 854, 480)
    if name == "I420":  # in a layout that the caps alone don't tell
        description += f" ! {RECODING}"
    channel, times = f"to-buffer-{os.getpid()}", []
    with (
        ac.Channel.create(channel, host, slots=2) as writer,
        ac.Channel.open(channel, host, 60) as reader,
        playing(description, host) as (stream, _),
    ):

        def buffers():
            for frame in stream:
                writer.publish(frame, timeout=60)
                buffer = to_buffer(arrived := reader.receive(60))
                times.append((buffer.pts, arrived.timestamp))
                yield buffer

        def prepare(pipeline):
            pipeline.set_state(Gst.State.PLAYING)
            element = pipeline.get_by_name("source")
            for buffer in buffers():
                element.emit("push-buffer", buffer)
            element.emit("end-of-stream")

        caps = f"video/x-raw,format={name},width=854,height=480,framerate=30/1"
        to_grey = "videoconvert ! video/x-raw,format=GRAY8 ! videoscale ! video/x-raw,width=852"
        found = plain_bytes(f"appsrc name=source format=time caps={caps} ! {to_grey}", prepare)
        expected = plain_bytes(f"{description} ! capssetter replace=true caps={caps} ! {to_grey}")
    assert np.array_equal(found, expected)
    assert len(found) == len(set(times)) == 8
    assert all(given == wanted for given, wanted in times)


def test_a_result_that_was_published_with_its_frames_meta_is_refused(host):
    channel = f"to-buffer-{os.getpid()}"
    with (
        ac.Channel.create(channel, host, (8, 8, 4), np.uint8) as writer,
        ac.Channel.open(channel, host, 60) as reader,
        playing(source(1, "BGRx"), host) as (stream, _),
    ):
        writer.publish(writer.borrow(), meta=next(stream).meta)
        result = reader.receive(60)
        for function in (to_buffer, planes):
            with pytest.raises(ValueError, match="64 x 48 BGRx frame, which its 256 bytes"):
                function(result)


def test_what_gstreamer_would_misread_is_refused(host):
    tensor = host.tensor((4, 4), np.uint8)
    with pytest.raises(ValueError, match="packed"):
        to_buffer(tensor[:, :2])
    with pytest.raises(TypeError, match="ndarray"):
        to_buffer(np.zeros(4))
    assert to_buffer(tensor[:0]).get_size() == 0
    tensor.free()
    with pytest.raises(ac.RegionFreedError):
        to_buffer(tensor)


@pytest.mark.parametrize("keep_layout", [False, True])
def test_a_decoders_padding_goes_only_to_those_who_ask_for_it(host, keep_layout):
    description = f"{source(3, 'I420', 854, 480)} ! vp9enc deadline=1 cpu-used=8 ! vp9dec"
    with playing(description, host) as (stream, _):
        frame = next(stream)
        before = host.stats().copied_bytes
        buffer = to_buffer(frame, keep_layout=keep_layout)
        assert (host.stats().copied_bytes == before) == keep_layout
        assert buffer.pts == frame.timestamp
        # As a muxer reads it, by the caps alone.
        data = np.frombuffer(buffer.extract_dup(0, buffer.get_size()), np.uint8)
        luma, _, last = (plane.numpy() for plane in planes(frame))
        is_usual = (
            data.size == 856 * 480 + 2 * 428 * 240
            and np.array_equal(data[: 856 * 480].reshape(480, 856)[:, :854], luma)
            and np.array_equal(data[-428 * 240 :].reshape(240, 428)[:, :427], last)
        )
        assert is_usual != keep_layout


@pytest.mark.parametrize("name", ["I420", "NV12"])
@pytest.mark.parametrize("mode", ["progressive", "interleaved"])
def test_a_frame_in_the_layout_of_its_caps_goes_whole_with_no_copy(host, name, mode):
    caps = f"video/x-raw,format={name},width=720,height=486,interlace-mode={mode}"
    description = f"videotestsrc num-buffers=1 ! {caps}"
    with playing(description, host) as (stream, _):
        buffer = to_buffer(next(stream))
        assert buffer.get_size() == len(plain_bytes(description)[0])
        assert host.stats().copied_bytes == 0
