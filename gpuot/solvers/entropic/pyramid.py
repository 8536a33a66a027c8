"""Solves a problem on ever finer grids. Each gives the next its start, and its multigrid levels."""

import math
from dataclasses import dataclass
from functools import cached_property

from gpuot.geometry.base import Coarser
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.annealing import Annealer, Task
from gpuot.solvers.entropic.multigrid import Level
from gpuot.solvers.entropic.problem import Problem
from gpuot.solvers.entropic.starts import Start, flat_start

TIGHTEST, LOOSEST = 3e-4, 3e-3  # tolerances of a level
LEVEL_STEPS = 40


@dataclass(frozen=True)
class Pyramid:
    """The coarser versions of a problem. Nothing is solved until it is asked for."""

    problem: Problem
    task: Task
    coarser: Coarser

    @classmethod
    def under(cls, problem: Problem, task: Task) -> "Pyramid | None":
        """None if the cost has no coarser version, or a marginal may be tied to its points."""
        coarser = problem.geometry.coarser() if problem.built_in else None
        return coarser and cls(problem, task, coarser)

    @cached_property
    def levels(self) -> list[Level]:
        """See `Ladder`."""
        geometry, transfer, least_eps, _ = self.coarser
        a, b = (
            transfer.restrict(side.weights) for side in (self.problem.source, self.problem.target)
        )
        tol = min(max(self.task.tol, TIGHTEST), LOOSEST)
        small = self.problem.on(geometry.accurate_to(tol), a, b)
        task = Task(max(self.task.reg, least_eps), tol, self.task.spread)
        below = Pyramid.under(small, task)
        g = below.start.g if below else flat_start(small, task).g
        annealer = Annealer(small, task, Monitor(LEVEL_STEPS), below, settles_for=math.inf)
        solved = annealer.anneal(g, task.reg, LEVEL_STEPS)
        level = Level.of(small, task.reg, solved, transfer)
        return [level, *(below.levels if below else [])]

    @property
    def smooth_from(self) -> float:
        """See `Ladder`."""
        return self.coarser.finer_least_eps / 10

    @property
    def start(self) -> Start:
        """The potential of the level below."""
        g = self.coarser.transfer.prolong(self.levels[0].plain, smooth=True)
        return Start(g, max(self.task.reg, self.coarser.finer_least_eps / 2))
