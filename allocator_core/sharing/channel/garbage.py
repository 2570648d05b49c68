"""Decides when to collect garbage, in case that is all that holds an end's frames."""

import time
from collections.abc import Callable

from allocator_core.system.garbage import collect_until

_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.25, 30.0
_SLOW_SECONDS = 0.005
_MORE_SPARE_SLOTS, _MOST_SPARE_SLOTS = 4, 12


class GarbageWatch:
    """Learns how many frames an end really uses, so that holding those causes no collections."""

    def __init__(self) -> None:
        self._in_use = 0
        self._rest, self._rests_until = _SHORTEST_REST_SECONDS, 0.0
        self.spare_slots = 0
        """How many frames may wait for a collection without taking slots, as collecting is slow."""

    def collect(self, count_frames: Callable[[], int], is_stalled: bool = False) -> None:
        """Call with no lock, when the end has so many frames that the stream may stop."""
        frames = count_frames()
        is_due = is_stalled and frames and time.monotonic() >= self._rests_until
        if frames <= self._in_use and not is_due:
            return
        started = time.thread_time()
        if collect_until(lambda: count_frames() < frames):
            self._in_use = min(self._in_use, count_frames())
            self._rest, self._rests_until = _SHORTEST_REST_SECONDS, 0.0
            if time.thread_time() - started > _SLOW_SECONDS:
                self.spare_slots = min(self.spare_slots + _MORE_SPARE_SLOTS, _MOST_SPARE_SLOTS)
            return
        # With some room, so that a program that keeps every frame doesn't collect for each.
        self._in_use = frames * 5 // 4
        if is_stalled:
            self._rests_until = time.monotonic() + self._rest
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS)
