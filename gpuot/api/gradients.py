"""The derivatives that a result offers, by the name of the input."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpuot.api.clouds import Clouds
from gpuot.backends.costs import Array
from gpuot.solvers import derivatives
from gpuot.solvers.answer import Answer
from gpuot.solvers.entropic.answer import EntropicAnswer
from gpuot.solvers.entropic.marginals import KL, Exact
from gpuot.solvers.entropic.plan import Solution

if TYPE_CHECKING:
    from gpuot.api.result import Context

WEIGHTS, POINTS = ("a", "b"), ("X_a", "X_b")


class PlanGradient(NamedTuple):
    """A function's gradients in the inputs that shape the plan."""

    M: Array
    a: Array
    b: Array


def by_weight(answer: Answer, context: "Context", side: int) -> Array:
    """Of the weights as they were given, before any `normalize`."""
    if isinstance(answer, EntropicAnswer) and answer.method != "proximal":
        across, *selves = answer.solutions
        slopes = _dual_slopes(across, side)
        if selves:
            slopes -= (_dual_slopes(selves[side], 0) + _dual_slopes(selves[side], 1)) / 2
        else:
            other = (across.problem.target, across.problem.source)[side]
            slopes += across.eps * other.weights.sum(axis=1, keepdims=True)
    else:
        slopes = derivatives.by_weight(context.settings.marginals[side], answer.potentials()[side])
    weights = context.weights and context.weights[side]
    if weights and weights.totals is not None:
        to_host = context.settings.backend.to_host
        slopes, shares, totals = to_host(slopes), to_host(weights.array), to_host(weights.totals)
        slopes = (slopes - (slopes * shares).sum(axis=-1, keepdims=True)) / totals
    return slopes


def _dual_slopes(solution: Solution, side: int) -> Array:
    marginal = (solution.problem.source, solution.problem.target)[side].marginal
    potential, eps = solution.potentials()[side], solution.eps
    kept: Array | float = 1.0  # the marginal over the weight
    if isinstance(marginal, KL):
        kept = np.exp(potential / -marginal.rho)
    elif not isinstance(marginal, Exact):
        plan = solution.plan.T if side else solution.plan
        kept = np.exp((potential - plan.geometry.softmin(plan.column, eps)) / eps)
    return derivatives.by_weight(marginal, potential) - eps * kept


def by_position(answer: Answer, context: "Context", side: int) -> Array:
    """For clouds with a named metric or a power."""
    clouds = _clouds(answer, context, POINTS[side])
    plan, cost = (answer.plan.T, clouds.points().T) if side else (answer.plan, clouds.points())
    slopes = derivatives.by_position(plan, cost)
    if isinstance(answer, EntropicAnswer) and len(answer.solutions) > 1:
        itself, own = answer.solutions[1 + side], clouds.alone(side).points()
        plans = [itself.plan] if itself.problem.symmetric else [itself.plan, itself.plan.T]
        slopes -= sum(derivatives.by_position(each, own) for each in plans) / len(plans)
    return clouds.unplaced(slopes, side)


def _clouds(answer: Answer, context: "Context", name: str) -> Clouds:
    space = context.space
    if type(space) is not Clouds or callable(space.metric) or answer.quadratic is not None:
        raise ValueError(
            f"the gradient in {name} needs solve_sample with a named metric or a power, and no "
            "period. Otherwise, take the gradient in 'M' and apply the chain rule"
        )
    return space


def implicit(answer: Answer, side: int = 0) -> derivatives.Implicit:
    """With that side as the rows."""
    if (
        isinstance(answer, EntropicAnswer)
        and answer.method != "proximal"
        and len(answer.solutions) == 1
    ):
        (solution,) = answer.solutions
        sides = solution.problem.source.marginal, solution.problem.target.marginal
        if all(isinstance(each, Exact | KL) for each in sides):
            rows, columns = (1 + solution.eps / getattr(each, "rho", np.inf) for each in sides)
            return derivatives.Implicit(
                *((solution.plan.T, (columns, rows)) if side else (solution.plan, (rows, columns)))
            )
    raise ValueError("a plan has derivatives only with reg, exact or KL marginals, and no debias")


def of_plan(answer: Answer, context: "Context", slopes: Array) -> PlanGradient:
    """See `Result.plan_gradient`."""
    system = implicit(answer)
    by_cost, *changes = system.pull_back(slopes)
    sides = zip(
        changes, system.stiffness, answer.potentials(), context.settings.marginals, strict=True
    )
    a, b = (change * k * np.exp(f / -getattr(side, "rho", np.inf)) for change, k, f, side in sides)
    return PlanGradient(by_cost, a, b)


def shape_of(answer: Answer, context: "Context", name: str) -> tuple[int, ...]:
    """Of the cost or of some points, with a batch axis."""
    if name == "M":
        return answer.plan.shape
    clouds = _clouds(answer, context, name)
    return answer.plan.shape[0], *(clouds.source, clouds.target)[POINTS.index(name)].shape[-2:]


def hessian_product(answer: Answer, context: "Context", name: str, direction: Array) -> Array:
    """See `Result.hessian_product`. The direction has a batch axis."""
    if name == "M":
        return implicit(answer).pull_back(direction)[0]
    side, clouds = POINTS.index(name), _clouds(answer, context, name)
    cost = clouds.points().T if side else clouds.points()
    if not cost.quadratic or clouds.metric == "cosine":
        raise ValueError(f"hessian_product in {name} needs metric='sqeuclidean'")
    products = implicit(answer, side).by_position(
        cost, direction.reshape(len(direction), *cost.x.shape[1:])
    )
    return products.reshape(direction.shape)
