"""minimalloc's `id,lower,upper,size` file format, as programs and spreadsheets save it."""

import csv
import dataclasses
import decimal
import itertools
import operator
import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import TextIO

from allocator_core.planning.csv_header import COLUMNS, Header
from allocator_core.planning.lifetimes import MAX_BLOCKS, Lifetime, checked_lifetime, integer
from allocator_core.system.files import replacing

_MAX_TITLE_LINES = 100
_MAX_LINE_LENGTH = 100_000

# Unless an apostrophe comes first, this starts a spreadsheet's formula, or a comment of ours.
_ESCAPED = re.compile(r"'*\s*[=+\-@#]")
_OTHER_SEPARATORS = re.compile(r"[;\t|\r]")
# Three digits after a lone point or comma could be decimals or thousands.
_WHOLE_NUMBER = re.compile(
    r"""(?P<digits> [+-]? (?: \d{1,19}
                            | [1-9]\d{0,2} (?P<mark>[.,'\u2019\s]) \d{3} (?:(?P=mark)\d{3}){0,5} ) )
        (?P<zeros> [.,] (?:0{1,2}|0{4,}) )?""",
    re.VERBOSE,
)
_SCIENTIFIC = re.compile(r"[+-]?\d(?:[.,]\d{1,30})?[eE][+-]?\d\d?")
_HEXADECIMAL = re.compile(r"[+-]?0x(_?[0-9a-f]){1,32}", re.IGNORECASE)
# Not a spreadsheet's #N/A or #REF!, which stands for a value that was lost.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
_TOTALS = ("total", "totals", "grand total", "sum")


@dataclasses.dataclass
class BlockList:
    """A file's blocks in its order. An empty cell, or a missing column, gives None."""

    lifetimes: dict[str, Lifetime] = dataclasses.field(default_factory=dict)
    lines: list[int] = dataclasses.field(default_factory=list)
    alignments: list[int | None] = dataclasses.field(default_factory=list)
    fixed_offsets: list[int | None] = dataclasses.field(default_factory=list)
    unused_columns: set[str] = dataclasses.field(default_factory=set)
    """The other columns that hold something."""
    comment_lines: list[int] = dataclasses.field(default_factory=list)
    """The rows below the header that start with `#`."""


def read_blocks(path: str | os.PathLike[str]) -> BlockList:
    """`ValueError` names a bad line."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        try:
            return _read_blocks(_lines(file))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def write_lifetimes(
    path: str | os.PathLike[str],
    rows: Iterable[tuple[str, *tuple[int, ...]]],
    extra_columns: Iterable[str] = (),
) -> None:
    """Write rows of id, lower, upper, size and a number for each extra column."""
    with replacing(path) as draft, open(draft, "w", encoding="utf-8", newline="") as file:
        plain = csv.writer(file, lineterminator="\n")
        quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        plain.writerow((*COLUMNS, *extra_columns))
        for name, *numbers in rows:
            # A spreadsheet set to another separator would start a new cell inside a bare id.
            writer = quoting if _OTHER_SEPARATORS.search(name) else plain
            writer.writerow((f"'{name}" if _ESCAPED.match(name) else name, *numbers))


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(_MAX_LINE_LENGTH + 1):
        if len(line) > _MAX_LINE_LENGTH:
            raise ValueError(f"a line is longer than {_MAX_LINE_LENGTH:,} characters")
        yield line


def _read_blocks(lines: Iterator[str]) -> BlockList:
    header, header_line = _find_header(lines)
    blocks = BlockList()
    line = header_line + 1
    try:
        for text in lines:
            # A quote in a comment mustn't swallow later rows.
            source = [text] if text.lstrip().startswith("#") else itertools.chain([text], lines)
            cells, line_count = _split_row(source, header.separator)
            if _is_comment(cells, header):
                blocks.comment_lines.append(line)
            elif not blocks.lines and not (later := Header.parse(text)).missing:
                header = later  # The first was a comment that describes the columns.
                header.check()
            elif any(cells):
                _add_row(blocks, _Row(header, cells), line)
            line += line_count
    except UnicodeDecodeError:
        raise
    except csv.Error:
        raise ValueError(f"line {line}: a quote isn't closed at the end of its cell") from None
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from None
    if blocks.comment_lines and not blocks.lines:
        raise ValueError("every row starts with #, a comment. Write an id such as #1 as '#1.")
    return blocks


def _split_row(lines: Iterable[str], separator: str) -> tuple[list[str], int]:
    """The first row's cells, and how many lines it takes."""
    first, again = itertools.tee(lines)
    reader = csv.reader(first, delimiter=separator, skipinitialspace=True)
    cells = next(reader)
    if reader.line_num > 1:  # Only a strict reader notices that a stray quote has swallowed rows.
        next(csv.reader(again, reader.dialect, strict=True))
    return [cell.strip() for cell in cells], reader.line_num


