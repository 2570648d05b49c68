"""Consumers that take a buffer as raw bytes get the right ones, or a clear error."""

import hashlib
import io
import threading

import numpy as np
import pyopencl as cl
import pytest

from support import kernel

pytestmark = pytest.mark.guest


def test_an_array_that_ends_its_view_at_once_is_right_or_refused(backend):
    tensor = backend.tensor(4, np.uint32)
    kernel(backend, "fill")(4, tensor, 1)
    try:
        array = np.ndarray(4, np.uint32, buffer=tensor)
    except BufferError as error:
        assert backend.name != "host"
        assert "buffer=np.asarray" in str(error)  # noqa: PT017
    else:
        array[:] = 50
        kernel(backend, "add")(4, tensor, tensor, 1)
        assert set(tensor.numpy()) == {51}
    kernel(backend, "fill")(4, tensor, 1)


def test_pyopencl_holds_its_buffer_and_so_gets_one(open_backend):
    backend = open_backend("opencl-cl_mem")
    tensor = backend.tensor(4, np.uint32)
    source = cl.Buffer(backend.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(4, np.uint32))
    cl.enqueue_copy(backend.queue, tensor, source)
    kernel(backend, "add")(4, tensor, tensor, 1)
    assert set(tensor.numpy()) == {2}


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_pytorch_gets_no_raw_bytes_of_a_tensor_but_files_and_hashes_do(open_backend, dtype):
    torch = pytest.importorskip("torch")
    tensor = open_backend("host").tensor(8 // np.dtype(dtype).itemsize, dtype)
    with pytest.warns(UserWarning, match="from_dlpack"), pytest.raises((RuntimeError, BufferError)):
        torch.asarray(tensor)
    assert io.BytesIO(b"abcdefgh").readinto(tensor) == 8
    assert hashlib.sha256(tensor).digest() == hashlib.sha256(b"abcdefgh").digest()
    assert torch.frombuffer(tensor.region, dtype=torch.uint8).tolist() == list(b"abcdefgh")
    assert torch.as_tensor(tensor).tolist() == tensor.numpy().tolist()


def test_a_copy_by_pyopencl_keeps_nothing_once_it_is_over(open_backend):
    device, released = open_backend("opencl"), threading.Event()
    source = cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(4, np.uint32))
    tensor = open_backend("host").tensor(4, np.uint32)
    tensor.import_memory(bytearray(16), on_release=released.set)
    cl.enqueue_copy(device.queue, tensor, source)
    tensor.import_memory(bytearray(16))
    assert released.wait(10)
