"""A writer and a reader of checksummed frames."""

import collections
import time
import zlib

import numpy as np

import allocator_core as ac

FRAME_BYTES = 16 << 10
PATIENCE = 60


def is_whole(stored):
    return zlib.crc32(stored[4:]) == stored[:4].view(np.uint32)[0]


def write_forever(name, when_full):
    backend = ac.open_backend("host", "memfd")
    writer = ac.Channel.create(name, backend, FRAME_BYTES, "u1", slots=8, when_full=when_full)
    noise = np.random.default_rng(0).integers(0, 256, 2 * FRAME_BYTES, np.uint8)
    writer.wait_for_readers()
    for number in range(1 << 62):
        frame = writer.borrow()
        with frame.map("discard") as stored:
            stored[:] = noise[number % FRAME_BYTES :][:FRAME_BYTES]
            stored[8:16].view(np.uint64)[0] = number
            stored[:4].view(np.uint32)[0] = zlib.crc32(stored[4:])
        writer.publish(frame)


def checked_frames(reader):
    """Each is checked on arrival, and again once the writer has had time to overwrite it."""
    kept, expected = collections.deque(), None
    while True:
        start = time.monotonic()
        frame = reader.receive(PATIENCE)
        assert time.monotonic() - start < PATIENCE, "a wake-up was lost"
        with frame.map("r") as stored:
            kept.append((frame.number, stored))
        for number, view in kept:
            assert is_whole(view)
            assert view[8:16].view(np.uint64)[0] == number
        assert expected in (None, frame.number - frame.missed)
        expected = frame.number + 1
        if len(kept) > 1:
            kept.popleft()
        yield frame.missed


def read_forever(name):
    backend = ac.open_backend("host")
    while True:
        try:
            with ac.Channel.open(name, backend) as reader:
                collections.deque(checked_frames(reader), 0)
        except ac.SharingError:
            continue
