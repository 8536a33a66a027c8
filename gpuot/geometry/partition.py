"""Splits points into compact groups, for coarse problems, Newton steps and skipped tiles."""

import math
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array, Groups
from gpuot.jit import helper, kernel

ALWAYS_SINGLE = 160  # so few rows each get a group of their own, which makes Newton exact
MOST_GROUPS = 512
MOST_GROUP_SUMS = 2**24  # a sweep keeps one sum for each group and column
SURVEYED = 256  # points looked at to choose a cut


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
    """Cut the group of most variance in two until there are `count`. Neighbours stay adjacent."""
    points = np.array(points, np.float64, order="C")
    # Light points still cost time in a sweep, so they too should lie in compact groups.
    importance = weights / weights.mean() + 0.05
    order, spans = np.arange(len(points)), np.zeros((count, 2), np.int64)
    _cut(points, importance, order, spans, np.zeros((count, 3)), np.empty((2, points.shape[1])))
    starts = np.sort(spans[:, 0])
    importance = (weights / weights.mean() + 1e-9)[order]
    centres = np.add.reduceat(points[order] * importance[:, None], starts)
    centres /= np.add.reduceat(importance, starts)[:, None]
    groups = Groups(order, np.append(starts, len(order)))
    return Partition(groups, np.add.reduceat(weights[order], starts), centres)


@helper
def _survey(points: Array, importance: Array, members: Array, moments: Array, plan: Array) -> None:
    """Plan a group's cut: how much it is worth, the axis and the place."""
    origin, stride, mass = members[0], len(members) // SURVEYED + 1, 0.0
    moments[:] = 0
    for at in range(0, len(members), stride):
        point, weight = points[members[at]], importance[members[at]]
        mass += weight
        for axis in range(len(point)):
            offset = point[axis] - points[origin, axis]
            moments[0, axis] += weight * offset
            moments[1, axis] += weight * offset * offset
    widest, plan[0] = -math.inf, 0.0
    for axis in range(points.shape[1]):
        squares = moments[1, axis] - moments[0, axis] ** 2 / mass
        plan[0] += max(squares, 0.0) * stride
        if squares > widest:
            widest, plan[1], plan[2] = squares, axis, points[origin, axis] + moments[0, axis] / mass
    if len(members) == 1:
        plan[0] = -1.0


@kernel
def _cut(
    points: Array, importance: Array, order: Array, spans: Array, plans: Array, moments: Array
) -> None:
    spans[0, 1] = len(order)
    largest_allowed = 8 * len(order) / len(spans)  # even of equal points: it is a thread's task
    _survey(points, importance, order, moments, plans[0])
    for new in range(1, len(spans)):
        chosen, worth = 0, -math.inf
        for group in range(new):
            oversized = spans[group, 1] - spans[group, 0] > largest_allowed
            if oversized or plans[group, 0] > worth:
                chosen, worth = group, math.inf if oversized else plans[group, 0]
        start, stop = spans[chosen, 0], spans[chosen, 1]
        axis, place, middle = int(plans[chosen, 1]), plans[chosen, 2], start
        for at in range(start, stop):
            member = order[at]
            order[at], order[middle] = order[middle], member
            middle += points[member, axis] < place
        if middle in (start, stop):
            middle = (start + stop) // 2
        spans[chosen, 1], spans[new, 0], spans[new, 1] = middle, middle, stop
        _survey(points, importance, order[start:middle], moments, plans[chosen])
        _survey(points, importance, order[middle:stop], moments, plans[new])
