"""Each small public operation beside the same thing written by hand."""

from collections.abc import Iterator

import numpy as np
import pyopencl as cl

import allocator_core as ac
import operations
from harness import Row, compare, device_conditions

SMALL, LARGE = (37, 35), (1531, 1789)


def run() -> Iterator[Row | str]:
    with ac.open_backend("opencl") as backend:
        yield device_conditions(backend.device)
        yield "The tuned ways check nothing, and one that stays mapped needs coherent memory."
        queue = cl.CommandQueue(cl.Context([backend.device]))
        for label, shape in ("5 KB", SMALL), ("11 MB", LARGE):
            values = np.random.default_rng(0).random(shape, np.float32)
            usual, tuned = operations.by_hand(queue, values), operations.tuned(queue, values)
            for name, ours in operations.ours(backend, values).items():
                work, best = f"{name}, {label}", dict([tuned[name]])
                yield compare(work, ours, "pyopencl", usual[name], tuned=best, rounds=5)
