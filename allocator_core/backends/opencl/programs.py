"""Builds OpenCL programs, once per source."""

import pyopencl as cl

from allocator_core.backends.opencl.pyopencl_internals import build, source_program
from allocator_core.errors import KernelError


def build_quietly(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    """Raises `KernelError` with the compiler's log."""
    program = source_program(context, source)
    try:
        build(program, device, ["-cl-kernel-arg-info"])
    except cl.Error as error:
        log = program.get_build_info(device, cl.program_build_info.LOG)  # type: ignore[no-untyped-call]
        raise KernelError(f"the kernel source failed to build: {error}\n{log}".strip()) from None
    return program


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
            # A driver would take a NUL for the end, and pyopencl only valid UTF-8.
            if "\0" in source:
                raise KernelError("the kernel source has a NUL character. Is its file UTF-16?")
            program = build_quietly(
                self._context, self._device, source.encode(errors="replace").decode()
            )
            self._built[source] = program
        return program

    def clear(self) -> None:
        self._built.clear()
