"""Cache hits, first allocations, and start-up."""

import collections
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import allocator_core as ac
from harness import ROUNDS, Row, compare, from_samples, pyopencl_pool

PEER = "pyopencl's pool"
SETUPS = [
    ("host", "aligned_malloc"),
    ("host", "memfd"),
    ("opencl", "aligned_malloc"),
    ("opencl", "memfd"),
    ("opencl", "cl_mem"),
]


def log_uniform(count: int, low: int, high: int, seed: int = 0) -> list[int]:
    rng = random.Random(seed)
    return [int(low * (high / low) ** rng.random()) for _ in range(count)]


def one_at_a_time(pool: object, sizes: list[int]) -> Callable[[], None]:
    def work() -> None:
        for size in sizes:
            pool.allocate(size)

    return work


def eight_live(pool: object, sizes: list[int]) -> Callable[[], None]:
    window = collections.deque(maxlen=8)

    def work() -> None:
        for size in sizes:
            window.append(pool.allocate(size))

    return work


def in_batches(pool: object, sizes: list[int]) -> Callable[[], None]:
    """Sets of 20 that take turns. Ours share their memory, so every request splits and merges."""
    batches = [sizes[start : start + 20] for start in range(0, len(sizes), 20)]

    def work() -> None:
        for batch in batches:
            [pool.allocate(size) for size in batch]

    return work


def first_allocations(queue: object, allocator: str) -> Row:
    sizes = log_uniform(500, 4 << 10, 4 << 20)

    def seconds(pool: object) -> float:
        start = time.perf_counter()
        live = [pool.allocate(size) for size in sizes]
        queue.finish()
        elapsed = time.perf_counter() - start
        del live
        return elapsed

    ours, theirs = [], []
    for _ in range(ROUNDS):
        with ac.open_backend("opencl", allocator, queue=queue) as backend:
            ours.append(seconds(backend))
        theirs.append(seconds(pyopencl_pool(queue)))
    return from_samples(
        f"500 first allocations, 4 KiB to 4 MiB, {allocator}", PEER, ours, theirs, 2
    )


def start_up(statement: str) -> Row:
    def seconds(code: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True)
        return time.perf_counter() - start

    pairs = [(seconds(statement), seconds("import numpy") + 0.03) for _ in range(ROUNDS)]
    return from_samples(f"`{statement}`", "`import numpy` + 30 ms", *zip(*pairs, strict=True), 1)


def run() -> Iterator[Row]:
    sizes = log_uniform(40, 256, 8 << 20) * 25
    queue = ac.open_backend("opencl").queue
    for pattern in (one_at_a_time, eight_live):
        for name, allocator in SETUPS:
            with ac.open_backend(name, allocator) as backend:
                yield compare(
                    f"allocate and drop, {pattern.__name__.replace('_', ' ')}, {name}, {allocator}",
                    pattern(backend, sizes),
                    PEER,
                    pattern(pyopencl_pool(queue), sizes),
                    target=2,
                    operations=len(sizes),
                )
    with ac.open_backend("opencl") as backend:
        ours, theirs = in_batches(backend, sizes), in_batches(pyopencl_pool(queue), sizes)
        yield compare("allocate and drop, no hits", ours, PEER, theirs, operations=len(sizes))
    for allocator in ("aligned_malloc", "cl_mem"):
        yield first_allocations(queue, allocator)
    yield start_up("import allocator_core")
