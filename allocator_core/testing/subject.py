"""The allocator under test."""

import contextlib
import dataclasses
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from allocator_core import entry_points, registry
from allocator_core.backends.base import Backend
from allocator_core.backends.opening import open_backend
from allocator_core.contract import MemorySource
from allocator_core.discovery import PLUGIN_FAULTS, Factory, Kind, describe
from allocator_core.errors import BackendUnavailableError, PluginError

_CHEAPEST_FIRST = "host", "cuda", "opencl", "gles"


@dataclasses.dataclass(frozen=True)
class Subject:
    allocator: str | Factory
    options: Mapping[str, object]

    @property
    def needs_opencl(self) -> bool:
        """Whether it allocates from a backend's context, so that no other backend can take it."""
        # Building the allocator will say what is wrong with its name.
        with contextlib.suppress(PluginError, ValueError):
            factory = factory_of("allocator", self.allocator)
            context = inspect.signature(factory).parameters.get("context")
            return context is not None and context.default is context.empty
        return False

    def open(self, backend: str | None = None, pool: bool = False) -> Backend:
        """A new allocator on a backend. With no pool, each region is one plugin call."""
        if backend is None:
            reasons = []
            for candidate in _CHEAPEST_FIRST:
                try:
                    return self.open(candidate, pool)
                except BackendUnavailableError as error:
                    reasons.append(str(error))
            raise BackendUnavailableError(" ".join(dict.fromkeys(reasons)))
        options: dict[str, Any] = {}
        if backend == "opencl":
            with open_backend("opencl", "aligned_malloc") as lender:
                options["queue"] = lender.queue  # type: ignore[attr-defined]
        allocator = registry.build_allocator(
            getattr(self.allocator, "__name__", str(self.allocator)),
            self.options,
            options["queue"].context if options else None,
            factory_of("allocator", self.allocator),
        )
        if allocator.GetMemorySourceType() == MemorySource.DmaBufProtected:
            options["protected_mode"] = True
        return open_backend(backend, allocator, pool=pool, **options)


def factory_of(kind: Kind, plugin: str | Factory) -> Factory:
    """`plugin` is a factory, an installed name, `module:Class` or `file.py:Class`."""
    if not isinstance(plugin, str):
        return plugin
    try:
        return registry.find_factory(kind, plugin)
    except PluginError as error:
        if ":" not in plugin:
            raise
        not_installed = error
    place, _, attribute = plugin.rpartition(":")
    folder, module = os.path.split(place.removesuffix(".py"))
    folder, is_file = os.path.abspath(folder), os.path.isfile(place)
    if folder not in (sys.path[:1] if is_file else sys.path):
        sys.path.insert(0, folder)
    loaded = getattr(sys.modules.get(module), "__file__", None)
    if is_file and loaded and not os.path.samefile(loaded, place):
        raise PluginError(f"cannot import {plugin}: {loaded} has that module's name. Rename it.")
    try:
        factory: Factory = entry_points.load(f"{module}:{attribute}")
    except PLUGIN_FAULTS as fault:
        is_absent = isinstance(fault, ModuleNotFoundError) and fault.name == module
        hint = f" Nor is it an installed name: {not_installed}" if is_absent else ""
        raise PluginError(f"cannot import {plugin}: {describe(fault)}.{hint}") from fault
    if not callable(factory):
        raise PluginError(f"{plugin} is a {type(factory).__name__}, not a class or a function.")
    return factory
