# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""What every kind of memory answers to, and the kind that has nothing to do.

See docs/internals/access.md for the order of the calls.
"""

from __future__ import annotations

from typing import Any

import cython

from allocator_core.access.storage import Storage
from allocator_core.errors import MappingError, format_bytes

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.access.allocation import Allocation, Claim
    from allocator_core.access.storage import ArrayTransfers
    from allocator_core.ordering.timeline import Event, Timeline
    from allocator_core.pool.pool import Pool

    increase: Any = None


class Copies:
    """Counts a backend's copies, or forbids them. With no pool, it tells nobody."""

    def __init__(self, pool: Pool | None, are_forbidden: bool) -> None:
        self.pool, self.are_forbidden, self._total = pool, are_forbidden, 0

    @property
    def total(self) -> int:
        return cython.cast(cython.longlong, self._total)  # type: ignore[no-any-return]

    def count(self, size: int, cause: str) -> None:
        """Every copy is announced here first. `cause` completes "copying 4 KiB ..."."""
        if self.are_forbidden:
            raise MappingError(
                f"require_zero_copy=True forbids copying {format_bytes(size)} {cause}."
            )
        increase(cython.address(self._total), size)
        if self.pool is not None:
            self.pool.note_copy(size, cause)


class Access:
    """How the host and the device take turns on one `Storage`. Each hook does nothing by default.

    Callers hold the backend's lock, and have already refused any use that conflicts with a claim.
    """

    def __init__(self, storage: Storage, timeline: Timeline, copies: Copies) -> None:
        self.storage: Any = storage  # None once released
        self.timeline, self.copies = timeline, copies
        self.zero_copy = True  # the host and the device work on the same bytes
        self.is_coherent = False  # and so completely that an array works with no claim
        self.purgeable = False  # no driver or cache minds if free pages go
        self.exports_freely = False  # a new block needs no hook before its owner's commands
        self.moves_arrays = False  # it has `upload_array` and `download_array`
        self.defers_signals = False  # Ctrl-C must wait for `enter_host` and `end_host`

    def begin_host(self, allocation: Allocation, claim: Claim) -> None:
        """Start what must precede the host's access, and add its events to `claim.transfers`."""

    def enter_host(self, allocation: Allocation, claim: Claim) -> None:
        """Those events and the allocation's commands are over, and the host is about to look."""

    def end_host(self, allocation: Allocation, claim: Claim) -> None:
        """The claim has ended. Unless it `is_ready`, the host never touched the bytes."""

    def is_kept_from_device(
        self, allocation: Allocation, start: int, stop: int, writes: bool
    ) -> bool:
        """Whether a claim on other bytes keeps the device off these. A command then gets a copy."""
        return False

    def acquire(self, allocation: Allocation, writes: bool) -> bool:
        """Open the device's turn, unless it is open. Tell whether this memory has such turns."""
        return False

    def before_command(self, allocation: Allocation, start: int, stop: int, writes: bool) -> None:
        """Bring a range up to date on the device, ahead of the next command."""

    def after_command(self, allocation: Allocation, start: int, stop: int, writes: bool) -> None:
        """The command has been enqueued, and has the allocation's ticket."""

    def hand_back(self, allocation: Allocation) -> None:
        """Close the device's turn after the commands so far, if one is open."""

    def note_device_writes(self, allocation: Allocation, start: int, stop: int) -> None:
        """Commands that we didn't see may have written whatever the device has been given."""

    def stays_with_host(self, allocation: Allocation) -> bool:
        """Whether exposed memory must not go back to its owner's commands when a claim ends."""
        return False

    def obstacle_to_export(self, allocation: Allocation, writes: bool) -> str | None:
        """Why the owner can't have the device's buffer for commands of its own, if so."""
        if self.storage.faults_on_write:
            return (
                "this memory is read-only and used in place, so a command that wrote it would "
                "crash the process. Use backend.kernel, or copy it into a new region."
            )
        return None

    def obstacle_to_sharing(self, allocation: Allocation) -> str | None:
        """Why others can't be given the descriptor, if so."""
        return None

    def share(self, allocation: Allocation) -> None:
        """Others will use the host's memory from now on, without claims."""

    def upload_array(
        self, allocation: Allocation, start: int, data: NDArray[Any], transfers: ArrayTransfers
    ) -> None:
        """Write bytes straight to the device, where no claim is open and no command is running."""
        raise NotImplementedError

    def download_array(
        self, allocation: Allocation, start: int, info: Any, transfers: ArrayTransfers
    ) -> tuple[NDArray[Any], Event] | None:
        """Start reading a tensor into a new array, if only the device has its elements."""
        raise NotImplementedError

    def release(self) -> None:
        """The storage has been released."""
        self.storage = None


