"""Importing a camera's frame buffers again, and making a tensor."""

import ctypes
import mmap
import os
from collections.abc import Iterator

import numpy as np
import pyopencl as cl
import pyopencl.array

import allocator_core as ac
from harness import Row, compare, pyopencl_pool

FRAMES = {"VGA": (480, 640, 3), "1080p": (1080, 1920, 3), "4K": (2160, 3840, 3)}
RING = 4
IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
BY_HAND = "mmap and pyopencl.Buffer"
MALLOC, DMA_BUF = ac.MemorySource.Malloc, ac.MemorySource.DmaBuf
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

    def by_hand_and_kernel() -> None:
        for descriptor in ring:
            buffer = cl.Buffer(context, IN_PLACE, hostbuf=mmap.mmap(descriptor, size))
            raw_touch(queue, pages, None, buffer).wait()

    for work, mine, theirs in [
        (f"re-import a {name} frame buffer", ours, by_hand),
        (f"re-import a {name} frame buffer into a tensor", into_tensor, by_hand),
        (f"re-import {name}, and a kernel on each page", ours_and_kernel, by_hand_and_kernel),
    ]:
        yield compare(work, mine, BY_HAND, theirs, target=2, operations=RING)
    for descriptor in ring:
        os.close(descriptor)


def array_row(backend: ac.Backend) -> Row:
    frame, context = np.frombuffer(mmap.mmap(-1, 1080 * 1920 * 3), np.uint8), backend.context
    return compare(
        "re-import an aligned 1080p array",
        lambda: backend.import_memory(frame),
        "pyopencl.Buffer, unchecked",
        lambda: cl.Buffer(context, IN_PLACE, hostbuf=frame),
    )


def address_row(backend: ac.Backend) -> Row:
    frame, context = np.frombuffer(mmap.mmap(-1, 1080 * 1920 * 3), np.uint8), backend.context
    address, size, raw_bytes = frame.ctypes.data, frame.size, ctypes.c_char * frame.size
    return compare(
        "re-import a 1080p frame by address",
        lambda: backend.import_memory(address, MALLOC, size=size),
        "pyopencl.Buffer, unchecked",
        lambda: cl.Buffer(context, IN_PLACE, hostbuf=raw_bytes.from_address(address)),
    )


def subtensor_row(backend: ac.Backend) -> Row:
    image = backend.tensor((1080, 1920), np.float32)
    buffer = cl.Buffer(backend.context, cl.mem_flags.READ_WRITE, image.info.nbytes)
    return compare(
        "cut a tile from a tensor",
        lambda: image.subtensor((64, 64), (128, 256)),
        "get_sub_region",
        lambda: buffer.get_sub_region(4 * (128 * 1920 + 256), 4 * (63 * 1920 + 64)),
    )


def tensor_row(backend: ac.Backend, shape: tuple[int, ...]) -> Row:
    queue = backend.queue
    pool = pyopencl_pool(queue)
    return compare(
        f"make and drop a float32 tensor of {shape}",
        lambda: backend.tensor(shape, np.float32),
        "pyopencl.array.empty, pooled",
        lambda: cl.array.empty(queue, shape, np.float32, allocator=pool),
        target=5,
    )


def run() -> Iterator[Row]:
    with ac.open_backend("opencl") as backend:
        for name in FRAMES:
            yield from descriptor_rows(backend, name)
        yield array_row(backend)
        yield address_row(backend)
        yield subtensor_row(backend)
        for shape in (16,), (1080, 1920), (1, 224, 224, 3):
            yield tensor_row(backend, shape)
