import asyncio
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.sharing.channel.names import address_of
from installing import output_of
from sharing.peers import can_be_written, full_descriptor_table, peer
from sharing.streams import WORDS, is_full, is_readable, put
from support import Ledger, held, kernel, open_descriptors, read, run_python, soon, write


def test_every_reader_gets_every_frame_and_a_clean_end(ends):
    writer, *readers = ends(2)
    put(writer, 10, 11, 12)
    writer.close()
    for reader in readers:
        frames = [(frame.number, frame.missed, read(frame)[-1]) for frame in reader]
        assert frames == [(0, 0, 10), (1, 0, 11), (2, 0, 12)]
        with pytest.raises(EOFError):
            reader.receive()


def test_frames_go_from_kernel_to_kernel(name, setup, open_backend):
    source, sink = open_backend(setup), open_backend(setup)
    fill, add, result = kernel(source, "fill"), kernel(sink, "add"), sink.allocate(4 * WORDS)
    with (
        ac.Channel.create(name, source, WORDS, np.uint32, slots=2) as writer,
        ac.Channel.open(name, sink) as reader,
    ):
        for value in range(6):
            frame = writer.borrow(5)
            fill(WORDS, frame, value)
            writer.publish(frame)
            add(WORDS, reader.receive(5), result, 100)
            assert (read(result) == value + 100).all()
    if setup.startswith("host") or (setup == "opencl-memfd" and result.zero_copy):
        assert source.stats().copied_bytes == sink.stats().copied_bytes == 0


def test_publishing_waits_for_the_writers_kernel(name, open_backend, host):
    backend = open_backend("opencl-memfd")
    fill = kernel(backend, "fill")
    with (
        ac.Channel.create(name, backend, WORDS, np.uint32) as writer,
        ac.Channel.open(name, host) as reader,
        held(backend.queue) as let_go,
    ):
        frame = writer.borrow()
        fill(WORDS, frame, 7)
        soon(let_go)
        writer.publish(frame)
        assert (read(reader.receive()) == 7).all()


def slice_of(frame):
    with frame.map("r") as words:
        return words[3:5]


@pytest.mark.parametrize("when_full", ["block", "skip"])
@pytest.mark.parametrize(
    "keep",
    [
        lambda frame: frame,
        slice_of,
        lambda frame: frame.subtensor(2, 3),
        np.asarray,
        np.from_dlpack,
    ],
)
def test_whatever_is_kept_of_a_frame_holds_its_slot(ends, keep, when_full):
    writer, reader = ends(slots=2, when_full=when_full)
    put(writer, 1, 2)
    kept = [keep(reader.receive()), keep(reader.receive())]
    assert is_full(writer)
    reader.close()
    assert is_full(writer)
    del kept[0]
    put(writer, 3, 4, 5)
    assert np.asarray(kept[0])[0] == 2


@pytest.mark.parametrize(
    "by", ["kernel", pytest.param("own queue", marks=pytest.mark.unified_memory)]
)
def test_a_queued_command_holds_the_slot_until_it_ends(ends, open_backend, by):
    import pyopencl as cl

    backend = open_backend("opencl-memfd")
    writer, reader = ends(reader_backend=backend, slots=2)
    add, result = kernel(backend, "add"), backend.allocate(4 * WORDS)
    queue = backend.queue if by == "kernel" else cl.CommandQueue(backend.context)
    put(writer, 1, 2)
    with held(queue):
        frame = reader.receive()
        if by == "kernel":
            add(WORDS, frame, result, 0)
        else:
            cl.enqueue_copy(queue, result.cl_buffer(queue), frame.region.cl_buffer(queue))
        frame.free()
        with pytest.raises(TimeoutError):
            writer.borrow(0.05)
    put(writer, 3)  # The reader makes no further call.
    assert (read(result) == 1).all()


def test_a_slow_reader_skips_to_the_newest_and_is_told(ends):
    writer, slow, quick = ends(2, slots=4, when_full="skip")
    put(writer, 0)
    kept = slow.receive()
    assert quick.receive().number == 0
    for value in range(1, 20):
        put(writer, value, timeout=0)
        assert quick.receive().missed == 0
    frame = slow.receive()
    assert (frame.number, frame.missed, read(frame)[0], read(kept)[0]) == (19, 18, 19, 0)


