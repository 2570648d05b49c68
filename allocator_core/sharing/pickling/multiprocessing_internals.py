"""All that this package takes from `multiprocessing` beyond its documented interface.

Its pickler doesn't tell a reducer where a pickle will go, so this looks at the caller. An unknown
caller counts as a queue, whose copies are read-only: sharing may be lost that way, but no write.
"""

import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any

from allocator_core.system.interrupts import WhenDropped

_RESULT_SENDERS = {
    ("multiprocessing.pool", "worker"),
    ("concurrent.futures.process", "_sendback_result"),
}
_handed_down: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def pickler_frame() -> FrameType | None:
    """The call of `multiprocessing`'s pickler that asked for this reduction, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _name(frame)[0].startswith("allocator_core."):
        frame = frame.f_back
    return frame if frame and _name(frame)[0] == "multiprocessing.reduction" else None


def starting_process() -> Any:
    """The `Popen` of the process whose arguments are being pickled, if any."""
    context = sys.modules.get("multiprocessing.context")
    return context and context.get_spawning_popen()


def is_result(pickler: FrameType) -> bool:
    sender = pickler.f_back and pickler.f_back.f_back
    return sender is not None and _name(sender) in _RESULT_SENDERS


def pending_task(pickler: FrameType) -> object | None:
    """The pool's record of the task being pickled, which it keeps until that is over or void."""
    # Not from the feeding loop's frame: a look at its locals would keep them alive.
    thread: Any = threading.current_thread()
    try:
        given = dict(zip(thread._target.__code__.co_varnames, thread._args, strict=False))
        task, feeder = pickler.f_locals["obj"], thread._target.__qualname__
        if feeder == "Queue._feed":
            return given["onerror"].__self__.pending_work_items[task.work_id]  # type: ignore[no-any-return]
        if feeder == "Pool._handle_tasks":
            return given["cache"][task[0]]  # type: ignore[no-any-return]
    except (AttributeError, LookupError, TypeError):
        pass
    return None


class Inherited:
    """A descriptor that the child has while it unpickles its arguments."""

    def __init__(self, token: Any) -> None:
        self._token = token

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.descriptor: int = state["_token"].detach()
        WhenDropped(self, os.close, self.descriptor)


def hand_down(starting: Any, descriptor: int) -> Any:
    """One object for each descriptor: `spawn` fails on a repeat, and pickle remembers objects."""
    handed = _handed_down.setdefault(starting, {})
    if descriptor not in handed:
        handed[descriptor] = Inherited(starting.DupFd(starting.duplicate_for_child(descriptor)))
    return handed[descriptor]


def _name(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
