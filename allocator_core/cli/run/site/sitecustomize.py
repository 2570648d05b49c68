"""Waits for a process to import NumPy, and then puts its arrays on `run`'s allocator.

Every Python that the program starts imports this first, whatever its version and its packages. So
it imports nothing that isn't loaded already, and its annotations are never evaluated.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

OPTIONS_VARIABLE = "ALLOCATOR_CORE_RUN"
PACKAGES_VARIABLE = "ALLOCATOR_CORE_RUN_PLUGIN"
FOLDER = os.path.dirname(os.path.abspath(__file__))


class _NumPyWatch:
    """An import hook that calls `action` once NumPy is loaded, and then leaves."""

    def __init__(self, action: "Callable[[], object]") -> None:
        self._action = action

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "numpy":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = spec.loader and _WatchedLoader(spec.loader, self._leave)
                return spec
        return None

    def _leave(self) -> None:
        # A new list, as an import on another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._action()


class _WatchedLoader:
    def __init__(self, loader: "Any", when_loaded: "Callable[[], object]") -> None:
        self._loader, self._when_loaded = loader, when_loaded

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._when_loaded()


def _once_whole(packages: "set[str]", action: "Callable[[], object]") -> None:
    """Call `action`, which imports `packages`, as soon as no module of theirs is half loaded.

    One is if it was what imported NumPy. The import system's only sign of that is a private flag.
    """
    for name, module in list(sys.modules.items()):
        spec: Any = name.partition(".")[0] in packages and getattr(module, "__spec__", None)
        if getattr(spec, "_initializing", False):
            break
    else:
        action()
        return
    plain: Any = type(spec)
    turn = {"go on": True}

    def go_on() -> None:
        if turn.pop("go on", False):
            plain.__setattr__(spec, "__class__", plain)
            _once_whole(packages, action)

    def notice_the_end(spec: "Any", attribute: str, value: object) -> None:
        plain.__setattr__(spec, attribute, value)
        if attribute == "_initializing":
            go_on()

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": notice_the_end})
    if not spec._initializing:  # It was another thread's import, and has ended meanwhile.
        go_on()


def after_numpy(action: "Callable[[], object]", plugin_packages: "Iterable[str]") -> None:
    if "numpy" in sys.modules:
        action()
    else:
        packages = {"allocator_core", *plugin_packages}
        sys.meta_path.insert(0, _NumPyWatch(lambda: _once_whole(packages, action)))


def stop_watching() -> None:
    # By name, as this file is loaded under two.
    sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != "_NumPyWatch"]


def _adopt(options: str) -> None:
    import ast
    import importlib.util

    # The Python of another environment has no allocator-core, or another.
    package = importlib.util.find_spec("allocator_core")
    if package and package.origin:
        theirs = os.path.dirname(os.path.realpath(package.origin))
        if os.path.realpath(FOLDER).startswith(theirs + os.sep):
            from allocator_core.cli.run.adoption import Adoption

            Adoption(ast.literal_eval(options)).start()


def _start_child() -> None:
    sys.path[:] = [place for place in sys.path if place != FOLDER]
    options = os.environ.get(OPTIONS_VARIABLE)
    if options:
        after_numpy(lambda: _adopt(options), os.environ.get(PACKAGES_VARIABLE, "").split())
    # The `sitecustomize` that this one hid. `site` takes the ImportError to mean that none exists.
    del sys.modules[__name__]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start_child()
