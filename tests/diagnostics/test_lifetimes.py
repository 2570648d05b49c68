import random

import pytest

import allocator_core as ac
from allocator_core.planning.lifetime_csv import read_blocks


def test_the_fullest_step_of_the_export_is_the_peak(open_backend, tmp_path):
    backend, choose, live = open_backend("host"), random.Random(1), {}
    with ac.Tracer(backend) as tracer:
        for _ in range(500):
            live[choose.randrange(20)] = backend.allocate(choose.randrange(10_000))
    tracer.snapshot().export_lifetimes(tmp_path / "a.csv")
    blocks = read_blocks(tmp_path / "a.csv").lifetimes
    assert len(blocks) == 500
    assert ac.plan_offsets(blocks.values()).lower_bound == backend.stats().peak_bytes


def test_a_files_name_stays_text(open_backend, tmp_path):
    backend = open_backend("host")
    with ac.Tracer(backend) as tracer:
        exec(compile("backend.allocate(5)", "/x/=1+1,\udcff.py", "exec"), {"backend": backend})
    tracer.snapshot().export_lifetimes(tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == '"\'=1+1,\\udcff.py:1#0",0,1,5'


def test_a_trace_that_outran_its_history_is_not_exported(open_backend, tmp_path):
    backend = open_backend("host")
    with ac.Tracer(backend, history=2) as tracer:
        for _ in range(5):
            backend.allocate(1)
    with pytest.raises(ValueError, match=r"kept 2 of its 5 regions.*history="):
        tracer.snapshot().export_lifetimes(tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())
