"""A power of the distance between two point clouds."""

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gpuot.backends import load_backend
from gpuot.backends.costs import Array, Dense, Groups, Points
from gpuot.backends.protocol import Backend, Precision, Rule, Sweep
from gpuot.geometry.base import Coarse, Entries, Geometry, OnALine, evenly
from gpuot.geometry.dense import PROBED_PROBLEMS, DenseGeometry
from gpuot.geometry.full import FullGeometry
from gpuot.geometry.partition import Partition

SORTED_FROM_POINTS = 2000
MATMUL_FROM_AXES = 96
PRICED_FROM_TABLE = 10  # axes
PAIRED_ENTRIES = 2**16


def power_of(power: float, steps: Array) -> Array:
    """The cost of displacements along a line."""
    return np.square(steps) if power == 2 else np.abs(steps) ** power


class CloudGeometry(FullGeometry[Points]):
    """Costs are worked out as they are needed, so memory is linear in the points."""

    @cached_property
    def T(self) -> "CloudGeometry":
        return CloudGeometry(self.cost.T, self.backend)

    def table(self, rows: Array) -> Array:
        cost = self.cost
        return self.backend.tabulate(
            Points(cost.x[:, rows], cost.y, cost.norm, cost.power), np.float64
        )

    def mean(self, a: Array, b: Array) -> Array:
        if not self.cost.quadratic:
            return super().mean(a, b)
        centre = (self.cost.y * b[:, :, None]).sum(axis=1, keepdims=True)
        from_x, from_y = (
            np.square(side - centre).sum(axis=2) for side in (self.cost.x, self.cost.y)
        )
        return (a * from_x).sum(axis=1) + (b * from_y).sum(axis=1)

    def probe(self, rows: Array, columns: Array) -> Array:
        cost, problems = self.cost, evenly(self.shape[0], PROBED_PROBLEMS)[:, None]
        x, y = map(self.backend.to_host, (cost.x[problems, rows], cost.y[problems, columns]))
        costs = load_backend("numpy").tabulate(Points(x, y, cost.norm, cost.power), np.float64)
        return costs.reshape(-1, len(columns))

    def at(self, rows: Array, columns: Array) -> Array:
        (x, y), cost, costs = self.coordinates(), self.cost, np.empty(len(rows))
        height = max(1, PAIRED_ENTRIES // x.shape[1])
        for start in range(0, len(rows), height):
            part = slice(start, start + height)
            steps = x.take(rows[part], axis=0)
            steps -= y.take(columns[part], axis=0)
            lengths = np.abs(steps, out=steps) if cost.norm == 1 else np.square(steps, out=steps)
            costs[part] = lengths @ np.ones(x.shape[1])
        return costs if cost.power == cost.norm else costs ** (cost.power / cost.norm)

    def tables(self, problems: slice = slice(None)) -> Array:
        return self.backend.to_host(self.backend.tabulate(self.cost.problems(problems), np.float64))

    def on_a_line(self) -> OnALine | None:
        cost = self.cost
        if cost.x.shape[2] > 1 or cost.power < 1:
            return None
        x, y = (self.backend.to_host(side[:, :, 0]) for side in (cost.x, cost.y))
        return OnALine(x, y, partial(power_of, cost.power))

    def part(self, rows: Array, columns: Array) -> "CloudGeometry":
        cost = self.cost
        return CloudGeometry(
            Points(cost.x[:, rows], cost.y[:, columns], cost.norm, cost.power), self.backend
        )

    def coordinates(self) -> tuple[Array, Array]:
        return self._on_host

    @cached_property
    def _on_host(self) -> tuple[Array, Array]:
        return self.backend.to_host(self.cost.x[0]), self.backend.to_host(self.cost.y[0])

    def for_pricing(self, row_order: Array, column_order: Array) -> Geometry:
        cost, backend = self.cost, self.backend
        if (
            cost.x.shape[2] >= PRICED_FROM_TABLE
            and 8 * math.prod(self.shape) <= backend.cache_bytes()
        ):
            return DenseGeometry(Dense(backend.tabulate(cost, np.float64)), backend)
        if backend.on_device:
            return self
        rows, columns = (
            Groups.runs(order, max(16, math.isqrt(len(order)) // 8 * 4))
            for order in (row_order, column_order)
        )
        return CloudGeometry(replace(cost, row_groups=rows, column_groups=columns), backend)

    def for_products(self, a: Array, b: Array) -> Geometry:
        problems, n, m = self.shape
        worth_sorting = problems == 1 and self.cost.quadratic and min(n, m) >= SORTED_FROM_POINTS
        return self.prepare(a[:1], b[:1])[0] if worth_sorting else self

    def prepare(self, a: Array, b: Array) -> tuple[Geometry, Coarse | None]:
        (_, n, m), backend, cost = self.shape, self.backend, self.cost
        rows, columns = (
            Partition.of(cost.x[0], a, m, backend),
            Partition.of(cost.y[0], b, n, backend),
        )
        kind = CachedCloudGeometry if cost.x.shape[2] >= backend.cached_from_axes else CloudGeometry
        grouped = kind(replace(cost, row_groups=rows.groups, column_groups=columns.groups), backend)
        if rows.groups.single and columns.groups.single:
            return grouped, None
        x, y = rows.centres[None], columns.centres[None]
        return grouped, Coarse(
            CloudGeometry(Points(x, y, cost.norm, cost.power), backend),
            rows.weights,
            columns.weights,
            CloudGeometry(Points(cost.y, x, cost.norm, cost.power), backend),
        )


class CachedCloudGeometry(CloudGeometry):
    """Sweeps a table of the costs where one fits the backend's budget. It lives for one solve."""

    def __init__(self, cost: Points, backend: Backend) -> None:
        super().__init__(cost, backend)
        self._table: Array | None = None
        self._budget = backend.cache_bytes()

    def _cached(self, precision: Precision) -> Dense | None:
        if self._table is None or self._table.dtype != precision:
            self._table = None  # free the old table first
            if math.prod(self.shape) * np.dtype(precision).itemsize > self._budget:
                return None
            self._table = self._tabulate(precision)
        return Dense(self._table, row_groups=self.groups)

    def _tabulate(self, precision: Precision) -> Array:
        cost = self.cost
        if not cost.quadratic or cost.x.shape[2] < MATMUL_FROM_AXES:
            return self.backend.tabulate(cost, precision)
        x, y = (cost.x - cost.centre)[0], (cost.y - cost.centre)[0]
        x_squares, y_squares = (np.square(side).sum(axis=1, keepdims=True) for side in (x, y))
        left = np.concatenate([-2 * x, x_squares, np.ones_like(x_squares)], axis=1)
        right = np.concatenate([y, np.ones_like(y_squares), y_squares], axis=1)
        return np.matmul(left.astype(precision), right.astype(precision).T)[None]

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        table = self._cached(precision)
        sweep = self.backend.sweep(table or self.cost, h, bias, rule, eps, precision)
        largest = self.cost.diameter**self.cost.power if table else 0.0
        in_table = float(np.finfo(precision).epsneg) * largest / eps
        return sweep._replace(rounding=sweep.rounding + in_table)

    def sketch(self, h: Array, eps: float, width: int) -> Entries:
        table = self._cached(np.float64)
        return (
            DenseGeometry(table, self.backend).sketch(h, eps, width)
            if table
            else super().sketch(h, eps, width)
        )
