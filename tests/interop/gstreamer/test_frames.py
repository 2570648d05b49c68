import gc
import os
import socket
import threading
import time

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.interop.gstreamer import frames, planes
from allocator_core.system import memfd
from pipelines import (
    RECODING,
    SINK,
    Gst,
    GstAllocators,
    GstVideo,
    feed,
    plain_bytes,
    playing,
    rows,
    source,
)
from places import address_of, address_of_buffer, place_of
from support import MIB, Ledger, eventually, held, kernel, read, soon

GREY = "video/x-raw,format=GRAY8,width=64,height=48"
SMALL_NV12 = "video/x-raw,format=NV12,width=4,height=2"


@pytest.fixture
def host(open_backend):
    return open_backend("host-memfd")


def watch_places(places, element="source"):
    def note(_, probe):
        places.append(place_of(address_of_buffer(probe.get_buffer())))
        return Gst.PadProbeReturn.OK

    def prepare(pipeline):
        pad = pipeline.get_by_name(element).get_static_pad("src")
        pad.add_probe(Gst.PadProbeType.BUFFER, note)

    return prepare


@pytest.mark.profiles
@pytest.mark.parametrize("steps", ["identity", "videorate"])
def test_kernels_and_the_host_see_every_frame_on_any_backend(backend, steps):
    if backend.allocate(1).source == ac.MemorySource.Gralloc:
        with pytest.raises(ac.BackendUnavailableError, match="Malloc or DmaBuf"):
            frames(Gst.ElementFactory.make("appsink"), backend)
        return
    description = f"{source(12, 'BGRx')} ! {steps}"
    add, out = kernel(backend, "add"), backend.allocate(64 * 48 * 4)
    with playing(description, backend) as (stream, _):
        for frame, expected in zip(stream, plain_bytes(description), strict=True):
            add(64 * 48, frame.region, out, 1)
            assert np.array_equal(read(out), expected.view(np.uint32) + 1)
            assert np.array_equal(frame.numpy().ravel(), expected)
    assert (backend.stats().copied_bytes == 0) == out.zero_copy


@pytest.mark.parametrize("kind", [ac.MemorySource.Malloc, ac.MemorySource.DmaBuf])
@pytest.mark.parametrize(
    "steps",
    [
        "identity",
        "videoconvert ! video/x-raw,format=RGB ! identity",
        "videoscale ! video/x-raw,width=90 ! queue",
        "jpegenc ! jpegdec",
        "videorate",  # whose pool drops every buffer
        RECODING,
    ],
)
def test_elements_write_into_a_few_blocks_of_the_plugin(kind, steps):
    ledger, written, seen = Ledger(kind), [], []
    description = f"{source(40, 'I420')} ! {steps} name=last"
    with ac.open_backend("host", ledger) as backend, ac.Tracer(backend) as tracer:
        with playing(description, backend, watch_places(written, "last")) as (stream, pipeline):
            for frame in stream:
                seen.append(place_of(address_of(frame)))
                frame.free()
        del pipeline
        assert seen == written
        assert len(seen) in (40, 41)  # A newer `videorate` repeats the last frame.
        blocks = sum(site.regions for site in tracer.snapshot().allocated_by_site())
        assert len(set(seen)) <= blocks < (12 if "queue" not in steps else 41)
        eventually(lambda: backend.stats().live_bytes == 0)
        assert backend.stats().copied_bytes == 0
    assert ledger.live == {}


@pytest.mark.parametrize(
    ("name", "shapes", "dtype"),
    [
        ("RGB", [(480, 854, 3)], "u1"),
        ("BGRx", [(480, 854, 4)], "u1"),
        ("GRAY8", [(480, 854, 1)], "u1"),
        ("GRAY16_BE", [(480, 854, 1)], ">u2"),
        ("YUY2", [(480, 854, 2)], "u1"),
        ("NV12", [(480, 854), (240, 427, 2)], "u1"),
        ("I420", [(480, 854), (240, 427), (240, 427)], "u1"),
        ("P010_10LE", [(480, 854), (240, 427, 2)], "<u2"),
    ],
)
def test_planes_have_their_real_strides(host, name, shapes, dtype):
    description = source(1, name, 854, 480)
    (expected,) = plain_bytes(description)
    default = GstVideo.VideoInfo.new_from_caps(Gst.Caps.from_string(description.split("! ")[1]))
    with playing(description, host) as (stream, _):
        (frame,) = stream
    assert [frame.meta[key] for key in ("format", "width", "height")] == [name, 854, 480]
    assert frame.shape == (shapes[0] if len(shapes) == 1 else (expected.size,))
    assert [(plane.shape, plane.dtype) for plane in planes(frame)] == [(s, dtype) for s in shapes]
    for plane, offset, stride in zip(planes(frame), default.offset, default.stride, strict=False):
        found = plane.numpy().reshape(len(plane), -1).view(np.uint8)
        assert np.array_equal(found, rows(expected, offset, stride, *found.shape))
        assert address_of(plane) == address_of(frame) + offset


