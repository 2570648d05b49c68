"""`allocator-core list`."""

import contextlib
import dataclasses
import json
import sys
from typing import Annotated, Any

import typer

import allocator_core as ac
from allocator_core import registry
from allocator_core.cli.tables import print_table
from allocator_core.discovery import PLUGIN_FAULTS, describe


def list_installed(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show the allocators, backends and OpenCL devices, and why any is unusable."""
    # What a plugin prints mustn't end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), registry.ignoring_environment():
        survey = _survey()
    if as_json:
        typer.echo(json.dumps(survey, indent=2))
    else:
        _print(survey)


def _survey() -> dict[str, list[dict[str, Any]]]:
    from allocator_core.backends.opencl.devices import list_devices

    records = ac.list_plugins()

    def entries(kind: str) -> list[dict[str, Any]]:
        return [
            {"name": record.name, "distribution": record.distribution, "error": record.error}
            for record in records
            if record.kind == kind
        ]

    allocators, backends = entries("allocator"), entries("backend")
    for backend in backends:
        backend["error"] = backend["error"] or _trial(backend["name"], None)
    usable = [backend["name"] for backend in backends if not backend["error"]]
    for allocator in allocators:
        faults = {name: allocator["error"] or _trial(name, allocator["name"]) for name in usable}
        allocator["backends"] = [name for name, fault in faults.items() if not fault]
        if not allocator["backends"] and not allocator["error"]:
            distinct = dict.fromkeys(map(str, faults.values()))
            allocator["error"] = " ".join(distinct) or "no backend works"
    return {
        "allocators": allocators,
        "backends": backends,
        "devices": [dataclasses.asdict(device) for device in list_devices()],
        "broken_plugins": entries("plugin"),
    }


def _trial(backend_name: str, allocator_name: str | None) -> str | None:
    """Allocate a byte, and say what went wrong, if anything."""
    try:
        with ac.open_backend(backend_name, allocator_name) as backend:
            backend.allocate(1).free()
    except PLUGIN_FAULTS as fault:
        return describe(fault)
    return None


def _print(survey: dict[str, list[dict[str, Any]]]) -> None:
    def status(entry: dict[str, Any]) -> str:
        if entry["error"]:
            return f"unusable: {entry['error']}"
        return f"works with {', '.join(entry['backends'])}" if "backends" in entry else "works"

    sections = {
        "allocators": ("allocator", ["distribution"]),
        "backends": ("backend", ["distribution"]),
        "broken_plugins": ("broken plugin", ["distribution"]),
        "devices": ("device", ["index", "kind", "platform"]),
    }
    for section, (title, fields) in sections.items():
        rows = [
            [entry["name"], *(str(entry[field]) for field in fields), status(entry)]
            for entry in survey[section]
        ]
        if rows:
            print_table([title, *fields, "status"], rows)
    if not survey["devices"]:
        typer.echo("No OpenCL device.")
