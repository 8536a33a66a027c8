"""The one Sinkhorn loop, at a fixed `eps`.

Each iteration is a sweep, a Newton correction and an Anderson extrapolation. A leap that does not
raise the dual objective is pulled back toward the plain step, which always does. Decisions about a
single problem are masks, so that a device need not wait for Python to read them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import History, Precision
from gpuot.solvers.entropic.newton import Newton
from gpuot.solvers.entropic.problem import TINY, Iterate, Operator, Problem

import os
DEPTH = int(os.environ.get("DEPTH", 12))
FIRST_CAUTION = float(os.environ.get("FC", 0.03))
RETREAT = float(os.environ.get("RETREAT", 0.25))
UP = float(os.environ.get("UP", 4))
DOWN = float(os.environ.get("DOWN", 0.25))
NOAA = int(os.environ.get("NOAA", 0))


@dataclass
class Sinkhorn:
    """The loop's settings. `precision` and `newton` may be changed while it runs."""

    problem: Problem
    operator: Operator
    eps: float
    tol: float
    precision: Precision
    newton: Newton | None

    def run(self, g: Array) -> Iterator[Iterate]:
        """Yield the best iterate after each sweep. A problem that meets `tol` stays put."""
        problem, backend, eps = self.problem, self.problem.geometry.backend, self.eps
        trial, shares = problem.evaluate(self.operator, g, eps, self.precision)
        best, kept = trial, np.ones_like(trial.dual, dtype=bool)
        caution = np.full_like(trial.dual, FIRST_CAUTION)
        yield best

        history, newton = History.empty(g, DEPTH), self.newton
        while True:
            if newton is not self.newton:
                history, newton = History.empty(g, DEPTH), self.newton
            g = best.plain + RETREAT * (g - best.plain)
            if backend.steps_per_read > 1 or kept.any():
                step = trial.plain
                if problem.symmetric:
                    step = (trial.f + trial.g) / 2
                elif newton is not None:
                    step = newton.step(trial, shares, caution * np.minimum(trial.error, 1.0))
                mass = np.maximum(trial.wanted.sum(axis=1, keepdims=True), TINY)
                residual = (step - trial.g) / eps * np.sqrt(trial.wanted / mass)
                if NOAA and (type(newton) is not Newton or problem.geometry.groups.size == problem.geometry.shape[1]) and trial.error[0] > 10.**-NOAA: history.count[:] = 0
                g = np.where(kept[:, None], backend.extrapolate(history, step, residual), g)
            history.count[:] *= kept
            del shares  # it is large, and the next sweep makes another

            trial, shares = problem.evaluate(self.operator, g, eps, self.precision)
            leapt, kept = kept, self._is_better(trial, best)
            caution = np.where(leapt, np.where(kept, DOWN, UP), 1.0) * caution
            best = trial.where(kept, best)
            yield best

    def _is_better(self, trial: Iterate, best: Iterate) -> Array:
        gain, noise = trial.dual - best.dual, trial.dual_noise + best.dual_noise
        no_worse = (gain >= -noise) & (trial.error < 2 * best.error)
        better = (gain > noise) | no_worse | (trial.error <= self.tol)
        return np.logical_and(better & np.isfinite(trial.dual + trial.error), ~(best.error <= self.tol))
