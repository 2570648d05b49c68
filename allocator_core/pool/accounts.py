# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Reads the cache's figures and sets its bounds, for the policies that aren't compiled."""

from typing import Any

import cython
from cython.cimports.allocator_core.system.mutex import hold, let_go

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.cache import Cache
    from allocator_core.system.waiting import now

UNBOUNDED = 1 << 60
_INSPECTIONS_PER_SWEEP = cython.declare(cython.int, 8)


class Accounts:
    """Other threads take and release meanwhile, so each answer is of one moment."""

    def __init__(self, cache: Cache, limit: int, sweep_seconds: float) -> None:
        self.cache = cache
        self.cache.bounds.limit = limit
        self.cache.bounds.inspections = _INSPECTIONS_PER_SWEEP
        self.cache.sweep_seconds = sweep_seconds

    def read(self) -> Any:
        hold(cython.address(self.cache.mutex))
        figures = self.cache.figures
        let_go(cython.address(self.cache.mutex))
        return figures

    def figures(self) -> dict[str, int]:
        return self.read()  # type: ignore[no-any-return]

    @property
    def reserved_bytes(self) -> int:
        return self.read().reserved_bytes  # type: ignore[no-any-return]

    @property
    def idle_slabs(self) -> int:
        return self.read().idle_slabs  # type: ignore[no-any-return]

    @property
    def idlings(self) -> int:
        return self.read().idlings  # type: ignore[no-any-return]

    @property
    def closed(self) -> bool:
        return self.cache.closed

    @property
    def purges(self) -> bool:
        return self.cache.purges

    @purges.setter
    def purges(self, purges: bool) -> None:
        value = cython.declare(cython.bint, purges)
        hold(cython.address(self.cache.mutex))
        self.cache.purges = value
        let_go(cython.address(self.cache.mutex))

    def cached_bytes(self) -> int:
        hold(cython.address(self.cache.mutex))
        cached = self.cache.cached_bytes()
        let_go(cython.address(self.cache.mutex))
        return cached

    def budget(self, size: int) -> int:
        more = cython.declare(cython.Py_ssize_t, size)
        hold(cython.address(self.cache.mutex))
        budget = self.cache.budget(more)
        let_go(cython.address(self.cache.mutex))
        return budget

    def set_slack(self, percent: int, size: int) -> None:
        values = cython.declare(cython.Py_ssize_t[2], [percent, size])
        hold(cython.address(self.cache.mutex))
        self.cache.bounds.slack_percent, self.cache.bounds.slack_bytes = values[0], values[1]
        let_go(cython.address(self.cache.mutex))

    def set_overflow(self, cached_bytes: int, idle_slabs: int) -> None:
        """A release that takes the cache past either of these asks for attention."""
        values = cython.declare(cython.Py_ssize_t[2], [cached_bytes, idle_slabs])
        hold(cython.address(self.cache.mutex))
        self.cache.bounds.cached_bytes, self.cache.bounds.idle_slabs = values[0], values[1]
        let_go(cython.address(self.cache.mutex))

    def tighten(self) -> None:
        """From now on, add no slab only to make hits likelier."""
        hold(cython.address(self.cache.mutex))
        self.cache.bounds.is_tight = True
        let_go(cython.address(self.cache.mutex))

    def note_peak(self) -> None:
        figures = cython.address(self.cache.figures)
        hold(cython.address(self.cache.mutex))
        figures.peak_reserved_bytes = max(figures.peak_reserved_bytes, figures.reserved_bytes)
        let_go(cython.address(self.cache.mutex))

    def lower_demand(self, size: int) -> None:
        """So much of the recent peak is no reason to keep memory."""
        less, figures = cython.declare(cython.Py_ssize_t, size), cython.address(self.cache.figures)
        hold(cython.address(self.cache.mutex))
        figures.demand = max(figures.used_bytes, figures.demand - less)
        let_go(cython.address(self.cache.mutex))

    def seconds_to_sweep(self) -> float:
        """Infinite while none is planned."""
        hold(cython.address(self.cache.mutex))
        due = self.cache.sweep_due
        let_go(cython.address(self.cache.mutex))
        return due - now() if due else float("inf")

    def begin_sweep(self) -> None:
        """Any release from now on plans the next."""
        hold(cython.address(self.cache.mutex))
        self.cache.sweep_due = 0
        self.cache.bounds.inspections = _INSPECTIONS_PER_SWEEP
        let_go(cython.address(self.cache.mutex))

    def stop_hits(self) -> None:
        """Until the next `reclaim`, other threads take the slow path, and so wait for the lock."""
        hold(cython.address(self.cache.mutex))
        self.cache.attention = True
        let_go(cython.address(self.cache.mutex))

    def plan_sweep(self) -> None:
        self.cache.plan_sweep()

    def has_overflowed(self) -> bool:
        hold(cython.address(self.cache.mutex))
        has_overflowed = self.cache.has_overflowed()
        let_go(cython.address(self.cache.mutex))
        return has_overflowed

    def has_too_many_slabs(self, more: int) -> bool:
        """Whether the idle ones, and `more` that are about to be, are past their bound."""
        hold(cython.address(self.cache.mutex))
        too_many = self.cache.figures.idle_slabs + more > self.cache.bounds.idle_slabs
        let_go(cython.address(self.cache.mutex))
        return too_many  # type: ignore[no-any-return]
