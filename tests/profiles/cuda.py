"""CUDA's driver, with memfds for device memory and threads for streams.

OpenCL imports them through the `nvidia` profile. OpenGL ES needs no stand-in, as each memfd starts
with the header that Mesa's llvmpipe gives its own exports.
"""

import contextlib
import ctypes
import hashlib
import itertools
import mmap
import os
import struct
import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait

from cuda.bindings import driver

GRANULE = 2 << 20
CAPACITY = 1 << 40
UUID = bytes(range(16))
HEADER = mmap.PAGESIZE
_TAIL = mmap.PAGESIZE  # llvmpipe wants room behind a buffer.
_MESA_HEADER = struct.Struct("QQ16s")
_STATUS = driver.CUresult
_OK = _STATUS.CUDA_SUCCESS
_CAPTURE = driver.CUstreamCaptureStatus
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_UNMAPPED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_size_t
_MAP_FAILED = ctypes.c_size_t(-1).value


def size_of(descriptor):
    """The bytes of device memory behind a descriptor, or None if it is no export."""
    try:
        is_export = "memfd:device" in os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return None
    return os.fstat(descriptor).st_size - HEADER - _TAIL if is_export else None


class Graph:
    """A capture's steps, and the user objects that it holds."""

    def __init__(self, number):
        self.number, self.steps, self.objects, self.launches = number, [], [], []

    def destroy(self):
        wait(self.launches)
        for destructor, argument in self.objects:
            ctypes.CFUNCTYPE(None, ctypes.c_size_t)(destructor)(argument)
        self.objects.clear()


class Stream:
    """Its work runs in order on a thread, and never before `held` lets it."""

    device = 0

    def __init__(self, cuda, handle, blocks_on_legacy):
        self._cuda, self.ptr, self.blocks_on_legacy = cuda, handle, blocks_on_legacy
        self.thread, self.work, self.graph = ThreadPoolExecutor(1), {}, None

    def enqueue(self, function, *arguments, touches=range(0)):
        if self.graph is not None:
            return self.graph.steps.append((function, arguments, touches))
        with self._cuda.lock:
            self.work = {each: span for each, span in self.work.items() if not each.done()}
            future = self.thread.submit(function, *arguments)
            self.work[future] = touches
        return future

    def fill(self, address, size, byte):
        span = range(address, address + size)
        self.enqueue(self._cuda.if_mapped, span, ctypes.memset, address, byte, size, touches=span)

    def read(self, address, size):
        """A future of the distinct bytes there."""
        span = range(address, address + size)
        return self.enqueue(self._cuda.if_mapped, span, _distinct_bytes, span, touches=span)

    @contextlib.contextmanager
    def held(self):
        """Yields what lets the stream go on before the block ends."""
        gate = threading.Event()
        self.enqueue(gate.wait, 60)
        try:
            yield gate.set
        finally:
            gate.set()

    @contextlib.contextmanager
    def capturing(self):
        self.graph = Graph(next(self._cuda.numbers))
        try:
            yield self.graph
        finally:
            self.graph = None

    def is_capturing(self):
        return self.graph is not None

    def launch(self, graph):
        for function, arguments, touches in graph.steps:
            graph.launches.append(self.enqueue(function, *arguments, touches=touches))

    def synchronize(self):
        wait(list(self.work))


class ExternalStream(Stream):
    """One that no library owns."""

    def destroy(self):
        """Its work goes on, but a call with its handle raises `KeyError`."""
        self._cuda.destroyed.append(self._cuda.streams.pop(self.ptr))


