"""Opens a backend by name."""

import inspect
from typing import Any

from allocator_core import registry
from allocator_core.backends.base import Backend
from allocator_core.contract import ICustomAllocator
from allocator_core.errors import BackendUnavailableError, PluginError

_BEST_FIRST = ("opencl", "gles", "host", "cuda")
_COMMON_OPTIONS = inspect.signature(Backend.__init__).parameters.keys()
# With their defaults. Reading these from the classes would load each one's driver library.
_OWN_OPTIONS: dict[str, dict[str, object]] = {
    "opencl": {
        "device": None,
        "queue": None,
        "profiling": False,
        "tuning": "none",
        "tuning_file": None,
    },
    "gles": {"share_context": False},
}


def open_backend(
    name: str = "auto", allocator: str | ICustomAllocator | None = None, **options: Any
) -> Backend:
    """Open the backend `name` on `allocator`, a name or an instance.

    With no allocator, `ALLOCATOR_CORE_ALLOCATOR` names it, or else the backend takes its default.
    `"auto"` takes the best backend that works with the allocator; a named one never falls back.
    Every backend takes `allocator_options`, `limit`, `cache_limit`, `cache_seconds`,
    `pool`, `require_zero_copy`,
    `debug` and `protected_mode`. `"opencl"` also takes `device` or `queue`, `profiling`, `tuning`
    and `tuning_file`, and `"gles"` takes `share_context`. Setting one of those makes `"auto"` take
    that backend.
    """
    if name != "auto":
        backend = registry.find_factory("backend", name)(allocator, **options)
        if not isinstance(backend, Backend):
            raise PluginError(
                f"the factory of backend {name!r} returned {backend!r}, not a Backend."
            )
        return backend
    asked = _asked_of_devices(options)
    options = {option: value for option, value in options.items() if option in _COMMON_OPTIONS}
    for owner, own in asked.items():
        # Falling back would ignore what was asked of the device.
        return open_backend(owner, allocator, **options, **own)
    reasons = []
    is_named = allocator is not None or registry.named_by_environment() is not None
    for candidate in _BEST_FIRST:
        if candidate == "gles" and is_named and options.get("require_zero_copy"):
            continue  # It stages every allocator's memory but its own.
        try:
            return open_backend(candidate, allocator, **options)
        except BackendUnavailableError as error:
            reasons.append(f"{candidate}: {error}")
    raise BackendUnavailableError(f"no backend works. {' '.join(reasons)}")


def _asked_of_devices(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The one backend, if any, whose own options are set to other than their defaults."""
    asked: dict[str, dict[str, Any]] = {}
    for option in sorted(options.keys() - _COMMON_OPTIONS):
        owner = next((name for name, own in _OWN_OPTIONS.items() if option in own), None)
        if owner is None:
            raise TypeError(
                f"no built-in backend has the option {option!r}. If it is a plugin's, name that "
                "backend."
            )
        value, default = options[option], _OWN_OPTIONS[owner][option]
        if type(value) is not type(default) or value != default:
            asked.setdefault(owner, {})[option] = value
    if len(asked) > 1:
        owners = " and ".join(f"{', '.join(own)} is for {name!r}" for name, own in asked.items())
        raise TypeError(f"no backend takes all of these options: {owners}.")
    return asked
