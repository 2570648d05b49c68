"""The allocator under test, and how the rules reach its memory."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator_core import registry
from allocator_core.backends.base import Backend
from allocator_core.backends.opening import open_backend
from allocator_core.contract import ICustomAllocator
from allocator_core.errors import BackendUnavailableError, PluginError
from allocator_core.regions.region import MemoryRegion


class Violation(Exception):
    """The allocator broke a rule."""


@dataclasses.dataclass(frozen=True)
class Subject:
    allocator: str | Callable[..., ICustomAllocator]
    options: Mapping[str, object]

    @property
    def needs_opencl(self) -> bool:
        """Whether it allocates from a backend's context, so that no other backend can take it."""
        factory = self.allocator
        # Building the allocator will say what is wrong with its name.
        with contextlib.suppress(PluginError, ValueError):
            if isinstance(factory, str):
                factory = registry.find_factory("allocator", factory)
            context = inspect.signature(factory).parameters.get("context")
            return context is not None and context.default is context.empty
        return False

    def open(self, backend: str | None = None) -> Backend:
        """A new allocator on a backend with no pool, so that each region is one plugin call."""
        if backend is None:
            try:
                return self.open("host")
            except BackendUnavailableError:
                return self.open("opencl")
        if isinstance(self.allocator, str):
            return open_backend(backend, self.allocator, allocator_options=self.options, pool=False)
        factory = self.allocator
        if "context" not in inspect.signature(factory).parameters or not (
            backend == "opencl" or self.needs_opencl
        ):
            return open_backend(backend, factory(**self.options), pool=False)
        if backend != "opencl":
            raise BackendUnavailableError("an allocator that takes a context needs OpenCL.")
        with open_backend("opencl") as lender:
            queue = lender.queue  # type: ignore[attr-defined]
        allocator = factory(context=queue.context, **self.options)
        return open_backend("opencl", allocator, queue=queue, pool=False)


def pattern(size: int, seed: int) -> NDArray[np.uint8]:
    """Bytes that differ from those of any other seed, or of another place in the same one."""
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def write_pattern(backend: Any, region: MemoryRegion, seed: int) -> None:
    with region.map("discard") as array:
        array[:] = pattern(region.size, seed)
    if not region.zero_copy:
        # Otherwise the bytes would stay in our staging memory, and never meet the plugin's.
        region.cl_buffer(backend.queue)
        backend.finish()


def holds_pattern(region: MemoryRegion, seed: int) -> bool:
    with region.map("r") as array:
        return np.array_equal(array, pattern(region.size, seed))
