"""Readers that share the work."""

import _thread
import contextlib
import os
import random
import select
import signal
import subprocess
import threading
import time
from unittest import mock

import pytest

import allocator_core as ac
from allocator_core.sharing.channel import subscription
from sharing.peers import peer
from sharing.streams import is_full, is_readable, put
from support import eventually, read, soon


@pytest.fixture
def join(name, host):
    with contextlib.ExitStack() as members:
        yield lambda group="workers", **options: members.enter_context(
            ac.Channel.open(name, host, group=group, **options)
        )


def holder(name, count=1):
    return peer(f"""
        reader = ac.Channel.open({name!r}, backend, 30, group="workers")
        print("joined")
        frames = [reader.receive() for _ in range({count})]
        print(*[frame.number for frame in frames])
        sys.stdin.read()
    """)


def numbers(reader, count):
    return [reader.receive(10).number for _ in range(count)]


def test_each_frame_goes_to_one_member_of_each_group(ends, join):
    writer, recorder = ends()
    first, second, other = join(), join(), join("others")
    assert writer.readers == 3
    put(writer, 10, 11, 12)
    frames = [second.receive(0), first.receive(0), second.receive(0)]
    assert [(read(each)[0], each.missed) for each in frames] == [(10, 0), (11, 0), (12, 0)]
    assert numbers(recorder, 3) == numbers(other, 3) == [0, 1, 2]
    writer.close()
    assert list(first) == list(second) == []


def test_a_stuck_member_holds_up_only_its_own_slot(ends, join):
    (writer,) = ends(0, slots=2)
    stuck, busy = join(), join()
    put(writer, 0)
    kept = stuck.receive(0)
    for value in range(1, 200):
        put(writer, value, timeout=0)
        assert is_full(writer)
        assert read(busy.receive(0))[0] == value
    writer.close()
    assert (list(busy), read(kept)[0]) == ([], 0)


def test_a_stopped_member_that_was_waiting_delays_nobody(ends, name, join):
    (writer,) = ends(0)
    with holder(name) as stopped:
        stopped.stdout.readline()
        stopped.send_signal(signal.SIGSTOP)
        os.waitpid(stopped.pid, os.WUNTRACED)
        member = join()
        for value in range(20):
            put(writer, value, timeout=0)
            assert member.receive(0).number == value


def test_the_loops_of_more_members_than_slots_do_not_stop_the_stream(ends, join):
    (writer,) = ends(0, slots=2)
    seen = []

    def work(reader):
        seen.extend(frame.number for frame in reader)

    threads = [threading.Thread(target=work, args=(join(),)) for _ in range(6)]
    for thread in threads:
        thread.start()
    with writer:
        put(writer, *range(200), timeout=20)
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(200))


@pytest.mark.parametrize("writer_is", ["idle", "closed"])
def test_a_killed_members_frames_go_to_another(ends, name, join, writer_is):
    (writer,) = ends(0)
    with holder(name, 2) as doomed:
        doomed.stdout.readline()
        survivor = join()
        for value in range(3):
            frame = writer.borrow()
            frame.copy_from([value] * 1024)
            writer.publish(frame, meta=value, timestamp=value)
        assert doomed.stdout.readline() == "0 1\n"
        assert numbers(survivor, 1) == [2]
        if writer_is == "closed":
            writer.close()
        with pytest.raises(TimeoutError):  # The stream isn't over while a member may yet die.
            survivor.receive(0)
    assert is_readable(survivor, 10)
    frames = [survivor.receive(10), survivor.receive(10)]
    assert [(read(each)[0], each.meta, each.timestamp) for each in frames] == [(0,) * 3, (1,) * 3]


def test_a_member_that_fails_gives_its_frame_to_another_and_one_that_closes_does_not(ends, join):
    (writer,) = ends(0)
    failing, closing, survivor = join(), join(), join()
    put(writer, 0, 1)
    with pytest.raises(ZeroDivisionError), failing:
        (failing.receive(0), frame := failing.receive(0), 1 / 0)
    del frame
    assert numbers(survivor, 1) == [1]
    put(writer, 2)
    with closing:
        frame = closing.receive(0)
    del frame
    writer.drain(0)


WAYS_TO_FAIL = {
    "an exception": "work()",
    "sys.exit": "work(SystemExit)",
    "a child of multiprocessing": "multiprocessing.get_context('fork').Process(None, work).start()",
    "a thread": "threading.Thread(None, work).start()",
    "a free on the way out": "work(cleanup=lambda frames: frames.pop().free())",
    "a close on the way out": "work(TimeoutError, lambda _: readers[0].close())",
    "a close at exit": "atexit.register(lambda: readers[0].close()); work()",
}


