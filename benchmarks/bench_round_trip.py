"""The host writes a frame, a memory-bound kernel runs, and the host reads the result."""

from collections.abc import Iterator

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

import allocator_core as ac
from harness import Row, compare, pyopencl_pool

INVERT = """
kernel void invert(global const uchar16 *frame, global uchar16 *result) {
    result[get_global_id(0)] = ~frame[get_global_id(0)];
}
"""
FRAMES = {"VGA": (480, 640, 3), "1080p": (1080, 1920, 3), "4K": (2160, 3840, 3)}
TARGETS = {"VGA": 1.5, "1080p": 2.5, "4K": 4}


def round_trip(backend: ac.Backend, label: str) -> Iterator[Row]:
    shape = FRAMES[label]
    items = (int(np.prod(shape)) // 16,)
    invert = backend.kernel(INVERT, "invert")

    frame, result = backend.tensor(shape, np.uint8), backend.tensor(shape, np.uint8)

    def ours() -> None:
        with frame.map("discard") as pixels:
            pixels.fill(7)
        invert(items, frame, result)
        with result.map("r") as pixels:
            assert pixels[-1, -1, -1] == 248

    queue, pool = backend.queue, pyopencl_pool(backend.queue)
    peers_invert = cl.Kernel(cl.Program(backend.context, INVERT).build(), "invert")
    pixels = np.empty(shape, np.uint8)

    def theirs() -> None:
        pixels.fill(7)
        frame = cl_array.to_device(queue, pixels, allocator=pool)
        result = cl_array.empty_like(frame)
        peers_invert(queue, items, None, frame.data, result.data)
        assert result.get()[-1, -1, -1] == 248

    work = f"write, kernel, read: {label} RGB, {backend.allocator_name}"
    yield compare(work, ours, "`to_device`, kernel, `get`", theirs, target=TARGETS[label])
    if label == "4K":
        buffers = [tensor.region.cl_buffer(queue) for tensor in (frame, result)]
        with frame.map() as mapped:
            unguarded = mapped[:]

        def bound() -> None:
            unguarded.fill(7)
            peers_invert(queue, items, None, *buffers).wait()

        yield compare("the bound: the same write and kernel alone", bound, "the same", theirs)


def run() -> Iterator[Row]:
    for allocator in ("aligned_malloc", "memfd"):
        with ac.open_backend("opencl", allocator) as backend:
            if backend.allocate(1).zero_copy:
                for label in FRAMES:
                    yield from round_trip(backend, label)
