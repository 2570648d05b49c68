# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: embedsignature=True, embedsignature.format=clinic, auto_pickle=False
"""The order of a backend's commands and of its callers', and when a block may be used again.

Commands are numbered, so that a block remembers its last use as one integer.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any, TypeAlias

import cython

from allocator_core.errors import KernelError
from allocator_core.pool.attachment import Attachment, Progress
from allocator_core.system.unraisable import call_unraisably

if not cython.compiled:  # the .pxd imports it
    from allocator_core.pool.attachment import HeldBlock

Event: TypeAlias = Any
"""Whatever a backend's driver uses to tell that a command has finished."""

_POLL_EVERY = 64
_MOST_WAITING_BYTES = 32 << 20


class Timeline(Progress):
    """The commands on a backend's one in-order queue. Each takes the next ticket.

    This base serves a backend whose commands finish before they return. An asynchronous one
    overrides `enqueue_marker`, `is_done` and `wait_for`.

    A ticket above `issued` means "whatever was on the queue by then", which is how a finaliser
    accounts for a caller's own commands with no call to the driver. A ticket with no event is over
    only when a later one is, since an exception may have come after its command was enqueued.
    """

    survives_fork = True
    """If false, the backend raises in a forked child."""

    def __init__(self) -> None:
        self.issued = self.others_are_behind = 0
        self.events: dict[int, Event] = {}
        self.prerequisites: list[Event] = []
        self.failures: list[tuple[int, int, str]] = []
        self.followers: list[tuple[int, int, Callable[[], object]]] = []  # a heap, see `after`
        self.followers_added = 0
        self.unreported: str | None = None
        self.may_have_other_queues = False

    def enqueue_marker(self, wait_for: list[Event]) -> Event | None:
        """Enqueue a command that follows `wait_for` and holds back all later ones."""
        return None

    def is_done(self, event: Event) -> bool:
        """Tell without waiting. Raise `KernelError` if the command failed."""
        raise NotImplementedError

    def wait_for(self, event: Event) -> None:
        """Wait. Raise `KernelError` if the command failed."""
        raise NotImplementedError

    def pending_transfers(self) -> list[Event]:
        """The events of the uploads and downloads that may not be over."""
        return []

    def has_other_queues(self) -> bool:
        """Whether another queue may use the backend's memory. Hold the lock; never in a finaliser.

        An override may look for new queues first, so ask before each reuse of an exported block.
        """
        return self.may_have_other_queues

    def mark_other_queues(self) -> list[Event]:
        """An event for the work so far on each other queue that may use the backend's memory."""
        return []

    def hold_other_queues(self, event: Event) -> None:
        """Make later commands on each other queue wait for `event`."""

    def end(self) -> None:
        """The backend is closed and its last memory has gone back. May be called again."""

    def require(self, event: Event | None) -> None:
        """Make the next command wait for `event`."""
        if event is not None:
            if len(self.prerequisites) % _POLL_EVERY == _POLL_EVERY - 1:
                self.prerequisites = [e for e in self.prerequisites if not self.has_ended(e)]
            self.prerequisites.append(event)

    def take_prerequisites(self) -> list[Event]:
        """The events that the command being enqueued must wait for."""
        if self.failures:
            self._drop_ended_prerequisites()
        taken, self.prerequisites = self.prerequisites, []
        return taken

    def _drop_ended_prerequisites(self) -> None:
        """Told to wait for what has failed already, one driver hangs and another carries on."""
        running = []
        for event in self.prerequisites:
            try:
                if not self._is_visibly_done(event):
                    running.append(event)
            except KernelError as error:
                if not self.failures:
                    self.unreported = self.unreported or str(error)
                self._spoil(self.issued, str(error))
        self.prerequisites = running

    def _is_visibly_done(self, event: Event) -> bool:
        if not self.is_done(event):
            return False
        self.make_visible(event)
        return True

    def make_visible(self, event: Event) -> int:
        """For a driver whose finished commands don't show their writes until they are awaited."""
        return 0

    def has_ended(self, event: Event) -> bool:
        """Whether a command off this timeline is over. A failure is kept for the next wait."""
        try:
            return self._is_visibly_done(event)
        except KernelError as error:
            self._note_failure(error)
            return True

    def issue(self) -> int:
        """Number a command. Hold the lock until it is enqueued, so that the orders agree."""
        if not (self.issued + 1) % _POLL_EVERY and len(self.events) >= _POLL_EVERY // 2:
            self.poll()
        self.issued += 1
        return self.issued

    def record(self, ticket: int, event: Event | None) -> int:
        if event is not None:
            self.events[ticket] = event
            # A finaliser or a signal handler may have issued commands that overtook this one.
            if self.completed >= ticket:
                self.completed = ticket - 1
            for later in range(ticket + 1, self.issued + 1):
                self.require(self.events.pop(later, None))
        elif not self.events and self.completed < ticket:
            self.completed = ticket
        return 0

    def mark(self) -> int:
        """A ticket for everything on the queue so far, the caller's own commands included."""
        with self.lock:
            ticket = self.issue()
            if self.prerequisites:
                self._drop_ended_prerequisites()
            prerequisites = self.take_prerequisites()
            try:
                self.record(ticket, self.enqueue_marker(prerequisites))
            except BaseException:
                self.prerequisites += prerequisites
                raise
            return ticket

    def join(self) -> int:
        """A ticket for everything so far on every known queue."""
        with self.lock:
            self.prerequisites += self.mark_other_queues()
            return self.mark()

    def event_for(self, ticket: int) -> Event | None:
        """An event that ends no earlier than `ticket`, or None if that is known to be over."""
        if ticket <= self.completed:
            return None
        if (event := self.events.get(ticket)) is not None:
            return event
        with self.lock:
            while ticket <= self.issued and ticket > self.completed:
                event = self.events.get(ticket)
                if event is not None:
                    return event
                ticket += 1
            return None if ticket <= self.completed else self.events.get(self.mark())

    def poll(self) -> int:
        """Advance `completed` as far as the driver allows without waiting."""
        return self._advance(0, None)

    def _advance(self, awaited_ticket: int, awaited: Event | None) -> int:
        """`poll`, for a caller that has just waited. Later commands may have the same event."""
        lock = self.lock
        lock.enter()
        try:
            over = self.completed
            ticket = over
            unawaited = None
            while self.events and ticket < self.issued:
                ticket += 1
                event = self.events.get(ticket)
                if event is None:
                    continue
                try:
                    if ticket == awaited_ticket and event is awaited:
                        unawaited = None
                    elif self.is_done(event):
                        unawaited = event
                    else:
                        break
                except KernelError as error:
                    self.unreported = self.unreported or str(error)
                    self._spoil(ticket, str(error))
                    self.events.pop(ticket, None)
                over = ticket
            if unawaited is not None:
                self.make_visible(unawaited)
            # Only now, or after Ctrl-C and in a finaliser these would wait for a later command.
            while self.completed < over:
                ticket = self.completed + 1
                self.completed = ticket
                self.events.pop(ticket, None)
            while self.followers:
                ticket = self.followers[0][0]
                if ticket > self.completed:
                    break
                call_unraisably(heapq.heappop(self.followers)[2])
        finally:
            lock.leave()
        return 0

    def _spoil(self, ticket: int, reason: str) -> None:
        """Later commands may have read what this one failed to write, so they are spoilt too."""
        if self.failures and self.failures[-1][1] >= ticket:
            first, _, reason = self.failures.pop()
            ticket = min(ticket, first)
        self.failures.append((ticket, self.issued, reason))

    def is_spoilt(self, ticket: int) -> bool:
        return any(first <= ticket <= last for first, last, _ in self.failures)

    def after(self, ticket: int, action: Callable[[], object]) -> int:
        """Call `action` as soon as `ticket` is seen to be over, so before any wait for it ends."""
        if self.reached(ticket):
            action()
        else:
            self.followers_added += 1
            heapq.heappush(self.followers, (ticket, self.followers_added, action))
        return 0

    def settle_followers(self) -> int:
        if self.followers:
            self.settle(max(self.followers)[0])
        return 0

    def reached(self, ticket: int) -> bool:
        if self.event_for(ticket) is not None:
            self.poll()
        return ticket <= self.completed

    def settle(self, ticket: int) -> int:
        """Wait until `ticket` is over, whether it succeeded or not."""
        while True:
            event = self.event_for(ticket)
            if event is None:
                return 0
            try:
                self.wait_for(event)
            except KernelError:
                # A command can fail before its predecessors end; `poll` records it in order.
                self.wait_quietly(self.event_for(self.completed + 1))
                event = None
            self._advance(ticket, event)

    def wait_quietly(self, event: Event | None) -> bool:
        """Wait for `event`, and tell whether it succeeded. A failure is kept for the next wait."""
        try:
            if event is not None:
                self.wait_for(event)
        except KernelError as error:
            self._note_failure(error)
            return False
        return True

    def _note_failure(self, error: KernelError) -> int:
        with self.lock:
            self.unreported = self.unreported or str(error)
        return 0

    def report(self, ticket: int) -> int:
        """Raise a failure that nobody has heard of, or one that spoilt what `ticket` wrote.

        Hold the lock.
        """
        if self.unreported is not None:
            reason, self.unreported = self.unreported, None
            raise KernelError(reason)
        for first, last, reason in self.failures:
            if first <= ticket <= last:
                raise KernelError(f"this region's contents are undefined, because {reason}")
        return 0

    def finish(self) -> None:
        """Wait for everything on every known queue."""
        self.settle(self.join())
        with self.lock:
            self.report(0)

    def keep_others_behind(self, ticket: int) -> None:
        """Keep other queues, present and future, from overtaking `ticket`."""
        self.others_are_behind = max(self.others_are_behind, ticket)
        if self.has_other_queues() and not self.reached(ticket):
            self.hold_other_queues(self.event_for(ticket))

    def event_for_new_queue(self) -> Event | None:
        """What a queue that joins now must wait for."""
        ticket = self.others_are_behind
        return None if self.reached(ticket) else self.event_for(ticket)


class ReuseOrder(Attachment):
    """Holds back a freed block whose owner could enqueue commands of its own on other queues.

    Each such queue gets a marker, and the block waits for those. A program that runs far ahead of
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
            self.marked.append((timeline.mark_other_queues(), self.unmarked[:count]))
            del self.unmarked[:count]
        while self.marked:
            markers, blocks = oldest = self.marked[0]
            ticket = 0
            if wait:
                for marker in markers:
                    timeline.wait_quietly(marker)
            elif not all(map(timeline.has_ended, markers)):
                if self.waiting_bytes <= _MOST_WAITING_BYTES:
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
