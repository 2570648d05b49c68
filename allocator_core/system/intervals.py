# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Collections of half-open ranges: `Intervals`, which may overlap, and `RangeSet`, which merges."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING, Any

import cython


@cython.no_gc
@cython.cclass
class Interval:
    """It is its own node, so it is in one `Intervals` at most, and must not change meanwhile."""

    if TYPE_CHECKING:
        _left: Interval | None
        _right: Interval | None
        _reach: int  # the furthest stop in its subtree

    def __init__(self, start: int = 0, stop: int = 0) -> None:
        self.start, self.stop = start, stop


@cython.no_gc
@cython.freelist(16)
@cython.cclass
class Intervals:
    """A treap by start, so each operation takes logarithmic time however the members overlap.

    Changing it allocates nothing, and so starts no collection. An empty range overlaps nothing.
    """

    if TYPE_CHECKING:
        _root: Interval | None
        count: int

    def add(self, member: Interval) -> None:
        self._root = _with(self._root, member)
        self.count += 1

    def remove(self, member: Interval) -> None:
        self._root = _without(self._root, member)
        member._left = member._right = None
        self.count -= 1

    def members(self) -> list[Any]:
        found: list[Any] = []
        _list_all(self._root, found)
        return found

    def overlapping(self, start: int, stop: int) -> list[Any]:
        found: list[Any] = []
        _search(self._root, start, stop, found)
        return found

    def first_overlapping(self, start: int, stop: int) -> Any:
        """A member, or None."""
        return None if self._root is None else _search(self._root, start, stop, None)

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of a range that no member covers."""
        gaps = []
        while start < stop:
            node, covered, following = self._root, start, stop
            while node is not None:
                if node.start > start:
                    following = min(following, node.start)
                    node = node._left
                else:
                    covered = max(covered, node.stop)
                    if node._left is not None:
                        covered = max(covered, node._left._reach)
                    node = node._right
            if covered == start:
                gaps.append((start, following))
                covered = following
            start = covered
        return gaps


def _precedes(first: Interval, second: Interval) -> bool:
    if first.start != second.start:
        return first.start < second.start
    return bool(cython.cast(cython.p_void, first) < cython.cast(cython.p_void, second))


def _rank(node: Interval) -> int:
    """A hash of its address. A parent outranks its children, which keeps the tree balanced."""
    mixed: int = cython.cast(cython.size_t, cython.cast(cython.p_void, node))
    mixed *= cython.cast(cython.ulonglong, 0x1E3779B97F4A7C15)
    mixed ^= mixed >> 32
    mixed *= cython.cast(cython.ulonglong, 0x1E3779B97F4A7C15)
    return mixed


def _updated(node: Interval) -> Interval:
    node._reach = node.stop
    if node._left is not None:
        node._reach = max(node._reach, node._left._reach)
    if node._right is not None:
        node._reach = max(node._reach, node._right._reach)
    return node


def _with(node: Interval | None, member: Interval) -> Interval:
    if node is None:
        return _updated(member)
    if _precedes(member, node):
        child = node._left = _with(node._left, member)
        if _rank(child) > _rank(node):
            node._left = child._right
            child._right = _updated(node)
            return _updated(child)
    else:
        child = node._right = _with(node._right, member)
        if _rank(child) > _rank(node):
            node._right = child._left
            child._left = _updated(node)
            return _updated(child)
    return _updated(node)


def _without(node: Interval | None, member: Interval) -> Interval | None:
    if node is None:
        raise ValueError("this interval is no member")
    if node is member:
        return _joined(node._left, node._right)
    if _precedes(member, node):
        node._left = _without(node._left, member)
    else:
        node._right = _without(node._right, member)
    return _updated(node)


def _joined(left: Interval | None, right: Interval | None) -> Interval | None:
    if left is None or right is None:
        return right if left is None else left
    if _rank(left) > _rank(right):
        left._right = _joined(left._right, right)
        return _updated(left)
    right._left = _joined(left, right._left)
    return _updated(right)


def _list_all(node: Interval | None, found: list[Any]) -> int:
    while node is not None:
        _list_all(node._left, found)
        found.append(node)
        node = node._right
    return 0


def _search(node: Interval | None, start: int, stop: int, found: Any) -> Interval | None:
    """Add the overlapping members to the list `found`. With no list, return the first."""
    while node is not None and node._reach > start:
        first = _search(node._left, start, stop, found)
        if first is not None or node.start >= stop:
            return first
        if max(start, node.start) < min(stop, node.stop):
            if found is None:
                return node
            found.append(node)
        node = node._right
    return None


class RangeSet:
    """Disjoint half-open ranges, kept as their sorted edges: start, stop, start, stop."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def assign(self, start: int, stop: int, member: bool) -> None:
        """Put the bytes from `start` to `stop` in the set, or take them out."""
        if start >= stop:
            return
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
        if first < last:
            del self._edges[first:last]
        if last % 2 != member:
            self._edges.insert(first, stop)
        if first % 2 != member:
            self._edges.insert(first, start)

    def within(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of the set that lie between `start` and `stop`."""
        edges, parts = self._edges, []
        if start < stop:
            for index in range(bisect_right(edges, start) & ~1, bisect_left(edges, stop), 2):
                parts.append((max(edges[index], start), min(edges[index + 1], stop)))
        return parts
