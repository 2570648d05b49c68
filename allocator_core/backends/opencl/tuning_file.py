"""Reads and writes the JSON file of tuned local sizes."""

import fcntl
import json
import stat
from pathlib import Path
from typing import Any, NamedTuple

from allocator_core.backends.work_sizes import work_sizes
from allocator_core.errors import AllocatorError, format_bytes
from allocator_core.system.files import replacing

LEVELS = ("none", "rapid", "normal", "exhaustive")
_VERSION = 1
_MOST_BYTES = 16 << 20


class Launch(NamedTuple):
    """What a local size was tuned for."""

    device: str
    driver: str
    kernel: str
    source: str
    """A digest of the program's text."""
    global_size: tuple[int, ...]


class Choice(NamedTuple):
    local_size: tuple[int, ...] | None
    """None where nothing beat the driver's own choice."""
    level: str

    def is_as_thorough_as(self, level: str) -> bool:
        return LEVELS.index(self.level) >= LEVELS.index(level)


def read(path: Path) -> dict[Launch, Choice]:
    """The entries of every device. A missing or empty file has none."""
    try:
        # Opening a pipe would wait for a writer, and saving would replace a device.
        if not stat.S_ISREG(path.stat().st_mode):
            raise AllocatorError(f"the tuning file {str(path)!r} is not a regular file.")
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise AllocatorError(f"the tuning file can't be read: {error}") from None
    try:
        if len(text) > _MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {format_bytes(_MOST_BYTES)}")
        return _parse(json.loads(text, object_pairs_hook=_unique)) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise AllocatorError(
            f"the tuning file {str(path)!r} can't be used: {error}. "
            "It was left as it is: mend it, or delete it to tune afresh."
        ) from None


def add(path: Path, launch: Launch, choice: Choice) -> None:
    """Add one entry to whatever the file holds by now."""
    # The file itself is replaced, so a lock on it would not hold.
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            entries = read(path)
            if launch in entries and entries[launch].is_as_thorough_as(choice.level):
                return
            text = _spell(entries | {launch: choice}).encode()
            if len(text) > _MOST_BYTES:
                raise AllocatorError(
                    f"the tuning file {str(path)!r} is full, at {format_bytes(_MOST_BYTES)}."
                )
            with replacing(path, even_read_only=True) as draft:
                draft.write_bytes(text)
        finally:
            # Closing wouldn't unlock it while a forked child has the descriptor.
            fcntl.flock(lock, fcntl.LOCK_UN)


def _spell(entries: dict[Launch, Choice]) -> str:
    lines = (json.dumps(key._asdict() | entries[key]._asdict()) for key in sorted(entries))
    return f'{{"version": {_VERSION}, "entries": [\n' + ",\n".join(lines) + "\n]}\n"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a field that a merge left twice, the next write would keep only the last."""
    record: dict[str, Any] = {}
    for field, value in pairs:
        if field in record:
            raise ValueError(f"{field!r} is given twice")
        record[field] = value
    return record


def _parse(document: Any) -> dict[Launch, Choice]:
    if isinstance(document, dict) and document.get("version", _VERSION) != _VERSION:
        raise ValueError(
            f"its version is {document['version']!r}, and this release reads {_VERSION}"
        )
    _require_fields(document, ("version", "entries"))
    if not isinstance(document["entries"], list):
        raise ValueError("'entries' must be a list")
    entries: dict[Launch, Choice] = {}
    for number, entry in enumerate(document["entries"], start=1):
        try:
            launch, choice = _parse_entry(entry)
            if entries.setdefault(launch, choice) != choice:
                raise ValueError("an earlier entry gives the same launch another choice")
        except (TypeError, ValueError) as error:
            raise ValueError(f"in entry {number}, {error}") from None
    return entries


def _parse_entry(entry: Any) -> tuple[Launch, Choice]:
    _require_fields(entry, Launch._fields + Choice._fields)
    names = [entry[field] for field in Launch._fields[:-1]]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{', '.join(Launch._fields[:-1])} must be strings")
    if entry["level"] not in LEVELS[1:]:
        raise ValueError(f"level must be one of {', '.join(LEVELS[1:])}, not {entry['level']!r}")
    items, group = work_sizes(entry["global_size"], entry["local_size"])
    return Launch._make([*names, items]), Choice(group, entry["level"])


def _require_fields(record: Any, fields: tuple[str, ...]) -> None:
    if not isinstance(record, dict):
        raise ValueError(f"an object with {', '.join(fields)} was expected")
    faults = [f"{field!r} is missing" for field in fields if field not in record]
    faults += [f"{field!r} is unknown" for field in record if field not in fields]
    if faults:
        raise ValueError(" and ".join(faults))
