"""`allocator-core run`: becomes a plain `python`, whose `sitecustomize` is ours."""

import importlib.util
import os
import sys

from allocator_core.cli.failure import check_output, fail
from allocator_core.cli.run import arguments
from allocator_core.cli.run.adoption import Adoption
from allocator_core.cli.run.site import sitecustomize
from allocator_core.diagnostics import MISSING_EXTRA


def run(words: list[str]) -> None:
    """Run a program as `python` would, with its NumPy arrays on an allocator."""
    options, rest = arguments.split(words)
    report = Adoption(options).report
    if not rest or rest in (["-m"], ["-c"]):
        fail("run needs a program: SCRIPT, -m MODULE or -c CODE. See allocator-core run --help")
    script = None if rest[0].startswith(("-m", "-c")) else rest[0]
    if script is not None and not os.path.exists(script):
        fail(f"there is no file {script}")
    if report is not None:
        check_output(report, script, "--report")
        if importlib.util.find_spec("matplotlib") is None:
            fail(MISSING_EXTRA)
    os.environ[sitecustomize.OPTIONS_VARIABLE] = repr(options)
    os.environ.pop(sitecustomize.PACKAGES_VARIABLE, None)  # An outer `run` has set it.
    # An empty entry would stand for the current folder.
    path = filter(None, (sitecustomize.FOLDER, os.environ.get("PYTHONPATH")))
    os.environ["PYTHONPATH"] = os.pathsep.join(path)
    end_of_options = ["--"] if script is not None and script.startswith("-") else []
    os.execv(sys.executable, [sys.executable, *end_of_options, *rest])
