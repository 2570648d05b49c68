"""Publishing memory that wasn't borrowed: a camera's buffers, other tensors, and relays."""

import contextlib
import fcntl
import mmap
import multiprocessing
import os
import queue
import time
from pathlib import Path

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import memfd
from sharing.peers import can_be_written, peer
from sharing.streams import WORDS, is_full, put
from support import (
    SEAL_SEAL,
    eventually,
    held,
    kernel,
    open_descriptors,
    read,
    sealed_memfd,
    soon,
    write,
)


class Camera:
    """A few memfds, each of which it refills only once it has been given back."""

    def __init__(self, backend, count, size=4 * WORDS):
        self.backend, self.free = backend, queue.SimpleQueue()
        self.descriptors = [ac.create_memfd(size) for _ in range(count)]
        self.words = [np.frombuffer(mmap.mmap(each, size), "u4") for each in self.descriptors]
        for index in range(count):
            self.free.put(index)

    def capture(self, value, timeout=10):
        index = self.free.get(timeout=timeout)
        self.words[index][:] = value
        region = self.backend.import_memory(
            self.descriptors[index], ac.MemorySource.DmaBuf, on_release=lambda: self.free.put(index)
        )
        return ac.Tensor(ac.TensorInfo(WORDS, "u4"), region)

    def stays_empty(self):
        time.sleep(0.05)
        return self.free.empty()


@pytest.fixture
def camera(host):
    cameras = []

    def make(count):
        cameras.append(Camera(host, count))
        return cameras[-1]

    yield make
    for each in cameras:
        for descriptor in each.descriptors:
            os.close(descriptor)


@pytest.fixture
def channel(name, host, open_backend):
    """Makes a writer with no shape, and a reader on a backend of its own."""
    with contextlib.ExitStack() as opened:

        def make(suffix="", latest=False, **options):
            writer = opened.enter_context(ac.Channel.create(name + suffix, host, **options))
            reader = ac.Channel.open(name + suffix, open_backend("host"), latest=latest)
            return writer, opened.enter_context(reader)

        yield make


def file_of(frame):
    return os.fstat(frame.borrow_fileno()).st_ino


def is_mapped_here(file):
    return any(line.split()[4] == str(file) for line in Path("/proc/self/maps").open())


def test_a_cameras_buffers_go_with_no_copy_and_are_mapped_once(camera, channel, host, monkeypatch):
    lens, (writer, reader), imports = camera(4), channel(), []
    plain = reader._backend.import_memory
    monkeypatch.setattr(
        reader._backend, "import_memory", lambda *a, **k: imports.append(a) or plain(*a, **k)
    )
    files = {os.fstat(descriptor).st_ino for descriptor in lens.descriptors}
    for value in range(40):
        writer.publish(lens.capture(value), meta=value)
        frame = reader.receive(0)
        assert (frame.number, frame.meta, read(frame)[-1]) == (value,) * 3
        assert file_of(frame) in files
        assert not can_be_written(frame.borrow_fileno())
    assert (len(imports), host.stats().copied_bytes) == (4, 0)


@pytest.mark.parametrize("writer_is", ["idle", "closed"])
@pytest.mark.parametrize("reader_ends_by", ["dropping", "being killed"])
def test_a_buffer_goes_back_when_the_last_reader_is_done_with_no_call_from_the_writer(
    camera, channel, name, writer_is, reader_ends_by
):
    lens, (writer, reader) = camera(1), channel()
    source = f"""
        reader = ac.Channel.open({name!r}, backend)
        frame = reader.receive()
        print("holding")
        sys.stdin.readline()
        del frame
        sys.stdin.read()
    """
    with peer(source) as other:
        writer.wait_for_readers(2, 30)
        writer.publish(lens.capture(1))
        if writer_is == "closed":
            writer.close()
        assert read(reader.receive(0))[0] == 1
        other.stdout.readline()
        assert lens.stays_empty()
        if reader_ends_by == "dropping":
            other.stdin.write("\n")
            other.stdin.flush()
        else:
            other.kill()
        assert lens.free.get(timeout=10) == 0


def test_a_buffer_that_nobody_reads_goes_back(camera, name, host):
    lens = camera(1)
    with ac.Channel.create(name, host) as writer:
        for value in range(5):
            writer.publish(lens.capture(value))


def test_a_readers_queued_kernel_holds_the_buffer(camera, name, host, open_backend):
    lens, backend = camera(1), open_backend("opencl-memfd")
    add, result = kernel(backend, "add"), backend.allocate(4 * WORDS)
    with ac.Channel.create(name, host) as writer, ac.Channel.open(name, backend) as reader:
        writer.publish(lens.capture(1))
        with held(backend.queue):
            add(WORDS, reader.receive(0), result, 0)
            assert lens.stays_empty()
        lens.capture(2)
    assert (read(result) == 1).all()


