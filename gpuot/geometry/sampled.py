"""The shares for a Newton step, from a few thousand points that stand for many."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuot.backends.costs import Array, Groups, Points
from gpuot.backends.protocol import Backend, DenseShares, Precision, Rule
from gpuot.geometry.partition import Partition

MOST_GROUPS, FEWEST_PER_GROUP = 340, 4


@dataclass(frozen=True)
class Cells:
    """One side's points in small cells, with neighbouring cells adjacent."""

    groups: Groups
    chosen: Array  # a point of each cell
    points: Array  # their positions
    centres: Array
    weights: Array  # (1, cells)

    @classmethod
    def of(cls, points: Array, weights: Array, count: int, backend: Backend) -> Self:
        """For (n, d) points and (1, n) weights."""
        cells = Partition(
            points, weights, backend.partition(points, weights[0], min(count, len(points)))
        )
        chosen = cells.medoids()
        return cls(cells.groups, chosen, points[chosen], cells.centres, cells.weights)

    def coarsened(self, count: int, backend: Backend) -> "Cells":
        """The same points in fewer cells."""
        unions = Cells.of(self.centres, self.weights, count, backend)
        labels = unions.groups.labels[self.groups.ordered_labels]
        order = np.argsort(labels, kind="stable")
        starts = np.searchsorted(labels[order], np.arange(unions.groups.size + 1, like=labels))
        return replace(
            unions,
            groups=Groups(self.groups.order[order], starts),
            chosen=self.chosen[unions.chosen],
            points=self.points[unions.chosen],
        )

    @property
    def per_group(self) -> int:
        """The cells in each of a Newton step's groups."""
        return max(FEWEST_PER_GROUP, len(self.chosen) // MOST_GROUPS)

    def merged(self, count: int) -> Groups:
        """The points, with so many cells to a group."""
        return Groups(
            self.groups.order,
            np.concatenate([self.groups.starts[:-1:count], self.groups.starts[-1:]]),
        )

    @property
    def runs(self) -> Groups:
        """The cells, in those groups."""
        cells = np.arange(len(self.chosen) + 1, like=self.chosen)
        return Groups(cells[:-1], np.concatenate([cells[: -1 : self.per_group], cells[-1:]]))


@dataclass(frozen=True)
class SampledShares:
    """Every column has the shares of its cell's chosen point. That only shapes a step."""

    of_cells: DenseShares
    columns: Groups

    @classmethod
    def of(
        cls,
        rows: Cells,
        columns: Cells,
        like: Points,
        backend: Backend,
        row_softmin: Array,
        row: Array,
        eps: float,
        precision: Precision,
    ) -> Self | None:
        """`row` is the folded row potential."""
        logs = (row - row_softmin) / eps
        sent = np.exp(logs - logs.max())
        cost = Points(
            rows.points[None], columns.points[None], like.norm, like.power, rows.runs, columns.runs
        )
        row = row_softmin[:, rows.chosen] + eps * np.log(np.maximum(rows.groups.sums(sent), 0.0))
        # The sample's own column softmin makes a potential under which no column is starved.
        column = backend.softmin(cost.T, row, eps, precision)
        shares = backend.sweep(cost, column, row, Rule(slope=0.0), eps, precision).shares
        return None if shares is None else cls(shares, columns.groups)

    def collect(self, by_column: Array) -> Array:
        return self.of_cells.collect(self.columns.sums(by_column))

    def spread(self, by_group: Array) -> Array:
        return self.of_cells.spread(by_group)[:, self.columns.labels]

    def links(self, weights: Array) -> Array:
        return self.of_cells.links(np.maximum(self.columns.sums(weights), 0.0))
