"""The two native import routes, on the profiles of drivers that have them."""

import os

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import allocator_core as ac
import arm_nn
from allocator_core.backends.opencl import native_import
from allocator_core.system import host
from profiles.khronos import ExternalMemory
from support import kernel, open_descriptors, placed, read, sealed_memfd, words_of, write

DmaBuf, Protected = ac.MemorySource.DmaBuf, ac.MemorySource.DmaBufProtected
ARM = {"cl_arm_import_memory", "cl_arm_import_memory_host", "cl_arm_import_memory_dma_buf"}
KHR = {"cl_khr_external_memory", "cl_khr_external_memory_dma_buf"}
RAMP = np.arange(2048, dtype=np.uint32)


@pytest.fixture
def mali(profile):
    return profile("early_mali", dma_bufs=True)


@pytest.fixture
def intel(profile):
    return profile("intel", dma_bufs=True)


@pytest.fixture(params=["mali", "intel"])
def native(request):
    return request.getfixturevalue(request.param)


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
    mali, open_backend, extensions, lists_dma_buf, refuses, calls
):
    ExternalMemory(mali).handle_types = [0x2060, 0x2067] if lists_dma_buf else []
    mali.extensions, mali.refuses_imports = extensions, refuses
    backend = open_backend("opencl")
    add = kernel(backend, "add")
    with sealed_memfd(RAMP[:1001]) as descriptor:
        before = open_descriptors()
        region = backend.import_memory(descriptor, DmaBuf)
        add((1001,), region, region, 1)
        assert (read(region) == RAMP[:1001] + 1).all()
        assert mali.calls == calls
        assert region.zero_copy == bool(calls and not refuses)
        assert os.path.sameopenfile(region.fileno(), descriptor)
        backend.close()
        assert not mali.imports
        assert open_descriptors() == before


