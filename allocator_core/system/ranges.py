# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Sets of byte ranges."""


class RangeSet:
    """Disjoint half-open ranges, kept as their sorted edges: start, stop, start, stop."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def assign(self, start: int, stop: int, member: bool) -> None:
        """Put the bytes from `start` to `stop` in the set, or take them out."""
        if start >= stop:
            return
        first, last = self._edges_below(start), self._edges_below(stop + 1)
        if first < last:
            del self._edges[first:last]
        if last % 2 != member:
            self._edges.insert(first, stop)
        if first % 2 != member:
            self._edges.insert(first, start)

    def within(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of the set that lie between `start` and `stop`."""
        parts: list[tuple[int, int]] = []
        if start < stop:
            for index in range(self._edges_below(start + 1) & ~1, self._edges_below(stop), 2):
                parts.append((max(self._edges[index], start), min(self._edges[index + 1], stop)))
        return parts

    def _edges_below(self, position: int) -> int:
        low, high = 0, len(self._edges)
        while low < high:
            middle = (low + high) // 2
            edge = self._edges[middle]
            if edge < position:
                low = middle + 1
            else:
                high = middle
        return low