@pytest.mark.guest
@pytest.mark.parametrize("way", WAYS_TO_FAIL)
def test_the_frame_of_a_member_that_dies_of_an_exception_goes_to_another(ends, name, join, way):
    (writer,) = ends(0, min_readers=1)
    source = f"""
        import atexit, multiprocessing, threading
        readers = []  # The reader outlasts the function's variables, so its own end tells nothing.

        def work(error=ValueError, cleanup=len):
            readers.append(ac.Channel.open({name!r}, ac.open_backend("host"), group="workers"))
            readers[0].receive()  # This one is done.
            frames = [readers[0].receive()]
            try:
                raise error
            finally:
                cleanup(frames)

        {WAYS_TO_FAIL[way]}
    """
    with peer(source, stderr=subprocess.DEVNULL) as doomed:
        put(writer, 0, 1, timeout=30)
        doomed.wait(30)
    assert numbers(join(), 1) == [1]
    writer.drain(10)


@pytest.mark.parametrize("goes_on_by", ["receiving", "waiting", "closing"])
def test_a_frame_that_is_dropped_in_a_handler_is_done_if_its_member_goes_on(ends, join, goes_on_by):
    (writer,) = ends(0)
    member, other = join(), join()
    put(writer, 0)
    frame = member.receive(0)
    if goes_on_by == "waiting":
        waiting = threading.Thread(target=list, args=(member,))
        waiting.start()
        time.sleep(0.05)
    try:
        raise ValueError
    except ValueError:
        del frame
    if goes_on_by == "receiving":
        with pytest.raises(TimeoutError):
            member.receive(0)
    elif goes_on_by == "closing":
        member.close()
    writer.drain(10)
    writer.close()
    assert list(other) == []
    if goes_on_by == "waiting":
        waiting.join()


def test_a_frame_that_a_c_thread_drops_is_done_at_once(ends, join):
    (writer,) = ends(0)
    member = join()
    put(writer, 0)
    _thread.start_new_thread([member.receive(0)].clear, ())
    writer.drain(10)


@pytest.mark.parametrize("other_ends_by", ["dying", "failing", "reading on", "closing"])
@pytest.mark.parametrize("waits_in", ["receive", "select"])
def test_the_last_members_wait_for_a_frame_that_may_come_again(
    ends, name, join, waits_in, other_ends_by
):
    (writer,) = ends(0)
    ending = {
        "dying": "os._exit(1)",
        "failing": "reader.__exit__(ValueError); del frame",
        "reading on": "list(reader)",
        "closing": "reader.close()",
    }[other_ends_by]
    source = f"""
        reader = ac.Channel.open({name!r}, backend, group="workers")
        frame = reader.receive()
        print("holding")
        sys.stdin.read()
        {ending}
        time.sleep(60)
    """
    with peer(source) as other, mock.patch.object(subscription, "_PATIENCE_SECONDS", 1000):
        writer.wait_for_readers(1, 30)
        put(writer, 7)
        other.stdout.readline()
        last = join()
        writer.close()
        with pytest.raises(TimeoutError):
            last.receive(0)
        assert not is_readable(last)
        soon(other.stdin.close)
        assert waits_in == "receive" or is_readable(last, 10)
        comes_again = other_ends_by in ("dying", "failing")
        assert [read(frame)[0] for frame in last] == [7] * comes_again


def test_a_stuck_member_puts_off_the_end_only_for_a_while(ends, name, join, monkeypatch):
    monkeypatch.setattr(subscription, "_PATIENCE_SECONDS", 0.05)
    (writer,) = ends(0)
    with holder(name) as stuck:
        stuck.stdout.readline()
        put(writer, 0)
        stuck.stdout.readline()
        last = join()
        writer.close()
        with pytest.raises(EOFError):
            last.receive(10)


def test_a_frame_that_kills_three_members_is_dropped_and_reported(ends, name, join):
    (writer,) = ends(0)
    survivor = join()
    put(writer, 0)
    for _ in range(3):
        with holder(name) as doomed:
            assert [doomed.stdout.readline() for _ in range(2)] == ["joined\n", "0\n"]
    writer.drain(10)
    put(writer, 1)
    frame = survivor.receive(0)
    assert (frame.number, frame.missed) == (1, 1)


def test_min_readers_keeps_the_frames_of_a_group_that_has_lost_every_member(ends, name, join):
    (writer,) = ends(0, min_readers=1)
    with holder(name) as doomed:
        put(writer, 0, 1, 2, timeout=30)
        assert [doomed.stdout.readline() for _ in range(2)] == ["joined\n", "0\n"]
    eventually(lambda: writer.readers == 0)
    with join() as leaving:
        assert numbers(leaving, 1) == [0]
    assert numbers(join(), 2) == [1, 2]


def test_a_group_with_no_member_holds_nobody_up(ends, join):
    (writer,) = ends(0, slots=2)
    with join():
        put(writer, 0, 1)
    put(writer, 2, 3, 4, timeout=0)
    member = join()
    put(writer, 5)
    assert numbers(member, 1) == [5]


