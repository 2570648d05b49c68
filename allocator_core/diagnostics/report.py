"""A trace as one HTML page, with no script and nothing to fetch."""

import html
from collections.abc import Iterator, Sequence

import numpy as np

from allocator_core.diagnostics import plots
from allocator_core.diagnostics.call_site import Site
from allocator_core.diagnostics.recording import Recording, Usage
from allocator_core.errors import format_bytes
from allocator_core.system.files import PathLike, encodable, replacing

_MOST_ROWS = 20
_LONGEST_TEXT = 300
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Memory report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #111827; background: #fff;
       max-width: 960px; margin: 1.5em auto; padding: 0 1em; }
h1 { font-size: 1.5em; margin: 0; }
h2 { font-size: 1.1em; margin: 1.6em 0 0.3em; }
p, dt, th, small { color: #4b5563; }
p { margin: 0.3em 0; overflow-wrap: anywhere; }
dl { display: flex; flex-wrap: wrap; gap: 0.8em 3em; }
dd { font-size: 1.4em; font-weight: 600; margin: 0; }
svg { width: 100%; height: auto; }
table { border-collapse: collapse; width: 100%; }
th, td { border-bottom: 1px solid #e5e7eb; padding: 0.25em 0 0.25em 1.2em; text-align: right;
         white-space: nowrap; font-variant-numeric: tabular-nums; vertical-align: top; }
th { font-weight: 500; }
tr > :first-child { padding-left: 0; text-align: left; white-space: normal; width: 100%;
                    overflow-wrap: anywhere; }
i { display: inline-block; width: 0.8em; height: 0.8em; margin-right: 0.5em; border-radius: 2px; }
</style>
"""  # noqa: E501


def write_report(trace: Recording, path: PathLike) -> None:
    page = _HEAD + "\n".join(_Page(trace).parts()) + "\n</html>\n"
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


class _Page:
    def __init__(self, trace: Recording) -> None:
        self.trace = trace
        self.at_peak = trace.peak_by_site()
        self.leaks = trace.live_by_site()
        self.allocated = trace.allocated_by_site()
        self.copies = trace.copies_by_site()
        leading = (usage.site for usage in self.at_peak)
        self.colours = dict(zip(leading, plots.SITE_COLOURS, strict=False))

    def parts(self) -> Iterator[str]:
        yield from self._summary()
        yield "<h2>Live and reserved bytes</h2>"
        yield plots.bytes_over_time(self.trace)
        yield "<h2>Slabs at the peak</h2>"
        yield from self._slabs()
        yield "<h2>Top call sites</h2>"
        yield from self._sites()
        yield "<h2>Leaks</h2>"
        if self.leaks:
            yield "<p>Still live when tracing ended.</p>"
        rows = [
            (self._site(site), f"{count:,}", format_bytes(size))
            for site, count, size in self.leaks[:_MOST_ROWS]
        ]
        empty = "Every traced region was freed."
        yield from _table(("Allocated at", "Regions", "Size"), rows, len(self.leaks), empty)
        yield "<h2>Copies</h2>"
        rows = [
            (f"Copy {_text(cause)}, at {_line(site)}", f"{count:,}", format_bytes(size))
            for site, count, size, cause in self.copies[:_MOST_ROWS]
        ]
        heads = "Cause and line", "Copies", "Size"
        yield from _table(heads, rows, len(self.copies), "Nothing was copied.")

    def _summary(self) -> Iterator[str]:
        trace = self.trace
        yield "<h1>Memory report</h1>"
        yield (
            f"<p>Backend {_text(trace.backend)}, allocator {_text(trace.allocator)}, "
            f"traced for {trace.duration_ns / 1e9:,.3f} s.</p>"
        )
        figures = {
            "Peak live": format_bytes(trace.peak_bytes),
            "Peak reserved": format_bytes(int(trace.tables["samples"]["most_reserved"].max())),
            "Allocations": f"{sum(usage.regions for usage in self.allocated):,}",
            "Live at the end": format_bytes(_total(self.leaks)),
            "Copied": format_bytes(sum(total.bytes for total in self.copies)),
        }
        items = (f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
        yield f"<dl>{''.join(items)}</dl>"

    def _slabs(self) -> Iterator[str]:
        trace = self.trace
        slabs = trace.rows_at("slabs", trace.peak_ns)
        if not len(slabs):
            yield "<p>No memory was reserved.</p>"
            return
        shown = slabs[np.argsort(-slabs["size"], kind="stable")[: plots.MOST_SLABS]]
        notes = [
            f"The allocator had given {format_bytes(int(slabs['size'].sum()))} in {len(slabs):,} "
            f"slab{'' if len(slabs) == 1 else 's'}."
        ]
        if len(shown) < len(slabs):
            notes.append(f"These are the {len(shown)} largest.")
        notes.append("Regions have the colour of their call site, and light grey is unused.")
        if (earlier := trace.peak_bytes - _total(self.at_peak)) > 0:
            notes.append(f"{format_bytes(earlier)} from before tracing began shows as unused too.")
        yield f"<p>{' '.join(notes)}</p>"
        colours = {trace.sites.index(site): colour for site, colour in self.colours.items()}
        yield plots.slabs_at_peak(trace, shown, colours)

    def _sites(self) -> Iterator[str]:
        at_peak = {usage.site: usage.bytes for usage in self.at_peak}
        # Half the rows for what made the peak, and the rest for what allocates most.
        peak_makers = {usage.site for usage in self.at_peak[: _MOST_ROWS // 2]}
        chosen = sorted(self.allocated, key=lambda usage: usage.site not in peak_makers)
        rows = [
            (self._site(site), format_bytes(at_peak.get(site, 0)), f"{count:,}", format_bytes(size))
            for site, count, size in sorted(
                chosen[:_MOST_ROWS], key=lambda usage: -at_peak.get(usage.site, 0)
            )
        ]
        heads = "Call site", "At the peak", "Allocations", "In all"
        yield from _table(heads, rows, len(self.allocated), "Nothing was allocated.")

    def _site(self, site: Site) -> str:
        colour = self.colours.get(site, plots.OTHER_SITES)
        return f'<i style="background: {colour}"></i>{_line(site)}'


def _line(site: Site) -> str:
    folder, slash, name = site.file.rpartition("/")
    return f"{_text(str(site._replace(file=name)))} <small>{_text(folder + slash)}</small>"


def _total(usages: list[Usage]) -> int:
    return sum(usage.bytes for usage in usages)


def _text(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}…{text[-_LONGEST_TEXT // 2 :]}"
    return f"<bdi>{html.escape(encodable(text))}</bdi>"


def _table(
    heads: Sequence[str], rows: Sequence[Sequence[str]], count: int, empty: str
) -> Iterator[str]:
    """`rows` are markup, and the first of `count`."""
    if not rows:
        yield f"<p>{empty}</p>"
        return
    yield f"<table><tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>"
    for row in rows:
        yield f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>"
    yield "</table>"
    if count > len(rows):
        yield f"<p>And {count - len(rows):,} more.</p>"
