"""One device's context, its queues and its built programs."""

import contextlib
import os
import weakref
from types import TracebackType
from typing import Any, NamedTuple, Self

import pyopencl as cl

from allocator_core.backends.opencl import queue_watch
from allocator_core.backends.opencl.devices import choose_device, require_unforked
from allocator_core.backends.opencl.programs import Programs
from allocator_core.backends.opencl.queues import Queues
from allocator_core.backends.opencl.tuning import Tuner
from allocator_core.errors import AllocatorError, BackendUnavailableError
from allocator_core.system import lifecycle

_PROPERTIES = cl.command_queue_properties
_with_own_queue: "weakref.WeakSet[ContextControl]" = weakref.WeakSet()


class Runtime(NamedTuple):
    """What exists between `load` and `unload`."""

    queue: cl.CommandQueue
    queues: Queues
    programs: Programs
    tuner: Tuner


class ContextControl:
    """Chooses a device and loads a context on it. Two of them share nothing.

    `device` is a `pyopencl.Device`, an index or part of a name. Or else `queue` is an in-order
    queue of the caller's, whose context is used. The other options are the `opencl` backend's.
    """

    def __init__(
        self,
        device: cl.Device | int | str | None = None,
        *,
        queue: cl.CommandQueue | None = None,
        profiling: bool = False,
        tuning: str = "none",
        tuning_file: str | os.PathLike[str] | None = None,
    ) -> None:
        require_unforked()
        if queue is not None:
            _check_queue(queue, device, profiling)
        self.device = choose_device(device if queue is None else queue.device)
        """The `pyopencl.Device` that was chosen."""
        self._given_queue = queue
        self._profiling = profiling
        self._tuner = Tuner(self.device, tuning, tuning_file)
        self._runtime: Runtime | None = None
        self.load()

    @property
    def loaded(self) -> bool:
        """Whether there is a context and a queue now."""
        return self._runtime is not None

    @property
    def runtime(self) -> Runtime:
        """For the backend."""
        if self._runtime is None:
            raise BackendUnavailableError("this ContextControl is unloaded. Call load() first.")
        return self._runtime

    @property
    def context(self) -> cl.Context:
        """The `pyopencl.Context`. Raises `BackendUnavailableError` while unloaded."""
        return self.runtime.queues.context

    @property
    def queue(self) -> cl.CommandQueue:
        """The in-order queue."""
        return self.runtime.queue

    def load(self) -> None:
        """Make a context and a queue, unless they are loaded already."""
        require_unforked()
        if self._runtime is None:
            queue = self._given_queue
            if queue is None:
                properties: Any = _PROPERTIES.PROFILING_ENABLE if self._profiling else 0
                queue = cl.CommandQueue(cl.Context([self.device]), self.device, properties)
                _with_own_queue.add(self)
            queues = Queues(queue_watch.private_reference(queue), self._profiling)
            programs = Programs(queue.context, self.device)
            self._runtime = Runtime(queue, queues, programs, self._tuner)

    def unload(self) -> None:
        """Wait for the queue, then let go of it, the context and the programs. Harmless twice.

        Whatever was made in the context keeps it alive, and so stays valid.
        """
        runtime, self._runtime = self._runtime, None
        if runtime is not None:
            require_unforked()
            runtime.programs.clear()
            runtime.queues.finish()

    def program(self, source: str) -> cl.Program:
        """Build OpenCL C, once per source. Raises `KernelError` with the compiler's log."""
        require_unforked()
        return self.runtime.programs.build(source)

    def clear_cache(self) -> None:
        """Drop the built programs. The context, its buffers and existing kernels stay valid."""
        if self._runtime is not None:
            self._runtime.programs.clear()

    def __enter__(self) -> Self:
        self.load()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.unload()


def _finish_all() -> None:
    """A kernel that outlives the interpreter would run on memory that is gone."""
    for control in list(_with_own_queue):
        with contextlib.suppress(AllocatorError, cl.Error):
            require_unforked()
            queues = control.runtime.queues
            queues.wait_for(queues.enqueue_marker([]))


lifecycle.at_exit(_finish_all)


def is_profiling(queue: cl.CommandQueue) -> bool:
    return bool(queue.properties & _PROPERTIES.PROFILING_ENABLE)


def _check_queue(queue: cl.CommandQueue, device: object, profiling: bool) -> None:
    if device is not None:
        raise ValueError("give device= or queue=, not both: a queue already has its device")
    if not queue_watch.is_queue(queue):
        raise TypeError(f"queue must be a pyopencl.CommandQueue, not {queue!r}")
    if queue.properties & _PROPERTIES.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise ValueError("queue= must be in-order. Name an out-of-order one in region.cl_buffer().")
    if profiling and not is_profiling(queue):
        raise ValueError("profiling=True needs a queue= that was made with PROFILING_ENABLE")
