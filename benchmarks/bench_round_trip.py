"""The host writes a frame, a memory-bound kernel runs, and the host reads the result."""

import math
import os
from collections.abc import Iterator

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

import allocator_core as ac
from harness import Row, Work, compare, device_conditions, pyopencl_pool

INVERT = """
kernel void invert(global const uchar16 *frame, global uchar16 *result) {
    result[get_global_id(0)] = ~frame[get_global_id(0)];
}
"""
FRAMES = {"VGA": (480, 640, 3), "1080p": (1080, 1920, 3), "4K": (2160, 3840, 3)}
FILL, INVERTED = 7, 248


def our_trip(backend: ac.Backend, size: int) -> Work:
    invert, items = backend.kernel(INVERT, "invert"), (size // 16,)
    frame, result = backend.tensor(size, np.uint8), backend.tensor(size, np.uint8)

    def trip() -> None:
        with frame.map("discard") as pixels:
            pixels.fill(FILL)
        invert(items, frame, result)
        with result.map("r") as pixels:
            assert pixels[-1] == INVERTED

    return trip


def copying_trip(queue: cl.CommandQueue, program: cl.Program, size: int) -> Work:
    pool, invert = pyopencl_pool(queue), cl.Kernel(program, "invert")
    pixels = np.empty(size, np.uint8)

    def trip() -> None:
        pixels.fill(FILL)
        frame = cl_array.to_device(queue, pixels, allocator=pool)
        result = cl_array.empty_like(frame)
        invert(queue, (size // 16,), None, frame.data, result.data)
        assert result.get()[-1] == INVERTED

    return trip


class MappedByHand:
    """Two buffers that are kept and mapped, and a kernel whose arguments are set once."""

    def __init__(self, queue: cl.CommandQueue, program: cl.Program, size: int) -> None:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        self._queue, self._size = queue, size
        self._frame, self._result = (cl.Buffer(queue.context, flags, size) for _ in range(2))
        self._invert = cl.Kernel(program, "invert")
        self._invert.set_args(self._frame, self._result)
        self._pixels = self._map_frame(is_blocking=True)[0]

    def _map_frame(self, is_blocking: bool) -> tuple[np.ndarray, cl.Event]:
        flags = cl.map_flags.WRITE_INVALIDATE_REGION
        return cl.enqueue_map_buffer(
            self._queue, self._frame, flags, 0, self._size, np.uint8, is_blocking=is_blocking
        )

    def trip(self, polls: bool = False) -> None:
        """The next frame's map goes in with the result's, so that there is one wait."""
        queue = self._queue
        self._pixels.fill(FILL)
        self._pixels.base.release(queue)
        cl.enqueue_nd_range_kernel(queue, self._invert, (self._size // 16,), None)
        result, _ = cl.enqueue_map_buffer(
            queue, self._result, cl.map_flags.READ, 0, self._size, np.uint8, is_blocking=False
        )
        self._pixels, mapped = self._map_frame(is_blocking=not polls)
        if polls:
            queue.flush()
            while mapped.command_execution_status > cl.command_execution_status.COMPLETE:
                os.sched_yield()
        assert result[-1] == INVERTED
        result.base.release(queue)


def frame_row(backend: ac.Backend, label: str) -> Row:
    size = math.prod(FRAMES[label])
    # A context of their own, so that the backend has no queue of theirs to wait for.
    queue = cl.CommandQueue(cl.Context([backend.device]))
    program = cl.Program(queue.context, INVERT).build()
    mapped = MappedByHand(queue, program, size)
    return compare(
        f"write, kernel, read: {label} RGB, `{backend.allocator_name}`",
        our_trip(backend, size),
        "`to_device` and `get`",
        copying_trip(queue, program, size),
        tuned={
            "`enqueue_map_buffer`": mapped.trip,
            "`enqueue_map_buffer`, polling": lambda: mapped.trip(polls=True),
        },
    )


def run() -> Iterator[Row | str]:
    for allocator in ("aligned_malloc", "memfd"):
        with ac.open_backend("opencl", allocator) as backend:
            yield device_conditions(backend.device)
            if not backend.allocate(1).zero_copy:
                yield f"It doesn't share `{allocator}` memory, which was skipped."
                continue
            for label in FRAMES:
                yield frame_row(backend, label)
    yield (
        "The host fills a frame and reads one pixel of the result. `to_device` has pyopencl's "
        "pool, and the mapping peers keep their buffers and wait once a frame."
    )
