"""Eight threads on the same channels, frames, sockets and pickles. No driver is imported."""

import contextlib
import copy
import gc
import os
import pickle
import queue
import random
import threading
import time

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.regions.lending import keep_alive
from allocator_core.sharing.channel import garbage
from allocator_core.sharing.pickling import task_descriptors
from sharing.streams import WORDS, put
from support import eventually, open_descriptors
from together import THREADS, together

PATIENCE = 30
LOST = ac.RegionFreedError, ac.MappingError
FORKS = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def side_by_side(*jobs):
    """Runs each on a thread of its own, with a seeded source of chance."""
    return together(lambda seed: jobs[seed](random.Random(seed)), len(jobs))


@pytest.fixture
def backends():
    """The writer's and the readers'. No region or descriptor may outlast the test."""
    before = open_descriptors()
    pair = [
        ac.open_backend("host", name, cache_seconds=0.01) for name in ("memfd", "aligned_malloc")
    ]
    yield pair

    def is_all_back():
        gc.collect()
        for backend in pair:
            backend.trim()
        return not any(backend.stats().live_regions for backend in pair)

    eventually(is_all_back)
    for backend in pair:
        backend._pool.check()
        backend.close()
    eventually(lambda: gc.collect() >= 0 and open_descriptors() <= before)


def fill(frame, value):
    with frame.map("discard") as words:
        words[:] = value


def value_of(item):
    with item.map("r") as words:
        assert (words == words[0]).all()
        return int(words[0])


def publish_any(writer, chance):
    """A frame whose meta and timestamp tell what it holds."""
    value, words = chance.randrange(1 << 31), chance.choice([WORDS, WORDS, 7, 40_000, 100_000])
    frame = writer.borrow(PATIENCE, shape=None if words == WORDS else words)
    fill(frame, value)
    writer.publish(frame, meta=[value, words], timestamp=value)


def check(frame):
    assert frame.meta == [value_of(frame), *frame.shape] == [frame.timestamp, *frame.shape]


@pytest.mark.parametrize("mode", ["block", "skip", "latest", "group"])
def test_each_frame_reaches_one_of_a_readers_threads_whole(name, backends, mode):
    when_full = "skip" if mode == "skip" else "block"
    writer = ac.Channel.create(name, backends[0], WORDS, "u4", slots=8, when_full=when_full)
    options = {"latest": mode == "latest", "group": "workers" if mode == "group" else None}
    readers = [ac.Channel.open(name, backends[1], **options) for _ in range(1 + (mode == "group"))]
    done, turns = threading.Barrier(4, writer.close), iter(readers * 4)

    def write(chance):
        try:
            for _ in range(150):
                publish_any(writer, chance)
                if chance.random() < 0.1:
                    writer.borrow(PATIENCE)
        finally:
            done.wait()

    def read(chance):
        seen, reader = [], next(turns)
        with contextlib.suppress(EOFError):
            while True:
                frame = reader.receive(PATIENCE)
                check(frame)
                if chance.random() < 0.05:
                    frame.region.fileno()
                seen.append((frame.number, frame.missed))
                check(frame)
                del frame
        return seen

    with readers[0], readers[-1]:
        seen = sorted(pair for each in side_by_side(*[read] * 4, *[write] * 4)[:4] for pair in each)
    numbers = [number for number, _ in seen]
    assert [number - missed - 1 for number, missed in seen] == [-1, *numbers[:-1]]
    assert numbers[-1] == 599
    assert mode in ("skip", "latest") or len(numbers) == 600


def test_threads_need_no_more_memory_than_the_slots(name, backends):
    with (
        ac.Channel.create(name, backends[0], WORDS, "u4", slots=4) as writer,
        ac.Channel.open(name, backends[1]) as reader,
    ):
        reserved = backends[0].stats().peak_reserved_bytes

        def relay(chance):
            for _ in range(200):
                writer.borrow(PATIENCE)

        side_by_side(*[relay] * THREADS)
        put(writer, 1)
        assert value_of(reader.receive(0)) == 1
        assert backends[0].stats().peak_reserved_bytes == reserved


