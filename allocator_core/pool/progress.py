# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: embedsignature=True, embedsignature.format=clinic, auto_pickle=False
"""All that the pool knows of whoever uses its bytes."""

from typing import TYPE_CHECKING

import cython

if not cython.compiled:  # the .pxd imports this
    from allocator_core.system.lock import Lock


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
    """`join`, likewise."""
    return progress.join()
