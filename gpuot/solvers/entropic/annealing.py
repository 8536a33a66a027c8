"""Runs the Sinkhorn loop over a falling `eps`, choosing its precision and its Newton step."""

import math
from dataclasses import dataclass, field

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Precision
from gpuot.geometry.gibbs import GibbsKernel
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.newton import Newton
from gpuot.solvers.entropic.problem import Iterate, Problem
from gpuot.solvers.entropic.sinkhorn import Sinkhorn
from gpuot.solvers.entropic.sparse_newton import SparseNewton

import os
COOLING = float(os.environ.get("COOL", 4))  # the most that eps falls by in one stage
STEPS_PER_STAGE = 100
PATIENCE = int(os.environ.get("PAT", 10))  # iterations in which the error should fall by STALL
STALL = float(os.environ.get("STALL", 4))
STOL = float(os.environ.get("STOL", 3e-2))
SPOW = float(os.environ.get("SPOW", 0.5))
PRED = float(os.environ.get("PRED", 1))


def schedule(start: float, reg: float, tol: float) -> list[tuple[float, float]]:
    """Each stage's `eps` and tolerance, from about `start` down to `reg`."""
    count = math.ceil(math.log(max(start / reg, 1.0), COOLING) - 0.3)
    levels = [reg * (start / reg) ** (1 - stage / count) for stage in range(count)]
    # Mass left misplaced costs more iterations to move at every later stage.
    return [(eps, max(tol, STOL * (reg / eps) ** SPOW * (reg/start)**SPOW)) for eps in levels] + [(reg, tol)]


@dataclass
class Annealer:
    """Solves one problem, or a batch in step, and remembers what each stage taught it."""

    problem: Problem
    monitor: Monitor
    float32_limit: float  # the largest eps at which float32 keeps the value's digits
    shared_kernel: bool = False
    sparse: bool = field(default=False, init=False)
    float32_noise: float = field(default=0.0, init=False)  # its rounding, times eps

    def anneal(self, g: Array, stages: list[tuple[float, float]], last_steps: int) -> Iterate:
        """Go through the stages. Whatever the budget, the iterate returned is the last stage's."""
        solved: list[tuple[float, Array]] = []
        for eps, tol in stages[:-1]:
            if self.monitor.left > 1:
                steps = min(STEPS_PER_STAGE, self.monitor.left - 1)
                g = self.stage(_predict(solved, g, eps), eps, tol, steps).plain
                solved = [*solved[-1:], (eps, g)]
        eps, tol = stages[-1]
        return self.stage(_predict(solved, g, eps), eps, tol, last_steps)

    def stage(self, g: Array, eps: float, tol: float, steps: int) -> Iterate:
        """Iterate at one `eps` until `tol` is met, rounding forbids it, or the steps run out."""
        problem, monitor = self.problem, self.monitor
        operator = GibbsKernel.build(problem.geometry, eps) if self.shared_kernel else problem.geometry
        loop = Sinkhorn(problem, operator, eps, tol, self._precision(eps), self._newton(eps))
        between_reads, errors = problem.geometry.backend.steps_per_read, []
        last = monitor.used + min(steps, monitor.left)
        iterates = loop.run(g)
        while True:
            unread = [next(iterates) for _ in range(min(between_reads, last - monitor.used))]
            worst = [np.stack([it.error.max(), it.rounding.max()]) for it in unread]
            for error, rounding in problem.geometry.backend.to_host(np.stack(worst)).tolist():
                monitor.record(eps, error)
                errors.append(error)
            best = unread[-1]
            if error <= tol:
                return best
            if loop.precision is np.float32 and not error > 4 * rounding + (rounding > tol) * 3 * tol:
                self.float32_noise, loop.precision = rounding * eps, np.float64
                if not rounding < 0.01:  # what float32 did cannot be trusted even as a start
                    self.float32_noise, iterates = math.inf, loop.run(g)
                    last += monitor.used == last
                errors.clear()
            elif len(errors) > PATIENCE and error * STALL > errors[-1 - PATIENCE]:
                if error < 4 * rounding:
                    return best
                if not self.sparse and self._may_go_sparse():
                    self.sparse = True
                    loop.newton = self._newton(eps)
            if monitor.used >= last:
                return best

    def _precision(self, eps: float) -> Precision:
        fits = 1e-30 < eps < min(self.float32_limit, 1e30) and self.float32_noise < 1e-3 * eps
        return np.float32 if fits and not self.sparse else np.float64

    def _newton(self, eps: float) -> Newton | None:
        if self.problem.size > 1:
            return None
        return (SparseNewton if self.sparse else Newton)(self.problem, eps)

    def _may_go_sparse(self) -> bool:
        geometry = self.problem.geometry
        return self.problem.size == 1 and (geometry.groups is None or geometry.groups.size < geometry.shape[1])


def _predict(solved: list[tuple[float, Array]], g: Array, eps: float) -> Array:
    """As `eps` falls the potential becomes linear in it, so follow the last two stages' line."""
    if len(solved) < 2:
        return g
    (older_eps, older), (newer_eps, newer) = solved
    return np.add(newer, PRED * (newer - older) * ((newer_eps - eps) / (older_eps - newer_eps)))
