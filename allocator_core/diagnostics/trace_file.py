"""The trace file: a line that names the format, then a gzip stream of a JSON line and the tables.

docs/internals/diagnostics.md describes it. A change takes a new version, and old ones must load.
"""

import gzip
import json
import re
import zlib
from typing import Any, BinaryIO

import numpy as np

from allocator_core.diagnostics.call_site import Site
from allocator_core.diagnostics.recording import COLUMNS, Recording, Rows, row_type
from allocator_core.diagnostics.tables import MOST_SAMPLES, MOST_SITES
from allocator_core.system.files import PathLike, replacing

_VERSION = 1
_FIRST_LINE = re.compile(rb"allocator-core trace (\d{1,9})\n")
_MOST_HEADER_BYTES = 16 << 20
_MOST_ROWS = dict.fromkeys(COLUMNS, 8_000_000) | {
    "site_totals": MOST_SITES,
    "copy_totals": 4 * MOST_SITES,
    "samples": MOST_SAMPLES,
}
_LARGEST = 1 << 62
_FIELDS = "backend", "allocator", "history", "duration_ns", "peak_ns", "sites", "causes"


def save_trace(trace: Recording, path: PathLike) -> None:
    rows = {name: len(table) for name, table in trace.tables.items()}
    header = {name: getattr(trace, name) for name in _FIELDS} | {"rows": rows}
    line = json.dumps(header).encode() + b"\n"
    _require_within_limits(line, rows)
    with replacing(path) as draft, open(draft, "wb") as file:
        file.write(b"allocator-core trace %d\n" % _VERSION)
        with gzip.GzipFile("", "wb", 1, file, 0) as stream:
            stream.write(line)
            for name, columns in COLUMNS.items():
                for column in columns:
                    # No new array: NumPy's memory may come from a pool that is at its limit.
                    stream.write(trace.tables[name][column].astype("<i8", copy=False).tobytes())


def read_trace(path: PathLike) -> Recording:
    with open(path, "rb") as file:
        try:
            return _read(file)
        except EOFError:
            raise ValueError(f"{path}: the trace is cut short.") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: the trace is damaged ({error}).") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _read(file: BinaryIO) -> Recording:
    first_line = file.readline(64)
    match = _FIRST_LINE.fullmatch(first_line)
    _require(
        match or not first_line.startswith(b"allocator-core trace "),
        "its first line has changed, as when a file is copied as text",
    )
    if not match:
        raise ValueError("this is not a trace. Trace.save() writes one.")
    if int(match[1]) != _VERSION:
        raise ValueError(
            f"the trace has version {int(match[1])}, and this release reads version {_VERSION}. "
            "Upgrade allocator-core."
        )
    with gzip.GzipFile(fileobj=file, mode="rb") as stream:
        header = _read_header(stream)
        tables = {name: _read_table(stream, name, header["rows"][name]) for name in COLUMNS}
        # Reaching the end is also what checks the checksum.
        _require(not stream.read(1), "it goes on after its last table")
    header["sites"] = [Site(*site) for site in header["sites"]]
    trace = Recording(**{name: header[name] for name in _FIELDS}, tables=tables)
    _check_tables(trace)
    return trace


def _read_header(stream: gzip.GzipFile) -> dict[str, Any]:
    line = stream.readline(_MOST_HEADER_BYTES + 1)
    _require_within_limits(line, {})
    if not line.endswith(b"\n"):
        raise EOFError
    try:
        header: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError):
        header = {}
    _require(type(header) is dict and header, "its header is not a JSON object")
    for name in ("backend", "allocator"):
        _require(type(header.get(name)) is str, f"{name} is not text")
    for name in ("history", "duration_ns", "peak_ns"):
        _require(_is_count(header.get(name)), f"{name} is not a count")
    for name, is_entry in (("sites", _is_site), ("causes", lambda cause: type(cause) is str)):
        entries = header.get(name)
        _require(
            type(entries) is list and len(entries) <= MOST_SITES and all(map(is_entry, entries)),
            f"its list of {name} is malformed",
        )
    rows = header.get("rows")
    _require(
        type(rows) is dict and rows.keys() == COLUMNS.keys() and all(map(_is_count, rows.values())),
        "its list of tables is malformed",
    )
    _require_within_limits(line, header["rows"])
    return header


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < _LARGEST


def _is_site(site: Any) -> bool:
    return type(site) is list and list(map(type, site)) == [str, int, str] and _is_count(site[1])


def _read_table(stream: gzip.GzipFile, name: str, count: int) -> Rows:
    table = np.empty(count, row_type(name))
    for column in COLUMNS[name]:
        data = stream.read(8 * count)
        if len(data) < 8 * count:
            raise EOFError
        table[column] = np.frombuffer(data, "<i8")
    return table


def _check_tables(trace: Recording) -> None:
    tables, duration = trace.tables, trace.duration_ns
    _require(len(tables["site_totals"]) == len(trace.sites), "its sites and their totals differ")
    _require(len(tables["samples"]) and trace.peak_ns <= duration, "it has no peak")
    for name, table in tables.items():
        if not len(table):
            continue
        most = {
            "cause": len(trace.causes) - 1,
            "start": duration,
            "end": duration,
            "time": duration,
        }
        if name != "slabs":
            most["site"] = len(trace.sites) - 1
        for column in COLUMNS[name]:
            least = -1 if column == "end" else 0
            _require(
                least <= table[column].min() and table[column].max() <= most.get(column, _LARGEST),
                f"a {column} in {name} is out of range",
            )
    for name in ("regions", "slabs"):
        start, end = tables[name]["start"], tables[name]["end"]
        _require(((end < 0) | (end > start)).all(), f"one of its {name} ends before it starts")
        _require((start[1:] >= start[:-1]).all(), f"its {name} are out of order")
        _require(tables[name]["size"].sum(dtype=float) < _LARGEST, f"its {name} are too large")


def _require_within_limits(header_line: bytes, rows: dict[str, int]) -> None:
    if len(header_line) > _MOST_HEADER_BYTES:
        raise ValueError(f"a trace's header can have at most {_MOST_HEADER_BYTES >> 20} MiB.")
    for name, count in rows.items():
        if count > _MOST_ROWS[name]:
            raise ValueError(
                f"a trace can have at most {_MOST_ROWS[name]:,} {name}, not {count:,}."
            )


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"the trace is damaged: {fault}.")
