"""Whole programs on libraries that take pyopencl's `allocator=`, on inputs of varying size.

Each side runs in a process of its own, and only ours imports this package.
"""

import contextlib
import functools
import math
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

import mallocs
from harness import Row, device_conditions, from_samples, pyopencl_pool

ROUNDS = 3
OURS, POOL, EMPTIED = "ours", "pyopencl's pool", "that pool, emptied after each input"

Solve = Callable[[int], float]


def diffusion(queue: cl.CommandQueue, allocator: Any) -> Solve:
    """Edge-preserving smoothing of an image. loopy allocates each step's fluxes and result."""
    import loopy as lp

    def build(statements: str, outputs: str) -> Any:
        arrays = lp.GlobalArg(f"u, {outputs}", np.float32, shape="n, n")
        kernel = lp.make_kernel(
            "{[i, j]: 0 <= i, j < n}", statements, [arrays, ...], lang_version=(2018, 2)
        )
        kernel = lp.split_iname(kernel, "j", 64, outer_tag="g.0", inner_tag="l.0")
        return lp.tag_inames(kernel, {"i": "g.1"}).executor(queue.context)

    fluxes = build(
        """
        <> down = u[(i + 1) % n, j] - u[i, j]
        <> right = u[i, (j + 1) % n] - u[i, j]
        south[i, j] = down / (1 + down * down)
        east[i, j] = right / (1 + right * right)
        """,
        "south, east",
    )
    update = build(
        """
        <> gain = south[i, j] - south[(i + n - 1) % n, j] + east[i, j] - east[i, (j + n - 1) % n]
        result[i, j] = u[i, j] + gain / 5
        """,
        "south, east, result",
    )

    def solve(pixels: int) -> float:
        side = math.isqrt(pixels)
        image = np.random.default_rng(0).random((side, side), np.float32)
        u = cl_array.to_device(queue, image, allocator=allocator)
        for _ in range(4):
            _, (south, east) = fluxes(queue, u=u, allocator=allocator)
            _, (u,) = update(queue, u=u, south=south, east=east, allocator=allocator)
        return float(u.get(ary=image)[::16, ::16].std())

    return solve


def octree(queue: cl.CommandQueue, allocator: Any) -> Solve:
    """boxtree sorts a cloud of points into an octree."""
    from boxtree import TreeBuilder

    build = TreeBuilder(queue.context)

    def solve(points: int) -> float:
        random, cloud = np.random.default_rng(0), np.empty(3, object)
        for axis in range(3):
            cloud[axis] = cl_array.to_device(queue, random.normal(size=points), allocator=allocator)
        tree, _ = build(queue, cloud, max_particles_in_box=30, allocator=allocator)
        return float(tree.nboxes)

    return solve


# The work, the program, and how many inputs it gets, between which sizes.
PROGRAMS = {
    "loopy": ("loopy, smoothing 40 images of 0.3 to 8 megapixels", diffusion, 40, 3e5, 8e6),
    "boxtree": ("boxtree, octrees of 16 clouds of 50,000 to 1,000,000", octree, 16, 5e4, 1e6),
}


def measure(library: str, side: str, device_name: str) -> dict[str, float]:
    warnings.simplefilter("ignore")
    if side == OURS:
        import allocator_core as ac

        backend = ac.open_backend("opencl", device=device_name)
        queue, allocator = backend.queue, ac.pyopencl_allocator(backend)
    else:
        devices = [each for platform in cl.get_platforms() for each in platform.get_devices()]
        queue = cl.CommandQueue(cl.Context([next(d for d in devices if d.name == device_name)]))
        allocator = pyopencl_pool(queue)
    _, program, count, low, high = PROGRAMS[library]
    solve = program(queue, allocator)
    solve(int(low))
    start, result = time.perf_counter(), 0.0
    for size in low * (high / low) ** np.random.default_rng(1).random(count):
        result += solve(int(size))
        if side == EMPTIED:
            allocator.free_held()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak": mallocs.peak_resident_bytes(), "result": result}


def in_new_process(*arguments: str) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def program_rows(library: str) -> Iterator[Row | str]:
    from allocator_core.backends.opencl import devices, driver

    device, link = devices.choose_device(), driver.driver_link()
    yield device_conditions(device)
    yield "The kernels come from the driver's cache. The peak is the whole process's, on the host."
    with driver.visible(link.resolve()) if link.exists() else contextlib.nullcontext():
        in_new_process(library, OURS, device.name)  # Compiling would count toward time and peak.
        rounds = [
            {side: in_new_process(library, side, device.name) for side in (OURS, POOL, EMPTIED)}
            for _ in range(ROUNDS)
        ]
    results = [figures["result"] for each in rounds for figures in each.values()]
    assert math.isclose(min(results), max(results), rel_tol=1e-5), results
    for label, figure, unit in ("time", "seconds", "s"), ("peak memory", "peak", "B"):
        ours, pool, emptied = ([each[side][figure] for each in rounds] for side in rounds[0])
        work = f"{PROGRAMS[library][0]}: {label}"
        yield from_samples(work, POOL, ours, pool, tuned={EMPTIED: emptied}, unit=unit)


PARTS = {library: functools.partial(program_rows, library) for library in PROGRAMS}


def run() -> Iterator[Row | str]:
    for part in PARTS.values():
        yield from part()
