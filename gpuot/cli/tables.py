"""Reads a table of points as people save them. What could be read in two ways is refused."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.cli.rows import MISSING, NUMBER, SAMPLED_ROWS, Hints, Row, marks_in, read_rows

MOST_BYTES = 2**27
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
ID_NAME = re.compile(
    r"|#|no\.?|nr|id|idx|index|row|key|name|sample|cell|unnamed: 0|.*[ _.-]id|id[ _.-].*"
)
LABEL_NAME = re.compile(r"(.*[ _.-])?(labels?|class|cluster|category|type|group|target)")
AXIS_NAME = re.compile(r"[xyzt]\d*|time|position")


class Table(NamedTuple):
    """`names` are those of the coordinates, if the file has a header."""

    points: Array
    names: list[str] | None
    weights: Array | None = None
    labels: list[str] | None = None
    ids: list[str] | None = None


def read_table(path: Path, hints: Hints, check_size: Callable[[int], None]) -> Table:
    """`check_size` gets a count that the points are about sure to reach, before the slow part."""
    from charset_normalizer import from_bytes

    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"it is over the limit of {MOST_BYTES // 2**20} MiB for a table: use .npy")
    decoded = from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise ValueError("it is not an image, a .npy array or a text table: save it as CSV")
    check_size(sum(1 for _ in re.finditer(r"\d[^\r\n]*", text)) - SAMPLED_ROWS)
    return _Columns(*read_rows(text, hints), hints).table()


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
        """Whole numbers at either end may be no coordinate, unless their name says so."""
        if len(axes) < 2 or len(self.body) < 3:
            return
        whole = {at: all(cell.isdigit() for cell in self.text(at)) for at in axes}
        for at in (axes[0], axes[-1]):
            if not whole[at] or (self.names and AXIS_NAME.fullmatch(key(self.names[at]))):
                continue
            counts = at == axes[0] and all(int(y) == int(x) + 1 for x, y in pairwise(self.text(at)))
            wholes = sum(whole.values())
            if counts or (not self.names and wholes <= 2 and wholes < len(axes)):
                raise ValueError(
                    f"column {at + 1} could be ids, labels or a coordinate: list the coordinates "
                    "with --columns, as in --columns "
                    f"{','.join(str(k + 1) for k in axes if k != at)}"
                )

    def numbers(self, columns: list[int]) -> Array:
        cells = [cell for at in columns for cell in self.text(at)]
        for place, cell in enumerate(cells):
            if not NUMBER.fullmatch(cell) or marks_in(cell) > 1:
                column, row = divmod(place, len(self.body))
                cause = (
                    "is missing" if MISSING.fullmatch(cell) else f"is {cell[:40]!r}, not a number"
                )
                cause += " without thousands separators" * bool(NUMBER.fullmatch(cell))
                raise ValueError(
                    f"the value on line {self.body[row].line}, column {columns[column] + 1}, "
                    f"{cause}"
                )
        commas = [cell for cell in cells if "," in cell]
        point = next((cell for cell in cells if "." in cell), None)
        foreign = {",": point, ".": commas and commas[0], None: commas and point}
        if wrong := foreign[self.hints.decimal]:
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
