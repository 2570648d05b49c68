"""What the pool holds and costs on whole traces, among many holes, and for sparse zeros."""

import functools
import itertools
import mmap
import random
import time
from collections.abc import Iterator

import numpy as np

import mallocs
from harness import Row, compare, from_figures, pyopencl_pool
from workloads import Step, peak_live_bytes, replay, traces

POOL = "pyopencl's pool"
# It gives each large block back at once, which takes the least memory and the most time.
THRIFTY = {"glibc, mapping from 128 KiB": {"MALLOC_MMAP_THRESHOLD_": "131072"}}
TOUCHES = {"untouched": [], "its ends written": [0, -1], "three bytes written": [0, 7 << 20, -1]}


def touched_array(size: int) -> object:
    array = np.empty(size, np.uint8)
    array[:: mmap.PAGESIZE] = array[-1] = 1
    return array


def touched_region(backend: object, size: int) -> object:
    region = backend.allocate(size)
    with region.map("discard") as array:
        array[:: mmap.PAGESIZE] = array[-1] = 1
    return region


def measure_resident(is_ours: bool, steps: list[Step]) -> dict[str, float]:
    allocate = touched_array
    if is_ours:
        import allocator_core as ac

        allocate = functools.partial(touched_region, ac.open_backend("host", "aligned_malloc"))
    allocate(1)
    mallocs.forget_peak()
    before, start = mallocs.resident_bytes(), time.perf_counter()
    replay(steps, allocate)
    seconds, grown = time.perf_counter() - start, mallocs.peak_resident_bytes() - before
    return {"seconds": seconds, "ratio": grown / peak_live_bytes(steps)}


def resident_rows() -> Iterator[Row | str]:
    yield from mallocs.conditions()
    yield "On `aligned_malloc` a trace runs once, and writes to every page of every block."
    for name, steps in traces():
        samples = mallocs.sample(measure_resident, steps, rounds=3, more_peers=THRIFTY)
        yield mallocs.row(f"{name}: peak resident over peak live", samples, "ratio", "x")
        yield mallocs.row(f"{name}: the time of that run", samples, "seconds")


def device_rows() -> Iterator[Row | str]:
    import allocator_core as ac

    for name, steps in traces():
        with ac.open_backend("opencl", "cl_mem") as backend:
            pools = {POOL: pyopencl_pool(backend.queue)} | {
                f"that pool with `leading_bits_in_bin_id={bits}`": pyopencl_pool(
                    backend.queue, leading_bits_in_bin_id=bits
                )
                for bits in (1, 2)
            }
            ours = functools.partial(replay, steps, backend.allocate)
            replays = {n: functools.partial(replay, steps, p.allocate) for n, p in pools.items()}
            work = f"{name}: warm replay on `cl_mem`"
            yield compare(work, ours, POOL, replays.pop(POOL), tuned=replays)
            # pyopencl's never gives anything back, so what it manages at the end is its peak.
            live = peak_live_bytes(steps)
            held = {peer: pool.managed_bytes / live for peer, pool in pools.items()}
            work = f"{name}: peak reserved over peak live on `cl_mem`"
            reserved = backend.stats().peak_reserved_bytes / live
            yield from_figures(work, POOL, reserved, held.pop(POOL), tuned=held, unit="x")


def measure_holes(is_ours: bool, count: int) -> dict[str, float]:
    rng = random.Random(0)
    with mallocs.numpy_allocator(is_ours):
        rows = [np.ones(rng.randrange(1, 600)) for _ in range(count)]
        del rows[::2]
        start = time.perf_counter()
        rows += [np.ones(rng.randrange(600, 900)) for _ in range(count // 4)]
        return {"seconds": time.perf_counter() - start}


def hole_rows() -> Iterator[Row | str]:
    for count in (20_000, 200_000):
        work = f"a quarter as many larger arrays, after dropping every other of {count:,}"
        yield mallocs.row(work, mallocs.sample(measure_holes, count, rounds=3), "seconds")


def measure_zeros(is_ours: bool) -> dict[str, float]:
    figures = {}
    with mallocs.numpy_allocator(is_ours):
        for mebibytes, (name, touched) in itertools.product((15, 256), TOUCHES.items()):
            touched_array(mebibytes << 20)
            start, count = time.perf_counter(), 0
            # By the clock, as a peer that clears the block takes a thousand times as long.
            while (seconds := time.perf_counter() - start) < 0.1:
                np.zeros(mebibytes << 20, np.uint8)[touched] = 1
                count += 1
            figures[f"`np.zeros` of {mebibytes} MiB, {name}"] = seconds / count
    return figures


def zeros_rows() -> Iterator[Row | str]:
    samples = mallocs.sample(measure_zeros, rounds=3)
    for work in samples[mallocs.OURS][0]:
        yield mallocs.row(work, samples, work)


PARTS = {"resident": resident_rows, "device": device_rows, "holes": hole_rows, "zeros": zeros_rows}


def run() -> Iterator[Row | str]:
    for part in PARTS.values():
        yield from part()
