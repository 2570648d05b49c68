"""What happens to pools at a fork, at exit, and when their last holder goes."""

import _thread
import sys
import time
from typing import Protocol

from allocator_core.system import lifecycle
from allocator_core.system.unraisable import call_unraisably
from allocator_core.system.waiting import wait_until

_PATIENCE_SECONDS = 0.05


class _Pool(Protocol):
    def close(self) -> None: ...
    def release_unpinned(self, wait: bool) -> bool: ...
    def stop_recycling_live_blocks(self) -> None: ...
    def disown_in_child(self) -> None: ...


open_pools: set[_Pool] = set()
"""Pools that hold memory. These references keep the collector off plugins that still have some."""

_in_background: set[_Pool] = set()
"""Closed pools that a thread will try to release."""

last_module = lifecycle.last_module


def release_from_finaliser(pool: _Pool) -> None:
    """Give back a closed pool's memory, leaving any long wait for the device to a thread."""
    if not wait_until(
        lambda: pool.release_unpinned(False) or pool in _in_background, _PATIENCE_SECONDS
    ):
        release_in_background(pool)


def release_in_background(pool: _Pool) -> None:
    if pool not in _in_background and not sys.is_finalizing():
        _in_background.add(pool)
        # `threading` takes locks that the interrupted code may hold.
        _thread.start_new_thread(_release_when_done, (pool,))


def _release_when_done(pool: _Pool) -> None:
    # Polling, because a thread inside the driver at exit would abort the process.
    while True:
        time.sleep(0.002)
        # Whatever is unpinned from here on may come too late for this try.
        _in_background.discard(pool)
        if pool.release_unpinned(False) or pool in _in_background:
            return
        _in_background.add(pool)


@lifecycle.at_exit
def _close_all() -> None:
    """A kernel that outlives the interpreter would run on memory that is gone."""
    for pool in list(open_pools):
        pool.close()
        call_unraisably(pool.release_unpinned, True)


def _at_fork() -> None:
    for pool in list(open_pools):
        pool.stop_recycling_live_blocks()


def _in_child() -> None:
    _in_background.clear()
    _at_fork()
    for pool in list(open_pools):
        pool.disown_in_child()


# Both before and after, since other threads can allocate between the first call and the fork.
lifecycle.at_fork(before=_at_fork, in_parent=_at_fork, in_child=_in_child)
