"""Rows as a Markdown table for the manual."""

from allocator_core.errors import format_bytes
from harness import Peer, Row


def spell(value: float, unit: str) -> str:
    if unit == "B":
        return format_bytes(round(value))
    if unit != "s":
        return f"{value:.2f}x" if unit == "x" else f"{value:g} {unit}"
    for scale, name in ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if float(f"{value:.3g}") >= scale:
            return f"{value / scale:.3g} {name}"
    return f"{value * 1e9:.3g} ns"


def markdown(rows: list[Row], with_spread: bool) -> str:
    """Rows that only set us against ourselves make a table with one peer."""

    def cells(peer: Peer | None, unit: str) -> list[str]:
        if peer is None:
            return ["", ""]
        decimals = 0 if peer.ratio >= 10 else 2 if peer.ratio >= 0.1 else 4
        ratio = f"{peer.ratio:,.{decimals}f}x"
        if with_spread and peer.spread:
            ratio += " ({:.2f} to {:.2f})".format(*peer.spread)
        return [f"{peer.name}: {spell(peer.figure, unit)}", ratio]

    header = ["work", "ours", "against", "ratio"]
    if any(row.best for row in rows):
        header[2:] = "the usual way", "ratio", "the best hand-tuned way", "ratio"
    lines = [header, ["---"] * len(header)]
    for row in rows:
        line = [row.work, spell(row.ours, row.unit), *cells(row.usual, row.unit)]
        lines.append([*line, *cells(row.best, row.unit)][: len(header)])
    return "\n".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in x)} |" for x in lines)
