"""Partitions points: cut the group of most variance in two, again and again."""

import math

import numpy as np

from gpuot.backends.costs import Array, Groups
from gpuot.jit import helper, kernel

LEAF, MOST_LEAVES = 64, 8192
SURVEYED = 256  # points looked at to choose a cut


def partition(points: Array, weights: Array, count: int) -> Groups:
    """Exactly `count` groups. Large ones are cut further, only to sort their points."""
    # Light points still cost time in a sweep, so they too should lie in compact groups.
    importance = weights / weights.mean() + 0.05
    leaves = max(count, min(len(points) // LEAF, MOST_LEAVES))
    order, spans = np.arange(len(points)), np.zeros((leaves, 2), np.int64)
    scratch = np.zeros((leaves, 3)), np.empty((2, points.shape[1]))
    _cut(np.array(points, order="C"), importance, count, order, spans, *scratch)
    return Groups(order, np.append(np.sort(spans[:count, 0]), len(order)))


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
    points: Array,
    importance: Array,
    count: int,
    order: Array,
    spans: Array,
    plans: Array,
    moments: Array,
) -> None:
    """Rearrange `order` so that each row of `spans` is the start and the stop of a group."""
    spans[0, 1] = len(order)
    largest_allowed = 8 * len(order) / count  # even of equal points: it is a thread's task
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
