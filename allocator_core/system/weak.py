"""Sets of weak references.

A `WeakSet` can't be listed while another thread adds to it, and its callback swallows Ctrl-C.
"""

import weakref
from typing import TypeVar

_Member = TypeVar("_Member")


def add_weakly(members: set[weakref.ref[_Member]], member: _Member) -> None:
    members.add(weakref.ref(member, members.discard))


def alive_in(members: set[weakref.ref[_Member]]) -> list[_Member]:
    return [each for reference in members.copy() if (each := reference()) is not None]
