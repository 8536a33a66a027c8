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

    def at(self, rows: Array, columns: Array) -> Array:
        return self.backend.to_host(self._matrix[0][rows, columns]).astype(np.float64, copy=False)

    def part(self, rows: Array, columns: Array) -> "DenseGeometry":
        if self.cost.transposed:
            return self.T.part(columns, rows).T
        rows, columns = map(self.backend.asarray, (rows, columns))
        return DenseGeometry(Dense(self.cost.matrix[0][rows[:, None], columns][None]), self.backend)

    def _profiles(self) -> tuple[Array, Array]:
        (_, n, m), matrix = self.shape, self._matrix[0]
        rows, columns = matrix[:, evenly(m, LANDMARKS)], matrix[evenly(n, LANDMARKS)].T
        return _profiles(rows, self.backend), _profiles(columns, self.backend)

    def has_structure(self) -> bool:
        """Whether some rows say much about the rest, as with distances but not with noise."""
        _, n, m = self.shape
        costs = self.probe(evenly(n, 32), evenly(m, 32))
        excess = costs - min(costs.min(), 1e300)
        steps = np.sort(excess[(excess > 0) & (excess < np.inf)])
        if not len(steps):
            return False
        usual = excess <= min(1e6 * steps[len(steps) // 10], 1e300)  # walls say nothing
        costs = np.where(usual, excess, excess[usual].mean()) / excess[usual].max()
        costs = costs - costs.mean(axis=0) - costs.mean(axis=1, keepdims=True) + costs.mean()
        gram = costs @ costs.T
        return bool(np.trace(gram) ** 2 < 0.35 * min(costs.shape) * np.square(gram).sum())

    def tables(self, problems: slice = slice(None)) -> Array:
        matrix = self.backend.to_host(self._matrix[problems] if self.shape[0] > 1 else self._matrix)
        return np.asarray(
            matrix, np.float64, order="C", copy=None if matrix.flags.writeable else True
        )

    def coordinates(self) -> tuple[Array, Array] | None:
        if not self.has_structure():
            return None
        x, y = map(self.backend.to_host, self._profiles())
        return x, y

    def prepare(self, a: Array, b: Array) -> tuple[Geometry, Coarse | None]:
        (_, n, m), backend, matrix = self.shape, self.backend, self._matrix[0]
        x, y = self._profiles()
        rows, columns = Partition.of(x, a, m, backend), Partition.of(y, b, n, backend)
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
