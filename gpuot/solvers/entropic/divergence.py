"""The Sinkhorn divergence: the entropic value with its bias taken off."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.plan import Solution
from gpuot.solvers.entropic.problem import Problem
from gpuot.solvers.entropic.solve import solve
from gpuot.solvers.entropic.starts import Start

REFINED_TOL = 1e-7
SLOWNESS = 100  # a generous guess at the value's error over `eps * marginal error ** 2`


class Divergence(NamedTuple):
    """The value, and the solutions between the measures and within each."""

    value: Array
    solutions: list[Solution]


def solve_divergence(
    problem: Problem,
    within: tuple[Geometry, Geometry],
    reg: float,
    tol: float,
    monitor: Monitor,
    start: Start | None,
) -> Divergence:
    """`within` holds the costs from each measure to itself. Only `problem` reports to `monitor`."""
    source, target = problem.source, problem.target
    problems = [problem] + [
        replace(
            problem.on(geometry, side.weights, side.weights),
            symmetric=source.marginal == target.marginal,
        )
        for geometry, side in zip(within, (source, target), strict=True)
    ]
    monitors = [monitor, Monitor(monitor.max_iter), Monitor(monitor.max_iter)]

    def solve_all(tol: float, starts: list[Start | None]) -> Divergence:
        solutions = [
            Solution(each, solve(each, reg, tol, watcher, first), reg)
            for each, watcher, first in zip(problems, monitors, starts, strict=True)
        ]
        # The constants that the duals leave out add up to minus the divergence's mass term.
        across, first, second = (solution.iterate.dual for solution in solutions)
        value, noise = (
            across - (first + second) / 2,
            sum(each.iterate.dual_noise for each in solutions),
        )
        return Divergence(np.where(np.abs(value) > noise, value, 0.0), solutions)

    divergence = solve_all(tol, [start, None, None])
    # For near measures this is a small difference of large terms, which need more digits.
    iterates = [solution.iterate for solution in divergence.solutions]
    doubt = sum(
        reg * it.sent.sum(axis=1) * (it.rounding / 8 + SLOWNESS * it.error**2) for it in iterates
    )
    needs_digits = tol > REFINED_TOL and bool((np.abs(divergence.value) < 100 * doubt).any())
    if needs_digits and min(watcher.left for watcher in monitors) > 0:
        return solve_all(REFINED_TOL, [Start(it.g, reg) for it in iterates])
    return divergence
