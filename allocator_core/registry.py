"""Finds allocators and backends by name, and builds allocators."""

import contextlib
import functools
import importlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from allocator_core import discovery, entry_points
from allocator_core.contract import ICustomAllocator
from allocator_core.discovery import PLUGIN_FAULTS, Factory, Kind, Offer, describe
from allocator_core.entry_points import normalise
from allocator_core.errors import AllocatorError, BackendUnavailableError, PluginError

ALLOCATOR_VARIABLE = "ALLOCATOR_CORE_ALLOCATOR"
OPTIONS_VARIABLE = "ALLOCATOR_CORE_ALLOCATOR_OPTIONS"
_OWN_DISTRIBUTION = "allocator-core"

_Value = TypeVar("_Value")

_declared = functools.cache(entry_points.declared)
_offers_of = functools.cache(discovery.offers_of)

# While a factory runs, the context of the backend that it builds for.
_backend_context: ContextVar[object | None] = ContextVar("backend_context", default=None)
_heeds_environment = ContextVar("heeds_environment", default=True)


@dataclass(frozen=True)
class PluginRecord:
    """One allocator or backend, or a plugin that failed to offer any."""

    name: str
    kind: Kind
    """`"allocator"` or `"backend"`; `"plugin"` for one that failed before it said which."""
    distribution: str
    error: str | None
    """Why the name can't be used, or `None`."""


def list_plugins() -> list[PluginRecord]:
    """Describe everything that is installed now. Builds nothing and starts no driver."""
    offers = _rescan()
    records = [
        PluginRecord(
            offer.name, offer.kind, offer.distribution, offer.error or _name_clash(offer, offers)
        )
        for offer in offers
    ]
    return sorted(records, key=lambda record: (record.kind, record.name, record.distribution))


def load_allocator(name: str, /, **options: object) -> ICustomAllocator:
    """Build the allocator called `name` or `distribution:name`, with `options` as keywords.

    A `context` goes only to an allocator that takes one. Inside another allocator's factory it is
    that of the backend being opened, so the same call wraps any plugin.
    """
    context = options.pop("context", None)
    return build_allocator(name, options, _backend_context.get() if context is None else context)


def find_factory(kind: Kind, name: str) -> Factory:
    """Return the factory of an `"allocator"` or a `"backend"`, or raise `PluginError`."""
    if not isinstance(name, str):
        raise TypeError(f"the {kind}'s name must be a string, not {type(name).__name__}")
    claims = _claims(kind, name, _candidates(kind, name)) or _claims(kind, name, _rescan())
    if len(claims) > 1:
        raise PluginError(_ambiguity(claims))
    if not claims or claims[0].factory is None:
        raise PluginError(_unknown_name(kind, name, _installed()))
    return claims[0].factory


def packages_behind(name: str) -> list[str]:
    """The top-level packages that finding the allocator `name` has to import."""
    factory = find_factory("allocator", name)
    distributions = {
        offer.distribution for offer in _candidates("allocator", name) if offer.factory is factory
    }
    modules = [each.target for each in _declared() if each.distribution in distributions]
    modules.append(getattr(factory, "__module__", None))
    return sorted({re.split(r"[.:\s]", module)[0] for module in modules if module})


def named_by_environment() -> str | None:
    """The allocator for a backend that names none, unless that is left to the backend."""
    return _variable(ALLOCATOR_VARIABLE) or None


def ignoring_environment() -> contextlib.AbstractContextManager[None]:
    """A block in which a backend that names no allocator gets its own default."""
    return _setting(_heeds_environment, False)


def resolve_allocator(
    allocator: object, options: Mapping[str, object] | None, context: object | None, default: str
) -> tuple[str, ICustomAllocator]:
    """Turn a backend's `allocator` and `allocator_options` into a name and an instance."""
    if isinstance(allocator, str):
        return allocator, build_allocator(allocator, options, context)
    if isinstance(allocator, ICustomAllocator):
        if options:
            raise ValueError("allocator_options go with a name: this allocator is already built")
        return type(allocator).__name__, allocator
    if allocator is not None:
        raise TypeError(f"allocator must be a name or an ICustomAllocator, not {allocator!r}")
    name = named_by_environment() or default
    options = {**_options_from_environment(), **(options or {})}
    try:
        return name, build_allocator(name, options, context)
    except (AllocatorError, TypeError, ValueError) as error:
        # The program names no allocator, so its user wouldn't know where to look.
        variables = list(filter(_variable, (ALLOCATOR_VARIABLE, OPTIONS_VARIABLE)))
        if variables and len(error.args) == 1:
            error.args = (f"{error} (The environment sets {' and '.join(variables)}.)",)
        raise


