"""Collects garbage before anything is refused or stalls: a dead view may be all that is in the way.

The youngest generations go first. They take microseconds whatever the size of the heap, and hold
nearly every cycle that a loop over frames leaves behind.
"""

import functools
import gc
import sys
import threading
import time
from collections.abc import Callable

from allocator_core.system.waiting import wait_until

_HAS_NO_GIL = "t" in sys.abiflags
_OLDEST = 2
# With no GIL there are no generations, and every collection is a full one.
_YOUNG_GENERATIONS = () if _HAS_NO_GIL else (0, 1)
# With no GIL, an object that one thread made and another dropped waits for the first to run. If
# that thread is blocked, a collection finalises the object, and leaves what it held waiting in the
# same way: an array, its memoryview, that one's buffer, the array beneath, its pin, and a few more.
_FULL_COLLECTIONS = 8 if _HAS_NO_GIL else 1
# Bounded, as the collection under way may be the one whose finaliser is calling.
_PATIENCE_SECONDS = 1.0
# Full collections that help no stall take at most one part in this many of the time.
_REST_FACTOR = 20

_rests_until = 0.0


def collect_until(is_done: Callable[[], object], *, is_stall: bool = False) -> bool:
    """Collect ever older generations until `is_done()`, and tell whether it came true.

    Finalisers are users' code, so hold no lock. A caller that waits and asks again passes
    `is_stall`: after a full collection that didn't help, the next is then put off for a while.
    """
    global _rests_until
    for generation in _YOUNG_GENERATIONS:
        if not _collect(generation):
            return bool(is_done())
        if is_done():
            return True
    started = time.monotonic()
    if is_stall and started < _rests_until:
        return False
    for _ in range(_FULL_COLLECTIONS):
        has_collected = _collect(_OLDEST)
        if is_done():
            return True
        if not has_collected:
            return False
    if is_stall:
        _rests_until = started + _REST_FACTOR * (time.monotonic() - started)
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
