"""Runs the Sinkhorn loop over a falling `eps`, choosing its precision and its Newton step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Precision
from gpuot.geometry.gibbs import GibbsKernel
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.joint_newton import JointNewton
from gpuot.solvers.entropic.multigrid import Ladder, Level, Multigrid
from gpuot.solvers.entropic.newton import Newton
from gpuot.solvers.entropic.problem import Iterate, Operator, Problem
from gpuot.solvers.entropic.sinkhorn import Corrector, Sinkhorn
from gpuot.solvers.entropic.sparse_newton import SparseNewton

COOLING = 5.0  # about what eps is divided by from one stage to the next
STEPS_PER_STAGE = 100
NEAR_ROUNDING = 30  # a stall within this factor of the rounding error is the end
FIRST_DETAIL, MOST_SKETCHED = 24, 2**22
MOST_SMOOTH, MOST_JOINT = 2**18, 2**15  # rows, for a sparse step where the plan is not sparse
LONG_PATIENCE = 40
PATIENCE, STALL = 8, 4.0  # the loop has stalled if in so many steps the error falls less than this


class Task(NamedTuple):
    """What a solve aims at, and the spread of its cost."""

    reg: float
    tol: float
    spread: float

    def stages(self, start: float) -> list[tuple[float, float]]:
        """Each stage's `eps` and tolerance, from about `start` down to `reg`."""
        ratio = max(start / self.reg, 1.0)
        count = math.ceil(math.log(ratio, COOLING) - 0.3)
        # Mass that a stage leaves misplaced takes a later one far more steps to move.
        rough = max(self.tol, min(self.reg / max(self.spread, self.reg), 0.01))
        levels = [self.reg * ratio ** (1 - stage / count) for stage in range(count)]
        return [(eps, rough) for eps in levels] + [(self.reg, self.tol)]


def extrapolate(solved: list[tuple[float, Array]], eps: float) -> Array:
    """The potential at `eps`, from those at larger ones: as `eps` falls it becomes linear in it."""
    if len(solved) == 1:
        return solved[0][1]
    (older_eps, older), (newer_eps, newer) = solved[-2:]
    return newer + (newer - older) * ((newer_eps - eps) / (older_eps - newer_eps))


def _advance(
    loop: Sinkhorn, iterates: Iterator[Iterate], most: int
) -> tuple[Iterate, list[float], float]:
    """A few steps and one read: the last iterate, the errors until `tol` was met, the rounding."""
    worst = []
    for _ in range(min(loop.steps_per_read, most)):
        best = next(iterates)
        worst.append(np.stack([best.error, best.rounding]).max(axis=1))
    errors, roundings = loop.problem.geometry.backend.to_host(np.stack(worst)).T.tolist()
    met = next((at for at, error in enumerate(errors) if error <= loop.tol), len(errors))
    return best, errors[: met + 1], roundings[-1]


