import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from allocator_core.pool.heap import OffsetHeap
from allocator_core.system.ranges import RangeSet

UNIT = 64
quick = settings(derandomize=True, deadline=None, max_examples=60)


def heap_with(*sizes):
    heap = OffsetHeap(UNIT)
    ranges = [(heap.add_range(index, size), size) for index, size in enumerate(sizes)]
    for first, _ in ranges:
        heap.free(first)
    return heap, ranges


@quick
@given(
    st.lists(st.integers(1, 300_000), min_size=1, max_size=3),
    st.lists(st.tuples(st.sampled_from("aafs"), st.integers(1, 40_000)), max_size=80),
)
def test_spans_never_overlap_and_everything_merges_back(range_sizes, steps):
    heap, ranges = heap_with(*range_sizes)
    live = []
    for action, number in steps:
        if action == "a":
            if span := heap.allocate(number, number % 2):
                assert number <= span.size < number + UNIT
                live.append(span)
        elif live and action == "f":
            heap.free(live.pop(number % len(live)))
        elif live:
            heap.shrink(live[number % len(live)], number)
        assert heap.check(ranges) == sum(range_sizes) - sum(span.size for span in live)
        places = sorted((span.owner, span.offset, span.size) for span in live)
        for (owner, offset, size), (next_owner, next_offset, _) in itertools.pairwise(places):
            assert owner != next_owner or offset + size <= next_offset
    for span in live:
        heap.free(span)
    assert [first.size for first, _ in ranges] == range_sizes


def test_the_smallest_hole_that_fits_is_taken():
    heap, _ = heap_with(1 << 20, 8192, 4096, 65536)
    assert heap.allocate(5000).owner == 1


def test_only_an_exhaustive_search_finds_a_fit_behind_a_near_miss():
    heap, _ = heap_with((1 << 20) + 640, (1 << 20) + 64)
    assert heap.allocate((1 << 20) + 640) is None
    assert heap.allocate((1 << 20) + 640, True).owner == 0


def test_a_removed_range_is_never_used():
    heap, ranges = heap_with(4096)
    heap.allocate(64)
    heap.remove_range(ranges[0][0])
    assert heap.allocate(64) is None
    assert heap.check([]) == 0


@quick
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30), st.booleans())))
def test_range_set_agrees_with_a_set_of_bytes(steps):
    ranges, model = RangeSet(), set()
    for start, stop, member in steps:
        asked = set(range(start, stop))
        found = ranges.within(start, stop)
        assert {byte for part in found for byte in range(*part)} == model & asked
        assert all(left[1] < right[0] for left, right in itertools.pairwise(found))
        ranges.assign(start, stop, member)
        model = model | asked if member else model - asked