def test_readers_come_and_go_while_threads_publish(name, backends):
    writer = ac.Channel.create(name, backends[0], WORDS, "u4", slots=8)
    visitors = [None] * 4

    def write(chance):
        while visitors:
            publish_any(writer, chance)
            assert writer.readers <= 4
            if chance.random() < 0.05:
                backends[0].trim()

    def visit(chance):
        try:
            for _ in range(6):
                options = {"latest": chance.random() < 0.3, "reconnect": chance.random() < 0.3}
                with ac.Channel.open(name, backends[1], PATIENCE, **options) as reader:
                    for _ in range(chance.randrange(1, 5)):
                        frame = reader.receive(PATIENCE)
                        check(frame)
                check(frame)
                del frame
        finally:
            visitors.pop()

    with writer:
        side_by_side(*[write] * 4, *[visit] * 4)


@pytest.mark.parametrize("reconnect", [False, True])
def test_closing_ends_every_other_threads_call(name, backends, reconnect):
    def one_round(number):
        writer = ac.Channel.create(f"{name}{number}", backends[0], WORDS, "u4")
        reader = ac.Channel.open(f"{name}{number}", backends[1], reconnect=reconnect)

        def until_closed(step):
            def job(chance):
                with pytest.raises(ac.SharingError, match="closed"):  # noqa: PT012
                    while True:
                        step(chance)

            return job

        def write(chance):
            publish_any(writer, chance)
            assert writer.fileno() >= 0

        def read(chance):
            check(reader.receive(PATIENCE))
            assert reader.fileno() >= 0
            assert reader.info.shape == (WORDS,)

        def close(chance):
            time.sleep(0.001 * (number % 5))
            for end in [writer, reader][:: 1 if number % 2 else -1]:
                end.close()

        side_by_side(*[until_closed(write)] * 3, *[until_closed(read)] * 3, close, close)

    for number in range(15):
        one_round(number)


def test_a_frame_that_threads_fight_over_is_published_once_and_then_never_changes(name, backends):
    writer = ac.Channel.create(name, backends[0], WORDS, "u4", slots=4)
    reader = ac.Channel.open(name, backends[1])
    turn, shared, wins = threading.Barrier(THREADS, timeout=PATIENCE), [None], []

    def attempt(frame, chance, kept):
        match chance.randrange(8):
            case 0 | 1 | 2:
                writer.publish(frame)
                wins.append(frame.number)
            case 3:
                frame.region.free()
            case 4 | 5:
                kept.append(frame[1:])
            case _:
                with frame.map() as words:
                    kept.append(words[1:])

    def scribble(part):
        with contextlib.suppress(*LOST, ValueError):
            if isinstance(part, np.ndarray):
                part[:] = 0
            else:
                fill(part, 0)

    def fight(chance):
        for number in range(1, 61):
            if leads := turn.wait() == 0:
                shared[0] = writer.borrow(PATIENCE)
                fill(shared[0], number)
            turn.wait()
            kept = []
            with contextlib.suppress(*LOST):
                attempt(shared[0], chance, kept)
            turn.wait()
            with scribbling:  # One at a time, as the writes themselves would race.
                while kept:
                    scribble(kept.pop())
            turn.wait()
            if leads:
                shared[0] = None
                assert len(wins) <= 1
                if wins:
                    arrived = reader.receive(PATIENCE)
                    assert (arrived.number, value_of(arrived)) == (wins.pop(), number)
                    del arrived

    scribbling = threading.Lock()
    with writer, reader:
        side_by_side(*[fight] * THREADS)


