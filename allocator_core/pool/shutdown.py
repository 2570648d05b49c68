"""How a pool's memory goes back once it is closed: at once, or when its last holder goes."""

from collections.abc import Callable

from allocator_core.pool.attachment import final_ticket, is_over
from allocator_core.pool.giving_back import GivingBack
from allocator_core.system import background
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.waiting import wait_until

_PATIENCE_SECONDS = 0.05


class Shutdown:
    """Pins outlast `close`, so this may run many times. `ended` is called after the last."""

    def __init__(self, giving_back: GivingBack, ended: Callable[[], object]) -> None:
        self._giving_back, self._progress, self._ended = giving_back, giving_back.progress, ended
        self._slabs, self._attachments = giving_back.slabs, giving_back.attachments
        self.has_unseen_work = True
        """There may be commands that the final ticket doesn't cover."""
        self._final_ticket = 0
        self._is_polled = self._poll_again = False

    def release(self) -> None:
        """Wait for the device, and give back all that nothing pins."""
        if not self._try(wait=True):
            self._leave_to_background()

    def release_from_finaliser(self) -> None:
        """As `release`, but any long wait is left to the background thread."""
        if (
            self._progress.lock.is_mine()
            or self._is_polled
            or not wait_until(lambda: self._try(wait=False), _PATIENCE_SECONDS)
        ):
            self._leave_to_background()

    def _leave_to_background(self) -> None:
        self._poll_again = True
        if not self._is_polled:
            self._is_polled = True
            background.call_when(self._poll, lambda: None)

    def _poll(self) -> bool:
        self._poll_again = False
        if not self._try(wait=False):
            return False
        self._is_polled = False
        # Whatever was unpinned meanwhile may have come too late for that try.
        if self._poll_again:
            self._leave_to_background()
        return True

    def _try(self, wait: bool) -> bool:
        lock = self._progress.lock
        if lock.is_mine():
            # A finaliser has interrupted a call of the backend, which may go on to use the memory.
            return False
        if wait:
            with lock:
                return self._release_unpinned(True)
        answers: list[bool] = []
        lock.call_if_free(lambda: answers.append(self._release_unpinned(False)))
        return any(answers)

    def _release_unpinned(self, wait: bool) -> bool:
        # Chosen first: a pin that goes later may have commands that the ticket wouldn't cover.
        unused = self._slabs.unused()
        if self.has_unseen_work:
            with uninterrupted:
                self.has_unseen_work = False
                self._final_ticket = final_ticket(self._progress)
        if not is_over(self._progress, self._final_ticket, wait):
            return False
        with uninterrupted:
            self._giving_back.release_slabs(unused)
            are_empty = [attachment.release_unpinned() for attachment in self._attachments[:]]
        self._giving_back.release_finished(wait)
        if not self._slabs.members and all(are_empty):
            self._progress.end()
            self._ended()
        return not self._giving_back.awaiting_commands and not self._giving_back.awaiting_driver