def test_publishing_waits_for_the_kernel_that_fills_the_tensor(channel, open_backend):
    backend, (writer, reader) = open_backend("opencl-memfd"), channel()
    tensor, fill = backend.tensor(WORDS, "u4"), kernel(backend, "fill")
    with held(backend.queue) as let_go:
        fill(WORDS, tensor, 7)
        soon(let_go)
        writer.publish(tensor)
        assert (read(reader.receive(0)) == 7).all()


def test_a_tensor_stays_the_callers_and_cannot_be_written_while_readers_have_it(channel, host):
    writer, reader = channel()
    tensor = host.tensor(5, "u4")
    for value in range(20):
        write(tensor, value)
        writer.publish(tensor)
        frame = reader.receive(0)
        with pytest.raises(ac.MappingError, match="readers"):
            tensor.map()
        assert read(frame).tolist() == read(tensor).tolist() == [value] * 5
        del frame
    assert host.stats().copied_bytes == 0


def test_a_tensor_takes_a_slot_and_a_timeout_loses_nothing(channel, host):
    writer, reader = channel(slots=2)
    for _ in range(2):
        writer.publish(host.tensor(5, "u4"))
    tensor = host.tensor(5, "u4")
    with pytest.raises(TimeoutError, match="2 unread"):
        writer.publish(tensor, timeout=0)
    write(tensor, 3)
    soon(reader.receive)
    writer.publish(tensor)
    assert [reader.receive(10).number, read(reader.receive(10))[0]] == [1, 3]
    with pytest.raises(TypeError, match="publish takes a Tensor, not ndarray"):
        writer.publish(np.zeros(3))


def test_what_has_no_descriptor_of_its_own_goes_by_one_copy_that_shows_nothing_more(
    channel, name, host, open_backend
):
    (writer, reader), plain = channel(), open_backend("host-aligned_malloc")
    parent, on_heap, viewed = host.tensor((8, 8), "u4"), plain.tensor(3, "u4"), host.tensor(2, "u4")
    parent.copy_from(np.arange(64, dtype="u4").reshape(8, 8))
    on_heap.copy_from([1, 2, 3])
    view = np.asarray(viewed)
    view[:] = 6
    with (
        sealed_memfd([5, 6, 7]) as longer,
        sealed_memfd([8], SEAL_SEAL) as unsealable,
        ac.Channel.create(name + "-other", host, 1, "u4") as other,
    ):
        borrowed = other.borrow()
        borrowed.copy_from([9])

        def imported(descriptor, words, offset=0):
            tensor = host.tensor(words, "u4", import_flags=ac.MemorySource.DmaBuf)
            tensor.import_memory(descriptor, ac.MemorySource.DmaBuf, offset=offset)
            return tensor

        for tensor, expected in [
            (parent[0], list(range(8))),
            (parent[1:3, 1:3], [9, 10, 17, 18]),
            (on_heap, [1, 2, 3]),
            (viewed, [6, 6]),
            (imported(longer, 2), [5, 6]),
            (imported(longer, 2, 4), [6, 7]),
            (imported(unsealable, 1), [8]),
            (borrowed, [9]),
            (host.tensor(0, "u4"), []),
        ]:
            before = host.stats().copied_bytes + plain.stats().copied_bytes
            writer.publish(tensor)
            frame = reader.receive(0)
            shown = os.pread(frame.borrow_fileno(), 1 << 20, 0)
            assert shown.rstrip(b"\0") == np.array(expected, "u4").tobytes().rstrip(b"\0")
            assert frame.shape == tensor.shape
            assert host.stats().copied_bytes + plain.stats().copied_bytes == before + 4 * len(
                expected
            )
            del frame
        assert not fcntl.fcntl(longer, memfd.F_GET_SEALS) & memfd.SEAL_FUTURE_WRITE


def test_a_file_that_is_padded_to_a_page_with_zeros_goes_with_no_copy(channel, host):
    writer, reader = channel()
    with sealed_memfd([1, 2] + [0] * 1022) as descriptor:
        region = host.import_memory(descriptor, ac.MemorySource.DmaBuf, size=8)
        writer.publish(ac.Tensor(ac.TensorInfo(2, "u4"), region))
        assert file_of(reader.receive(0)) == os.fstat(descriptor).st_ino


