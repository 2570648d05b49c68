"""The `id,lower,upper,size` file format, as programs and spreadsheets save it."""

import csv
import decimal
import itertools
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator
from typing import TextIO

from allocator_core.planning.planner import MAX_BLOCKS, Lifetime, checked_lifetime
from allocator_core.system.files import replacing

COLUMNS = ("id", "lower", "upper", "size")
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 100
_MAX_LINE_LENGTH = 100_000

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_OTHER_SEPARATORS = re.compile(r"[;\t|\r]")
# Three digits after a lone point or comma could be decimals or thousands.
_WHOLE_NUMBER = re.compile(
    r"""(?P<digits> [+-]? (?: \d{1,19}
                            | [1-9]\d{0,2} (?P<mark>[.,'\u2019\s]) \d{3} (?:(?P=mark)\d{3}){0,5} ) )
        (?P<zeros> [.,] (?:0{1,2}|0{4,}) )?""",
    re.VERBOSE,
)
_SCIENTIFIC = re.compile(r"[+-]?\d(?:[.,]\d{1,30})?[eE][+-]?\d\d?")
_TOTALS = ("total", "totals", "grand total", "sum")


def read_lifetimes(path: str | os.PathLike[str]) -> dict[str, Lifetime]:
    """Each block's lifetime by id, in the file's order. `ValueError` names a bad line."""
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
            writer.writerow((f"'{name}" if _FORMULA.match(name) else name, *numbers))


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(_MAX_LINE_LENGTH + 1):
        if len(line) > _MAX_LINE_LENGTH:
            raise ValueError(f"a line is longer than {_MAX_LINE_LENGTH:,} characters")
        yield line


def _read_blocks(lines: Iterator[str]) -> dict[str, Lifetime]:
    header_line, separator, header = _find_header(lines)
    places = [header.index(column) for column in COLUMNS]
    blocks: dict[str, Lifetime] = {}
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                if any(cells[len(header) :]):
                    raise ValueError(f"it has {len(cells)} cells, but the header has {len(header)}")
                cells += [""] * (len(header) - len(cells))
                name, lifetime = _block([cells[place] for place in places], separator)
                if name in blocks:
                    raise ValueError(f"the id {reprlib.repr(name)} was used before")
                if name.lower() in _TOTALS and _adds_up(lifetime, blocks.values()):
                    raise ValueError("it holds the totals of the rows above. Remove it.")
                if len(blocks) == MAX_BLOCKS:
                    raise ValueError(f"a plan takes at most {MAX_BLOCKS:,} blocks")
                blocks[name] = lifetime
            line = header_line + reader.line_num + 1
    except UnicodeDecodeError:
        raise
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {line}: {error}") from None
    return blocks


def _adds_up(total: Lifetime, rows: Collection[Lifetime]) -> bool:
    return len(rows) > 1 and total == tuple(map(sum, zip(*rows, strict=True)))


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and column names. Title lines above it are skipped."""
    missing = list(COLUMNS)
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), start=1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            missing = min(missing, [c for c in COLUMNS if c not in names], key=len)
            if not missing:
                if repeated := [column for column in COLUMNS if names.count(column) > 1]:
                    raise ValueError(f"line {number}: two columns are named {repeated[0]}")
                return number, separator, names
    raise ValueError(
        f"found no header with the columns {', '.join(COLUMNS)}"
        + (f": {', '.join(missing)} is missing" if len(missing) == 1 else "")
    )


def _block(cells: list[str], separator: str) -> tuple[str, Lifetime]:
    if not all(cells):
        raise ValueError(f"{COLUMNS[cells.index('')]} is empty")
    name, lower, upper, size = cells
    return name.removeprefix("'") if _FORMULA.match(name) else name, checked_lifetime(
        _number(lower, "lower", separator),
        _number(upper, "upper", separator),
        _number(size, "size", separator),
    )


def _number(text: str, column: str, separator: str) -> int:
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
