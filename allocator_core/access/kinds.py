"""The one place that asks which kind of memory a storage is."""

from collections.abc import Callable

from allocator_core.access.allocation import Segment
from allocator_core.access.borrowed import TakingTurns
from allocator_core.access.driver_mapped import DriverMapped
from allocator_core.access.interface import Access, Copies, Shared
from allocator_core.access.staged import Staged
from allocator_core.access.storage import Memory, Storage, Window
from allocator_core.access.synced import Synced, TakenWhole
from allocator_core.contract import MemorySource
from allocator_core.ordering.timeline import Timeline


def access_for(storage: Storage, timeline: Timeline, copies: Copies) -> Access:
    access = (storage.access or _kind_of(storage))(storage, timeline, copies)
    if storage.memory.host.bracketed:
        access = Synced(access)
    if storage.native:
        access = TakenWhole(access)
    if storage.memory.source == MemorySource.OpaqueFd:
        access = TakingTurns(access)
    return access


def _kind_of(storage: Storage) -> type[Access]:
    if not storage.zero_copy:
        return Staged
    whole = storage.whole if isinstance(storage, Window) else storage
    return Shared if type(whole).unmap is Storage.unmap else DriverMapped


def is_taken_whole(segment: Segment) -> bool:
    """Whether the device can't use one part of it while the host uses another."""
    return bool(segment.storage.native)


def window_on(segment: Segment, open_memory: Callable[[], Memory]) -> Storage | None:
    """Storage for some of a segment's own host memory, if the device works on that in place."""
    return Window(open_memory(), segment.storage) if segment.access.zero_copy else None


def copies_for_commands(storage: Storage) -> bool:
    """Whether an import would be copied even if the host never mapped it."""
    return not storage.zero_copy and storage.memory.source != MemorySource.Gralloc
