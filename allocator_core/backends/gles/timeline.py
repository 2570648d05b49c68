"""The GLES timeline. The driver gets each command at once, on the caller's thread.

The exception is a download. GL can't queue one, and mapping a buffer blocks until the device is
done with it. So it is put off until that is so, and made by whoever asks next.
"""

import itertools
from collections.abc import Iterable

from allocator_core.backends.gles.commands import Command, Download, Upload
from allocator_core.backends.gles.context import Context
from allocator_core.errors import KernelError
from allocator_core.ordering.timeline import Timeline

_MOST_UNFINISHED = 1024


class GLTimeline(Timeline):
    survives_fork = False

    def __init__(self, shared: bool) -> None:
        super().__init__()
        self.context = Context(shared, self.lock)
        self.may_have_other_queues = shared
        self._numbers = itertools.count(1)
        self._newest = self._checkpoint = Command()
        self._confirmed = 0  # Commands up to this number ended with no reset of the device.
        self._last_use: dict[int, Command] = {}  # by a buffer's name
        self._downloads: dict[Download, None] = {}  # those put off, oldest first
        self._shared_buffers: set[int] = set()  # those that the caller's context knows by name

    def push(self, command: Command, buffers: Iterable[int] = ()) -> Command:
        """Put a command on these buffers after all earlier ones. The caller holds the lock."""
        command.number = next(self._numbers)
        if command.number >= self._checkpoint.number + _MOST_UNFINISHED // 2:
            self._wait(self._checkpoint)
            self._checkpoint = command
        self._try_downloads(command.number)
        self.context.execute(command)
        self._newest = command
        for name in buffers:
            self._last_use[name] = command
        return command

    def enqueue(self, command: Command, buffers: Iterable[int] = ()) -> Command:
        """`push`, for a command that takes a ticket."""
        self.context.refuse_if_lost()
        command.prerequisites = self.take_prerequisites()
        return self.push(command, buffers)

    def enqueue_marker(self, wait_for: list[Command]) -> Command | None:
        if self.context.handle is None or self.context.is_finalizing():
            return None
        marker = Command()
        marker.prerequisites = wait_for
        marker.number = next(self._numbers)
        self.context.execute(marker)
        self._newest = marker
        return marker

    def upload(self, upload: Upload) -> Command:
        for download in list(self._downloads):
            if _overlap(download, upload):
                self._wait(download)
        self.context.execute(upload)
        return upload

    def download(self, download: Download) -> Command:
        download.number = next(self._numbers)
        self._downloads[download] = None
        # The caller's own GL commands would overtake it, or find the buffer mapped.
        if self.context.loans or download.name in self._shared_buffers:
            self._wait(download)
        else:
            self._try_downloads(download.number)
        return download

    def finish_downloads(self) -> None:
        for download in list(self._downloads):
            self._wait(download)

    def share(self, name: int) -> None:
        """From now on, put off none of this buffer's downloads."""
        if self.may_have_other_queues and name not in self._shared_buffers:
            with self.lock:
                self.finish_downloads()
                self._shared_buffers.add(name)

    def delete_buffer(self, name: int) -> None:
        self._last_use.pop(name, None)
        self._shared_buffers.discard(name)
        self.context.delete_buffer(name)

    def pending_transfers(self) -> list[Command]:
        return list(self._downloads)

    def is_done(self, event: Command) -> bool:
        if not (event.is_reached() and self._try_downloads(event.number)):
            return False
        if event.number > self._confirmed and not isinstance(event, Download):
            newest = self._newest
            ended = newest if newest.is_reached() else event
            self.context.check_for_reset()
            self._confirmed = max(event.number, ended.number)
        for command in (*event.prerequisites, event):
            if command.failure:
                raise KernelError(command.failure)
        return True

    def wait_for(self, event: Command) -> None:
        self._wait(event)
        self.is_done(event)

    def _wait(self, command: Command) -> None:
        command.wait()
        for download in self._downloads_until(command.number):
            for blocker in self._blockers(download):
                blocker.wait()
            self._make(download)

    def _try_downloads(self, number: int) -> bool:
        """Make those up to `number` that wouldn't block, and tell whether that was all of them."""
        for download in self._downloads_until(number):
            if not all(blocker.is_reached() for blocker in self._blockers(download)):
                return False
            self._make(download)
        return True

    def _downloads_until(self, number: int) -> Iterable[Download]:
        return itertools.takewhile(lambda each: each.number <= number, list(self._downloads))

    def _blockers(self, download: Download) -> list[Command]:
        """What the driver would wait for. A small part is copied first, behind all else."""
        last = self._newest if download.is_small_part else self._last_use.get(download.name)
        return [command for command in (download.after, last) if command is not None]

    def _make(self, download: Download) -> None:
        with self.lock:
            if download in self._downloads:
                self.context.execute(download)
                self._downloads.pop(download, None)

    def mark_other_queues(self) -> list[Command]:
        self.context.finish_partner()
        return []

    def hold_other_queues(self, event: Command) -> None:
        self.wait_quietly(event)

    def end(self) -> None:
        self.context.end()


def _overlap(download: Download, upload: Upload) -> bool:
    return (
        download.name == upload.name
        and download.offset < upload.offset + upload.size
        and upload.offset < download.offset + download.size
    )
