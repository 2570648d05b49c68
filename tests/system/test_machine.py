"""On a stand-in for the cgroup file system, since making a real cgroup needs root."""

import contextlib

import pytest

import allocator_core as ac
from allocator_core.system import machine
from support import MIB


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Sets figures in MiB for the cgroup above this process's, on a machine of 1,000 MiB."""
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_MEMINFO", tmp_path / "meminfo")

    def set_figures(version, files, stat=None, swap=0):
        box = tmp_path / ("box" if version == 2 else "memory/box")
        (box / "job").mkdir(parents=True, exist_ok=True)
        (box / "job" / "memory.max").write_text("max\n")
        membership = "0::/box/job" if version == 2 else "4:memory:/box/job"
        (tmp_path / "membership").write_text(f"2:cpu:/other\n{membership}\n")
        for name, size in files.items():
            (box / f"memory.{name}").write_text(f"{size * MIB}\n")
        lines = [f"{name} {size * MIB}\n" for name, size in (stat or {}).items()]
        (box / "memory.stat").write_text("".join(lines))
        sizes = {"MemTotal": 1000, "MemAvailable": 900, "SReclaimable": 7}
        sizes |= {"SwapTotal": swap, "SwapFree": swap}
        lines = [f"{name}: {size << 10} kB\n" for name, size in sizes.items()]
        (tmp_path / "meminfo").write_text("".join(lines))

    return set_figures


def test_what_the_kernel_can_reclaim_is_not_used(cgroup):
    stat = {"shmem": 1, "inactive_file": 20, "slab_reclaimable": 40, "slab_unreclaimable": 3}
    cgroup(2, {"max": 100, "current": 90}, stat)
    assert (machine.total_memory(), machine.available_memory()) == (100 * MIB, 70 * MIB)
    files = {"limit_in_bytes": 100, "usage_in_bytes": 90, "kmem.usage_in_bytes": 9}
    cgroup(1, files, {"inactive_file": 1, "total_inactive_file": 20})
    assert (machine.total_memory(), machine.available_memory()) == (100 * MIB, 37 * MIB)


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (2, {"max": 100, "current": 90, "swap.max": 50, "swap.current": 20}),
        (
            1,
            {"limit_in_bytes": 100, "usage_in_bytes": 90}
            | {"memsw.limit_in_bytes": 150, "memsw.usage_in_bytes": 110},
        ),
    ],
)
def test_a_cgroups_swap_is_room(cgroup, version, files):
    cgroup(version, files, swap=500)
    assert machine.total_memory() == 150 * MIB
    assert (machine.available_memory(), machine.available_memory(True)) == (40 * MIB, 10 * MIB)


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd"])
def test_an_open_backend_follows_a_limit_that_is_raised(cgroup, allocator):
    cgroup(2, {"max": 20, "current": 0})
    with ac.open_backend("host", allocator) as backend:
        with pytest.raises(ac.OutOfMemoryError, match=r"at most 20\.0 MiB"):
            backend.allocate(24 * MIB)
        cgroup(2, {"max": 200})
        assert backend.allocate(24 * MIB).size == 24 * MIB


@pytest.fixture
def set_available(tmp_path, monkeypatch):
    meminfo = tmp_path / "meminfo"
    monkeypatch.setattr(machine, "_MEMINFO", meminfo)
    monkeypatch.setattr(machine, "_cgroups", list)
    return lambda memory, swap=0: meminfo.write_text(
        f"MemAvailable:  {memory >> 10} kB\nSwapFree:  {swap >> 10} kB\n"
    )


def test_swap_is_no_room_for_pinned_pages(set_available):
    set_available(50 * MIB, swap=100 * MIB)
    ac.require_memory(80 * MIB)
    with pytest.raises(MemoryError, match=r"available: 50\.0 MiB, for 80\.0 MiB"):
        ac.require_memory(80 * MIB, pinned=True)


def test_small_requests_are_refused_before_they_add_up_to_too_much(set_available):
    left = 60 * MIB
    with contextlib.suppress(MemoryError):
        while left >= 0:
            set_available(left)
            ac.require_memory(MIB)
            left -= MIB
    assert 0 <= left <= 17 * MIB


def test_the_kernel_is_asked_for_the_size_of_a_huge_page(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_HUGE_PAGE_SIZE", tmp_path / "size")
    monkeypatch.setattr("mmap.PAGESIZE", 16 << 10)
    assert machine.huge_page_size() == 32 << 20
    (tmp_path / "size").write_text("1048576\n")
    assert machine.huge_page_size() == 1 << 20
