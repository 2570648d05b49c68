"""A frame's trip to another process and the answer back, against iceoryx2 and `multiprocessing`.

On each side the sender stamps one pixel through an ndarray, and the receiver checks it through one.
"""

import contextlib
import ctypes
import itertools
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import iceoryx2 as iox2
import numpy as np

import allocator_core as ac
from harness import ROUNDS, Row, compare, from_samples

SHAPES = {"1080p": (1080, 1920, 3), "4K": (2160, 3840, 3), "64x64": (64, 64, 3)}
SPAWN = multiprocessing.get_context("spawn")
IDLE_SECONDS = 0.002
Trip = Callable[[], None]


def stamps() -> Iterator[int]:
    return itertools.cycle(range(256))


@contextlib.contextmanager
def running(target, *arguments) -> Iterator[None]:
    process = SPAWN.Process(target=target, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.join(5)
        process.kill()
    assert process.exitcode == 0


def channel_reader(name):
    with ac.open_backend("host") as backend, ac.Channel.open(name, backend) as reader:
        expected = stamps()
        for frame in reader:
            with frame.map("r") as pixels:
                assert pixels[0, 0, 0] == next(expected)
            del frame, pixels


@contextlib.contextmanager
def channel_trip(shape) -> Iterator[Trip]:
    name, stamp = f"bench-{os.getpid()}", stamps()

    def trip():
        frame = writer.borrow()
        with frame.map("discard") as pixels:
            pixels[0, 0, 0] = next(stamp)
        writer.publish(frame)
        writer.drain()

    with (
        ac.open_backend("host", "memfd") as backend,
        running(channel_reader, name),
        ac.Channel.create(name, backend, shape, np.uint8) as writer,
    ):
        writer.wait_for_readers(timeout=30)
        yield trip


def iceoryx_services(folder):
    iox2.set_log_level(iox2.LogLevel.Error)
    config = iox2.config.default()
    config.global_cfg.root_path = iox2.Path.new(folder)
    config.global_cfg.prefix = iox2.FileName.new(Path(folder).name)
    node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)
    frames, ready, done = (
        node.service_builder(iox2.ServiceName.new(name)) for name in ("frames", "ready", "done")
    )
    frames = frames.publish_subscribe(iox2.Slice[ctypes.c_uint8])
    return node, *(each.open_or_create() for each in (frames, ready.event(), done.event()))


def iceoryx_reader(folder, shape):
    _node, frames, ready, done = iceoryx_services(folder)
    subscriber = frames.subscriber_builder().create()
    listener, notifier = ready.listener_builder().create(), done.notifier_builder().create()
    # Quicker than the binding's own `payload().as_memory_view()`.
    at_address, expected = (ctypes.c_uint8 * math.prod(shape)).from_address, stamps()
    notifier.notify()
    while True:
        while not listener.blocking_wait():
            pass
        sample = subscriber.receive()
        if sample is None:
            return
        pixels = np.ndarray(shape, np.uint8, at_address(sample.payload_ptr))
        assert pixels[0, 0, 0] == next(expected)
        sample.delete()
        notifier.notify()


@contextlib.contextmanager
def iceoryx_trip(shape) -> Iterator[Trip]:
    size, stamp = math.prod(shape), stamps()
    at_address = (ctypes.c_uint8 * size).from_address

    def trip():
        sample = publisher.loan_slice_uninit(size)
        np.ndarray(shape, np.uint8, at_address(sample.payload_ptr))[0, 0, 0] = next(stamp)
        sample.assume_init().send()
        notifier.notify()
        while not listener.blocking_wait():
            pass

    with tempfile.TemporaryDirectory() as folder:
        node, frames, ready, done = iceoryx_services(folder)
        publisher = frames.publisher_builder().initial_max_slice_len(size).create()
        notifier, listener = ready.notifier_builder().create(), done.listener_builder().create()
        with running(iceoryx_reader, folder, shape):
            listener.blocking_wait()
            yield trip
            notifier.notify()
        for port in (publisher, notifier, listener):
            port.delete()
        del node, frames, ready, done
        # iceoryx2 leaves one segment behind for each prefix.
        for segment in Path("/dev/shm").glob(f"{Path(folder).name}*"):
            segment.unlink()


def receiver(connection):
    with ac.open_backend("host") as backend, contextlib.suppress(EOFError):
        for expected in stamps():
            with ac.receive(connection, backend).map("r") as pixels:
                assert pixels[0, 0, 0] == expected
            del pixels
            connection.send_bytes(b"")


@contextlib.contextmanager
def send_trip(shape, allocator, fresh) -> Iterator[Trip]:
    (here, there), stamp = SPAWN.Pipe(), stamps()

    def trip():
        frame = backend.tensor(shape, np.uint8) if fresh else kept
        with frame.map() as pixels:
            pixels[0, 0, 0] = next(stamp)
        ac.send(here, frame)
        here.recv_bytes()

    with ac.open_backend("host", allocator) as backend, running(receiver, there), here, there:
        kept = backend.tensor(shape, np.uint8)
        yield trip


def queue_reader(frames, answers):
    for expected in stamps():
        pixels = frames.get()
        if pixels is None:
            return
        assert pixels[0, 0, 0] == expected
        answers.send_bytes(b"")


@contextlib.contextmanager
def queue_trip(shape) -> Iterator[Trip]:
    frames, (here, there), stamp = SPAWN.Queue(), SPAWN.Pipe(), stamps()
    pixels = np.ones(shape, np.uint8)

    def trip():
        pixels[0, 0, 0] = next(stamp)
        frames.put(pixels)
        here.recv_bytes()

    with running(queue_reader, frames, there):
        yield trip
        frames.put(None)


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


def after_idling(trip: Trip) -> float:
    """The median time of a trip to a reader that has gone to sleep, as between camera frames."""
    times = []
    for _ in range(15):
        time.sleep(IDLE_SECONDS)
        start = time.perf_counter()
        trip()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """The scheduler may put both processes there anyway. Children inherit this."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run() -> Iterator[Row]:
    for label, shape in SHAPES.items():
        target = None if label == "64x64" else 2
        with channel_trip(shape) as ours, iceoryx_trip(shape) as theirs:
            for _ in range(1000):
                ours(), theirs()
            work = f"Channel: publish {label}, map, acknowledge"
            yield compare(work, ours, "iceoryx2", theirs, target=target)
            if label == "1080p":
                rounds = [(after_idling(ours), after_idling(theirs)) for _ in range(ROUNDS)]
                samples = map(list, zip(*rounds, strict=True))
                yield from_samples(f"{work}, to a sleeping reader", "iceoryx2", *samples, 2)
    shape = SHAPES["1080p"]
    with on_one_core(), channel_trip(shape) as ours, iceoryx_trip(shape) as theirs:
        work = "Channel: publish 1080p, map, acknowledge, both on one core"
        yield compare(work, ours, "iceoryx2", theirs)
    for label, kind, allocator, fresh, target in [
        ("1080p", "the same tensor each time", "memfd", False, 50),
        ("1080p", "a new tensor each time, allocation included", "memfd", True, 50),
        ("1080p", "from malloc memory, by copy", "aligned_malloc", False, None),
        ("64x64", "the same tensor each time", "memfd", False, None),
    ]:
        shape = SHAPES[label]
        with send_trip(shape, allocator, fresh) as ours, queue_trip(shape) as theirs:
            work = f"send and receive {label}, {kind}"
            yield compare(work, ours, "multiprocessing.Queue", theirs, target=target)
    yield pool_row(SHAPES["1080p"])
