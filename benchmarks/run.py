"""Run the benchmarks: `run.py [NAME ...] [--json FILE]`.

Each `bench_NAME.py` beside this file has a `run()` that yields rows, and gets a fresh process.
"""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from allocator_core.errors import format_bytes
from harness import Row

NAMES = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


def spell(value: float, unit: str) -> str:
    if unit == "B":
        return format_bytes(round(value))
    if unit != "s":
        return f"{value:g} {unit}"
    for scale, name in ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if value >= scale:
            return f"{value / scale:.3g} {name}"
    return f"{value * 1e9:.3g} ns"


def table_line(row: Row) -> str:
    spread = " ({:.2f} to {:.2f})".format(*row.spread) if row.spread else ""
    target = "" if row.target is None else f"{row.target:.3g}x {'met' if row.met else '**missed**'}"
    ours, theirs = spell(row.ours, row.unit), spell(row.theirs, row.unit)
    return f"| {row.work} | {ours} | {row.peer}: {theirs} | {row.ratio:.2f}x{spread} | {target} |"


def measure(name: str) -> list[Row]:
    print(
        f"\n### {name}\n\n| work | ours | against | ratio | target |\n{'| --- ' * 5}|", flush=True
    )
    rows = []
    for row in importlib.import_module(f"bench_{name}").run():
        print(table_line(row), flush=True)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    results = {}
    for name in arguments.names or NAMES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(measure, name).result()
        results[name] = [dataclasses.asdict(row) for row in rows]
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
