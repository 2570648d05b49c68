"""Each reader's policy, and stages that restart."""

import asyncio
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import textwrap
import threading
import time

import pytest

import allocator_core as ac
from allocator_core.sharing.channel.names import address_of
from sharing.peers import peer
from sharing.streams import is_full, is_readable, put
from support import eventually, open_descriptors, read, run_python, soon


def test_latest_readers_never_stall_the_writer_or_the_recorder(ends, name, host):
    writer, recorder = ends(slots=2)
    viewers = [ac.Channel.open(name, host, latest=True) for _ in range(10)]
    kept = []
    for value in range(40):
        put(writer, value, timeout=0)
        assert read(recorder.receive(0))[0] == value
        kept.append(viewers[value % 10].receive(0))
    writer.drain(0)
    assert [read(frame)[0] for frame in kept] == list(range(40))
    assert [frame.missed for frame in kept] == [*range(10), *[9] * 30]
    writer.close()
    assert [[frame.number for frame in viewer] for viewer in viewers] == [[39]] * 9 + [[]]


def test_a_latest_reader_may_keep_every_frame(ends, name, host):
    (writer,) = ends(0, slots=2)
    with ac.Channel.open(name, host, latest=True) as viewer:
        kept = []
        for value in range(150):
            put(writer, value, timeout=0)
            kept.append(viewer.receive(0))
        assert [read(frame)[0] for frame in kept] == list(range(150))


def test_a_latest_reader_keeps_more_frames_than_it_may_open_files(ends, name, host):
    (writer,) = ends(0)
    limits, kept = resource.getrlimit(resource.RLIMIT_NOFILE), []
    most = 2 * open_descriptors() + 200
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        with ac.Channel.open(name, host, latest=True) as reader:
            for value in range(most):
                put(writer, value)
                kept.append(reader.receive(5))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [read(frame)[0] for frame in kept] == list(range(most))


def test_the_newest_frame_stays_while_every_slot_is_borrowed(ends, name, host):
    (writer,) = ends(0, slots=2)
    with ac.Channel.open(name, host, latest=True) as viewer:
        put(writer, 1, 2, 3)
        for frame in [writer.borrow(0), writer.borrow(0)]:
            frame.copy_from([9] * 1024)
        assert read(viewer.receive(0))[0] == 3


@pytest.mark.parametrize("writer_closes", [False, True])
def test_a_stopped_latest_reader_catches_up_on_memory_that_it_never_saw(name, host, writer_closes):
    source = f"""
        reader = ac.Channel.open({name!r}, backend, latest=True)
        sys.stdin.readline()
        frame = reader.receive(30)
        print(frame.number, frame.missed, frame.numpy()[0])
    """
    with ac.Channel.create(name, host, dtype="u4") as writer, peer(source) as viewer:
        writer.wait_for_readers(1, 30)
        viewer.send_signal(signal.SIGSTOP)
        for value in range(400):
            frame = writer.borrow(0, shape=1)
            frame.copy_from([value])
            frame.region.fileno()  # so that each frame needs new memory
            writer.publish(frame)
        if writer_closes:
            writer.close()
        viewer.send_signal(signal.SIGCONT)
        assert viewer.communicate("\n")[0] == "399 399 399\n"


def test_a_timeout_names_who_has_the_slots(ends, name):
    (writer,) = ends(0)
    source = f"""
        reader = ac.Channel.open({name!r}, backend)
        frame = reader.receive()
        print("holding")
        sys.stdin.read()
    """
    with peer(source) as reader:
        writer.wait_for_readers(1, 30)
        put(writer, 1, 2, 3)
        reader.stdout.readline()
        _borrowed = writer.borrow()
        with pytest.raises(TimeoutError) as caught:
            writer.borrow(0)
        assert f"reader in process {reader.pid} holds 1 and has 2 unread" in str(caught.value)
        assert f"writer, process {os.getpid()}, has borrowed 1" in str(caught.value)


def test_min_readers_keeps_a_dead_stages_frames_for_its_successor(ends, name, host):
    (writer,) = ends(0, min_readers=1)
    with pytest.raises(TimeoutError, match="0 of the 1 readers that min_readers"):
        writer.borrow(0.01)
    source = f"""
        reader = ac.Channel.open({name!r}, backend)
        frame = reader.receive()
        print("holding")
        sys.stdin.read()
    """
    with peer(source) as stage:
        put(writer, 0, 1, 2, timeout=30)
        stage.stdout.readline()
        late = writer.borrow()
    eventually(lambda: writer.readers == 0)
    writer.publish(late)
    assert is_full(writer)
    with ac.Channel.open(name, host) as successor:
        put(writer, 4, timeout=0)
        frames = [successor.receive(0) for _ in range(4)]
    assert [(frame.number, frame.missed) for frame in frames] == [(1, 0), (2, 0), (3, 0), (4, 0)]
    assert read(frames[0])[0] == 1


