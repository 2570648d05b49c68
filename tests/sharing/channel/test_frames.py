"""Frames of any shape, what travels with them, and what may outlast them."""

import ctypes
import multiprocessing
import os
import sys
import time

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.sharing.channel import diversion
from sharing.streams import WORDS, is_full, put
from support import kernel, read, write

INFOS = [
    ac.TensorInfo((72, 128), np.uint8),
    ac.TensorInfo((0, 6), np.float32),
    ac.TensorInfo((), np.float64),
    ac.TensorInfo((300, 401, 3), np.int16),
    ac.TensorInfo(3, [("box", "f4", (4,)), ("label", "u2")]),
    ac.TensorInfo((5, 10), np.float32, padding=((4, 4), (4, 36))),
    ac.TensorInfo((2, 3), ac.DataType.QSymmS8, scale=[0.1, 0.2, 0.3], scale_axis=1),
]


@pytest.mark.parametrize("usual", [(), (4, "u4")])
def test_each_frame_brings_its_own_shape_and_type(name, host, open_backend, usual):
    sink = open_backend("host")
    with ac.Channel.create(name, host, *usual) as writer, ac.Channel.open(name, sink) as reader:
        assert reader.info == writer.info == (ac.TensorInfo(*usual) if usual else None)
        for value, info in enumerate(INFOS * 2):
            frame = writer.borrow(0, shape=info)
            with frame.region.map("discard") as stored:
                stored[:] = value
            writer.publish(frame)
            frame = reader.receive(0)
            assert (frame.info, frame.region.size) == (info, info.nbytes)
            with frame.region.map("r") as stored:
                assert (stored == value).all()
                assert frame.region.address % 4096 == 0
    assert host.stats().copied_bytes == sink.stats().copied_bytes == 0


def test_frames_of_changing_size_go_from_kernel_to_kernel(name, setup, open_backend):
    source, sink = open_backend(setup), open_backend(setup)
    fill, add = kernel(source, "fill"), kernel(sink, "add")
    with (
        ac.Channel.create(name, source, dtype=np.uint32, slots=2) as writer,
        ac.Channel.open(name, sink) as reader,
    ):
        for words in (900, 5, 100_000, 1000, 70_000, 3):
            frame, result = writer.borrow(5, shape=words), sink.allocate(4 * words)
            fill(words, frame, words)
            writer.publish(frame)
            add(words, reader.receive(5), result, 1)
            assert (read(result) == words + 1).all()


def test_shape_and_type_each_default_to_the_channels(ends, name, host):
    (writer,) = ends(0)
    assert writer.borrow(shape=(2, 3)).info == ac.TensorInfo((2, 3), np.uint32)
    assert writer.borrow(dtype="f2").info == ac.TensorInfo(WORDS, np.float16)
    with ac.Channel.create(name + "-free", host) as free:
        for options, missing in ({"dtype": "u1"}, "shape"), ({"shape": 3}, "dtype"):
            with pytest.raises(TypeError, match=f"give borrow {missing}="):
                free.borrow(**options)
    with (
        ac.Channel.create(name + "-scaled", host, ac.TensorInfo(4, "u1", scale=0.5)) as scaled,
        pytest.raises(TypeError, match="lose its scale"),
    ):
        scaled.borrow(shape=5)


def test_a_frame_that_cannot_be_had_costs_no_slot(ends):
    writer, _ = ends(slots=2)
    for _ in range(3):
        with pytest.raises(ac.OutOfMemoryError):
            writer.borrow(0, shape=1 << 48)
    put(writer, 1, 2, timeout=0)


def test_meta_and_timestamp_travel_with_their_frame(ends):
    writer, reader = ends(slots=8)
    metas = [{"boxes": [[0.5, 1]], "né": None}, None, 0, "\udc80", "x" * (256 * 1024 - 2), []]
    before = time.monotonic_ns()
    for meta in metas:
        writer.publish(writer.borrow(), meta=meta)
    after = time.monotonic_ns()
    writer.publish(writer.borrow(), meta=[np.float32(0.5), np.int64(3)], timestamp=np.int64(-7))
    writer.publish(writer.borrow(), timestamp=0)
    writer.close()
    *frames, given, zero = reader
    assert [frame.meta for frame in frames] == metas
    assert all(before <= frame.timestamp <= after for frame in frames)
    assert (given.meta, given.timestamp, zero.timestamp) == ([0.5, 3], -7, 0)


