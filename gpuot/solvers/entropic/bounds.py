"""Provable bounds on the unregularised cost, from any potentials and without forming a plan."""

import math
from dataclasses import replace

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.solvers.entropic.marginals import KL, TV, BuiltIn, Partial
from gpuot.solvers.entropic.plan import Plan, Solution
from gpuot.solvers.entropic.problem import TINY, UNREACHABLE, Problem, Side

SLACK = 2.0**-48  # relative allowance for the rounding in the bounds' own sums


def contraction(solution: Solution) -> float | None:
    """Birkhoff's bound on the factor by which a plain iteration shrinks the Hilbert distance."""
    least, greatest, forbidden = solution.problem.geometry.extent()
    factor = (
        1.0 if forbidden else math.tanh(float((greatest - least).max()) / (2 * solution.eps)) ** 2
    )
    for side in (solution.problem.source, solution.problem.target):
        rule = side.marginal.rule(solution.eps)
        if rule is None:
            return None
        factor *= rule.slope
    return factor if factor < 1 - 1e-6 else None


def feasible_pair(problem: Problem, g: Array, eps: float) -> tuple[Array, Array]:
    """The potentials that two c-transforms make of `g`."""
    source, target = problem.source, problem.target
    geometry = problem.geometry.for_products(source.weights, target.weights)
    # A softmin is never above the minimum, so a very sharp one is a safe c-transform.
    sharp = max(1e-9 * eps, 1e-16 * float(np.where(np.abs(g) < 1e100, np.abs(g), 0).max()))

    def transform(geometry: Geometry, potential: Array, given: Side, answering: Side) -> Array:
        least = geometry.softmin(np.where(given.weights > 0, potential, -np.inf), sharp) - 4 * sharp
        rule = answering.marginal.rule(eps)
        return np.minimum(least, UNREACHABLE if rule is None else min(rule.high, UNREACHABLE))

    f = transform(geometry, g, target, source)
    return f, transform(geometry.T, f, source, target)


def lower_bound(problem: Problem, g: Array, eps: float) -> Array:
    """The dual objective of `feasible_pair`."""
    source, target = problem.source, problem.target
    f, g = feasible_pair(problem, g, eps)
    terms = [
        _built_in(source).conjugate(f, source.weights),
        _built_in(target).conjugate(g, target.weights),
    ]
    return terms[0] + terms[1] - SLACK * (np.abs(terms[0]) + np.abs(terms[1]))


def upper_bound(solution: Solution) -> Array:
    """The objective of a feasible plan near the solution's."""
    problem, plan, iterate = solution.problem, solution.plan, solution.iterate
    source, target = problem.source, problem.target
    soft_rows, soft_columns = (isinstance(side.marginal, KL | TV) for side in (source, target))
    if not soft_rows and not soft_columns:
        bound = _rounded_cost(problem, plan)
    else:
        if not soft_rows:
            plan = _scale_rows(plan, source.weights, np.inf)
        if not soft_columns:
            plan = _scale_rows(plan.T, target.weights, np.inf).T
        bound = plan.cost() + source.marginal.penalty(plan.row_sums(), source.weights)
        bound += target.marginal.penalty(plan.T.row_sums(), target.weights)
    # The plan's entries are only as precise as their exponents.
    sides = (iterate.f, iterate.sent), (iterate.plain, iterate.wanted)
    largest = sum(
        np.where(mass > 0, np.abs(potential), 0.0).max(axis=1) for potential, mass in sides
    )
    exposed = np.abs(bound) + iterate.size * (soft_rows or soft_columns)
    return bound + SLACK * (iterate.size + (1 + largest / solution.eps / 16) * exposed)


def _built_in(side: Side) -> BuiltIn:
    if not isinstance(side.marginal, BuiltIn):
        raise TypeError("bounds are not known for a marginal of your own")
    return side.marginal


def _scale_rows(plan: Plan, weights: Array, most: float) -> Plan:
    """Scale each row to its weight, but by no more than `exp(most / eps)`."""
    softmin = np.minimum(plan.geometry.softmin(plan.column, plan.eps), UNREACHABLE)
    fitted = softmin + plan.eps * np.log(weights)
    return replace(plan, row=fitted if most == np.inf else np.minimum(fitted, plan.row + most))


def _rounded_cost(problem: Problem, plan: Plan) -> Array:
    """Altschuler, Weed and Rigollet's rounding: shrink to fit, then ship what is still missing."""
    a, b, marginal = problem.source.weights, problem.target.weights, problem.target.marginal
    plan = _scale_rows(_scale_rows(plan, a, 0.0).T, b, 0.0).T
    sent, received = plan.row_sums(), plan.T.row_sums()
    moved = sent.sum(axis=1)
    mass = np.full_like(moved, marginal.mass) if isinstance(marginal, Partial) else a.sum(axis=1)
    shrink = np.minimum(mass / np.maximum(moved, TINY), 1.0)
    missing = np.maximum(mass - moved, 0.0)
    spare = np.maximum(a - sent, 0.0), np.maximum(b - received, 0.0)
    return shrink * plan.cost() + missing * _unit_cost(problem.geometry, *spare)


def _unit_cost(geometry: Geometry, spare_rows: Array, spare_columns: Array) -> Array:
    """At most what it costs to move one more unit between the spare capacities."""
    rows, columns = (
        np.where(s.any(axis=1, keepdims=True), s, 1.0) for s in (spare_rows, spare_columns)
    )
    rows, columns = (s / s.sum(axis=1, keepdims=True) for s in (rows, columns))
    by_product = geometry.mean(rows, columns)
    if np.isfinite(by_product).all():
        return by_product
    # Some pairs are forbidden, so go by augmenting paths: each adds one more pair than it removes.
    least, greatest, _ = geometry.extent()
    return np.minimum(by_product, greatest + (min(geometry.shape[1:]) - 1) * (greatest - least))
