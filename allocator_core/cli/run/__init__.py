"""`allocator-core run`. Everything that this imports, the user's program pays for."""

import os

from allocator_core.cli.failure import fail
from allocator_core.cli.run import arguments
from allocator_core.cli.run.adoption import Adoption
from allocator_core.cli.run.program import Program
from allocator_core.cli.run.site import sitecustomize
from allocator_core.errors import AllocatorError


def run(words: list[str]) -> None:
    """Run a program as `python` would, with its NumPy arrays on an allocator."""
    options, rest = arguments.split(words)
    adoption = Adoption(options)
    program = Program(rest)
    # An outer `run` has left its own watch here.
    sitecustomize.stop_watching()
    if adoption.report is not None:
        from allocator_core.cli.run.reporting import refuse_bad_output

        refuse_bad_output(adoption.report, program.script)
    try:
        plugin_packages = adoption.prepare()
        sitecustomize.after_numpy(adoption.start, plugin_packages)
    except (AllocatorError, TypeError, ValueError) as error:
        fail(error)
    _extend_to_children(options, plugin_packages)
    program.run()


def _extend_to_children(options: list[str], plugin_packages: list[str]) -> None:
    os.environ[sitecustomize.OPTIONS_VARIABLE] = repr(options)
    os.environ[sitecustomize.PACKAGES_VARIABLE] = " ".join(plugin_packages)
    # An empty entry would stand for the current folder.
    path = filter(None, (sitecustomize.FOLDER, os.environ.get("PYTHONPATH")))
    os.environ["PYTHONPATH"] = os.pathsep.join(path)
