"""Runs NumPy code on our allocator, on plain glibc, and on each tuned malloc.

A malloc is chosen when a process starts, and what it keeps depends on all that it has freed. So
every sample gets a process of its own, which runs this file.
"""

import contextlib
import ctypes.util
import functools
import importlib
import json
import mmap
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness import Row, from_samples

OURS, PLAIN = "ours", "plain NumPy"
_TUNED_GLIBC = {"MALLOC_TOP_PAD_": "67108864", "MALLOC_MMAP_THRESHOLD_": "33554432"}
_LIBRARIES = {"mimalloc": "mimalloc", "jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

Settings = Mapping[str, Mapping[str, str]]
Samples = dict[str, list[dict[str, float]]]
"""For each side, the figures of each round by name."""


@functools.cache
def tuned_mallocs() -> Settings:
    """The environment for each one that is installed."""
    found = {name: ctypes.util.find_library(library) for name, library in _LIBRARIES.items()}
    preloaded = {name: {"LD_PRELOAD": library} for name, library in found.items() if library}
    return {"tuned glibc": _TUNED_GLIBC, **preloaded}


def conditions() -> Iterator[str]:
    settings = " ".join(f"{name}={value}" for name, value in _TUNED_GLIBC.items())
    yield (
        "Each sample has a fresh process with one compute thread, and ours runs over plain glibc. "
        f"The tuned peers are {', '.join(tuned_mallocs())}; tuned glibc is `{settings}`."
    )
    for name in _LIBRARIES.keys() - tuned_mallocs().keys():
        yield f"{name} is not installed, and was skipped."


def sample(
    measure: Callable[..., dict[str, float]],
    *arguments: Any,
    rounds: int,
    more_peers: Settings | None = None,
) -> Samples:
    """Call `measure(is_ours, *arguments)` for each side in turn."""
    sides = {OURS: {}, PLAIN: {}, **tuned_mallocs(), **(more_peers or {})}
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "LD_PRELOAD"))}
    samples: Samples = {name: [] for name in sides}
    for _ in range(rounds):
        for name, settings in sides.items():
            call = json.dumps([measure.__module__, measure.__name__, name == OURS, *arguments])
            _warm_free_pages()
            printed = subprocess.check_output(
                [sys.executable, __file__], input=call.encode(), env=plain | _ONE_THREAD | settings
            )
            samples[name].append(json.loads(printed.splitlines()[-1]))
    return samples


def _warm_free_pages() -> None:
    """A virtual machine's host takes back free pages, and their first user then pays for all sides.

    Without this, a sample's time depends on how many pages of its kind the one before it has freed.
    """
    with mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, len(pages), mmap.PAGESIZE):
            pages[offset] = 1


def row(work: str, samples: Samples, figure: str, unit: str = "s") -> Row:
    sides = {name: [each[figure] for each in rounds] for name, rounds in samples.items()}
    ours, plain = sides.pop(OURS), sides.pop(PLAIN)
    return from_samples(work, PLAIN, ours, plain, tuned=sides, unit=unit)


@contextlib.contextmanager
def numpy_allocator(is_ours: bool) -> Iterator[None]:
    """The peers never import our package, so that its memory counts against us."""
    with contextlib.ExitStack() as stack:
        if is_ours:
            import allocator_core as ac

            stack.enter_context(ac.use_for_numpy(ac.open_backend("host")))
        yield


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_resident_bytes() -> int:
    return resident_bytes("VmHWM")


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _run_one() -> None:
    # The loader only warns of a library that it can't preload.
    library = os.environ.get("LD_PRELOAD", "").partition(".so")[0]
    assert library in Path("/proc/self/maps").read_text(), f"{library} was not loaded"
    module, function, *arguments = json.load(sys.stdin)
    print(json.dumps(getattr(importlib.import_module(module), function)(*arguments)))


if __name__ == "__main__":
    _run_one()
