"""Finds allocators and backends by name, and builds allocators."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass

from allocator_core.contract import ICustomAllocator
from allocator_core.discovery import PLUGIN_FAULTS, Factory, Kind, Offer, describe, normalise, scan
from allocator_core.errors import AllocatorError, BackendUnavailableError, PluginError

_OWN_DISTRIBUTION = "allocator-core"

_installed = functools.cache(scan)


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
    """Build the allocator called `name` or `distribution:name`, with `options` as keywords."""
    return build_allocator(name, options, None)


def find_factory(kind: Kind, name: str) -> Factory:
    """Return the factory of an `"allocator"` or a `"backend"`, or raise `PluginError`."""
    if not isinstance(name, str):
        raise TypeError(f"the {kind}'s name must be a string, not {type(name).__name__}")
    claims = _claims(kind, name, _installed()) or _claims(kind, name, _rescan())
    if len(claims) > 1:
        raise PluginError(_ambiguity(claims))
    if not claims or claims[0].factory is None:
        raise PluginError(_unknown_name(kind, name, _installed()))
    return claims[0].factory


def build_allocator(
    name: str, options: Mapping[str, object] | None, context: object | None
) -> ICustomAllocator:
    """Build an allocator for a backend, whose `pyopencl.Context` is `context`, if it has one."""
    factory = find_factory("allocator", name)
    keywords = _keywords(name, factory, dict(options or {}), context)
    try:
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
        elif "context" not in options and parameter.default is parameter.empty:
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


def _rescan() -> list[Offer]:
    _installed.cache_clear()
    return _installed()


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
