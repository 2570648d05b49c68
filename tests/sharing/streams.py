"""Short ways to use a channel, and a writer and a reader of checksummed frames."""

import collections
import random
import select
import time
import zlib

import numpy as np

import allocator_core as ac
from support import write

WORDS = 1024
SIZES = (16, 5000, 16 << 10, 70_000, 300_000, 700_000)
PATIENCE = 60


def put(writer, *values, timeout=5):
    for value in values:
        frame = writer.borrow(timeout)
        write(frame, value)
        writer.publish(frame)


def is_full(writer):
    try:
        writer.borrow(0)
    except TimeoutError:
        return True
    return False


def is_readable(end, timeout=0):
    return bool(select.select([end], [], [], timeout)[0])


def checksum(stored):
    """Of both ends: a buffer is filled from its start, so a torn frame differs at one."""
    return zlib.crc32(stored[4:][-8192:], zlib.crc32(stored[4:8192]))


def write_forever(name, when_full, mixed):
    backend, chance = ac.open_backend("host", "memfd"), random.Random(0)
    writer = ac.Channel.create(name, backend, SIZES[2], "u1", slots=8, when_full=when_full)
    noise = np.random.default_rng(0).integers(0, 256, 2 * SIZES[-1], np.uint8)
    writer.wait_for_readers()
    for number in range(1 << 62):
        size = chance.randint(16, chance.choice(SIZES)) if mixed else SIZES[2]
        frame = writer.borrow(shape=size if mixed else None)
        with frame.map("discard") as stored:
            stored[:] = noise[number % SIZES[-1] :][:size]
            stored[8:16].view(np.uint64)[0] = number
            stored[:4].view(np.uint32)[0] = checksum(stored)
        writer.publish(frame, meta={"size": size}, timestamp=-number)


def checked_frames(reader, reconnect=False):
    """Each is checked on arrival, and again once the writer has had time to overwrite it."""
    kept, expected = collections.deque(), None
    restart = [0] if reconnect else []
    while True:
        start = time.monotonic()
        frame = reader.receive(PATIENCE)
        assert time.monotonic() - start < PATIENCE, "a wake-up was lost"
        assert (frame.shape, frame.timestamp) == ((frame.meta["size"],), -frame.number)
        with frame.map("r") as stored:
            kept.append((frame.number, stored))
        for number, view in kept:
            assert checksum(view) == view[:4].view(np.uint32)[0]
            assert view[8:16].view(np.uint64)[0] == number
        assert expected is None or frame.number - frame.missed in (expected, *restart)
        expected = frame.number + 1
        if len(kept) > 1:
            kept.popleft()
        yield frame.missed


def read_forever(name, options):
    backend = ac.open_backend("host")
    while True:
        try:
            with ac.Channel.open(name, backend, **options) as reader:
                collections.deque(checked_frames(reader, options.get("reconnect")), 0)
        except ac.SharingError:
            continue
