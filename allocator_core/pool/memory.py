"""What the pool gets from a plugin, and what it asks of the backend that uses it."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

from allocator_core.contract import Handle, MemorySource
from allocator_core.system.host import HostMemory

OPAQUE_GRANULE = 2 << 20
"""`OpaqueFd` memory is asked for in multiples of this, as an import must name its exact size."""


@dataclasses.dataclass
class Memory:
    """A checked handle, with the host's way to it."""

    source: MemorySource
    handle: Handle
    """What the plugin returned, or the caller imported."""
    size: int
    host: HostMemory
    """The memory itself, or staging memory of ours where the handle belongs to a device."""
    give_back: Callable[[], object]
    read_only: bool = False
    """Writing through `host` would crash. Only imported memory is ever so."""

    @property
    def protected(self) -> bool:
        """Whether the host may never see it."""
        return self.source == MemorySource.DmaBufProtected

    @property
    def exported_size(self) -> int:
        """What the plugin was asked for. Under a limit, `size` may be less."""
        is_opaque = self.source == MemorySource.OpaqueFd
        return self.size + -self.size % OPAQUE_GRANULE if is_opaque else self.size

    def release(self) -> None:
        self.host.close()
        self.give_back()


class Wrapper(Protocol):
    """What a backend has made of a slab's `Memory`."""

    @property
    def purgeable(self) -> bool:
        """Whether no driver has a hold on its pages."""

    def release(self) -> None:
        """Let go of the memory. No command uses it any more."""

    def is_released(self) -> bool:
        """Whether the driver has let go too."""

    def abandon(self) -> None:
        """In place of `release`, in a forked child: it is the parent's to release."""


class Owner(Protocol):
    """The backend. Each miss passes it in, as a pool that kept it would keep it open."""

    def _wrap_slab(self, memory: Memory) -> Wrapper: ...
    def pins_memory(self) -> bool: ...
    def is_exhaustion(self, error: BaseException) -> bool: ...
