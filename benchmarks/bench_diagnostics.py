"""What tracing and debug mode cost on a cache hit."""

import contextlib
import time
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

import allocator_core as ac
from harness import ROUNDS, Row, from_samples

SIZE = 4096


def seconds_each(allocate: Callable[[int], object], during: Callable, count: int) -> float:
    with during():
        allocate(SIZE)
        start = time.perf_counter()
        for _ in range(count):
            allocate(SIZE)
        return (time.perf_counter() - start) / count


@contextlib.contextmanager
def under_tracemalloc() -> Iterator[None]:
    tracemalloc.start()
    yield
    tracemalloc.stop()


def row(work: str, ours: tuple, peer: str, theirs: tuple, count: int = 20_000) -> Row:
    rounds = [[seconds_each(*side, count) for side in (ours, theirs)] for _ in range(ROUNDS)]
    return from_samples(work, peer, *map(list, zip(*rounds, strict=True)))


def run() -> Iterator[Row]:
    plain = contextlib.nullcontext
    with ac.open_backend("opencl") as backend, ac.open_backend("opencl", debug=True) as checked:
        off = backend.allocate, plain
        on = backend.allocate, lambda: ac.Tracer(backend)
        yield row("a hit, tracing on", on, "tracing off", off)
        yield row("a hit, tracing on", on, "np.empty in tracemalloc", (np.empty, under_tracemalloc))
        yield row("a hit in tracemalloc", (backend.allocate, under_tracemalloc), "outside it", off)
        yield row("allocate and free, debug=True", (checked.allocate, plain), "a hit", off, 500)
