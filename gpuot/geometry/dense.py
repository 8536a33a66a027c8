"""A stored cost matrix."""

from dataclasses import replace

import numpy as np

from gpuot.backends.costs import Array, Dense
from gpuot.geometry.base import Coarse, Geometry, evenly
from gpuot.geometry.full import FullGeometry
from gpuot.geometry.partition import group_count, partition

LANDMARKS = 24
PROBED_PROBLEMS = 8


class DenseGeometry(FullGeometry[Dense]):
    """A matrix, or one for each problem. It is read in place, in its own precision."""

    @property
    def T(self) -> "DenseGeometry":
        return DenseGeometry(self.cost.T, self.backend)

    @property
    def _matrix(self) -> Array:
        return self.cost.matrix.swapaxes(1, 2) if self.cost.transposed else self.cost.matrix

    def table(self, rows: Array) -> Array:
        return self._matrix[:, rows].astype(np.float64, copy=False)

    def probe(self, rows: Array, columns: Array) -> Array:
        problems = evenly(self.shape[0], PROBED_PROBLEMS)
        costs = self._matrix[problems[:, None, None], rows[:, None], columns]
        return self.backend.to_host(costs).reshape(-1, len(columns)).astype(np.float64)

    def prepare(self, a: Array, b: Array) -> tuple[Geometry, Coarse | None]:
        (_, n, m), backend, matrix = self.shape, self.backend, self._matrix[0]
        by_row = _profiles(backend.to_host(matrix[:, evenly(m, LANDMARKS)]))
        rows = partition(by_row, backend.to_host(a[0]), group_count(n, m))
        grouped = DenseGeometry(replace(self.cost, row_groups=rows.groups), backend)
        if rows.groups.size == n and m <= group_count(m, n):
            return grouped, None

        by_column = _profiles(backend.to_host(matrix[evenly(n, LANDMARKS)]).T)
        columns = partition(by_column, backend.to_host(b[0]), group_count(m, n))
        bridge = np.ascontiguousarray(matrix[rows.medoids(by_row)].T, np.float64)[None]
        coarse = np.ascontiguousarray(bridge[:, columns.medoids(by_column)].swapaxes(1, 2))
        if has_walls(bridge):
            return grouped, None
        return grouped, Coarse(
            DenseGeometry(Dense(coarse), backend),
            backend.asarray(rows.weights[None]),
            backend.asarray(columns.weights[None]),
            DenseGeometry(Dense(bridge), backend),
        )


def has_walls(costs: Array) -> bool:
    """Whether some costs are `inf` or big-M. A coarse problem might have no way around them."""
    least, reach = float(costs.min()), float(costs.max() - costs.min())
    between = (costs > least + 1e-3 * reach) & (costs < least + 0.5 * reach)
    return np.count_nonzero(between) < 0.01 * costs.size


def _profiles(costs: Array) -> Array:
    """Coordinates for points from their costs to landmarks: near points have like plans."""
    costs = costs.astype(np.float64)
    usable = costs[costs < 1e100]
    if usable.size:
        # A forbidden or big-M pair only says "far".
        low, middle = np.quantile(usable[evenly(usable.size, 1000)], [0.02, 0.5])
        costs = costs.clip(-1e100, middle + 8 * (middle - low) if middle > low else usable.max())
    else:
        costs[:] = 0
    return np.subtract(costs, costs.mean(axis=1, keepdims=True))
