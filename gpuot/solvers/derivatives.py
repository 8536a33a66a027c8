"""Derivatives of a value, from its potentials and its plan. No iteration is kept or replayed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array, Points
from gpuot.geometry.base import Block
from gpuot.solvers.answer import Coupling
from gpuot.solvers.entropic.marginals import KL, TV, AtMost, Exact, Marginal, Partial
from gpuot.solvers.entropic.plan import Plan

SOLVE_TOL, SOLVE_STEPS = 1e-10, 20_000


def by_weight(marginal: Marginal, potential: Array) -> Array:
    """The slope of a side's dual term in each of its weights."""
    match marginal:
        case Exact():
            return potential.copy()
        case KL(rho):
            return -rho * np.expm1(potential / -rho)
        case AtMost() | TV():
            return np.minimum(potential, marginal.limits[1])
        case Partial():
            return potential - potential.max(axis=1, keepdims=True)
    raise ValueError("the gradient in the weights is not known for a marginal of your own")


def by_position(plan: Coupling, cost: Points) -> Array:
    """The slope of `<C, P>` in the rows' points. Where two points coincide, it takes zero."""
    x, y = cost.x - cost.centre, cost.y - cost.centre
    if cost.quadratic:
        sums = plan.times(np.concatenate([y, np.ones_like(y[:, :, :1])], axis=2))
        return 2 * (x * sums[:, :, -1:] - sums[:, :, :-1])
    problems, n, _ = plan.shape
    if isinstance(plan, Plan):
        slopes = np.zeros((problems, n, x.shape[2]), like=x)

        def add(block: Block) -> None:
            slopes[:, block.rows] = pull(block, plan.masses(block).costs, x, y, cost)

        plan.geometry.visit(add)
        return slopes
    x, y = map(plan.backend.to_host, (cost.x, cost.y))
    slopes = np.zeros((problems, n, x.shape[2]))
    for which, (rows, columns, masses) in plan.entries(np.arange(n), 0.0):
        steps = x[which % len(x), rows] - y[which % len(y), columns]
        lengths = np.linalg.norm(steps, axis=1, keepdims=True)
        steps = (
            np.sign(steps)
            if cost.norm == 1
            else steps * np.where(lengths > 0, cost.power * lengths ** (cost.power - 2), 0)
        )
        np.add.at(slopes, (which, rows), masses[:, None] * steps)
    return plan.backend.asarray(slopes)


def pull(block: Block, masses: Array, x: Array, y: Array, cost: Points) -> Array:
    """For some rows, the sum over the columns of the masses times the cost's slope in `x`."""
    x = x[:, block.rows]
    if cost.norm == 1:
        signs = (np.sign(x[:, :, None, axis] - y[:, None, :, axis]) for axis in range(x.shape[2]))
        return np.stack([(masses * along).sum(axis=2) for along in signs], axis=2)
    # Nearer than this, the two products below would cancel to noise.
    near = block.costs <= (1e-11 * cost.diameter) ** cost.power
    weights = (
        masses / block.costs if cost.power == 1 else masses * block.costs ** (1 - 2 / cost.power)
    )
    np.copyto(weights, 0.0, where=near)
    sums = weights @ np.concatenate([np.ones_like(y[:, :, :1]), y], axis=2)
    return cost.power * (x * sums[:, :, :1] - sums[:, :, 1:])


class Implicit(NamedTuple):
    """The optimality conditions of an entropic plan with exact or KL marginals, linearised."""

    plan: Plan
    stiffness: tuple[float, float]  # `1 + eps / rho` for each side

    def potentials(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """How the potentials answer a change of cost whose sums under the plan are these."""
        plan, transposed = self.plan, self.plan.T
        sent, received = (
            np.maximum(k * side.row_sums(), 1e-300)
            for k, side in zip(self.stiffness, (plan, transposed), strict=True)
        )

        def through(side: Plan, vector: Array) -> Array:
            return side.times(vector[:, :, None])[:, :, 0]

        def schur(vector: Array) -> Array:
            return received * vector - through(transposed, through(plan, vector) / sent)

        size = (np.square(columns) / received).sum(axis=1, keepdims=True)
        g = _conjugate_gradients(schur, columns - through(transposed, rows / sent), received, size)
        return (rows - through(plan, g)) / sent, g

    def pull_back(self, slopes: Array) -> tuple[Array, Array, Array]:
        """From a function's slopes in the plan to those in the cost, and the potentials' change."""
        plan = self.plan.dense()
        weighted = plan * slopes
        f, g = self.potentials(weighted.sum(axis=2), weighted.sum(axis=1))
        return (plan * (f[:, :, None] + g[:, None]) - weighted) / self.plan.eps, f, g

    def by_position(self, cost: Points, direction: Array) -> Array:
        """The Hessian in the rows' points times a direction, for the squared Euclidean cost."""
        plan, x, y = self.plan, cost.x - cost.centre, cost.y - cost.centre
        sent, ends = plan.row_sums()[:, :, None], plan.times(y)
        along, slopes = (direction * x).sum(axis=2, keepdims=True), sent * x - ends
        back = plan.T.times(np.concatenate([along, direction], axis=2))
        rows = 2 * (direction * slopes).sum(axis=2)
        f, g = self.potentials(rows, 2 * (back[:, :, 0] - (y * back[:, :, 1:]).sum(axis=2)))
        f, g = f[:, :, None], g[:, :, None]
        moments = sum(
            direction[:, :, k, None] * plan.times(y * y[:, :, k, None]) for k in range(x.shape[2])
        )
        spread = x * rows[:, :, None] / 2 - along * ends + moments
        return (
            2 * sent * direction
            + 2 * (f * slopes + x * plan.times(g) - plan.times(g * y) - 2 * spread) / plan.eps
        )


def _conjugate_gradients(
    operator: Callable[[Array], Array], right: Array, diagonal: Array, size: Array
) -> Array:
    """For a batch. `size` is the square of what the residual is compared with."""
    solution, residual, direction = np.zeros_like(right), right, right / diagonal
    square = (residual * direction).sum(axis=1, keepdims=True)
    enough = SOLVE_TOL**2 * np.maximum(size, square)
    for _ in range(SOLVE_STEPS):
        if bool((square <= enough).all()):
            return solution
        image = operator(direction)
        step = np.where(
            square > enough, square / (direction * image).sum(axis=1, keepdims=True), 0.0
        )
        solution, residual, last = solution + step * direction, residual - step * image, square
        square = (np.square(residual) / diagonal).sum(axis=1, keepdims=True)
        direction = residual / diagonal + np.where(last > 0, square / last, 0.0) * direction
    raise ValueError("the plan is too near an exact one to be differentiated in float64: raise reg")
