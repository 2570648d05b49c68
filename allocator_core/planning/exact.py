"""The exact strategy: omnimalloc's branch and bound, in a process that can be stopped.

The solver can't be interrupted and overruns its own timeout by seconds, so it runs in a child.
"""

import importlib.util
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from allocator_core.planning.blocks import FREE, Blocks, Integers
from allocator_core.planning.greedy import greedy_offsets
from allocator_core.planning.stacking import Stacker

MAX_EXACT_BLOCKS = 20_000
_MOST_BLOCKS_TO_PERMUTE = 100
_SEARCH = Path(__file__).with_name("exact_search.py")


def require_solver(count: int) -> None:
    """Raise unless a search over `count` blocks can run."""
    if count > MAX_EXACT_BLOCKS:
        raise ValueError(
            f"the exact strategy takes at most {MAX_EXACT_BLOCKS:,} blocks, not {count:,}. "
            "Use the greedy one."
        )
    if importlib.util.find_spec("omnimalloc") is None:
        raise ModuleNotFoundError(
            "the exact strategy needs omnimalloc (the `exact` extra): pip install 'omnimalloc<2'",
            name="omnimalloc",
        )


def exact_offsets(blocks: Blocks, spans: Integers, time_limit: float) -> Integers:
    """The best plan found within `time_limit` seconds, starting from the greedy one.

    `spans` holds the blocks' steps as the user numbered them, which guide the solver better.
    """
    deadline = time.monotonic() + time_limit
    greedy = greedy_offsets(blocks)
    if blocks.extent(greedy) == blocks.lower_bound:
        return greedy
    if not blocks.is_constrained:
        return _solved(blocks, blocks.size, spans, greedy, deadline)
    # The solver knows no constraints, so its plan only suggests an order to stack the blocks in.
    padded = blocks.size + -blocks.size % blocks.alignment
    stacker = Stacker(blocks, greedy, deadline)
    stacker.follow(_solved(blocks, padded, spans, greedy, deadline - time_limit / 2))
    if (blocks.fixed == FREE).sum() <= _MOST_BLOCKS_TO_PERMUTE:
        stacker.try_every_order()
    return stacker.best


def _solved(
    blocks: Blocks, sizes: Integers, spans: Integers, start: Integers, deadline: float
) -> Integers:
    """The solver's best plan for blocks of these sizes, if it finds a smaller one than `start`."""
    # Every useful offset is a sum of sizes, so the search counts in their common divisor.
    unit = int(np.gcd.reduce(sizes))
    problem = {
        "lifetimes": np.column_stack((spans, sizes // unit)).tolist(),
        "lower_bound": -(-blocks.lower_bound // unit),
        "best": -(-blocks.extent(start) // unit),
        "deadline": deadline,
    }
    # What follows the last newline is empty, or a plan that was cut short.
    found = _run_search(json.dumps(problem), deadline).split(b"\n")[:-1]
    return np.array(json.loads(found[-1]), np.int64) * unit if found else start


def _run_search(problem: str, deadline: float) -> bytes:
    try:
        search = subprocess.run(
            [sys.executable, "-P", _SEARCH],
            input=problem.encode(),
            capture_output=True,
            timeout=deadline - time.monotonic(),
        )
    except subprocess.TimeoutExpired as stopped:
        return stopped.stdout or b""
    if search.returncode:
        cause = search.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        warnings.warn(
            f"the exact search ended early ({cause or f'status {search.returncode}'}), "
            "so the plan is the best one found until then",
            RuntimeWarning,
            stacklevel=5,
        )
    return search.stdout