def test_readers_let_go_of_tensors_that_cannot_come_again(channel, host):
    writer, reader = channel()
    baseline = open_descriptors()
    for _ in range(100):
        writer.publish(host.tensor(5, "u4"))
        last = file_of(reader.receive(0))
        writer.drain(10)
        assert open_descriptors() < baseline + 100
    host.trim()
    eventually(lambda: open_descriptors() <= baseline and not is_mapped_here(last))


@pytest.mark.parametrize(
    ("buffers", "keeps", "copies"), [(3, 1, 1), (3, 1000, 28), (2, 1, 15), (1, 1, 30)]
)
def test_latest_readers_never_starve_a_camera(camera, channel, name, host, buffers, keeps, copies):
    """The first frame is always copied, as its buffer may be the camera's only one."""
    lens, (writer, viewer) = camera(buffers), channel(latest=True)
    kept = []
    with ac.Channel.open(name, host, latest=True) as _never_reads:
        for value in range(30):
            writer.publish(lens.capture(value))
            kept = [*kept, viewer.receive(0)][-keeps:]
    assert [read(frame)[0] for frame in kept] == list(range(30))[-keeps:]
    assert host.stats().copied_bytes == copies * 4 * WORDS


def read_when_told(frame, connection):
    connection.recv()
    connection.send(int(read(frame)[0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_buffer_that_a_readers_child_has_goes_back_when_the_child_ends(camera, channel):
    lens, (writer, reader) = camera(1), channel()
    writer.publish(lens.capture(1))
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()
    child = context.Process(target=read_when_told, args=(reader.receive(0), there))
    child.start()
    assert lens.stays_empty()
    here.send(None)
    assert here.recv() == 1
    child.join()
    writer.publish(lens.capture(2))
    assert read(reader.receive(0))[0] == 2


def test_taking_a_camera_frames_descriptor_costs_the_camera_no_buffer(camera, channel):
    lens, (writer, reader) = camera(1), channel()
    for value in range(3):
        writer.publish(lens.capture(value))
        frame = reader.receive(0)
        assert os.pread(frame.region.fileno(), 1, 0)[0] == value
        del frame


def test_a_relay_passes_on_the_memory_and_the_notes_and_holds_the_first_slot(ends, channel, host):
    (first, relay), (second, last) = ends(slots=2), channel("-second")
    for value in range(6):
        frame = first.borrow(10)
        write(frame, value)
        file = file_of(frame)
        first.publish(frame, meta={"n": value}, timestamp=-value)
        frame = relay.receive(0)
        if value == 4:
            frame.meta["seen"] = True
        second.publish(frame, **({"meta": [], "timestamp": 9} if value == 5 else {}))
        frame = last.receive(0)
        notes = {4: ({"n": 4, "seen": True}, -4), 5: ([], 9)}.get(value, ({"n": value}, -value))
        assert (file_of(frame), read(frame)[0]) == (file, value)
        assert (frame.meta, frame.timestamp) == notes
    put(first, 6)
    assert is_full(first)
    del frame
    put(first, 7)
    assert relay._backend.stats().copied_bytes == 0


@pytest.mark.parametrize("latest", [False, True])
def test_the_loops_behind_a_relay_take_none_of_the_first_writers_slots(ends, channel, latest):
    (first, relay), outputs = ends(), [channel(f"-{index}", latest) for index in range(6)]
    last_frames = {}
    for value in range(30):
        writer, reader = outputs[value % 6]
        put(first, value)
        writer.publish(relay.receive(0))
        last_frames[reader] = reader.receive(0)
    assert [read(frame)[0] for frame in last_frames.values()] == list(range(24, 30))


def test_a_relay_that_keeps_its_frames_still_holds_the_first_writer_back(ends, channel):
    (first, relay), (second, last) = ends(), channel("-second")
    kept = []
    with contextlib.suppress(TimeoutError):
        while len(kept) < 20:
            put(first, 1, timeout=1.5)
            kept.append(relay.receive(0))
            second.publish(kept[-1])
            last.receive(0)
            second.drain(10)
    assert len(kept) == 5


def test_under_a_limit_the_first_writer_waits_for_a_forwarded_frame(name, open_backend, channel):
    backend, (second, last) = open_backend("host-memfd", limit=8 * WORDS), channel("-second")
    with (
        ac.Channel.create(name, backend, WORDS, "u4", slots=2) as first,
        ac.Channel.open(name, open_backend("host")) as relay,
    ):
        for value in range(2):
            put(first, value)
            second.publish(relay.receive(0))
        eventually(lambda: first._publisher.dispatcher.has_stalled)
        soon(last.receive)
        put(first, 2)
        assert read(last.receive(0))[0] == 1


def test_a_writer_that_skips_still_leaves_a_camera_a_buffer_behind_a_relay(camera, channel):
    lens, (second, _last) = camera(4), channel("-second")
    first, relay = channel(slots=3, when_full="skip")
    first.publish(lens.capture(0))
    second.publish(relay.receive(0))
    first._publisher.dispatcher.has_stalled = True
    for value in range(1, 10):
        first.publish(lens.capture(value))
    assert read(relay.receive(0))[0] >= 8


def test_latest_readers_of_several_channels_never_starve_a_camera(camera, channel):
    lens, outputs = camera(4), [channel(f"-{index}", latest=True) for index in range(5)]
    kept = []
    for value in range(20):
        frame = lens.capture(value)
        for writer, _ in outputs:
            writer.publish(frame)
        del frame
        if 8 <= value < 13:
            kept.append(outputs[value - 8][1].receive(0))
    assert [read(frame)[0] for frame in kept] == list(range(8, 13))


@pytest.mark.parametrize("slots", [2, 3, 4])
def test_a_latest_reader_behind_a_relay_never_stalls_the_first_writer(ends, channel, slots):
    (first, relay), (second, viewer) = ends(slots=slots), channel("-second", latest=True)
    kept = []
    for value in range(10):
        put(first, value)
        frame = relay.receive(0)
        second.publish(frame)
        kept.append(viewer.receive(0))
    assert [read(frame)[0] for frame in kept] == list(range(10))


def test_a_relays_readers_see_nothing_of_a_larger_frame_that_it_kept_back(ends, channel):
    (first, relay), (second, last) = ends(), channel("-second")
    put(first, 7)
    relay.receive(0)
    first.publish(first.borrow(shape=1))
    second.publish(relay.receive(0))
    frame = last.receive(0)
    assert not any(os.pread(frame.borrow_fileno(), 1 << 20, 4))


def test_a_descriptor_that_is_taken_behind_a_relay_shows_its_frame_for_good(ends, channel):
    (first, relay), (second, last) = ends(slots=2), channel("-second")
    put(first, 1)
    second.publish(relay.receive(0))
    frame = last.receive(0)
    with open(os.dup(frame.region.fileno()), "rb") as file:
        del frame
        first.drain(10)
        put(first, 2, 3)
        assert file.read(1) == b"\1"


def relay_of(source, target, ending="sys.stdin.read()"):
    return peer(f"""
        writer = ac.Channel.create({target!r}, backend, min_readers=1)
        reader = ac.Channel.open({source!r}, backend, 30)
        writer.publish(reader.receive())
        print("forwarded")
        {ending}
    """)


@pytest.mark.parametrize("ending", ["sys.stdin.read()", "reader.close(), writer.close()"])
def test_the_first_writer_never_writes_into_a_frame_that_a_dead_relay_forwarded(
    ends, name, host, ending
):
    (first,) = ends(0, slots=2)
    with relay_of(name, name + "-2", ending) as relay:
        first.wait_for_readers(1, 30)
        put(first, 1)
        last = ac.Channel.open(name + "-2", host, 30)
        relay.stdout.readline()
        if "close" in ending:
            assert relay.wait(30) == 0
    with last:
        first.drain(10)
        borrowed = [first.borrow(0), first.borrow(0)]
        for frame in borrowed:
            write(frame, 2)
        assert (read(last.receive(10)) == 1).all()


def test_a_camera_gets_its_buffer_back_once_the_readers_of_dead_relays_are_done(camera, name, host):
    lens = camera(1)
    with ac.Channel.create(name, host, min_readers=1) as first:
        with relay_of(name, name + "-2"), relay_of(name + "-2", name + "-3"):
            last = ac.Channel.open(name + "-3", ac.open_backend("host"), 30)
            first.publish(lens.capture(1), timeout=30)
            frame = last.receive(30)
        with last:
            eventually(lambda: first.readers == 0)
            assert lens.stays_empty()
            assert (read(frame) == 1).all()
            del frame
            assert lens.free.get(timeout=10) == 0


def test_retired_buffers_leave_no_descriptors_behind(camera, channel):
    lens, (writer, reader) = camera(2), channel()

    def pass_frames(count):
        for value in range(count):
            writer.publish(lens.capture(value))
            reader.receive(10).region.fileno()
        eventually(lambda: lens.free.qsize() == 2)

    pass_frames(4)
    baseline = open_descriptors()
    pass_frames(30)
    eventually(lambda: open_descriptors() <= baseline + 4)
