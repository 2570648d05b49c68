# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The GLES timeline, whose events are the commands in its context's queue."""

from __future__ import annotations

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.gles.commands import Command, Transfer
    from allocator_core.backends.gles.context import Context
    from allocator_core.ordering.timeline import Timeline


class GLTimeline(Timeline):
    survives_fork = False

    def __init__(self, shared: bool) -> None:
        Timeline.__init__(self)
        self.context = Context(shared, self.lock)
        self.has_foreign_queues = shared
        self._queue = self.context.queue
        self._last_transfer: Command | None = None

    def push(self, command: Command) -> Command:
        """Put a command after all earlier ones. The caller holds the lock."""
        while not self._queue.has_ended(self._queue.blocker()):
            self._wait(self._queue.blocker(), False)
        if not command.work:
            self._last_transfer = command
        self._queue.push(command)
        if self.context.worker.serves_this_thread():
            self.context.worker.bell.ring()
        else:
            self.context.catch_up(False)
        return command

    def enqueue(self, command: Command) -> Command:
        """`push`, for a command that takes a ticket."""
        self.context.refuse_if_lost()
        if self.prerequisites:
            command.prerequisites = self.take_prerequisites()
        return self.push(command)

    def transfer(self, command: Transfer) -> Command:
        """`push`, for an upload or a download."""
        self.push(command)
        if command.name in self.context.shared_buffers:
            self._wait(command.number, True)
        return command

    def share(self, name: int) -> None:
        """From now on, end a buffer's transfers before returning to the caller.

        A transfer may map it, and GL refuses the other context's commands on a mapped buffer.
        """
        if self.has_foreign_queues and name not in self.context.shared_buffers:
            with self.lock:
                for transfer in self.pending_transfers():
                    self._wait(cython.cast(Command, transfer).number, True)
                self.context.shared_buffers.add(name)

    def pending_transfers(self) -> list[Command]:
        last = self._last_transfer
        return [] if last is None or self._queue.is_over(last.number, True) else [last]

    def enqueue_marker(self, wait_for: list[Command]) -> Command | None:
        if self.context.handle is None or self.context.is_finalizing():
            return None
        if not (wait_for or self.events or self._may_have_unseen_work()):
            return None
        marker = Command()
        marker.prerequisites = wait_for
        self.push(marker)
        self.context.was_lent = False
        return marker

    def _may_have_unseen_work(self) -> bool:
        """If not, a marker would wake the worker for nothing."""
        callers = self.context.was_lent or self.context.worker.loans > 0 or self.has_foreign_queues
        return callers or self._queue.is_busy() or self._queue.lost

    def is_done(self, event: Command) -> bool:
        command = event
        if not self._queue.is_over(command.number, not command.work):
            if not self.context.worker.serves_this_thread():
                self.context.catch_up(False)
            if not self._queue.is_over(command.number, not command.work):
                return False
        self._queue.forget_ended()
        for earlier in command.prerequisites or ():
            if earlier.error:
                raise self.context.failure(earlier.error, earlier.action)
        if command.error:
            raise self.context.failure(command.error, command.action)
        return True

    def wait_for(self, event: Command) -> None:
        command = event
        self._wait(command.number, not command.work)
        self.is_done(command)

    def _wait(self, number: int, is_transfer: bool) -> int:
        while True:
            seen = self._queue.progress.count()
            if self._queue.is_over(number, is_transfer):
                return 0
            if self.context.worker.serves_this_thread():
                with cython.nogil:
                    self._queue.copier.help()
                    self._queue.progress.wait(seen)
            else:
                self.context.catch_up(True)
            PyErr_CheckSignals()

    def mark_foreign_queues(self) -> list[Command]:
        self.context.finish_partner()
        return []

    def hold_foreign_queues(self, event: Command) -> None:
        self.wait_quietly(event)

    def end(self) -> None:
        self.context.end()
