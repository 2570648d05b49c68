import ctypes.util
import importlib
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_a_row_shows_the_usual_peer_and_the_best_one(load):
    tuned = {"slow": [3e-3, 6e-3, 3e-3], "fast": [5e-4, 1e-3, 5e-4]}
    row = load("harness").from_samples("a|b", "plain", [1e-3, 2e-3, 1e-3], [4e-3] * 3, tuned=tuned)
    assert load("tables").markdown([row], with_spread=False).splitlines() == [
        "| work | ours | the usual way | ratio | the best hand-tuned way | ratio |",
        "| --- | --- | --- | --- | --- | --- |",
        "| a&#124;b | 1 ms | plain: 4 ms | 4.00x | fast: 500 µs | 0.50x |",
    ]


def test_the_usual_way_is_the_best_where_tuning_loses(load):
    row = load("harness").from_figures("size", "plain", 100, 200, tuned={"tuned": 300})
    assert (row.best.name, row.best.ratio) == ("plain", 2)


def test_a_missing_malloc_is_skipped_by_name(load, monkeypatch):
    mallocs = load("mallocs")
    monkeypatch.setattr(ctypes.util, "find_library", {"jemalloc": "libjemalloc.so.2"}.get)
    monkeypatch.setattr(mallocs, "tuned_mallocs", mallocs.tuned_mallocs.__wrapped__)
    assert list(mallocs.tuned_mallocs()) == ["tuned glibc", "jemalloc"]
    assert "mimalloc is not installed, and was skipped." in mallocs.conditions()


def test_resident_memory_is_measured_in_a_process_for_each_side(load, monkeypatch):
    mallocs, size = load("mallocs"), 32 << 20
    monkeypatch.setattr(mallocs, "tuned_mallocs", dict)
    steps = [(0, size), (1, size), (0, 0), (2, size), (1, 0), (2, 0)]
    samples = mallocs.sample(load("bench_pool").measure_resident, steps, rounds=1)
    ratios = {side: rounds[0]["ratio"] for side, rounds in samples.items()}
    assert ratios == pytest.approx({"ours": 1, "plain NumPy": 1}, abs=0.1)
