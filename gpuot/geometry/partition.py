"""Compact groups of points, for coarse problems, Newton steps and skipped tiles."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gpuot.backends.costs import Array, Groups
from gpuot.backends.protocol import Backend

ALWAYS_SINGLE = 160  # so few rows each get a group of their own, which makes Newton exact
FEWEST_GROUPS, MOST_GROUPS = 16, 512
MOST_SUM_BYTES = 2**29


@dataclass(frozen=True)
class Partition:
    """One side's points, (n, d), in groups."""

    points: Array
    point_weights: Array  # (1, n)
    groups: Groups

    @classmethod
    def of(cls, points: Array, weights: Array, others: int, backend: Backend) -> Self:
        """As many groups as keeps a Newton step cheaper than a sweep over `others` columns."""
        wanted = min(max(2 * math.isqrt(len(points)), ALWAYS_SINGLE), MOST_GROUPS)
        # A sweep keeps one sum for each group and column.
        affordable = min(backend.cache_bytes() // 2, MOST_SUM_BYTES) // (8 * others)
        count = min(len(points), wanted, max(affordable, FEWEST_GROUPS))
        return cls(points, weights, backend.partition(points, weights[0], count))

    @property
    def weights(self) -> Array:
        """Each group's weight, (1, groups)."""
        return np.maximum(self.groups.sums(self.point_weights), 0.0)

    @cached_property
    def centres(self) -> Array:
        """Each group's mean point."""
        order, starts = self.groups
        importance = (self.point_weights[0] / self.point_weights.mean() + 1e-6)[order, None]
        offsets = self.points.take(order, axis=0)
        offsets -= self.points[0]
        offsets *= importance
        sums, totals = (
            np.add.reduceat(each, starts[:-1], axis=0) for each in (offsets, importance)
        )
        return sums / totals + self.points[0]

    def medoids(self) -> Array:
        """The index of the point nearest to each centre."""
        (order, starts), labels = self.groups, self.groups.ordered_labels
        distances = np.square(self.points[order] - self.centres[labels]).sum(axis=1)
        return order[np.argsort(labels + distances / (2 * distances.max() + 1e-300))[starts[:-1]]]
