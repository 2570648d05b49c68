"""Builds OpenCL programs, once per source."""

import warnings

import pyopencl as cl

from allocator_core.errors import KernelError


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
            program = cl.Program(self._context, source.encode(errors="replace").decode())
            try:
                with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                    # A program from pyopencl's cache of binaries wouldn't tell its parameters'
                    # types, so caching across runs is left to the driver.
                    program.build(["-cl-kernel-arg-info"], [self._device], cache_dir=False)  # type: ignore[arg-type]
            except cl.Error as error:
                raise KernelError(f"the kernel source failed to build: {error}") from None
            self._built[source] = program
        return program

    def clear(self) -> None:
        self._built.clear()
