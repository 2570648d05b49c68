"""Every rule of the profiles can fire. Where it can be, it is broken through the backend."""

import ast
import ctypes
import os
import types
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
import profiles
from allocator_core.backends.opencl import native_import
from allocator_core.backends.opencl.native_import import ExternalStorage
from profiles.arm import BAN
from support import KERNELS, held, kernel, placed, sealed_memfd

FLAGS = cl.mem_flags
HOST, DMA_BUF, PROTECTED = [0x40B2, 0x40B3], [0x40B2, 0x40B4], [0x40B2, 0x40B4, 0x40B5, 1]
ACQUIRE, RELEASE = (f"clEnqueue{verb}ExternalMemObjectsKHR" for verb in ("Acquire", "Release"))
BREAKERS = []


def breaks(name, rule):
    return lambda breaker: BREAKERS.append((name, rule, breaker)) or breaker


class Scene(types.SimpleNamespace):
    """A backend on a profile, and the means to go behind its back."""

    def call(self, name, *arguments):
        return native_import.Driver(self.backend._queues).function(name)(*arguments)

    def by_arm(self, properties, pointer=None, size=4096, flags=FLAGS.READ_WRITE):
        descriptor = ctypes.c_int(self.descriptor)
        listed = (ctypes.c_ssize_t * (len(properties) + 1))(*properties)
        pointer = pointer or ctypes.addressof(descriptor)
        arguments = self.backend.context.int_ptr, flags, listed, pointer, size, ctypes.c_int32()
        handle = self.call("clImportMemoryARM", *arguments)
        return handle and cl.Buffer.from_int_ptr(handle, retain=False)

    def by_khr(self, kind=0x2067, flags=FLAGS.READ_WRITE):
        listed = (ctypes.c_uint64 * 3)(kind, os.dup(self.descriptor), 0)
        arguments = self.backend.context.int_ptr, listed, flags, 4096, None, None
        return cl.Buffer.from_int_ptr(self.call("clCreateBufferWithProperties", *arguments), False)

    def hand_over(self, name, buffer):
        buffers = (ctypes.c_void_p * 1)(buffer.int_ptr)
        self.call(name, self.backend.queue.int_ptr, 1, buffers, 0, None, None)

    def region(self):
        return self.backend.import_memory(self.descriptor, ac.MemorySource.DmaBuf)

    def fill(self, buffer, queue=None):
        program = self.backend._programs.build(KERNELS["opencl"]["fill"])
        fill = cl.Kernel(program, "fill")
        fill.set_arg(0, buffer)
        fill.set_arg(1, np.uint32(1))
        return cl.enqueue_nd_range_kernel(queue or self.backend.queue, fill, (1,), None)


@breaks("mali", "known properties only")
def unknown_property(scene):
    scene.by_arm([*DMA_BUF, 0x1234, 1])


@breaks("mali", "a reported type")
def unreported_type(scene):
    scene.driver.extensions.remove("cl_arm_import_memory_dma_buf")
    scene.by_arm(DMA_BUF)


@breaks("mali", "whole cache lines")
def part_of_a_line(scene):
    scene.by_arm(DMA_BUF, size=4004)


@breaks("mali", "valid flags")
def invalid_flag(scene):
    scene.by_arm(DMA_BUF, flags=FLAGS.COPY_HOST_PTR)


@breaks("mali", "protected has no host access")
def readable_protected_memory(scene):
    scene.by_arm(PROTECTED, flags=FLAGS.HOST_READ_ONLY)


@breaks("mali", "no profiling of protected memory")
def timed_protected_memory(scene):
    timed = cl.command_queue_properties.PROFILING_ENABLE
    buffer = scene.by_arm(PROTECTED)
    scene.fill(buffer, cl.CommandQueue(scene.backend.context, None, timed)).wait()


@breaks("mali", "starts on a cache line")
def inside_a_line(scene):
    scene.by_arm(HOST, scene.words.ctypes.data + 4)


@breaks("mali", "no host import of a dma-buf")
def mapping_of_a_dma_buf(scene):
    with scene.region().map("r") as array:
        scene.by_arm(HOST, array.ctypes.data)


@breaks("mali", "within the allocation")
def past_the_end(scene):
    scene.by_arm(DMA_BUF, size=1 << 20)


@breaks("mali", "the descriptor's access prevails")
def writing_a_read_only_descriptor(scene):
    with open(f"/proc/self/fd/{scene.descriptor}", "rb") as reopened:
        scene.descriptor = reopened.fileno()
        scene.by_arm(DMA_BUF)


@breaks("mali", BAN)
def command_beside_a_map(scene):
    whole = scene.region()
    buffer = whole.subregion(4096, 4096).cl_buffer(scene.backend.queue)
    with whole.subregion(0, 4096).map("r"):
        scene.fill(buffer).wait()