def test_threads_share_received_frames(name, backends):
    writer = ac.Channel.create(name, backends[0], WORDS, "u4", slots=16)
    reader = ac.Channel.open(name, backends[1])
    frames = [None] * 3

    def work(chance):
        for _ in range(150):
            slot = chance.randrange(len(frames))
            frame = frames[slot]
            if frame is None or chance.random() < 0.3:
                del frame
                publish_any(writer, chance)
                frames[slot] = reader.receive(PATIENCE)
                continue
            with contextlib.suppress(*LOST):
                match chance.randrange(5):
                    case 0:
                        frame.region.free()
                    case 1:
                        assert value_of(pickle.loads(pickle.dumps(frame))) == frame.meta[0]
                    case 2:
                        assert value_of(copy.copy(frame)) == frame.meta[0]
                    case 3:
                        assert frame.borrow_fileno() >= 0
                    case 4:
                        assert (np.asarray(frame) == frame.meta[0]).all()

    with writer, reader:
        side_by_side(*[work] * THREADS)
    frames.clear()


def test_a_tensor_that_is_freed_while_it_is_sent_arrives_as_itself_or_not_at_all(pair, backends):
    sending, receiving = threading.Lock(), threading.Lock()  # A connection takes one of each.

    def new(slot):
        tensor = backends[0].tensor(WORDS + slot, "u4")
        fill(tensor, slot)
        return tensor

    tensors = [new(slot) for slot in range(3)]

    def work(chance):
        for _ in range(80):
            slot = chance.randrange(len(tensors))
            tensor = tensors[slot]
            if chance.random() < 0.3:
                tensor.region.free()
                tensors[slot] = new(slot)
                continue
            with contextlib.suppress(*LOST):
                if chance.random() < 0.3:
                    arrived = pickle.loads(pickle.dumps(tensor, 5))
                else:
                    with sending:
                        ac.send(pair[0], tensor if chance.random() < 0.7 else tensor[:])
                    with receiving:
                        arrived = ac.receive(pair[1], backends[1], timeout=PATIENCE)
                assert value_of(arrived) == arrived.shape[0] - WORDS

    side_by_side(*[work] * THREADS)
    tensors.clear()


def test_frames_that_a_worker_drops_come_back_while_their_receiver_waits(
    name, backends, collections
):
    """With no GIL, their finalisers are left to the thread that waits in `receive`."""
    writer = ac.Channel.create(name, backends[0], WORDS, "u4", slots=2)
    reader, tasks = ac.Channel.open(name, backends[1]), queue.SimpleQueue()

    def write(chance):
        with writer:
            put(writer, *range(40), timeout=PATIENCE)

    def receive(chance):
        try:
            for _ in range(40):
                tasks.put([reader.receive(PATIENCE)])
        finally:
            tasks.put(None)

    def work(chance):
        values = []
        while (first := tasks.get()) and (second := tasks.get()):
            time.sleep(0.002)
            values += value_of(first[0]), value_of(second[0])
            del first, second
        return values

    with reader:
        assert side_by_side(write, receive, work)[2] == list(range(40))


@pytest.mark.parametrize("side", ["borrowed", "received"])
def test_frames_come_back_while_the_thread_that_got_them_is_blocked_elsewhere(name, backends, side):
    writer = ac.Channel.create(name, backends[0], WORDS, "u4", slots=2)
    reader = ac.Channel.open(name, backends[1])
    tasks, finished = queue.SimpleQueue(), threading.Event()

    def take(chance):
        if side == "received":
            put(writer, 1, 2)
        get = reader.receive if side == "received" else writer.borrow
        tasks.put([get(PATIENCE), np.asarray(get(PATIENCE))])
        finished.wait()

    def drop(chance):
        try:
            task = tasks.get(timeout=PATIENCE)
            time.sleep(0.05)
            del task
            for frame in [writer.borrow(PATIENCE) for _ in range(2)]:
                fill(frame, 3)
                writer.publish(frame)
        finally:
            finished.set()

    with writer, reader:
        side_by_side(take, drop)
        assert value_of(reader.receive(0)) == 3


