"""Runs the finalisers that are due, before memory counts as short or a view as alive."""

import gc
import sys
import threading
from collections.abc import Callable

from allocator_core.system.waiting import wait_until

# An array, its memoryview, that one's buffer, the array beneath, its pin, the region, and two more.
_LONGEST_CHAIN = 8 if "t" in sys.abiflags else 1
# Bounded, as the collection under way may be the one whose finaliser is calling.
_PATIENCE_SECONDS = 1.0


def collect_until(is_done: Callable[[], object]) -> bool:
    """Tell whether that made `is_done` true. Finalisers are users' code, so hold no lock.

    With no GIL, an object that one thread made and another dropped waits for the first to run. If
    that is blocked, a collection finalises it, and leaves what it held waiting in the same way.
    """
    for _ in range(_LONGEST_CHAIN):
        has_collected = wait_until(_try_to_collect, _PATIENCE_SECONDS)
        if is_done():
            return True
        if not has_collected:
            break
    return False


class _Witness:
    """Garbage that notes which thread collected it."""

    def __init__(self, collectors: list[int]) -> None:
        self._collectors, self._cycle = collectors, self

    def __del__(self) -> None:
        self._collectors.append(threading.get_ident())


def _try_to_collect() -> bool:
    """`gc.collect` returns at once, with no sign, while another collection is under way."""
    collectors: list[int] = []
    _Witness(collectors)
    gc.collect()
    return threading.get_ident() in collectors
