import gc
import sys
import weakref

import pytest

from allocator_core.system import garbage

with_generations = pytest.mark.skipif("t" in sys.abiflags, reason="every collection is full")


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def generations(monkeypatch):
    """Those that are collected, with automatic collection off."""
    seen = []

    def note(phase, details):
        if phase == "start":
            seen.append(details["generation"])

    monkeypatch.setattr(garbage, "_rests_until", 0.0)
    gc.disable()
    gc.callbacks.append(note)
    yield seen
    gc.callbacks.remove(note)
    gc.enable()


@with_generations
def test_young_garbage_costs_no_full_collection(generations):
    alive = weakref.ref(Cycle())
    assert garbage.collect_until(lambda: alive() is None)
    assert generations == [0]


def test_old_garbage_is_found(generations):
    cycle = Cycle()
    alive = weakref.ref(cycle)
    gc.collect()
    del cycle
    assert garbage.collect_until(lambda: alive() is None, is_stall=True)


def test_a_stall_that_garbage_did_not_cause_rests_but_a_refusal_never_does(
    generations, monkeypatch
):
    monkeypatch.setattr(garbage, "_REST_FACTOR", 1e9)
    assert not garbage.collect_until(bool, is_stall=True)
    assert 2 in generations
    generations.clear()
    assert not garbage.collect_until(bool, is_stall=True)
    assert 2 not in generations
    assert not garbage.collect_until(bool)
    assert 2 in generations