@pytest.mark.parametrize(
    "setup",
    [
        "opencl-aligned_malloc-early_mali",
        "opencl-memfd-early_mali",
        "opencl-memfd-early_mali-dmabuf",
        "opencl-memfd-intel-dmabuf",
    ],
)
def test_arm_nn_values_hold_on_native_memory(open_backend, setup):
    # Intel's driver copies a caller's array that isn't whole cache lines.
    backend = open_backend(setup, require_zero_copy="mali" in setup)
    arm_nn.check_fully_connected(backend)
    arm_nn.check_relu(backend)
    arm_nn.check_convolution(backend, ["imported", "copied"])


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd"])
def test_mali_copies_none_of_a_plugins_host_memory(profile, open_backend, allocator):
    mali = profile("early_mali")
    backend = open_backend("opencl", allocator)
    frame = backend.allocate(1080 * 1920)
    write(frame, 7)
    kernel(backend, "add")(frame.size // 4, frame, frame, 1)
    assert set(read(frame)) == {8}
    assert (backend.stats().copied_bytes, mali.calls) == (0, ["arm host"])


def test_a_driver_with_no_sub_buffers_of_an_import_gets_copies(profile, open_backend):
    mali = profile("early_mali")
    mali.arm.makes_sub_buffers = False
    backend = open_backend("opencl")
    region = backend.allocate(8192)
    write(region, 1)
    kernel(backend, "fill")(1024, region.subregion(4096, 4096), 2)
    assert read(region).tolist() == [1] * 1024 + [2] * 1024
    assert (region.zero_copy, mali.imports) == (False, [])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("setup", ["opencl--early_mali", "opencl-memfd-intel-dmabuf"])
def test_tuning_works_on_native_memory(open_backend, setup, tmp_path):
    # Unless each trial starts from a true copy, this indexes far out of bounds.
    source = """kernel void hop(global uint *at) {
        size_t index = get_global_id(0);
        at[index + (at[index] - 7)] = 1u << 31;
    }"""
    backend = open_backend(setup, tuning="rapid", tuning_file=tmp_path / "tuning.json")
    region = backend.allocate(128)
    write(region, 7)
    backend.kernel(source, "hop")(32, region)
    assert set(read(region)) == {1 << 31}
    assert region.zero_copy
    assert "hop" in (tmp_path / "tuning.json").read_text()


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


@pytest.mark.parametrize("output", ["opencl-aligned_malloc", "opencl-memfd", "opencl-cl_mem"])
@pytest.mark.parametrize("was_exported", [False, True])
def test_an_input_is_released_once_the_output_is_seen(intel, open_backend, output, was_exported):
    intel.khronos.release_seconds = 0.05
    backend = open_backend(output)
    out = backend.allocate(RAMP.nbytes)
    with sealed_memfd(RAMP) as descriptor:
        frame = backend.import_memory(descriptor, DmaBuf)
    if was_exported:
        frame.cl_buffer(backend.queue)
    kernel(backend, "add")(len(RAMP), frame, out, 0)
    with out.map("r"):
        assert not intel.khronos.held


def test_an_import_is_released_by_free_after_the_callers_own_commands(intel, open_backend):
    backend = open_backend("opencl")
    with sealed_memfd(RAMP) as descriptor:
        frame = backend.import_memory(descriptor, DmaBuf)
    cl.enqueue_fill_buffer(backend.queue, frame.cl_buffer(backend.queue), np.uint32(1), 0, 4)
    frame.free()
    assert not intel.khronos.held


@pytest.mark.parametrize("name", ["early_mali", "mali"])
def test_pyopencls_arrays_get_memory_that_takes_transfers(profile, open_backend, name):
    profile(name)
    backend = open_backend("opencl")
    earlier = backend.allocate(RAMP.nbytes)
    allocator = ac.pyopencl_allocator(backend)
    earlier.free()
    array = pyopencl.array.to_device(backend.queue, RAMP, allocator=allocator)
    assert (array.get() == RAMP).all()
    assert backend.allocate(4096).zero_copy == (name == "mali")


def test_read_only_descriptor_is_imported_read_only(native, open_backend):
    backend = open_backend("opencl", require_zero_copy=True)
    with sealed_memfd(RAMP) as descriptor, open(f"/proc/self/fd/{descriptor}", "rb") as reopened:
        region = backend.import_memory(reopened.fileno(), DmaBuf)
    out = backend.allocate(RAMP.nbytes)
    kernel(backend, "add")((len(RAMP),), region, out, 0)
    assert (read(out) == RAMP).all()
    assert native.imports


def test_failed_launch_releases_what_it_acquired(intel, open_backend):
    backend = open_backend("opencl-memfd")
    with pytest.raises((ac.KernelError, ValueError)):
        kernel(backend, "fill")((1 << 20,), backend.allocate(4 << 20), 0, local_size=(1 << 20,))
    assert intel.calls == ["khr", "acquire", "release"]


def test_cl_buffer_is_acquired_except_while_mapped(intel, open_backend):
    backend = open_backend("opencl-memfd")
    region = backend.allocate(4096)
    buffer = region.cl_buffer(backend.queue)
    kernel(backend, "fill")((1024,), region, 1)
    backend.finish()
    assert intel.khronos.held
    with region.map("r"):
        assert not intel.khronos.held
    assert intel.khronos.held
    del buffer
    backend.close()
    assert not intel.khronos.held


def test_arm_imports_host_memory_and_falls_back_on_a_shared_page(profile, open_backend):
    mali = profile("mali")
    backend, words = open_backend("opencl"), placed(1024)
    halves = [backend.import_memory(words[:250]), backend.import_memory(words[512:])]
    for half in halves:
        kernel(backend, "fill")((half.size // 4,), half, 1)
    backend.finish()
    assert words.tolist() == [1] * 250 + [0] * 262 + [1] * 512
    assert (mali.calls, len(mali.imports)) == (["arm host"] * 2, 1)


def open_protected(open_backend):
    return open_backend("opencl-memfd", allocator_options={"protected": True}, protected_mode=True)


def test_protected_dma_buf_goes_by_the_arm_route_and_is_never_mapped(
    mali, open_backend, monkeypatch
):
    backend = open_protected(open_backend)
    monkeypatch.delattr(host, "map_descriptor")
    with sealed_memfd(RAMP) as descriptor:
        frame, scratch = backend.import_memory(descriptor, Protected), backend.allocate(8192)
        kernel(backend, "add")((2048,), frame, scratch, 1)
        kernel(backend, "add")((2048,), scratch, frame, 1)
        backend.finish()
        assert (words_of(descriptor) == RAMP + 2).all()
    assert (mali.calls, mali.dma_bufs.syncs) == (["arm protected"] * 2, [])


def test_protected_dma_buf_has_no_other_route(mali, open_backend):
    ExternalMemory(mali)
    mali.extensions = ARM | KHR
    backend = open_protected(open_backend)
    with pytest.raises(ac.MemoryImportError, match="cl_arm_import_memory_protected"):
        backend.allocate(4096)
    assert (mali.calls, backend.stats().reserved_bytes) == ([], 0)


def test_real_loader_answers_for_a_driver_without_the_extensions(open_backend):
    platform = open_backend("opencl").device.platform
    assert native_import.entry_point(platform, "clGetDeviceInfo")
    assert not native_import.entry_point(platform, "clNoSuchFunctionARM")
    assert not native_import.entry_point(platform, "clNoSuchFunction")
