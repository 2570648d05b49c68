"""Handing a tensor's memory to NumPy and PyTorch."""

import mmap
import os
from collections.abc import Iterator

import numpy as np
import pyopencl as cl

import allocator_core as ac
from harness import Row, compare, device_conditions

SHAPES = {"VGA": (480, 640, 3), "4K": (2160, 3840, 3)}


def numpy_rows(backend: ac.Backend, name: str) -> Iterator[Row]:
    shape, queue = SHAPES[name], backend.queue
    tensor = backend.tensor(shape, np.uint8)
    tensor.copy_from(np.ones(shape, np.uint8))
    buffer = cl.Buffer(backend.context, cl.mem_flags.ALLOC_HOST_PTR, tensor.nbytes)
    kept = np.ones(shape, np.uint8)
    cl.enqueue_copy(queue, buffer, kept)
    flags = cl.map_flags.READ | cl.map_flags.WRITE

    def mapped() -> None:
        cl.enqueue_map_buffer(queue, buffer, flags, 0, shape, np.uint8)[0].base.release(queue)

    for work, ours in [
        ("`np.asarray`", lambda: np.asarray(tensor)),
        ("`np.from_dlpack`", lambda: np.from_dlpack(tensor)),
        ("a slice, and `np.asarray`,", lambda: np.asarray(tensor[8:])),
    ]:
        yield compare(
            f"{work} of a {name} tensor",
            ours,
            "`enqueue_copy`",
            lambda: cl.enqueue_copy(queue, kept, buffer),
            tuned={"`enqueue_map_buffer`": mapped},
        )


def pytorch_row(backend: ac.Backend, name: str) -> Row:
    """Each side gives PyTorch a read-only frame that is safe to write to, and it reads a row."""
    import torch

    shape, size = SHAPES[name], int(np.prod(SHAPES[name]))
    descriptor = ac.create_memfd(size, np.ones(size, np.uint8).data)
    read_only = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    region = backend.import_memory(read_only, ac.MemorySource.DmaBuf)
    frame = ac.Tensor(ac.TensorInfo(shape, np.uint8), region)
    shared = np.frombuffer(mmap.mmap(read_only, size, prot=mmap.PROT_READ), np.uint8).reshape(shape)

    def by_hand() -> None:
        pages = mmap.mmap(read_only, size, access=mmap.ACCESS_COPY)
        torch.frombuffer(pages, dtype=torch.uint8).view(shape)[0].max()

    row = compare(
        f"a read-only {name} frame to PyTorch, which reads one row",
        lambda: torch.from_dlpack(frame)[0].max(),
        "`from_numpy` of a copy",
        lambda: torch.from_numpy(shared.copy())[0].max(),
        tuned={"a private `mmap`": by_hand},
    )
    os.close(read_only)
    os.close(descriptor)
    return row


def run() -> Iterator[Row | str]:
    with ac.open_backend("opencl") as backend:
        yield device_conditions(backend.device)
        for name in SHAPES:
            yield from numpy_rows(backend, name)
    with ac.open_backend("host") as backend:
        for name in SHAPES:
            yield pytorch_row(backend, name)
