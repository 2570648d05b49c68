"""Collects garbage before anything is refused or stalls: a dead view may be all that is in the way.

The youngest generations go first. They take microseconds whatever the size of the heap, and hold
nearly every cycle that a loop over frames leaves behind.
"""

import functools
import gc
import threading
from collections.abc import Callable

from allocator_core.system.cpython import HAS_NO_GIL
from allocator_core.system.waiting import wait_until

# With no GIL, every collection is a full one, and an object that one thread made and another
# dropped waits for the first to run. If that thread is blocked, a collection finalises the object,
# and leaves what it held waiting in the same way: an array, its memoryview, that one's buffer, the
# array beneath, its pin, and a few more.
_GENERATIONS = (2,) * 8 if HAS_NO_GIL else (0, 1, 2)
# Bounded, as the collection under way may be the one whose finaliser is calling.
_PATIENCE_SECONDS = 1.0


def collect_until(is_done: Callable[[], object]) -> bool:
    """Collect ever older generations until `is_done()`, and tell whether it came true.

    Finalisers are users' code, so hold no lock.
    """
    for generation in _GENERATIONS:
        has_collected = _collect(generation)
        if is_done():
            return True
        if not has_collected:
            break
    return False


def _collect(generation: int) -> bool:
    return wait_until(functools.partial(_try_to_collect, generation), _PATIENCE_SECONDS)


class _Witness:
    """Garbage that notes which thread collected it."""

    def __init__(self, collectors: list[int]) -> None:
        self._collectors, self._cycle = collectors, self

    def __del__(self) -> None:
        self._collectors.append(threading.get_ident())


def _try_to_collect(generation: int) -> bool:
    """`gc.collect` returns at once, with no sign, while another collection is under way."""
    collectors: list[int] = []
    _Witness(collectors)
    gc.collect(generation)
    return threading.get_ident() in collectors