@breaks("mali", BAN)
def map_beside_a_command(scene):
    region = scene.backend.import_memory(scene.words)
    other = scene.open_backend("host").import_memory(scene.descriptor, ac.MemorySource.DmaBuf)
    with held(scene.backend.queue):
        kernel(scene.backend, "add")(1, region, scene.region().subregion(4096, 4), 0)
        other.subregion(0, 4).map("r").array.sum()


@breaks("early_mali", "no transfer on an import before 1.1.0")
def copy_command(scene):
    scene.monkeypatch.setattr(scene.backend._copier, "_has_command", True)
    kernel(scene.backend, "fill")(1, scene.region().subregion(4, 4), 0)


@breaks("early_mali", "no transfer on an import before 1.1.0")
def read_command(scene):
    queue = scene.backend.queue
    cl.enqueue_copy(queue, scene.words[:1], scene.region().cl_buffer(queue))


@breaks("early_mali", "no transfer on an import before 1.1.0")
def map_command(scene):
    queue = scene.backend.queue
    buffer = scene.region().cl_buffer(queue)
    cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, (4,), "u1")[0].base.release(queue)


@breaks("early_mali", "no 64-bit integers")
def long_integer(scene):
    scene.backend.kernel("kernel void zero(global ulong *word) { *word = 0; }", "zero")


@breaks("intel", "one dma-buf handle")
def other_handle_type(scene):
    scene.by_khr(kind=0x2061)


@breaks("intel", "no host pointer")
def host_pointer_flag(scene):
    scene.by_khr(flags=FLAGS.ALLOC_HOST_PTR)


@breaks("intel", "an external object")
def ordinary_buffer(scene):
    scene.hand_over(ACQUIRE, cl.Buffer(scene.backend.context, FLAGS.READ_WRITE, 4))


@breaks("intel", "acquire only once")
def second_acquire(scene):
    buffer = scene.by_khr()
    scene.hand_over(ACQUIRE, buffer)
    scene.hand_over(ACQUIRE, buffer)


@breaks("intel", "release only once")
def release_with_no_acquire(scene):
    scene.hand_over(RELEASE, scene.by_khr())


@breaks("intel", "acquire before use")
def launch_with_no_acquire(scene):
    scene.monkeypatch.setattr(ExternalStorage, "acquire", lambda _: None)
    kernel(scene.backend, "fill")(1, scene.region(), 0)


@breaks("intel", "unmap before acquire")
def acquire_under_a_map(scene):
    with scene.region().map("r"):
        scene.hand_over(ACQUIRE, scene.by_khr())


@breaks("intel", "release before host access")
def map_with_no_release(scene):
    scene.monkeypatch.setattr(ExternalStorage, "hand_back", lambda _: False)
    region = scene.region()
    kernel(scene.backend, "fill")(1, region, 0)
    region.map("r").array.sum()


@breaks("intel", "release before host access")
def map_before_the_release_is_over(scene):
    buffer, other = scene.by_khr(), scene.open_backend("host")
    with held(scene.backend.queue):
        scene.hand_over(ACQUIRE, buffer)
        scene.hand_over(RELEASE, buffer)
        other.import_memory(scene.descriptor, ac.MemorySource.DmaBuf).map("r").array.sum()


@pytest.fixture
def scene(profile, open_backend, monkeypatch, name):
    driver = profile(name, dma_bufs=True)
    tools = {"monkeypatch": monkeypatch, "open_backend": open_backend, "words": placed(2048)}
    with sealed_memfd(np.zeros(2048)) as descriptor:
        scene = Scene(driver=driver, backend=open_backend("opencl"), descriptor=descriptor, **tools)
        yield scene
        scene.backend.close()


@pytest.mark.parametrize(
    ("name", "rule", "breaker"), BREAKERS, ids=[each[2].__name__ for each in BREAKERS]
)
def test_rule_fires(scene, name, rule, breaker):
    breaker(scene)
    scene.backend.finish()
    assert set(scene.driver.broken) == {rule}
    scene.driver.broken.clear()


def test_no_rule_lacks_a_breaker():
    files = Path(profiles.__file__).parent.glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    checks = [
        n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith("require")
    ]
    rules = {BAN if ast.unparse(n.args[1]) == "BAN" else n.args[1].value for n in checks}
    assert rules == {rule for _, rule, _ in BREAKERS}


@pytest.mark.parametrize("name", ["mali"])
def test_mali_refuses_a_page_while_another_import_has_it(scene, name):
    address = scene.words.ctypes.data
    first = scene.by_arm(HOST, address, size=1024)
    assert first
    assert not scene.by_arm(HOST, address + 2048, size=1024)
    del first
    assert scene.by_arm(HOST, address + 2048, size=1024)


@pytest.mark.parametrize(("name", "seen"), [("mali", 0), ("amd", 0), ("intel", 1)])
def test_use_host_ptr_on_a_shared_mapping_is_copied_as_the_vendor_does(scene, name, seen):
    scene.fill(cl.Buffer(scene.backend.context, FLAGS.USE_HOST_PTR, hostbuf=scene.words)).wait()
    assert scene.words[0] == seen
