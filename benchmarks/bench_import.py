"""Importing a camera's frame buffers again."""

import mmap
import os
from collections.abc import Iterator

import numpy as np
import pyopencl as cl

import allocator_core as ac
from harness import Row, compare, device_conditions

FRAMES = {"VGA": (480, 640, 3), "4K": (2160, 3840, 3)}
RING = 4
IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
BY_HAND = "`mmap` and `pyopencl.Buffer`"
KEPT = "a `Buffer` kept for each inode"
DMA_BUF = ac.MemorySource.DmaBuf
TOUCH = "kernel void touch(global uchar *frame) { frame[get_global_id(0) * 4096] += 1; }"


def descriptor_rows(backend: ac.Backend, name: str) -> Iterator[Row]:
    tensor = backend.tensor(FRAMES[name], np.uint8, import_flags=DMA_BUF)
    size, context, queue = tensor.info.nbytes, backend.context, backend.queue
    ring = [ac.create_memfd(size) for _ in range(RING)]
    touch = backend.kernel(TOUCH, "touch")
    raw_touch = cl.Kernel(cl.Program(context, TOUCH).build(), "touch")
    pages = (size // 4096,)

    def ours() -> None:
        for descriptor in ring:
            backend.import_memory(descriptor, DMA_BUF)

    def into_tensor() -> None:
        for descriptor in ring:
            tensor.import_memory(descriptor, DMA_BUF)

    def by_hand() -> None:
        for descriptor in ring:
            cl.Buffer(context, IN_PLACE, hostbuf=mmap.mmap(descriptor, size))

    def ours_and_kernel() -> None:
        for descriptor in ring:
            frame = backend.import_memory(descriptor, DMA_BUF)
            touch(pages, frame)
            frame.free()
            backend.finish()

    def by_hand_and_kernel() -> None:
        for descriptor in ring:
            buffer = cl.Buffer(context, IN_PLACE, hostbuf=mmap.mmap(descriptor, size))
            raw_touch(queue, pages, None, buffer).wait()

    # A descriptor's number may come to mean other memory, so a right cache goes by inode.
    kept = {
        os.fstat(each).st_ino: cl.Buffer(context, IN_PLACE, hostbuf=mmap.mmap(each, size))
        for each in ring
    }

    def look_up() -> None:
        for descriptor in ring:
            kept[os.fstat(descriptor).st_ino]

    def look_up_and_kernel() -> None:
        for descriptor in ring:
            raw_touch(queue, pages, None, kept[os.fstat(descriptor).st_ino]).wait()

    for work, mine, usual, tuned in [
        (f"re-import a {name} frame buffer", ours, by_hand, look_up),
        (f"re-import a {name} frame buffer into a tensor", into_tensor, by_hand, look_up),
        (
            f"re-import {name}, and a kernel on each page",
            ours_and_kernel,
            by_hand_and_kernel,
            look_up_and_kernel,
        ),
    ]:
        yield compare(work, mine, BY_HAND, usual, tuned={KEPT: tuned}, operations=RING)
    for descriptor in ring:
        os.close(descriptor)


def run() -> Iterator[Row | str]:
    with ac.open_backend("opencl") as backend:
        yield device_conditions(backend.device)
        yield f"The frames are a ring of {RING} memfds."
        for name in FRAMES:
            yield from descriptor_rows(backend, name)
