import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocator_core import plan_offsets
from allocator_core.planning import exact
from solver import needs_solver

seeded = settings(derandomize=True, deadline=None, max_examples=100)


def overlap(first, first_offset, second, second_offset):
    tops = first_offset + first[2], second_offset + second[2]
    in_time = max(first[0], second[0]) < min(first[1], second[1])
    return in_time and max(first_offset, second_offset) < min(tops)


@st.composite
def problems(draw, most_blocks, most_bytes, common=1):
    """Lifetimes, alignments and fixed offsets that can all be obeyed."""
    lifetimes, alignments, fixed = [], [], []
    for _ in range(draw(st.integers(1, most_blocks))):
        lower, size = draw(st.integers(0, 6)), draw(st.integers(0, most_bytes))
        block = lower, lower + draw(st.integers(1, 6)), size * common
        alignment = draw(st.sampled_from([None, 1, 2, 3, 4, 8]))
        offset = draw(st.none() | st.integers(0, 4 * most_bytes))
        if offset is not None:
            offset -= offset % math.lcm(alignment or 1, common)
            others = zip(lifetimes, fixed, strict=True)
            if any(at is not None and overlap(block, offset, other, at) for other, at in others):
                offset = None
        lifetimes.append(block), alignments.append(alignment), fixed.append(offset)
    return lifetimes, alignments, fixed


def obeyed_plan(lifetimes, alignments, fixed, common=1, **options):
    plan = plan_offsets(lifetimes, common, alignments=alignments, fixed_offsets=fixed, **options)
    for offset, alignment, wanted in zip(plan.offsets, alignments, fixed, strict=True):
        assert offset >= 0 == offset % (alignment or 1) == offset % common
        assert wanted in (None, offset)
    placed = list(zip(lifetimes, plan.offsets, strict=True))
    assert not any(overlap(*a, *b) for a, b in itertools.combinations(placed, 2))
    assert plan.lower_bound <= plan.size == max(at + block[2] for block, at in placed)
    return plan


def fits(size, blocks, placed=()):
    """Whether any offsets at all fit the blocks in `size` bytes."""
    if not blocks:
        return True
    block, alignment, fixed = blocks[0]
    return any(
        fits(size, blocks[1:], (*placed, (block, offset)))
        for offset in range(0, size - block[2] + 1, alignment or 1)
        if fixed in (None, offset) and not any(overlap(block, offset, *each) for each in placed)
    )


@pytest.mark.parametrize("common", [1, 4])
@seeded
@given(data=st.data())
def test_greedy_obeys_every_constraint(common, data):
    obeyed_plan(*data.draw(problems(25, 20, common)), common)


@needs_solver
def test_exact_finds_the_smallest_plan_under_constraints(monkeypatch):
    # The solver only suggests an order here, and would take a process for each example.
    monkeypatch.setattr(exact, "_run_search", lambda *_: b"")
    random, improved = np.random.default_rng(0), 0
    for _ in range(60):
        lifetimes = [(a, a + b, c) for a, b, c in random.integers(1, [3, 4, 6], (5, 3)).tolist()]
        problem = lifetimes, [1, *random.choice([1, 2, 3, 4], 4)], [random.integers(9), *[None] * 4]
        plan = obeyed_plan(*problem, strategy="exact")
        assert not fits(plan.size - 1, list(zip(*problem, strict=True)))
        improved += plan.size < obeyed_plan(*problem).size
    assert improved


def test_the_room_under_and_between_fixed_blocks_is_used():
    lifetimes = [(0, 4, 10), (0, 4, 10), (0, 4, 50), (0, 4, 30), (0, 2, 20), (2, 4, 20)]
    plan = plan_offsets(lifetimes, fixed_offsets=[30, 110, None, None, None, None])
    assert (plan.offsets, plan.size, plan.lower_bound) == ([30, 110, 40, 0, 90, 90], 120, 120)


def test_a_blocks_own_alignment_does_not_round_its_size():
    plan = plan_offsets([(0, 1, 100), (0, 1, 70)], alignments=[None, 64])
    assert (plan.offsets, plan.size) == ([70, 0], 170)


def test_a_large_plan_keeps_its_size_around_many_fixed_blocks():
    count = 20_000
    lifetimes = [(0, 1, 8)] * count + [(0, 1, 1 + i % 2 * 7) for i in range(count)]
    plan = plan_offsets(lifetimes, fixed_offsets=[*range(8, 16 * count, 16), *[None] * count])
    assert plan.size == 16 * count


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([0, 24], None), ([16, 0], "not its fixed offset, 24"), ([4, 24], "not a multiple of 16")],
)
def test_a_callable_is_held_to_the_constraints(offsets, message):
    problem = [(0, 1, 8), (0, 1, 8)], [16, None], [None, 24]
    if message is None:
        assert obeyed_plan(*problem, strategy=lambda _: offsets).offsets == offsets
    else:
        with pytest.raises(ValueError, match=message):
            obeyed_plan(*problem, strategy=lambda _: offsets)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fixed_offsets": [0, 7]}, ValueError, r"collide: block 0 \(.*\) overlaps block 1"),
        ({"fixed_offsets": [0, 7], "names": "ab"}, ValueError, r"collide: a \(.*\) overlaps b"),
        ({"fixed_offsets": [0, 8], "alignment": 16}, ValueError, "8 for block 1 is not a multiple"),
        ({"fixed_offsets": [0, 8], "alignments": [1, 3]}, ValueError, "not a multiple of 3"),
        ({"fixed_offsets": [0, -1]}, ValueError, r"fixed_offsets\[1\] must be at least 0"),
        ({"fixed_offsets": {1: 0, 0: 8}}, TypeError, "an entry for each block"),
        ({"fixed_offsets": [2**62 - 1, None]}, ValueError, r"below 2\*\*62"),
        ({"alignments": [2**61 + 1, 1], "alignment": 64}, ValueError, r"below 2\*\*62"),
        ({"alignments": [0, 1]}, ValueError, "at least 1"),
        ({"alignments": [1.5, 1]}, TypeError, "must be an integer"),
        ({"alignments": [1]}, ValueError, "too few"),
        ({"names": ["a"]}, ValueError, "1 entries for 2 blocks"),
    ],
)
def test_constraints_that_cannot_hold_are_named(options, error, message):
    with pytest.raises(error, match=message):
        plan_offsets([(0, 2, 8), (1, 3, 8)], **options)
