"""Each small public operation on an array of floats: ours, and two ways in pyopencl.

Each side gives a callable for each name. It returns what it made, so that a caller can keep it.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

import allocator_core as ac
from harness import pyopencl_pool

IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
MALLOC, DMA_BUF = ac.MemorySource.Malloc, ac.MemorySource.DmaBuf
TOUCH = "kernel void touch(global const float *a, global float *b, float k) { b[0] = a[0] * k; }"
TOUCH_IN_GLSL = """#version 310 es
layout(local_size_x = 1) in;
layout(std430, binding = 0) readonly buffer A { float a[]; };
layout(std430, binding = 1) buffer B { float b[]; };
uniform float k;
void main() { b[0] = a[0] * k; }
"""


def touch_in_numpy(_size: object, a: np.ndarray, b: np.ndarray, k: float) -> None:
    b[0] = a[0] * k


def touch_kernel(backend: ac.Backend) -> Callable[..., None]:
    sources = {"opencl": (TOUCH, "touch"), "gles": (TOUCH_IN_GLSL, "main")}
    return backend.kernel(*sources.get(backend.name, (touch_in_numpy, "touch")))


class Outside:
    """A frame that someone else made, as an array, an address and a descriptor."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.array = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self.address = self.array.ctypes.data
        self.descriptor = ac.create_memfd(size)
        weakref.finalize(self, os.close, self.descriptor)


def ours(backend: ac.Backend, values: np.ndarray) -> dict[str, Callable[[], object]]:
    shape, size = values.shape, values.nbytes
    tensor = backend.tensor(shape, np.float32)
    region, frame = tensor.region, Outside(size)

    def map_and_unmap() -> None:
        with tensor.map():
            pass

    return {
        "allocate": lambda: backend.allocate(size),
        "tensor": lambda: backend.tensor(shape, np.float32),
        "subregion": lambda: region.subregion(1024, 2048),
        "sub-tensor": lambda: tensor.subtensor((8, 8), (3, 2)),
        "import an array": lambda: backend.import_memory(frame.array),
        "import an address": lambda: backend.import_memory(frame.address, MALLOC, size=size),
        "import a descriptor": lambda: backend.import_memory(frame.descriptor, DMA_BUF),
        "map, unmap": map_and_unmap,
        "copy in": lambda: tensor.copy_from(values),
        "copy out": tensor.numpy,
    }


def by_hand(queue: cl.CommandQueue, values: np.ndarray) -> dict[str, Callable[[], object]]:
    shape, size, context = values.shape, values.nbytes, queue.context
    array, frame = cl_array.to_device(queue, values), Outside(size)
    buffer, raw_bytes = array.data, ctypes.c_char * size
    both_ways = cl.map_flags.READ | cl.map_flags.WRITE

    def map_and_unmap() -> None:
        mapped, _ = cl.enqueue_map_buffer(queue, buffer, both_ways, 0, shape, np.float32)
        mapped.base.release(queue)

    def copy_out() -> np.ndarray:
        result = np.empty_like(values)
        cl.enqueue_copy(queue, result, buffer)
        return result

    return {
        "allocate": lambda: cl.Buffer(context, cl.mem_flags.READ_WRITE, size),
        "tensor": lambda: cl_array.empty(queue, shape, np.float32),
        "subregion": lambda: buffer.get_sub_region(1024, 2048),
        "sub-tensor": lambda: array[3:11, 2:10],
        "import an array": lambda: cl.Buffer(context, IN_PLACE, hostbuf=frame.array),
        "import an address": lambda: cl.Buffer(
            context, IN_PLACE, hostbuf=raw_bytes.from_address(frame.address)
        ),
        "import a descriptor": lambda: cl.Buffer(
            context, IN_PLACE, hostbuf=mmap.mmap(frame.descriptor, size)
        ),
        "map, unmap": map_and_unmap,
        "copy in": lambda: cl.enqueue_copy(queue, buffer, values),
        "copy out": copy_out,
    }


def tuned(
    queue: cl.CommandQueue, values: np.ndarray
) -> dict[str, tuple[str, Callable[[], object]]]:
    """The same with whatever can be made once and kept, each with a name for the way."""
    pool, shape, size, context = pyopencl_pool(queue), values.shape, values.nbytes, queue.context
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
    frame, both_ways = Outside(size), cl.map_flags.READ | cl.map_flags.WRITE
    mapped, _ = cl.enqueue_map_buffer(queue, buffer, both_ways, 0, shape, np.float32)
    kept_copy, imported = np.empty_like(values), cl.Buffer(context, IN_PLACE, hostbuf=frame.array)
    inode = os.fstat(frame.descriptor).st_ino
    kept = dict.fromkeys([(1024, 2048), id(frame.array), frame.address, inode], imported)
    looked_up, left_mapped = "a `Buffer` from a dict", "a buffer that stays mapped"
    return {
        "allocate": ("its pool", lambda: pool.allocate(size)),
        "tensor": ("its pool", lambda: cl_array.empty(queue, shape, np.float32, allocator=pool)),
        "subregion": (looked_up, lambda: kept[1024, 2048]),
        "sub-tensor": ("`get_sub_region`", lambda: buffer.get_sub_region(1024, 2048)),
        "import an array": (looked_up, lambda: kept[id(frame.array)]),
        "import an address": (looked_up, lambda: kept[frame.address]),
        "import a descriptor": (looked_up, lambda: kept[os.fstat(frame.descriptor).st_ino]),
        "map, unmap": (f"`finish`, and {left_mapped}", queue.finish),
        "copy in": (left_mapped, lambda: np.copyto(mapped, values)),
        "copy out": (f"{left_mapped}, into a kept array", lambda: np.copyto(kept_copy, mapped)),
    }
