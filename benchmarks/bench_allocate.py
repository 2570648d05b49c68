"""Cache hits and first allocations."""

import collections
import random
import time
from collections.abc import Callable, Iterator

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator

import allocator_core as ac
from harness import Row, compare, compare_measured, device_conditions, pyopencl_pool

BUFFER, POOL = "a new buffer", "pyopencl's pool"
Allocate = Callable[[int], object]


def log_uniform(count: int, low: int, high: int, seed: int = 0) -> list[int]:
    rng = random.Random(seed)
    return [int(low * (high / low) ** rng.random()) for _ in range(count)]


def one_at_a_time(allocate: Allocate, sizes: list[int]) -> Callable[[], None]:
    def work() -> None:
        for size in sizes:
            allocate(size)

    return work


def eight_live(allocate: Allocate, sizes: list[int]) -> Callable[[], None]:
    window = collections.deque(maxlen=8)

    def work() -> None:
        for size in sizes:
            window.append(allocate(size))

    return work


def in_batches(allocate: Allocate, sizes: list[int]) -> Callable[[], None]:
    """Sets of 20 that take turns. Ours share their memory, so every request splits and merges."""
    batches = [sizes[start : start + 20] for start in range(0, len(sizes), 20)]

    def work() -> None:
        for batch in batches:
            [allocate(size) for size in batch]

    return work


def first_allocations(queue: cl.CommandQueue, allocator: str) -> Row:
    sizes = log_uniform(500, 4 << 10, 4 << 20)

    def seconds(allocate: Allocate) -> float:
        start = time.perf_counter()
        live = [allocate(size) for size in sizes]
        queue.finish()
        elapsed = time.perf_counter() - start
        del live
        return elapsed

    def ours() -> float:
        with ac.open_backend("opencl", allocator, queue=queue) as backend:
            return seconds(backend.allocate)

    return compare_measured(
        f"500 first allocations, 4 KiB to 4 MiB, `{allocator}`",
        ours,
        BUFFER,
        lambda: seconds(ImmediateAllocator(queue)),
        tuned={POOL: lambda: seconds(pyopencl_pool(queue).allocate)},
    )


def hit_rows(backend: ac.Backend, peers_queue: cl.CommandQueue) -> Iterator[Row]:
    sizes, queue = log_uniform(40, 256, 8 << 20) * 25, backend.queue
    for work, pattern, allocate in [
        ("cache hit, a region", one_at_a_time, backend.allocate),
        ("cache hit, a region, eight live", eight_live, backend.allocate),
        ("cache hit, from `pyopencl_allocator`", one_at_a_time, ac.pyopencl_allocator(backend)),
        (
            "cache hit, a region and its `cl_buffer`",
            one_at_a_time,
            lambda size: backend.allocate(size).cl_buffer(queue),
        ),
        ("regions in batches of other sizes", in_batches, backend.allocate),
    ]:
        yield compare(
            f"{work}, `{backend.allocator_name}`",
            pattern(allocate, sizes),
            BUFFER,
            pattern(ImmediateAllocator(peers_queue), sizes),
            tuned={POOL: pattern(pyopencl_pool(peers_queue).allocate, sizes)},
            operations=len(sizes),
        )


def run() -> Iterator[Row | str]:
    for allocator in ("aligned_malloc", "cl_mem"):
        with ac.open_backend("opencl", allocator) as backend:
            yield device_conditions(backend.device)
            queue = cl.CommandQueue(cl.Context([backend.device]))
            yield from hit_rows(backend, queue)
        yield first_allocations(queue, allocator)
    yield (
        "Each block is allocated and dropped untouched, among 40 sizes from 256 B to 8 MiB. "
        "A new buffer is from `ImmediateAllocator`: a plain one gets no memory until it is used."
    )
