import fcntl
import os

import pytest

import allocator_core as ac
from allocator_core.memory import memfd
from installing import run_python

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
    leaked = run_python("""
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
