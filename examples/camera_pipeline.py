"""A camera, an OpenCL filter and a viewer as three processes, with no frame ever copied."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import allocator_core as ac

SHAPE = (1080, 1920)
FRAMES = 60
PATIENCE = 60  # seconds; a driver's first build can be slow
INVERT = """
kernel void invert(global const uchar *source, global uchar *target) {
    target[get_global_id(0)] = 255 - source[get_global_id(0)];
}
"""


def camera(raw_name):
    with (
        ac.open_backend("host", "memfd") as backend,
        ac.Channel.create(raw_name, backend, SHAPE, np.uint8) as raw,
    ):
        raw.wait_for_readers(timeout=PATIENCE)
        for number in range(FRAMES):
            frame = raw.borrow()
            with frame.map("discard") as pixels:
                pixels[:] = number
            raw.publish(frame)
        return backend.stats().copied_bytes


def invert_filter(raw_name, inverted_name):
    with (
        ac.open_backend("opencl", "memfd") as backend,
        ac.Channel.create(inverted_name, backend, SHAPE, np.uint8) as inverted,
    ):
        invert = backend.kernel(INVERT, "invert")
        # The camera starts when this joins it, so the viewer must be there first.
        inverted.wait_for_readers(timeout=PATIENCE)
        with ac.Channel.open(raw_name, backend, timeout=PATIENCE) as raw:
            for source in raw:
                target = inverted.borrow()
                invert(SHAPE[0] * SHAPE[1], source, target)
                inverted.publish(target)  # waits for the kernel
        return backend.stats().copied_bytes


def viewer(inverted_name):
    right = 0
    with (
        ac.open_backend("host") as backend,
        ac.Channel.open(inverted_name, backend, timeout=PATIENCE) as inverted,
    ):
        for frame in inverted:
            with frame.map("r") as pixels:
                right += bool((pixels == 255 - frame.number).all())
        return right, backend.stats().copied_bytes


def main():
    raw_name, inverted_name = f"raw-{os.getpid()}", f"inverted-{os.getpid()}"
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        stages = [
            processes.submit(camera, raw_name),
            processes.submit(invert_filter, raw_name, inverted_name),
        ]
        right, copied = viewer(inverted_name)
        copied += sum(stage.result() for stage in stages)
    print(f"{right} of {FRAMES} frames right, {copied} bytes copied")


if __name__ == "__main__":
    main()
