"""`zero_copy` is established for each kind of mapping."""

import mmap

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
from allocator_core.backends.opencl import sharing_probe
from allocator_core.backends.opencl.sharing_probe import Sharing, SharingProbe
from profiles import DmaBufs
from support import Ledger, kernel, placed, read, sealed_memfd, write

WORDS = 1024
KINDS = ["private", "shared", "memfd", "descriptor", "file", "private file"]


@pytest.fixture
def lend(tmp_path):
    """Gives words on a kind of mapping, and the arguments that import them."""
    with sealed_memfd(np.zeros(WORDS)) as descriptor:

        def lend(kind):
            if kind == "private":
                pages = mmap.mmap(-1, 4 * WORDS, flags=mmap.MAP_PRIVATE)
            elif kind.endswith("file"):
                np.zeros(WORDS, np.uint32).tofile(tmp_path / "frame")
                pages = np.memmap(tmp_path / "frame", mode="r+" if kind == "file" else "c")
            else:
                pages = mmap.mmap(-1 if kind == "shared" else descriptor, 4 * WORDS)
            words = np.frombuffer(pages, np.uint32)
            return words, (descriptor, ac.MemorySource.DmaBuf) if kind == "descriptor" else (words,)

        yield lend


def frames_seen(backend, words, region):
    """What a kernel reads as the memory's owner writes 1, 2 and 3 to it."""
    out, seen = backend.import_memory(np.zeros(1, np.uint32)), []
    for value in (1, 2, 3):
        words[:] = value
        kernel(backend, "add")(1, region, out, 0)
        seen += read(out).tolist()
    return seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "in_place"), [("amd", KINDS[:1]), ("intel", KINDS[:4]), ("mali", KINDS[:4])]
)
def test_each_kind_of_mapping_has_its_own_verdict(open_backend, lend, name, in_place, kind):
    backend = open_backend(f"opencl--{name}")
    words, arguments = lend(kind)
    region = backend.import_memory(*arguments)
    assert frames_seen(backend, words, region) == [1, 2, 3]
    assert region.zero_copy == (kind in in_place)


@pytest.mark.unified_memory
@pytest.mark.parametrize("kind", KINDS)
def test_a_cpu_works_in_place_on_every_kind(open_backend, lend, kind):
    backend = open_backend("opencl")
    if backend.device.type & cl.device_type.GPU:
        pytest.skip("needs a CPU device")
    words, arguments = lend(kind)
    words[:] = 7
    region = backend.import_memory(*arguments)
    assert region.zero_copy
    assert set(words) == {7}
    assert frames_seen(backend, words, region) == [1, 2, 3]


@pytest.mark.parametrize("kind", ["descriptor", "file"])
def test_a_cpu_driver_that_copies_files_is_found_out(
    profile, open_backend, monkeypatch, lend, kind
):
    profile("amd")
    monkeypatch.setattr(cl.Device, "type", cl.device_type.CPU)
    monkeypatch.setattr(sharing_probe, "_found", {})
    backend = open_backend("opencl")
    words, arguments = lend(kind)
    assert frames_seen(backend, words, backend.import_memory(*arguments)) == [1, 2, 3]


def test_amds_profile_shows_stale_frames_to_a_false_verdict(open_backend, monkeypatch, lend):
    backend = open_backend("opencl--amd")
    monkeypatch.setattr(SharingProbe, "sharing", lambda *_: Sharing.MAPPED)
    words, arguments = lend("descriptor")
    words[:] = 1
    region, out = backend.import_memory(*arguments), backend.allocate(4)
    for value in (1, 2, 3):
        words[:] = value
        kernel(backend, "add")(1, region, out, 0)
        assert read(out) == 1


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd", Ledger])
def test_a_plugins_memory_is_judged_by_its_pages(open_backend, allocator):
    # The ledger's memory is `Malloc`, and a shared mapping all the same.
    backend = open_backend("opencl--amd", allocator() if callable(allocator) else allocator)
    region = backend.allocate(4 * WORDS)
    for value in (1, 2, 3):
        write(region, value)
        kernel(backend, "add")(WORDS, region, region, 10)
        assert set(read(region)) == {value + 10}
    assert region.zero_copy == (allocator == "aligned_malloc")


def test_an_array_of_numpys_is_judged_by_its_pages(open_backend):
    with ac.use_for_numpy(open_backend("host", Ledger())):
        words = np.zeros(1 << 18, np.uint32)
    backend = open_backend("opencl--amd")
    assert frames_seen(backend, words, backend.import_memory(words)) == [1, 2, 3]


def test_a_gpu_with_no_native_route_gets_a_copy_of_a_dma_buf(profile, open_backend, monkeypatch):
    DmaBufs(monkeypatch)
    profile("intel").khronos.handle_types = []
    assert not open_backend("opencl-memfd").allocate(4096).zero_copy


@pytest.mark.parametrize(("count", "in_place"), [(1024, True), (1022, False)])
def test_size_is_part_of_the_verdict(open_backend, count, in_place):
    backend, words = open_backend("opencl--intel"), placed(count)
    region = backend.import_memory(words)
    assert frames_seen(backend, words, region) == [1, 2, 3]
    assert region.zero_copy == in_place


@pytest.mark.parametrize("setup", ["opencl--mali", "opencl--amd", "opencl-memfd-discrete"])
def test_a_gpu_may_hold_on_to_pages(open_backend, setup):
    assert open_backend(setup).pins_memory()


@pytest.mark.unified_memory
def test_a_cpu_holds_on_to_none(open_backend):
    backend = open_backend("opencl")
    assert backend.pins_memory() == (not backend.device.type & cl.device_type.CPU)
