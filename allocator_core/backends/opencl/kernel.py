# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: freethreading_compatible=False
"""Launches an OpenCL kernel."""

import functools
import math
from typing import TYPE_CHECKING, Any

import cython
import pyopencl as cl

from allocator_core.backends.base import Backend
from allocator_core.backends.opencl.context import Runtime
from allocator_core.backends.opencl.parameters import describe
from allocator_core.backends.opencl.pyopencl_internals import kernel_of, set_argument
from allocator_core.backends.opencl.source_text import heeds_const, typedefs
from allocator_core.backends.parameters import LAUNCH_SIGNATURE
from allocator_core.backends.work_sizes import work_sizes
from allocator_core.errors import KernelError

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.parameters import sort_arguments
    from allocator_core.regions.launch import submit

_enqueue_kernel = cl.enqueue_nd_range_kernel
_WIDEST_TYPE = 128  # bytes in a double16
_FEWEST_SPARE_ELEMENTS, _MOST_SPARE_ELEMENTS = 32, 4096


class Kernel:
    """Call it as `kernel(global_size, *args, local_size=None)`, from any thread.

    It returns once the launch is enqueued. Declare inputs `const`: where memory is staged, what
    a kernel can't write is never copied back.
    """

    __signature__ = LAUNCH_SIGNATURE

    def __init__(self, backend: Backend, runtime: Runtime, source: str, name: str) -> None:
        program = runtime.programs.build(source)
        known = program.kernel_names.split(";")
        if not name or name not in known:
            raise KernelError(f"the source has no kernel {name!r}. It has: {', '.join(known)}.")
        self.name = name
        self._backend = backend
        log = program.get_build_info(runtime.queues.device, cl.program_build_info.LOG)  # type: ignore[no-untyped-call]
        self._heeds_const = functools.cache(functools.partial(heeds_const, source, log))
        self._queues = runtime.queues
        self._kernel = kernel_of(program, name)
        aliases = typedefs(source)
        self._parameters = [
            describe(self._kernel, i, aliases) for i in range(self._kernel.num_args)
        ]
        self._choose_group = runtime.tuner.chooser(runtime.queues, source, program, name)

    def __call__(self, global_size: Any, *args: Any, local_size: Any = None) -> None:
        launch = cython.declare(_Launch, _Launch.__new__(_Launch))
        launch.kernel = self
        launch.items, launch.group = work_sizes(global_size, local_size)
        parameters = self._parameters
        if len(args) != len(parameters):
            raise TypeError(f"{self.name} takes {len(parameters)} arguments, not {len(args)}")
        launch.values, regions, writes = sort_arguments(parameters, args)
        submit(self._backend, launch, regions, writes)


def _placeholder(kernel: Kernel, items: tuple[int, ...]) -> cl.Buffer:
    """Zeros for one launch to use in place of an empty region, whose null pointer would crash it.

    Kernels often touch element 0 before they test a count, or run as one whole work group.
    """
    elements = min(max(math.prod(items), _FEWEST_SPARE_ELEMENTS), _MOST_SPARE_ELEMENTS)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    try:
        return cl.Buffer(kernel._kernel.context, flags, hostbuf=bytes(elements * _WIDEST_TYPE))
    except cl.Error as error:
        raise KernelError(f"{kernel.name} can't be launched on an empty region: {error}") from None


@cython.freelist(8)
@cython.cclass
class _Launch:
    """A command for `submit`. The backend's lock keeps two threads' arguments apart."""

    if TYPE_CHECKING:
        kernel: Kernel
        items: tuple[int, ...]
        group: tuple[int, ...] | None
        values: list[Any]  # None for each region

    def __call__(self, views: list[Any]) -> cl.Event:
        return self.enqueue(views)

    def heeds_const(self) -> bool:
        """`submit` asks before it passes memory that a write would harm."""
        return self.kernel._heeds_const()

    def enqueue(self, views: list[Any]) -> cl.Event:
        kernel, items, group, arguments = self.kernel, self.items, self.group, self.values
        queues = kernel._queues
        if 0 in items:
            return queues.enqueue_marker(queues.take_prerequisites())
        for index in range(len(arguments) - 1, -1, -1):
            if arguments[index] is None:
                view = views.pop()
                arguments[index] = _placeholder(kernel, items) if view is None else view
        if group is None and kernel._choose_group is not None:
            group = kernel._choose_group(items, arguments)
        wait_for = queues.take_prerequisites() if queues.prerequisites else None
        try:
            for index in range(len(arguments)):
                set_argument(kernel._kernel, index, arguments[index])
            event = _enqueue_kernel(queues.main, kernel._kernel, items, group, None, wait_for)
        except BaseException as error:
            for prerequisite in wait_for or ():
                queues.require(prerequisite)
            if isinstance(error, cl.Error):
                raise KernelError(
                    f"{kernel.name} can't be launched on {items} with local_size={group}: {error}"
                ) from None
            raise
        queues.flush()
        if queues.profiler is not None:
            queues.profiler.add(event, "kernel", kernel.name)
        return event