def test_small_arrays_in_meta_arrive_as_lists(ends):
    writer, reader = ends()
    meta = {
        "boxes": np.arange(4, dtype="f2").reshape(2, 2).T,
        "kept": np.array([True]),
        "n": np.array(3),
    }
    writer.publish(writer.borrow(), meta=meta)
    assert reader.receive(0).meta == {"boxes": [[0, 2], [1, 3]], "kept": [True], "n": 3}


def test_an_in_place_operation_on_a_received_frame_reaches_nobody_else(ends):
    writer, reader, witness = ends(2, slots=2)
    for value in range(1, 8):
        put(writer, value)
        with reader.receive(0).map("r") as words:
            assert (words == value).all()
            ctypes.memset(words.ctypes.data, 99, words.nbytes)  # as PyTorch ignores the flag
            assert (read(witness.receive(0)) == value).all()
        del words


def test_a_sub_tensor_cannot_change_a_published_frame(ends):
    writer, reader = ends()
    frame = writer.borrow()
    write(frame, 7)
    part = frame[:]
    writer.publish(frame)
    with part.map("r") as words:
        ctypes.memset(words.ctypes.data, 9, words.nbytes)
        assert (read(reader.receive()) == 7).all()


def endless():
    nested = []
    nested.append(nested)
    return nested


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"meta": "x" * (256 << 10)}, ValueError, "the most is 256.0 KiB"),
        ({"meta": [np.zeros(1 << 20)]}, ValueError, "an array of 1048576 elements is too large"),
        ({"meta": np.zeros(2, "c8")}, TypeError, "no array of complex64"),
        ({"meta": {"raw": b"1"}}, TypeError, "JSON has no bytes"),
        ({"meta": endless()}, ValueError, "JSON holds"),
        ({"timestamp": 1.5}, TypeError, "timestamp must be an integer"),
        ({"timestamp": 2**63}, ValueError, "64 bits"),
    ],
)
def test_a_refused_publish_leaves_the_frame_as_it_was(ends, options, error, cause):
    writer, reader = ends()
    frame = writer.borrow()
    with frame.map() as words:
        with pytest.raises(error, match=cause):
            writer.publish(frame, **options)
        words[:] = 4
    with pytest.raises(TimeoutError):
        reader.receive(0)
    writer.publish(frame)
    arrived = reader.receive(0)
    assert (arrived.number, read(arrived)[-1]) == (0, 4)


def slice_in_block(frame):
    with frame.map() as words:
        return words[:2], words


def slice_alone(frame):
    with frame.map() as words:
        words = words.reshape(-1, 2)[0]
    return words, None


def view_of_memory(frame):
    with frame.map() as words:
        return memoryview(words), None


def view_in_place_of_the_variable(frame):
    with frame.map() as words:
        words = memoryview(words)
    return words, None


def dlpack_in_place_of_the_variable(frame):
    with frame.map() as words:
        words = np.from_dlpack(words)
    return words, None


def dlpack_of_read_map(frame):
    with frame.map("r") as words:
        return np.from_dlpack(words[:2]), None


def view_of_open_map(frame):
    return memoryview(frame.map().array), None


def slice_of_part(frame):
    with frame.subtensor(2, 0).map() as words:
        return words[:], None


def slice_of_view(frame):
    return np.asarray(frame)[:2], None


def view_by_dlpack(frame):
    return np.from_dlpack(frame[:2]), None


LEFTOVERS = [
    slice_in_block,
    slice_alone,
    view_of_memory,
    view_in_place_of_the_variable,
    dlpack_in_place_of_the_variable,
    dlpack_of_read_map,
    view_of_open_map,
    slice_of_part,
    slice_of_view,
    view_by_dlpack,
]


@pytest.mark.parametrize("setup", ["host-memfd", "host-aligned_malloc", "opencl-memfd"])
@pytest.mark.parametrize("leave", LEFTOVERS)
def test_a_leftover_slice_is_cut_loose_with_no_copy(name, host, open_backend, setup, leave):
    source = open_backend(setup)
    with (
        ac.Channel.create(name, source, 1 << 20, "u4", slots=2) as writer,
        ac.Channel.open(name, host) as reader,
    ):
        for value in range(1, 6):
            frame = writer.borrow(0)
            write(frame, value)
            leftover, _ = leave(frame)
            writer.publish(frame)
            assert leftover[0] == value
            ctypes.memset(np.asarray(leftover).ctypes.data, 99, 4)  # It may be read-only.
            assert (read(reader.receive(0)) == value).all()
    if setup.startswith("host"):
        assert source.stats().copied_bytes == 0


