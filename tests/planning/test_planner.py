import itertools
import sys
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocator_core import plan_offsets
from allocator_core.planning import exact
from allocator_core.planning.lifetimes import MAX_BLOCKS
from solver import needs_solver

lifetime_lists = st.lists(
    st.builds(
        lambda lower, length, size: (lower, lower + length, size),
        st.integers(-5, 15),
        st.integers(1, 10),
        st.integers(0, 40),
    ),
    max_size=25,
)
seeded = settings(derandomize=True, deadline=None, max_examples=150)


def collides(lifetimes, offsets):
    pairs = itertools.combinations(zip(lifetimes, offsets, strict=True), 2)
    return any(
        max(a[0], b[0]) < min(a[1], b[1]) and max(at, bt) < min(at + a[2], bt + b[2])
        for (a, at), (b, bt) in pairs
    )


def tiling(count, seed):
    """Blocks cut from one rectangle of 4,096 bytes, so that a plan with no waste exists."""
    random = np.random.default_rng(seed)
    heights, blocks = np.zeros(24, int), []
    while (floor := heights.min()) < 4096:
        lower = upper = int(heights.argmin())
        while upper < 24 and heights[upper] == floor:
            upper += 1
        upper = int(random.integers(lower + 1, min(upper, lower + 8) + 1))
        size = int(min(4096 - floor, 32 * random.integers(1, 3000 // count)))
        heights[lower:upper] += size
        blocks.append((lower, upper, size))
    return blocks


def crowded(count):
    random = np.random.default_rng(1)
    lower = random.integers(0, count, count)
    upper = lower + random.integers(1, count // 4, count)
    return np.column_stack((lower, upper, random.integers(1, 1000, count))).tolist()


@seeded
@given(lifetime_lists, st.sampled_from([1, 4, 16]))
def test_greedy_plans_are_valid_aligned_and_report_their_bound(lifetimes, alignment):
    plan = plan_offsets(lifetimes, alignment)
    padded = [(lower, upper, -(-size // alignment) * alignment) for lower, upper, size in lifetimes]
    assert not collides(padded, plan.offsets)
    assert all(offset >= 0 and offset % alignment == 0 for offset in plan.offsets)
    ends = [offset + size for offset, (_, _, size) in zip(plan.offsets, padded, strict=True)]
    assert plan.size == max(ends, default=0)
    assert plan.lower_bound == max(
        sum(size for lower, upper, size in padded if lower <= step < upper)
        for step in range(-5, 25)
    )


@seeded
@given(lifetime_lists, st.randoms(use_true_random=False))
def test_a_plan_is_rejected_exactly_when_blocks_collide(lifetimes, random):
    offsets = [
        max(0, at + random.choice([0] * 9 + [-1, 1])) for at in plan_offsets(lifetimes).offsets
    ]
    if collides(lifetimes, offsets):
        with pytest.raises(ValueError, match="overlaps"):
            plan_offsets(lifetimes, strategy=lambda _: offsets)
    else:
        assert plan_offsets(lifetimes, strategy=lambda _: offsets).offsets == offsets


def test_blocks_may_touch_in_time_and_in_space():
    plan = plan_offsets([(0, 2, 8), (2, 4, 8), (0, 4, 8)], strategy=lambda _: [0, 0, 8])
    assert (plan.size, plan.lower_bound) == (16, 16)


def test_a_collision_names_both_blocks():
    with pytest.raises(
        ValueError, match=r"block 1 \(steps 0 to 2, bytes 0 to 8\) overlaps block 2"
    ):
        plan_offsets([(0, 9, 0), (0, 2, 8), (1, 3, 8)], strategy=lambda _: [0, 0, 7])


def test_a_callable_sees_rounded_sizes_and_cannot_change_the_problem():
    def stack(lifetimes):
        assert lifetimes == [(0, 1, 16), (5, 6, 32)]
        lifetimes.clear()
        return np.array([0, 16], np.uint16)

    plan = plan_offsets([(0, 1, 1), (5, 6, 17)], 16, stack)
    assert (plan.offsets, plan.size, plan.lower_bound) == ([0, 16], 48, 32)


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([0], ValueError, "too few"),
        (itertools.count(0, 8), ValueError, "too many"),
        ([0, -8], ValueError, "negative"),
        ([0, 12], ValueError, "multiple of 8"),
        ([0, 8.0], TypeError, "integer"),
        ([0, 2**63], ValueError, "out of range"),
        ({0: 0, 8: 8}, TypeError, "list of offsets"),
        (None, TypeError, "list of offsets"),
    ],
)
def test_bad_offsets_from_a_callable_are_named(offsets, error, message):
    with pytest.raises(error, match=message):
        plan_offsets([(0, 1, 8), (0, 1, 8)], 8, lambda _: offsets)


@pytest.mark.parametrize("strategy", ["greedy", pytest.param("exact", marks=needs_solver)])
@pytest.mark.parametrize("lifetimes", [[], [(0, 1, 0)], np.empty((0, 3))])
def test_nothing_to_place_needs_no_bytes(lifetimes, strategy):
    plan = plan_offsets(lifetimes, 64, strategy)
    assert (plan.offsets, plan.size, plan.lower_bound) == ([0] * len(lifetimes), 0, 0)


def test_small_numpy_integers_do_not_wrap():
    table = np.array([(0, 2, 250), (1, 3, 250)], np.uint8)
    for lifetimes in (table, list(table), (tuple(row) for row in table)):
        plan = plan_offsets(lifetimes, np.uint8(128))
        assert (sorted(plan.offsets), plan.size) == ([0, 256], 512)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([(0, 1, 1), (3, 3, 1)],), ValueError, r"lifetimes\[1\]: upper \(3\) must be above"),
        (([(0, 1, -1)],), ValueError, "size must not be negative"),
        (([(0, 1, 1.5)],), TypeError, r"lifetimes\[0\]: size must be an integer"),
        (([(0, 1)],), ValueError, r"must be \(lower, upper, size\)"),
        (([0, 1, 2],), TypeError, r"must be \(lower, upper, size\)"),
        ((None,), TypeError, "lifetimes must hold"),
        (([(0, 2**64, 1)],), ValueError, "upper is out of range"),
        (([(0, 1, 2**61)] * 4,), ValueError, "add up"),
        (([], 0), ValueError, "power of two"),
        (([], 24), ValueError, "power of two"),
        (([], 1, "best"), ValueError, "'greedy', 'exact' or a callable"),
        ((itertools.repeat((0, 1, 1)),), ValueError, "at most 1,000,000"),
        (([(0, 1, 1)] * 20_001, 1, "exact"), ValueError, "at most 20,000"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        plan_offsets(*arguments)


@pytest.mark.parametrize("time_limit", [0, float("nan"), float("inf")])
def test_a_time_limit_must_be_positive_and_finite(time_limit):
    with pytest.raises(ValueError, match="time limit"):
        plan_offsets([], time_limit=time_limit)


def test_a_large_training_graph_meets_its_bound():
    count = MAX_BLOCKS // 20
    plan = plan_offsets((i, 2 * count - i, 1 + i * 7919 % 1000) for i in range(count))
    assert plan.size == plan.lower_bound


def test_greedy_is_repeatable_and_close_to_the_bound():
    plan = plan_offsets(crowded(300))
    assert plan == plan_offsets(crowded(300))
    assert plan.size < 1.1 * plan.lower_bound


@needs_solver
def test_exact_finds_a_plan_that_greedy_misses():
    lifetimes = tiling(200, seed=0)
    plan = plan_offsets(lifetimes, strategy="exact", time_limit=60)
    assert plan.size == 4096 < plan_offsets(lifetimes).size
    assert not collides(lifetimes, plan.offsets)


@needs_solver
def test_exact_keeps_the_solvers_gain_under_alignments(monkeypatch):
    monkeypatch.setattr(exact, "_MOST_BLOCKS_TO_PERMUTE", 0)
    lifetimes = tiling(200, seed=0)
    alignments = [32] * len(lifetimes)
    plan = plan_offsets(lifetimes, strategy="exact", time_limit=120, alignments=alignments)
    assert plan.size == 4096 < plan_offsets(lifetimes, alignments=alignments).size


@needs_solver
def test_exact_stops_at_its_time_limit_no_worse_than_greedy():
    lifetimes, start = crowded(2000), time.monotonic()
    plan = plan_offsets(lifetimes, strategy="exact", time_limit=1)
    assert time.monotonic() - start < 20
    assert plan.lower_bound < plan.size <= plan_offsets(lifetimes).size


@needs_solver
def test_a_search_that_dies_leaves_the_greedy_plan(monkeypatch, tmp_path):
    (tmp_path / "search.py").write_text("print('[0, 0', end=''); raise MemoryError")
    monkeypatch.setattr(exact, "_SEARCH", tmp_path / "search.py")
    with pytest.warns(RuntimeWarning, match="MemoryError"):
        assert plan_offsets(tiling(200, seed=0), strategy="exact") == plan_offsets(
            tiling(200, seed=0)
        )


def test_exact_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "omnimalloc", None)
    with pytest.raises(ModuleNotFoundError, match="the `exact` extra"):
        plan_offsets([(0, 1, 1)], strategy="exact")
