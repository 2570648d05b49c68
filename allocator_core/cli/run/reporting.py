"""`run --report`."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from allocator_core.cli.failure import fail
from allocator_core.diagnostics import MISSING_EXTRA

if TYPE_CHECKING:
    from allocator_core.diagnostics.tracer import Tracer


def refuse_bad_output(output: str, script: str | None) -> None:
    """What would spoil the report is refused before the run."""
    path = Path(output)
    if importlib.util.find_spec("matplotlib") is None:
        fail(MISSING_EXTRA)
    if script is not None and path.exists() and path.samefile(script):
        fail(f"{output} is the program itself. Give --report another name.")
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK | os.X_OK):
        fail(f"cannot write {output}. Give --report a file in a folder that you can write to.")


def write_report(tracer: Tracer, output: str) -> None:
    tracer.stop()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "run.trace")
        tracer.snapshot().save(trace)
        # In a process of its own, as the program may configure or shadow matplotlib.
        command = [sys.executable, "-P", "-c", "from allocator_core.cli import main; main()"]
        subprocess.run(
            [*command, "report", trace, "--output", output],
            env={k: v for k, v in os.environ.items() if not k.startswith("ALLOCATOR_CORE_")},
            stdout=2,
            check=False,
        )
