"""A library that ignores an array's read-only flag harms nobody."""

import ctypes
import fcntl
import mmap
import os

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.regions import lending, pins, written_pages
from allocator_core.system import memfd
from support import kernel, read, run_python, sealed_memfd

DmaBuf = ac.MemorySource.DmaBuf
WORDS = 8192


@pytest.fixture
def shared():
    """A descriptor that its receiver can't write, and its sender's words."""
    with sealed_memfd([7] * WORDS) as descriptor:
        words = np.frombuffer(mmap.mmap(descriptor, 0), np.uint32)
        fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, memfd.SEAL_FUTURE_WRITE)
        yield descriptor, words


def scribble(array):
    ctypes.memset(array.ctypes.data, 0, array.nbytes)


def test_a_write_reaches_no_sender_kernel_or_other_import(backend, shared):
    descriptor, words = shared
    region, other = (backend.import_memory(descriptor, DmaBuf) for _ in range(2))
    out = backend.allocate(4 * WORDS)
    with region.map("r") as data:
        assert (type(data), data.flags.writeable) == (np.ndarray, False)
        assert data.ctypes.data == region.address
        scribble(data)
        assert not np.asarray(region).any()
        assert set(words) == set(read(other)) == {7}
        if backend.name != "host":
            kernel(backend, "add")(WORDS, region, out, 1)
            assert set(read(out)) == {8}


@pytest.mark.guest
@pytest.mark.parametrize("kernel_tells", [True, False])
def test_written_pages_go_with_the_last_array(open_backend, shared, monkeypatch, kernel_tells):
    if not kernel_tells:
        for module in pins, written_pages:
            monkeypatch.setattr(module, "kernel_shows_writes", lambda: False)
    descriptor, words = shared
    region = open_backend("host").import_memory(descriptor, DmaBuf)
    for number in range(1, 20):
        words[:] = number
        view = np.from_dlpack(region).view(np.uint32)
        assert set(view) == {number}
        if number % 3:
            view[number * 400] = 0
        del view


def test_an_unwritten_mapping_keeps_its_pages(open_backend, shared, monkeypatch):
    if not written_pages.kernel_shows_writes():
        pytest.skip("this kernel doesn't tell which pages were written")
    region, drops = open_backend("host").import_memory(shared[0], DmaBuf), []
    monkeypatch.setattr(written_pages.host, "drop_pages", lambda *_: drops.append(None))
    for _ in range(10):
        assert set(read(region)) == {7}
        mmap.mmap(-1, 4096)[0] = 1  # a page fault elsewhere
    assert not drops


def test_a_closed_descriptor_loses_no_protection(open_backend, shared):
    region = open_backend("host").import_memory(shared[0], DmaBuf)
    lending.close_descriptor(region)
    for _ in range(2):
        scribble(np.asarray(region))
        assert set(read(region)) == {7}


def test_a_forked_child_sees_no_page_that_it_wrote_before(open_backend, shared):
    region = open_backend("host").import_memory(shared[0], DmaBuf)
    read(region)
    if not (child := os.fork()):
        scribble(np.asarray(region))
        os._exit(set(read(region)) != {7})
    assert os.waitpid(child, 0)[1] == 0


def test_locked_memory_still_follows_its_writer():
    output = run_python("""
        import ctypes, fcntl
        with sealed_memfd([7] * 1024) as descriptor:
            words = np.frombuffer(mmap.mmap(descriptor, 0), np.uint32)
            fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, memfd.SEAL_FUTURE_WRITE)
            region = ac.open_backend("host").import_memory(descriptor, ac.MemorySource.DmaBuf)
        address = np.asarray(region).ctypes.data
        assert not ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(4096))
        words[:] = 8
        print(set(read(region).tolist()))
    """)
    assert output == "{8}\n"


def test_in_place_work_by_real_libraries(open_backend, shared):
    torch = pytest.importorskip("torch")
    tensor = open_backend("host").tensor(WORDS, np.int32, import_flags=DmaBuf)
    tensor.import_memory(shared[0], DmaBuf)
    with tensor.map("r") as pixels:
        assert set(torch.from_dlpack(pixels).neg_().tolist()) == {-7}
    del pixels
    assert set(torch.from_dlpack(tensor).add_(1).tolist()) == {8}
    assert set(tensor.numpy()) == set(shared[1]) == {7}


def test_memory_with_no_memfd_goes_to_dlpack_as_a_counted_copy(open_backend):
    backend, original = open_backend("host"), bytes([1, 2, 3, 4])
    region = backend.import_memory(original)
    with region.map("r") as data:
        for subject in region, data, data[1:]:
            np.from_dlpack(subject)[:] = 0
            with pytest.raises(BufferError, match="no memfd"):
                np.from_dlpack(subject, copy=False)
    assert (list(original), backend.stats().copied_bytes) == ([1, 2, 3, 4], 11)


@pytest.mark.parametrize(("read_only", "copy"), [(False, None), (False, True), (True, None)])
def test_a_copied_export_says_so(open_backend, read_only, copy):
    region = open_backend("host").import_memory(bytes(4) if read_only else bytearray(4))
    capsule = region.__dlpack__(max_version=(1, 0), copy=copy)
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert ctypes.c_uint64.from_address(managed + 24).value == (2 if read_only or copy else 0)
