"""Runs the finalisers that free-threaded CPython leaves to a thread that is blocked.

If one thread drops what another made, it goes only when its maker next runs bytecode, or at a
collection. The maker may be waiting for the very slot that the object holds, or idle for good.
"""

import gc
import time
import weakref
from typing import Any

from allocator_core.system import background
from allocator_core.system.garbage import collect_until

_LEAST_SECONDS, _MOST_SECONDS = 0.5, 60.0


def run_own() -> None:
    """For a compiled wait to call. Entering any Python function runs this thread's."""


class StallWatch:
    """Collects when a writer has long been waiting for the frames that one end has given out.

    They may be in real use, so its patience doubles whenever that frees none.
    """

    def __init__(self, end: Any) -> None:
        self._end = weakref.ref(end)
        self._patience, self._since, self._seen = _LEAST_SECONDS, 0.0, None
        background.add(self, _LEAST_SECONDS)

    def __call__(self) -> float | None:
        end = self._end()
        if end is None:
            return None
        is_over, stall = end.stall()
        if is_over:
            return None
        # A program that turns the collector off has said where its finalisers may run.
        if stall is None or stall != self._seen or not gc.isenabled():
            self._seen, self._since = stall, time.monotonic()
        elif time.monotonic() - self._since >= self._patience:
            has_helped = collect_until(lambda: end.stall()[1] != stall or background.is_stopping())
            doubled = min(2 * self._patience, _MOST_SECONDS)
            self._patience = _LEAST_SECONDS if has_helped else doubled
            self._since = time.monotonic()
        return _LEAST_SECONDS
