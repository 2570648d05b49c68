"""Lets a lower layer use what a higher one provides, without knowing where that is.

The package's root, which is above all layers, says who provides what.
"""

import importlib
from typing import Any

_modules: dict[str, str] = {}


def provide(**modules: str) -> None:
    _modules.update(modules)


def provider(service: str) -> Any:
    """The module, imported at its first use."""
    return importlib.import_module(_modules[service])
