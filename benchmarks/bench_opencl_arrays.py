"""Unchanged `pyopencl.array` code on `pyopencl_allocator`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl.array as cl_array

import allocator_core as ac
from allocator_core.errors import format_bytes
from harness import Row, Work, compare, device_conditions, from_figures, pyopencl_pool

STEPS = 10
POOL = "pyopencl's pool"
FINE_POOL = "that pool with 256 bins to an octave"


def loop(queue: Any, allocator: Any, count: int) -> Work:
    a = cl_array.to_device(queue, np.ones(count, np.float32), allocator=allocator)

    def steps() -> Any:
        x = a
        for _ in range(STEPS):
            x = x * 0.5 + a
        queue.finish()
        return x

    assert (steps().get() == 2 - 0.5**STEPS).all()
    return steps


def loop_rows(backend: ac.Backend, count: int) -> Iterator[Row]:
    queue = backend.queue
    pool, fine = pyopencl_pool(queue), pyopencl_pool(queue, leading_bits_in_bin_id=8)
    work = f"`x = x * 0.5 + a`, {format_bytes(count * 4)}, `{backend.allocator_name}`"
    ours, pooled = loop(queue, ac.pyopencl_allocator(backend), count), loop(queue, pool, count)
    usual = loop(queue, None, count)
    yield compare(work, ours, "no pool", usual, tuned={POOL: pooled}, operations=STEPS)
    loop(queue, fine, count)
    held, tuned = backend.stats().peak_reserved_bytes, {FINE_POOL: fine.managed_bytes}
    yield from_figures(f"{work}: memory held", POOL, held, pool.managed_bytes, tuned=tuned)


def run() -> Iterator[Row | str]:
    for allocator in ("aligned_malloc", "cl_mem"):
        for count in (10_000, 100_000, 1 << 20):
            with ac.open_backend("opencl", allocator) as backend:
                yield device_conditions(backend.device)
                yield from loop_rows(backend, count)
    yield f"The queue is finished after every {STEPS} steps."
