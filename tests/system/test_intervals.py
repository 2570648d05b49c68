from hypothesis import given, settings
from hypothesis import strategies as st

from allocator_core.system.intervals import Interval, Intervals, RangeSet

ranges = st.builds(
    lambda start, length, scale: (start << scale, (start + length) << scale),
    st.integers(0, 70),
    st.integers(0, 70),
    st.sampled_from([0, 0, 2, 33, 52]),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(ranges, st.booleans())), st.lists(ranges, min_size=1))
def test_a_search_finds_exactly_the_members_that_share_a_position(members, searches):
    intervals, kept = Intervals(), {Interval(*span): (span, stays) for span, stays in members}
    for member in kept:
        intervals.add(member)
    for member in [member for member, (_, stays) in kept.items() if not stays]:
        intervals.remove(member)
        del kept[member]
    assert intervals.count == len(kept)
    assert set(intervals.members()) == set(kept)
    for start, stop in searches:
        expected = [m for m, ((low, high), _) in kept.items() if max(low, start) < min(high, stop)]
        assert sorted(intervals.overlapping(start, stop), key=id) == sorted(expected, key=id)
        assert intervals.first_overlapping(start, stop) in (expected or [None])
        uncovered = RangeSet()
        uncovered.assign(start, stop, True)
        for member in expected:
            uncovered.assign(member.start, member.stop, False)
        gaps = RangeSet()
        for first, last in intervals.gaps(start, stop):
            gaps.assign(first, last, True)
        assert gaps.within(0, stop) == uncovered.within(0, stop)
