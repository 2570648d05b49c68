"""Waits for a process to import NumPy, and then puts its arrays on `run`'s allocator.

Every Python that the program starts imports this first, whatever its version and its packages. So
it imports nothing that isn't loaded already, and its annotations are never evaluated.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

OPTIONS_VARIABLE = "ALLOCATOR_CORE_RUN"
PACKAGES_VARIABLE = "ALLOCATOR_CORE_RUN_PLUGIN"
"""Our package and the plugin's. Only the first process starts without this variable."""
FOLDER = os.path.dirname(os.path.abspath(__file__))


class _NumPyWatch:
    """An import hook that calls `action` once NumPy is loaded, and then leaves.

    `action` imports `packages`, so it also waits for a module of theirs that imported NumPy.
    """

    def __init__(self, action: "Callable[[], object]", packages: "list[str]") -> None:
        self._pending, self._packages = {"action": action}, packages
        self._half_loaded: list[object] = []

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "numpy" and name.partition(".")[0] not in self._packages:
            return None
        finders = sys.meta_path
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = spec.loader and _WatchedLoader(spec.loader, self)
                return spec
        return None

    def load(self, loader: "Any", module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = loader
        self._half_loaded.append(module)
        try:
            loader.exec_module(module)
        except BaseException:
            self._half_loaded.remove(module)
            if module.__name__ != "numpy":
                self.act_if_ready()
            raise
        self._half_loaded.remove(module)
        self.act_if_ready()

    def act_if_ready(self) -> None:
        if "numpy" in sys.modules and not self._half_loaded:
            action = self._pending.pop("action", None)
            if action:  # or else another thread was first
                # A new list, as an import on another thread may be walking the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                action()


class _WatchedLoader:
    def __init__(self, loader: "Any", watch: _NumPyWatch) -> None:
        self._loader, self._watch = loader, watch

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        self._watch.load(self._loader, module)


def _after_numpy(action: "Callable[[], object]") -> None:
    watch = _NumPyWatch(action, os.environ[PACKAGES_VARIABLE].split())
    sys.meta_path.insert(0, watch)
    watch.act_if_ready()


def _adoption(options: str) -> "Any":
    import ast

    from allocator_core.cli.run.adoption import Adoption

    return Adoption(ast.literal_eval(options))


def _start_first_process(options: str) -> None:
    os.environ[PACKAGES_VARIABLE] = "allocator_core"  # Building the plugin may start processes.
    try:
        adoption = _adoption(options)
        os.environ[PACKAGES_VARIABLE] = " ".join(["allocator_core", *adoption.prepare()])
        _after_numpy(adoption.start)
    except Exception as error:  # `site` would go on, and takes `SystemExit` for a fatal error.
        sys.stdout.flush()
        print("error:", *str(error).split(), file=sys.stderr, flush=True)
        os._exit(1)


def _adopt_in_child(options: str) -> None:
    import importlib.util

    # The Python of another environment has no allocator-core, or another.
    package = importlib.util.find_spec("allocator_core")
    if package and package.origin:
        theirs = os.path.dirname(os.path.realpath(package.origin))
        if os.path.realpath(FOLDER).startswith(theirs + os.sep):
            _adoption(options).start()


def _start() -> None:
    sys.path[:] = [place for place in sys.path if place != FOLDER]
    options = os.environ.get(OPTIONS_VARIABLE)
    if options and PACKAGES_VARIABLE in os.environ:
        _after_numpy(lambda: _adopt_in_child(options))
    elif options:
        _start_first_process(options)
    # The `sitecustomize` that this one hid. `site` takes the ImportError to mean that none exists.
    del sys.modules[__name__]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
