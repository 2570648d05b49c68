"""The time that a batch takes from a `DataLoader`, against PyTorch's own at its best settings."""

import collections
import functools
import io
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from allocator_core.interop.torch import DataLoader
from harness import Row, compare_measured

CORES = len(os.sched_getaffinity(0))
WORKERS = min(CORES, 8)
ROUNDS, ROUND_SECONDS = 5, 0.3
PREFETCH = 2
IMAGE = (3, 224, 224)


class Stored(torch.utils.data.Dataset):
    """Samples that are ready in memory, so that only the loader's own work is timed."""

    def __init__(self, shape, dtype):
        self.samples = list(torch.randint(100, (256, *shape), dtype=dtype))

    def __len__(self):
        return 1 << 30

    def __getitem__(self, index):
        return self.samples[index % 256], index % 10


class Photographs(Stored):
    """JPEGs of 500 x 375, as in ImageNet, which are decoded, cropped and scaled."""

    def __init__(self):
        random, self.samples = np.random.default_rng(0), []
        for _ in range(64):
            coarse = Image.fromarray(random.integers(0, 256, (47, 63, 3), np.uint8))
            coarse.resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
            self.samples.append(file.getvalue())

    def __getitem__(self, index):
        left, top = index % 200, index % 100
        with Image.open(io.BytesIO(self.samples[index % 64])) as image:
            pixels = np.array(image.resize(IMAGE[1:], 2, (left, top, left + 275, top + 275)))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().div(255), index % 10


def stacked_by_threads(dataset, batch_size, pin_memory) -> Iterator[list[torch.Tensor]]:
    """PyTorch recycles pinned memory by itself. Samples that need the GIL don't scale this way."""

    def collate(first):
        torch.set_num_threads(1)
        images, labels = zip(*(dataset[first + i] for i in range(batch_size)), strict=True)
        shape, dtype = (batch_size, *images[0].shape), images[0].dtype
        target = torch.empty(shape, dtype=dtype, pin_memory=pin_memory)
        return [torch.stack(images, out=target), torch.tensor(labels)]

    with ThreadPoolExecutor(WORKERS) as threads:
        coming = (threads.submit(collate, first) for first in itertools.count(0, batch_size))
        pending = collections.deque(itertools.islice(coming, PREFETCH * WORKERS))
        for future in coming:
            pending.append(future)
            yield pending.popleft().result()


def seconds_a_batch(batches: Iterable, use: Callable, ahead: int) -> Callable[[], float]:
    """Each round is timed in the steady state, where the workers have no head start.

    While a slow loader hands over the batches that it made ahead, its workers make as many again.
    """
    batches = iter(batches)

    def take(count):
        start = time.perf_counter()
        for batch in itertools.islice(batches, count):
            use(*batch)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    def one_round():
        take(2 * ahead)
        seconds = take(count)
        time.sleep(min(ahead * seconds, 0.5))  # Its workers mustn't run in the next side's round.
        return seconds

    take(2 * ahead)
    count = ahead * max(2, round(ROUND_SECONDS / take(ahead) / ahead))
    return one_round


def row(
    work, dataset, batch_size, use, pins=False, threads=False, rounds=ROUNDS, workers=WORKERS
) -> Row:
    def side(kind, workers, pin_memory):
        options = {"prefetch_factor": PREFETCH, "multiprocessing_context": "fork"}
        loader = kind(
            dataset,
            batch_size,
            num_workers=workers,
            pin_memory=pin_memory,
            **options if workers else {},
        )
        return seconds_a_batch(loader, use, PREFETCH * max(workers, 1))

    theirs, name = torch.utils.data.DataLoader, f"`DataLoader`, {workers} workers"
    ours, usual = side(DataLoader, workers, pins), side(theirs, workers, pins)
    if threads:
        stacked = stacked_by_threads(dataset, batch_size, pins)
        tuned = {
            "threads that stack into pinned memory": seconds_a_batch(
                stacked, use, PREFETCH * WORKERS
            )
        }
    elif pins:
        tuned = {f"{name}, not pinned": side(theirs, workers, False)}
    else:
        counts = {max(workers // 2, 1), CORES} - {workers}
        tuned = {f"`DataLoader`, {count} workers": side(theirs, count, False) for count in counts}
    name += ", pinned" if pins else ""
    return compare_measured(work, ours, name, usual, tuned=tuned, rounds=rounds)


def look_at(samples, labels):
    """One element of each page, as a page that nobody reads is never mapped."""
    samples.view(-1)[:: 4096 // samples.itemsize].numpy().max()


def send_to_gpu(samples, labels):
    samples.to("cuda", non_blocking=True), labels.to("cuda", non_blocking=True)


def trainer(device) -> Callable:
    layers, widths = [], (3, 32, 64, 128, 256) if device == "cuda" else (3, 8, 16, 32)
    for before, after in itertools.pairwise(widths):
        layers += [
            torch.nn.Conv2d(before, after, 3, 2),
            torch.nn.BatchNorm2d(after),
            torch.nn.ReLU(),
        ]
    layers += [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(widths[-1], 10)]
    model = torch.nn.Sequential(*layers).to(device)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)

    def step(images, labels):
        scores = model(images.to(device, non_blocking=True))
        torch.nn.functional.cross_entropy(scores, labels.to(device, non_blocking=True)).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def host_rows() -> Iterator[Row | str]:
    yield f"With PyTorch {torch.__version__}, on {CORES} cores. Images are 3 x 224 x 224."
    for dtype, name in (torch.float32, "float"), (torch.uint8, "uint8"):
        yield row(f"a batch of 64 {name} images", Stored(IMAGE, dtype), 64, look_at)
    yield row("a batch of 8 x 512 tokens", Stored((512,), torch.int64), 8, look_at)


def gpu_rows(dtype, name) -> Iterator[Row | str]:
    if not torch.cuda.is_available():
        yield "There is no CUDA device."
        return
    yield f"On {torch.cuda.get_device_name()}."
    work, dataset = f"a batch of 128 {name} images, to the GPU", Stored(IMAGE, dtype)
    yield row(work, dataset, 128, send_to_gpu, pins=True, rounds=3)
    yield row("the same", dataset, 128, send_to_gpu, pins=True, threads=True, rounds=3)


def training_rows() -> Iterator[Row]:
    on_gpu = torch.cuda.is_available()
    count, step = (64, trainer("cuda")) if on_gpu else (32, trainer("cpu"))
    work = f"a small network's training step on {count} JPEGs, on the {'GPU' if on_gpu else 'CPU'}"
    for workers in sorted({WORKERS, min(CORES, 16)}):
        yield row(work, Photographs(), count, step, pins=on_gpu, rounds=3, workers=workers)


PARTS = {
    "host": host_rows,
    "gpu_float": functools.partial(gpu_rows, torch.float32, "float"),
    "gpu_uint8": functools.partial(gpu_rows, torch.uint8, "uint8"),
    "training": training_rows,
}


def run() -> Iterator[Row | str]:
    for part in PARTS.values():
        yield from part()
