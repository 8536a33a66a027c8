"""Finds the separator, the header and the rows of data in the text of a table."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

SAMPLED_ROWS = 300
SEPARATORS = "\t", ";", "|", ",", " "
NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?(?<![.,]{2})(?<!,)")
MISSING = re.compile(r"|[+-]?(nan|inf(inity)?)|n/?a|null|none|#n/a", re.IGNORECASE)
NO_PAIR = re.compile(r"[+-]?\d+(,0\d+)?|-0,\d+")  # as two whole numbers are never written


class Row(NamedTuple):
    """Its line in the file, and its cells without the empty ones at the end."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class Hints:
    """What the user has said of the tables. Columns are names, or numbers from 1."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    columns: str | None = None
    weights: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be . or , but it is {self.decimal!r}")


def read_rows(text: str, hints: Hints) -> tuple[list[str] | None, list[Row], int, list[int]]:
    """The names, the rows of data, their width, and the columns that hold numbers."""
    rows = _rows(text, _separator(text, hints))
    if not rows:
        raise ValueError("it is empty")
    width, numeric = _layout(rows[-SAMPLED_ROWS:])
    if not numeric:
        raise ValueError("it has no column of numbers")
    names, body = _split(rows, width, numeric, hints.header)
    for row in body:
        if len(row.cells) > width or len(row.cells) <= numeric[-1]:
            raise ValueError(f"line {row.line} has {len(row.cells)} values, but most have {width}")
    return names, body, width, numeric


def _rows(text: str, separator: str, most: int | None = None) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows = []
    for cells in islice(reader, most):
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(reader.line_num, cells))
    return rows


def _separator(text: str, hints: Hints) -> str:
    """The one under which most digits end up in numbers."""
    if hints.separator is not None:
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(hints.separator, hints.separator)
        if len(separator) != 1:
            raise ValueError(
                f"--separator must be one character, 'tab' or 'space', not {separator!r}"
            )
        return separator
    samples = {
        each: _rows(text, each, SAMPLED_ROWS) for each in SEPARATORS if each != hints.decimal
    }

    def score(separator: str) -> tuple[int, bool]:
        rows = samples[separator][len(samples[separator]) // 2 :]  # below any title
        splits = _layout(rows)[0] > 1
        # "1.5,2.5" looks like one number with thousands separators, if nothing else separates.
        cells = (cell for row in rows for cell in row.cells if splits or marks_in(cell) < 2)
        return sum(map(str.isdigit, "".join(filter(NUMBER.fullmatch, cells)))), splits

    best = max(samples, key=score)
    one_column = best == "," and hints.decimal is None and _decimal_commas(samples[best])
    return ";" if one_column else best


def marks_in(cell: str) -> int:
    """How many decimal marks or thousands separators it has."""
    return cell.count(",") + cell.count(".")


def _decimal_commas(rows: list[Row]) -> bool:
    """Whether rows such as `1,5` are one number each. Two names above them say no."""
    pairs = [bool(re.fullmatch(r"[+-]?\d+,\d+", ",".join(row.cells))) for row in rows]
    if not any(pairs):
        return False
    first = pairs.index(True)
    if any(len(rows[at].cells) > 1 and not pairs[at] for at in range(first, len(rows))):
        return False
    if first and len(rows[first - 1].cells) == 2:
        return False
    if any(NO_PAIR.fullmatch(",".join(row.cells)) for row in rows):
        return True
    raise ValueError(
        f"{','.join(rows[first].cells)!r} is either two whole numbers or one with a decimal "
        "comma: set --separator , or --decimal ,"
    )


def _layout(rows: list[Row]) -> tuple[int, list[int]]:
    """The width of the rows that hold numbers, and the columns in which most cells are numbers."""
    marks = [[bool(NUMBER.fullmatch(cell)) for cell in row.cells] for row in rows]
    marks = [each for each in marks if any(each)]
    if not marks:
        return 0, []
    counts = Counter(at for each in marks for at, mark in enumerate(each) if mark)
    numeric = sorted(at for at, count in counts.items() if 2 * count >= len(marks))
    width = Counter(map(len, reversed(marks))).most_common(1)[0][0]
    # A label may be missing in most rows, which makes those short.
    longer = [len(each) for each in marks if len(each) > width and not any(each[width:])]
    return max([width, *longer]), numeric


def _split(
    rows: list[Row], width: int, numeric: list[int], header: bool | None
) -> tuple[list[str] | None, list[Row]]:
    """The names, and the rows of data. Anything above the names is a title."""

    def numbers(row: Row) -> list[str]:
        return [
            row.cells[at]
            for at in numeric
            if at < len(row.cells) and NUMBER.fullmatch(row.cells[at])
        ]

    def is_names(row: Row) -> bool:
        """A row of missing values has no numbers either."""
        full = not numbers(row) and len(row.cells) >= width
        return full and not all(MISSING.fullmatch(row.cells[at]) for at in numeric if at < width)

    def is_data(at: int) -> bool:
        """A title may hold a number too, but then the names follow it."""
        titled = any(map(is_names, rows[at + 1 : at + 2]))
        return bool(numbers(rows[at])) and len(rows[at].cells) > numeric[-1] and not titled

    start = next(filter(is_data, range(len(rows))), None)
    if start is None:
        raise ValueError("no row has a number in each column of numbers")
    first, later = rows[start], rows[start + 1 : start + SAMPLED_ROWS]
    named = start > 0 and len(rows[start - 1].cells) >= width - 1 and header is not False
    if not named and later and header is not False:
        # Names may be numbers, as years and pandas's defaults are.
        found = numbers(first)
        rising = (
            len(found) > 1
            and all(map(str.isdigit, found))
            and all(int(x) < int(y) for x, y in pairwise(found))
        )
        odd = rising and not any(all(map(str.isdigit, numbers(row))) for row in later)
        if header or (rising and not first.cells[0]):
            start, named = start + 1, True
        elif odd:
            raise ValueError(
                f"line {first.line} could be names or a point: set --header or --no-header"
            )
    if not named:
        return None, rows[start:]
    names = rows[start - 1].cells
    if len(names) > width and names[0] == "#":
        names = names[1:]
    names = [names[0].removeprefix("# "), *names[1:]]
    if len(names) < width:
        # R leaves out the name of the row names. Any other short line is a title.
        firsts = [row.cells[0] for row in rows[start:]]
        counted = firsts == [str(k + 1) for k in range(len(firsts))]
        if 0 in numeric and not counted:
            return None, rows[start:]
        names = ["", *names]
    return names[:width], rows[start:]
