# cython: language_level=3, annotation_typing=False
"""Launches an OpenCL kernel."""

import functools
from typing import Any

import pyopencl as cl

from allocator_core.backends.base import Backend
from allocator_core.backends.opencl.parameters import describe
from allocator_core.backends.opencl.queues import Queues
from allocator_core.backends.parameters import sort_arguments
from allocator_core.backends.work_size import work_sizes
from allocator_core.errors import KernelError


class Kernel:
    """Call it as `kernel(global_size, *args, local_size=None)`, from any thread.

    It returns once the launch is enqueued. Declare inputs `const`: where memory is staged, what
    a kernel can't write is never copied back.
    """

    def __init__(self, backend: Backend, queues: Queues, program: cl.Program, name: str) -> None:
        known = program.kernel_names.split(";")
        if not name or name not in known:
            raise KernelError(f"the source has no kernel {name!r}. It has: {', '.join(known)}.")
        self.name = name
        self._backend = backend
        self._queues = queues
        self._kernel = cl.Kernel(program, name)
        self._parameters = [describe(self._kernel, i) for i in range(self._kernel.num_args)]

    def __call__(self, global_size: Any, *args: Any, local_size: Any = None) -> None:
        items, group = work_sizes(global_size, local_size)
        parameters = self._parameters
        if len(args) != len(parameters):
            raise TypeError(f"{self.name} takes {len(parameters)} arguments, not {len(args)}")
        values, regions, writes = sort_arguments(parameters, args)
        self._backend.submit(
            functools.partial(self._enqueue, items, group, values), regions, writes
        )

    def _enqueue(
        self,
        items: tuple[int, ...],
        group: tuple[int, ...] | None,
        values: list[Any],
        views: list[cl.Buffer | None],
    ) -> cl.Event:
        """Runs under the backend's lock, which keeps two threads' arguments apart."""
        kernel, queues = self._kernel, self._queues
        wait_for = queues.take_prerequisites()
        if 0 in items:
            return queues.enqueue_marker(wait_for)
        try:
            views.reverse()
            for index, value in enumerate(values):
                kernel.set_arg(index, views.pop() if value is None else value)
            event = cl.enqueue_nd_range_kernel(queues.main, kernel, items, group, None, wait_for)
        except BaseException as error:
            for prerequisite in wait_for:
                queues.require(prerequisite)
            if isinstance(error, cl.Error):
                raise KernelError(
                    f"{self.name} can't be launched on {items} with local_size={group}: {error}"
                ) from None
            raise
        queues.main.flush()
        return event
