"""Streams frames through a kernel. On a discrete GPU, uploads, kernels and downloads overlap.

Each frame in flight has its own pair of tensors. Nothing waits until a result is taken, so the
device downloads one frame while it works on the next and uploads the one after.
"""

import collections
import itertools
import time

import numpy as np

import allocator_core as ac

SHAPE = (1080, 1920, 3)
IN_FLIGHT = 3
FRAMES = 60
SOURCE = """
kernel void invert(global const uchar4 *frame, global uchar4 *result) {
    size_t index = get_global_id(0);
    result[index] = ~frame[index];
}
"""


def stream(backend, capture, count):
    """Yield the mapped result of each frame, which `capture(number, pixels)` writes in place."""
    invert = backend.kernel(SOURCE, "invert")
    slots = [[backend.tensor(SHAPE, np.uint8) for _ in range(2)] for _ in range(IN_FLIGHT)]
    in_flight = collections.deque()
    for number, (frame, result) in zip(range(count), itertools.cycle(slots)):
        with frame.map("discard") as pixels:  # downloads nothing
            capture(number, pixels)
        invert(frame.info.nbytes // 4, frame, result)  # starts the upload, and the kernel after it
        in_flight.append(result.map("r", blocking=False))  # the download follows the kernel
        if len(in_flight) == IN_FLIGHT:
            yield in_flight.popleft()
    yield from in_flight


def grey_frame(number, pixels):
    pixels[:] = number % 256


def main():
    with ac.open_backend("opencl") as backend:
        started = time.perf_counter()
        for number, result in enumerate(stream(backend, grey_frame, FRAMES)):
            with result as pixels:  # waits for this frame alone
                assert pixels[0, 0, 0] == pixels[-1, -1, -1] == 255 - number % 256
        seconds = time.perf_counter() - started
        print(f"{FRAMES} frames in {seconds:.2f} s on {backend.device.name}, set-up included")
        print(f"{backend.stats().copied_bytes // FRAMES} bytes copied per frame")


if __name__ == "__main__":
    main()
