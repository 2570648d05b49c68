"""The report's two pictures, as SVG. They hold none of a user's text: colours stand for sites."""

import io
import itertools
import re
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from allocator_core.diagnostics import MISSING_EXTRA
from allocator_core.diagnostics.recording import Recording, Rows
from allocator_core.system import lifecycle

try:
    from matplotlib import style
    from matplotlib.axes import Axes
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(MISSING_EXTRA) from error

# Okabe and Ito's, which stay apart for colour-blind readers.
SITE_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
OTHER_SITES = "#6b7280"
MOST_SLABS = 24

_UNUSED = "#e5e7eb"
_CELLS = 720
_WIDTH_INCHES = 10
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}

_drawing = threading.RLock()
"""A style is the whole process's, and two threads would put back each other's for the program's."""


def bytes_over_time(trace: Recording) -> str:
    samples = trace.tables["samples"]
    unit, unit_name = _byte_unit(max(trace.peak_bytes, int(samples["most_reserved"].max())))
    tick, tick_name = (1e9, "seconds") if trace.duration_ns > 2e9 else (1e6, "milliseconds")

    def steps(*columns: str) -> tuple[Rows, Rows]:
        values = np.column_stack([samples[column] for column in columns]).ravel()
        times = np.repeat(samples["time"], len(columns))
        return np.append(times, trace.duration_ns) / tick, np.append(values, values[-1]) / unit

    with _drawing, style.context(_STYLE, after_reset=True):
        axes = _axes(3.0)
        times, reserved = steps("most_reserved", "reserved")
        axes.fill_between(times, reserved, step="post", color=_UNUSED, linewidth=0)
        axes.step(times, reserved, where="post", color=OTHER_SITES, linewidth=1, label="reserved")
        live = steps("least_live", "most_live", "live")
        axes.step(*live, where="post", color="#1e3a5f", linewidth=1, label="live")
        axes.plot(trace.peak_ns / tick, trace.peak_bytes / unit, "o", color="#b91c1c", label="peak")
        axes.set(xlabel=tick_name, ylabel=unit_name, xlim=(0, None), ylim=(0, None))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
        return _svg(axes, "Live and reserved bytes over time")


def slabs_at_peak(trace: Recording, slabs: Rows, colours: Mapping[int, str]) -> str:
    """A bar for each of `slabs`, with its regions in the colour of their site's index."""
    regions = trace.rows_at("regions", trace.peak_ns)
    widest = max(1, int(slabs["size"].max()))
    unit, unit_name = _byte_unit(widest)
    boxes, fills = [], []
    for row, slab in enumerate(slabs):
        inside = regions[regions["slab"] == slab["slab"]]
        for start, stop, site in [(0, slab["size"], None), *_runs(inside, widest / _CELLS)]:
            left, right, top, bottom = start / unit, stop / unit, row - 0.4, row + 0.4
            boxes.append([(left, top), (right, top), (right, bottom), (left, bottom)])
            fills.append(_UNUSED if site is None else colours.get(site, OTHER_SITES))
    with _drawing, style.context(_STYLE, after_reset=True):
        axes = _axes(0.75 + 0.2 * len(slabs))
        axes.add_collection(PolyCollection(boxes, facecolors=fills, linewidths=0))
        axes.set(xlabel=unit_name, xlim=(0, widest / unit), ylim=(len(slabs) - 0.5, -0.5))
        axes.set_yticks(range(len(slabs)), [f"slab {number}" for number in slabs["slab"]])
        axes.tick_params(left=False)
        axes.spines["left"].set_visible(False)
        return _svg(axes, "The regions in each slab at the peak")


def _runs(regions: Rows, cell: float) -> list[tuple[float, float, int]]:
    """Start, stop and site of what is drawn: at most a box a cell, however many regions."""
    regions = regions[np.argsort(regions["offset"], kind="stable")]
    middles = (np.arange(_CELLS) + 0.5) * cell
    if len(regions) <= _CELLS // 8:
        # Few enough to draw apart, each at least a cell wide.
        return [
            (offset, offset + max(cell, size - cell), site)
            for offset, size, site in regions[["offset", "size", "site"]].tolist()
        ]
    before = regions[np.maximum(np.searchsorted(regions["offset"], middles, "right") - 1, 0)]
    covered = (before["offset"] <= middles) & (middles - before["offset"] < before["size"])
    sites = np.where(covered, before["site"], -1)
    edges = [0, *(np.flatnonzero(np.diff(sites)) + 1).tolist(), _CELLS]
    return [
        (first * cell, last * cell, int(sites[first]))
        for first, last in itertools.pairwise(edges)
        if sites[first] >= 0
    ]


def _byte_unit(largest: int) -> tuple[int, str]:
    power = min(4, max(0, largest.bit_length() - 2) // 10)
    return 1024**power, ("bytes", "KiB", "MiB", "GiB", "TiB")[power]


def _axes(height_inches: float) -> Axes:
    return Figure((_WIDTH_INCHES, height_inches), layout="constrained").add_subplot()


def _svg(axes: Axes, label: str) -> str:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.get_figure(root=True).savefig(text, format="svg", metadata=no_metadata)  # type: ignore[union-attr]
    return re.sub(r"(?s).*?<svg", f'<svg role="img" aria-label="{label}"', text.getvalue(), count=1)


def _renew_lock() -> None:
    global _drawing
    _drawing = threading.RLock()


lifecycle.at_fork(in_child=_renew_lock)