def test_the_last_frame_is_never_skipped(ends):
    writer, reader = ends(slots=2, when_full="skip")
    put(writer, 1, 2, 3)
    write(writer.borrow(), 99)
    writer.close()
    assert [read(frame)[0] for frame in reader] == [3]


def test_a_reader_starts_where_it_joins(ends, name, host):
    (writer,) = ends(0, slots=2)
    put(writer, *range(5), timeout=0)
    with pytest.raises(TimeoutError, match="0 of 1 readers"):
        writer.wait_for_readers(1, 0.01)
    with ac.Channel.open(name, host) as reader:
        put(writer, 5)
        frame = reader.receive()
        assert (frame.number, frame.missed, writer.readers) == (5, 0, 1)
    assert writer.readers == 0


def test_drain_waits_until_frames_are_read_and_dropped(ends):
    writer, reader = ends()
    put(writer, 1)
    with pytest.raises(TimeoutError):
        writer.drain(0)
    frame = reader.receive()
    with pytest.raises(TimeoutError):
        writer.drain(0)
    soon(frame.free)
    writer.drain(5)


def test_a_published_frame_is_out_of_the_writers_reach(ends):
    writer, reader = ends(slots=2)
    frame = writer.borrow()
    words, part = frame.map().array, frame.subtensor(4, 0)
    words[:] = 1
    writer.publish(frame)
    assert not words.flags.writeable
    with pytest.raises(ac.RegionFreedError):
        writer.publish(frame)
    with pytest.raises(ac.MappingError, match="readers"):
        part.map()
    assert (read(reader.receive()) == 1).all()
    del words, part
    for value in range(4):
        put(writer, value, value)
        assert [read(reader.receive())[0] for _ in range(2)] == [value, value]


def test_a_frame_with_a_mapped_part_is_not_published(ends):
    writer, reader = ends()
    frame = writer.borrow()
    with frame.subtensor(4, 0).map(), pytest.raises(ac.MappingError, match="Unmap"):
        writer.publish(frame)
    writer.publish(frame)
    assert reader.receive(0).number == 0


def test_readers_cannot_write_frames(ends):
    writer, reader = ends(slots=2)
    put(writer, 1)
    frame = reader.receive()
    with pytest.raises(ac.MappingError, match="read-only"):
        frame.map()
    assert not can_be_written(frame.borrow_fileno())


def test_a_reader_that_scribbles_on_its_mailbox_spoils_only_its_own_frames(ends, name):
    (writer,) = ends(0, when_full="skip")
    source = f"""
        import ctypes
        reader = ac.Channel.open({name!r}, backend, latest=True)
        sys.stdin.readline()
        spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if "rw-s" in line]
        start = max((int(stop, 16) - int(start, 16), int(start, 16)) for start, stop in spans)[1]
        ctypes.memmove(start, np.random.default_rng(0).bytes(16384), 16384)
        print("done")
        sys.stdin.read()
    """
    with peer(source) as careless:
        writer.wait_for_readers(1, 30)
        reader = ends(1, writer=False)[-1]
        for value in range(20):
            put(writer, value)
            assert read(reader.receive(0))[0] == value
            if value == 2:
                careless.stdin.write("\n")
                careless.stdin.flush()
                assert careless.stdout.readline() == "done\n"


def test_a_frame_that_is_sent_on_is_copied(ends, pair, host):
    writer, reader = ends(slots=2)
    put(writer, 1)
    ac.send(pair[0], reader.receive())
    put(writer, 2, 3)
    assert (read(ac.receive(pair[1], host)) == 1).all()


def test_a_small_frame_has_its_slots_descriptor(name, host, open_backend):
    with (
        ac.Channel.create(name, host, 5, "u4") as writer,
        ac.Channel.open(name, open_backend("host")) as reader,
    ):
        put(writer, 7)
        assert np.frombuffer(os.pread(reader.receive().region.fileno(), 20, 0), "u4")[-1] == 7


def test_a_thread_that_waits_for_readers_does_not_stall_the_stream(ends, name, host):
    writer, reader = ends(slots=2)
    put(writer, 1, 2)
    waiter = threading.Thread(target=writer.wait_for_readers, args=(2, 30))
    waiter.start()
    time.sleep(0.02)
    soon(reader.receive)
    try:
        put(writer, 3)
    finally:
        with ac.Channel.open(name, host):
            waiter.join()