@pytest.mark.parametrize(("width", "height"), [(854, 480), (33, 17)])
def test_a_decoders_own_padding_comes_from_the_video_meta(host, width, height):
    description = f"{source(4, 'I420', width, height)} ! {RECODING}"
    caps = Gst.Caps.from_string(f"video/x-raw,format=I420,width={width},height={height}")
    default = GstVideo.VideoInfo.new_from_caps(caps)
    with playing(description, host) as (stream, _):
        for frame, expected in zip(stream, plain_bytes(description), strict=True):
            for number, plane in enumerate(planes(frame)):
                place = default.offset[number], default.stride[number]
                assert np.array_equal(plane.numpy(), rows(expected, *place, *plane.shape))
    assert plane.shape == ((height + 1) // 2, (width + 1) // 2)


def test_an_odd_row_of_yuy2_keeps_its_last_colour(host):
    description = source(1, "YUY2", 33, 2)
    with playing(description, host) as (stream, _):
        (frame,) = stream
    assert (frame.shape, frame.meta["width"]) == ((2, 34, 2), 33)
    assert frame.numpy()[-1, -1, 1] == plain_bytes(description)[0][-1]


def test_the_size_may_change_in_mid_stream(host):
    parts = source(3, "RGB"), source(3, "RGB", 34, 20).replace("name=source", "")
    description = f"{parts[0]} ! join. {parts[1]} ! join. concat name=join"
    with playing(description, host) as (stream, _):
        found = list(stream)
    assert [frame.shape for frame in found] == [(48, 64, 3)] * 3 + [(20, 34, 3)] * 3
    for frame, expected in zip(found[3:], plain_bytes(parts[1]), strict=True):
        assert np.array_equal(frame.numpy().reshape(20, -1), rows(expected, 0, 104, 20, 102))


def test_so_may_the_interlacing_alone(host):
    part = source(2).replace("name=source", "") + ",interlace-mode={} ! join."
    description = f"{part.format('progressive')} {part.format('interleaved')} concat name=join"
    with playing(description, host) as (stream, _):
        assert ["interlaced" in frame.meta for frame in stream] == [False, False, True, True]


def test_seeks_while_a_frame_is_held_lose_no_change_of_format(host, capfd):
    def caps(name):
        return Gst.Caps.from_string(f"video/x-raw,format={name},width=64,height=48")

    def choose(name):
        return lambda pipeline: pipeline.get_by_name("choice").set_property("caps", caps(name))

    description = "videotestsrc pattern=red ! capsfilter name=choice"
    with playing(description, host, choose("RGB")) as (stream, pipeline):
        held = next(stream)
        choose("BGR")(pipeline)
        for _ in range(2):
            pipeline.seek_simple(Gst.Format.TIME, Gst.SeekFlags.FLUSH, 0)
            time.sleep(0.1)
        found = [(frame.meta["format"], *frame.numpy()[0, 0]) for frame in (held, next(stream))]
    assert found == [("RGB", 255, 0, 0), ("BGR", 0, 0, 255)]
    assert "CRITICAL" not in capfd.readouterr().err


def test_a_pipeline_may_restart_through_ready(host):
    with playing(source(), host) as (stream, pipeline):
        for _ in range(8):
            assert sum(1 for _ in stream) == 6
            pipeline.set_state(Gst.State.READY)
            stream = frames(pipeline.get_by_name("sink"), host)
            pipeline.set_state(Gst.State.PLAYING)


def test_a_frame_is_read_only_and_has_its_buffers_time(host):
    with playing(f"{source(3)},framerate=25/1", host) as (stream, _):
        found = list(stream)
    assert [frame.timestamp for frame in found] == [0, 40_000_000, 80_000_000]
    assert not np.asarray(planes(found[0])[1]).flags.writeable
    with pytest.raises(ac.MappingError, match="read-only"):
        found[0].map("rw")


@pytest.mark.parametrize("holder", [np.asarray, lambda frame: planes(frame)[0]])
def test_what_is_left_of_a_frame_keeps_its_buffer_from_the_element(host, holder):
    description = source(30, "GRAY8")
    with playing(description, host) as (stream, _):
        kept = holder(next(stream))
        assert sum(1 for _ in stream) == 29
    assert np.array_equal(np.ravel(kept), plain_bytes(description)[0])


@pytest.mark.unified_memory
def test_a_queued_kernel_keeps_its_buffer_from_the_element(open_backend):
    backend, description = open_backend("opencl-memfd"), source(30, "BGRx")
    add, out = kernel(backend, "add"), backend.allocate(64 * 48 * 4)
    with playing(description, backend) as (stream, _):
        with held(backend.queue):
            add(64 * 48, next(stream).region, out, 0)
            assert sum(1 for _ in stream) == 29
        assert np.array_equal(read(out), plain_bytes(description)[0].view(np.uint32))


def test_one_block_may_come_as_several_frames_at_once(open_backend):
    backend = open_backend("opencl-memfd-discrete")
    description = f"{source(8, 'BGRx')},framerate=10/1 ! videorate ! video/x-raw,framerate=30/1"
    add, out = kernel(backend, "add"), backend.allocate(64 * 48 * 4)
    with playing(description, backend) as (stream, _):
        for frame, expected in zip(stream, plain_bytes(description), strict=True):
            add(64 * 48, frame.region, out, 0)
            assert np.array_equal(read(out), expected.view(np.uint32))


def test_a_branch_that_works_in_place_leaves_a_held_frame_alone(host):
    description = source(6, "I420")
    branch = "tee name=t ! queue ! videobalance brightness=1 ! fakesink async=false t. ! queue"
    with playing(f"{description} ! {branch}", host) as (stream, _):
        found = list(stream)
    assert all(map(np.array_equal, found, plain_bytes(description)))


def test_a_source_that_outruns_the_program_waits(host):
    with playing(source(200), host) as (stream, _):
        eventually(lambda: host.stats().live_regions >= 3)
        for frame in stream:
            frame.free()
    assert host.stats().peak_bytes <= 6 * 64 * 48 * 3 // 2


def test_other_memory_is_copied_and_counted(host):
    pictures = [bytes([number]) * (64 * 48) for number in range(3)]
    prepare = feed(map(Gst.Buffer.new_wrapped, pictures), GREY)
    with playing("appsrc name=source", host, prepare) as (stream, _):
        found = list(stream)
    assert [frame.tobytes() for frame in found] == pictures
    assert (found[0].region.read_only, found[0].timestamp) == (True, None)
    assert host.stats().copied_bytes == 3 * 64 * 48


def test_require_zero_copy_refuses_that_copy(open_backend):
    backend = open_backend("host-memfd", require_zero_copy=True)
    prepare = feed([Gst.Buffer.new_wrapped(bytes(64 * 48))], GREY)
    with (
        playing("appsrc name=source", backend, prepare) as (stream, _),
        pytest.raises(ac.MappingError, match="before the appsink"),
    ):
        next(stream)


def nv12_on(*pieces):
    """A buffer with a memory for each (descriptor, start, size), and rows of 8 bytes."""
    buffer, allocator = Gst.Buffer.new(), GstAllocators.FdAllocator.new()
    for descriptor, start, size in pieces:
        memory = GstAllocators.FdAllocator.alloc(allocator, os.dup(descriptor), 256, 0)
        buffer.append_memory(memory.share(start, size))
    form = GstVideo.VideoFormat.NV12
    GstVideo.buffer_add_video_meta_full(buffer, 0, form, 4, 2, 2, [0, 16, 0, 0], [8, 8, 0, 0])
    return buffer


@pytest.mark.parametrize("files", ["one", "two", "unsealed"])
def test_a_sources_descriptors_are_imported_if_the_planes_share_a_safe_one(host, files):
    first = memfd.empty_memfd() if files == "unsealed" else ac.create_memfd(256)
    second = ac.create_memfd(256) if files == "two" else os.dup(first)
    for descriptor in (first, second):
        os.pwrite(descriptor, bytes(range(256)), 0)
    prepare = feed([nv12_on((first, 32, 16), (second, 100, 8))], SMALL_NV12)
    with playing("appsrc name=source", host, prepare) as (stream, _):
        (frame,) = stream
    luma, chroma = (plane.numpy().tolist() for plane in planes(frame))
    assert (luma, chroma) == ([[32, 33, 34, 35], [40, 41, 42, 43]], [[[100, 101], [102, 103]]])
    is_in_place = place_of(address_of(planes(frame)[0])) == (os.fstat(first).st_ino, 32)
    assert is_in_place == (host.stats().copied_bytes == 0) == (files == "one")
    assert frame.region.read_only
    os.close(first), os.close(second)


def test_a_frame_in_a_ring_of_frames_shows_none_of_the_others(host):
    size, allocator = 64 * 128 * 3 // 2, GstAllocators.FdAllocator.new()
    pictures = [bytes([number]) * size for number in range(4)]
    descriptor = ac.create_memfd(4 * size)
    os.pwrite(descriptor, b"".join(pictures), 0)
    ring = GstAllocators.FdAllocator.alloc(allocator, descriptor, 4 * size, 0)
    buffers = [Gst.Buffer.new() for _ in pictures]
    for number, buffer in enumerate(buffers):
        buffer.append_memory(ring.share(number * size, size))
    prepare = feed(buffers, "video/x-raw,format=NV12,width=64,height=128")
    with playing("appsrc name=source", host, prepare) as (stream, _):
        assert [frame.tobytes() for frame in stream] == pictures
    assert host.stats().copied_bytes == 0


@pytest.mark.parametrize("name", ["NV12", "RGB"])
def test_frames_go_through_a_channel_in_place(host, open_backend, name):
    description, written = source(30, name, 854, 480), []
    channel, reading = f"gstreamer-{os.getpid()}", open_backend("host-aligned_malloc")
    with (
        ac.Channel.create(channel, host) as writer,
        ac.Channel.open(channel, reading, 60) as reader,
        playing(description, host, watch_places(written)) as (stream, _),
    ):
        for number, (frame, data) in enumerate(zip(stream, plain_bytes(description), strict=True)):
            writer.publish(frame)
            arrived = reader.receive(60)
            assert (arrived.meta, arrived.timestamp) == (frame.meta, frame.timestamp)
            assert place_of(address_of(arrived)) == written[number]
            first = planes(arrived)[0].numpy().reshape(480, -1)
            assert np.array_equal(first, rows(data, 0, first.shape[1] + 2, *first.shape))
    assert host.stats().copied_bytes == reading.stats().copied_bytes == 0
    assert len(set(written)) < 15


@pytest.mark.parametrize("allocator", ["memfd", "aligned_malloc"])
def test_a_frames_padding_shows_nothing_of_an_earlier_owner(open_backend, allocator):
    host = open_backend("host", allocator)
    for region in [host.allocate(856 * 720) for _ in range(4)]:
        np.asarray(region)[:] = 77
        region.free()
    with playing(source(1, "NV12", 854, 480), host) as (stream, _):
        assert not rows(next(stream).numpy(), 854, 856, 480, 2).any()


def test_a_frame_that_was_sent_stays_as_it_was(host):
    description, (left, right) = source(20), socket.socketpair()
    with left, right, playing(description, host) as (stream, _):
        ac.send(left, next(stream))
        arrived = ac.receive(right, host)
        assert sum(1 for _ in stream) == 19
    assert np.array_equal(arrived, plain_bytes(description)[0])


def test_a_pipelines_error_comes_after_its_frames_and_stays_on_the_bus(host):
    found = []
    with playing(f"{source(9)} ! identity name=fragile error-after=4", host) as (stream, pipeline):
        with pytest.raises(ac.SharingError, match=r"(?s)Failed after iterations.*fragile"):
            found.extend(stream)
        assert pipeline.get_bus().timed_pop_filtered(60 * Gst.SECOND, Gst.MessageType.ERROR)
        assert (len(found), list(stream)) == (3, [])


def test_an_error_before_any_frame_raises(host, tmp_path):
    with (
        playing(f"filesrc location={tmp_path}/absent ! jpegdec", host) as (stream, _),
        pytest.raises(ac.SharingError, match="absent"),
    ):
        next(stream)


def test_an_error_in_another_branch_raises_though_frames_go_on(host):
    other = "videotestsrc ! identity error-after=2 ! fakesink async=false sync=false"
    with playing(f"{other} {source(-1)}", host) as (stream, _), pytest.raises(ac.SharingError):
        all(stream)


@pytest.mark.parametrize("steps", ["identity", "jpegenc ! jpegdec", "videoflip method=1", RECODING])
@pytest.mark.parametrize("limit", [MIB // 4, 3 * MIB])
def test_exhaustion_in_a_streaming_thread_raises_with_the_figures(open_backend, steps, limit):
    backend = open_backend("host-memfd", limit=limit)
    with (
        playing(f"{source(50, 'I420', 640, 480)} ! {steps}", backend) as (stream, _),
        pytest.raises(ac.OutOfMemoryError, match="limit"),
    ):
        list(stream)
    assert backend.stats().peak_reserved_bytes <= limit
    del stream, _
    eventually(lambda: gc.collect() >= 0 and backend.stats().live_bytes == 0)


def test_exhaustion_gives_no_frame_by_copy_and_ends_the_iterator(open_backend):
    backend = open_backend("host-memfd", limit=MIB // 4, require_zero_copy=True)
    with playing(source(50, "I420", 640, 480), backend) as (stream, _):
        with pytest.raises(ac.OutOfMemoryError, match="limit"):
            next(stream)
        assert list(stream) == []


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (f"{source()} ! jpegenc", "image/jpeg"),
        (source(name="v210"), "v210"),
        ("audiotestsrc", "audio/x-raw"),
    ],
)
def test_what_is_no_plain_video_is_refused_by_name(host, description, cause):
    with playing(description, host) as (stream, _), pytest.raises(ac.AllocatorError, match=cause):
        next(stream)


def test_a_buffer_that_is_too_short_is_refused(host):
    prepare = feed([Gst.Buffer.new_wrapped(bytes(size)) for size in (100, 64 * 48)], GREY)
    with playing("appsrc name=source", host, prepare) as (stream, _):
        with pytest.raises(ac.MemoryImportError, match="100 bytes is too short"):
            next(stream)
        assert next(stream).shape == (48, 64, 1)


def test_wrong_arguments_are_named(host):
    with pytest.raises(TypeError, match="appsink"):
        frames(Gst.ElementFactory.make("fakesink"), host)
    with pytest.raises(TypeError, match="open_backend"):
        frames(Gst.ElementFactory.make("appsink"), "host")
    with pytest.raises(ValueError, match="pipeline=playbin"):
        frames(Gst.ElementFactory.make("appsink"), host)
    with pytest.raises(ValueError, match="meta"):
        planes(host.tensor(4, np.uint8))


def test_the_iterator_waits_for_the_pipeline_to_play_and_ends_when_it_is_stopped(host):
    pipeline = Gst.parse_launch(f"{source(-1)} ! {SINK}")
    stream = frames(pipeline.get_by_name("sink"), host)
    soon(lambda: pipeline.set_state(Gst.State.PLAYING))
    assert next(stream).meta["format"] == "NV12"
    soon(lambda: pipeline.set_state(Gst.State.NULL))
    assert all(stream)


@pytest.mark.parametrize("state", ["READY", "NULL"])
@pytest.mark.parametrize("description", [source(-1), "appsrc"], ids=["frames", "no frames"])
def test_the_iterator_ends_if_the_pipeline_was_stopped_between_calls(host, description, state):
    with playing(description, host) as (stream, pipeline):
        pipeline.set_state(getattr(Gst.State, state))
        assert len(list(stream)) <= 2  # A sink that is READY keeps its queue.


def test_the_iterator_goes_on_through_pauses_and_seeks(host):
    with playing(source(-1), host) as (stream, pipeline):
        for second in range(20):
            next(stream)
            pipeline.set_state(Gst.State.PAUSED)
            pipeline.seek_simple(Gst.Format.TIME, Gst.SeekFlags.FLUSH, second * Gst.SECOND)
            pipeline.set_state(Gst.State.PLAYING)
            assert next(stream).timestamp == second * Gst.SECOND
        assert host.stats().copied_bytes == 0
        assert host.stats().live_regions < 12


def test_a_pipeline_that_plays_already_moves_to_the_backend(host):
    pipeline = Gst.parse_launch(f"{source(30)} ! {SINK} max-buffers=1")
    pipeline.set_state(Gst.State.PLAYING)
    pipeline.get_state(60 * Gst.SECOND)
    found = [frame.numpy() for frame in frames(pipeline.get_by_name("sink"), host)]
    pipeline.set_state(Gst.State.NULL)
    assert np.array_equal(found, plain_bytes(source(30)))
    assert 0 < host.stats().copied_bytes <= 3 * found[0].size


def widths_from_playbin(path, backend):
    player, sink = Gst.ElementFactory.make("playbin"), Gst.ElementFactory.make("appsink")
    player.props.uri, player.props.video_sink = path.as_uri(), sink
    player.props.audio_sink = Gst.ElementFactory.make("fakesink")
    stream = frames(sink, backend, pipeline=player)
    player.set_state(Gst.State.PLAYING)
    try:
        return [frame.meta["width"] for frame in stream]
    finally:
        player.set_state(Gst.State.NULL)


@pytest.mark.parametrize(
    ("content", "widths"),
    [(f"{source(1)} ! jpegenc", [64]), ("audiotestsrc num-buffers=2 ! vorbisenc ! oggmux", [])],
    ids=["a picture", "no video"],
)
def test_a_sink_that_playbin_has_yet_to_adopt_works(host, tmp_path, content, widths):
    (tmp_path / "file").write_bytes(b"".join(plain_bytes(content)))
    assert widths_from_playbin(tmp_path / "file", host) == widths


def test_playbins_error_raises_though_it_never_adopted_the_sink(host, tmp_path):
    with pytest.raises(ac.SharingError, match="absent"):
        widths_from_playbin(tmp_path / "absent", host)


def test_threads_share_the_frames_out(host):
    times = []
    with playing(source(200), host) as (stream, _):
        take = lambda: times.extend([frame.timestamp for frame in stream])  # noqa: E731
        threads = [threading.Thread(target=take) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert len(set(times)) == len(times) == 200


def test_a_closed_backend_raises_and_its_blocks_last_until_the_pipeline_stops():
    ledger = Ledger()
    backend = ac.open_backend("host", ledger)
    with playing(source(50), backend) as (stream, pipeline):
        frame = next(stream)
        backend.close()
        with pytest.raises(ac.AllocatorError, match="closed"):
            next(stream)
        samples = list(iter(pipeline.get_by_name("sink").pull_sample, None))
        assert len(samples) >= 48
    del frame, samples, stream, pipeline
    eventually(lambda: not ledger.live)


def test_a_dropped_iterator_leaves_the_pipeline_to_itself(host):
    pipeline = Gst.parse_launch(f"{source(20)} ! {SINK}")
    sink = pipeline.get_by_name("sink")
    stream = frames(sink, host)
    pipeline.set_state(Gst.State.PLAYING)
    next(stream).free()
    del stream
    samples = list(iter(sink.pull_sample, None))
    assert (len(samples), host.stats().live_regions < 7) == (19, True)
    pipeline.set_state(Gst.State.NULL)
    del samples, sink, pipeline
    gc.collect()
    eventually(lambda: host.stats().live_regions == 0)


@pytest.mark.parametrize("steps", ["identity", "videorate"])
def test_a_frames_descriptor_shows_that_frame_for_good(host, steps):
    with playing(f"{source(20)} ! {steps}", host) as (stream, _):
        frame = next(stream)
        with open(os.dup(frame.region.fileno()), "rb") as file:
            frame.free()
            assert sum(1 for _ in stream) >= 19
            assert file.read(frame.nbytes) == plain_bytes(source(1))[0].tobytes()


def test_a_descriptor_keeps_its_frame_where_the_pools_buffer_outlasts_the_sinks_copy(host):
    originals, first = [], plain_bytes(source(1))[0].tobytes()

    def keep_first(_, probe):
        originals.append(probe.get_buffer())
        return Gst.PadProbeReturn.REMOVE

    def prepare(pipeline):
        pad = pipeline.get_by_name("source").get_static_pad("src")
        pad.add_probe(Gst.PadProbeType.BUFFER, keep_first)

    with (
        playing(f"{source(30)} ! videorate", host, prepare) as (stream, _),
        open(os.dup(next(stream).region.fileno()), "rb") as file,
    ):
        next(stream)
        originals.clear()
        assert all(stream)
        assert file.read(len(first)) == first
