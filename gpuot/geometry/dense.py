"""A stored cost matrix."""

from dataclasses import replace

import numpy as np

from gpuot.backends.costs import Array, Dense
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Coarse, Geometry, evenly
from gpuot.geometry.full import FullGeometry
from gpuot.geometry.partition import Partition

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
        rows = Partition.of(_profiles(matrix[:, evenly(m, LANDMARKS)], backend), a, m, backend)
        columns = Partition.of(_profiles(matrix[evenly(n, LANDMARKS)].T, backend), b, n, backend)
        grouped = DenseGeometry(replace(self.cost, row_groups=rows.groups), backend)
        if rows.groups.single and columns.groups.single:
            return grouped, None
        bridge = matrix[rows.medoids()].astype(np.float64, order="C")[None]
        if has_walls(bridge):
            return grouped, None
        coarse = DenseGeometry(Dense(bridge.take(columns.medoids(), axis=2)), backend)
        return grouped, Coarse(
            coarse, rows.weights, columns.weights, DenseGeometry(Dense(bridge).T, backend)
        )


def has_walls(costs: Array) -> bool:
    """Whether some costs are `inf` or big-M. A coarse problem might have no way around them."""
    least, reach = float(costs.min()), float(costs.max() - costs.min())
    between = (costs > least + 1e-3 * reach) & (costs < least + 0.5 * reach)
    return bool(between.sum() < 0.01 * costs.size)


def _profiles(costs: Array, backend: Backend) -> Array:
    """Coordinates for points from their costs to landmarks: near points have like plans."""
    sample = backend.to_host(costs[evenly(len(costs), 50)]).astype(np.float64)
    usable = sample[sample < 1e100]
    low, middle, high = np.quantile(usable, [0.02, 0.5, 1]) if usable.size else (0, 0, 0)
    # A forbidden or big-M pair only says "far".
    far = middle + 8 * (middle - low) if middle > low else high
    costs = np.clip(costs.astype(np.float64), -1e100, far)
    return costs - costs.mean(axis=1, keepdims=True)
