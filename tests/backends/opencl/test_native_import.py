"""The two native import routes, against stand-in entry points that enforce their specifications.

No driver in these tests has either extension. The stand-ins are C-callable functions that make
real buffers, and a memfd passes for a dma-buf.
"""

import ctypes
import fcntl
import mmap
import os

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
import arm_nn
from allocator_core.backends.opencl import native_import
from allocator_core.system import host
from support import kernel, open_descriptors, placed, read, sealed_memfd, words_of, write

# The stand-ins make their buffers on host memory.
pytestmark = pytest.mark.unified_memory
DmaBuf, Protected = ac.MemorySource.DmaBuf, ac.MemorySource.DmaBufProtected
FLAGS = cl.mem_flags
ARM = {"cl_arm_import_memory", "cl_arm_import_memory_host", "cl_arm_import_memory_dma_buf"}
KHR = {"cl_khr_external_memory", "cl_khr_external_memory_dma_buf"}
RAMP = np.arange(2048, dtype=np.uint32)


class StandIn:
    """A driver's side of both extensions. A broken rule fails the test when it ends."""

    def __init__(self, monkeypatch):
        self.extensions, self.lists_dma_buf, self.refuses = set(), False, False
        self.calls, self.broken, self.syncs = [], [], []
        self.buffers = {}  # each import's route and buffer, by its cl_mem
        self.acquired, self.host_pages = set(), set()
        self._entry_points = {
            name: signature(getattr(self, name))
            for name, signature in native_import.SIGNATURES.items()
        }
        monkeypatch.setattr(native_import, "extensions", lambda _: self.extensions)
        monkeypatch.setattr(native_import, "entry_point", self._entry_point)
        monkeypatch.setattr(host, "is_dma_buf", lambda _: True)
        monkeypatch.setattr(host, "_sync", lambda _, flags: self.syncs.append(flags))
        self._watch(monkeypatch, "enqueue_copy", self._check_transfer)
        view = native_import.NativeStorage.view

        def remembered(storage, offset, size):
            self.viewed.append(storage._root.int_ptr)
            return view(storage, offset, size)

        self.viewed = []
        monkeypatch.setattr(native_import.NativeStorage, "view", remembered)
        self._watch(monkeypatch, "enqueue_nd_range_kernel", self._check_launch)

    def _entry_point(self, platform, name):
        return ctypes.cast(self._entry_points[name], ctypes.c_void_p).value

    def _watch(self, monkeypatch, name, check):
        real = getattr(cl, name)

        def watched(*arguments, **options):
            check(*arguments)
            return real(*arguments, **options)

        monkeypatch.setattr(cl, name, watched)

    def _require(self, holds, rule):
        if not holds:
            self.broken.append(rule)

    def _routes_in_use(self):
        viewed, self.viewed = self.viewed, []
        return [(self.buffers[handle][0], handle) for handle in viewed]

    def _check_launch(self, *_):
        for route, handle in self._routes_in_use():
            self._require(route == "arm" or handle in self.acquired, "acquire before use")

    def _check_transfer(self, *_):
        for route, handle in self._routes_in_use():
            self._require(route != "arm", "no copy to or from an Arm import before 1.1.0")
            self._require(route == "arm" or handle in self.acquired, "acquire before use")

    def _buffer(self, route, context, memory):
        context = cl.Context.from_int_ptr(context)
        buffer = cl.Buffer(context, FLAGS.USE_HOST_PTR, hostbuf=memory)
        self.buffers[buffer.int_ptr] = route, buffer
        ctypes.CDLL(cl._cl.__file__).clRetainMemObject(ctypes.c_void_p(buffer.int_ptr))
        return buffer.int_ptr

    def _pages(self, descriptor, flags, size):
        writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        self._require(writable or flags & FLAGS.READ_ONLY, "the descriptor's access prevails")
        allocation = os.fstat(descriptor).st_size
        self._require(size <= allocation + -allocation % mmap.PAGESIZE, "within the allocation")
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_COPY
        return mmap.mmap(descriptor, min(size, allocation), access=access)

    def clImportMemoryARM(self, context, flags, properties, memory, size, status):
        given = {}
        while key := properties[2 * len(given)]:
            given[key] = properties[2 * len(given) + 1]
        kind = {0x40B3: "host", 0x40B4: "dma_buf"}[given.pop(0x40B2)]
        protected = given.pop(0x40B5, 0)
        self.calls.append("arm protected" if protected else f"arm {kind}")
        line = cl.Context.from_int_ptr(context).devices[0].global_mem_cacheline_size or 1
        self._require(not given, "known properties only")
        self._require(f"cl_arm_import_memory_{kind}" in self.extensions, "a reported type")
        self._require(size % line == 0, "whole cache lines")
        self._require(not flags & (FLAGS.ALLOC_HOST_PTR | FLAGS.COPY_HOST_PTR), "valid flags")
        self._require(not protected or flags & FLAGS.HOST_NO_ACCESS, "protected has no host access")
        pages = set()
        if kind == "host":
            self._require(memory % line == 0, "starts on a cache line")
            pages = set(range(memory // mmap.PAGESIZE, (memory + size - 1) // mmap.PAGESIZE + 1))
        if self.refuses or pages & self.host_pages:
            status[0] = cl.status_code.INVALID_OPERATION
            return None
        self.host_pages |= pages
        if kind == "host":
            return self._buffer("arm", context, (ctypes.c_char * size).from_address(memory))
        descriptor = ctypes.c_int.from_address(memory).value
        return self._buffer("arm", context, self._pages(descriptor, flags, size))

    def clGetDeviceInfo(self, device, query, room, value, size):
        if query != 0x204F or not self.lists_dma_buf:
            return cl.status_code.INVALID_VALUE
        (ctypes.c_uint32 * 2).from_address(value)[:] = 0x2060, 0x2067
        size[0] = 8
        return 0

    def clCreateBufferWithProperties(self, context, properties, flags, size, pointer, status):
        self.calls.append("khr")
        self._require((properties[0], properties[2]) == (0x2067, 0), "one dma-buf handle")
        host_flags = FLAGS.USE_HOST_PTR | FLAGS.ALLOC_HOST_PTR | FLAGS.COPY_HOST_PTR
        self._require(not pointer and not flags & host_flags, "no host pointer")
        if self.refuses:
            return None
        pages = self._pages(properties[1], flags, size)
        os.close(properties[1])
        return self._buffer("khr", context, pages)

    def _hand_over(self, name, count, buffers, was_acquired):
        self.calls.append(name)
        for handle in buffers[:count]:
            self._require(self.buffers.get(handle, [""])[0] == "khr", "an external object")
            self._require((handle in self.acquired) == was_acquired, f"{name} only once")
            self.acquired ^= {handle}
        return 0

    def clEnqueueAcquireExternalMemObjectsKHR(self, queue, count, buffers, *_):
        return self._hand_over("acquire", count, buffers, False)

    def clEnqueueReleaseExternalMemObjectsKHR(self, queue, count, buffers, *_):
        return self._hand_over("release", count, buffers, True)


@pytest.fixture
def driver(monkeypatch, open_backend):
    stand_in = StandIn(monkeypatch)
    yield stand_in
    assert not stand_in.broken


@pytest.fixture(params=["arm", "khr"])
def native(request, driver):
    driver.extensions = ARM if request.param == "arm" else KHR
    return driver


@pytest.mark.parametrize(
    ("extensions", "lists_dma_buf", "refuses", "calls"),
    [
        (ARM | KHR, True, False, ["arm dma_buf"]),
        (KHR, True, False, ["khr", "acquire", "release"]),
        (set(), True, False, ["khr", "acquire", "release"]),
        (set(), False, False, []),
        (ARM | KHR, True, True, ["arm dma_buf", "khr"]),
    ],
)
def test_route_follows_what_the_device_reports(
    driver, open_backend, extensions, lists_dma_buf, refuses, calls
):
    driver.extensions, driver.lists_dma_buf, driver.refuses = extensions, lists_dma_buf, refuses
    backend = open_backend("opencl", require_zero_copy=True)
    add = kernel(backend, "add")
    with sealed_memfd(RAMP[:1001]) as descriptor:
        before = open_descriptors()
        region = backend.import_memory(descriptor, DmaBuf)
        add((1001,), region, region, 1)
        assert (read(region) == RAMP[:1001] + 1).all()
        assert driver.calls == calls
        assert os.path.sameopenfile(region.fileno(), descriptor)
        backend.close()
        assert {buffer.reference_count for _, buffer in driver.buffers.values()} <= {1}
        driver.buffers.clear()
        assert open_descriptors() == before


def test_arm_nn_values_hold_on_native_memory(native, open_backend):
    backend = open_backend("opencl-memfd", require_zero_copy=True)
    arm_nn.check_fully_connected(backend)
    arm_nn.check_relu(backend)
    arm_nn.check_convolution(backend, ["imported", "copied"])
    assert native.buffers
    assert not native.acquired


@pytest.mark.parametrize("offset", [4096, 4100])
def test_plane_of_native_memory(native, open_backend, offset):
    backend = open_backend("opencl")
    with sealed_memfd(RAMP) as descriptor:
        plane = backend.import_memory(descriptor, DmaBuf, offset=offset, size=400)
        kernel(backend, "fill")((100,), plane, 0)
        backend.finish()
        assert np.flatnonzero(words_of(descriptor) != RAMP).tolist() == list(
            range(offset // 4, offset // 4 + 100)
        )
    assert not native.acquired


def test_host_and_device_never_share_one_native_import(native, open_backend):
    backend = open_backend("opencl")
    with sealed_memfd(RAMP) as descriptor:
        whole = backend.import_memory(descriptor, DmaBuf)
    with whole.subregion(0, 4096).map("r"), pytest.raises(ac.MappingError, match="mapped"):
        kernel(backend, "fill")((1,), whole.subregion(4096, 4096), 0)


def test_read_only_descriptor_is_imported_read_only(native, open_backend):
    backend = open_backend("opencl", require_zero_copy=True)
    with sealed_memfd(RAMP) as descriptor, open(f"/proc/self/fd/{descriptor}", "rb") as reopened:
        region = backend.import_memory(reopened.fileno(), DmaBuf)
    out = backend.allocate(RAMP.nbytes)
    kernel(backend, "add")((len(RAMP),), region, out, 0)
    assert (read(out) == RAMP).all()
    assert native.buffers


def test_failed_launch_releases_what_it_acquired(driver, open_backend):
    driver.extensions = KHR
    backend = open_backend("opencl-memfd")
    with pytest.raises((ac.KernelError, ValueError)):
        kernel(backend, "fill")((1 << 20,), backend.allocate(4 << 20), 0, local_size=(1 << 20,))
    assert driver.calls == ["khr", "acquire", "release"]


def test_cl_buffer_is_acquired_except_while_mapped(driver, open_backend):
    driver.extensions = KHR
    backend = open_backend("opencl-memfd")
    region = backend.allocate(4096)
    buffer = region.cl_buffer(backend.queue)
    kernel(backend, "fill")((1024,), region, 1)
    assert driver.acquired
    with region.map("r"):
        assert not driver.acquired
    assert driver.acquired
    del buffer
    backend.close()
    assert not driver.acquired


def test_arm_imports_host_memory_and_falls_back_on_a_shared_page(driver, open_backend):
    driver.extensions = ARM
    backend, words = open_backend("opencl"), placed(1024)
    halves = [backend.import_memory(words[:250]), backend.import_memory(words[512:])]
    for half in halves:
        kernel(backend, "fill")((half.size // 4,), half, 1)
    backend.finish()
    assert words.tolist() == [1] * 250 + [0] * 262 + [1] * 512
    assert (driver.calls, len(driver.buffers)) == (["arm host"] * 2, 1)


@pytest.mark.parametrize("setup", ["opencl-memfd", "opencl-memfd-discrete", "host-memfd"])
def test_commands_through_our_mapping_are_synced(driver, open_backend, setup):
    backend = open_backend(setup)
    region, out = backend.allocate(4096), backend.import_memory(placed(1024))
    write(region, 1)
    driver.syncs.clear()
    kernel(backend, "add")((1024,), region, out, 1)
    assert driver.syncs[0] == (3 if backend.name == "host" else 1)
    backend.finish()
    assert driver.syncs[1:] == [driver.syncs[0] | 4]
    driver.syncs.clear()
    kernel(backend, "fill")((1024,), region, 5)
    assert (read(region) == 5).all()
    assert driver.syncs[-3:] == [3 | 4, 1, 1 | 4]
    assert driver.syncs[:-3] in ([3], [3, 3 | 4, 3])


def open_protected(open_backend):
    return open_backend("opencl-memfd", allocator_options={"protected": True}, protected_mode=True)


def test_protected_dma_buf_goes_by_the_arm_route_and_is_never_mapped(
    driver, open_backend, monkeypatch
):
    driver.extensions = ARM | {"cl_arm_import_memory_protected"}
    backend = open_protected(open_backend)
    monkeypatch.delattr(host, "map_descriptor")
    with sealed_memfd(RAMP) as descriptor:
        frame, scratch = backend.import_memory(descriptor, Protected), backend.allocate(8192)
        kernel(backend, "add")((2048,), frame, scratch, 1)
        kernel(backend, "add")((2048,), scratch, frame, 1)
        backend.finish()
        assert (words_of(descriptor) == RAMP + 2).all()
    assert (driver.calls, driver.syncs) == (["arm protected"] * 2, [])


def test_protected_dma_buf_has_no_other_route(driver, open_backend):
    driver.extensions = ARM | KHR
    backend = open_protected(open_backend)
    with pytest.raises(ac.MemoryImportError, match="cl_arm_import_memory_protected"):
        backend.allocate(4096)
    assert (driver.calls, backend.stats().reserved_bytes) == ([], 0)


def test_real_loader_answers_for_a_driver_without_the_extensions(open_backend):
    platform = open_backend("opencl").device.platform
    assert native_import.entry_point(platform, "clGetDeviceInfo")
    assert not native_import.entry_point(platform, "clNoSuchFunctionARM")
    assert not native_import.entry_point(platform, "clNoSuchFunction")
