"""Reads a table of points as people save them. What could be read in two ways is refused."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array

MOST_BYTES, SAMPLED_ROWS = 2**27, 300
SEPARATORS = "\t", ";", "|", ",", " "
NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?(?<![.,]{2})(?<!,)")
MISSING = re.compile(r"|[+-]?(nan|inf(inity)?)|n/?a|null|none|#n/a", re.IGNORECASE)
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
ID_NAME = re.compile(
    r"|#|no\.?|nr|id|idx|index|row|key|name|sample|cell|unnamed: 0|.*[ _.-]id|id[ _.-].*"
)
LABEL_NAME = re.compile(r"(.*[ _.-])?(labels?|class|cluster|category|type|group|target)")
AXIS_NAME = re.compile(r"[xyzt]\d*|time|position")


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


class Table(NamedTuple):
    """`names` are those of the coordinates, if the file has a header."""

    points: Array
    names: list[str] | None
    weights: Array | None = None
    labels: list[str] | None = None
    ids: list[str] | None = None


def read_table(path: Path, hints: Hints) -> Table:
    """Raises `ValueError` with the cause."""
    from charset_normalizer import from_bytes

    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"it is over the limit of {MOST_BYTES // 2**20} MiB for a table: use .npy")
    decoded = from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise ValueError("it is not an image, a .npy array or a text table: save it as CSV")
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
    return _Columns(names, body, width, numeric, hints).table()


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
        cells = (cell for row in samples[separator] for cell in row.cells)
        plain = (
            cell
            for cell in cells
            if NUMBER.fullmatch(cell)
            and (cell.count(",") + cell.count(".") < 2 or separator in text)
        )
        return sum(sum(map(str.isdigit, cell)) for cell in plain), _layout(samples[separator])[
            0
        ] > 1

    best = max(samples, key=score)
    whole = [row.cells for row in samples[best]]
    if best == "," and hints.decimal is None and whole:
        pairs = [
            len(cells) == 2 and re.fullmatch(r"[+-]?\d+,\d+", ",".join(cells)) for cells in whole
        ]
        first = next((at for at, pair in enumerate(pairs) if pair), len(pairs))
        if first < len(pairs) and all(
            pair or len(cells) == 1
            for pair, cells in zip(pairs[first:], whole[first:], strict=True)
        ):
            if not first:
                raise ValueError(
                    f"{','.join(whole[0])!r} is either two whole numbers or one with a decimal "
                    "comma: set --separator , or --decimal ,"
                )
            return best if len(whole[first - 1]) == 2 else ";"
    return best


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

    start = next(
        at
        for at, row in enumerate(rows)
        if numbers(row)
        and len(row.cells) > numeric[-1]
        and not (
            at + 1 < len(rows) and not numbers(rows[at + 1]) and len(rows[at + 1].cells) >= width
        )
    )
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
        if len(names) == 1 and width == 2 and 0 in numeric:
            return None, rows[start:]
        names = ["", *names]
    return names[:width], rows[start:]


def key(name: str) -> str:
    """Names that differ only in case or in spaces are the same."""
    return " ".join(name.casefold().split())


@dataclass(frozen=True)
class _Columns:
    names: list[str] | None
    body: list[Row]
    width: int
    numeric: list[int]
    hints: Hints

    def table(self) -> Table:
        hints, keys = self.hints, [key(name) for name in self.names or []]
        weights = None if hints.weights is None else self.find(hints.weights)
        ids = [at for at, name in enumerate(keys) if ID_NAME.fullmatch(name)]
        labels = [at for at, name in enumerate(keys) if LABEL_NAME.fullmatch(name)]
        if hints.label is not None and (key(hints.label) in keys or hints.label.isdigit()):
            labels = [at for at in [self.find(hints.label, needed=False)] if at is not None]
        elif hints.label is not None:
            labels = []
        texts = [
            at
            for at in range(self.width)
            if at not in self.numeric and at not in ids + labels and any(self.text(at))
        ]
        if hints.columns is None:
            axes = [
                at
                for at in self.numeric
                if at not in (*ids, *labels, weights)
                and not (keys and LABEL_NAME.fullmatch(keys[at]))
            ]
            self.check_no_stray(axes)
        else:
            axes = [self.find(name) or 0 for name in hints.columns.split(",")]
        if not axes:
            raise ValueError(
                "its only numbers are ids or labels: choose coordinates with --columns"
            )
        # Text that differs in every row names the rows, and other text labels them.
        distinct = [at for at in texts if len(set(self.text(at))) == len(self.body)]
        labels += [] if hints.label else [at for at in texts if at not in distinct] or distinct[-1:]
        numbers = self.numbers(axes if weights is None else [*axes, weights])
        ids += distinct
        return Table(
            numbers[:, : len(axes)],
            self.names and [self.names[at] for at in axes],
            None if weights is None else numbers[:, -1],
            self.text(labels[0]) if labels else None,
            self.text(ids[0]) if ids else None,
        )

    def find(self, name: str, *, needed: bool = True) -> int | None:
        keys = [key(each) for each in self.names or []]
        if key(name) in keys:
            return keys.index(key(name))
        if name.strip().isdigit() and 1 <= int(name) <= self.width:
            return int(name) - 1
        if needed:
            raise ValueError(
                f"it has no column {name!r}, only "
                f"{', '.join(self.names or []) or f'1 to {self.width}'}"
            )
        return None

    def text(self, at: int) -> list[str]:
        return [row.cells[at] if at < len(row.cells) else "" for row in self.body]

    def check_no_stray(self, axes: list[int]) -> None:
        """Whole numbers at either end, with no name that says what they are, may be no coordinate."""
        if len(axes) < 2 or len(self.body) < 3:
            return
        whole = {at: all(cell.isdigit() for cell in self.text(at)) for at in axes}
        for at in (axes[0], axes[-1]):
            if not whole[at] or (self.names and AXIS_NAME.fullmatch(key(self.names[at]))):
                continue
            counts = at == axes[0] and all(int(y) == int(x) + 1 for x, y in pairwise(self.text(at)))
            if counts or (
                not self.names
                and sum(whole.values()) <= 2 < len(axes) + 1 - (sum(whole.values()) == 2)
            ):
                raise ValueError(
                    f"column {at + 1} could be ids, labels or a coordinate: list the coordinates "
                    "with --columns, as in --columns "
                    f"{','.join(str(k + 1) for k in axes if k != at)}"
                )

    def numbers(self, columns: list[int]) -> Array:
        cells = [cell for at in columns for cell in self.text(at)]
        for place, cell in enumerate(cells):
            if not NUMBER.fullmatch(cell) or cell.count(",") + cell.count(".") > 1:
                column, row = divmod(place, len(self.body))
                cause = (
                    "is missing" if MISSING.fullmatch(cell) else f"is {cell[:40]!r}, not a number"
                )
                cause += " without thousands separators" * bool(NUMBER.fullmatch(cell))
                raise ValueError(
                    f"the value on line {self.body[row].line}, column {columns[column] + 1}, "
                    f"{cause}"
                )
        commas, point = (
            [cell for cell in cells if "," in cell],
            next((cell for cell in cells if "." in cell), None),
        )
        wrong = {",": point, ".": commas and commas[0], None: commas and point}.get(
            self.hints.decimal
        )
        if wrong:
            raise ValueError(
                f"it mixes decimal marks, or has thousands separators, as in {wrong!r}"
            )
        if commas and self.hints.decimal is None and all(map(GROUPED.fullmatch, commas)):
            raise ValueError(
                f"the comma in {commas[0]!r} could mark decimals or thousands: set --decimal , or "
                "take the commas out"
            )
        values = np.array([cell.replace(",", ".") for cell in cells] if commas else cells, float)
        return values.reshape(len(columns), -1).T
