"""On a stand-in for the cgroup file system, since making a real cgroup needs root."""

import pytest

from allocator_core.memory import machine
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
