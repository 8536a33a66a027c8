"""A power of the distance between two point clouds."""

from dataclasses import replace

import numpy as np

from gpuot.backends import load_backend
from gpuot.backends.costs import Array, Dense, Points
from gpuot.backends.protocol import Backend, Precision, Rule, Sweep
from gpuot.geometry.base import CACHE_BYTES, Coarse, Geometry, evenly
from gpuot.geometry.dense import PROBED_PROBLEMS
from gpuot.geometry.full import FullGeometry
from gpuot.geometry.partition import group_count, partition

SORTED_FROM_POINTS = 2000
CACHED_FROM_AXES = 24  # below this, working a cost out is about as fast as reading it


class CloudGeometry(FullGeometry[Points]):
    """Costs are worked out as they are needed, so memory is linear in the points."""

    @property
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
        return np.add((a * from_x).sum(axis=1), (b * from_y).sum(axis=1))

    def probe(self, rows: Array, columns: Array) -> Array:
        cost, problems = self.cost, evenly(self.shape[0], PROBED_PROBLEMS)[:, None]
        x, y = map(self.backend.to_host, (cost.x[problems, rows], cost.y[problems, columns]))
        costs = load_backend("numpy").tabulate(Points(x, y, cost.norm, cost.power), np.float64)
        return costs.reshape(-1, len(columns))

    def for_products(self, a: Array, b: Array) -> Geometry:
        problems, n, m = self.shape
        worth_sorting = problems == 1 and self.cost.quadratic and min(n, m) >= SORTED_FROM_POINTS
        return self.prepare(a[:1], b[:1])[0] if worth_sorting else self

    def prepare(self, a: Array, b: Array) -> tuple[Geometry, Coarse | None]:
        (_, n, m), backend, cost = self.shape, self.backend, self.cost
        rows = partition(backend.to_host(cost.x[0]), backend.to_host(a[0]), group_count(n, m))
        columns = partition(backend.to_host(cost.y[0]), backend.to_host(b[0]), group_count(m, n))
        kind = CachedCloudGeometry if cost.x.shape[2] >= CACHED_FROM_AXES else CloudGeometry
        grouped = kind(replace(cost, row_groups=rows.groups, column_groups=columns.groups), backend)
        if rows.groups.size == n and columns.groups.size == m:
            return grouped, None
        x, y = backend.asarray(rows.centres[None]), backend.asarray(columns.centres[None])
        return grouped, Coarse(
            CloudGeometry(Points(x, y, cost.norm, cost.power), backend),
            backend.asarray(rows.weights[None]),
            backend.asarray(columns.weights[None]),
            CloudGeometry(Points(cost.y, x, cost.norm, cost.power), backend),
        )


class CachedCloudGeometry(CloudGeometry):
    """Sweeps a table of the costs where one fits in `CACHE_BYTES`. It lives for one solve."""

    def __init__(self, cost: Points, backend: Backend) -> None:
        super().__init__(cost, backend)
        self._table: Array | None = None
        offsets = (side[0] - cost.y[0].mean(axis=0) for side in (cost.x, cost.y))
        radii = (float(np.linalg.norm(side, cost.norm, axis=1).max()) for side in offsets)
        self._largest_cost: float = sum(radii) ** cost.power

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        _, n, m = self.shape
        if n * m * np.dtype(precision).itemsize > CACHE_BYTES:
            self._table = None
            return super().sweep(h, bias, rule, eps, precision)
        if self._table is None or self._table.dtype != precision:
            self._table = None  # free the old table first
            self._table = self.backend.tabulate(self.cost, precision)
        table = Dense(self._table, row_groups=self.groups)
        sweep = self.backend.sweep(table, h, bias, rule, eps, precision)
        in_table = float(np.finfo(precision).epsneg) * self._largest_cost / eps
        return sweep._replace(rounding=sweep.rounding + in_table)
