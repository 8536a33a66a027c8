"""Splits points into compact groups, for coarse problems, Newton steps and skipped tiles."""

import math
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array, Groups

ALWAYS_SINGLE = 160  # so few rows each get a group of their own, which makes Newton exact
MOST_GROUPS = 512
MOST_GROUP_SUMS = 2**24  # a sweep keeps one sum for each group and column


def group_count(rows: int, columns: int) -> int:
    """As many groups as keeps a Newton step on them cheaper than a sweep."""
    wanted = min(max(2 * math.isqrt(rows), ALWAYS_SINGLE), MOST_GROUPS)
    return min(rows, wanted, max(MOST_GROUP_SUMS // columns, 16))


class Partition(NamedTuple):
    """Groups, with the weight and the centre of each."""

    groups: Groups
    weights: Array
    centres: Array

    def medoids(self, points: Array) -> Array:
        """The index of the point nearest to each centre."""
        order, starts = self.groups
        labels = np.repeat(np.arange(self.groups.size), np.diff(starts))
        distances = np.square(points[order] - self.centres[labels]).sum(axis=1)
        nearest = np.flatnonzero(distances == np.minimum.reduceat(distances, starts[:-1])[labels])
        return order[nearest[np.searchsorted(nearest, starts[:-1])]]


def partition(points: Array, weights: Array, count: int) -> Partition:
    """`count` groups of like variance, in an order that keeps neighbours adjacent."""
    from gpuot.geometry.cutting import cut  # not at the top, since it imports Numba

    points = np.array(points, np.float64, order="C")
    # Light points still cost time in a sweep, so they too should lie in compact groups.
    importance = weights / weights.mean() + 0.05
    order, spans = np.arange(len(points)), np.zeros((count, 2), np.int64)
    cut(points, importance, order, spans, np.zeros((count, 3)), np.empty((2, points.shape[1])))
    starts = np.sort(spans[:, 0])
    importance = (weights / weights.mean() + 1e-9)[order]
    centres = np.add.reduceat(points[order] * importance[:, None], starts)
    centres /= np.add.reduceat(importance, starts)[:, None]
    groups = Groups(order, np.append(starts, len(order)))
    return Partition(groups, np.add.reduceat(weights[order], starts), centres)
