"""Learns of every `pyopencl.CommandQueue` in a context, before its maker can use it.

It also marks each buffer that a program releases. Both rest on one hook, which `try_hook` tests.
"""

import gc
import sys
import threading
import warnings
import weakref
from typing import Any, Protocol

import pyopencl as cl

# Not the names in `pyopencl`, under which a tracer may have put classes of its own.
from pyopencl._cl import Buffer, CommandQueue, Event, MemoryObject

from allocator_core.backends.opencl.pyopencl_internals import observe
from allocator_core.system import lifecycle

EXPORT = "_allocator_core_export"
"""The attribute by which one of our buffers keeps its memory."""
_PRIVATE = "_allocator_core_private"
_RELEASED = "_allocator_core_released"
# A program's subclass may redefine any attribute, and is still half made when we hear of it.
queue_info: Any = CommandQueue.get_info


class Listener(Protocol):
    context: cl.Context

    def notice(self, queue: cl.CommandQueue) -> None: ...


class _ThisThread(threading.local):
    made: list[cl.CommandQueue] | None = None
    """While it is a list, the thread's new queues go there and to no listener."""


_listeners: list[weakref.ref[Listener]] = []
_this_thread = _ThisThread()


def listen(listener: Listener) -> None:
    """Tell it of each queue that is made in its context from now on, for as long as it lives."""
    _listeners.append(weakref.ref(listener, _listeners.remove))


def private_queue(
    context: cl.Context, device: cl.Device, profiling: bool = False
) -> cl.CommandQueue:
    """A queue that no caller gets to see, and no listener."""
    properties = cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
    return _make_private(CommandQueue, context, device, properties)[0]


def private_reference(queue: cl.CommandQueue) -> cl.CommandQueue:
    """The same queue, unaffected when its other holder drops it or leaves its `with` block."""
    return _make_private(_from_int_ptr, queue.int_ptr)[0]


def _make_private(make: Any, *arguments: object) -> tuple[cl.CommandQueue, bool]:
    """Also tell whether the hook fired."""
    outer, made = _this_thread.made, list[cl.CommandQueue]()
    try:
        _this_thread.made = made
        queue = make(*arguments)
    finally:
        _this_thread.made = outer
    setattr(queue, _PRIVATE, True)
    for other in made:  # A finaliser or a signal handler may have made one meanwhile.
        _announce(other)
    return queue, any(queue is other for other in made)


def is_queue(value: object) -> bool:
    return isinstance(value, CommandQueue)


def try_hook(queue: cl.CommandQueue) -> str | None:
    """Name a call that goes unheard, if there is one. `queue` only gives the context and device."""
    idle = private_queue(queue.context, queue.device)
    (marker := cl.enqueue_marker(idle)).wait()
    ways = {
        "CommandQueue()": (CommandQueue, queue.context, queue.device),
        "a subclass of CommandQueue": (_Subclass, queue.context, queue.device),
        "CommandQueue.from_int_ptr": (CommandQueue.from_int_ptr, queue.int_ptr),
        "Event.command_queue": (getattr, marker, "command_queue"),
    }
    for name, call in ways.items():
        if not _make_private(*call)[1]:
            return name
    buffer = Buffer(queue.context, cl.mem_flags.READ_WRITE, 1)
    buffer.release()
    return None if is_marked_released(buffer) else "Buffer.release"


class _Subclass(CommandQueue):
    """pyopencl constructs a subclass by another route."""


def is_marked_released(buffer: object) -> bool:
    """pyopencl keeps this to itself, and any question to the driver would use a dangling handle."""
    return _RELEASED in getattr(buffer, "__dict__", ())


def _mark_released(result: None, buffer: object) -> None:
    marks = vars(buffer)  # A subclass may have redefined `getattr` and `setattr`.
    marks[_RELEASED] = True
    if EXPORT in marks:
        marks[EXPORT].note_release()


def notice_existing(listener: Listener) -> None:
    """For a context that is older than the listener. It takes a pass over the heap."""
    for queue in _instances(CommandQueue):
        with warnings.catch_warnings(action="ignore", category=cl.CommandQueueUsedAfterExit):
            if _is_made(queue) and _PRIVATE not in vars(queue):
                _tell(listener, queue)


def _instances(*kinds: type) -> list[Any]:
    return [each for each in _all_objects() if issubclass(type(each), kinds)]


def _all_objects() -> list[Any]:
    objects = gc.get_objects()
    if not gc.get_freeze_count() or any(each is CommandQueue for each in objects):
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


def _announce(queue: Any, /, *arguments: object, **options: object) -> None:
    if not issubclass(type(queue), CommandQueue) or _PRIVATE in vars(queue):
        return
    if _this_thread.made is not None:
        _this_thread.made.append(queue)
    else:
        for reference in _listeners[:]:
            _tell(reference(), queue)


def _hook(kind: type, name: str, observer: Any) -> Any:
    """Observe pyopencl's own function, and return it. A tracer's wrapper may stand in its place."""
    kinds = [
        each
        for each in object.__subclasses__()
        if each.__name__ in ("nb_func", "nb_method") and each.__module__ == "nanobind"
    ]
    shown: Any = vars(kind).get(name)
    for function in [shown] if type(shown) in kinds else _instances(*kinds):
        if (function.__module__, function.__qualname__) == (
            kind.__module__,
            f"{kind.__name__}.{name}",
        ):
            observe(function, observer)
            return function
    return getattr(kind, name)


_hook(CommandQueue, "__init__", lambda _, queue, /, *rest, **named: _announce(queue))
_from_int_ptr = _hook(CommandQueue, "from_int_ptr", _announce)
_hook(MemoryObject, "release", _mark_released)
# A program may get a queue back from an event after it has dropped it.
_hook(Event, "get_info", _announce)
lifecycle.at_fork(in_child=_listeners.clear)
