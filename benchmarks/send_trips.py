"""A frame's trip by `send` and `receive`, by bare system calls, and through a `Queue`."""

import contextlib
import math
import mmap
import os
import socket
import struct
import time
from collections.abc import Iterator

import numpy as np

import allocator_core as ac
from allocator_core.system import host, memfd
from trips import SPAWN, Trip, running, stamps

MOMENT = struct.Struct("d")


def answer(connection):
    connection.send_bytes(MOMENT.pack(time.monotonic()))


def seconds_until_answered(connection, start) -> float:
    """Until both sides were done. The answer's own way back is no part of a transfer."""
    done_here = time.monotonic()
    (done_there,) = MOMENT.unpack(connection.recv_bytes())
    return max(done_here, done_there) - start


def receiver(connection):
    with ac.open_backend("host") as backend, contextlib.suppress(EOFError):
        for expected in stamps():
            frame = ac.receive(connection, backend)
            with frame.map("r") as pixels:
                assert pixels[0, 0, 0] == expected
            del pixels
            frame.free()
            answer(connection)


@contextlib.contextmanager
def send_trip(shape, allocator="memfd", fresh=False, **options) -> Iterator[Trip]:
    (here, there), stamp = SPAWN.Pipe(), stamps()

    def trip():
        frame = backend.tensor(shape, np.uint8) if fresh else kept
        with frame.map() as pixels:
            pixels[0, 0, 0] = next(stamp)
        del pixels
        start = time.monotonic()
        ac.send(here, frame)
        if fresh:
            frame.free()
        return seconds_until_answered(here, start)

    backend = ac.open_backend("host", allocator, allocator_options=options)
    with backend, running(receiver, there), here, there:
        kept = backend.tensor(shape, np.uint8)
        yield trip


def bare_receiver(link, connection, shape):
    for expected in stamps():
        _, descriptors, *_ = socket.recv_fds(link, 1, 1)
        if not descriptors:
            return
        with mmap.mmap(descriptors[0], 0) as memory:
            assert np.ndarray(shape, np.uint8, memory)[0, 0, 0] == expected
        os.close(descriptors[0])
        answer(connection)


@contextlib.contextmanager
def bare_trip(shape, huge) -> Iterator[Trip]:
    """The system calls that a new frame needs, with no seals, checks or books."""
    (here, there), (link, far_link), stamp = SPAWN.Pipe(), socket.socketpair(), stamps()
    size = math.prod(shape)
    size += -size % host.HUGE_PAGE if huge else 0

    def trip():
        descriptor = memfd.empty_memfd()
        if huge:
            host.give_huge_pages(descriptor, size)
        os.posix_fallocate(descriptor, 0, size)
        with mmap.mmap(descriptor, size) as memory:
            np.ndarray(shape, np.uint8, memory)[0, 0, 0] = next(stamp)
            socket.send_fds(link, [b"."], [descriptor])
        os.close(descriptor)
        here.recv_bytes()

    with running(bare_receiver, far_link, there, shape), link, far_link:
        yield trip


def queue_reader(frames, answers):
    for expected in stamps():
        pixels = frames.get()
        if pixels is None:
            return
        assert pixels[0, 0, 0] == expected
        del pixels
        answer(answers)


@contextlib.contextmanager
def queue_trip(shape) -> Iterator[Trip]:
    frames, (here, there), stamp = SPAWN.Queue(), SPAWN.Pipe(), stamps()
    pixels = np.ones(shape, np.uint8)

    def trip():
        pixels[0, 0, 0] = next(stamp)
        start = time.monotonic()
        frames.put(pixels)
        return seconds_until_answered(here, start)

    with running(queue_reader, frames, there):
        yield trip
        frames.put(None)