def test_a_latest_member_gets_the_newest_frame_that_no_other_has_had(ends, join):
    (writer,) = ends(0, slots=2)
    first, second = join(latest=True), join(latest=True)
    put(writer, *range(5), timeout=0)
    kept = first.receive(0)
    with pytest.raises(TimeoutError):
        second.receive(0)
    put(writer, 5, 6, 7, timeout=0)
    frame = second.receive(0)
    assert [(each.number, each.missed, read(each)[0]) for each in (kept, frame)] == [
        (4, 4, 4),
        (7, 2, 7),
    ]


def test_members_stay_one_group_when_the_writer_restarts(name, host, join):
    members = [join(reconnect="always"), join(reconnect="always")]
    for _ in range(2):
        with ac.Channel.create(name, host, 4, "u4") as writer:
            for number in range(1 << 20):
                writer.wait_for_readers(1, 10)
                put(writer, number)
                taker = members[number % 2]
                if is_readable(taker, 0.05) and number > 1:
                    break
                for member in members:
                    with contextlib.suppress(TimeoutError):
                        member.receive(0)
            assert (taker.receive(0).number, writer.readers) == (number, 1)
        for member in members:
            with pytest.raises(TimeoutError):
                member.receive(0)


def test_wrong_groups_are_named(ends, join):
    ends(0)
    with pytest.raises(TypeError, match="a group's name is a str"):
        join(3)
    with pytest.raises(ValueError, match="1 to 80 characters"):
        join("")
    for _ in range(64):
        last = join()
    with pytest.raises(ac.SharingError, match="is full, with 64 members"):
        join()
    with pytest.raises(ac.SharingError, match="reads with latest=False"):
        join(latest=True)
    last.close()


def test_no_frame_is_lost_while_members_are_killed_and_replaced(ends, name):
    (writer,) = ends(0, min_readers=1)
    results, report = os.pipe()
    source = f"""
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while sys.stdin.readline():
            if not os.fork():
                reader = ac.Channel.open({name!r}, ac.open_backend("host"), group="workers")
                print(os.getpid())
                for frame in reader:
                    assert (frame.numpy() == frame.number).all()
                    os.write({report}, b"%8d" % frame.number)
                    del frame
                os._exit(0)
    """
    chance, seen, members = random.Random(0), [], []
    with peer(source, pass_fds=[report]) as parent, open(results, "rb", 0) as answers:
        os.close(report)
        for number in range(3000):
            if len(members) == 3 and chance.random() < 0.01:
                os.kill(members.pop(chance.randrange(3)), signal.SIGKILL)
            while len(members) < 3:
                parent.stdin.write("\n")
                parent.stdin.flush()
                members.append(int(parent.stdout.readline()))
            put(writer, number, timeout=30)
        writer.drain(30)
        writer.close()
        while select.select([answers], [], [], 0)[0]:
            seen.append(int(answers.read(8)))
    assert set(seen) == set(range(3000))
    assert len(seen) < 3100


@pytest.mark.parametrize("group", [None, "workers"])
def test_drain_waits_for_a_loops_body_but_not_for_its_variable(ends, join, group):
    (writer,) = ends(0)
    reader, may_finish, done = join(group), threading.Semaphore(0), []

    def work():
        for frame in reader:
            assert may_finish.acquire(timeout=10)
            done.append(frame.number)

    thread = threading.Thread(target=work)
    thread.start()
    for number in range(3):
        put(writer, number)
        with pytest.raises(TimeoutError):
            writer.drain(0.05)
        may_finish.release()
        writer.drain(10)
        assert done[-1] == number
    writer.close()
    thread.join()


def test_drain_tells_apart_the_loops_that_share_a_reader(ends):
    writer, reader = ends()
    put(writer, 0, 1)
    busy, idle = iter(reader), iter(reader)
    frames = next(busy), next(idle)
    threads = [threading.Thread(target=list, args=[loop]) for loop in (idle, busy)]
    threads[0].start()
    with pytest.raises(TimeoutError):
        writer.drain(0.1)
    threads[1].start()
    writer.drain(10)
    writer.close()
    for thread in threads:
        thread.join()
    assert [read(frame)[0] for frame in frames] == [0, 1]


def test_a_viewer_does_not_stand_in_for_a_group_that_has_died(ends, name, join):
    (writer,) = ends(0, min_readers=1)
    viewer = join(None, latest=True)
    with holder(name) as worker:
        worker.stdout.readline()
        put(writer, 0)
        worker.stdout.readline()
        worker.kill()
        eventually(lambda: writer.readers == 1)
    put(writer, 1, 2)
    assert viewer.receive(10).number == 2
    assert numbers(join(), 3) == [0, 1, 2]


def test_a_member_that_fails_behind_yield_from_loses_no_frame(ends, name, join):
    (writer,) = ends(0, min_readers=1)
    source = f"""
        def frames():
            yield from ac.Channel.open({name!r}, backend, 30, group="workers")
        sys.stderr = None
        for frame in frames():
            assert frame.number < 1
    """
    with peer(source) as worker:
        put(writer, 0, 1, 2, timeout=30)
        assert worker.wait(30) == 1
    assert numbers(join(), 2) == [1, 2]
