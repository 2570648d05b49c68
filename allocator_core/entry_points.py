"""Lists the entry points of our group without loading them.

Folders are read directly. `importlib.metadata`, which serves zip files and custom finders, imports
`email`, `csv`, `random` and more: under `allocator-core run`, a program's own file of such a name
would be run in their place.
"""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

GROUP = "allocator_core"

_SECTION = re.compile(rf"^\s*\[{GROUP}\]\s*$(.*?)(?=^\s*\[|\Z)", re.MULTILINE | re.DOTALL)
_ENTRY = re.compile(r"(?P<name>[^=]+?)\s*=\s*(?P<target>[\w.]+(\s*:\s*[\w.]+)?)\s*(\[.*\])?")


class EntryPoint(NamedTuple):
    distribution: str
    name: str
    target: str | None
    """`module` or `module:attribute`. None if the line is malformed; `name` is then that line."""


def normalise(distribution: str) -> str:
    """Spell a distribution's name as package indexes compare it."""
    return re.sub(r"[-_.]+", "-", distribution).lower()


def load(target: str) -> Any:
    module, _, attributes = target.partition(":")
    found = importlib.import_module(module.strip())
    for attribute in filter(None, attributes.strip().split(".")):
        found = getattr(found, attribute)
    return found


def declared() -> list[EntryPoint]:
    """The entry points of everything that is installed now."""
    sections: dict[str, str] = {}
    for distribution, text in _declarations():
        if section := _SECTION.search(text):
            # As with imports, the first copy on the path hides the others.
            sections.setdefault(normalise(distribution), section[1])
    return [
        _parse(distribution, line)
        for distribution, section in sections.items()
        for line in map(str.strip, section.splitlines())
        if line and not line.startswith(("#", ";"))
    ]


def _parse(distribution: str, line: str) -> EntryPoint:
    if entry := _ENTRY.fullmatch(line):
        return EntryPoint(distribution, entry["name"], entry["target"])
    return EntryPoint(distribution, line, None)


def _declarations() -> Iterator[tuple[str, str]]:
    """Yield the name and the `entry_points.txt` of each distribution that mentions the group."""
    for place in sys.path:
        if os.path.isfile(place):
            yield from _ask(PathFinder, [place])
        else:
            yield from _read_folder(place or ".")
    for finder in sys.meta_path:
        if finder is not PathFinder and hasattr(finder, "find_distributions"):
            yield from _ask(finder, sys.path)


def _read_folder(folder: str) -> Iterator[tuple[str, str]]:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return
    for name in names:
        stem, _, suffix = name.rpartition(".")
        if suffix not in ("dist-info", "egg-info"):
            continue
        try:
            with open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                text = file.read().decode(errors="replace").removeprefix("\ufeff")
        except OSError:
            continue
        if GROUP in text:
            yield stem.partition("-")[0], text


def _ask(finder: Any, path: list[str]) -> Iterator[tuple[str, str]]:
    from importlib import metadata

    for found in finder.find_distributions(metadata.DistributionFinder.Context(path=path)):
        try:
            text = found.read_text("entry_points.txt") or ""
            if GROUP in text and found.name:
                yield found.name, text
        except (OSError, ValueError, LookupError):
            continue  # Another distribution's damaged metadata is no reason to find nothing.
