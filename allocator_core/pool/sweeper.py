"""Gives back what has gone unused, on the background thread, with no call from the program."""

from allocator_core.pool.accounts import Accounts
from allocator_core.pool.attachment import Attachment, Progress
from allocator_core.pool.giving_back import GivingBack
from allocator_core.pool.reclaim import Reclaimer

_RETRY_SECONDS = 0.01


class Sweeper:
    """Sweeps come `cache_seconds` apart, and each takes what was unused since the one before.

    So memory goes back between one and two such periods after its last use. A release plans a sweep
    if none is, and a sweep that leaves nothing cached plans no other.
    """

    def __init__(
        self,
        progress: Progress,
        accounts: Accounts,
        giving_back: GivingBack,
        reclaimer: Reclaimer,
        attachments: list[Attachment],
    ) -> None:
        self._progress, self._accounts, self._attachments = progress, accounts, attachments
        self._giving_back, self._reclaimer = giving_back, reclaimer

    def __call__(self) -> float | None:
        """The background thread's chore."""
        if not self._reclaimer.is_active:
            return None
        seconds = self._accounts.seconds_to_sweep()
        if seconds > 0 and not self._accounts.has_overflowed():
            return seconds
        if not self._progress.lock.try_enter():
            return _RETRY_SECONDS
        try:
            if seconds <= 0:
                self._accounts.begin_sweep()
            self._reclaimer.catch_up()
            if seconds <= 0 and self._reclaimer.is_active:
                self._sweep()
        finally:
            self._progress.lock.leave()
        return self._accounts.seconds_to_sweep()

    def take_back_once(self) -> float | None:
        """A chore for a withheld block that mustn't wait for the next sweep."""
        if not self._progress.lock.try_enter():
            return _RETRY_SECONDS
        try:
            self._reclaimer.catch_up()
        finally:
            self._progress.lock.leave()
        return None

    def _sweep(self) -> None:
        have_more = [self._giving_back.sweep()]
        have_more += [attachment.sweep() for attachment in self._attachments[:]]
        if any(have_more):
            self._accounts.plan_sweep()