def build_allocator(
    name: str,
    options: Mapping[str, object] | None,
    context: object | None,
    factory: Factory | None = None,
) -> ICustomAllocator:
    """Build an allocator for a backend, whose `pyopencl.Context` is `context`, if it has one."""
    factory = factory or find_factory("allocator", name)
    keywords = _keywords(name, factory, dict(options or {}), context)
    try:
        # A factory that opens a backend of its own mustn't be handed itself by the environment.
        with _setting(_backend_context, keywords.get("context", context)), ignoring_environment():
            allocator = factory(**keywords)
    except PLUGIN_FAULTS as fault:
        refused_an_option = options and isinstance(fault, TypeError | ValueError)
        if refused_an_option or isinstance(fault, AllocatorError):
            raise
        raise PluginError(f"allocator {name!r} failed to start: {describe(fault)}") from fault
    if not isinstance(allocator, ICustomAllocator):
        raise PluginError(
            f"the factory of allocator {name!r} returned {type(allocator).__name__}, "
            "not an ICustomAllocator."
        )
    return allocator


def _keywords(
    name: str, factory: Factory, options: dict[str, object], context: object | None
) -> dict[str, object]:
    try:
        signature = inspect.signature(factory)
    except ValueError:  # Some compiled callables have none.
        return options
    parameter = signature.parameters.get("context")
    if parameter is not None:
        if context is not None:
            if options.setdefault("context", context) != context:
                raise ValueError(f"allocator {name!r} must use the backend's own context.")
        elif options.get("context") is None and parameter.default is parameter.empty:
            raise BackendUnavailableError(
                f"allocator {name!r} needs the opencl backend, whose context it allocates from."
            )
    try:
        signature.bind(**options)
    except TypeError as mismatch:
        known = ", ".join(option for option in signature.parameters if option != "context")
        raise TypeError(
            f"allocator {name!r}: {mismatch}. Its options: {known or 'none'}."
        ) from None
    return options


@contextlib.contextmanager
def _setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip() if _heeds_environment.get() else ""


def _options_from_environment() -> dict[str, object]:
    if not (text := _variable(OPTIONS_VARIABLE)):
        return {}
    import json

    try:
        options = json.loads(text)
    except ValueError as error:
        fault = f"is not JSON ({error})"
    else:
        if isinstance(options, dict):
            return options
        fault = f"holds a {type(options).__name__}"
    raise ValueError(
        f'{OPTIONS_VARIABLE} must be a JSON object, such as {{"huge_pages": false}}, but {fault}.'
    )


def _installed() -> list[Offer]:
    return [offer for entry_point in _declared() for offer in _offers_of(entry_point)]


def _rescan() -> list[Offer]:
    with contextlib.suppress(KeyError):  # Another thread is doing the same, and is ahead.
        importlib.invalidate_caches()
    _declared.cache_clear()
    _offers_of.cache_clear()
    return _installed()


def _candidates(kind: Kind, name: str) -> list[Offer]:
    """Import no more plugins than it takes. Our entry points are named for what they offer."""
    entry = _OWN_DISTRIBUTION, "backends" if kind == "backend" else name
    own = [offer for each in _declared() if each[:2] == entry for offer in _offers_of(each)]
    if _claims(kind, name, own):
        return own
    others = (each for each in _declared() if each.distribution != _OWN_DISTRIBUTION)
    return [offer for each in others for offer in _offers_of(each)]


def _claims(kind: Kind, name: str, offers: list[Offer]) -> list[Offer]:
    """Return the offers that `name` could mean."""
    distribution, _, bare_name = name.rpartition(":")
    named = [offer for offer in offers if (offer.kind, offer.name) == (kind, bare_name)]
    # Installing a plugin never takes away or replaces a built-in name.
    preferred = normalise(distribution) or _OWN_DISTRIBUTION
    chosen = [offer for offer in named if offer.distribution == preferred]
    if not chosen and not distribution:
        chosen = named
    # The same factory, reached through two entry points, is no clash.
    return list({id(offer.factory): offer for offer in chosen if not offer.error}.values())


def _name_clash(offer: Offer, offers: list[Offer]) -> str | None:
    claims = _claims(offer.kind, offer.name, offers)
    if len(claims) > 1:
        return _ambiguity(claims)
    if offer.factory is not claims[0].factory:
        return (
            f"the name {offer.name!r} belongs to {_OWN_DISTRIBUTION}. "
            f"Ask for '{offer.distribution}:{offer.name}'."
        )
    return None


def _ambiguity(claims: list[Offer]) -> str:
    first = claims[0]
    claimants = sorted({offer.distribution for offer in claims})
    if len(claimants) == 1:
        return f"{first.distribution} offers several {first.kind}s called {first.name!r}."
    choices = " or ".join(f"'{claimant}:{first.name}'" for claimant in claimants)
    return (
        f"{first.kind} {first.name!r} is claimed by {' and '.join(claimants)}. Ask for {choices}."
    )


def _unknown_name(kind: Kind, name: str, offers: list[Offer]) -> str:
    known = sorted({offer.name for offer in offers if offer.kind == kind and not offer.error})
    failures = "".join(
        f" Plugin {offer.name!r} of {offer.distribution} is broken ({offer.error})."
        for offer in offers
        if offer.error and offer.kind in (kind, "plugin")
    )
    return f"unknown {kind} {name!r}. Installed: {', '.join(known) or 'none'}.{failures}"