class Shared(Access):
    """The host and the device always see the same bytes, so waiting for commands is enough."""

    def __init__(self, storage: Storage, timeline: Timeline, copies: Copies) -> None:
        Access.__init__(self, storage, timeline, copies)
        self.is_coherent = self.purgeable = self.exports_freely = True
        # Calling a hook that does nothing would take a quarter of a map's time.
        self.tells_storage = type(storage).map is not Storage.map

    def begin_host(self, allocation: Allocation, claim: Claim) -> None:
        if self.tells_storage and claim.start < claim.stop:
            offset, size = allocation.offset + claim.start, claim.stop - claim.start
            event = self.storage.map(offset, size, claim.mode, allocation.last_event())
            if event is not None:
                claim.transfers.append(event)


def access_of(allocation: Allocation) -> Access:
    """Its kind of memory, inside any wrappers."""
    return cython.cast(Access, allocation.access)  # type: ignore[no-any-return]


def hand_to_owner(allocation: Allocation, start: int, stop: int) -> int:
    """Make a range ready for the owner's own commands, on any known queue."""
    access = access_of(allocation)
    timeline = access.timeline
    is_bracketed = access.acquire(allocation, not allocation.segment.read_only)
    access.before_command(allocation, start, stop, False)
    if is_bracketed or timeline.prerequisites:
        allocation.set_ticket(timeline.mark())
    timeline.keep_others_behind(allocation.ticket)
    return 0


def finish_upload(allocation: Allocation, start: int, stop: int) -> int:
    """After `upload_array`."""
    if stop - start == allocation.size:
        allocation.written = 0
    return hand_to_owner(allocation, start, stop) if allocation.exposed else 0


def follow_owner(allocation: Allocation) -> int:
    """Account for the owner's own commands, if it may have any."""
    if allocation.exposed:
        access = access_of(allocation)
        timeline = access.timeline
        allocation.set_ticket(timeline.join())
        if not (timeline.failures and timeline.is_spoilt(allocation.written)):
            allocation.written = allocation.ticket
        access.note_device_writes(allocation, 0, allocation.size)
    return 0


def end_owners_turn(allocation: Allocation) -> int:
    """After the owner's own commands the device lets go, unless a buffer is held for more."""
    if allocation.exposed:
        follow_owner(allocation)
        if not allocation.device_exports:
            access_of(allocation).hand_back(allocation)
    return 0


def share_with_others(allocation: Allocation) -> int:
    """Wait until the host's memory holds the final bytes, for those who get its descriptor."""
    access = access_of(allocation)
    follow_owner(allocation)
    access.share(allocation)
    if not allocation.exposed:
        access.hand_back(allocation)
    allocation.wait()
    return allocation.report_failure(True)


def is_up_to_date(allocation: Allocation) -> bool:
    """Whether the host's memory is known to hold the final bytes, with no need for a map."""
    access = access_of(allocation)
    return access.zero_copy and not (
        allocation.aliases or access.timeline.failures or allocation.is_busy()
    )


def would_undo_each_other(first: Allocation, second: Allocation) -> bool:
    """Whether writing one alias back from its copy could undo a write through the other."""
    return not (access_of(first).zero_copy and access_of(second).zero_copy)
