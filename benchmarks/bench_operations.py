"""Each small public operation beside the same thing written by hand.

The target is to be no slower by more than 10% or 2 µs, whichever is more.
"""

from collections.abc import Iterator

import numpy as np
import pyopencl as cl

import allocator_core as ac
import operations
from harness import Row, compare, with_allowance

SHAPES = {"5 KB": (37, 35), "11 MB": (1531, 1789)}
LAUNCHES = 100


def launch_row(backend: ac.Backend, queue: cl.CommandQueue, size: int, work: str) -> Row:
    a, b = (backend.tensor(size // 4, np.float32) for _ in range(2))
    touch = operations.touch_kernel(backend)
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size) for _ in range(2)]
    kernel = cl.Kernel(cl.Program(queue.context, operations.TOUCH).build(), "touch")
    kernel.set_scalar_arg_dtypes([None, None, np.float32])
    a.copy_from(np.ones(size // 4, np.float32))

    def ours() -> None:
        for _ in range(LAUNCHES):
            touch(1, a, b, 2.0)
        backend.finish()

    def theirs() -> None:
        for _ in range(LAUNCHES):
            kernel(queue, (1,), None, *buffers, 2.0)
        queue.finish()

    row = compare(work, ours, "pyopencl", theirs, operations=LAUNCHES)
    assert b.numpy()[0] == 2
    return row


def run() -> Iterator[Row]:
    queue = ac.open_backend("opencl").queue
    for backend in operations.usable_backends():
        for label, shape in SHAPES.items():
            values = np.random.default_rng(0).random(shape, np.float32)
            by_hand = operations.by_hand(queue, values)
            where = f"{label}, {backend.name}, {backend.allocator_name}"
            for name, ours in operations.ours(backend, values).items():
                peer = "a Queue" if name.startswith("send") else "pyopencl"
                row = compare(f"{name}, {where}", ours, peer, by_hand[name], rounds=5)
                yield with_allowance(row)
            if backend.name != "gles":
                yield with_allowance(launch_row(backend, queue, values.nbytes, f"launch, {where}"))
