# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""A mutex for C structs, which threads take with or without the GIL.

Its holder runs no Python code, takes no other lock and never blocks. So waiting for it is safe
anywhere, in a finaliser too, and needs no wake-up.
"""

from typing import Any

import cython
from cython.cimports.allocator_core.system.threads import pthread_atfork

if not cython.compiled:  # the .pxd has these
    from allocator_core.system.clock import now
    from allocator_core.system.waiting import back_off

    atomics: Any = None
    hold: Any = None
    let_go: Any = None
    _registry: Any = None  # heads the list of all mutexes, and guards it


def enrol(mutex: Any) -> None:
    """Have every fork wait for `mutex`, so that the child finds what it guards in one piece."""
    head = cython.address(_registry)
    hold(head)
    mutex.previous, mutex.following = head, head.following
    if head.following:
        head.following.previous = mutex
    head.following = mutex
    let_go(head)


def retire(mutex: Any) -> None:
    hold(cython.address(_registry))
    mutex.previous.following = mutex.following
    if mutex.following:
        mutex.following.previous = mutex.previous
    let_go(cython.address(_registry))


def contend(mutex: Any) -> None:
    held, started = cython.address(mutex.held), now()
    while atomics.load(held, atomics.RELAXED) or atomics.exchange(held, 1, atomics.ACQUIRE):
        waited = now() - started
        if waited > 1e-6:
            back_off(waited, 100e-6)


def _hold_all() -> None:
    mutex = cython.address(_registry)
    while mutex:
        hold(mutex)
        mutex = mutex.following


def _release_all() -> None:
    mutex = _registry.following
    while mutex:
        let_go(mutex)
        mutex = mutex.following
    let_go(cython.address(_registry))


# Python's own hooks are too early: those of other libraries run after them, and may allocate.
pthread_atfork(_hold_all, _release_all, _release_all)
