"""Learns of every `pyopencl.CommandQueue` in a context, before its maker can use it."""

import gc
import sys
import warnings
import weakref
from typing import Any, Protocol

import pyopencl as cl

from allocator_core.backends.opencl.pyopencl_internals import call_unobserved, observe
from allocator_core.system import lifecycle

_PRIVATE = "_allocator_core_private"
_from_int_ptr = vars(cl.CommandQueue)["from_int_ptr"]
# A program's subclass may redefine any attribute, and is still half made when we hear of it.
queue_info: Any = cl.CommandQueue.get_info


class Listener(Protocol):
    context: cl.Context

    def notice(self, queue: cl.CommandQueue) -> None: ...


_listeners: list[weakref.ref[Listener]] = []


def listen(listener: Listener) -> None:
    """Tell it of each queue that is made in its context from now on, for as long as it lives."""
    _listeners.append(weakref.ref(listener, _listeners.remove))


def private_queue(context: cl.Context, device: cl.Device, properties: Any) -> cl.CommandQueue:
    """A queue that no caller gets to see, and no listener."""
    queue = cl.CommandQueue.__new__(cl.CommandQueue)
    setattr(queue, _PRIVATE, True)
    cl.CommandQueue.__init__(queue, context, device, properties)
    return queue


def private_reference(queue: cl.CommandQueue) -> cl.CommandQueue:
    """The same queue, unaffected when its other holder drops it or leaves its `with` block."""
    reference: cl.CommandQueue = call_unobserved(_from_int_ptr, queue.int_ptr)
    setattr(reference, _PRIVATE, True)
    return reference


def notice_existing(listener: Listener) -> None:
    """For a context that is older than the listener. It takes a pass over the heap."""
    queues = [each for each in _all_objects() if issubclass(type(each), cl.CommandQueue)]
    for queue in queues:
        with warnings.catch_warnings(action="ignore", category=cl.CommandQueueUsedAfterExit):
            if _is_made(queue) and _PRIVATE not in vars(queue):
                _tell(listener, queue)


def _all_objects() -> list[Any]:
    objects = gc.get_objects()
    if not gc.get_freeze_count() or any(each is cl.CommandQueue for each in objects):
        return objects
    # `gc.freeze` hides objects from that list, but not from their holders.
    found = dict(zip(map(id, objects), objects, strict=True))
    found[id(sys.modules)] = sys.modules
    for frame in sys._current_frames().values():
        while frame.f_globals is globals() and frame.f_back is not None:
            frame = frame.f_back
        found.update((id(each), each) for each in _variables(frame))
    newest = list(found.values())
    while newest:
        held = list(filter(gc.is_tracked, gc.get_referents(*newest)))
        by_id = dict(zip(map(id, held), held, strict=True))
        newest = [found.setdefault(key, by_id[key]) for key in by_id.keys() - found.keys()]
    return list(found.values())


def _variables(frame: Any) -> list[object]:
    variables = []
    while frame is not None:
        variables += list(frame.f_locals.values())
        frame = frame.f_back
    return variables


def _is_made(queue: cl.CommandQueue) -> bool:
    """Not yet, while a subclass's constructor is on its way to pyopencl's."""
    try:
        queue_info(queue, cl.command_queue_info.PROPERTIES)
    except TypeError:
        return False
    return True


def _tell(listener: Listener | None, queue: cl.CommandQueue) -> None:
    context = queue_info(queue, cl.command_queue_info.CONTEXT)
    if listener is not None and listener.context == context:
        listener.notice(queue)


def _announce(queue: cl.CommandQueue, /, *arguments: object, **options: object) -> None:
    if queue is not None and _PRIVATE not in vars(queue):
        for reference in _listeners[:]:
            _tell(reference(), queue)


def _queue_of(event: cl.Event) -> cl.CommandQueue:
    """A program may get a queue back this way after it has dropped it."""
    queue: Any = event.get_info(cl.event_info.COMMAND_QUEUE)
    _announce(queue)
    return queue  # type: ignore[no-any-return]


observe(vars(cl.CommandQueue)["__init__"], lambda _, queue, /, *rest, **named: _announce(queue))
observe(_from_int_ptr, _announce)
cl.Event.command_queue = property(_queue_of)  # type: ignore[assignment]
lifecycle.at_fork(in_child=_listeners.clear)
