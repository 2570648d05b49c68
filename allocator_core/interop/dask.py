"""A Dask worker plugin. Needs the `dask` extra."""

import contextlib
import functools
from typing import Any

from distributed import Worker, WorkerPlugin

from allocator_core.backends.base import Backend
from allocator_core.backends.opening import open_backend
from allocator_core.interop.numpy_arrays import use_for_numpy


class AllocatorPlugin(WorkerPlugin):
    """Opens a backend on every worker, and serves the NumPy arrays of its tasks from it.

    The arguments are those of `open_backend`. On a worker, `worker.plugins["allocator-core"]`
    has the open `backend`.
    """

    name = "allocator-core"
    backend: Backend | None = None
    """On a worker, the open backend."""

    def __init__(self, allocator: str | None = None, backend: str = "host", **options: Any) -> None:
        self._open = functools.partial(open_backend, backend, allocator, **options)

    def setup(self, worker: Worker) -> None:
        backend = self._open()
        # Memory that NumPy can't use fails the registration, rather than every task.
        with use_for_numpy(backend):
            self.backend = backend
        execute = worker.execute

        # NumPy's allocator is a context variable, and a task's thread inherits this call's context.
        @functools.wraps(execute)
        async def execute_on_backend(*arguments: Any, **keywords: Any) -> Any:
            backend = self.backend
            with contextlib.nullcontext() if backend is None else use_for_numpy(backend):
                return await execute(*arguments, **keywords)

        worker.execute = self._execute = execute_on_backend  # type: ignore[method-assign]

    def teardown(self, worker: Worker) -> None:
        """Results that the worker still holds stay valid."""
        backend, self.backend = self.backend, None
        if backend is not None:
            if worker.execute is self._execute:  # Else another plugin has wrapped it since.
                worker.execute = self._execute.__wrapped__  # type: ignore[method-assign]
            backend.close()
