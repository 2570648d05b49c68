"""A recording that can be saved, loaded and reported on."""

import os

import numpy as np

from allocator_core.diagnostics.recording import Recording
from allocator_core.diagnostics.trace_file import read_trace, save_trace
from allocator_core.planning.lifetime_csv import write_lifetimes
from allocator_core.planning.lifetimes import MAX_BLOCKS
from allocator_core.system.files import PathLike, encodable


class Trace(Recording):
    """What `Tracer.snapshot` and `load_trace` return. Lists by size have the largest first."""

    def save(self, path: PathLike) -> None:
        """Write a file that `load_trace` and `allocator-core report` read."""
        save_trace(self, path)

    def export_lifetimes(self, path: PathLike) -> None:
        """Write every region's lifetime as the CSV file that `allocator-core plan` reads."""
        regions = self.tables["regions"]
        allocated = sum(usage.regions for usage in self.allocated_by_site())
        if allocated > MAX_BLOCKS:
            raise ValueError(
                f"a plan takes at most {MAX_BLOCKS:,} blocks, and the trace has {allocated:,}. "
                "Trace a shorter run."
            )
        if allocated > len(regions):
            raise ValueError(
                f"the trace kept {len(regions):,} of its {allocated:,} regions, so a plan would "
                "leave some out. Raise history=."
            )
        # A step is an allocation, so a region lasts until the first one after its end.
        starts = regions["start"]
        ends = np.where(regions["end"] < 0, len(regions), np.searchsorted(starts, regions["end"]))
        lines = [encodable(f"{os.path.basename(file)}:{line}") for file, line, _ in self.sites]
        lives = zip(regions["site"].tolist(), ends.tolist(), regions["size"].tolist(), strict=True)
        write_lifetimes(
            path,
            ((f"{lines[site]}#{n}", n, end, size) for n, (site, end, size) in enumerate(lives)),
        )

    def write_report(self, path: PathLike) -> None:
        """Write one self-contained HTML page. Needs the `report` extra."""
        from allocator_core.diagnostics.report import write_report

        write_report(self, path)


def load_trace(path: PathLike) -> Trace:
    """Read what `Trace.save` wrote. `ValueError` says why a file can't be used."""
    return Trace(**vars(read_trace(path)))
