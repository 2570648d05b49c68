"""Finds the header of a file of blocks, and which column each of its titles means."""

import csv
import re

COLUMNS = ("id", "lower", "upper", "size")
# The names of each column, of which the first wins over the others.
_NAMES = {
    "id": ("id", "buffer", "buffer id"),
    "lower": ("lower", "start", "begin"),
    "upper": ("upper", "end"),
    "size": ("size",),
    "alignment": ("alignment", "align", "aligned"),
    "offset": ("offset",),
}
# An unknown title with one of these in it may be a constraint, which mustn't be dropped.
_CONSTRAINT_HINTS = {"alignment": "align", "offset": "offset"}
_FILLERS = {"in", "to", "b", "byte", "bytes", "hex", "step", "steps", "fixed", "required"}
_SEPARATORS = ",;\t|"


class Header:
    """Which cell of a row holds each column."""

    def __init__(self, separator: str, titles: list[str]) -> None:
        self.separator = separator
        self.titles = [title.strip().lower() for title in titles]
        self._names = [_name(title) for title in titles]
        self.places: dict[str, int] = {}
        self._repeated: list[str] = []
        for column, known in _NAMES.items():
            wanted = known[:1] if column in self._names else known
            places = [place for place, name in enumerate(self._names) if name in wanted]
            if len(places) > 1:
                self._repeated = [self.titles[place] for place in places]
            if places:
                self.places[column] = places[0]
        self.missing = [column for column in COLUMNS if column not in self.places]
        self.unused = [place for place in range(len(titles)) if place not in self.places.values()]

    @classmethod
    def parse(cls, line: str) -> "Header":
        """With the separator that finds the most columns."""
        headers = (
            cls(separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            for separator in _SEPARATORS
        )
        return min(headers, key=lambda header: len(header.missing))

    def check(self) -> None:
        if self._repeated:
            both = " and ".join(dict.fromkeys(self._repeated))
            raise ValueError(f"two columns are named {both}. Keep one.")

    def check_unused(self, place: int) -> None:
        """For a column that isn't used, and holds something."""
        for column, hint in _CONSTRAINT_HINTS.items():
            if hint in self._names[place] and column not in self.places:
                raise ValueError(
                    f"the column {self.titles[place]!r} may be a constraint. To have it obeyed, "
                    f"give it in bytes and name it {column}. Otherwise remove it."
                )

    def is_hexadecimal(self, column: str) -> bool:
        """Whether its title says so, as `Size (hex)` does."""
        return "hex" in self.titles[self.places[column]]

    def is_inclusive(self) -> bool:
        """Whether the upper bound is the last step in which a block is live."""
        return self._names[self.places["upper"]] == "end"


def _name(title: str) -> str:
    """`Offset (bytes)`, `fixed_offset` and `byteOffset` all give `offset`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", title).lower())
    return " ".join(word for word in words if word not in _FILLERS)
