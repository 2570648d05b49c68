"""Puts one process's NumPy arrays on the backend that `run`'s options describe."""

import atexit
import os
import sys
from typing import Any

from allocator_core.cli.options import allocator_options
from allocator_core.cli.run import arguments
from allocator_core.contract import ICustomAllocator, MemorySource

_BACKEND_OPTIONS = {
    "--limit": arguments.size,
    "--cache-limit": arguments.size,
    "--cache-seconds": arguments.seconds,
}

_owners: list[object] = []


class Adoption:
    def __init__(self, options: list[str]) -> None:
        pairs = [option.partition("=")[::2] for option in options]
        given = dict(pairs)
        self._name = given.get("--allocator")
        self._options = allocator_options(value for name, value in pairs if name == "--option")
        self._backend_options: dict[str, Any] = {
            name[2:].replace("-", "_"): read(name, given[name])
            for name, read in _BACKEND_OPTIONS.items()
            if name in given
        }
        self.report = os.path.abspath(given["--report"]) if "--report" in given else None
        self._first_process: int | None = None
        self._built: tuple[str, ICustomAllocator] | None = None
        self._tracer: Any = None

    def prepare(self) -> list[str]:
        """In the first process, find mistakes before the program starts and without NumPy.

        Returns the packages that the plugin is in.
        """
        self._first_process = os.getpid()
        if self.report is not None:
            atexit.register(self._write_report, self.report)
        variables = (name for name in os.environ if name.startswith("ALLOCATOR_CORE_ALLOCATOR"))
        if self._name is None and not self._options and not any(variables):
            return []
        from allocator_core import registry

        self._built = name, allocator = self._build()
        if allocator.GetMemorySourceType() != MemorySource.Malloc:
            self.start()  # which refuses it, with the reason
        return registry.packages_behind(name)

    def _build(self) -> tuple[str, ICustomAllocator]:
        from allocator_core import registry

        return registry.resolve_allocator(self._name, self._options, None, "aligned_malloc")

    def start(self) -> None:
        from allocator_core.interop.bare_pool import BarePool
        from allocator_core.interop.numpy_handler import Handler

        is_first = os.getpid() == self._first_process
        # Two processes with copies of one allocator might hand out the same shared memory.
        name, allocator = self._built if self._built and is_first else self._build()
        if is_first and self.report is not None:
            from allocator_core.backends.host import HostBackend
            from allocator_core.diagnostics.tracer import Tracer

            owner: Any = HostBackend(allocator, **self._backend_options)
            owner.allocator_name = name
            self._tracer = Tracer(owner)
        else:
            owner = BarePool(allocator, name, **self._backend_options)
        Handler(owner).become_default()
        _owners.append(owner)  # A handler refers to it only weakly.

    def _write_report(self, output: str) -> None:
        if os.getpid() != self._first_process:
            return
        if self._tracer is None:
            print("No report: the program didn't import NumPy.", file=sys.stderr)
            return
        import subprocess
        import tempfile

        self._tracer.stop()
        with tempfile.NamedTemporaryFile(suffix=".trace") as trace:
            self._tracer.snapshot().save(trace.name)
            # In a process of its own, as the program may configure or shadow matplotlib.
            command = [sys.executable, "-P", "-c", "from allocator_core.cli import main; main()"]
            subprocess.run(
                [*command, "report", trace.name, "--output", output],
                env={k: v for k, v in os.environ.items() if not k.startswith("ALLOCATOR_CORE_")},
                stdout=2,
                check=False,
            )
