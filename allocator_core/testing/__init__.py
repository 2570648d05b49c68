"""For plugin authors: the conformance suite, and a pytest plugin.

pytest imports this package at every start, so it loads nothing until asked.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from allocator_core.testing.suite import AllocatorConformance
else:

    def __getattr__(name: str) -> object:
        if name != "AllocatorConformance":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from allocator_core.testing.suite import AllocatorConformance

        return AllocatorConformance


__all__ = ["AllocatorConformance"]
