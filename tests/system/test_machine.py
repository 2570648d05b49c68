"""On a stand-in for the cgroup file system, since making a real cgroup needs root."""

import contextlib

import pytest

import allocator_core as ac
from allocator_core.system import machine
from support import MIB


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "prefix"),
    [
        ("0::/box/job", "box", "memory.max", "memory.current", ""),
        (
            "4:memory:/box/job",
            "memory/box",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
)
def test_a_cgroup_above_this_one_bounds_the_memory(
    tmp_path, monkeypatch, membership, folder, limit, usage, prefix
):
    box = tmp_path / folder
    (box / "job").mkdir(parents=True)
    (box / "job" / limit).write_text("max\n")
    (box / limit).write_text(f"{100 * MIB}\n")
    (box / usage).write_text(f"{90 * MIB}\n")
    (box / "memory.stat").write_text(f"shmem {MIB}\n{prefix}inactive_file {20 * MIB}\n")
    (tmp_path / "membership").write_text(f"2:cpu:/other\n{membership}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_limited_cgroups", machine._limited_cgroups.__wrapped__)
    assert machine.total_memory.__wrapped__() == 100 * MIB
    assert machine.available_memory() == 30 * MIB


@pytest.fixture
def set_available(tmp_path, monkeypatch):
    meminfo = tmp_path / "meminfo"
    monkeypatch.setattr(machine, "_MEMINFO", meminfo)
    monkeypatch.setattr(machine, "_limited_cgroups", list)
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
