"""Draws docs/performance.png from results that `run.py --json` wrote: `make_chart.py FILE ...`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

# The start of a row's `work`, by benchmark, and the label for it.
SHOWN = {
    "allocate": {
        "cache hit, a region, `aligned": "cache hit, a region",
        "cache hit, from `pyopencl_allocator`, `aligned": "cache hit, a pyopencl buffer",
    },
    "numpy": {"a stencil on 2 MiB, in a fresh": "NumPy stencil, fresh process"},
    "programs": {"a pandas": "pandas", "scikit-image": "scikit-image", "a scikit": "scikit-learn"},
    "round_trip": {
        "write, kernel, read: VGA": "VGA round trip, PoCL 3.1",
        "write, kernel, read: 1080p": "1080p round trip, PoCL 3.1",
        "write, kernel, read: 4K": "4K round trip, PoCL 3.1",
    },
    "discrete": {
        "round trip, 1080p RGB": "1080p round trip, GPU",
        "a frame of a 1080p stream": "1080p stream, GPU",
    },
}


def main() -> None:
    results = {}
    for file in sys.argv[1:]:
        results |= {name: rows for name, rows in json.loads(Path(file).read_text()).items() if rows}
    bars = {
        label: next(row for row in results[name] if row["work"].startswith(start))
        for name, labels in SHOWN.items()
        if name in results
        for start, label in labels.items()
    }
    figure, axes = plt.subplots(figsize=(7, 5), layout="constrained")
    for peer, shift, label in ("usual", -0.2, "the usual way"), ("best", 0.2, "the best tuned way"):
        ratios = [row[peer]["ratio"] for row in bars.values()]
        places = [place + shift for place in range(len(bars))]
        drawn = axes.barh(places, [ratio - 1 for ratio in ratios], 0.4, left=1, label=label)
        axes.bar_label(drawn, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize="small")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(bars)), list(bars))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("our speed over the peer's")
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
