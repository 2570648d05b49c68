"""Sets of byte ranges."""

from bisect import bisect_left, bisect_right


class RangeSet:
    """Disjoint half-open ranges, kept as their sorted edges: start, stop, start, stop."""

    __slots__ = ("_edges",)

    def __init__(self) -> None:
        self._edges: list[int] = []

    def assign(self, start: int, stop: int, member: bool) -> None:
        """Put the bytes from `start` to `stop` in the set, or take them out."""
        if start < stop:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            self._edges[first:last] = [start] * (first % 2 != member) + [stop] * (
                last % 2 != member
            )

    def within(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of the set that lie between `start` and `stop`."""
        if start >= stop:
            return []
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, stop)
        edges = [start] * (first % 2) + self._edges[first:last] + [stop] * (last % 2)
        return list(zip(edges[::2], edges[1::2], strict=True))
