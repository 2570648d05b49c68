"""The backend that needs only NumPy."""

from collections.abc import Callable
from typing import Any

from allocator_core.access.storage import Memory, Storage
from allocator_core.backends.base import Backend
from allocator_core.backends.work_sizes import work_sizes
from allocator_core.contract import MemorySource
from allocator_core.errors import KernelError
from allocator_core.regions.launch import run_on_host
from allocator_core.regions.region import MemoryRegion
from allocator_core.tensors.tensor import Tensor


class HostBackend(Backend):
    """The host is the device, so nothing is ever copied."""

    name = "host"
    sources = MemorySource.Malloc | MemorySource.DmaBuf

    def kernel(self, source: str | Callable[..., object], name: str = "") -> Callable[..., None]:
        """Make a kernel of a Python function, or of Python source that defines `name`.

        The function is called once per launch, as `function(global_size, *args)`, with an array
        in place of each region and tensor. It runs on the caller's thread and under no lock, so
        launches on different bytes can run side by side.
        """
        self._pool.prepare()
        function = source if callable(source) else _define(source, name)

        def launch(global_size: Any, *args: Any, local_size: Any = None) -> None:
            items, _ = work_sizes(global_size, local_size)
            regions = [region for arg in args if (region := _region_of(arg)) is not None]
            infos = [getattr(arg, "info", None) for arg in args if _region_of(arg) is not None]

            def call(arrays: list[Any]) -> None:
                if all(items):
                    each = iter(arrays)
                    function(items, *[a if _region_of(a) is None else next(each) for a in args])

            run_on_host(self._manager, call, regions, infos)

        return launch

    def pins_memory(self) -> bool:
        return False

    def wrap_import(self, memory: Memory, obstacle: str | None) -> Storage:
        """NumPy works in place at any address, and keeps a kernel off what is read-only."""
        storage = Storage(memory)
        storage.outlives_memory = True
        return storage


def _define(source: str, name: str) -> Callable[..., object]:
    try:
        code = compile(source, f"<kernel {name}>", "exec")
    except SyntaxError as error:
        raise KernelError(
            f"a kernel of the host backend is Python, and this source isn't ({error}). "
            "OpenCL C needs open_backend('opencl')."
        ) from None
    names: dict[str, Any] = {}
    exec(code, names)
    function: Callable[..., object] | None = names.get(name)
    if not callable(function):
        raise KernelError(f"the source defines no function {name!r}.")
    return function


def _region_of(argument: object) -> MemoryRegion | None:
    if isinstance(argument, Tensor):
        return argument.region
    return argument if isinstance(argument, MemoryRegion) else None
