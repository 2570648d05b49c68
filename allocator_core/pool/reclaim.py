# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Runs the steps that a finaliser may not: those that call a driver or the plugin."""

from __future__ import annotations

import cython
from cython.cimports.allocator_core.system.mutex import hold, let_go

if not cython.compiled:  # the .pxd has these
    from allocator_core.pool.accounts import Accounts
    from allocator_core.pool.attachment import Attachment, HeldBlock, Progress
    from allocator_core.pool.cache import RECYCLED, Cache
    from allocator_core.pool.giving_back import GivingBack
    from allocator_core.pool.slabs import Slabs
    from allocator_core.system.pages import resident_eighths

    INSPECT = RECYCLE = 0


class Reclaimer:
    """A withheld block is `returned`, passes each attachment in turn, and ends in the cache.

    Callers hold the pool's lock. It is compiled because every exported buffer comes this way.
    """

    def __init__(
        self,
        accounts: Accounts,
        slabs: Slabs,
        progress: Progress,
        giving_back: GivingBack,
        attachments: list[Attachment],
    ) -> None:
        self.accounts, self.slabs, self.progress = accounts, slabs, progress
        self.cache: Cache = self.accounts.cache
        self.giving_back, self.attachments = giving_back, attachments
        self.leaving, self.unwrapped = giving_back.leaving, giving_back.unwrapped
        self.returned: list[HeldBlock] = []
        self.has_retired = False
        self.untouched_bytes = 0
        self.is_active = True  # until the pool closes, or is orphaned by a fork

    def catch_up(self) -> None:
        """`reclaim`, with fresh news of the device."""
        if self.is_active:
            self.progress.poll()
            self.reclaim(False)

    def reclaim(self, wait: bool) -> bool:
        """Tell whether anything still waits for the device. With `wait`, little does."""
        if not self.is_active:
            return False
        self.cache.clear_attention()
        try:
            is_left, index = False, 0
            self._pass_on_returned()
            while (attachment := self._attachment(index)) is not None:
                is_left = attachment.collect(wait) or is_left
                self._pass_on_returned()
                index += 1
            if self.untouched_bytes:
                size, self.untouched_bytes = self.untouched_bytes, 0
                self.accounts.lower_demand(size)
                self.giving_back.shed(self.accounts.reserved_bytes - self.accounts.budget(0))
            if self.has_retired or self.accounts.has_overflowed():
                self.giving_back.enforce_bounds()
                self.has_retired = False
            if self.leaving or self.unwrapped:
                self.giving_back.release_finished(wait)
        except BaseException:
            self.cache.ask_for_attention()
            raise
        if is_left or self.leaving or self.unwrapped:
            self.cache.plan_sweep()
            return True
        return False

    def _pass_on_returned(self) -> int:
        while self.returned and not self.cache.closed:
            held = self.returned.pop()
            while held.block and (attachment := self._attachment(held.stage)) is not None:
                held.stage += 1
                try:
                    if attachment.keep(held):
                        break
                except BaseException:
                    held.stage -= 1
                    self.returned.append(held)
                    raise
            else:
                self._take_back(held)
        return 0

    def _attachment(self, index: int) -> Attachment | None:
        """Observers come and go without the lock, so the list may shrink at any time."""
        try:
            return self.attachments[index] if index < len(self.attachments) else None
        except IndexError:
            return None

    def _take_back(self, held: HeldBlock) -> None:
        block, held.block = held.block, cython.NULL
        if not block or self.cache.closed:
            return
        # Untouched pages would be used in place of resident ones, and would inflate the budget.
        if block.fate == INSPECT and resident_eighths(block.address, block.capacity) < 3:
            self.untouched_bytes += block.capacity
        hold(cython.address(self.cache.mutex))
        block.ticket = max(block.ticket, held.ticket)
        if block.fate in (RECYCLE, INSPECT):
            block.fate = RECYCLE
            self.cache.recycle(block)
            self.cache.unlock(RECYCLED)
        else:
            let_go(cython.address(self.cache.mutex))
            self.slabs.lose(block)
            self.has_retired = True