@pytest.mark.parametrize("why", ["an old kernel", "a reader on the same mapping"])
def test_where_a_slice_cannot_be_diverted_the_frame_is_copied(name, host, monkeypatch, why):
    if why == "an old kernel":
        monkeypatch.setattr(diversion, "_MOVE_PAGES", 1 << 20)
    with (
        ac.Channel.create(name, host, 4, "u4", trust_readers=why != "an old kernel") as writer,
        ac.Channel.open(name, host) as reader,
    ):
        frame = writer.borrow()
        write(frame, 1)
        leftover, _ = slice_alone(frame)
        writer.publish(frame)
        leftover[:] = 99
        assert read(reader.receive()).tolist() == [1] * 4
    assert host.stats().copied_bytes == 16


def test_a_frame_with_no_array_left_is_not_diverted(ends, monkeypatch):
    writer, reader = ends()
    monkeypatch.delattr(diversion.Diversion, "begin")
    for value in range(8):
        put(writer, value)
        assert read(reader.receive())[-1] == value


@pytest.mark.guest
def test_the_variable_of_a_with_cannot_change_a_published_frame(ends):
    writer, reader = ends()
    frame = writer.borrow()
    with frame.map() as words:
        words[:] = 7
    writer.publish(frame)
    ctypes.memset(words.ctypes.data, 9, words.nbytes)  # as a library that ignores the flag does
    assert (read(reader.receive()) == 7).all()


def test_a_leftover_outlives_its_channel_and_backend(name, open_backend):
    backend = open_backend("host-memfd")
    with ac.Channel.create(name, backend, 4, "u4") as writer:
        frame = writer.borrow()
        leftover, _ = slice_alone(frame)
        writer.publish(frame)
    backend.close()
    leftover[:] = 3
    assert leftover.tolist() == [3, 3]


@pytest.mark.parametrize("side", ["writer", "reader", "reader that leaves"])
def test_memory_whose_descriptor_was_taken_is_not_reused(ends, side):
    writer, reader = ends(slots=2)
    descriptors = []
    for value in range(6):
        frame = writer.borrow(0)
        write(frame, value)
        if side == "writer":
            descriptors.append(os.dup(frame.region.fileno()))
        writer.publish(frame)
        frame = reader.receive(0)
        if side != "writer":
            descriptors.append(os.dup(frame.region.fileno()))
        del frame
        if side == "reader that leaves":
            reader.close()
            reader = ends(1, writer=False)[-1]
    assert [os.pread(descriptor, 1, 0)[0] for descriptor in descriptors] == list(range(6))
    for descriptor in descriptors:
        os.close(descriptor)


def test_a_borrowed_descriptor_leaves_the_memory_in_the_channel(ends):
    writer, reader = ends(slots=2)
    files = set()
    for value in range(10):
        put(writer, value)
        frame = reader.receive()
        assert os.pread(frame.borrow_fileno(), 1, 0)[0] == value
        files.add(os.fstat(frame.borrow_fileno()).st_ino)
    assert len(files) == 2
    frame.free()
    with pytest.raises(ac.RegionFreedError):
        frame.borrow_fileno()


def test_a_newcomer_sees_nothing_of_an_earlier_and_larger_frame(ends):
    (writer,) = ends(0)
    put(writer, 7)
    reader = ends(1, writer=False)[-1]
    writer.publish(writer.borrow(shape=1))
    frame = reader.receive()
    assert not any(os.pread(frame.borrow_fileno(), 1 << 20, 4))


def exit_with_first_word(frame, go):
    go.recv()
    sys.exit(int(read(frame)[0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("side", ["writer", "reader"])
@pytest.mark.guest
def test_a_forked_child_reads_its_own_frame(ends, side):
    writer, reader = ends(slots=2)
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()
    frame = writer.borrow()
    write(frame, 1)
    if side == "reader":
        writer.publish(frame)
        frame = reader.receive()
    child = context.Process(target=exit_with_first_word, args=(frame, there))
    child.start()
    del frame
    for value in range(2, 10):
        put(writer, value, value, timeout=0)
        assert is_full(writer)
        reader.receive(), reader.receive()
    here.send(None)
    child.join()
    assert child.exitcode == 1


def write_when_told(frame, connection):
    connection.recv()
    write(frame, 9)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_cannot_change_a_frame_once_it_is_published(ends):
    writer, reader = ends()
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()
    frame = writer.borrow()
    write(frame, 1)
    child = context.Process(target=write_when_told, args=(frame, there))
    child.start()
    writer.publish(frame)
    received = reader.receive(0)
    here.send(None)
    child.join()
    assert (child.exitcode, read(received)[0]) == (0, 1)