@pytest.fixture
def collections(monkeypatch):
    """Does no garbage collection, so that the test shows that none is needed."""
    monkeypatch.setattr(garbage, "collect_until", lambda is_done: False)


@pytest.mark.parametrize("side", ["writer", "reader"])
def test_idle_buffers_go_back_while_the_thread_that_made_them_is_blocked(
    name, backends, side, collections
):
    used, finished = threading.Event(), threading.Event()
    writer = ac.Channel.create(name, backends[0], dtype="u4")
    reader, second = ac.Channel.open(name, backends[1]), ac.Channel.open(name, backends[1])
    files = []

    def read():
        reader.receive(PATIENCE)
        second.receive(PATIENCE)

    def is_open():
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(f"/proc/self/fd/{number}"), files[0]):
                    return True
        return False

    def write():
        frame = writer.borrow(shape=WORDS)
        files.append(os.fstat(frame.borrow_fileno()))
        assert is_open()
        writer.publish(frame)

    def use(chance):
        if side == "writer":
            write()
        else:
            used.wait(PATIENCE)
            read()
        used.set()
        finished.wait()

    def watch(chance):
        try:
            if side == "writer":
                used.wait(PATIENCE)
                read()
            else:
                write()
                used.set()
            eventually(lambda: not is_open(), PATIENCE)
        finally:
            finished.set()

    with writer, reader, second:
        side_by_side(use, watch)


def test_a_tasks_tensor_goes_once_it_is_collected_while_the_feeding_thread_is_blocked(backends):
    tickets, finished = queue.SimpleQueue(), threading.Event()
    regions = [backends[0].allocate(4096)]

    def feed(chance):
        deposited = task_descriptors.deposit(regions[0].fileno(), keep_alive(regions[0]), feed)
        tickets.put(deposited)
        finished.wait()

    def collect(chance):
        try:
            ticket = tickets.get(timeout=PATIENCE)
            time.sleep(0.05)
            file = os.fstat(regions[0].fileno())
            regions[0].free()
            assert backends[0].stats().live_bytes == 4096
            with task_descriptors.collect(ticket) as descriptor:
                assert os.path.samestat(os.fstat(descriptor), file)
            eventually(lambda: not backends[0].stats().live_bytes, PATIENCE)
        finally:
            finished.set()

    side_by_side(feed, collect)


def in_a_child(action):
    if not (child := os.fork()):
        status = 1
        try:
            action()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@FORKS
def test_a_child_forked_amid_the_threads_leaves_their_frames_alone(name, backends):
    writer = ac.Channel.create(name, backends[0], WORDS, "u4", slots=16)
    reader, own = ac.Channel.open(name, backends[1]), threading.local()
    running = [True]

    def work(chance):
        while running:
            publish_any(writer, chance)
            own.frame = reader.receive(PATIENCE)  # A child drops it before any hook runs.
            check(own.frame)
            time.sleep(0)
            check(own.frame)

    def fork(chance):
        try:
            for _ in range(5):
                time.sleep(0.005)
                in_a_child(lambda: (reader.close(), writer.close()))
        finally:
            running.clear()

    with writer, reader:
        side_by_side(*[work] * (THREADS - 1), fork)


@FORKS
def test_a_child_leaves_a_channel_that_only_another_thread_had_open(name, backends):
    own, turn = threading.local(), threading.Barrier(2, timeout=PATIENCE)

    def write(chance):
        own.writer = ac.Channel.create(name, backends[0], WORDS, "u4")
        turn.wait()
        turn.wait()
        with own.writer, ac.Channel.open(name, backends[1]) as reader:
            put(own.writer, 7)
            assert value_of(reader.receive(0)) == 7

    def fork(chance):
        turn.wait()
        in_a_child(lambda: None)
        turn.wait()

    side_by_side(write, fork)
