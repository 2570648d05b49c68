"""What the pool holds and costs on whole traces, and as the number of regions grows."""

import functools
import random
from collections.abc import Callable, Iterator

import allocator_core as ac
from harness import Row, compare, pyopencl_pool
from workloads import Step, replay, traces

PEER = "pyopencl's pool"


def peers_peak(steps: list[Step], queue: object) -> int:
    pool = pyopencl_pool(queue)
    replay(steps, pool.allocate)
    # It never gives anything back, so what it manages at the end is its peak.
    return pool.managed_bytes


def trace_rows(name: str, steps: list[Step], recorded: bool) -> Iterator[Row]:
    with ac.open_backend("opencl", "cl_mem") as backend:
        ours = functools.partial(replay, steps, backend.allocate)
        ours()
        cold = backend.stats().upstream_allocations
        theirs = functools.partial(replay, steps, pyopencl_pool(backend.queue).allocate)
        yield compare(f"{name}: warm replay on cl_mem", ours, PEER, theirs, target=1)
        stats = backend.stats()
        warm = stats.upstream_allocations - cold
        held, peer = stats.peak_reserved_bytes, peers_peak(steps, backend.queue)
        most = 1.3 if recorded else 1.5
        yield Row(
            f"{name}: peak reserved over peak live, at most {most} "
            f"({cold} plugin calls cold, {warm} in all warm replays)",
            PEER,
            round(held / stats.peak_bytes, 2),
            round(peer / stats.peak_bytes, 2),
            peer / held,
            target=peer / (most * stats.peak_bytes),
            unit="x",
        )


def replacing(count: int) -> Callable[[], None]:
    """Keeps `count` regions live, and replaces a thousand of them by others of new sizes."""
    rng = random.Random(count)
    backend = ac.open_backend("host")
    live = [backend.allocate(rng.randint(1, 2000)) for _ in range(count)]
    slots = rng.sample(range(count), 1000)
    rounds = [[(slot, rng.randint(1, 2000)) for slot in slots] for _ in range(10)]

    def work() -> None:
        for replacements in rounds:
            for slot, size in replacements:
                live[slot] = backend.allocate(size)

    return work


def run() -> Iterator[Row]:
    for trace in traces():
        yield from trace_rows(*trace)
    yield compare(
        "replace a region among 1,000,000 live",
        replacing(1_000_000),
        "among 1,000",
        replacing(1000),
        operations=10_000,
    )