def _is_comment(cells: list[str], header: Header) -> bool:
    place = header.places["id"]
    return any(map(_COMMENT.match, cells[:1] + cells[place : place + 1]))


class _Row:
    def __init__(self, header: Header, cells: list[str]) -> None:
        width = len(header.titles)
        if any(cells[width:]):
            raise ValueError(f"it has {len(cells)} cells, but the header has {width}")
        self._header = header
        self._cells = cells + [""] * (width - len(cells))

    def name(self) -> str:
        name = self._text("id")
        return name.removeprefix("'") if _ESCAPED.match(name) else name

    def lifetime(self) -> Lifetime:
        lower, upper, size = self._number("lower"), self._number("upper"), self._number("size")
        if self._header.is_inclusive():
            if upper < lower:
                raise ValueError(f"end ({upper}) is before {self._title('lower')} ({lower})")
            upper += 1
        return checked_lifetime(lower, upper, size)

    def optional(self, column: str, least: int) -> int | None:
        place = self._header.places.get(column)
        if place is None or not self._cells[place]:
            return None
        number = integer(self._number(column), column)
        if number < least:
            raise ValueError(f"{column} must be empty or at least {least}, not {number}")
        return number

    def unused_columns(self) -> list[str]:
        filled = [place for place in self._header.unused if self._cells[place]]
        for place in filled:
            self._header.check_unused(place)
        return [self._header.titles[place] for place in filled]

    def _title(self, column: str) -> str:
        return self._header.titles[self._header.places[column]]

    def _text(self, column: str) -> str:
        if text := self._cells[self._header.places[column]]:
            return text
        raise ValueError(f"{self._title(column)} is empty")

    def _number(self, column: str) -> int:
        text = self._text(column)
        if self._header.is_hexadecimal(column):
            if not _HEXADECIMAL.fullmatch(text) and not _HEXADECIMAL.fullmatch(f"0x{text}"):
                raise ValueError(f"{self._title(column)} is {reprlib.repr(text)}, not hexadecimal")
            return int(text, 16)
        if len(text) < 20 and text.isdecimal():
            return int(text)
        return _number(text, self._title(column), self._header.separator)


def _add_row(blocks: BlockList, row: _Row, line: int) -> None:
    name, lifetime, earlier = row.name(), row.lifetime(), blocks.lifetimes
    if name in earlier:
        raise ValueError(f"the id {reprlib.repr(name)} was used before")
    if name.lower() in _TOTALS and _adds_up(lifetime, blocks):
        raise ValueError("it holds the totals of the rows above. Remove it.")
    if len(earlier) == MAX_BLOCKS:
        raise ValueError(f"a plan takes at most {MAX_BLOCKS:,} blocks")
    earlier[name] = lifetime
    blocks.lines.append(line)
    blocks.alignments.append(row.optional("alignment", least=1))
    blocks.fixed_offsets.append(row.optional("offset", least=0))
    blocks.unused_columns.update(row.unused_columns())


def _adds_up(total: Lifetime, blocks: BlockList) -> bool:
    """By lower and size alone, since an inclusive end was changed on the way."""
    if len(blocks.lifetimes) < 2:
        return False
    lowers, _, sizes = map(sum, zip(*blocks.lifetimes.values(), strict=True))
    # A spreadsheet's sum also counts the rows that are commented out.
    compare = operator.ge if blocks.comment_lines else operator.eq
    return bool(compare(total[0], lowers) and compare(total[2], sizes))


def _find_header(lines: Iterator[str]) -> tuple[Header, int]:
    """Also returns its line. Title lines above it are skipped."""
    missing = list(COLUMNS)
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), start=1):
        header = Header.parse(line)
        if not header.missing:
            try:
                header.check()
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
            return header, number
        missing = min(missing, header.missing, key=len)
    advice = ". Give it in bytes" if missing == ["size"] else ""
    raise ValueError(
        f"found no header with the columns {', '.join(COLUMNS)}"
        + (f": {missing[0]} is missing{advice}" if len(missing) == 1 else "")
    )


def _number(text: str, column: str, separator: str) -> int:
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if match := _WHOLE_NUMBER.fullmatch(text):
        digits, mark = match["digits"], match["mark"]
        if not mark:
            return int(digits)
        # Where commas separate the cells, the decimal mark is a point.
        could_be_decimal = mark in ".," and mark != separator and text.count(mark) == 1
        if match["zeros"] or not could_be_decimal:
            return int(digits.replace(mark, ""))
    if _SCIENTIFIC.fullmatch(text):
        number = decimal.Decimal(text.replace(",", "."))
        # A spreadsheet's 1.05E+06 has lost its last digits.
        if number == int(number) and len(number.as_tuple().digits) > number.adjusted():
            return int(number)
    raise ValueError(
        f"{column} is {reprlib.repr(text)}, which is not clearly a whole number. "
        "Write it in plain digits, with no unit, exponent or thousands separator."
    )
