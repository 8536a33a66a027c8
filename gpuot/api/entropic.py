"""Takes a checked cost and weights through the entropic solvers, to a result."""

from typing import Literal

import numpy as np

from gpuot.api.feasibility import check_feasible, settle_masses
from gpuot.api.inputs import Weights, as_finite, batch_size, positive
from gpuot.api.matrices import Given
from gpuot.api.options import Settings
from gpuot.api.progress import reporting
from gpuot.api.result import Context, Outcome, Result
from gpuot.api.space import Space
from gpuot.backends.costs import Array
from gpuot.geometry.scale import automatic_reg
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic import solve as entropic
from gpuot.solvers.entropic.divergence import solve_divergence
from gpuot.solvers.entropic.marginals import BuiltIn, Partial
from gpuot.solvers.entropic.plan import Solution
from gpuot.solvers.entropic.problem import Problem, Side
from gpuot.solvers.entropic.proximal import solve_proximal
from gpuot.solvers.entropic.starts import Start

type Reg = float | Literal["auto"] | None


def solve_entropic(
    cost: Given,
    weights: tuple[Weights, Weights],
    space: Space,
    reg: Reg,
    settings: Settings,
    *,
    debias: bool = False,
) -> Result:
    """Call it inside `backend.running()`."""
    if debias and (settings.method == "proximal" or isinstance(settings.marginals[1], Partial)):
        raise ValueError("debias cannot be combined with mass or with method='proximal'")
    if debias and not all(isinstance(side, BuiltIn) for side in settings.marginals):
        raise ValueError("debias cannot be combined with marginals of your own")
    geometry, backend, (given_a, given_b) = cost.geometry, settings.backend, weights
    batch = batch_size(**{"the cost": cost.batch}, a=given_a.batch, b=given_b.batch)
    a, b = (backend.asarray(given.repeated(batch or 1)) for given in (given_a, given_b))
    marginals, ratio = settle_masses(
        settings.marginals, a, b, max(given_a.rounding, given_b.rounding)
    )
    tol = settings.tol or (1e-4 if cost.single and given_a.single and given_b.single else 1e-6)
    mismatch = 0.0
    if ratio is not None:
        b, mismatch = b * ratio[:, None], float(np.abs(ratio - 1).max())
        # It counts as error, unless no plan could then meet the tolerance.
        mismatch *= mismatch < 0.9 * tol
    if cost.forbids:
        check_feasible(geometry, marginals, a, b)

    problem = Problem(geometry, Side(marginals[0], a), Side(marginals[1], b))
    start = _warm_start(settings, problem, space)
    eps, aim = read_reg(reg, problem, settings.method), tol - mismatch
    with reporting(settings.progress, eps, tol) as report:
        monitor = Monitor(settings.max_iter, report)
        if settings.method == "proximal":
            solution, lower, upper, gap = solve_proximal(problem, eps, aim, monitor, start)
            outcome = Outcome([solution], upper, (lower, upper), float(gap.max()))
        elif debias:
            value, solutions = solve_divergence(problem, space.within(), eps, aim, monitor, start)
            outcome = Outcome(solutions, value)
        else:
            solution = Solution(problem, entropic.solve(problem, eps, aim, monitor, start), eps)
            outcome = Outcome([solution], solution.value)
    context = Context(settings, tol, batch is not None, ratio, mismatch, space, cost.loan)
    return Result(outcome, monitor, context)


def read_reg(reg: Reg, problem: Problem, method: str) -> float:
    """A positive number, picked from the cost if need be."""
    if isinstance(reg, str) and reg != "auto":
        raise ValueError(f"reg must be a positive number or 'auto', not {reg!r}")
    if isinstance(reg, str) or (reg is None and method == "proximal"):
        return automatic_reg(problem.geometry, problem.source.weights, problem.target.weights)
    if reg is None or (np.ndim(reg) == 0 and reg == 0):
        raise ValueError(
            f"reg={reg} asks for exact transport, and gpuot has no exact solver yet: set reg to a "
            "positive number or 'auto', or set method='proximal' to approach the exact plan"
        )
    return positive(reg, "reg")


def _warm_start(settings: Settings, problem: Problem, space: Space) -> Start | None:
    given = settings.potentials_init
    if given is None:
        return None

    def read(index: int, weights: Array) -> Array:
        name = f"potentials_init[{index}]"
        potential = as_finite(given[index], name)
        problems, shape = len(weights), space.shape(weights.shape[1])
        if potential.shape not in ((problems, *shape), shape):
            wanted = (problems, *shape) if problems > 1 else shape
            raise ValueError(
                f"{name} has shape {potential.shape}, but its weights have shape {wanted}"
            )
        flat = settings.backend.asarray(potential).reshape(-1, weights.shape[1])
        return np.zeros_like(weights) + flat

    # The first half-step answers the column potential, so the row one is only checked.
    read(0, problem.source.weights)
    return Start(read(1, problem.target.weights))
