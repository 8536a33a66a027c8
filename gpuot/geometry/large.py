"""Squared distances between many points in up to three dimensions, in nearly linear time."""

from dataclasses import replace
from typing import Self

import numpy as np

from gpuot.backends.costs import Array, Groups, Points
from gpuot.backends.protocol import Backend, Precision, Rule, Sweep, folded
from gpuot.geometry.base import Coarse, Geometry
from gpuot.geometry.cloud import CloudGeometry
from gpuot.geometry.midpoints import Choice, Midpoints
from gpuot.geometry.sampled import Cells, SampledShares

LARGE_FROM, MOST_AXES = 25_000, 3  # points on the smaller side
CELLS, POINTS_PER_CELL = 8192, 12
DIRECT_GROUPS, ROWS_PER_GROUP = 16, 256
TOL_SHARE = 0.03  # for each of the transform's two errors, on each marginal
FLOAT32_PASSES = 3e-5  # what rounding may add in the four passes of a sweep
STARVED = 1e-3  # of a column's due: it may have lost all its partners with the dropped nodes
PASSES = 0.9  # what a pair of a node and a point costs, in pairs of a direct sweep


class LargeCloudGeometry(CloudGeometry):
    """It goes through `Midpoints` where that is faster, and otherwise skips tiles."""

    error = 1e-9

    @staticmethod
    def suits(cost: Points) -> bool:
        """Whether a cost is of this kind."""
        problems, n, m = cost.shape
        return (
            cost.quadratic
            and problems == 1
            and cost.x.shape[2] <= MOST_AXES
            and min(n, m) >= LARGE_FROM
        )

    def accurate_to(self, tol: float) -> Self:
        accurate = type(self)(self.cost, self.backend)
        accurate.error = TOL_SHARE * tol
        return accurate

    for_result = accurate_to

    def problem(self, index: int) -> Self:
        return self

    def for_products(self, a: Array, b: Array) -> Geometry:
        return self.prepare(a, b)[0]

    def for_sweeps(self, a: Array, b: Array) -> Geometry:
        prepared = self.prepare(a, b)[0]
        prepared.with_shares = False
        return prepared

    def prepare(self, a: Array, b: Array) -> tuple["_Prepared", Coarse | None]:
        cost, backend = self.cost, self.backend
        rows, columns = (
            Cells.of(side[0], weights[:1], min(CELLS, side.shape[1] // POINTS_PER_CELL), backend)
            for side, weights in ((cost.x, a), (cost.y, b))
        )
        prepared = _Prepared(cost, backend, (rows, columns), (a[:1], b[:1]), self.error)
        return prepared, coarse_of(rows, columns, prepared.cost, backend)


def coarse_of(rows: Cells, columns: Cells, cost: Points, backend: Backend) -> Coarse:
    """The problem between the cells' centres."""
    x, y = rows.centres[None], columns.centres[None]
    bridge = Points(cost.y, x, cost.norm, cost.power, cost.column_groups, rows.runs)
    return Coarse(
        CloudGeometry(Points(x, y, cost.norm, cost.power), backend),
        rows.weights,
        columns.weights,
        CloudGeometry(bridge, backend),
    )


class _Prepared(CloudGeometry):
    with_shares = True

    def __init__(
        self,
        cost: Points,
        backend: Backend,
        cells: tuple[Cells, Cells],
        weights: tuple[Array, Array],
        error: float,
    ) -> None:
        rows, columns = (
            each.merged(max(1, ROWS_PER_GROUP * len(each.chosen) // len(each.groups.order)))
            for each in cells
        )
        super().__init__(replace(cost, row_groups=rows, column_groups=columns), backend)
        self._cells, self._weights, self._error = cells, weights, error
        self._shares = [side / side.sum() / 2 + 0.5 / side.shape[1] for side in weights]
        self._eps = 0.0
        self._grid: Midpoints | None = None
        self._choice: Choice | None = None
        self._transposed: _Prepared | None = None

    @property
    def T(self) -> "_Prepared":
        if self._transposed is None:
            self._transposed = _Prepared(
                self.cost.T, self.backend, self._cells[::-1], self._weights[::-1], self._error
            )
        return self._transposed

    @property
    def groups(self) -> Groups:
        return self._cells[0].merged(self._cells[0].per_group)

    def problem(self, index: int) -> Self:
        return self

    def for_products(self, a: Array, b: Array) -> Geometry:
        return self

    def _worth(self, nodes: int) -> bool:
        _, n, m = self.shape
        return PASSES * nodes * (n + m) < n * m

    def _through_nodes(
        self, h: Array, eps: float, precision: Precision, values: Array | None = None
    ) -> tuple[Choice, Array, Array] | None:
        """The nodes, the softmin and the means, with every row counted by its share."""
        if eps != self._eps:
            self._eps, self._grid, self._choice = (
                eps,
                Midpoints.of(self.cost, self.backend, eps, self._error),
                None,
            )
            if self._grid and self._worth(8 * self._grid.size):
                self._choice = self._grid.whole()
        softmin, log_shares = None, np.log(self._shares[0])
        for _ in range(3 * (len(h) == 1)):
            if self._grid is None:
                break
            choice = self._choice = self._choice or self._grid.choose(h, log_shares, softmin)
            if not self._worth(choice.way.rows.shape[2]):
                self._grid = None
                break
            softmin, means = choice.way.softmin(self.backend, h, eps, precision, values)
            if choice.misses(softmin + eps * log_shares, h, eps) <= self._error:
                return choice, softmin, means
            self._choice = None
        return None

    def average(
        self, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        single = np.float32 if self._error >= FLOAT32_PASSES / 10 else precision
        found = self._through_nodes(h, eps, single, values)
        return found[1:] if found else super().average(h, values, eps, precision)

    def mean_cost(self, h: Array, eps: float) -> tuple[Array, Array]:
        x, y = self.cost.x - self.cost.centre, self.cost.y - self.cost.centre
        found = self._through_nodes(
            h, eps, np.float64, np.concatenate([y, np.square(y).sum(axis=2, keepdims=True)], axis=2)
        )
        if found is None:
            return super().mean_cost(h, eps)
        _, softmin, means = found
        return softmin, (x * (x - 2 * means[:, :, :-1])).sum(axis=2) + means[:, :, -1]

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        backend, (rows, columns) = self.backend, self._cells
        sweep = self._sweep_through_nodes(h, bias, rule, eps, precision)
        if sweep is None:
            few = replace(self.cost, row_groups=rows.merged(-(-len(rows.chosen) // DIRECT_GROUPS)))
            sweep = backend.sweep(few, h, bias, rule, eps, precision)._replace(shares=None)
        if not self.with_shares:
            return sweep
        row = folded(bias, rule, sweep.row_softmin)
        return sweep._replace(
            shares=SampledShares.of(
                rows, columns, self.cost, backend, sweep.row_softmin, row, eps, precision
            )
        )

    def _sweep_through_nodes(
        self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision
    ) -> Sweep | None:
        if (found := self._through_nodes(h, eps, precision)) is None:
            return None
        choice, row_softmin, _ = found
        row = folded(bias, rule, row_softmin)
        column_softmin = choice.way.T.softmin(self.backend, row, eps, precision)[0]
        logs = (h - column_softmin) / eps
        log_mass = float(logs.max() + np.log(np.exp(logs - logs.max()).sum()))
        starved = np.flatnonzero(
            (logs - log_mass < np.log(STARVED * self._shares[1])) & (h > -np.inf)
        )
        if len(starved):
            cost = self.cost
            column_softmin[:, starved] = self.backend.softmin(
                Points(cost.y[:, starved], cost.x, 2, 2.0), row, eps
            )
        error = 2 * (self._error + choice.misses(row - eps * log_mass, h, eps)) + FLOAT32_PASSES * (
            precision is np.float32
        )
        return Sweep(row_softmin, column_softmin, np.full_like(h, error, shape=1))
