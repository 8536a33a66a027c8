"""How each kind of cost writes its exponents, `bias_j - scale * C_ij`, in base 2.

The kernels go through the rows group by group, and through a group four rows at a time: a panel.
A cost that the batch shares has one problem.
Columns come in tiles, one vector wide. Each kind has three compiled methods:

`open(problem, rows, work)` lists in `work.tiles` the tiles that matter to a group. It returns
their count, and the size of the terms that cancel in an exponent, which sets the rounding error.

`fill(problem, four, count, work)` writes the listed tiles side by side into `work.panel`, less
`work.offset` in each row, and each row's largest entry into `work.top`.

`fetch(problem, row, at, like)` starts to read a tile that `fill` will want, if it is in memory.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload_method

from gpuot.backends.costs import Array
from gpuot.backends.numba.simd import (
    Vector,
    above,
    aligned,
    exp2,
    full,
    lanes,
    largest,
    load,
    load_part,
    log2,
    maximum,
    minimum,
    padded,
    prefetch,
    sqrt,
    store,
    total,
)
from gpuot.backends.protocol import Precision
from gpuot.jit import OPTIONS, helper

PANEL_ROWS = 4
CUTOFFS = -30.0, -60.0  # for float32 and float64
type Vectors = tuple[Vector, Vector, Vector, Vector]
type Four = tuple[int, int, int, int]


class Work(NamedTuple):
    """One thread's scratch memory."""

    panel: Array
    tiles: Array
    top: Array
    offset: Array
    weight: Array
    points: Array  # the panel's own points
    # The rest is for `Quadratic`.
    frame: Array  # for each listed tile: its tilts, then its levels
    box: Array  # the centre, the half widths and the anchor `z`
    anchor_bias: Array
    levels: Array

    @classmethod
    def allocate(cls, columns: int, axes: int, framed: bool, precision: Precision) -> "Work":
        """Room for one panel."""
        width = padded(1, precision)
        tiles = -(-columns // width)
        return cls(
            aligned((PANEL_ROWS, tiles * width), precision),
            np.arange(tiles),
            np.zeros(PANEL_ROWS),
            np.zeros(PANEL_ROWS),
            np.zeros(PANEL_ROWS),
            np.empty((axes, PANEL_ROWS), precision),
            aligned((tiles * framed, axes + 1, width), precision),
            np.empty((3, axes)),
            np.empty(1),
            aligned((tiles * width * framed,), np.float64),
        )


@helper
def negligible(like: Array) -> float:
    """The exponent, relative to its row's largest, below which an entry counts as zero."""
    return CUTOFFS[0] if like.itemsize == 4 else CUTOFFS[1]


@helper
def _emit(panel: Array, at: int, values: Vectors, tops: Vectors) -> Vectors:
    return (
        maximum(store(panel, (0, at), values[0]), tops[0]),
        maximum(store(panel, (1, at), values[1]), tops[1]),
        maximum(store(panel, (2, at), values[2]), tops[2]),
        maximum(store(panel, (3, at), values[3]), tops[3]),
    )


@helper
def _close(top: Array, tops: Vectors) -> None:
    for row in range(PANEL_ROWS):
        top[row] = largest(tops[row])


class StoredRows(NamedTuple):
    """A matrix read along its rows."""

    matrix: Array
    bias: Array
    scale: float
    magnitude: Array

    def open(self, problem: int, rows: Array, work: Work) -> tuple[int, float]:
        return len(work.tiles), self.magnitude[problem]

    def fetch(self, problem: int, row: int, at: int, like: Array) -> None:
        prefetch(self.matrix, (min(problem, len(self.matrix) - 1), row, at), like)

    def fill(self, problem: int, four: Four, count: int, work: Work) -> None:
        matrix, like = self.matrix[min(problem, len(self.matrix) - 1)], work.panel
        width, columns = lanes(like), matrix.shape[1]
        whole = columns - columns % width
        scale = full(self.scale, load(self.bias, (0, 0), like))  # float64 if either side is
        low = full(-math.inf, like)
        tops = low, low, low, low
        for at in range(0, whole, width):
            bias = load(self.bias, (problem, at), like)
            values = (
                bias - scale * load(matrix, (four[0], at), like),
                bias - scale * load(matrix, (four[1], at), like),
                bias - scale * load(matrix, (four[2], at), like),
                bias - scale * load(matrix, (four[3], at), like),
            )
            tops = _emit(work.panel, at, values, tops)
        _close(work.top, tops)
        if whole < columns:
            bias = load(self.bias, (problem, whole), like)
            for row in range(PANEL_ROWS):
                cost = load_part(matrix, (four[row], whole), like, columns - whole)
                value = store(work.panel, (row, whole), bias - scale * cost)
                work.top[row] = max(work.top[row], largest(value))


class StoredColumns(NamedTuple):
    """A matrix read down its columns, with no transposed copy."""

    matrix: Array
    bias: Array
    scale: float
    magnitude: Array

    def open(self, problem: int, rows: Array, work: Work) -> tuple[int, float]:
        return len(work.tiles), self.magnitude[problem]

    def fetch(self, problem: int, row: int, at: int, like: Array) -> None:
        pass

    def fill(self, problem: int, four: Four, count: int, work: Work) -> None:
        matrix = self.matrix[min(problem, len(self.matrix) - 1)]
        for at in range(len(matrix)):
            for row in range(PANEL_ROWS):
                work.panel[row, at] = self.bias[problem, at] - self.scale * matrix[at, four[row]]
        for row in range(PANEL_ROWS):
            work.panel[row, len(matrix) :] = -math.inf
            top = full(-math.inf, work.panel)
            for at in range(0, work.panel.shape[1], lanes(work.panel)):
                top = maximum(load(work.panel, (row, at), top), top)
            work.top[row] = largest(top)


class Distance(NamedTuple):
    """Any power of a distance, from differences."""

    x: Array
    y: Array  # (problems, tiles, axes, lanes)
    bias: Array
    scale: float
    norm: int
    exponent: float  # of the sum over the axes
    magnitude: Array

    def open(self, problem: int, rows: Array, work: Work) -> tuple[int, float]:
        return len(work.tiles), self.magnitude[problem]

    def fetch(self, problem: int, row: int, at: int, like: Array) -> None:
        pass

    def fill(self, problem: int, four: Four, count: int, work: Work) -> None:
        x, y = self.x[min(problem, len(self.x) - 1)], self.y[min(problem, len(self.y) - 1)]
        points, like, scale, exponent = work.points, work.panel, self.scale, self.exponent
        for axis in range(len(points)):
            for row in range(PANEL_ROWS):
                points[axis, row] = x[four[row], axis]
        low = full(-math.inf, like)
        tops = low, low, low, low
        for tile in range(count):
            s0 = s1 = s2 = s3 = full(0.0, like)
            for axis in range(len(points)):
                column = load(y, (tile, axis, 0), like)
                d0, d1 = column - points[axis, 0], column - points[axis, 1]
                d2, d3 = column - points[axis, 2], column - points[axis, 3]
                if self.norm == 2:
                    s0, s1, s2, s3 = s0 + d0 * d0, s1 + d1 * d1, s2 + d2 * d2, s3 + d3 * d3
                else:
                    s0, s1, s2, s3 = s0 + abs(d0), s1 + abs(d1), s2 + abs(d2), s3 + abs(d3)
            if exponent == 0.5:
                s0, s1, s2, s3 = sqrt(s0), sqrt(s1), sqrt(s2), sqrt(s3)
            elif exponent != 1:
                s0, s1 = _power(s0, exponent, like), _power(s1, exponent, like)
                s2, s3 = _power(s2, exponent, like), _power(s3, exponent, like)
            at = tile * lanes(like)
            bias = load(self.bias, (problem, at), like)
            values = bias - scale * s0, bias - scale * s1, bias - scale * s2, bias - scale * s3
            tops = _emit(work.panel, at, values, tops)
        _close(work.top, tops)


@helper
def _power(base: Vector, exponent: float, like: Array) -> Vector:
    limit = 120.0 if like.itemsize == 4 else 1000.0
    return above(base, 2.0**-limit, exp2(minimum(exponent * log2(base), limit), -limit))


class Quadratic(NamedTuple):
    """The squared Euclidean distance, in a frame of each group's own.

    With `c` the centre of the group and `z` the best column there, the exponent of (x, y) is

        exponent(x, z)  +  [exponent(c, y) - exponent(c, z)]  +  2 scale (y - z) . (x - c)

    The offset and the level in brackets are worked out in float64. What is left is small for every
    pair that matters, so float32 holds it even at a small `eps` or far from the origin. The last
    term is bounded over the group's box, which proves most tiles negligible.
    """

    x: Array
    y: Array  # (problems, tiles, axes, lanes)
    bias: Array
    scale: float

    def fetch(self, problem: int, row: int, at: int, like: Array) -> None:
        pass

    def open(self, problem: int, rows: Array, work: Work) -> tuple[int, float]:
        x, y = self.x[min(problem, len(self.x) - 1)], self.y[min(problem, len(self.y) - 1)]
        centre, radius, anchor = work.box[0], work.box[1], work.box[2]
        like, width = work.panel, lanes(work.panel)
        if not len(rows):
            return 0, 0.0
        _bound(x, rows, centre, radius)

        best, best_at = -math.inf, 0
        for tile in range(len(y)):
            squares = full(0.0, load(work.levels, 0, like))
            for axis in range(len(centre)):
                difference = load(y, (tile, axis, 0), like) - centre[axis]
                squares += difference * difference
            level = load(self.bias, (problem, tile * width), like) - self.scale * squares
            top = largest(store(work.levels, tile * width, level))
            if top > best:
                best, best_at = top, tile * width
        while work.levels[best_at] < best:
            best_at += 1
        for axis in range(len(centre)):
            anchor[axis] = y[best_at // width, axis, best_at % width]
        work.anchor_bias[0] = self.bias[problem, best_at]

        count, magnitude = 0, full(0.0, like)
        for tile in range(len(y)):
            level = load(work.levels, tile * width, like) - best
            level = store(work.frame, (count, len(centre), 0), level)
            reach = full(0.0, like)
            for axis in range(len(centre)):
                tilt = (load(y, (tile, axis, 0), like) - anchor[axis]) * (2 * self.scale)
                reach += abs(store(work.frame, (count, axis, 0), tilt)) * radius[axis]
            highest = level + reach * (1 + 1e-6)
            if largest(highest) > negligible(like):
                magnitude = maximum(above(highest, negligible(like), reach), magnitude)
                work.tiles[count] = tile
                count += 1
        return count, largest(magnitude)

    def fill(self, problem: int, four: Four, count: int, work: Work) -> None:
        x, points, like = self.x[min(problem, len(self.x) - 1)], work.points, work.panel
        for row in range(PANEL_ROWS):
            square = 0.0
            for axis in range(len(points)):
                points[axis, row] = x[four[row], axis] - work.box[0, axis]
                square += (x[four[row], axis] - work.box[2, axis]) ** 2
            work.offset[row] = work.anchor_bias[0] - self.scale * square
        low = full(-math.inf, like)
        tops = low, low, low, low
        for tile in range(count):
            s0 = s1 = s2 = s3 = load(work.frame, (tile, len(points), 0), like)
            for axis in range(len(points)):
                tilt = load(work.frame, (tile, axis, 0), like)
                s0, s1 = s0 + tilt * points[axis, 0], s1 + tilt * points[axis, 1]
                s2, s3 = s2 + tilt * points[axis, 2], s3 + tilt * points[axis, 3]
            tops = _emit(work.panel, tile * lanes(like), (s0, s1, s2, s3), tops)
        _close(work.top, tops)


@helper
def _bound(x: Array, rows: Array, centre: Array, radius: Array) -> None:
    low, high = centre, radius
    low[:] = math.inf
    high[:] = -math.inf
    for row in rows:
        for axis in range(len(low)):
            low[axis] = min(low[axis], x[row, axis])
            high[axis] = max(high[axis], x[row, axis])
    for axis in range(len(low)):
        middle = (low[axis] + high[axis]) / 2
        centre[axis], radius[axis] = middle, max(high[axis] - middle, middle - low[axis])


type Operand = StoredRows | StoredColumns | Distance | Quadratic


def _open(self: Any, problem: int, rows: Array, work: Work) -> Any:
    return self.instance_class.open


def _fill(self: Any, problem: int, four: Four, count: int, work: Work) -> Any:
    return self.instance_class.fill


def _fetch(self: Any, problem: int, row: int, at: int, like: Array) -> Any:
    return self.instance_class.fetch


# Numba calls these with types, and compiles the method that they return.
for _name, _choose in [("open", _open), ("fill", _fill), ("fetch", _fetch)]:
    overload_method(types.BaseNamedTuple, _name, jit_options=OPTIONS, strict=False)(_choose)


@helper
def four_rows(rows: Array, first: int) -> Four:
    """The rows of the panel that starts at `first`. A short last panel repeats its last row."""
    last = len(rows) - 1
    return (
        rows[first],
        rows[min(first + 1, last)],
        rows[min(first + 2, last)],
        rows[min(first + 3, last)],
    )


@helper
def exponentiate(
    cost: Operand, problem: int, rows: Array, first: int, row: int, count: int, work: Work
) -> float:
    """Turn a row of the panel at `first` into `2 ** (exponent - top)`, and return its sum.

    Memory would be idle meanwhile, so it fetches a row of costs that the next panel will read.
    """
    panel, width = work.panel, lanes(work.panel)
    top, floor = full(work.top[row], panel), negligible(panel)
    result, upcoming = 0.0, rows[min(first + row + PANEL_ROWS, len(rows) - 1)]
    for start in range(0, count, 32):  # short float32 sums, added up in float64
        partial = full(0.0, panel)
        for tile in range(start, min(start + 32, count)):
            at = (row, tile * width)
            cost.fetch(problem, upcoming, tile * width, panel)
            partial += store(panel, at, exp2(load(panel, at, panel) - top, floor))
        result += total(partial)
    return result
