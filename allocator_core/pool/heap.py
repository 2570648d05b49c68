# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: boundscheck=False, wraparound=False
"""A coalescing heap on plain offsets: segregated free lists, constant time per operation.

No operation runs Python code or starts the collector, so each is atomic under the GIL.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython

from allocator_core.pool.size_classes import CLASS_COUNT

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Iterable

    from allocator_core.pool.size_classes import ClassSet, floor_class


@cython.no_gc
@cython.freelist(64)
@cython.cclass
class Span:
    """A run of bytes in one range.

    A range's spans tile it in order, start on a unit, and no two neighbours are free. A span
    is on the free list of its floor class exactly when it is free. The span at offset 0 stays
    the same object for the life of the range.
    """

    if TYPE_CHECKING:
        owner: Any
        offset: int
        size: int
        is_free: bool
        before: Span | None
        after: Span | None
        previous_free: Span | None
        next_free: Span | None


class OffsetHeap:
    """Hands out spans of the ranges that it was given, at multiples of `unit` bytes."""

    def __init__(self, unit: int) -> None:
        self.shift = unit.bit_length() - 1
        self.free_lists: list[Span | None] = [None] * CLASS_COUNT
        self.filled = ClassSet()

    def add_range(self, owner: object, size: int) -> Span:
        """Add a range, as one allocated span that the caller may shrink or free."""
        span = Span.__new__(Span)
        span.owner = owner
        span.size = size
        return span

    def remove_range(self, first: Span) -> None:
        """Forget the range that starts with `first`, whatever is still allocated in it."""
        span: Span | None = first
        while span is not None:
            if span.is_free:
                self._unlist(span)
            following = span.after
            span.owner = span.before = span.after = None
            span = following

    def allocate(self, size: int, exhaustive: bool = False) -> Span | None:
        """Take `size` bytes from the smallest class of free span that has them.

        Spans in the request's own class may be too small; only `exhaustive` tries them all.
        """
        size_class = floor_class(size >> self.shift)
        span = self.free_lists[size_class]
        while exhaustive and span is not None and span.size < size:
            span = span.next_free
        if span is None or span.size < size:
            size_class = self.filled.first_from(size_class + 1)
            span = None if size_class < 0 else self.free_lists[size_class]
            if span is None:
                return None
        self._unlist(span)
        self.shrink(span, size)
        return span

    def shrink(self, span: Span, size: int) -> None:
        """Free what an allocated span holds beyond `size` bytes."""
        size = (((size - 1) >> self.shift) + 1) << self.shift
        if span.size <= size:
            return
        rest = Span.__new__(Span)
        rest.owner = span.owner
        rest.offset = span.offset + size
        rest.size = span.size - size
        rest.before = span
        rest.after = span.after
        if span.after is not None:
            span.after.before = rest
        span.after = rest
        span.size = size
        self.free(rest)

    def free(self, span: Span) -> None:
        if span.after is not None and span.after.is_free:
            self._unlist(span.after)
            self._absorb_next(span)
        if span.before is not None and span.before.is_free:
            span = span.before
            self._unlist(span)
            self._absorb_next(span)
        self._list(span)

    def _absorb_next(self, span: Span) -> None:
        absorbed = span.after
        if absorbed is not None:
            span.size += absorbed.size
            span.after = absorbed.after
            if span.after is not None:
                span.after.before = span
            absorbed.before = absorbed.after = None

    def _list(self, span: Span) -> None:
        size_class = floor_class(span.size >> self.shift)
        head = self.free_lists[size_class]
        if head is None:
            self.filled.add(size_class)
        else:
            head.previous_free = span
        span.next_free = head
        span.is_free = True
        self.free_lists[size_class] = span

    def _unlist(self, span: Span) -> None:
        if span.next_free is not None:
            span.next_free.previous_free = span.previous_free
        if span.previous_free is not None:
            span.previous_free.next_free = span.next_free
        else:
            size_class = floor_class(span.size >> self.shift)
            self.free_lists[size_class] = span.next_free
            if span.next_free is None:
                self.filled.discard(size_class)
        span.previous_free = span.next_free = None
        span.is_free = False

    def check(self, ranges: Iterable[tuple[Span, int]]) -> int:
        """Assert the invariants, given each range's first span and size. Return the free bytes."""
        span = cython.declare(Span)
        free = set()
        for first, size in ranges:
            span, end = first, 0
            while True:
                assert span.offset == end, "spans must tile their range"
                assert span.size > 0, "a span is never empty"
                assert span.offset >> self.shift << self.shift == span.offset, "misaligned span"
                end += span.size
                if span.is_free:
                    free.add(span)
                if span.after is None:
                    break
                assert span.after.before is span, "neighbours must agree"
                assert not (span.is_free and span.after.is_free), "free neighbours must merge"
                span = span.after
            assert end == size, "spans must cover their range"
        free_bytes = 0
        for size_class in range(CLASS_COUNT):
            span = self.free_lists[size_class]
            assert (span is not None) == (self.filled.first_from(size_class) == size_class)
            while span is not None:
                assert floor_class(span.size >> self.shift) == size_class, "listed in a wrong class"
                assert span in free, "only free spans are listed, and once"
                free.remove(span)
                free_bytes += span.size
                span = span.next_free
        assert not free, "every free span is listed"
        return free_bytes
