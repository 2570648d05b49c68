"""The values from Arm NN's own tests of custom allocators and import, as checks on any backend."""

import contextlib
import ctypes
import mmap

import numpy as np
import pyopencl as cl

import allocator_core as ac

SOURCE = """
kernel void connect(global const float *input, global const float *weight, global float *output) {
    output[0] = input[0] * weight[0];
}

kernel void relu(global float *values) {
    values[get_global_id(0)] = max(values[get_global_id(0)], 0.0f);
}

kernel void convolve(global const float *input, global const float *weights, global float *output) {
    int x = get_global_id(0), y = get_global_id(1);
    int width = get_global_size(0), height = get_global_size(1);
    float sum = 0;
    for (int row = max(y - 1, 0); row < min(y + 2, height); row++)
        for (int column = max(x - 1, 0); column < min(x + 2, width); column++)
            sum += input[row * width + column] * weights[(row - y + 1) * 3 + column - x + 1];
    output[y * width + x] = sum;
}
"""
INPUT = np.float32([[1, 5, 2, 3], [8, 7, 3, 6], [3, 3, 9, 1]])
WEIGHTS = np.float32([[4, 5, 6], [0, 0, 0], [3, 2, 1]])
OUTPUT = [[23, 41, 33, 21], [44, 65, 76, 52], [82, 85, 79, 42]]


@contextlib.contextmanager
def imported(backend, shape):
    """A float tensor on memory straight from the backend's plugin, and that memory's handle."""
    allocator = backend.allocator
    source = allocator.GetMemorySourceType()
    tensor = backend.tensor(shape, np.float32, import_flags=source)
    handle = allocator.allocate(tensor.info.nbytes, backend.alignment)
    try:
        assert tensor.can_import(handle, source)
        tensor.import_memory(handle, source)
        yield tensor, handle
    finally:
        tensor.free()
        allocator.free(handle)


def allocated(backend, shape):
    return contextlib.nullcontext((backend.tensor(shape, np.float32), None))


def callers_view(backend, handle, size):
    """The bytes behind a plugin's handle, read without this package."""
    source = backend.allocator.GetMemorySourceType()
    if source == ac.MemorySource.Gralloc:
        data = bytearray(size)
        cl.enqueue_copy(backend.queue, data, handle)
        return data
    if source == ac.MemorySource.DmaBuf:
        with mmap.mmap(handle, size) as pages:
            return pages[:]
    return ctypes.string_at(handle, size) if isinstance(handle, int) else bytes(handle)[:size]


def filled(backend, values):
    tensor = backend.tensor(values.shape, values.dtype)
    tensor.copy_from(values)
    return tensor


def check_fully_connected(backend):
    three, one, output = (filled(backend, np.float32([[value]])) for value in (3, 1, 0))
    backend.kernel(SOURCE, "connect")((1,), three, one, output)
    assert output.numpy().tolist() == [[3]]


def check_relu(backend):
    with imported(backend, (1, 24, 16, 3)) as (tensor, handle):
        tensor.copy_from(np.full(tensor.shape, -5, np.float32))
        assert callers_view(backend, handle, 4608) == np.float32(-5).tobytes() * 1152
        backend.kernel(SOURCE, "relu")((1152,), tensor)
        backend.finish()
        assert callers_view(backend, handle, 4608) == bytes(4608)


def check_convolution(backend, order):
    convolve, weights = backend.kernel(SOURCE, "convolve"), filled(backend, WEIGHTS)
    for way in order:
        make = imported if way == "imported" else allocated
        with make(backend, INPUT.shape) as (image, _), make(backend, INPUT.shape) as (output, _):
            image.copy_from(INPUT)
            convolve((4, 3), image, weights, output)
            assert output.numpy().tolist() == OUTPUT