def test_stages_that_failed_together_miss_nothing_in_any_order_of_return(ends, name, host):
    (writer,) = ends(0, min_readers=2)
    recorder, model = ac.Channel.open(name, host), ac.Channel.open(name, host)
    put(writer, 0, 1, 2)
    recorder.receive(0)
    model.receive(0), model.receive(0), model.receive(0)
    del recorder, model
    with ac.Channel.open(name, host) as first, ac.Channel.open(name, host) as second:
        writer.close()
        assert [frame.number for frame in first] == [frame.number for frame in second] == [1, 2]


def test_frames_are_kept_for_nobody_once_enough_readers_are_back(ends, name, host):
    writer, reader = ends(slots=2, min_readers=1)
    put(writer, 0, 1)
    with pytest.raises(KeyError), reader:
        raise KeyError
    with ac.Channel.open(name, host, latest=True):
        put(writer, 2, 3, 4, timeout=0)


def test_a_reader_that_closes_leaves_nothing_to_the_next(ends, name, host):
    writer, reader = ends(min_readers=1)
    put(writer, 0)
    reader.close()
    assert is_full(writer)
    with ac.Channel.open(name, host) as successor:
        put(writer, 1)
        assert successor.receive(0).number == 1


def writer_of(name, shape, count):
    return peer(f"""
        writer = ac.Channel.create({name!r}, backend, {shape}, "u1", min_readers=1)
        for _ in range({count}):
            writer.publish(writer.borrow())
        print("published")
        sys.stdin.read()
        writer.close()
    """)


def test_reconnect_follows_killed_writers_at_any_shape_to_a_clean_end(name, host):
    with writer_of(name, 3, 2) as first:
        reader = ac.Channel.open(name, host, 30, reconnect=True)
        first.stdout.readline()
    kept = reader.receive(0)
    with writer_of(name, (4, 5), 1) as second:
        second.stdout.readline()  # The reader has made no call meanwhile.
    with writer_of(name, 6, 1) as third, reader:
        third.communicate()
        frames = [kept, *reader]
        assert reader.info.shape == (6,)
    assert [(frame.shape, frame.number) for frame in frames] == [
        ((3,), 0),
        ((3,), 1),
        ((4, 5), 0),
        ((6,), 0),
    ]


def test_a_writer_that_dies_as_soon_as_it_has_a_reader_leaves_it_the_frames(name, host):
    source = f"""
        writer = ac.Channel.create({name!r}, backend, 3, "u1", min_readers=1)
        writer.publish(writer.borrow())
        os._exit(0)
    """
    with peer(source), ac.Channel.open(name, host, 30) as reader:
        assert reader.receive(10).number == 0


def test_always_outlasts_writers_that_close_or_have_yet_to_start(name, host):
    with ac.Channel.open(name, host, 0, reconnect="always") as reader:
        assert reader.info is None
        assert not is_readable(reader)
        for shape in (3, 5):
            with ac.Channel.create(name, host, shape, "u4", min_readers=1) as writer:
                put(writer, 1, 2)
            assert is_readable(reader)
            frames = [reader.receive(5), reader.receive(5)]
            assert [(each.number, each.missed) for each in frames] == [(0, 0), (1, 0)]
            assert frames[1].shape == reader.info.shape == (shape,)
            with pytest.raises(TimeoutError, match="no other came"):
                reader.receive(0.01)
            assert not is_readable(reader)
    with pytest.raises(ValueError, match="True, False or 'always'"):
        ac.Channel.open(name, host, reconnect="ever")


def test_a_busy_reader_keeps_only_the_past_writers_that_left_it_frames(name, host):
    with ac.Channel.open(name, host, reconnect="always") as reader:
        baseline = open_descriptors()
        for run in range(15):
            with ac.Channel.create(name, host, dtype="u4", min_readers=1) as writer:
                frame = writer.borrow(10, shape=1)
                if run in (3, 9):
                    writer.publish(frame, meta=run)
        assert open_descriptors() < baseline + 25
        assert [reader.receive(0).meta for _ in range(2)] == [3, 9]


def test_missed_counts_what_a_new_writer_published_first(name, host):
    source = f"""
        reader = ac.Channel.open({name!r}, backend, reconnect=True)
        frame = reader.receive()
        print(frame.number, frame.missed)
    """
    writer = ac.Channel.create(name, host, 4, "u4")
    with peer(source) as reader:
        writer.wait_for_readers(1, 30)
        reader.send_signal(signal.SIGSTOP)
        os.waitpid(reader.pid, os.WUNTRACED)
        del writer
        with ac.Channel.create(name, host, 4, "u4") as writer:
            put(writer, 0, 1, 2)
            reader.send_signal(signal.SIGCONT)
            writer.wait_for_readers(1, 30)
            put(writer, 3)
            assert reader.stdout.readline() == "3 3\n"


