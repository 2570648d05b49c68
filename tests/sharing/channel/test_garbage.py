"""Frames that only unreachable cycles hold don't stop a stream."""

import asyncio
import gc
import select
import threading
import time

import numpy as np
import pytest

import allocator_core as ac
from sharing.streams import put
from support import IS_FREE_THREADED, eventually

FRAMES = 60


@pytest.fixture
def collections():
    """The generation of each collection. None starts by itself."""
    generations, thresholds = [], gc.get_threshold()

    def note(phase, details):
        if phase == "start":
            generations.append(details["generation"])

    gc.collect()
    gc.set_threshold(0)
    gc.callbacks.append(note)
    yield generations
    gc.callbacks.remove(note)
    gc.set_threshold(*thresholds)


def cycle_around(thing):
    cycle = [thing]
    cycle.append(cycle)
    return cycle


def assert_all_young(collections):
    assert collections
    assert IS_FREE_THREADED or 2 not in collections


@pytest.mark.parametrize("slots", [2, 4])
@pytest.mark.parametrize("options", [{}, {"group": "workers"}, {"latest": True}], ids=str)
@pytest.mark.guest
def test_a_readers_garbage_is_collected_while_it_is_young(
    ends, name, host, collections, slots, options
):
    (writer,) = ends(0, slots=slots)
    reserved = writer._backend.stats().upstream_allocations
    with ac.Channel.open(name, host, **options) as reader:
        for value in range(FRAMES):
            with pytest.raises(TimeoutError):
                reader.receive(0)
            put(writer, value, timeout=0)
            cycle_around(np.asarray(reader.receive(0)))
    # Where every collection is a full one, a reader may keep 12 frames more.
    spares = 2 + 12 * IS_FREE_THREADED
    assert writer._backend.stats().upstream_allocations <= reserved + spares
    assert_all_young(collections)


@pytest.mark.parametrize("way", ["select", "async for"])
def test_a_reader_that_waits_elsewhere_collects_in_time(ends, collections, way):
    writer, reader = ends(slots=2)

    async def consume():
        asyncio.get_running_loop().call_later(0.01, put, writer, 0)
        async for frame in reader:
            cycle_around(frame)
            number = frame.number
            del frame
            put(writer, 0, timeout=0)
            if number == FRAMES:
                return

    if way == "async for":
        asyncio.run(consume())
    for value in range(FRAMES if way == "select" else 0):
        put(writer, value, timeout=0)
        select.select([reader], [], [])
        cycle_around(reader.receive(0))
    assert_all_young(collections)


def test_a_slow_collector_runs_seldom_though_each_cycle_outlives_a_receive(ends, collections):
    def take_long(phase, details):
        stop = time.thread_time() + 0.01
        while phase == "start" and details["generation"] == 2 and time.thread_time() < stop:
            pass

    writer, reader = ends()
    gc.callbacks.append(take_long)
    try:
        for value in range(400):
            put(writer, value, timeout=0)
            _kept = cycle_around(reader.receive(0))
    finally:
        gc.callbacks.remove(take_long)
    assert collections.count(2) <= (40 if IS_FREE_THREADED else 6)


@pytest.mark.guest
def test_a_reader_that_makes_no_call_is_asked_to_collect(ends, collections):
    writer, reader = ends()
    put(writer, *range(4))
    cycle_around([reader.receive(0) for _ in range(4)])
    put(writer, 4, timeout=20)


def test_readers_whose_garbage_fills_the_slots_only_together(ends, collections):
    writer, *readers = ends(2, slots=8)
    for value in range(24):
        put(writer, value, timeout=20)
        frames = [reader.receive(0) for reader in readers]
        cycle_around(frames[value % 2])
        del frames


def test_a_writers_unpublished_garbage_gives_its_slots_back(ends, collections):
    (writer,) = ends(0)
    for _ in range(FRAMES):
        cycle_around(writer.borrow(0))
    assert_all_young(collections)


def test_the_garbage_of_published_frames_keeps_few_buffers(name, host, collections):
    with ac.Channel.create(name, host, 1024, "u4") as writer:
        for _ in range(FRAMES):
            frame = writer.borrow(0)
            cycle_around(np.asarray(frame))
            writer.publish(frame)
    assert host.stats().upstream_allocations <= 7
    assert_all_young(collections)


def test_frames_that_are_in_use_cause_few_collections(ends, collections):
    writer, reader = ends()
    for value in range(FRAMES):
        put(writer, value)
        _last = reader.receive(0)
    assert not collections
    window, _last = [], None
    for value in range(FRAMES):
        put(writer, value)
        window = [*window, reader.receive(0)][-3:]
    assert collections.count(2) <= (16 if IS_FREE_THREADED else 2)


def test_no_thread_collects_while_the_collector_is_off(ends, collections):
    writer, reader = ends(slots=2)
    put(writer, 1, 2)
    cycle_around([reader.receive(0), reader.receive(0)])
    threads = []

    def note(phase, details):
        threads.append(threading.current_thread())

    gc.callbacks.append(note)
    gc.disable()
    try:
        with pytest.raises(TimeoutError):
            writer.borrow(0.6)
        assert not threads
        gc.enable()
        eventually(lambda: threads)
    finally:
        gc.enable()
        gc.callbacks.remove(note)
