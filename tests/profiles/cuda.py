"""CUDA's driver, with memfds for device memory and threads for streams.

OpenCL imports them through the `nvidia` profile. OpenGL ES needs no stand-in, as each memfd starts
with the header that Mesa's llvmpipe gives its own exports.
"""

import ctypes
import hashlib
import itertools
import mmap
import os
import struct
import types
from concurrent.futures import ThreadPoolExecutor, wait

from cuda.bindings import driver

from allocator_core.system import host

GRANULE = 2 << 20
CAPACITY = 1 << 40
UUID = bytes(range(16))
HEADER = mmap.PAGESIZE
_TAIL = mmap.PAGESIZE  # llvmpipe wants room behind a buffer.
_MESA_HEADER = struct.Struct("QQ16s")
_STATUS = driver.CUresult
_OK = _STATUS.CUDA_SUCCESS


def size_of(descriptor):
    """The bytes of device memory behind a descriptor, or None if it is no export."""
    try:
        is_export = "memfd:device" in os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return None
    return os.fstat(descriptor).st_size - HEADER - _TAIL if is_export else None


class Cuda:
    """Each method whose name starts with `cu` takes the place of that function of cuda-bindings."""

    def __init__(self, monkeypatch, uuid=UUID):
        self.uuid, self.capacity, self.version = uuid, CAPACITY, 13000
        self.stream = ThreadPoolExecutor(1)
        self.mappings, self.work, self.broken = {}, [], []
        self._events, self._numbers, self._depth = {}, itertools.count(1), 0
        self._in_c = {
            b"cuCtxRecordEvent": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)(
                lambda context, event: self.cuCtxRecordEvent(context, event)[0]
            ),
            b"cuEventSynchronize": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(
                lambda event: len(wait(self._events[event]).not_done)
            ),
        }
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(driver, name, getattr(self, name))

    def enqueue(self, function, *arguments):
        self.work = [each for each in self.work if not each.done()]
        self.work.append(self.stream.submit(function, *arguments))

    def cuInit(self, flags):
        return (_OK,)

    def cuDriverGetVersion(self):
        return _OK, self.version

    def cuDeviceGetCount(self):
        return _OK, 1

    def cuDeviceGet(self, index):
        return (_STATUS.CUDA_ERROR_INVALID_DEVICE, None) if index else (_OK, 0)

    def cuDeviceGetUuid(self, device):
        return _OK, types.SimpleNamespace(bytes=self.uuid)

    def cuDeviceTotalMem(self, device):
        return _OK, self.capacity

    def cuDevicePrimaryCtxRetain(self, device):
        return _OK, 1

    def cuCtxPushCurrent(self, context):
        self._depth += 1
        return (_OK,)

    def cuCtxPopCurrent(self):
        self._depth -= 1
        return _OK, 1

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return _OK, mode

    def cuGetProcAddress(self, name, version, flags):
        return _OK, ctypes.cast(self._in_c[name], ctypes.c_void_p).value, 0

    def cuMemGetAllocationGranularity(self, kind, option):
        return _OK, GRANULE

    def cuMemCreate(self, size, kind, flags):
        if size % GRANULE or not size:
            return _STATUS.CUDA_ERROR_INVALID_VALUE, None
        if size > self.capacity:
            return _STATUS.CUDA_ERROR_OUT_OF_MEMORY, None
        return _OK, types.SimpleNamespace(size=size)

    def cuMemExportToShareableHandle(self, memory, kind, flags):
        descriptor, length = -1, HEADER + memory.size + _TAIL
        try:
            # A conda build of `os` lacks this call.
            descriptor = ctypes.CDLL(None).memfd_create(b"device", 1)  # MFD_CLOEXEC
            if descriptor < 0:
                raise OSError("no memfd could be made")
            os.ftruncate(descriptor, length)
        except OSError:
            if descriptor >= 0:
                os.close(descriptor)
            return _STATUS.CUDA_ERROR_OPERATING_SYSTEM, None
        maker = hashlib.sha1(b"llvmpipe").digest()
        os.pwrite(descriptor, _MESA_HEADER.pack(length, HEADER, maker), 0)
        os.pwrite(descriptor, struct.pack("Q", HEADER), HEADER - 8)
        return _OK, descriptor

    def cuMemImportFromShareableHandle(self, descriptor, kind):
        size = size_of(descriptor)
        if size is None:
            return _STATUS.CUDA_ERROR_INVALID_VALUE, None
        return _OK, types.SimpleNamespace(size=size, descriptor=descriptor)

    def cuMemRelease(self, memory):
        return (_OK,)

    def cuMemAddressReserve(self, size, alignment, address, flags):
        return _OK, host._reserve(HEADER + size, mmap.PAGESIZE, 0)[0] + HEADER

    def cuMemMap(self, address, size, offset, memory, flags):
        if offset or size != memory.size:
            return (_STATUS.CUDA_ERROR_NOT_SUPPORTED,)
        pages = host.HostMemory(address - HEADER, HEADER + size)
        host._overlay(pages, pages.size, 0, mmap.MAP_SHARED, memory.descriptor)
        self.mappings[address] = size
        return (_OK,)

    def cuMemSetAccess(self, address, size, access, count):
        _call_libc("mprotect", address, size, mmap.PROT_READ | mmap.PROT_WRITE)
        return (_OK,)

    def cuMemUnmap(self, address, size):
        if self.mappings.pop(address, None) != size:
            self.broken.append("unmap what was mapped")
        return (_OK,)

    def cuMemAddressFree(self, address, size):
        _call_libc("munmap", address - HEADER, HEADER + size)
        return (_OK,)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._require_context()
        self.enqueue(ctypes.memmove, target, source, size)
        return (_OK,)

    def cuEventCreate(self, flags):
        self._require_context()
        return _OK, next(self._numbers)

    def cuCtxRecordEvent(self, context, event):
        self._events[event] = list(self.work)
        return (_OK,)

    def cuEventQuery(self, event):
        is_over = all(each.done() for each in self._events[event])
        return (_OK if is_over else _STATUS.CUDA_ERROR_NOT_READY,)

    def _require_context(self):
        if not self._depth:
            self.broken.append("a context is current")


def _call_libc(name, *arguments):
    assert not getattr(ctypes.CDLL(None), name)(*map(ctypes.c_size_t, arguments))
