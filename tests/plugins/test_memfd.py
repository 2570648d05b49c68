import fcntl
import os

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import host, memfd
from allocator_core.system.host import HUGE_PAGE
from installing import output_of

SIZE = 100_001


@pytest.fixture
def descriptor():
    allocator = ac.load_allocator("memfd")
    descriptor = allocator.allocate(SIZE, 0)
    yield descriptor
    allocator.free(descriptor)
    assert not os.path.exists(f"/proc/self/fd/{descriptor}")


def test_pages_are_reserved(descriptor):
    status = os.fstat(descriptor)
    assert status.st_size == SIZE
    assert status.st_blocks * 512 >= SIZE


@pytest.mark.parametrize("size", [HUGE_PAGE, 2 * HUGE_PAGE + SIZE])
@pytest.mark.parametrize("contents", [b"", b"start"])
def test_a_large_memfd_has_its_exact_size_reserved_and_zeroed(size, contents):
    with open(ac.create_memfd(size, memoryview(contents), huge_pages=True), "rb") as file:
        assert os.fstat(file.fileno()).st_blocks * 512 >= size
        assert os.pread(file.fileno(), 2 * size, 0) == contents.ljust(size, b"\0")
        # The kernel would refuse this if a writable mapping were left.
        fcntl.fcntl(file, memfd.F_ADD_SEALS, memfd.SEAL_WRITE)


@pytest.mark.parametrize("size", [SIZE - 1, SIZE + 1])
def test_size_is_sealed(descriptor, size):
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, size)


def test_write_seal_can_still_be_added(descriptor):
    fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, memfd.SEAL_WRITE)
    with pytest.raises(PermissionError):
        os.write(descriptor, b"x")


def test_other_programs_do_not_inherit_it(descriptor):
    assert not os.get_inheritable(descriptor)


def test_more_than_the_machine_has_is_refused():
    with pytest.raises(MemoryError):
        ac.load_allocator("memfd").allocate(1 << 70, 0)


def test_failure_leaks_no_descriptor():
    leaked = output_of("""
        import os, resource, allocator_core as ac
        allocator = ac.load_allocator("memfd")
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        before = len(os.listdir("/proc/self/fd"))
        try:
            allocator.allocate(8192, 0)
        except OSError:
            print(len(os.listdir("/proc/self/fd")) - before)
    """)
    assert leaked == "0"


def test_a_process_without_huge_pages_gets_small_ones():
    reserved = output_of(f"""
        import ctypes, os, allocator_core as ac
        PR_SET_THP_DISABLE = 41
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        print(os.fstat(ac.create_memfd({2 * HUGE_PAGE}, huge_pages=True)).st_blocks * 512)
    """)
    assert reserved == str(2 * HUGE_PAGE)


def test_a_large_region_is_mapped_where_huge_pages_can_be_used():
    with ac.open_backend("host", "memfd") as backend, backend.allocate(HUGE_PAGE).map() as array:
        assert array.ctypes.data % HUGE_PAGE == 0


@pytest.mark.parametrize("has_udmabuf", [False, True])
@pytest.mark.parametrize("wanted", [None, False, True])
def test_by_default_a_memfd_stays_fit_for_udmabuf(monkeypatch, tmp_path, has_udmabuf, wanted):
    asked = []
    monkeypatch.setattr(host, "give_huge_pages", lambda _, size: asked.append(size))
    monkeypatch.setattr(memfd, "_UDMABUF_PATHS", [tmp_path if has_udmabuf else tmp_path / "none"])
    options = {} if wanted is None else {"huge_pages": wanted}
    os.close(ac.load_allocator("memfd", **options).allocate(2 * HUGE_PAGE, 0))
    os.close(ac.create_memfd(2 * HUGE_PAGE, **options))
    assert len(asked) == 2 * (not has_udmabuf if wanted is None else wanted)


def test_a_process_short_of_address_space_gets_small_pages():
    reserved = output_of(f"""
        import mmap, os, resource
        from allocator_core import create_memfd
        used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + {HUGE_PAGE}, resource.RLIM_INFINITY))
        print(os.fstat(create_memfd({2 * HUGE_PAGE}, huge_pages=True)).st_blocks * 512)
    """)
    assert reserved == str(2 * HUGE_PAGE)


@pytest.mark.parametrize("shape", [10, (2, 5), (0, 3)])
def test_contents_are_counted_in_bytes(shape):
    contents = np.ones(shape, np.float32)
    with open(ac.create_memfd(8, contents.data), "rb") as file:
        assert os.pread(file.fileno(), 100, 0) == contents.tobytes()[:8].ljust(8, b"\0")
