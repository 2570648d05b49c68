"""CUDA and its libraries where there is an NVIDIA GPU, and stand-ins where there is none."""

import contextlib
import ctypes
import functools
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import allocator_core as ac
from allocator_core_cuda import CudaAllocator


@functools.cache
def has_cuda():
    try:
        CudaAllocator()
    except ac.BackendUnavailableError:
        return False
    return True


def stand_in_for(backend_name, monkeypatch, profile):
    from profiles.cuda import Cuda

    if backend_name == "opencl":
        profile("nvidia")
    cuda = Cuda(monkeypatch)
    if backend_name == "gles":
        try:
            with ac.open_backend("gles") as backend:
                cuda.uuid = backend.opaque_fd_uuid()
            with ac.open_backend("gles", CudaAllocator()) as backend:
                backend.allocate(1)
        except ac.AllocatorError as error:
            if "Mesa 22.3" in _gl_version():  # whose exports the stand-in copies
                raise
            pytest.skip(f"this OpenGL ES driver doesn't take the stand-in's memory: {error}")
    return cuda


def _gl_version():
    from allocator_core.backends.gles.api import gl

    with ac.open_backend("gles") as backend, backend.make_current():
        return gl.glGetString(gl.GL_VERSION).decode()


LATE_SECONDS = 0.15
ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)
FREE = ctypes.CFUNCTYPE(None, ctypes.c_size_t, *ALLOCATE._argtypes_)
_CPU, _CUDA = 1, 2


class _Relabelled:
    """A DLPack producer that names another type of device than the one it wraps."""

    def __init__(self, producer, device_type):
        self.producer, self._device_type = producer, device_type

    def __dlpack_device__(self):
        return self._device_type, 0

    def __dlpack__(self, **options):
        capsule = self.producer.__dlpack__(max_version=(1, 0))
        pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor_versioned")
        device = (ctypes.c_int32 * 2).from_address(pointer + 40)
        assert device[:] == [_CPU + _CUDA - self._device_type, 0]
        device[0] = self._device_type
        return capsule


class StandInLibrary:
    """What the tests ask of PyTorch or CuPy. As there, queued work keeps no array alive."""

    def __init__(self, cuda):
        self._cuda = cuda

    def view(self, producer):
        assert producer.__dlpack_device__() == (_CUDA, 0)
        return _Relabelled(np.from_dlpack(_Relabelled(producer, _CPU)), _CUDA)

    def array(self, values):
        return _Relabelled(np.array(values), _CUDA)

    def sliced(self, array, key):
        return _Relabelled(array.producer[key], _CUDA)

    def address(self, array):
        return array.producer.ctypes.data

    def read(self, array):
        return self._cuda.stream.submit(array.producer.copy).result()

    def fill_late(self, array, value):
        self.copy_late(array, self.array(np.full_like(array.producer, value)), keep=True)

    def copy_late(self, target, source, keep=False):
        addresses = self.address(target), self.address(source)
        size, kept = source.producer.nbytes, source if keep else None
        self._cuda.enqueue(time.sleep, LATE_SECONDS)
        self._cuda.enqueue(lambda _: ctypes.memmove(*addresses, size), kept)

    def pool(self, backend):
        return _StandInPool(backend)


class _StandInPool:
    """Calls the two C functions as a `MemPool` does, and caches nothing."""

    exhaustion = MemoryError

    def __init__(self, backend):
        pytest.importorskip("torch")
        from allocator_core.interop.torch import pools

        allocate, free = pools.functions_for_mem_pool(backend)
        self._allocate, self._free = ALLOCATE(allocate), FREE(free)

    def array(self, values):
        address = self._allocate(values.nbytes, 0, 0)
        if not address:
            raise MemoryError
        memory = (ctypes.c_char * values.nbytes).from_address(address)
        weakref.finalize(memory, self._free, address, values.nbytes, 0, 0)
        array = np.frombuffer(memory, values.dtype).reshape(values.shape)
        array[...] = values
        return _Relabelled(array, _CUDA)

    def close(self):
        pass


class Torch:
    def __init__(self):
        self._torch = torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this build of PyTorch has no CUDA")
        self._side = torch.cuda.Stream()

    def view(self, producer):
        return self._torch.from_dlpack(producer)

    def array(self, values):
        return self._torch.tensor(values, device="cuda")

    def sliced(self, array, key):
        return array[key]

    def address(self, array):
        return array.data_ptr()

    def read(self, array):
        self._side.synchronize()
        return array.cpu().numpy()

    def fill_late(self, array, value):
        with self._stalled():
            array.fill_(value)

    def copy_late(self, target, source):
        with self._stalled():
            target.copy_(source)

    @contextlib.contextmanager
    def _stalled(self):
        torch = self._torch
        # Loading a kernel at its first use would wait for the stall.
        torch.empty(1024, dtype=torch.int32, device="cuda").fill_(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(self._side):
            torch.cuda._sleep(int(LATE_SECONDS * 2e9))
            yield
        assert not self._side.query()

    def pool(self, backend):
        from allocator_core.interop.torch import mem_pool

        torch, pools = self._torch, [mem_pool(backend)]

        def array(values):
            with torch.cuda.use_mem_pool(pools[0]):
                return self.array(values)

        return SimpleNamespace(array=array, close=pools.clear, exhaustion=torch.OutOfMemoryError)


class CuPy(Torch):
    def __init__(self):
        self._cupy = cupy = pytest.importorskip("cupy")
        self._side = cupy.cuda.Stream(non_blocking=True)
        source = """extern "C" __global__ void stall(long long cycles) {
            for (long long start = clock64(); clock64() - start < cycles;) {}
        }"""
        self._stall = cupy.RawKernel(source, "stall")

    def view(self, producer):
        return self._cupy.from_dlpack(producer)

    def array(self, values):
        return self._cupy.array(values)

    def address(self, array):
        return array.data.ptr

    def read(self, array):
        self._side.synchronize()
        return array.get()

    def fill_late(self, array, value):
        with self._stalled():
            array.fill(value)

    def copy_late(self, target, source):
        with self._stalled():
            target.data.copy_from_device_async(source.data, source.nbytes)

    @contextlib.contextmanager
    def _stalled(self):
        self._cupy.empty(1024, np.int32).fill(1)
        self._cupy.cuda.Device().synchronize()
        with self._side:
            self._stall((1,), (1,), (np.int64(LATE_SECONDS * 2e9),))
            yield
        assert not self._side.done

    def pool(self, backend):
        from allocator_core.interop.cupy import memory_pool

        cupy, pool = self._cupy, memory_pool(backend)

        def array(values):
            with cupy.cuda.using_allocator(pool.malloc):
                return self.array(values)

        exhaustion = cupy.cuda.memory.OutOfMemoryError
        return SimpleNamespace(array=array, close=pool.free_all_blocks, exhaustion=exhaustion)


def library_names():
    return ["torch", "cupy"] if has_cuda() else ["stand-in"]


def library_named(name, stand_in):
    return {"torch": Torch, "cupy": CuPy, "stand-in": lambda: StandInLibrary(stand_in)}[name]()
