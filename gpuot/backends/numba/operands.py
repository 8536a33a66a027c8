"""Lays a cost and a potential out in the form that the kernels read."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array, Dense, Full, Groups, Points
from gpuot.backends.numba.panels import (
    Distance,
    Operand,
    Quadratic,
    StoredColumns,
    StoredRows,
    Work,
)
from gpuot.backends.numba.simd import aligned, padded
from gpuot.backends.protocol import Precision

LOG2_E = math.log2(math.e)
PIECE_ROWS, PIECE_PAIRS = 256, 2**28


@dataclass(frozen=True)
class Layout:
    """An operand, with what it takes to run a kernel on it and to read the result."""

    operand: Operand
    shape: tuple[int, int, int]
    axes: int
    precision: Precision
    order: Array | None  # of the columns, if they were sorted so that tiles can be skipped

    def run(self, kernel: Any, groups: Groups, *arguments: Any) -> None:
        """Call one of the kernels of `rows` on every group of every problem."""
        columns, sizes = self.shape[2], np.diff(groups.starts)
        # A piece of a large group has a tighter box, and ends soon enough for Ctrl-C to be seen.
        usual = max(PIECE_ROWS, PIECE_PAIRS // 64 // columns)
        pieces = int(
            max(len(groups.order) / len(sizes) / usual, sizes.max() * columns / PIECE_PAIRS)
        )
        for piece in range(pieces + 1):
            self._run(kernel, _piece(groups, piece, pieces + 1) if pieces else groups, arguments)

    def _run(self, kernel: Any, groups: Groups, arguments: tuple[Any, ...]) -> None:
        problems, _, columns = self.shape
        framed = isinstance(self.operand, Quadratic)

        def task(start: int, stop: int) -> None:
            work = Work.allocate(columns, self.axes, framed, self.precision)
            kernel(start, stop, work, self.operand, groups, *arguments)

        pairs = problems * len(groups.order) * (columns + 200)
        threads.run(task, problems * groups.size, pairs * (1 + self.axes / 16))

    def by_tile(self, array: Array, fill: float, dtype: Any) -> Array:
        """An array whose last axis runs over the columns, sorted and padded as they are."""
        return pad(
            array if self.order is None else array[..., self.order], fill, dtype, self.precision
        )

    def by_column(self, array: Array) -> Array:
        """The inverse of `by_tile`."""
        array = array[..., : self.shape[2]]
        if self.order is None:
            return array
        restored = np.empty_like(array)
        restored[..., self.order] = array
        return restored


def _piece(groups: Groups, piece: int, pieces: int) -> Groups:
    """The same share of every group. It may leave some empty."""
    sizes = np.diff(groups.starts)
    first, last = (groups.starts[:-1] + sizes * at // pieces for at in (piece, piece + 1))
    order = np.concatenate(
        [groups.order[start:stop] for start, stop in zip(first, last, strict=True)]
    )
    return Groups(order, np.append(0, np.cumsum(last - first)))


def pad(array: Array, fill: Any, dtype: Any, precision: Precision) -> Array:
    """An aligned copy whose last axis is whole tiles."""
    *leading, size = array.shape
    result = aligned((*leading, padded(size, precision)), dtype)
    with np.errstate(over="ignore"):
        result[..., :size] = array
    result[..., size:] = fill
    return result


def _tiled(points: Array, dtype: Any, precision: Precision) -> Array:
    problems, _, axes = points.shape
    by_axis = pad(points.swapaxes(1, 2), points[:, -1, :, None], dtype, precision)
    tiles = by_axis.reshape(problems, axes, -1, padded(1, precision)).swapaxes(1, 2)
    return pad(tiles, 0, dtype, precision)


def _spread(bias: Array, precision: Precision) -> Array:
    """The size of the bias, if the kernel rounds it."""
    if precision is np.float64:
        return np.zeros(len(bias))
    return np.asarray(-np.min(bias, axis=1, where=bias > -np.inf, initial=0.0))


def _stored(cost: Dense, bias: Array, scale: float, precision: Precision) -> Operand:
    matrix = cost.matrix.view()
    matrix.flags.writeable = False  # one compiled variant serves both kinds of array
    kind = StoredColumns if cost.transposed else StoredRows
    wider = np.result_type(matrix, precision)
    return kind(matrix, pad(bias, -np.inf, wider, precision), scale, _spread(bias, precision))


def _distance(cost: Points, bias: Array, scale: float, precision: Precision) -> Operand:
    x, y, magnitude = cost.x, cost.y, _spread(bias, precision)
    if precision is np.float32:
        x, y = ((side - cost.centre) / cost.diameter for side in (x, y))
        scale *= cost.diameter**cost.power
        magnitude += scale * cost.float32_sensitivity
    tiles, bias = _tiled(y, precision, precision), pad(bias, -np.inf, precision, precision)
    exponent = cost.power / cost.norm
    return Distance(
        np.array(x, order="C"), tiles, bias, float(scale), cost.norm, exponent, magnitude
    )


def lay_out(
    cost: Full, bias: Array, scale: float, precision: Precision, framed: bool = True
) -> Layout:
    """The layout for the exponents `bias - scale * cost`. In float32 no bias may be positive."""
    shape = (len(bias), *cost.shape[1:])
    if isinstance(cost, Dense):
        return Layout(_stored(cost, bias, scale, precision), shape, 0, precision, None)
    axes = cost.x.shape[2]
    if not (cost.quadratic and framed):
        return Layout(_distance(cost, bias, scale, precision), shape, axes, precision, None)
    y, order = cost.y, None
    if cost.column_groups is not None:
        order = cost.column_groups.order
        y, bias = y.take(order, axis=1), bias.take(order, axis=1)
    tiles, bias = _tiled(y, np.float64, precision), pad(bias, -np.inf, np.float64, precision)
    operand = Quadratic(np.ascontiguousarray(cost.x), tiles, bias, scale)
    return Layout(operand, shape, axes, precision, order)
