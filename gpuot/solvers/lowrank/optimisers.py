"""Descent on a manifold. Each optimiser yields ever better points, until it finds none."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.solvers.lowrank.manifold import Point

# The metric does not limit a step where there is little mass, so these do, in logarithms.
MOST_GROWTH, MOST_TRUSTED_CHANGE = 10.0, 5.0
FIRST_RADIUS, LARGEST_RADIUS, INNER_STEPS = 0.25, 2.0, 12
NUDGE = 1e-6

type Function = Callable[[Array], tuple[float, Array]]  # of `Z`: the value and its gradient


class Visit(NamedTuple):
    """A point, with the value and the Euclidean gradient there."""

    point: Point
    value: float
    slopes: Array

    @classmethod
    def at(cls, point: Point, function: Function) -> "Visit":
        """Evaluate it."""
        return cls(point, *function(point.Z))

    def hessian(self, function: Function, gradient: Array, direction: Array) -> Array:
        """The Riemannian Hessian times a tangent vector. `gradient` is the Riemannian one."""
        nudge = NUDGE / float(np.abs(direction).max())
        change = (function(self.point.Z * (1 + nudge * direction))[1] - self.slopes) / nudge
        return self.point.gradient(change + direction * gradient / 2)


type Optimiser = Callable[[Visit, Function], Iterator[Visit]]


def _moved(visit: Visit, step: Array, function: Function, stride: float = 1.0) -> Visit | None:
    point = visit.point.manifold.retract(visit.point, step, stride)
    return Visit.at(point, function) if point else None


def conjugate_gradients(
    visit: Visit, function: Function, *, conjugate: bool = True
) -> Iterator[Visit]:
    """Polak and Ribière's, with Armijo's backtracking. It overwrites each visit's `slopes`."""
    gradient = visit.point.gradient(visit.slopes)
    direction, square = -gradient, visit.point.inner(gradient, gradient)
    slope, stride = -square, 0.5 / max(float(np.abs(gradient).max()), 1e-300)
    while square > 0:
        stride = min(2 * stride, MOST_GROWTH / max(float(direction.max()), 1e-300))
        for _ in range(12):
            reached = _moved(visit, direction, function, stride)
            if reached and reached.value <= visit.value + 1e-4 * stride * slope:
                break
            stride, reached = stride / 3, None
        else:
            return
        yield (visit := reached)
        point, last, last_square = visit.point, gradient, square
        gradient = point.gradient(visit.slopes)
        square = point.inner(gradient, gradient)
        share = max(square - point.inner(gradient, last), 0.0) / last_square if conjugate else 0.0
        del last
        direction *= share
        direction = point.project(direction) if share else direction
        direction -= gradient
        if not (slope := point.inner(gradient, direction)) < 0:
            direction, slope = -gradient, -square


def trust_region(visit: Visit, function: Function) -> Iterator[Visit]:
    """With Steihaug's truncated conjugate gradients."""
    radius = FIRST_RADIUS
    while radius > 1e-9:
        gradient = visit.point.gradient(visit.slopes.copy())
        step, gain, at_edge = _within(visit, function, gradient, radius)
        if not gain > 0:
            return
        reached = _moved(visit, np.clip(step, -MOST_TRUSTED_CHANGE, MOST_TRUSTED_CHANGE), function)
        ratio = (visit.value - reached.value) / gain if reached else -math.inf
        if not ratio > 0.25:
            radius = min(radius, math.sqrt(visit.point.inner(step, step))) / 4
        elif ratio > 0.75 and at_edge:
            radius = min(2 * radius, LARGEST_RADIUS)
        if reached and ratio > 0.01:
            yield (visit := reached)


def _within(
    visit: Visit, function: Function, gradient: Array, radius: float
) -> tuple[Array, float, bool]:
    """A step that lowers the quadratic model, by how much, and whether it reaches the radius."""
    inner, step, residual, direction = visit.point.inner, 0 * gradient, gradient, -gradient
    square = first = inner(gradient, gradient)
    gain = 0.0
    for _ in range(INNER_STEPS):
        if square <= 0.01 * first:
            break
        bent = visit.hessian(function, gradient, direction)
        curvature, length, along = (
            inner(direction, bent),
            inner(direction, direction),
            inner(step, direction),
        )
        room = (
            math.sqrt(max(along**2 + length * (radius**2 - inner(step, step)), 0.0)) - along
        ) / length
        stride = min(square / curvature, room) if curvature > 0 else room
        step, gain = step + stride * direction, gain + stride * (square - stride * curvature / 2)
        if stride == room:
            return step, gain, True
        residual, last = residual + stride * bent, square
        square = inner(residual, residual)
        direction = square / last * direction - residual
    return step, gain, False


OPTIMISERS: dict[str, Optimiser] = {
    "conjugate_gradient": conjugate_gradients,
    "steepest_descent": partial(conjugate_gradients, conjugate=False),
    "trust_region": trust_region,
}
