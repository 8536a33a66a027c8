"""The one Sinkhorn loop, at a fixed `eps`.

Each iteration is a sweep, a correction of the slow modes and an Anderson extrapolation. A leap that
does not raise the dual objective is pulled back toward the plain step, which always does. Decisions
about a single problem are masks, so that a device need not wait for Python to read them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import History, Precision, Shares
from gpuot.solvers.entropic.marginals import KL, Partial
from gpuot.solvers.entropic.problem import TINY, Iterate, Operator, Problem

DEPTH, LEAST_DEPTH, HISTORY_BYTES = 12, 6, 2**29  # of Anderson's history
RETREAT = 0.25  # what is left of a failed leap on the next try
FIRST_REACH, GROW, SHRINK = 10.0, 3.0, 0.25  # Newton's trust radius, in eps
MOST_REACH = 1e7


class Corrector(Protocol):
    """Moves the slow modes, which the plain step hardly does."""

    @property
    def steps_per_read(self) -> int:
        """See `Backend.steps_per_read`."""

    @property
    def exact(self) -> bool:
        """Whether this is a full Newton step."""

    def step(self, iterate: Iterate, from_sweep: Shares | None, reach: Array) -> Array:
        """The next column potential. `reach` is a trust radius, in `eps`."""


@dataclass
class Sinkhorn:
    """The loop's settings. `precision` and `corrector` may be changed while it runs."""

    problem: Problem
    operator: Operator
    eps: float
    tol: float
    precision: Precision
    corrector: Corrector | None

    @property
    def steps_per_read(self) -> int:
        """See `Backend.steps_per_read`."""
        return (self.corrector or self.problem.geometry.backend).steps_per_read

    def run(self, g: Array) -> Iterator[Iterate]:
        """Yield the best iterate after each sweep. A problem that meets `tol` stays put."""
        problem, eps = self.problem, self.eps
        trial, shares = problem.evaluate(self.operator, g, eps, self.precision)
        best, kept = trial, np.ones_like(trial.dual, dtype=bool)
        reach = np.full_like(trial.dual, FIRST_REACH)
        depth = min(DEPTH, max(LEAST_DEPTH, HISTORY_BYTES // (2 * g.nbytes)))
        history, precision = History.empty(problem.joined(g), depth), self.precision
        while True:
            yield best
            if self._surely(kept):
                g = self._leap(trial, shares, reach, history)
            else:
                g = best.plain + (RETREAT * (g - best.plain) if problem.has_objective else 0.0)
                if not self._surely(~kept):
                    g = np.where(kept[:, None], self._leap(trial, shares, reach, history), g)
            history.steps[:] *= kept[: len(history.steps)]
            del trial, shares  # they are large, and the next sweep makes others

            if precision is not self.precision:
                # The old iterate must not win on its rounding errors.
                best, precision = best._replace(dual_noise=64 * best.dual_noise), self.precision
            trial, shares = problem.evaluate(self.operator, g, eps, precision)
            leapt, kept = kept, self._is_better(trial, best)
            if not problem.has_objective:  # the plain step may raise the error, and must be taken
                kept |= ~leapt & np.isfinite(trial.error) & ~(best.error <= self.tol)
            reach = np.minimum(
                reach * np.where(leapt, np.where(kept, GROW, SHRINK), 1.0), MOST_REACH
            )
            best = trial if self._surely(kept) else trial.where(kept, best)

    def _surely(self, mask: Array) -> bool:
        """Whether it holds for every problem, if that can be seen without waiting for a device."""
        return self.steps_per_read == 1 and bool(mask.all())

    def _leap(self, trial: Iterate, shares: Shares | None, reach: Array, history: History) -> Array:
        return self._translate(trial, self._extrapolate(trial, shares, reach, history))

    def _extrapolate(
        self, trial: Iterate, shares: Shares | None, reach: Array, history: History
    ) -> Array:
        if self.problem.symmetric:
            step = (trial.f + trial.g) / 2
        elif self.corrector is None:
            step = trial.plain
        else:
            step = self.corrector.step(trial, shares, reach)
            if self.corrector.exact:  # older steps have nothing to add
                return step
        mass = np.maximum(trial.wanted.sum(axis=1, keepdims=True), TINY)
        residual = step - trial.g
        residual *= np.sqrt(trial.wanted)
        residual /= self.eps * np.sqrt(mass)
        joined = map(self.problem.joined, (step, residual))
        return self.problem.geometry.backend.extrapolate(history, *joined).reshape(step.shape)

    def _translate(self, trial: Iterate, leap: Array) -> Array:
        """If partial transport's total is the error and is far from changing, go straight there."""
        source, marginal = self.problem.source, self.problem.target.marginal
        if not isinstance(marginal, Partial):
            return leap
        level = marginal.level(trial.row_softmin, source.weights, self.eps)
        imbalance = np.abs(marginal.mass / trial.sent.sum(axis=1) - 1)
        far = (np.abs(level[:, 0]) > self.eps) & (imbalance > trial.measured_error / 3)
        return np.where(far[:, None], trial.g + level, leap)

    def _gain(self, trial: Iterate, best: Iterate) -> tuple[Array, Array]:
        """How much the dual objective rose, and the noise in that."""
        gain, noise = trial.dual - best.dual, trial.dual_noise + best.dual_noise
        source, target = self.problem.source.marginal, self.problem.target.marginal
        if not (isinstance(source, KL) and isinstance(target, KL)):
            return gain, noise
        # When nearly all mass is destroyed, the dual is a constant that hides this small term.
        old, new = (
            source.rho * each.sent.sum(axis=1) + (target.rho + self.eps) * each.wanted.sum(axis=1)
            for each in (best, trial)
        )
        finer = old * (trial.rounding + best.rounding)
        return np.where(finer < noise, old - new, gain), np.minimum(finer, noise)

    def _is_better(self, trial: Iterate, best: Iterate) -> Array:
        gain, noise = self._gain(trial, best)
        no_worse = (gain >= -noise) & (trial.error < 2 * best.error)
        better = (gain > noise) | no_worse | (trial.error <= self.tol)
        return better & np.isfinite(trial.dual + trial.error) & ~(best.error <= self.tol)
