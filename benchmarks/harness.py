"""Sets our figure beside two peers': the usual way, and the best hand-tuned way.

The sides take turns in rounds, so that drift hits them all alike. A `bench_NAME.py` has a `run()`
that yields rows, and strings that state their conditions:

    yield compare("a frame", ours, "`to_device`", usual, tuned={"pinned": pinned, "mapped": mapped})
"""

import dataclasses
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

ROUNDS = 11
ROUND_SECONDS = 0.02

Work = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    figure: float
    ratio: float
    """Its figure over ours, as the median of the rounds' ratios. Above 1 we are ahead."""
    spread: tuple[float, float] | None
    """The first and third quartile of those ratios."""


@dataclasses.dataclass(frozen=True)
class Row:
    """One comparison, of figures that are better when lower."""

    work: str
    ours: float
    usual: Peer
    best: Peer | None
    """The lowest of all peers, which may be the usual one. None if no tuned one was measured."""
    unit: str
    """`"s"`, `"B"`, or the name of what was counted."""


def from_samples(
    work: str,
    peer: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    *,
    tuned: Mapping[str, Sequence[float]] | None = None,
    unit: str = "s",
) -> Row:
    """Sum up one figure a round for each side. `peer` names the usual way."""
    usual = _peer(peer, ours, theirs)
    others = [_peer(name, ours, samples) for name, samples in (tuned or {}).items()]
    best = min(usual, *others, key=lambda each: each.ratio) if others else None
    return Row(work, statistics.median(ours), usual, best, unit)


def from_figures(
    work: str,
    peer: str,
    ours: float,
    theirs: float,
    *,
    tuned: Mapping[str, float] | None = None,
    unit: str = "B",
) -> Row:
    """For what one measurement settles, such as a size."""
    samples = {name: [figure] for name, figure in (tuned or {}).items()}
    return from_samples(work, peer, [ours], [theirs], tuned=samples, unit=unit)


def compare_measured(
    work: str,
    ours: Callable[[], float],
    peer: str,
    theirs: Callable[[], float],
    *,
    tuned: Mapping[str, Callable[[], float]] | None = None,
    rounds: int = ROUNDS,
) -> Row:
    """For callables that time themselves, and return their seconds."""
    tuned = tuned or {}
    figures = [[side() for side in (ours, theirs, *tuned.values())] for _ in range(rounds)]
    mine, usual, *others = zip(*figures, strict=True)
    return from_samples(work, peer, mine, usual, tuned=dict(zip(tuned, others, strict=True)))


def compare(
    work: str,
    ours: Work,
    peer: str,
    theirs: Work,
    *,
    tuned: Mapping[str, Work] | None = None,
    operations: int = 1,
    rounds: int = ROUNDS,
) -> Row:
    """Time callables that each do the work `operations` times."""
    mine, usual = timer(ours, operations), timer(theirs, operations)
    others = {name: timer(side, operations) for name, side in (tuned or {}).items()}
    return compare_measured(work, mine, peer, usual, tuned=others, rounds=rounds)


def timer(side: Work, operations: int = 1) -> Callable[[], float]:
    """Warm `side` up. The result runs it for one round, and gives the seconds of an operation."""
    side()
    calls = max(1, int(ROUND_SECONDS / min(timeit.repeat(side, number=1, repeat=3))))
    return lambda: timeit.timeit(side, number=calls) / calls / operations


def _peer(name: str, ours: Sequence[float], theirs: Sequence[float]) -> Peer:
    ratios = [figure / mine for mine, figure in zip(ours, theirs, strict=True)]
    if len(ratios) == 1:
        return Peer(name, theirs[0], ratios[0], None)
    low, ratio, high = statistics.quantiles(ratios, method="inclusive")
    return Peer(name, statistics.median(theirs), ratio, (low, high))


def pyopencl_pool(queue: Any, **options: Any) -> Any:
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    return MemoryPool(ImmediateAllocator(queue), **options)


def device_conditions(device: Any) -> str:
    return f"On {device.name}, {device.platform.name} {device.driver_version}."
