"""For plugin authors: the conformance suites, and a pytest plugin.

pytest imports this package at every start, so it loads nothing until asked.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from allocator_core.testing.suite import AllocatorConformance, BackendConformance
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from allocator_core.testing import suite

        return getattr(suite, name)


__all__ = ["AllocatorConformance", "BackendConformance"]
