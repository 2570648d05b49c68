"""Runs a script, a module or a line of code as `python` does.

It does so in this process, as starting a second interpreter would double what `run` adds.
"""

import builtins
import os
import sys
from importlib import machinery
from typing import Any

from allocator_core.cli.failure import fail


class Program:
    def __init__(self, words: list[str]) -> None:
        if not words or words in (["-m"], ["-c"]):
            fail("run needs a program: SCRIPT, -m MODULE or -c CODE. See allocator-core run --help")
        self._words = words
        first, *rest = words
        self.script: str | None = None
        if first.startswith(("-m", "-c")):
            self._target = first[2:] or rest.pop(0)
            self._argv = [first[:2], *rest]
        elif os.path.exists(first):
            self.script, self._target, self._argv = first, os.path.join(os.getcwd(), first), words
        else:
            fail(f"there is no file {first}")

    def run(self) -> None:
        sys.argv = list(self._argv)
        sys.orig_argv = [sys.executable, *self._words]
        main = vars(sys.modules["__main__"])
        main.clear()
        main.update(__name__="__main__", __doc__=None, __package__=None)
        main.update(__loader__=machinery.BuiltinImporter, __spec__=None)
        if sys.version_info < (3, 14):
            main["__annotations__"] = {}
        main["__builtins__"] = builtins
        try:
            self._execute(main)
        except SystemExit:
            raise
        except BaseException:
            # Python itself ends the process, so that the status and the signal are its own.
            _hide_our_frames()
            raise

    def _execute(self, main: dict[str, Any]) -> None:
        if self._argv[0] == "-c":
            _lead_path_with("")
            exec(compile(_dedented(self._target), "<string>", "exec", dont_inherit=True), main)
        elif self.script is None:
            _lead_path_with(os.getcwd())
            _run_module(self._target, sets_argv=True)
        elif _is_importable_from(self._target):
            _lead_path_with(self._target, always=True)
            _run_module("__main__", sets_argv=False)
        else:
            _lead_path_with(os.path.dirname(os.path.realpath(self._target)))
            exec(_load_script(self._target, main), main)


def _dedented(code: str) -> str:
    """As `python -c` takes it."""
    if sys.version_info >= (3, 14):
        import textwrap

        return textwrap.dedent(code)
    return code


def _lead_path_with(folder: str, always: bool = False) -> None:
    """Replace the folder that Python put first for our own script."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _is_importable_from(path: str) -> bool:
    """Whether it is a folder or a zip file."""
    for hook in sys.path_hooks:
        try:
            return hook(path) is not None
        except ImportError:
            continue
    return False


def _run_module(name: str, sets_argv: bool) -> None:
    import runpy

    # What `python -m` calls. `run_module` would put `__main__` back before threads and exit
    # handlers are done with it.
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]


def _load_script(path: str, main: dict[str, Any]) -> Any:
    compiled = path.endswith(".pyc")
    kind = machinery.SourcelessFileLoader if compiled else machinery.SourceFileLoader
    loader = kind("__main__", path)
    main.update(__loader__=loader, __file__=path, __cached__=None)
    if compiled:
        return loader.get_code("__main__")
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    return compile(source, path, "exec", dont_inherit=True)


def _hide_our_frames() -> None:
    """Have the exception on its way out reported as if the program's frames were the first."""
    report = sys.excepthook

    def report_the_rest(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        sys.excepthook = report
        while trace and trace.tb_frame.f_globals is not globals():
            trace = trace.tb_next
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.last_traceback = error.__traceback__ = trace
        report(kind, error, trace)

    sys.excepthook = report_the_rest
