"""The kinds of cost that a backend's kernels can reduce over. Plain data, with a batch axis."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# NumPy's functions dispatch to CuPy, so the same code serves both kinds of array.
type DeviceArray = Any  # CuPy ships no types
type Array = NDArray[Any] | DeviceArray


class Groups(NamedTuple):
    """A partition into groups of neighbours: group `k` is `order[starts[k]:starts[k + 1]]`."""

    order: Array
    starts: Array

    @classmethod
    def runs(cls, indices: Array, length: int) -> Self:
        """Consecutive runs of `indices`, for when nothing is known about who is near whom."""
        return cls(indices, np.append(np.arange(0, len(indices), length), len(indices)))

    @property
    def size(self) -> int:
        """The number of groups."""
        return len(self.starts) - 1

    @property
    def single(self) -> bool:
        """Whether every point is its own group."""
        return self.size == len(self.order)

    @property
    def ordered_labels(self) -> Array:
        """The group of each entry of `order`."""
        places = np.arange(len(self.order), like=self.order)
        return np.searchsorted(self.starts, places, side="right") - 1

    @property
    def labels(self) -> Array:
        """The group of each point."""
        labels = np.empty_like(self.order)
        labels[self.order] = self.ordered_labels
        return labels

    def sums(self, values: Array) -> Array:
        """Add up the last axis of a 2-D array by group, to within rounding of the whole's sum."""
        ordered = values.take(self.order, axis=1)
        if self.single:
            return ordered
        sums = np.cumsum(ordered, axis=1)[:, self.starts[1:] - 1]
        return np.concatenate([sums[:, :1], sums[:, 1:] - sums[:, :-1]], axis=1)


class Compressed(NamedTuple):
    """Compressed sparse rows."""

    starts: Array
    columns: Array
    values: Array


@dataclass(frozen=True)
class Dense:
    """`matrix[problem, i, j]`, or `matrix[problem, j, i]` if transposed. C-contiguous."""

    matrix: Array
    transposed: bool = False
    row_groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """Problems, rows and columns."""
        problems, n, m = self.matrix.shape
        return (problems, m, n) if self.transposed else (problems, n, m)

    @property
    def T(self) -> "Dense":
        """The same cost with its two sides swapped."""
        return Dense(self.matrix, not self.transposed)

    def problems(self, chosen: slice) -> Self:
        """A part of the batch. A cost shared by the whole batch stays as it is."""
        return self if len(self.matrix) == 1 else replace(self, matrix=self.matrix[chosen])


@dataclass(frozen=True)
class Points:
    """`|x[problem, i] - y[problem, j]| ** power` in the 1-norm or the 2-norm. Float64."""

    x: Array
    y: Array
    norm: int
    power: float
    row_groups: Groups | None = None
    column_groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """Problems, rows and columns."""
        return len(self.x), self.x.shape[1], self.y.shape[1]

    @cached_property
    def T(self) -> "Points":
        """The same cost with its two sides swapped."""
        return Points(self.y, self.x, self.norm, self.power, self.column_groups, self.row_groups)

    @property
    def quadratic(self) -> bool:
        """Whether this is the squared Euclidean distance."""
        return self.norm == 2 and self.power == 2

    @cached_property
    def centre(self) -> Array:
        """The mean of each problem's columns."""
        return self.y.mean(axis=1, keepdims=True)

    @cached_property
    def diameter(self) -> float:
        """Of a ball about `centre` that holds every point. Never zero."""
        offsets = (side - self.centre for side in (self.x, self.y))
        return (
            2 * max(float(np.linalg.norm(side, self.norm, axis=2).max()) for side in offsets) or 1.0
        )

    @property
    def float32_sensitivity(self) -> float:
        """How far rounding the points of a unit ball moves a cost, in float32's rounding errors."""
        return max(self.power / 2, 2.0 ** (24 - 25 * self.power))  # a slope, or below one a root

    def problems(self, chosen: slice) -> Self:
        """A part of the batch. A cost shared by the whole batch stays as it is."""
        return self if len(self.x) == 1 else replace(self, x=self.x[chosen], y=self.y[chosen])


@dataclass(frozen=True)
class Sparse:
    """One cost whose absent pairs are forbidden, stored both by row and by column."""

    by_row: Compressed
    by_column: Compressed

    @property
    def shape(self) -> tuple[int, int, int]:
        """Problems, rows and columns."""
        return 1, len(self.by_row.starts) - 1, len(self.by_column.starts) - 1

    @property
    def T(self) -> "Sparse":
        """The same cost with its two sides swapped."""
        return Sparse(self.by_column, self.by_row)


type Full = Dense | Points
type Cost = Dense | Points | Sparse
