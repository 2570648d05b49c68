# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: embedsignature=True, embedsignature.format=clinic, auto_pickle=False
"""How the rest of the package takes part in a pool's work: its `Progress`, and `Attachment`s."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.slabs import Slab
    from allocator_core.system.waiting import Lock

    Pointer = Any
    SHARED = 0
    origin_of: Any = None


class Progress:
    """A freed block carries a ticket, and is busy until `completed` has reached that.

    A busy block may go to a new owner, who inherits the ticket, but never back to the plugin.
    `lock` is held for every call to the plugin or the driver.
    """

    if TYPE_CHECKING:
        completed: int

    survives_fork = True
    """If false, the backend raises in a forked child."""

    def __cinit__(self) -> None:
        self.lock = Lock()  # Compiled code trusts it, even if a subclass skips `__init__`.

    def poll(self) -> int:
        """Advance `completed` as far as can be without waiting."""
        return 0

    def reached(self, ticket: int) -> bool:
        return True

    def settle(self, ticket: int) -> int:
        """Wait until `ticket` is over, whether it succeeded or not."""
        return 0

    def join(self) -> int:
        """A ticket for everything so far."""
        return 0

    def end(self) -> None:
        """The backend is closed and its last memory has gone back. May be called again."""


def is_over(progress: Progress, ticket: int, wait: bool) -> bool:
    """`reached` and `settle`, for code that isn't compiled."""
    if wait:
        progress.settle(ticket)
    return progress.reached(ticket)


def final_ticket(progress: Progress) -> int:
    """`join`, for code that isn't compiled."""
    return progress.join()


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class HeldBlock:
    """A block as attachments see it: a new one, or a freed one that the cache hasn't got back."""

    if TYPE_CHECKING:
        block: Pointer
        returned: list[HeldBlock]
        stage: int  # how many attachments have seen it
        wrapper: Any  # its slab's
        was_exposed: bool  # as its owner told `Pool.release`
        offset: int
        size: int
        capacity: int
        is_shared: bool  # with another process
        ticket: int  # an attachment that gives it more commands raises this

    def let_go(self) -> None:
        """Undo `Attachment.keep`, from inside `collect`."""
        self.returned.append(self)


def hold_block(block: Pointer, returned: list[HeldBlock], was_exposed: bool) -> HeldBlock:
    held, origin = HeldBlock.__new__(HeldBlock), origin_of(block)
    held.block, held.returned, held.was_exposed = block, returned, was_exposed
    held.wrapper = cython.cast(object, origin.wrapper)
    held.offset, held.size, held.capacity = origin.offset, block.size, block.capacity
    held.ticket, held.is_shared = origin.ticket, block.fate == SHARED
    return held


class Attachment:
    """Every hook does nothing by default, and runs under the pool's lock unless it says otherwise.

    The two flags cost every allocation time, so they are off by default.
    """

    observes = False
    """Whether it hears `allocated` and `freed`, which only a compiled class can override."""
    checks = False
    """Whether it hears `guard`, `check` and `check_access`."""

    def allocated(self, block: Pointer) -> int:
        """Without the lock. After `closing`, the block may have lost its slab."""
        return 0

    def freed(self, block: Pointer) -> None:
        """Without the lock, and from finalisers, so it must run no Python code."""

    def slab_added(self, slab: Slab) -> None:
        pass

    def slab_released(self, slab: Slab) -> None:
        pass

    def copied(self, size: int, cause: str) -> None:
        pass

    def guard(self, new: HeldBlock) -> None:
        """A block is about to be handed out."""

    def check(self, everything: bool) -> None:
        """Raise what has been found wrong. With `everything`, wait and look first. No lock."""

    def check_access(self, wrapper: Any, is_export: bool) -> None:
        """The host, or another process, is about to see a block."""

    def keep(self, held: HeldBlock) -> bool:
        """Whether to hold back a freed block that the cache didn't take at once."""
        return False

    def collect(self, wait: bool) -> bool:
        """Do what finalisers have left, and with `wait`, keep nothing. Tell whether any is left."""
        return False

    def sweep(self) -> bool:
        """Let go of what was unused since the last sweep. Tell whether anything stays cached."""
        return False

    def closing(self) -> None:
        """The pool is about to close. Kept blocks need no `let_go` after this."""

    def release_unpinned(self) -> bool:
        """The pool is closed and its commands are over. Tell whether nothing is left."""
        return True

    def enter_child(self) -> None:
        """The process has just been forked."""
