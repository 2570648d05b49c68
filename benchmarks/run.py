"""Run the benchmarks, and print a Markdown table for each.

Each `bench_NAME.py` beside this file gets a fresh process. NAME:PART runs one of its `PARTS` alone,
as in `programs:pandas`. A ratio is the peer's figure over ours: above 1x we are ahead.
"""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import Row
from tables import markdown

NAMES = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


def measure(selection: str) -> list[Row | str]:
    name, _, part = selection.partition(":")
    results = []
    try:
        module = importlib.import_module(f"bench_{name}")
        parts = getattr(module, "PARTS", {})
        if part and part not in parts:
            raise ValueError(f"{name} has no part {part!r}. It has: {', '.join(parts) or 'none'}.")
        results.extend(parts[part]() if part else module.run())
    except ModuleNotFoundError as error:
        if (error.name or "allocator_core").startswith("allocator_core"):
            raise
        results.append(f"Stopped here, as {error.name} is not installed.")
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME[:PART]", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--spread", action="store_true", help="show each ratio's quartiles")
    arguments = parser.parse_args()
    if unknown := {name.partition(":")[0] for name in arguments.names} - set(NAMES):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    saved, failed = {}, []
    for name in arguments.names or NAMES:
        print(f"\n### {name}\n", flush=True)
        start = time.monotonic()
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results = process.submit(measure, name).result()
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        rows = [each for each in results if isinstance(each, Row)]
        conditions = " ".join(dict.fromkeys(each for each in results if isinstance(each, str)))
        table = markdown(rows, arguments.spread) if rows else ""
        print("\n\n".join(filter(None, (conditions, table))), flush=True)
        print(f"({name} took {time.monotonic() - start:.0f} s)", file=sys.stderr)
        saved.setdefault(name.partition(":")[0], []).extend(map(dataclasses.asdict, rows))
        if arguments.json:
            arguments.json.write_text(json.dumps(saved, indent=1))
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
