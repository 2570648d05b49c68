# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: freethreading_compatible=False
"""What this package takes from pyopencl beyond its documented interface.

pyopencl tells nobody of a new queue or a release. Replacing its functions wouldn't either:
it calls constructors through a cached pointer, and a program may have imported a name already. So
`observe` changes the function object's own call slot, which PEP 590 defines.
"""

import ctypes
import re
from collections.abc import Callable
from typing import Any

import cython
import pyopencl as cl
from pyopencl import _cl

from allocator_core.errors import KernelError
from allocator_core.system import lifecycle

if not cython.compiled:  # the .pxd has these
    GetEventInfo = SetKernelArg = Vectorcall = Any
    type_of: Any = None
    PyMethod_New: Any = None
    PyObject_Vectorcall: Any = None

Transfer = Callable[..., cl.Event]

loader = ctypes.CDLL(_cl.__file__)
"""Has the OpenCL functions of the loader that pyopencl itself is linked to."""

_observed: dict[object, tuple[int, Callable[..., object]]] = {}


def address_in_loader(name: str) -> int:
    return ctypes.cast(loader[name], ctypes.c_void_p).value or 0


_get_event_info = cython.cast(GetEventInfo, address_in_loader("clGetEventInfo"))
_EXECUTION_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_set_kernel_arg = cython.cast(SetKernelArg, address_in_loader("clSetKernelArg"))


def _shortcut(name: str, offset: str, public: Transfer) -> Transfer:
    """A private function if it still has the same parameters, or else its public equivalent.

    `devices` also runs each shortcut, and checks the result, before it accepts a device.
    """
    function: Transfer = getattr(_cl, name, public)
    signature = str(function.__doc__).partition("\n")[0]
    parameters = ["queue", "mem", "hostbuf", offset, "wait_for", "is_blocking"]
    return function if re.findall(r"(\w+): ", signature) == parameters else public


def _public_read(queue: Any, buffer: Any, host: Any, offset: int, after: Any, blocks: bool) -> Any:
    return cl.enqueue_copy(
        queue, host, buffer, src_offset=offset, wait_for=after, is_blocking=blocks
    )


def _public_write(queue: Any, buffer: Any, host: Any, offset: int, after: Any, blocks: bool) -> Any:
    return cl.enqueue_copy(
        queue, buffer, host, dst_offset=offset, wait_for=after, is_blocking=blocks
    )


# What `enqueue_copy` calls. Its checks add 3 µs to a frame, and Ctrl-C in them would lose an event.
enqueue_read = _shortcut("_enqueue_read_buffer", "src_offset", _public_read)
enqueue_write = _shortcut("_enqueue_write_buffer", "dst_offset", _public_write)
enqueue_map: Callable[..., tuple[Any, cl.Event]] = cl.enqueue_map_buffer  # type: ignore[assignment]


def kernel_of(program: cl.Program, name: str) -> cl.Kernel:
    """`cl.Kernel(program, name)`, which would throw and catch a C++ exception."""
    status = ctypes.c_int32()
    create = ctypes.CFUNCTYPE(ctypes.c_size_t)(("clCreateKernel", loader))
    handle = create(ctypes.c_void_p(program.int_ptr), name.encode(), ctypes.byref(status))
    if status.value:
        raise KernelError(f"the driver can't make kernel {name!r} ({status_name(status.value)}).")
    return cl.Kernel.from_int_ptr(handle, retain=False)


def event_status(event: int) -> int:
    """Positive until the command ends, and negative if it failed or the driver can't tell."""
    status = cython.declare(cython.int, 0)
    size = cython.sizeof(status)
    error = _get_event_info(event, _EXECUTION_STATUS, size, cython.address(status), cython.NULL)
    return error or status  # type: ignore[no-any-return]


def is_running(event: cl.Event) -> bool:
    """It runs no Python code, so Ctrl-C can't come inside it."""
    return event_status(event.int_ptr) > 0


def status_name(status: int) -> str:
    return cl.status_code.to_string(status, "status %d")  # type: ignore[operator,no-any-return]


def set_argument(kernel: Any, index: int, value: object) -> None:
    """`kernel.set_arg` for a buffer, None, packed bytes or local memory.

    pyopencl tries an argument's types in turn, with a C++ exception for each miss. That takes 9 µs,
    and crashes a pyopencl that was imported with GStreamer's unwinder.
    """
    if type(value) is bytes:
        data = cython.cast(cython.p_char, value)
        if not _set_kernel_arg(kernel.int_ptr, index, len(value), data):
            return
    elif value is None or type(value) is cl.LocalMemory:  # pyopencl 2025.1 refuses None.
        size = cython.sizeof(cython.p_void) if value is None else value.size
        if not _set_kernel_arg(kernel.int_ptr, index, size, cython.NULL):
            return
    kernel.set_arg(index, value)  # Where the driver has just refused, this raises its error.


def observe(function: object, observer: Callable[..., object]) -> None:
    """After each call of one of pyopencl's functions, call `observer(result, *its arguments)`."""
    if type_of(cython.cast(cython.p_void, function)).tp_vectorcall_offset <= 0:
        return  # It has no such slot, as `queue_watch` finds when it tries the hook.
    slot = _call_slot(function)
    _observed[function] = slot[0], observer
    slot[0] = cython.cast(cython.size_t, _call_and_tell)


def _call_slot(function: object) -> Any:
    start = cython.cast(cython.p_char, cython.cast(cython.p_void, function))
    return cython.cast(cython.p_size_t, start + type_of(start).tp_vectorcall_offset)


def _call_and_tell(function: object, arguments: Any, count: int, names: Any) -> object:
    address, observer = _observed[function]
    original = cython.cast(Vectorcall, cython.cast(cython.size_t, address))
    result = original(function, arguments, count, names)
    count &= 0x7FFFFFFF  # Python keeps a flag in the top bits, and nanobind another.
    PyObject_Vectorcall(PyMethod_New(observer, result), arguments, count, names)
    return result


def _stop_observing() -> None:
    """An exiting interpreter wipes the observers' modules while finalisers still call pyopencl."""
    for function, (address, _) in _observed.items():
        _call_slot(function)[0] = address


lifecycle.at_exit(_stop_observing)
