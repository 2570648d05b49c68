"""Estimates how much a plugin can give in all, so that the pool changes its ways in time."""

from allocator_core.contract import MemorySource
from allocator_core.pool.accounts import UNBOUNDED
from allocator_core.pool.memory import Memory
from allocator_core.system.address_space import mapping_around


class Ceiling:
    """The plugin's `capacity`, or what it has refused, or else the size of its carve-out.

    A first refusal comes too late to undo fragmentation. But a carve-out shows from the start: all
    of its handles lie in the mapping that the first one did.
    """

    def __init__(self, capacity: int | None) -> None:
        self.capacity = UNBOUNDED if capacity is None else capacity
        self._refused = UNBOUNDED
        self._carve_out: range | None = None if capacity is None else range(0)
        self._grants = 0

    @property
    def size(self) -> int:
        carve_out = len(self._carve_out) if self._carve_out and self._grants > 1 else UNBOUNDED
        return min(self.capacity, self._refused, carve_out)

    def note_refusal(self, total: int) -> None:
        """The plugin wouldn't have so many bytes out at once."""
        self._refused = total

    def note_grant(self, memory: Memory, total: int) -> None:
        self._grants += 1
        if total >= self._refused:
            self._refused = UNBOUNDED
        first, last = memory.host.address, memory.host.address + memory.size - 1
        if self._carve_out is None:
            is_addressed = memory.source == MemorySource.Malloc
            self._carve_out = mapping_around(first) if is_addressed else range(0)
        elif first not in self._carve_out or last not in self._carve_out:
            self._carve_out = range(0)
