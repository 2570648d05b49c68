"""A frame's trip to another process and back, against iceoryx2 and `multiprocessing`."""

import contextlib
import os
import random
import signal
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import allocator_core as ac
from harness import Row, compare, compare_measured
from send_trips import bare_trip, queue_trip, send_trip
from stream_trips import channel_trip, iceoryx_trip, relay_step, wake_up_trip
from trips import SPAWN, Trip

SHAPES = {"1080p": (1080, 1920, 3), "64x64": (64, 64, 3)}
IDLE_SECONDS = 0.002


def stamp_is(frame, expected):
    if isinstance(frame, np.ndarray):
        return frame[0, 0, 0] == expected
    with frame.map("r") as pixels:
        return pixels[0, 0, 0] == expected


def pool_row(shape) -> Row:
    def trip(frame):
        assert pool.submit(stamp_is, frame, 1).result()

    with ac.open_backend("host", "memfd") as backend, ProcessPoolExecutor(1, SPAWN) as pool:
        pixels, tensor = np.ones(shape, np.uint8), backend.tensor(shape, np.uint8)
        tensor.copy_from(pixels)
        work = "a 1080p tensor as the argument of a ProcessPoolExecutor's task"
        return compare(work, lambda: trip(tensor), "an ndarray", lambda: trip(pixels))


def hand_off(trip: Trip, count: int = 300) -> float:
    """From the timestamp until the reader has its array, with frames back to back."""
    return statistics.median(trip() for _ in range(count))


def hand_off_after_idling(trip: Trip) -> float:
    return statistics.median((time.sleep(IDLE_SECONDS), trip())[1] for _ in range(15))


def whole_trip(trip: Trip, count: int = 1000) -> float:
    """From asking for a frame until the reader's answer is back."""
    return timeit.timeit(trip, number=count) / count


def between_stops(measure: Callable[[Trip], float], trip: Trip) -> Callable[[], float]:
    def one_round() -> float:
        os.kill(trip.process.pid, signal.SIGCONT)
        try:
            hand_off(trip)
            return measure(trip)
        finally:
            os.kill(trip.process.pid, signal.SIGSTOP)

    return one_round


def warmed(measure: Callable[[Trip], float], trip: Trip) -> Callable[[], float]:
    return lambda: (hand_off(trip), measure(trip))[1]


@contextlib.contextmanager
def on_first_core() -> Iterator[tuple[int, int]]:
    """Gives that core, and the last for the other process."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield min(cores), max(cores)
    finally:
        os.sched_setaffinity(0, cores)


def channel_rows() -> Iterator[Row | str]:
    yield "Each process has a core of its own, unless the row says otherwise."
    shape, asleep = SHAPES["1080p"], "iceoryx2, sleeping"
    with (
        on_first_core() as (first, last),
        channel_trip([shape], last) as ours,
        iceoryx_trip(shape, last, False) as sleeping,
    ):
        with iceoryx_trip(shape, last, True) as polling:
            try:
                os.kill(polling.process.pid, signal.SIGSTOP)
                for work, measure in [
                    ("hand a 1080p frame and a timestamp to a waiting reader", hand_off),
                    ("borrow, map and publish it, and hear from the reader", whole_trip),
                ]:
                    yield compare_measured(
                        f"`Channel`: {work}",
                        warmed(measure, ours),
                        asleep,
                        warmed(measure, sleeping),
                        tuned={"iceoryx2, polling": between_stops(measure, polling)},
                    )
            finally:
                os.kill(polling.process.pid, signal.SIGCONT)
        with wake_up_trip(last) as floor:
            for work, trip in [
                ("`Channel`: hand it to a reader that has slept for 2 ms", ours),
                ("the floor of that: waking a process, with no frame and no library", floor),
            ]:
                theirs = partial(hand_off_after_idling, sleeping)
                mine = partial(hand_off_after_idling, trip)
                yield compare_measured(work, mine, asleep, theirs, tuned={asleep: theirs})
    with (
        on_first_core(),
        channel_trip([shape], last, leaves_array=True) as ours,
        iceoryx_trip(shape, last, False) as theirs,
    ):
        work = "`Channel`: borrow, map, publish and hear back, with the array still alive"
        yield compare(work, ours, asleep, theirs)
    with (
        on_first_core(),
        channel_trip([shape], first, shares_core=True) as ours,
        iceoryx_trip(shape, first, False, shares_core=True) as theirs,
    ):
        work = "`Channel`: borrow, map, publish and hear back, both on one core"
        yield compare(work, ours, asleep, theirs)


def relay_rows() -> Iterator[Row]:
    for label, shape in ("1080p", SHAPES["1080p"]), ("4K", (2160, 3840, 3)):
        with relay_step(shape, False) as ours, relay_step(shape, True) as theirs:
            work = f"`Channel`: a relay's CPU time for a {label} frame"
            yield compare_measured(work, ours, "a copy into a borrowed frame", theirs)


def resizing_rows() -> Iterator[Row]:
    # More than any cache of shapes holds, in no order.
    shapes = [(1080 - less // 64, 1920 - less % 64, 3) for less in range(4096)]
    random.Random(0).shuffle(shapes)
    with queue_trip(SHAPES["1080p"]) as theirs, channel_trip(shapes, None, True) as ours:
        work = "`Channel`: a 1080p frame of a new size each time, there and back"
        yield compare(work, ours, "`multiprocessing.Queue`", theirs)


def send_rows() -> Iterator[Row]:
    shape, peer = SHAPES["1080p"], "`multiprocessing.Queue`"
    for label, kind, options in [
        ("1080p", "the same tensor each time", {}),
        ("1080p", "from malloc memory, by copy", {"allocator": "aligned_malloc"}),
        ("64x64", "the same tensor each time", {}),
    ]:
        with send_trip(SHAPES[label], **options) as ours, queue_trip(SHAPES[label]) as theirs:
            yield compare(f"`send` and `receive` {label}, {kind}", ours, peer, theirs)
    # Which of the two is the default depends on the kernel.
    for pages, huge in ("huge", True), ("small", False):
        with (
            send_trip(shape, fresh=True, huge_pages=huge) as ours,
            queue_trip(shape) as theirs,
            bare_trip(shape, huge) as bare,
        ):
            work = f"allocate, `send` and `receive` 1080p, a new tensor on {pages} pages"
            yield compare(work, ours, peer, theirs, tuned={"the bare system calls": bare})
    yield pool_row(shape)


PARTS = {"channel": channel_rows, "relay": relay_rows, "resizing": resizing_rows, "send": send_rows}


def run() -> Iterator[Row | str]:
    # The last needs iceoryx2.
    for part in (send_rows, resizing_rows, relay_rows, channel_rows):
        yield from part()
