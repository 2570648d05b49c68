"""Allocation traces: generated ones, and any in `$ALLOCATOR_CORE_BENCH_DATA/traces/`."""

import csv
import itertools
import os
import random
from collections.abc import Iterator
from pathlib import Path

Step = tuple[int, int]
"""A slot and the size to allocate into it, or 0 to free it."""


class _Recorder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.slots = 0

    def allocate(self, size: float) -> int:
        self.steps.append((self.slots, max(4, int(size))))
        self.slots += 1
        return self.slots - 1

    def free(self, *slots: int) -> None:
        self.steps += [(slot, 0) for slot in slots]


def decoding(seed: int) -> list[Step]:
    """A language model whose per-layer cache and temporaries grow with every token."""
    rng, trace = random.Random(seed), _Recorder()
    width, layers = rng.choice([512, 1024, 2048]) * 4, rng.randint(6, 24)
    for _ in range(3):
        caches = [trace.allocate(4) for _ in range(2 * layers)]
        prompt = rng.randint(50, 500)
        for length in range(prompt, prompt + 12):
            rows = length if length == prompt else 1
            hidden = trace.allocate(rows * width)
            for index, old in enumerate(caches):
                projected = trace.allocate(rows * width * 3)
                caches[index] = trace.allocate(length * width)
                scores = trace.allocate(rows * length * 48)
                result = trace.allocate(rows * width)
                trace.free(old, projected, scores, hidden)
                hidden = result
            trace.free(trace.allocate(rows * 30000 * 4), hidden)
        trace.free(*caches)
    return trace.steps


def training(seed: int) -> list[Step]:
    """A convolutional network that keeps its activations, on a new image size at every step."""
    rng, trace = random.Random(seed), _Recorder()
    channels = [32 << (layer // 4) for layer in range(rng.choice([12, 16]))]
    gradients: list[int] = []
    for _ in range(25):
        pixels = rng.randint(64, 200) ** 2 * 8
        sizes = [pixels * c * 4 >> (2 * (layer // 4) + 2) for layer, c in enumerate(channels)]
        kept = []
        for size, count in zip(sizes, channels, strict=True):
            workspace = trace.allocate(size * rng.choice([0.5, 1, 2.25]))
            kept.append((trace.allocate(size), trace.allocate(size), trace.allocate(count * 8)))
            trace.free(workspace)
        trace.free(*gradients)
        gradients, flowing = [], trace.allocate(sizes[-1])
        for size, count in zip(sizes[::-1], channels[::-1], strict=True):
            earlier = trace.allocate(size)
            gradients.append(trace.allocate(count * count * 36))
            trace.free(flowing, *kept.pop())
            flowing = earlier
        trace.free(flowing)
    trace.free(*gradients)
    return trace.steps


def churn(seed: int) -> list[Step]:
    """Unrelated sizes from 256 B to 4 MiB, freed in random order."""
    rng, trace = random.Random(seed), _Recorder()
    live: list[int] = []
    for _ in range(6000):
        live.append(trace.allocate(2 ** rng.uniform(8, 22)))
        if len(live) > 300:
            trace.free(live.pop(rng.randrange(len(live))))
    trace.free(*live)
    return trace.steps


def recorded(path: Path) -> list[Step]:
    events = []
    with path.open(newline="") as lines:
        for slot, row in enumerate(csv.DictReader(lines)):
            events += [
                (int(row["lower"]), 1, slot, int(row["size"])),
                (int(row["upper"]), 0, slot, 0),
            ]
    return [(slot, size) for _, _, slot, size in sorted(events)]


def traces() -> Iterator[tuple[str, list[Step]]]:
    """Each trace's name and its steps, less a GPU's: a peer can hold nine times what is live."""
    if folder := os.environ.get("ALLOCATOR_CORE_BENCH_DATA"):
        for path in sorted(Path(folder, "traces").glob("*.csv")):
            if peak_live_bytes(steps := recorded(path)) <= 2 << 30:
                yield path.stem, steps
    for generate in (decoding, training, churn):
        yield f"generated {generate.__name__}", generate(2027)


def replay(steps: list[Step], allocate: object) -> None:
    slots = [None] * len(steps)
    for slot, size in steps:
        slots[slot] = allocate(size) if size else None


def peak_live_bytes(steps: list[Step]) -> int:
    sizes = {slot: size for slot, size in steps if size}
    return max(itertools.accumulate(size or -sizes.get(slot, 0) for slot, size in steps))
