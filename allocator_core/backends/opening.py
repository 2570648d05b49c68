"""Opens a backend by name."""

import inspect
from typing import Any

from allocator_core import registry
from allocator_core.backends.base import Backend
from allocator_core.contract import ICustomAllocator
from allocator_core.errors import BackendUnavailableError, PluginError

_BEST_FIRST = ("opencl", "gles", "host")
_COMMON_OPTIONS = inspect.signature(Backend.__init__).parameters.keys()


def open_backend(
    name: str = "auto", allocator: str | ICustomAllocator | None = None, **options: Any
) -> Backend:
    """Open the backend `name` on `allocator`, a name or an instance.

    `"auto"` takes the best backend that works with the allocator; a named one never falls back.
    Every backend takes `allocator_options`, `limit`, `cache_limit`, `pool`, `require_zero_copy`,
    `debug` and `protected_mode`. `"opencl"` also takes `device` or `queue`, `profiling`, `tuning`
    and `tuning_file`, and `"gles"` takes `share_context`.
    """
    if name != "auto":
        backend = registry.find_factory("backend", name)(allocator, **options)
        if not isinstance(backend, Backend):
            raise PluginError(
                f"the factory of backend {name!r} returned {backend!r}, not a Backend."
            )
        return backend
    if options.keys() - _COMMON_OPTIONS:
        # Falling back would ignore what was asked of the device.
        return open_backend(_BEST_FIRST[0], allocator, **options)
    reasons = []
    for candidate in _BEST_FIRST:
        if candidate == "gles" and allocator is not None and options.get("require_zero_copy"):
            continue  # It stages every allocator's memory but its own.
        try:
            return open_backend(candidate, allocator, **options)
        except BackendUnavailableError as error:
            reasons.append(f"{candidate}: {error}")
    raise BackendUnavailableError(f"no backend works. {' '.join(reasons)}")
