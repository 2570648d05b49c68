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
            program = cl.Program(self._context, source)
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
