"""Unchanged NumPy code under `use_for_numpy`."""

import functools
import statistics
import timeit
from collections.abc import Iterator

import numpy as np

import mallocs
from harness import Row, timer

ROUNDS = 3
EXPRESSIONS = {
    "a stencil on 2 MiB": (
        512,
        "(x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) * 0.25 - x[1:-1, 1:-1] * 0.5",
    ),
    "a polynomial on 3.7 MiB": (700, "x * x * 3 + x * 2 - (x + 1) * (x - 1)"),
}
COUNTS = {"800 B": 100, "78 KiB": 10_000, "15 MiB": 2_000_000, "64 MiB": 8 << 20}
MIXED = {
    "1,000 sizes up to 8 KiB, in turn": "for k in range(1000): x[:k] * 2",
    "`np.empty`, 1,000 sizes up to 800 KB": "for k in range(1000): np.empty(k * 617 % 1000 * 100)",
    "10,000 live arrays of 800 B": "[x[:100] * 2 for _ in range(10_000)]",
    "100 live arrays up to 800 KB, replaced at random": "for at, k in steps: live[at] = x[:k] * 2",
}


def measure_expression(is_ours: bool, work: str) -> dict[str, float]:
    side, code = EXPRESSIONS[work]
    with mallocs.numpy_allocator(is_ours):
        names = {"x": np.ones((side, side))}
        fresh = statistics.median(timeit.repeat(code, globals=names, number=1, repeat=20))
        np.ones(2 << 20)
        later = statistics.median(timeit.repeat(code, globals=names, number=1, repeat=20))
    return {"in a fresh process": fresh, "once a 16 MiB array has been freed": later}


def seconds_of(code: str, count: int, calls: int = 1, **names: object) -> float:
    statement = timeit.Timer(code, globals={"np": np, "n": count, "x": np.ones(count), **names})
    one_round = timer(functools.partial(statement.timeit, calls), calls)
    return min(one_round(), one_round())


def measure_sizes(is_ours: bool) -> dict[str, float]:
    random = np.random.default_rng(0)
    places, sizes = random.integers(100, size=2000), 100_000 * 0.001 ** random.random(2000)
    steps = list(zip(places.tolist(), sizes.astype(int).tolist(), strict=True))
    figures = {}
    with mallocs.numpy_allocator(is_ours):
        for size, count in COUNTS.items():
            for code in "x * 2 + x", "np.empty(n)", "np.zeros(n)":
                figures[f"`{code}`, {size}"] = seconds_of(code, count, max(1, 200_000 // count))
        for work, code in MIXED.items():
            figures[work] = seconds_of(code, 100_000, steps=steps, live={})
    return figures


def expression_rows() -> Iterator[Row | str]:
    yield from mallocs.conditions()
    for work in EXPRESSIONS:
        samples = mallocs.sample(measure_expression, work, rounds=ROUNDS)
        for when in samples[mallocs.OURS][0]:
            yield mallocs.row(f"{work}, {when}", samples, when)


def size_rows() -> Iterator[Row | str]:
    yield from mallocs.conditions()
    samples = mallocs.sample(measure_sizes, rounds=ROUNDS)
    for work in samples[mallocs.OURS][0]:
        yield mallocs.row(work, samples, work)


PARTS = {"expressions": expression_rows, "sizes": size_rows}


def run() -> Iterator[Row | str]:
    for part in PARTS.values():
        yield from part()
