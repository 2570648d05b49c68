"""Arrays on a plugin whose memory is a file on disk."""

import mmap
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.pool import supply
from allocator_core.system import address_space, file_mappings, host
from realistic import DiskSpill, Pages, PurgingDiskSpill, address_of
from support import MIB, mapping_flags, run_python

GIB = 1 << 30


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.parametrize("allocator", [DiskSpill, PurgingDiskSpill])
def test_zeros_larger_than_the_machine_touch_nothing(allocator):
    size = max(32 * GIB, 2 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    with ac.open_backend("host", allocator(capacity=4 * size)) as backend:
        before = resident()
        with ac.use_for_numpy(backend):
            array = np.zeros(size + 3, np.uint8)
        assert resident() - before < 32 * MIB
        assert (array[0], array[size // 2], array[-1]) == (0, 0, 0)


class Advised(DiskSpill):
    """Advice on a part splits a mapping, as the pool's own does where files get huge pages."""

    def allocate(self, size, alignment):
        pages = super().allocate(size, alignment)
        pages.madvise(mmap.MADV_RANDOM, 4 * MIB, 4 * MIB)
        return pages


class TwoFiles(DiskSpill):
    def allocate(self, size, alignment):
        pages = super().allocate(size, alignment)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.write(b"left over" * MIB)
            file.flush()
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | host.MAP_FIXED
            host.libc.mmap(address_of(pages) + 4 * MIB, 8 * MIB, access, flags, file.fileno(), 0)
        return pages


@pytest.mark.parametrize("allocator", [Advised, TwoFiles])
def test_zeros_across_several_mappings_touch_nothing(allocator):
    with ac.open_backend("host", allocator()) as backend:
        before = resident()
        with ac.use_for_numpy(backend):
            array = np.zeros(200 * MIB + 5, np.uint8)
        assert resident() - before < 32 * MIB
        assert not array[: 16 * MIB].any()


def test_reading_ahead_is_not_taken_for_huge_pages(monkeypatch):
    monkeypatch.setattr(supply, "gets_huge_pages", lambda *_: True)
    with ac.open_backend("host", PurgingDiskSpill()) as backend:
        array = np.asarray(backend.allocate(64 * MIB))
        assert "hg" not in mapping_flags(array.ctypes.data)


def test_the_pieces_of_a_split_mapping_count_as_one():
    with Advised().allocate(16 * MIB, 0) as pages:
        start = address_of(pages)
        assert (start, start + 16 * MIB) in [each[:2] for each in address_space.shared_mappings()]


@pytest.mark.parametrize("has_descriptor", [True, False])
def test_zeros_on_a_used_file_are_zeros(monkeypatch, has_descriptor):
    if not has_descriptor:
        monkeypatch.setattr(file_mappings, "_ways_to_file", lambda _: ())
    with ac.open_backend("host", DiskSpill()) as backend, ac.use_for_numpy(backend):
        used = np.empty(40 * MIB + 5, np.uint8)
        used[:: 3 * MIB] = used[-1] = 7
        address = used.ctypes.data
        del used
        before = resident()
        array = np.zeros(40 * MIB + 5, np.uint8)
        assert resident() - before < 8 * MIB
        assert array.ctypes.data == address
        assert not array.any()


def test_zeros_keep_the_space_that_a_plugin_reserved():
    with tempfile.TemporaryFile(dir="/var/tmp") as file:

        class Reserving(DiskSpill):
            def allocate(self, size, alignment):
                os.posix_fallocate(file.fileno(), 0, size)
                os.pwrite(file.fileno(), b"left over", size // 4)
                return mmap.mmap(file.fileno(), size)

        with ac.open_backend("host", Reserving(), pool=False) as backend:
            with ac.use_for_numpy(backend):
                array = np.zeros(40 * MIB, np.uint8)
            assert os.fstat(file.fileno()).st_blocks * 512 >= array.size
            assert not array.any()


FORK = """
    from pathlib import Path
    from realistic import DiskSpill
    from allocator_core.system import file_mappings
    def anonymous():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10
    {setup}
    backend = ac.open_backend("host", DiskSpill())
    with ac.use_for_numpy(backend):
        array = np.zeros({size}, np.uint8)
    array[: 48 * MIB] = array[-1] = 1
    before = anonymous()
    (wait, go) = os.pipe()
    if not os.fork():
        os.read(wait, 1)
        print(array[[0, 1, 48 * MIB - 1, 48 * MIB, -1]], anonymous() - before < 16 * MIB)
        array[0] = 3
        if {generations} > 1 and not os.fork():
            print(array[0], flush=True)
            array[0] = 4
            os._exit(0)
        if {generations} > 1:
            os.wait()
        print(array[0], flush=True)
        os._exit(0)
    array[1] = 2
    os.write(go, b"!")
    os.wait()
    print(array[:2])
"""


@pytest.mark.parametrize(
    ("setup", "size"),
    [("", 32 * GIB), ("file_mappings._ways_to_file = lambda _: ()", 64 * MIB)],
    ids=["with a descriptor", "with none"],
)
def test_a_fork_leaves_each_process_its_own_array_on_disk(setup, size):
    printed = run_python(FORK.format(setup=setup, size=size, generations=2))
    assert printed == "[1 1 1 0 1] True\n3\n3\n[1 2]\n"


def test_with_no_room_on_disk_a_childs_writes_stay_its_own():
    full = "os.statvfs = lambda _: os.statvfs_result([4096] * 2 + [0] * 8)"
    program = FORK.format(setup=full, size=32 * GIB, generations=1)
    printed = run_python(program, noise=r".*RuntimeWarning: cannot copy the arrays.*'spawn'.\n")
    assert printed == "[1 2 1 0 1] True\n3\n[1 2]\n"


def test_a_child_cuts_its_new_arrays_from_its_own_copy_of_an_arena():
    printed = run_python("""
        import mmap, tempfile
        from realistic import CarveOut, address_of
        plugin = CarveOut(64 * MIB)
        with tempfile.TemporaryFile(dir="/var/tmp") as file:
            file.truncate(plugin.size)
            plugin.pages = mmap.mmap(file.fileno(), plugin.size)
        plugin.base = address_of(plugin.pages)
        with ac.open_backend("host", plugin, pool=False) as backend, ac.use_for_numpy(backend):
            inherited = np.ones(MIB, "u1")
            (wait, go), child = os.pipe(), os.fork()
            if not child:
                os.read(wait, 1)
                np.full(MIB, 2, "u1")
                os._exit(0)
            mine = np.full(MIB, 1, "u1")
            os.write(go, b"!")
            os.wait()
            print(mine.max())
    """)
    assert printed == "1\n"


class SharedPages(Pages):
    def allocate(self, size, alignment):
        return mmap.mmap(-1, size)

    purge = PurgingDiskSpill.purge


def test_zeros_on_shared_pages_need_no_privilege(monkeypatch):
    monkeypatch.setattr(file_mappings, "_ways_to_file", lambda _: ())
    with ac.open_backend("host", SharedPages()) as backend, ac.use_for_numpy(backend):
        np.empty(100 * MIB, np.uint8)[:: 10 * MIB] = 7
        before = resident()
        array = np.zeros(100 * MIB, np.uint8)
        assert resident() - before < 8 * MIB
        assert not array[:: 10 * MIB].any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_array_that_a_fork_has_copied_is_reused_and_stays_the_childs():
    backend = ac.open_backend("host", SharedPages(), limit=32 * MIB)
    with backend, ac.use_for_numpy(backend):
        _kept = np.ones(MIB, np.uint8)
        for value in range(1, 8):
            array, (wait, wake) = np.full(10 * MIB, value, np.uint8), os.pipe()
            if not (child := os.fork()):
                os.close(wake)
                os.read(wait, 1)
                os._exit(int(array.min()))
            try:
                del array
                np.full(10 * MIB, 0, np.uint8)
            finally:
                os.close(wait)
                os.close(wake)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == value
