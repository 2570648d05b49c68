"""The one place that hears of forks and of the interpreter's exit."""

import atexit
import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

from allocator_core.system.interrupts import call_whole, uninterrupted
from allocator_core.system.unraisable import report_unraisable
from allocator_core.system.waiting import fork_count as fork_count

Hook: TypeAlias = Callable[[], object]

last_module = types.ModuleType(f"{__name__}.last")
"""An exiting interpreter wipes the modules that are left, newest first, and this is the newest.

Once `intact` is gone, neither our code nor a plugin's can run, and memory is left to the kernel.
"""
vars(last_module)["intact"] = True

_before_fork: list[Hook] = []
_in_parent: list[Hook] = []
_in_child: list[Hook] = [uninterrupted.adopt_thread]
_at_exit: list[Hook] = []

copies_for_child: dict[int, list[Any]] = {}
"""By the thread that is forking: the copies of shared `addresses` that its child will get."""


def at_fork(
    *, before: Hook | None = None, in_parent: Hook | None = None, in_child: Hook | None = None
) -> None:
    """Hooks run in the order in which they were added. One that raises stops no other."""
    for hooks, hook in ((_before_fork, before), (_in_parent, in_parent), (_in_child, in_child)):
        if hook is not None:
            hooks.append(hook)


def first_before_fork(hook: Hook) -> None:
    _before_fork.insert(0, hook)


def at_exit(hook: Hook) -> None:
    """Run `hook` after every `atexit` handler, whenever that was registered. Newest first."""
    _at_exit.append(hook)


def _run(hooks: list[Hook]) -> None:
    for hook in hooks:
        try:
            hook()
        except BaseException as error:  # Python would ignore even a Ctrl-C here.
            report_unraisable(error)


class _Exit:
    """`atexit` drops its handlers once the last has run, while the interpreter is still whole."""

    was_called = False

    def __call__(self) -> None:
        self.was_called = True

    def __del__(self) -> None:
        # With a caller, this is a child of `multiprocessing` that discards its parent's handlers.
        # With none and no call, this module was first imported by a handler.
        if self.was_called or sys._getframe().f_back is None:
            sys.modules[last_module.__name__] = last_module
            _run(_at_exit[::-1])


atexit.register(_Exit())
os.register_at_fork(
    before=functools.partial(call_whole, _run, _before_fork),
    after_in_parent=functools.partial(call_whole, _run, _in_parent),
    after_in_child=functools.partial(call_whole, _run, _in_child),
)
