"""How time and memory grow when a program keeps ten times as many things, or larger ones."""

import functools
import gc
import mmap
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import allocator_core as ac
import operations
from harness import Row, compare, device_conditions, from_figures, from_samples
from mallocs import resident_bytes

COUNT = 1000
SMALL = np.ones((37, 35), np.float32)
FRAME, TEN_FRAMES = (1087, 1931), (10870, 1931)
Steps = Callable[[int], object]


def distinct_steps(backend: ac.Backend, count: int) -> dict[str, Steps]:
    """Work on `count` different things, each of which stays in use."""
    whole = backend.allocate(4096 * count)
    outside = np.frombuffer(mmap.mmap(-1, 4096 * count, flags=mmap.MAP_PRIVATE), np.uint8)
    touch = operations.touch_kernel(backend)
    info = ac.TensorInfo(1024, np.float32)

    def tile(index: int) -> ac.Tensor:
        return ac.Tensor(info, whole.subregion(4096 * index, 4096))

    def launch(index: int) -> ac.Tensor:
        tensor = tile(index)
        touch(1, tensor, tensor, 1.0)
        return tensor

    def import_beside_maps(index: int) -> object:
        return tile(index).map(), backend.import_memory(outside[4096 * index :][:4096])

    def import_a_map(index: int) -> object:
        mapping = tile(index).map()
        return mapping, backend.import_memory(mapping.array)

    steps = {
        "map a tile": lambda index: tile(index).map(),
        "launch on a tile": launch,
        "import another array": lambda index: backend.import_memory(outside[4096 * index :][:4096]),
        "map a tile and import another array": import_beside_maps,
        "map a tile and import its array": import_a_map,
    }
    same = operations.ours(backend, SMALL)
    for name in "subregion", "sub-tensor", "import an array", "import a descriptor":
        steps[name] = lambda _, work=same[name]: work()
    if backend.allocator.GetMemorySourceType() != ac.MemorySource.DmaBuf:  # a descriptor for each
        steps["tensor"] = lambda _: same["tensor"]()
    return steps


def seconds_each(backend: ac.Backend, name: str, count: int) -> float:
    """To make and keep them all, and then drop them."""
    step = distinct_steps(backend, count)[name]
    gc.collect()
    start = time.perf_counter()
    kept = [step(index) for index in range(count)]
    backend.finish()
    del kept, step
    backend.finish()
    return (time.perf_counter() - start) / count


def count_rows(backend: ac.Backend) -> Iterator[Row]:
    for name in distinct_steps(backend, 1):
        pairs = [[seconds_each(backend, name, n) for n in (10 * COUNT, COUNT)] for _ in range(3)]
        many, few = map(list, zip(*pairs, strict=True))
        yield from_samples(f"{name}, {10 * COUNT:,} kept", f"{COUNT:,}", many, few)


def repeat(work: Callable[[], object], times: int) -> None:
    for _ in range(times):
        work()


def size_rows(backend: ac.Backend) -> Iterator[Row]:
    values, target = np.ones(TEN_FRAMES, np.float32), np.empty(TEN_FRAMES, np.float32)
    usual = operations.ours(backend, np.ones(FRAME, np.float32))
    # The usual size fits in a cache and ten times that doesn't, whoever copies.
    copies = {"copy in": functools.partial(np.copyto, target, values), "copy out": values.copy}
    for name, large in operations.ours(backend, values).items():
        work = f"{name}, 84 MB"
        if name in copies:
            yield compare(work, large, "NumPy", copies[name], rounds=3)
        else:
            ten_times = functools.partial(repeat, usual[name], 10)
            yield compare(work, large, "10 times 8.4 MB", ten_times, rounds=3)


def bytes_each(side: str, name: str, shape: tuple[int, int], count: int) -> float:
    """What the process grows by for each result that it keeps. Needs a process of its own."""
    backend, values = ac.open_backend("opencl"), np.ones(shape, np.float32)
    ours = side == "ours"
    work = (
        operations.ours(backend, values) if ours else operations.by_hand(backend.queue, values)
    )[name]

    def make() -> object:
        made = work()
        if name == "tensor":  # Only written memory is resident.
            made.copy_from(values) if ours else made.set(values)
        return made

    kept = [make()]
    before = resident_bytes()
    kept += [make() for _ in range(count)]
    return (resident_bytes() - before) / count


def memory_rows() -> Iterator[Row]:
    names = "subregion", "sub-tensor", "import an array", "import a descriptor", "tensor"
    cases = [(name, SMALL.shape, 10 * COUNT) for name in names] + [("tensor", FRAME, 50)]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for name, shape, count in cases:
            ours, theirs = (
                fresh.submit(bytes_each, side, name, shape, count).result()
                for side in ("ours", "theirs")
            )
            work = f"resident memory for each of {count:,}: {name}, {shape}"
            yield from_figures(work, "pyopencl", ours, theirs)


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


def run() -> Iterator[Row | str]:
    yield "Times are for each thing. At 1x, ten times as many or ten times the bytes cost no more."
    with ac.open_backend("opencl") as backend:
        yield device_conditions(backend.device)
        yield from count_rows(backend)
        yield from size_rows(backend)
    many, few = replacing(1_000_000), replacing(1000)
    yield compare("replace a region among 1,000,000", many, "among 1,000", few, operations=10_000)
    yield from memory_rows()
