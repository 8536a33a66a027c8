"""Where the Sinkhorn loop starts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Coarse, evenly
from gpuot.solvers.entropic.annealing import Task
from gpuot.solvers.entropic.marginals import KL, TV
from gpuot.solvers.entropic.problem import Iterate, Problem

EASY_SHARE = 1 / 30  # of the cost's spread: the eps that is easy from a flat potential
RESOLUTION = 0.1  # of the gap between a coarse row's best columns: the least eps it resolves


class Start(NamedTuple):
    """A column potential, and the `eps` at which it is known to be good. None marks a guess."""

    g: Array
    eps: float | None = None

    def single(self, index: int) -> "Start":
        """The start of one problem of the batch."""
        return Start(self.g[index : index + 1], self.eps)


def flat_start(problem: Problem, task: Task) -> Start:
    """The constant potential at which soft marginals of unequal mass would agree."""
    source, target = problem.source, problem.target
    g, eps = np.zeros_like(target.weights, order="C"), EASY_SHARE * task.spread
    soft = [side.marginal for side in (source, target) if isinstance(side.marginal, KL | TV)]
    if not soft or not problem.built_in:
        return Start(g, eps)
    imbalance = np.log(source.weights.sum(axis=1) / target.weights.sum(axis=1))[:, None]
    if isinstance(soft[0], KL):
        return Start(g - imbalance / sum(1 / marginal.rho for marginal in soft), eps)
    sign = np.where(np.abs(imbalance) > 1e-12, np.sign(imbalance), 0.0)
    return Start(g - sign * min(marginal.rho for marginal in soft), eps)


def coarse_start(
    problem: Problem,
    task: Task,
    coarse: Coarse,
    solve: Callable[[Problem, float, Start | None], Iterate],
) -> Start:
    """The coarse problem's potential, at the least `eps` that it can resolve."""
    small = problem.on(coarse.geometry, coarse.a, coarse.b)
    eps = max(task.reg, task.spread / 100)
    solved = solve(small, eps, None)
    if task.reg < task.spread / 20:
        # Below the gap between a row's best few columns, a coarse plan says nothing new.
        block = next(coarse.geometry.blocks(evenly(coarse.a.shape[1], 512)))
        prices = np.sort(block.costs[0] - solved.plain, axis=1)[:, :4]
        gap = float(np.median(prices[:, -1] - prices[:, 0]))
        finest = max(task.reg, min(RESOLUTION * gap, EASY_SHARE * task.spread))
        if finest < 2 * task.reg:
            finest = task.reg
        if finest != eps and (finest == task.reg or not eps / 2 < finest < 2 * eps):
            eps, solved = finest, solve(small, finest, Start(solved.plain, finest))
    softmin = coarse.bridge.softmin(small.source.fold(solved.f, eps), eps)
    return Start(problem.target.update(softmin, eps), eps)
