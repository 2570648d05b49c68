"""A recording that can be saved, loaded and reported on."""

from allocator_core.diagnostics.lifetimes import export_lifetimes
from allocator_core.diagnostics.recording import Recording
from allocator_core.diagnostics.trace_file import read_trace, save_trace
from allocator_core.system.files import PathLike


class Trace(Recording):
    """What `Tracer.snapshot` and `load_trace` return. Lists by size have the largest first."""

    def save(self, path: PathLike) -> None:
        """Write a file that `load_trace` and `allocator-core report` read."""
        save_trace(self, path)

    def export_lifetimes(self, path: PathLike) -> None:
        """Write every region's lifetime as the CSV file that `allocator-core plan` reads."""
        export_lifetimes(self, path)

    def write_report(self, path: PathLike) -> None:
        """Write one self-contained HTML page. Needs the `report` extra."""
        from allocator_core.diagnostics.report import write_report

        write_report(self, path)


def load_trace(path: PathLike) -> Trace:
    """Read what `Trace.save` wrote. `ValueError` says why a file can't be used."""
    return Trace(**vars(read_trace(path)))
