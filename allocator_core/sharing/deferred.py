"""Runs the finalisers that free-threaded CPython leaves to a thread that is blocked.

If one thread drops what another made, it goes only when its maker next runs bytecode, or at a
collection. The maker may be waiting for the very slot that the object holds, or idle for good.
"""

import time
import weakref
from typing import Any

from allocator_core.system import background
from allocator_core.system.cpython import collect_until

_LEAST_SECONDS, _MOST_SECONDS = 0.5, 60.0


def run_own() -> None:
    """For a compiled wait to call. Entering any Python function runs this thread's."""


def expect_gone(dropped: "weakref.ref[Any]") -> None:
    """Collect once if the object stays. A finaliser may call it."""
    due = time.monotonic() + _LEAST_SECONDS

    def look() -> float | None:
        if dropped() is None:
            return None
        if (left := due - time.monotonic()) > 0:
            return left
        collect_until(lambda: False)  # What it refers to outlasts it.
        return None

    if dropped() is not None:
        background.add(look, _LEAST_SECONDS)


class StallWatch:
    """Collects when a channel's end has had the same frames for long.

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
        is_closed, in_hand = end.frames_in_hand()
        if in_hand is None and is_closed:
            return None
        if in_hand is None or in_hand != self._seen:
            self._seen, self._since = in_hand, time.monotonic()
        elif time.monotonic() - self._since >= self._patience:
            has_helped = collect_until(lambda: end.frames_in_hand()[1] != in_hand)
            doubled = min(2 * self._patience, _MOST_SECONDS)
            self._patience = _LEAST_SECONDS if has_helped else doubled
            self._since = time.monotonic()
        return _LEAST_SECONDS
