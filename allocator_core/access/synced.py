"""Wrappers for memory that must be told when the host's or the device's turn begins and ends."""

from allocator_core.access.allocation import Allocation, Claim
from allocator_core.access.interface import Access
from allocator_core.access.wrapper import Wrapper


class Synced(Wrapper):
    """Brackets each use of the host's mapping: a dma-buf's sync ioctl, or a look at a file's size.

    A command that reaches the memory through that mapping is host access like any other.
    """

    def __init__(self, inner: Access) -> None:
        super().__init__(inner)
        self.defers_signals = True

    def enter_host(self, allocation: Allocation, claim: Claim) -> None:
        self.storage.memory.host.begin_access(claim.mode)
        self.inner.enter_host(allocation, claim)

    def end_host(self, allocation: Allocation, claim: Claim) -> None:
        try:
            self.inner.end_host(allocation, claim)
        finally:
            if claim.is_ready:
                self.storage.memory.host.end_access(claim.mode)

    def acquire(self, allocation: Allocation, writes: bool) -> bool:
        _wait_for_other_route(allocation)
        self.storage.memory.host.begin_commands("rw" if writes else "r")
        return True

    def hand_back(self, allocation: Allocation) -> None:
        if (ending := self.storage.memory.host.commands_ending()) is not None:
            allocation.after_commands(ending)


class TakenWhole(Wrapper):
    """Memory that the driver imported itself. All of it is the host's or the device's at a time."""

    def __init__(self, inner: Access) -> None:
        super().__init__(inner)
        self.defers_signals = True

    def acquire(self, allocation: Allocation, writes: bool) -> bool:
        _wait_for_other_route(allocation)
        self.storage.acquire()
        return True

    def hand_back(self, allocation: Allocation) -> None:
        if self.storage.hand_back():
            allocation.follow([])

    def is_kept_from_device(
        self, allocation: Allocation, start: int, stop: int, writes: bool
    ) -> bool:
        readers_count = writes or not self.storage.reads_beside_host
        return any(
            other.claims.first_in_the_way(-shift, allocation.size - shift, readers_count, True)
            for other, shift in allocation.with_aliases()
            if other.claims is not None
        )

    def stays_with_host(self, allocation: Allocation) -> bool:
        """It returns to the device with the last claim, and only for a buffer that is held."""
        return not allocation.has_device_exports or self._is_mapped(allocation, True)

    def obstacle_to_export(self, allocation: Allocation, writes: bool) -> str | None:
        if self._is_mapped(allocation, writes):
            return (
                "the device takes this buffer whole, and a part of it is mapped. Unmap that first."
            )
        return self.inner.obstacle_to_export(allocation, writes)

    def _is_mapped(self, allocation: Allocation, writes: bool) -> bool:
        return self.is_kept_from_device(allocation, 0, allocation.size, writes)


def _wait_for_other_route(allocation: Allocation) -> None:
    """Where a dma-buf is used natively and through a mapping too, each syncs after the other."""
    if allocation.aliases and allocation.memory().host.dma_buf is not None:
        is_native = allocation.access.storage.native
        if any(alias.access.storage.native != is_native for alias, _ in allocation.aliases):
            allocation.wait_for_aliases()
