"""Keeps the CPU's caches in step with a dma-buf, through `DMA_BUF_IOCTL_SYNC`.

Where devices don't snoop those caches, as on most Arm boards, the ioctl acts on the whole buffer.
A sync for reading drops its cache lines, written or not. A sync for writing alone drops none, and
writes dirty lines back whole at its end. Two rules follow:

- A writer syncs for reading too, even if it discards. Otherwise a stale line of which it wrote a
  part would go back over what a device put there.
- While a writer is open, no other access drops lines: they sync for writing alone.
"""

import errno
import fcntl
import functools
import os
import struct
import weakref
from collections.abc import Callable

from allocator_core.system import lifecycle
from allocator_core.system.waiting import Lock

_DMA_BUF_IOCTL_SYNC = 0x40086200
_READ, _WRITE, _END = 1, 2, 4


class _Writers:
    """Counts the open writers of one dma-buf, over all of this process's mappings of it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.count = 0
        # Held across the ioctl, so that no writer starts while lines are being dropped.
        self.lock = Lock()


_writers_by_file: weakref.WeakValueDictionary[tuple[int, int], _Writers]
_writers_by_file = weakref.WeakValueDictionary()
_table_lock = Lock()


def _forget_parent() -> None:
    """A forked child never ends its parent's accesses."""
    global _table_lock
    _table_lock = Lock()
    for writers in list(_writers_by_file.values()):
        writers.reset()


lifecycle.at_fork(in_child=_forget_parent)


class DmaBufSync:
    """Brackets access through one mapping. A mode is one of `MemoryRegion.map`'s."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        status = os.fstat(descriptor)
        with _table_lock:
            self._writers = _writers_by_file.setdefault((status.st_dev, status.st_ino), _Writers())
        self._commands_mode: str | None = None
        self._commands_turn = 0

    def begin(self, mode: str) -> None:
        writers = self._writers
        with writers.lock:
            if writers.count:
                _sync(self._descriptor, _WRITE)
            else:
                _sync(self._descriptor, _READ if mode == "r" else _READ | _WRITE)
            writers.count += mode != "r"

    def end(self, mode: str) -> None:
        writers = self._writers
        with writers.lock:
            if mode != "r":
                writers.count = max(writers.count - 1, 0)
            # On arm64 before Linux 5.19, the end of a read drops lines as its start does.
            if writers.count:
                _sync(self._descriptor, _WRITE | _END)
            else:
                _sync(self._descriptor, (_READ if mode == "r" else _READ | _WRITE) | _END)

    def write_back(self) -> None:
        """Let devices see what the CPU has written outside any bracket."""
        _sync(self._descriptor, _WRITE)
        _sync(self._descriptor, _WRITE | _END)

    def begin_commands(self, mode: str) -> None:
        """`begin` for commands that go through the mapping. Those in a row share one bracket."""
        self._commands_turn += 1
        if self._commands_mode not in (mode, "rw"):
            self.end_commands()
            self.begin(mode)
            self._commands_mode = mode

    def commands_ending(self) -> Callable[[], None] | None:
        """What to call once the commands so far are over, if anything."""
        if self._commands_mode is None:
            return None
        return functools.partial(self._end_turn, self._commands_turn)

    def _end_turn(self, turn: int) -> None:
        if turn == self._commands_turn:
            self.end_commands()

    def end_commands(self) -> None:
        mode, self._commands_mode = self._commands_mode, None
        if mode is not None:
            self.end(mode)


def _sync(descriptor: int, flags: int) -> None:
    while True:
        try:
            fcntl.ioctl(descriptor, _DMA_BUF_IOCTL_SYNC, struct.pack("=Q", flags))
        except OSError as error:
            # The kernel's documentation asks callers to restart on these two.
            if error.errno not in (errno.EINTR, errno.EAGAIN):
                raise
        else:
            return