def test_a_reader_between_writers_times_out_selects_and_closes(name, host):
    threads = set(threading.enumerate())
    writer = ac.Channel.create(name, host, 4, "u4")
    with ac.Channel.open(name, host, reconnect=True) as reader:
        assert not is_readable(reader)
        del writer
        with pytest.raises(TimeoutError, match="no other came"):
            reader.receive(0.05)
        assert not is_readable(reader)

        def restart():
            with ac.Channel.create(name, host, 4, "u4", min_readers=1) as writer:
                put(writer, 8)

        async def consume():
            soon(restart)
            return [read(frame)[0] async for frame in reader]

        assert asyncio.run(asyncio.wait_for(consume(), 10)) == [8]
    writer = ac.Channel.create(name, host, 4, "u4")
    reader = ac.Channel.open(name, host, reconnect=True)
    del writer
    soon(reader.close)
    with pytest.raises(ac.SharingError, match="closed"):
        reader.receive(10)
    eventually(lambda: not set(threading.enumerate()) - threads)


@pytest.mark.guest
def test_a_reader_has_no_thread_at_a_fork_and_reconnects_after_it(name, host):
    """Python warns of a fork in a process that has threads."""
    source = f"""
        import os, sys, time
        counts = []  # This hook runs after those that are registered later.
        os.register_at_fork(before=lambda: counts.append(len(os.listdir("/proc/self/task"))))
        import allocator_core as ac

        reader = ac.Channel.open({name!r}, ac.open_backend("host"), reconnect="always")
        if not os.fork():
            os._exit(0)
        print(*counts, flush=True)
        sys.stdin.read()
    """
    command = sys.executable, "-c", textwrap.dedent(source)
    options = {"env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}, "text": True}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    ) as busy:
        assert busy.stdout.readline() == "1\n"
        with ac.Channel.create(name, host) as writer:
            writer.wait_for_readers(1, 10)


@pytest.mark.parametrize("call", ["reader.receive(10)", "asyncio.run(first())"])
def test_a_waiting_reader_reconnects_while_the_background_thread_is_held_up(name, call):
    run_python(f"""
        import asyncio, threading
        from allocator_core.system import background

        backend, is_held, may_go_on = ac.open_backend("host"), threading.Event(), threading.Event()
        reader = ac.Channel.open({name!r}, backend, reconnect="always")
        background.add(lambda: is_held.set() or may_go_on.wait() and None, 0)
        is_held.wait()

        def start():
            with ac.Channel.create({name!r}, backend, 1, "u4", min_readers=1) as writer:
                writer.publish(writer.borrow(10))

        async def first():
            return await asyncio.wait_for(anext(reader), 10)

        soon(start)
        try:
            assert {call}.number == 0
        finally:
            may_go_on.set()
    """)


def test_async_for_lets_other_tasks_run_while_frames_are_ready(ends):
    writer, reader = ends()
    put(writer, 0, 1, 2, 3)
    seen = []

    async def consume():
        async with asyncio.timeout(0.01):
            async for frame in reader:
                seen.append(frame.number)
                time.sleep(0.02)

    with pytest.raises(TimeoutError):
        asyncio.run(consume())
    assert len(seen) < 4
    assert reader.receive(0).number == len(seen)


@pytest.fixture
def stand_in_writer(name):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address_of(name))
        listener.listen()
        yield listener


def test_open_waits_past_a_writer_that_dies_during_the_greeting(stand_in_writer, name, host):
    writers = []

    def restart():
        stand_in_writer.close()
        time.sleep(0.05)
        writers.append(ac.Channel.create(name, host, 4, "u4"))

    soon(restart)
    with ac.Channel.open(name, host, timeout=10) as reader:
        assert reader.info.shape == (4,)


def test_a_writer_of_another_version_is_named_as_such(stand_in_writer, name, host):
    def greet():
        with stand_in_writer.accept()[0] as link:
            link.send(struct.pack("!I4sBBBBQ", 16, b"ACOR", 1, 3, 0, 0, 4))

    soon(greet)
    with pytest.raises(ac.SharingError, match="version 1, and this side reads 3"):
        ac.Channel.open(name, host)


def test_a_reader_of_another_version_hears_ours_before_it_says_anything(ends, name):
    (writer,) = ends(0)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address_of(name))
        assert link.recv(9)[4:] == b"ACOR\3"
        assert writer.readers == 0


@pytest.mark.parametrize("kind", ["threads", "tasks"])
def test_more_loops_than_slots_may_share_a_reader(ends, kind):
    (writer, reader), numbers = ends(slots=2), []

    def loop():
        for frame in reader:
            numbers.append(frame.number)
            time.sleep(0.01)

    async def task():
        async for frame in reader:
            numbers.append(frame.number)
            await asyncio.sleep(0.01)

    async def tasks():
        await asyncio.gather(*[task() for _ in range(6)])

    targets = [loop] * 6 if kind == "threads" else [lambda: asyncio.run(tasks())]
    threads = [threading.Thread(target=target) for target in targets]
    for thread in threads:
        thread.start()
    try:
        put(writer, *range(30))
    finally:
        writer.close()
        for thread in threads:
            thread.join()
    assert sorted(numbers) == list(range(30))


def test_an_iterator_that_is_kept_holds_no_place_in_a_group(ends, name, host):
    (writer,), kept = ends(readers=0), []
    with ac.Channel.open(name, host, group="workers"):
        for value in range(70):
            with ac.Channel.open(name, host, group="workers") as reader:
                put(writer, value)
                kept.append(iter(reader))
                assert next(kept[-1]).number == value
