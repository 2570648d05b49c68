"""Transfers to and from a discrete GPU, against `to_device` and `get` with pyopencl's pool.

Each side starts with its input already in host memory of its own kind, as after a capture or a
decode, and ends with the result readable on the host. The rows marked "copied in" start from an
ordinary array instead. With no discrete GPU there are no rows.
"""

import collections
import itertools
from collections.abc import Iterator

import numpy as np
import pyopencl as cl
import pyopencl.array

import allocator_core as ac
from harness import Row, compare, pyopencl_pool

SOURCE = """
kernel void invert(global const uint *source, global uint *result) {
    size_t index = get_global_id(0);
    result[index] = ~source[index];
}
"""
FRAME = 1080 * 1920 * 3
TRIPS = [
    ("64 KiB", 64 << 10, 2),
    ("1 MiB", 1 << 20, None),
    ("1080p RGB", FRAME, 3.5),
    ("25 MiB", 25 << 20, 3.5),
    ("256 MiB", 256 << 20, 10),
]
IN_FLIGHT = 3
STREAM_FRAMES = 60
IDIOM = "to_device, get, pool"


class Idiom:
    def __init__(self, device: cl.Device) -> None:
        self.queue = cl.CommandQueue(cl.Context([device]))
        self.pool = pyopencl_pool(self.queue)
        self.invert = cl.Kernel(cl.Program(self.queue.context, SOURCE).build(), "invert")

    def round_trip(self, words: np.ndarray) -> np.ndarray:
        source = cl.array.to_device(self.queue, words, allocator=self.pool)
        result = cl.array.empty_like(source)
        self.invert(self.queue, words.shape, None, source.data, result.data)
        return result.get()


class Slot:
    """The two tensors of one round trip, and the words that its input holds."""

    def __init__(self, backend: ac.Backend, size: int, seed: int = 0) -> None:
        self.words = np.random.default_rng(seed).integers(1 << 32, size=size // 4, dtype=np.uint32)
        self.source, self.result = (backend.tensor(size // 4, np.uint32) for _ in range(2))
        self.invert = backend.kernel(SOURCE, "invert")
        self.source.copy_from(self.words)

    def round_trip(self) -> None:
        with self.source.map("discard"):
            pass
        self.invert(self.words.shape, self.source, self.result)
        with self.result.map("r"):
            pass

    def round_trip_from_array(self) -> None:
        self.source.copy_from(self.words)
        self.invert(self.words.shape, self.source, self.result)
        with self.result.map("r"):
            pass

    def check(self) -> None:
        assert np.array_equal(self.result.numpy(), ~self.words)


def stream(slots: list[Slot]) -> None:
    in_flight = collections.deque()
    for slot in itertools.islice(itertools.cycle(slots), STREAM_FRAMES):
        if len(in_flight) == len(slots):
            with in_flight.popleft():
                pass
        with slot.source.map("discard"):
            pass
        slot.invert(slot.words.shape, slot.source, slot.result)
        in_flight.append(slot.result.map("r", blocking=False))
    for mapping in in_flight:
        with mapping:
            pass


def trip_rows(backend: ac.Backend, idiom: Idiom, name: str, size: int, target: float | None):
    slot = Slot(backend, size)
    before = backend.stats().copied_bytes
    slot.round_trip()
    slot.round_trip()
    assert backend.stats().copied_bytes - before == 4 * size
    assert np.array_equal(idiom.round_trip(slot.words), ~slot.words)

    def theirs() -> None:
        idiom.round_trip(slot.words)

    work = f"round trip, {name}, {backend.allocator_name}, {backend.device.name}"
    yield compare(work, slot.round_trip, IDIOM, theirs, target=target)
    if size == FRAME:
        yield compare(f"{work}, copied in", slot.round_trip_from_array, IDIOM, theirs)
    slot.check()


def stream_row(backend: ac.Backend, idiom: Idiom) -> Row:
    slots = [Slot(backend, FRAME, seed) for seed in range(IN_FLIGHT)]

    def theirs() -> None:
        for slot in itertools.islice(itertools.cycle(slots), STREAM_FRAMES):
            idiom.round_trip(slot.words)

    work = f"one frame of a 1080p stream, {backend.device.name}"
    row = compare(work, lambda: stream(slots), IDIOM, theirs, target=6, operations=STREAM_FRAMES)
    for slot in slots:
        slot.check()
    return row


def hit_row(backend: ac.Backend, idiom: Idiom) -> Row:
    def hits(allocate) -> None:
        for _ in itertools.repeat(None, 1000):
            allocate(FRAME)

    return compare(
        f"cache hit, {backend.device.name}",
        lambda: hits(backend.allocate),
        "pyopencl's pool",
        lambda: hits(idiom.pool.allocate),
        target=2,
        operations=1000,
    )


def run() -> Iterator[Row]:
    with ac.open_backend("opencl") as backend:
        if backend.allocate(1).zero_copy:
            print(f"\n{backend.device.name} shares the host's memory, so nothing was timed.")
            return
        idiom = Idiom(backend.device)
        yield hit_row(backend, idiom)
        yield stream_row(backend, idiom)
        for trip in TRIPS:
            yield from trip_rows(backend, idiom, *trip)
    for allocator in ("memfd", "cl_mem"):
        with ac.open_backend("opencl", allocator) as backend:
            yield from trip_rows(backend, idiom, "1080p RGB", FRAME, 3.5)