def test_fileno_is_readable_just_when_there_is_no_need_to_wait(ends):
    writer, reader = ends(slots=2)
    assert (is_readable(writer), is_readable(reader)) == (True, False)
    put(writer, 1, 2)
    assert (is_readable(writer), is_readable(reader)) == (False, True)
    reader.receive(0)
    assert (is_readable(writer), is_readable(reader)) == (True, True)
    reader.receive(0)
    assert not is_readable(reader)
    writer.close()
    assert is_readable(reader)


def test_asyncio_reads_while_other_tasks_run(ends):
    writer, reader = ends()

    async def produce():
        for value in range(3):
            await asyncio.sleep(0.01)
            put(writer, value)
        writer.close()

    async def consume():
        producer = asyncio.create_task(produce())
        values = [read(frame)[0] async for frame in reader]
        await producer
        return values

    assert asyncio.run(asyncio.wait_for(consume(), 5)) == [0, 1, 2]


def test_closing_wakes_a_waiting_thread_and_a_waiting_task(ends):
    _, first, second = ends(2)
    soon(first.close)
    with pytest.raises(ac.SharingError, match="closed"):
        first.receive(5)

    async def wait():
        asyncio.get_running_loop().call_later(0.01, second.close)
        await asyncio.wait_for(anext(second), 5)

    with pytest.raises(ac.SharingError, match="closed"):
        asyncio.run(wait())


def test_threads_share_out_one_readers_frames(ends):
    writer, reader = ends(slots=8)
    seen = []
    threads = [
        threading.Thread(target=lambda: seen.extend(int(read(frame)[0]) for frame in reader))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    put(writer, *range(500))
    writer.close()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(500))


@pytest.mark.parametrize("waiting", ["pass", "select.select([reader], [], [])"])
def test_no_wake_up_is_lost_as_either_side_falls_asleep(ends, name, waiting):
    (writer,) = ends(0)
    source = f"""
        import random, select
        reader, chance = ac.Channel.open({name!r}, backend), random.Random(1)
        while True:
            {waiting}
            frame = reader.receive()
            stop = time.perf_counter() + chance.random() * 80e-6
            while time.perf_counter() < stop:
                pass
            del frame
    """
    chance = random.Random(2)
    with peer(source):
        writer.wait_for_readers(1, 30)
        for _ in range(2000):
            start = time.perf_counter() + chance.random() * 80e-6
            while time.perf_counter() < start:
                pass
            writer.publish(writer.borrow())
            writer.drain(20)
            # The timeout's last look would hide a lost one.
            assert time.perf_counter() - start < 20


def test_waiting_uses_no_cpu(ends):
    _, reader = ends()
    before = time.thread_time()
    with pytest.raises(TimeoutError, match="holds 0 of 4"):
        reader.receive(0.3)
    assert time.thread_time() - before < 0.01


def test_borrowing_does_not_make_a_reader_readable(ends):
    writer, reader = ends()
    for _ in range(20):
        frame = writer.borrow()
        assert not is_readable(reader)
        writer.publish(frame)
        reader.receive(0)