@dataclass
class Annealer:
    """Solves one problem, or a batch in step, and remembers what each stage taught it."""

    problem: Problem
    task: Task
    monitor: Monitor
    ladder: Ladder | None = None  # for multigrid, in place of Newton's groups
    settles_for: float = 0.0  # if set, a stall is not fought, and ends the solve at this error
    shared_kernel: bool = False
    maybe_solved: bool = False  # so that the very first iterate is worth a read
    detail: int = field(default=0, init=False)  # of the sparse Newton step; zero until it is needed
    warmer: list[Level] = field(default_factory=list, init=False)  # the stages so far, last first
    float32_noise: float = field(default=0.0, init=False)  # its rounding, times eps

    def anneal(self, g: Array, start: float, last_steps: int) -> Iterate:
        """Go from `start` to `reg`. Whatever the budget, the iterate returned is one at `reg`."""
        *stages, (reg, tol) = self.task.stages(start)
        solved: list[tuple[float, Array]] = []
        for eps, rough in stages:
            if self.monitor.left > 1:
                guess = extrapolate(solved, eps) if solved else g
                steps = min(STEPS_PER_STAGE, self.monitor.left - 1)
                iterate = self._stage(guess, eps, rough, steps)
                solved = [*solved[-1:], (eps, iterate.plain)]
                if self.ladder is not None:
                    self.warmer.insert(0, Level.of(self.problem, eps, iterate, None))
        return self._stage(extrapolate(solved, reg) if solved else g, reg, tol, last_steps)

    def _stage(self, g: Array, eps: float, tol: float, steps: int) -> Iterate:
        """Iterate at one `eps` until `tol` is met, rounding forbids it, or the steps run out."""
        monitor, corrector = self.monitor, self._corrector(eps)
        precision = self._precision(eps, corrector)
        loop = Sinkhorn(self.problem, self._operator(eps), eps, tol, precision, corrector)
        g = self.problem.centred(g)
        iterates, last = loop.run(g), monitor.used + min(steps, monitor.left)
        errors: list[float] = []
        while True:
            most = 1 if self.maybe_solved and not monitor.used else last - monitor.used
            best, read_errors, rounding = _advance(loop, iterates, most)
            error, single = read_errors[-1], loop.precision is np.float32
            if single and not (rounding < 0.01 and error < math.inf):
                # What float32 did is no good even as a start.
                self.float32_noise, loop.precision, iterates = math.inf, np.float64, loop.run(g)
                continue
            for read in read_errors:
                monitor.record(eps, read)
            if monitor.keep is not None and error < math.inf:
                monitor.keep(best.g, eps)
            errors += read_errors
            stalled = self._stalled(errors, eps)
            hopeless = not single and not NEAR_ROUNDING * rounding < error < math.inf
            if (
                error <= tol
                or monitor.used >= last
                or (stalled and (hopeless or error <= self.settles_for))
            ):
                return best
            if single and (stalled or error < 4 * rounding + 3 * tol * (2 * rounding > tol)):
                if len(errors) == 1:  # the start is better than a float32 step would leave it
                    iterates = loop.run(g)
                self.float32_noise, loop.precision, errors = rounding * eps, np.float64, []
            if stalled and self._refine(loop.corrector, eps):
                loop.corrector, errors = self._corrector(eps), []

    def _smooth(self, eps: float) -> bool:
        return self.ladder is not None and eps > self.ladder.smooth_from

    def _stalled(self, errors: list[float], eps: float) -> bool:
        # Where a sparse Newton step costs many plain ones, wait longer before taking it.
        patience = PATIENCE * self.problem.geometry.backend.steps_per_read
        if not self.detail and (self._smooth(eps) or (self.problem.coupled and not self.ladder)):
            patience = LONG_PATIENCE
        return len(errors) > patience and not errors[-1] * STALL < errors[-1 - patience]

    def _operator(self, eps: float) -> Operator:
        geometry = self.problem.geometry
        return GibbsKernel.build(geometry, eps) if self.shared_kernel else geometry

    def _corrector(self, eps: float) -> Corrector | None:
        if self.detail:
            return (JointNewton if self.problem.coupled else SparseNewton)(
                self.problem, eps, self.detail
            )
        if self.ladder is not None:
            return Multigrid(self.problem, eps, tuple(self.warmer), self.ladder)
        return Newton(self.problem, eps) if self.problem.size == 1 else None

    def _refine(self, corrector: Corrector | None, eps: float) -> bool:
        """Go from groups to a sketch, or to a finer sketch, if there is one to go to."""
        _, n, m = self.problem.geometry.shape
        if isinstance(corrector, SparseNewton):
            finer = corrector.width < m and 2 * corrector.width * n <= MOST_SKETCHED
        else:
            one = self.problem.size == 1 or self.problem.coupled
            finer = one and not self.settles_for and not (corrector and corrector.exact)
            if self._smooth(eps):  # multigrid will get there, in far less memory
                finer &= n * self.problem.size <= (
                    MOST_JOINT if self.problem.coupled else MOST_SMOOTH
                )
        if finer:
            self.detail = 2 * self.detail or FIRST_DETAIL
        return finer

    def _precision(self, eps: float, corrector: Corrector | None) -> Precision:
        # Where eps dwarfs the cost, a rounding error of a share of eps would swamp the value.
        in_range = (
            1e-30 < eps < min(10 * self.task.spread, 1e30) and self.float32_noise < 1e-3 * eps
        )
        sweeps_dominate = corrector is None or not corrector.exact
        in_range &= self.problem.geometry.visits_all_pairs  # the others work in float64 anyway
        return np.float32 if in_range and sweeps_dominate else np.float64
