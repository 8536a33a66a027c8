"""Proximal-point steps toward the unregularised plan.

A step minimises `<C, P> + step * KL(P | last plan)`. From the entropic plan at `eps`, that is the
entropic plan at `1 / (1 / eps + 1 / step)`, so no earlier plan needs to be stored.
"""

from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.scale import spread
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.annealing import COOLING, extrapolate
from gpuot.solvers.entropic.bounds import lower_bound, upper_bound
from gpuot.solvers.entropic.plan import Solution
from gpuot.solvers.entropic.problem import TINY, Problem
from gpuot.solvers.entropic.solve import solve
from gpuot.solvers.entropic.starts import Start

ZERO_SHARE = 1e-6  # of the cost's spread: an optimum below this is held to an absolute gap


class Certified(NamedTuple):
    """A solution, its bounds on the unregularised cost, and their relative gap."""

    solution: Solution
    lower: Array
    upper: Array
    gap: Array
    g: Array  # that gave the lower bound


def solve_proximal(
    problem: Problem, reg: float, tol: float, monitor: Monitor, start: Start | None
) -> Certified:
    """Take ever shorter strides in `eps` from `reg`, until the bounds agree to `tol`."""
    typical = (spread(problem.geometry, reg, by_row=False) or reg) * problem.source.weights.sum(
        axis=1
    )
    eps, inner_tol, lower = reg, tol, np.full_like(typical, -np.inf)
    solved: list[tuple[float, Array]] = []
    best = np.zeros_like(problem.target.weights)
    while True:
        solution = Solution(problem, solve(problem, eps, inner_tol, monitor, start), eps)
        solved = [*solved[-1:], (eps, solution.iterate.plain)]
        # The line of the potential gives a far better bound than the potential itself.
        guess = extrapolate(solved, 0.0)
        bound = lower_bound(problem, guess, eps)
        best, lower = np.where((bound > lower)[:, None], guess, best), np.fmax(lower, bound)
        upper = upper_bound(solution)
        size = np.maximum(np.abs(upper), ZERO_SHARE * typical + TINY)
        gap = (upper - lower) / size
        certified = Certified(solution, lower, upper, gap, best)
        if float(gap.max()) <= tol or monitor.left <= 0:
            return certified
        # The solve may have ended in float32, whose rounding is not what limits the next one.
        precise, _ = problem.evaluate(problem.geometry, solution.iterate.g, eps, np.float64)
        if not (rounding := float(precise.rounding.max())) * COOLING * 4 < tol:
            return certified
        # Misplaced mass widens the bounds by its own cost, which must stay under the gap.
        wanted = max(float(gap.min()) / 100, tol / 4) * float((size / typical).min())
        eps, inner_tol = eps / COOLING, min(tol, max(wanted, 4 * COOLING * rounding))
        start = Start(extrapolate(solved, eps), eps)
