"""A frame's trip through a `Channel`, and through iceoryx2.

The writer takes a timestamp as it hands a frame over. The reader checks a pixel through an ndarray,
and answers in shared memory with the nanoseconds since that timestamp.
"""

import contextlib
import ctypes
import itertools
import math
import os
import socket
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import monotonic_ns, process_time, sleep

import numpy as np

import allocator_core as ac
from trips import SPAWN, Trip, running, stamps

TIMESTAMP = struct.Struct("q")
HEADER_BYTES = 128  # iceoryx2 has no timestamp, so it goes before the pixels.


def words_of(answer) -> memoryview:
    """Quicker to poll than the ctypes value."""
    return memoryview(answer).cast("B").cast("q")


def answer_taker(answer, shares_core):
    words = words_of(answer)

    def take() -> float:
        while not words[0]:
            if shares_core:
                os.sched_yield()
        nanoseconds, words[0] = words[0], 0
        return nanoseconds * 1e-9

    return take


def channel_reader(name, answer):
    answer = words_of(answer)
    with ac.open_backend("host") as backend, ac.Channel.open(name, backend, 30) as reader:
        expected = stamps()
        for frame in reader:
            with frame.map("r") as pixels:
                assert pixels[0, 0, 0] == next(expected)
                answer[0] = monotonic_ns() - frame.timestamp
            del frame, pixels


@contextlib.contextmanager
def channel_trip(shapes, core, shares_core=False, leaves_array=False) -> Iterator[Trip]:
    """With several shapes, the channel has none, and each frame brings the next."""
    name, stamp, answer = f"bench-{os.getpid()}", stamps(), SPAWN.RawValue("q")
    usual, coming = (shapes[0], None) if len(shapes) == 1 else (None, itertools.cycle(shapes))
    take_answer = answer_taker(answer, shares_core)

    def trip():
        frame = writer.borrow(shape=next(coming)) if coming else writer.borrow()
        with frame.map("discard") as pixels:
            pixels[0, 0, 0] = next(stamp)
        if not leaves_array:
            del pixels
        writer.publish(frame, timestamp=monotonic_ns())
        return take_answer()

    with (
        ac.open_backend("host", "memfd") as backend,
        running(channel_reader, name, answer, core=core),
        ac.Channel.create(name, backend, usual, np.uint8) as writer,
    ):
        writer.wait_for_readers(timeout=30)
        yield trip


@contextlib.contextmanager
def relay_step(shape, copies) -> Iterator[Trip]:
    """The CPU time of a relay's whole process for one frame, with its neighbours in another."""
    name, (link, far_link) = f"bench-{os.getpid()}-{copies}", SPAWN.Pipe()

    def step(count=50):
        start = process_time()
        link.send(count)
        for _ in range(count):
            frame = reader.receive()
            if copies:
                copy = writer.borrow(shape=frame.info)
                copy.copy_from(frame)
                frame = copy
            writer.publish(frame)
            del frame
        writer.drain()
        return (process_time() - start) / count

    with (
        ac.open_backend("host", "memfd") as backend,
        running(relay_neighbours, name, shape, far_link),
        ac.Channel.create(f"{name}-out", backend, min_readers=1) as writer,
        ac.Channel.open(f"{name}-in", backend, 30) as reader,
    ):
        yield step
        link.send(0)


def relay_neighbours(name, shape, link):
    with (
        ac.open_backend("host", "memfd") as backend,
        ac.Channel.create(f"{name}-in", backend, shape, np.uint8, min_readers=1) as writer,
        ac.Channel.open(f"{name}-out", backend, 30) as reader,
    ):
        while count := link.recv():
            for _ in range(count):
                sleep(0.001)  # Everything is slower after a sleep, as between a camera's frames.
                writer.publish(writer.borrow())
                reader.receive()


def iceoryx_services(folder):
    import iceoryx2 as iox2

    iox2.set_log_level(iox2.LogLevel.Error)
    config = iox2.config.default()
    config.global_cfg.root_path = iox2.Path.new(folder)
    config.global_cfg.prefix = iox2.FileName.new(Path(folder).name)
    node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)
    frames, ready = (
        node.service_builder(iox2.ServiceName.new(name)) for name in ("frames", "ready")
    )
    frames = frames.publish_subscribe(iox2.Slice[ctypes.c_uint8])
    return node, frames.open_or_create(), ready.event().open_or_create()


def iceoryx_reader(folder, shape, answer, polls):
    answer = words_of(answer)
    _node, frames, ready = iceoryx_services(folder)
    subscriber, listener = frames.subscriber_builder().create(), ready.listener_builder().create()
    # Quicker than the binding's own `payload().as_memory_view()`.
    at_address = (ctypes.c_uint8 * (HEADER_BYTES + math.prod(shape))).from_address
    receive, unpack, expected = subscriber.receive, TIMESTAMP.unpack_from, stamps()
    answer[0] = 1
    while True:
        while not (polls or listener.blocking_wait()):
            pass
        while (sample := receive()) is None:
            pass
        stored = at_address(sample.payload_ptr)
        (timestamp,) = unpack(stored)
        if not timestamp:
            return
        assert np.ndarray(shape, np.uint8, stored, HEADER_BYTES)[0, 0, 0] == next(expected)
        answer[0] = monotonic_ns() - timestamp
        sample.delete()


@contextlib.contextmanager
def iceoryx_trip(shape, core, polls, shares_core=False) -> Iterator[Trip]:
    """A reader that polls takes a whole core, so stop it between its rounds: `trip.process`."""
    size, stamp, answer = HEADER_BYTES + math.prod(shape), stamps(), SPAWN.RawValue("q")
    at_address, pack = (ctypes.c_uint8 * size).from_address, TIMESTAMP.pack_into
    take_answer = answer_taker(answer, shares_core)

    def trip():
        sample = publisher.loan_slice_uninit(size)
        stored = at_address(sample.payload_ptr)
        np.ndarray(shape, np.uint8, stored, HEADER_BYTES)[0, 0, 0] = next(stamp)
        ready_to_send = sample.assume_init()
        pack(stored, 0, monotonic_ns())
        ready_to_send.send()
        if not polls:
            notifier.notify()
        return take_answer()

    with tempfile.TemporaryDirectory() as folder:
        node, frames, ready = iceoryx_services(folder)
        publisher = frames.publisher_builder().initial_max_slice_len(size).create()
        notifier = ready.notifier_builder().create()
        with running(iceoryx_reader, folder, shape, answer, polls, core=core) as process:
            answer_taker(answer, True)()
            trip.process = process
            yield trip
            last = publisher.loan_slice_uninit(size)
            pack(at_address(last.payload_ptr), 0, 0)
            last.assume_init().send()
            notifier.notify()
        publisher.delete()
        notifier.delete()
        del node, frames, ready
        # iceoryx2 leaves one segment behind for each prefix.
        for segment in Path("/dev/shm").glob(f"{Path(folder).name}*"):
            segment.unlink()


def sleeper(link, answer):
    answer = words_of(answer)
    while timestamp := link.recv(TIMESTAMP.size):
        answer[0] = monotonic_ns() - TIMESTAMP.unpack(timestamp)[0]


@contextlib.contextmanager
def wake_up_trip(core) -> Iterator[Trip]:
    """The floor: no frame, only one process woken by a socket."""
    (link, far_link), answer = socket.socketpair(), SPAWN.RawValue("q")
    take_answer = answer_taker(answer, True)

    def trip():
        link.send(TIMESTAMP.pack(monotonic_ns()))
        return take_answer()

    with running(sleeper, far_link, answer, core=core), link, far_link:
        trip()
        yield trip