class Cuda:
    """Each method whose name starts with `cu` takes the place of that function of cuda-bindings.

    `broken` lists each of the driver's rules that a call has broken.
    """

    def __init__(self, monkeypatch, uuid=UUID):
        monkeypatch.setattr("allocator_core.backends.cuda.gpu._gpus", {})
        self.uuid, self.capacity, self.version, self.gpus = uuid, CAPACITY, 13000, 1
        self.lock, self.numbers = threading.RLock(), itertools.count(16, 16)
        self.streams, self.destroyed = {0: Stream(self, 0, False)}, []
        self.stream = self.streams[0].thread
        self.mappings, self.readers, self.broken, self.calls = {}, {}, [], 0
        self._events, self._thread = {}, threading.local()
        one, two = (ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * n) for n in (1, 2))
        self._in_c = {
            b"cuCtxRecordEvent": two(lambda *arguments: self.cuCtxRecordEvent(*arguments)[0]),
            b"cuEventSynchronize": one(lambda event: len(wait(self._events[event]).not_done)),
            b"cuEventRecord": two(self._record),
            b"cuStreamIsCapturing": two(self._tell_if_capturing),
        }
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(driver, name, self._counted(getattr(self, name)))

    def _counted(self, function):
        def call(*arguments):
            self.calls += 1
            return function(*arguments)

        return call

    def new_stream(self, blocks_on_legacy=False, kind=Stream):
        handle = next(self.numbers)
        self.streams[handle] = kind(self, handle, blocks_on_legacy)
        return self.streams[handle]

    def own_streams(self, device):
        streams = list(self.streams.values())
        return [each.ptr for each in streams if type(each) is Stream and each.device == device]

    def enqueue(self, function, *arguments):
        self.streams[0].enqueue(function, *arguments)

    def if_mapped(self, span, function, *arguments):
        with self.lock:
            sizes = (_overlap(span, *mapping) for mapping in self.mappings.items())
            if sum(sizes) == len(span):
                return function(*arguments)
        return self.broken.append("a kernel touches only what is mapped")

    def _running(self, streams=None):
        with self.lock:
            streams = [*self.streams.values(), *self.destroyed] if streams is None else streams
            work = [each.work for each in streams]
            return {key: span for each in work for key, span in each.items() if not key.done()}

    def cuInit(self, flags):
        return (_OK,)

    def cuDriverGetVersion(self):
        return _OK, self.version

    def cuDeviceGetCount(self):
        return _OK, self.gpus

    def cuDeviceGet(self, index):
        return (_STATUS.CUDA_ERROR_INVALID_DEVICE, None) if index >= self.gpus else (_OK, index)

    def cuDeviceGetUuid(self, device):
        return _OK, types.SimpleNamespace(bytes=bytes([device] * 16) if device else self.uuid)

    def cuDeviceCanAccessPeer(self, device, peer):
        return _OK, int(max(device, peer) < 2)

    def cuDeviceTotalMem(self, device):
        return _OK, self.capacity

    def cuDevicePrimaryCtxRetain(self, device):
        return _OK, 1 + device

    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1
        return (_OK,)

    def cuCtxPopCurrent(self):
        self._thread.depth -= 1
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
        if size + (_exported_bytes() if self.capacity < CAPACITY else 0) > self.capacity:
            return _STATUS.CUDA_ERROR_OUT_OF_MEMORY, None
        return _OK, types.SimpleNamespace(size=size)

    def cuMemExportToShareableHandle(self, memory, kind, flags):
        descriptor, length = -1, HEADER + memory.size + _TAIL
        try:
            # A conda build of `os` lacks this call.
            descriptor = ctypes.CDLL(None).memfd_create(b"device", 0)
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
        start = _call_libc("mmap", 0, size, 0, _UNMAPPED, -1, 0)
        return (_STATUS.CUDA_ERROR_OUT_OF_MEMORY, 0) if start == _MAP_FAILED else (_OK, start)

    def cuMemMap(self, address, size, offset, memory, flags):
        with self.lock:
            span = range(address, address + size)
            if (
                offset
                or size != memory.size
                or any(_overlap(span, *m) for m in self.mappings.items())
            ):
                return (_STATUS.CUDA_ERROR_NOT_SUPPORTED,)
            flags = mmap.MAP_SHARED | _MAP_FIXED
            assert _call_libc("mmap", address, size, 0, flags, memory.descriptor, HEADER) == address
            self.mappings[address] = size
        return (_OK,)

    def cuMemSetAccess(self, address, size, access, count):
        assert not _call_libc("mprotect", address, size, mmap.PROT_READ | mmap.PROT_WRITE)
        self.readers[address] = {each.location.id for each in access[:count]}
        return (_OK,)

    def cuMemUnmap(self, address, size):
        with self.lock:
            if self.mappings.pop(address, None) != size:
                self.broken.append("unmap what was mapped")
            if any(_overlap(span, address, size) for span in self._running().values()):
                self.broken.append("unmap nothing under running work")
            _call_libc("mmap", address, size, 0, _UNMAPPED | _MAP_FIXED, -1, 0)
        return (_OK,)

    def cuMemAddressFree(self, address, size):
        assert not _call_libc("munmap", address, size)
        return (_OK,)

    def cuStreamCreate(self, flags):
        return _OK, self.new_stream().ptr

    def cuMemcpyAsync(self, target, source, size, stream):
        self._require_context()
        self.streams[stream].enqueue(ctypes.memmove, target, source, size)
        return (_OK,)

    def cuStreamSynchronize(self, stream):
        self.streams[stream].synchronize()
        return (_OK,)

    def cuStreamGetCtx(self, stream):
        return _OK, 1 + self.streams[stream].device

    def cuStreamWaitEvent(self, stream, event, flags):
        if self.cuStreamIsCapturing(stream) != (_OK, 0):
            self.broken.append("a capture waits for nothing outside it")
        self.streams[stream].enqueue(wait, self._events[event])
        return (_OK,)

    def cuStreamIsCapturing(self, stream):
        if not stream and any(s.graph and s.blocks_on_legacy for s in list(self.streams.values())):
            return _STATUS.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, None
        return _OK, int(self.streams[stream].is_capturing())

    def _tell_if_capturing(self, stream, where):
        error, status = self.cuStreamIsCapturing(stream)
        ctypes.c_int.from_address(where).value = status or 0
        return error

    def cuStreamGetCaptureInfo(self, stream):
        if (graph := self.streams[stream].graph) is None:
            return _OK, _CAPTURE.CU_STREAM_CAPTURE_STATUS_NONE, 0, None
        return _OK, _CAPTURE.CU_STREAM_CAPTURE_STATUS_ACTIVE, graph.number, graph

    def cuUserObjectCreate(self, argument, destructor, count, flags):
        return _OK, (int(destructor), argument)

    def cuGraphRetainUserObject(self, graph, user_object, count, flags):
        graph.objects.append(user_object)
        return (_OK,)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._require_context()
        self.enqueue(ctypes.memmove, target, source, size)
        return (_OK,)

    def cuEventCreate(self, flags):
        self._require_context()
        self._events[event := next(self.numbers)] = []
        return _OK, event

    def cuEventDestroy(self, event):
        del self._events[event]
        return (_OK,)

    def _record(self, event, stream):
        if not stream and self.cuStreamIsCapturing(0)[0]:
            self.broken.append("leave stream 0 alone while a stream that blocks on it is captured")
        self._events[event] = list(self._running([self.streams[stream]]))
        return _OK

    def cuCtxRecordEvent(self, context, event):
        if any(each.graph for each in list(self.streams.values())):
            self.broken.append("mark no whole context during a capture")
        streams = [*self.streams.values(), *self.destroyed]
        self._events[event] = list(self._running([s for s in streams if s.device == context - 1]))
        return (_OK,)

    def cuEventQuery(self, event):
        is_over = all(each.done() for each in self._events[event])
        return (_OK if is_over else _STATUS.CUDA_ERROR_NOT_READY,)

    def _require_context(self):
        if not getattr(self._thread, "depth", 0):
            self.broken.append("a context is current")


def _call_libc(name, *arguments):
    return getattr(_LIBC, name)(*map(ctypes.c_size_t, arguments))


def _overlap(span, address, size):
    return max(0, min(span.stop, address + size) - max(span.start, address))


def _distinct_bytes(span):
    data = ctypes.string_at(span.start, len(span))
    return {data[0]} if data.count(data[0]) == len(data) else set(data)


def _exported_bytes():
    sizes = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            sizes[os.fstat(descriptor).st_ino] = size_of(descriptor) or 0
    return sum(sizes.values())
