# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""When a block may be used again whose owner could enqueue commands of its own."""

from __future__ import annotations

import cython

from allocator_core.pool.attachment import Attachment

if not cython.compiled:  # the .pxd imports these
    from allocator_core.ordering.timeline import Event, Timeline
    from allocator_core.pool.attachment import HeldBlock

_MOST_WAITING_BYTES = 32 << 20


class ReuseOrder(Attachment):
    """On the backend's own queue, at once: the next owner's commands come later.

    Each other queue gets a marker, and the block waits for those. A program that runs far ahead of
    its device would pile up such blocks, so past a bound the queues wait for each other instead.
    They also do where that loses nothing, as the others are only waiting for the backend's.
    """

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.unmarked: list[HeldBlock] = []
        self.marked: list[tuple[list[Event], list[HeldBlock]]] = []
        self.waiting_bytes = 0

    def keep(self, held: HeldBlock) -> bool:
        if not held.was_exposed:
            return False
        has_other_queues = self.timeline.has_other_queues()
        held.ticket = self.timeline.issued + 1
        if has_other_queues:
            self.unmarked.append(held)
            self.waiting_bytes += held.capacity
        return has_other_queues

    def collect(self, wait: bool) -> bool:
        timeline = self.timeline
        if self.unmarked:
            count = len(self.unmarked)
            self.marked.append((timeline.mark_foreign_queues(), self.unmarked[:count]))
            del self.unmarked[:count]
        while self.marked:
            markers, blocks = oldest = self.marked[0]
            ticket = 0
            if wait:
                for marker in markers:
                    timeline.wait_quietly(marker)
            elif not all(map(timeline.has_ended, markers)):
                if (
                    self.waiting_bytes <= _MOST_WAITING_BYTES
                    and not timeline.holds_up_other_queues()
                ):
                    break
                timeline.prerequisites += markers
                ticket = timeline.mark()
            if self.marked and self.marked[0] is oldest:
                del self.marked[0]
                self._let_go(blocks, ticket)
        return len(self.marked) > 0

    def _let_go(self, blocks: list[HeldBlock], ticket: int) -> int:
        for held in blocks:
            self.waiting_bytes -= held.capacity
            held.ticket = max(held.ticket, ticket)
            held.let_go()
        return 0

    def closing(self) -> None:
        del self.unmarked[:], self.marked[:]
