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
def generations():
    """Those that are collected, with automatic collection off."""
    seen = []

    def note(phase, details):
        if phase == "start":
            seen.append(details["generation"])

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
    assert garbage.collect_until(lambda: alive() is None)
