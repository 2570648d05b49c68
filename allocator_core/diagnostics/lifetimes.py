"""A trace as the CSV file that `allocator-core plan` reads."""

import os

import numpy as np

from allocator_core.diagnostics.recording import Recording
from allocator_core.planning.lifetime_csv import write_lifetimes
from allocator_core.planning.lifetimes import MAX_BLOCKS
from allocator_core.system.files import PathLike, encodable


def export_lifetimes(trace: Recording, path: PathLike) -> None:
    regions = trace.tables["regions"]
    allocated = sum(usage.regions for usage in trace.allocated_by_site())
    if allocated > MAX_BLOCKS:
        raise ValueError(
            f"a plan takes at most {MAX_BLOCKS:,} blocks, and the trace has {allocated:,}. "
            "Trace a shorter run."
        )
    if allocated > len(regions):
        raise ValueError(
            f"the trace kept {len(regions):,} of its {allocated:,} regions, so a plan would leave "
            "some out. Raise history=."
        )
    # A step is an allocation, so a region lasts until the first one after its end.
    starts = regions["start"]
    ends = np.where(regions["end"] < 0, len(regions), np.searchsorted(starts, regions["end"]))
    lines = [encodable(f"{os.path.basename(file)}:{line}") for file, line, _ in trace.sites]
    lives = zip(regions["site"].tolist(), ends.tolist(), regions["size"].tolist(), strict=True)
    write_lifetimes(
        path,
        ((f"{lines[site]}#{n}", n, end, size) for n, (site, end, size) in enumerate(lives)),
    )