def test_ctrl_c_ends_a_wait(ends, name):
    (writer,) = ends(0)
    source = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        reader = ac.Channel.open({name!r}, backend)
        try:
            print("waiting")
            reader.receive()
        except KeyboardInterrupt:
            print("interrupted")
        print(reader.receive().number)
    """
    with peer(source) as reader:
        reader.stdout.readline()
        time.sleep(0.05)
        reader.send_signal(signal.SIGINT)
        assert reader.stdout.readline() == "interrupted\n"
        put(writer, 1)
        assert reader.stdout.readline() == "0\n"


@pytest.mark.guest
def test_a_killed_readers_slots_come_back_despite_its_forked_child(ends, name):
    (writer,) = ends(0, slots=2)
    source = f"""
        reader = ac.Channel.open({name!r}, backend)
        frames = [reader.receive(), reader.receive()]
        if not os.fork():
            del frames
            try:
                reader.receive()
            except ac.SharingError as error:
                print(error)
        sys.stdin.read()
    """
    with peer(source) as reader:
        writer.wait_for_readers(1, 30)
        put(writer, 1, 2)
        assert "parent process" in reader.stdout.readline()
        assert is_full(writer)
        soon(reader.kill)
        put(writer, 3, 4)


@pytest.mark.guest
def test_a_killed_writer_wakes_its_readers_and_frees_its_name(name, host):
    source = f"""
        writer = ac.Channel.create({name!r}, backend, 4, np.uint32)
        writer.wait_for_readers()
        writer.publish(writer.borrow())
        if not os.fork():
            print("forked")
        sys.stdin.read()
    """
    with peer(source) as writer, ac.Channel.open(name, host, timeout=30) as reader:
        writer.stdout.readline()
        frame = reader.receive()
        soon(writer.kill)
        with pytest.raises(ac.SharingError, match="died"):
            list(reader)
        writer.wait()
        ac.Channel.create(name, host, 4, np.uint32).close()
    assert read(frame).tolist() == [0] * 4


def test_a_writer_that_fails_is_no_clean_end(ends):
    writer, reader = ends()
    put(writer, 1)
    with pytest.raises(ZeroDivisionError), writer:
        put(writer, 1 // 0)
    assert reader.receive().number == 0
    with pytest.raises(ac.SharingError, match="failed"):
        list(reader)


@pytest.mark.parametrize("allocator", ["memfd", "aligned_malloc"])
@pytest.mark.guest
def test_closing_gives_back_every_descriptor_and_the_name(name, open_backend, allocator):
    source, sink = open_backend("host", allocator), open_backend("host")
    baseline = open_descriptors()
    for _ in range(3):
        with ac.Channel.create(name, source, 4, "u4") as writer, ac.Channel.open(name, sink) as end:
            put(writer, 1)
            assert is_readable(end)
            end.receive()
            with pytest.raises(ac.SharingError, match="already has a writer"):
                ac.Channel.create(name, source, 4, "u4")
        assert open_descriptors() <= baseline
    with pytest.raises(ac.SharingError, match="closed"):
        writer.borrow()


def test_views_outlive_channels_and_backends_and_exit_is_quiet(name):
    run_python(f"""
        source, sink = ac.open_backend("host", "memfd"), ac.open_backend("opencl")
        writer = ac.Channel.create({name!r}, source, 4, "u4")
        reader = ac.Channel.open({name!r}, sink)
        for _ in range(2):
            frame = writer.borrow()
            write(frame, 5)
            writer.publish(frame)
        words, frame = reader.receive().map("r").array, reader.receive()
        kernel(sink, "add")(4, frame, sink.allocate(16), 1)
        source.close(), sink.close()
        assert words[0] == 5
    """)


@pytest.mark.parametrize("spare", range(0, 20, 2))
def test_a_full_descriptor_table_leaks_nothing(name, host, open_backend, spare):
    sink = open_backend("host")
    ac.Channel.create(name, host, 4, "u4").close()
    baseline = open_descriptors()
    with (
        full_descriptor_table(spare),
        pytest.raises(ac.AllocatorError),
        ac.Channel.create(name, host, 4, "u4"),
    ):
        ac.Channel.open(name, sink, timeout=0)
    host.trim(), sink.trim()
    assert open_descriptors() <= baseline


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_turned_away(ends, name):
    (writer,) = ends(0)
    source = f"""
        import socket
        os.seteuid(65534)
        link = socket.socket(socket.AF_UNIX)
        link.connect({address_of(name)!r})
        print(socket.recv_fds(link, 100, 10)[:2])
    """
    with peer(source) as stranger:
        assert stranger.stdout.readline() == "(b'', [])\n"
    assert writer.readers == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_users_socket_is_not_taken_for_the_channel(name, host):
    source = f"""
        import socket
        os.seteuid(65534)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind({address_of(name)!r})
        listener.listen()
        sys.stdin.read()
    """
    with peer(source), pytest.raises(ac.SharingError, match="another user"):
        ac.Channel.open(name, host, timeout=30)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"name": ""}, ValueError, "1 to 80 bytes"),
        ({"name": "x" * 81}, ValueError, "1 to 80 bytes"),
        ({"name": 3}, TypeError, "str"),
        ({"slots": 1}, ValueError, "2 to 64"),
        ({"slots": 65}, ValueError, "2 to 64"),
        ({"shape": 0}, ValueError, "one element"),
        ({"shape": 1 << 50}, ac.OutOfMemoryError, "cannot allocate"),
        ({"dtype": None}, TypeError, "dtype"),
        ({"when_full": "drop"}, ValueError, "'block' or 'skip'"),
    ],
)
def test_wrong_arguments_are_named(name, host, options, error, cause):
    with pytest.raises(error, match=cause):
        ac.Channel.create(**{"name": name, "backend": host, "shape": 4, "dtype": "u1"} | options)
    with pytest.raises(TimeoutError, match="no channel named"):
        ac.Channel.open(name, host, timeout=0)


def test_all_64_slots_can_be_held(ends):
    writer, reader = ends(slots=64)
    put(writer, *range(64))
    frames = [reader.receive() for _ in range(64)]
    assert is_full(writer)
    assert [read(frame)[0] for frame in frames] == list(range(64))


def test_memory_that_cannot_be_shared_safely_is_refused(name, open_backend):
    with pytest.raises(ac.SharingError, match="shrunk"):
        ac.Channel.create(name, open_backend("host", Ledger(ac.MemorySource.DmaBuf)), 4, "u1")
    protected = open_backend("opencl", Ledger(ac.MemorySource.DmaBufProtected), protected_mode=True)
    with pytest.raises(ac.SharingError, match="protected"):
        ac.Channel.create(name, protected, 4, "u1")


def test_a_trusted_reader_still_gets_read_only_frames(ends):
    writer, reader = ends(trust_readers=True)
    put(writer, 1)
    with pytest.raises(ac.MappingError, match="read-only"):
        reader.receive().map()


@pytest.mark.parametrize("setup", ["host-memfd", "host-aligned_malloc", "opencl-memfd"])
def test_sharing_trips_no_guard_of_debug_mode(name, pair, open_backend, setup):
    source, sink = open_backend(setup, debug=True), open_backend(setup, debug=True)
    with ac.Channel.create(name, source, 5, "u4") as writer, ac.Channel.open(name, sink) as reader:
        put(writer, 1, 2)
        assert [read(reader.receive()).tolist() for _ in range(2)] == [[1] * 5, [2] * 5]
    region = source.allocate(20)
    write(region, 3)
    ac.send(pair[0], region)
    assert read(ac.receive(pair[1], sink)).tolist() == [3] * 5
    source.finish()
    sink.finish()


@pytest.mark.guest
def test_greenlets_share_a_channel_under_gevents_patches(name):
    pytest.importorskip("gevent")
    source = f"""if True:
        from gevent import monkey, spawn
        monkey.patch_all()
        import multiprocessing, os, select, allocator_core as ac

        backend = ac.open_backend("host", "memfd")
        def read():
            with ac.Channel.open({name!r}, backend, 30, reconnect=True) as reader:
                select.select([reader], [], [], 30)
                return [int(frame.numpy()[0]) for frame in reader]
        reading = spawn(read)
        with ac.Channel.create({name!r}, backend, 1, "u4", slots=2) as writer:
            writer.wait_for_readers(1, 30)
            for value in range(50):
                frame = writer.borrow(30)
                frame.copy_from([value])
                writer.publish(frame)
        assert reading.get() == list(range(50))

        left, right = multiprocessing.Pipe()
        was_blocking = os.get_blocking(left.fileno())
        ac.send(left, backend.allocate(8))
        assert ac.receive(right, backend).size == 8
        assert os.get_blocking(left.fileno()) == was_blocking
    """
    assert output_of(source) == ""


def test_ctrl_c_anywhere_costs_no_slot_and_tears_no_frame(name):
    run_python(f"""
        backend = ac.open_backend("host", "memfd")
        writer = ac.Channel.create({name!r}, backend, 1024, "u4", slots=2)
        reader, other = ac.Channel.open({name!r}, ac.open_backend("host")), backend.tensor(9, "u4")
        write(other, 7)

        def work():
            frame = writer.borrow(10)
            with frame.map("discard") as words:
                words[:] = 7
            writer.publish(frame)
            writer.publish(other, timeout=10)
            assert all((read(reader.receive(10)) == 7).all() for _ in range(2))

        for _ in interrupted_at_random(work, 300):
            with contextlib.suppress(TimeoutError):
                while True:
                    assert (read(reader.receive(0)) == 7).all()
        work()
    """)


def test_ends_that_outlast_the_modules_are_quiet_at_exit():
    run_python("""
        backend, name = ac.open_backend("host", "memfd"), f"outlasting-{os.getpid()}"
        writer = ac.Channel.create(name, backend, 8, "u1")
        os.kept = np.kept = writer, ac.Channel.open(name, backend)
        os.modules = dict(sys.modules)
    """)
