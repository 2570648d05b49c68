"""What sharing does at a fork."""

import weakref
from typing import Protocol

from allocator_core.system import lifecycle
from allocator_core.system.weak import add_weakly, alive_in

_watched: "set[weakref.ref[Inheritable]]" = set()


class Inheritable(Protocol):
    """What `watch` takes."""

    def retire_held(self) -> None:
        """The child may go on reading the frames that are in hand, so none may be reused."""
        return

    def disown(self) -> None:
        """The child mustn't speak for its parent, or hide the parent's death."""
        return


def watch(inheritable: Inheritable) -> None:
    add_weakly(_watched, inheritable)


def _retire_held() -> None:
    for each in watched():
        each.retire_held()


def _disown() -> None:
    for each in watched():
        each.disown()


def watched() -> list[Inheritable]:
    return alive_in(_watched)


# Twice, as other threads can take frames between the first call and the fork.
lifecycle.at_fork(before=_retire_held, in_parent=_retire_held, in_child=_disown)
