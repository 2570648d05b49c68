# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""The one place that hears of forks and of the interpreter's exit."""

import atexit
import os
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import cython
from cython.cimports.allocator_core.system.mutex import hold, let_go
from cython.cimports.allocator_core.system.threads import pthread_atfork

from allocator_core.system.unraisable import call_unraisably

if not cython.compiled:  # the .pxd has this
    _enrolled: Any = None  # heads the list of mutexes, and guards it

Hook: TypeAlias = Callable[[], object]

_forks = 0

last_module = types.ModuleType(f"{__name__}.last")
"""An exiting interpreter wipes the modules that are left, newest first, and this is the newest.

Once `intact` is gone, neither our code nor a plugin's can run, and memory is left to the kernel.
"""
vars(last_module)["intact"] = True

_before_fork: list[Hook] = []
_in_parent: list[Hook] = []
_in_child: list[Hook] = []
_at_exit: list[Hook] = []


def fork_count() -> int:
    """Rises in each forked child, before any Python code runs there, finalisers included.

    An object that noted another value was inherited.
    """
    return _forks


def at_fork(
    *, before: Hook | None = None, in_parent: Hook | None = None, in_child: Hook | None = None
) -> None:
    """Hooks run in the order in which they were added. One that raises stops no other."""
    for hooks, hook in ((_before_fork, before), (_in_parent, in_parent), (_in_child, in_child)):
        if hook is not None:
            hooks.append(hook)


def at_exit(hook: Hook) -> None:
    """Run `hook` after every `atexit` handler, whenever that was registered. Newest first."""
    _at_exit.append(hook)


def _run(hooks: list[Hook]) -> None:
    for hook in hooks:
        call_unraisably(hook)


def enrol(mutex: Any) -> None:
    """Have every fork wait for `mutex`, so that the child finds what it guards in one piece."""
    head = cython.address(_enrolled)
    hold(head)
    mutex.previous, mutex.following = head, head.following
    if head.following:
        head.following.previous = mutex
    head.following = mutex
    let_go(head)


def retire(mutex: Any) -> None:
    hold(cython.address(_enrolled))
    mutex.previous.following = mutex.following
    if mutex.following:
        mutex.following.previous = mutex.previous
    let_go(cython.address(_enrolled))


def _hold_mutexes() -> None:
    mutex = cython.address(_enrolled)
    while mutex:
        hold(mutex)
        mutex = mutex.following


def _release_mutexes() -> None:
    mutex = _enrolled.following
    while mutex:
        let_go(mutex)
        mutex = mutex.following
    let_go(cython.address(_enrolled))


def _count_fork() -> None:
    global _forks
    _forks += 1
    _release_mutexes()


def _has_python_caller() -> bool:
    try:
        sys._getframe()
    except ValueError:
        return False
    return True


class _Exit:
    """`atexit` drops its handlers once the last has run, while the interpreter is still whole."""

    was_called = False

    def __call__(self) -> None:
        self.was_called = True

    def __del__(self) -> None:
        # With a caller, this is a child of `multiprocessing` that discards its parent's handlers.
        # With none and no call, this module was first imported by a handler.
        if self.was_called or not _has_python_caller():
            sys.modules[last_module.__name__] = last_module
            _run(_at_exit[::-1])


atexit.register(_Exit())
os.register_at_fork(
    before=lambda: _run(_before_fork),
    after_in_parent=lambda: _run(_in_parent),
    after_in_child=lambda: _run(_in_child),
)
# Python's hooks won't do for these. Other libraries' hooks may allocate after ours, and a child
# finalises what the other threads held before it runs any hook.
pthread_atfork(_hold_mutexes, _release_mutexes, _count_fork)
