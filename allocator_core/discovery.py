"""Reads what the installed plugins offer. Each entry point loads alone, so each fails alone."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import pluggy

from allocator_core import entry_points
from allocator_core.entry_points import GROUP, EntryPoint
from allocator_core.errors import AllocatorError

Factory: TypeAlias = Callable[..., Any]
Kind: TypeAlias = Literal["allocator", "backend", "plugin"]

hookimpl = pluggy.HookimplMarker(GROUP)
"""Marks a plugin's `allocator_core_allocators` or `allocator_core_backends` function."""

_KIND_OF_HOOK: dict[str, Kind] = {
    "allocator_core_allocators": "allocator",
    "allocator_core_backends": "backend",
}

# A plugin that calls sys.exit() must not end the program; Ctrl-C still does.
PLUGIN_FAULTS = (Exception, SystemExit)


class Offer(NamedTuple):
    """A factory that a distribution offers under a name, or the reason why it has none."""

    name: str
    kind: Kind
    distribution: str
    factory: Factory | None = None
    error: str | None = None


def describe(fault: BaseException) -> str:
    """Put a fault on one line. Our own messages stand alone; others need their type."""
    text = str(fault) if isinstance(fault, AllocatorError) else f"{type(fault).__name__}: {fault}"
    return " ".join(text.split())


def offers_of(entry_point: EntryPoint) -> list[Offer]:
    """Import a plugin and call its hooks. Whatever goes wrong is an offer with an error."""
    distribution, name, target = entry_point
    if target is None:
        error = f"its metadata can't be read: {name!r} is not 'name = module'"
        return [Offer(distribution, "plugin", distribution, error=error)]
    try:
        return list(_call_hooks(entry_points.load(target), entry_point))
    except PLUGIN_FAULTS as fault:
        error = f"{target} failed to load: {describe(fault)}"
        return [Offer(name, "plugin", distribution, error=error)]


def _call_hooks(plugin: object, entry_point: EntryPoint) -> Iterator[Offer]:
    distribution = entry_point.distribution

    def failure(kind: Kind, error: str) -> Offer:
        return Offer(entry_point.name, kind, distribution, error=error)

    manager = pluggy.PluginManager(GROUP)
    manager.register(plugin, entry_point.name)
    callers = {caller.name: caller for caller in manager.get_hookcallers(plugin) or ()}
    undecorated = [
        name
        for name in dir(plugin)
        if name.startswith(f"{GROUP}_")
        and callable(getattr(plugin, name))
        and manager.parse_hookimpl_opts(plugin, name) is None
    ]
    expected = " or ".join(_KIND_OF_HOOK)

    for name in undecorated:
        yield failure("plugin", f"{name} lacks the @allocator_core.hookimpl decorator")
    if not callers and not undecorated:
        yield failure("plugin", f"{entry_point.target} has no hook: expected {expected}")
    for name, caller in callers.items():
        if name not in _KIND_OF_HOOK:
            if not all(hook.optionalhook for hook in caller.get_hookimpls()):
                yield failure("plugin", f"unknown hook {name}: expected {expected}")
            continue
        kind = _KIND_OF_HOOK[name]
        try:
            answers = caller() or [None]
        except PLUGIN_FAULTS as fault:
            yield failure(kind, f"{name} raised {describe(fault)}")
            continue
        for answer in answers:
            if isinstance(answer, Mapping):
                yield from (_checked(*item, kind, distribution) for item in answer.items())
            else:
                got = type(answer).__name__
                yield failure(kind, f"{name} returned {got}, not a dict of name to factory")


def _checked(name: object, factory: object, kind: Kind, distribution: str) -> Offer:
    if not isinstance(name, str) or not name or ":" in name:
        error = f"{name!r} is no valid name: use a non-empty string without ':'"
        return Offer(str(name), kind, distribution, error=error)
    if not callable(factory):
        error = f"the factory must be a class or a function, not {type(factory).__name__}"
        return Offer(name, kind, distribution, error=error)
    return Offer(name, kind, distribution, factory)
