"""Builds OpenCL programs, once per source."""

import ctypes
import os
from pathlib import Path

import pyopencl as cl

from allocator_core.backends.opencl.pyopencl_internals import loader, status_name
from allocator_core.errors import KernelError

_create_program = ctypes.CFUNCTYPE(ctypes.c_size_t)(("clCreateProgramWithSource", loader))


def build_quietly(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    """Raises `KernelError` with the compiler's log.

    It calls the driver itself. pyopencl's `build` warns of any log, which no thread can safely
    filter, and may load a cached binary, which doesn't tell its parameters' types.
    """
    status, text = ctypes.c_int32(), ctypes.c_char_p(source.encode(errors="replace"))
    handle = _create_program(
        ctypes.c_void_p(context.int_ptr), 1, ctypes.byref(text), None, ctypes.byref(status)
    )
    if status.value:
        raise KernelError(f"the driver refused the kernel source ({status_name(status.value)}).")
    program: cl.Program = cl.Program.from_int_ptr(handle, retain=False)
    devices = ctypes.byref(ctypes.c_void_p(device.int_ptr))
    if failure := loader.clBuildProgram(
        ctypes.c_void_p(handle), 1, devices, _options(), None, None
    ):
        log = program.get_build_info(device, cl.program_build_info.LOG)  # type: ignore[no-untyped-call]
        raise KernelError(
            f"the kernel source failed to build: {status_name(failure)}\n{log}".strip()
        )
    return program


def _options() -> bytes:
    """As in pyopencl, a source may include its headers, and its variable adds options."""
    headers = str(Path(cl.__file__).with_name("cl"))
    quoted = f'"{headers}"' if " " in headers else headers
    more = os.environ.get("PYOPENCL_BUILD_OPTIONS", "").split()
    return os.fsencode(" ".join(["-cl-kernel-arg-info", "-I", quoted, *more]))


class Programs:
    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context = context
        self._device = device
        self._built: dict[str, cl.Program] = {}

    def build(self, source: str) -> cl.Program:
        if not isinstance(source, str):
            raise TypeError(f"source must be OpenCL C in a string, not {type(source).__name__}")
        program = self._built.get(source)
        if program is None:
            if "\0" in source:  # A driver would take it for the end.
                raise KernelError("the kernel source has a NUL character. Is its file UTF-16?")
            program = self._built[source] = build_quietly(self._context, self._device, source)
        return program

    def clear(self) -> None:
        self._built.clear()
