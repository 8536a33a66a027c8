"""Corrects the slow modes of a Sinkhorn step with the plans of the same problem at larger `eps`.

Near the answer an iteration smooths the potential's error as heat would spread for a time `eps`. So
the whole step that is left is the integral of that heat flow over all times. Each level of a ladder
has about four times the last one's `eps`, and one sweep there gives one term of the integral.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Shares
from gpuot.geometry.base import Transfer
from gpuot.solvers.entropic.problem import TINY, Iterate, Problem

QUADRATURE = 2.0  # the weight of a level's term, for each unit by which `eps` grew
PROBE = 3e-3  # in eps: the size of the finite difference that stands for a derivative
MOST_RATIO = 1.0  # of a shortfall to the mass there; past this, a linear model says nothing


class Level(NamedTuple):
    """A solved problem, and the way to it from the level above: None if it has the same points."""

    problem: Problem
    eps: float
    g: Array
    plain: Array
    mass: Array
    transfer: Transfer | None

    @classmethod
    def of(
        cls, problem: Problem, eps: float, solved: Iterate, transfer: Transfer | None
    ) -> "Level":
        """With only what a step needs of the iterate."""
        return cls(problem, eps, solved.g, solved.plain, solved.wanted + TINY, transfer)

    def restrict(self, masses: Array) -> Array:
        """Masses of the level above, on this one."""
        return masses if self.transfer is None else self.transfer.restrict(masses)

    def smooth(self, change: Array) -> Array:
        """What an iteration here leaves of a small change in the potential."""
        step = (
            PROBE
            * self.eps
            / np.maximum(np.abs(self.problem.joined(change)).max(axis=1, keepdims=True), 1e-100)
        )
        return (self.problem.plain_step(self.g + step * change, self.eps) - self.plain) / step


class Ladder(Protocol):
    """The coarser versions of a problem."""

    @property
    def levels(self) -> Sequence[Level]:
        """Finest first. They are solved only when a step needs them."""

    @property
    def smooth_from(self) -> float:
        """The `eps` below which the plan is too sparse for multigrid to be of much use."""


@dataclass(frozen=True)
class Multigrid:
    """A `Corrector`."""

    problem: Problem
    eps: float
    warmer: Sequence[Level]  # on the same points, coolest first
    ladder: Ladder

    exact = False

    @property
    def steps_per_read(self) -> int:
        """See `Backend.steps_per_read`."""
        return self.problem.geometry.backend.steps_per_read

    def step(self, iterate: Iterate, from_sweep: Shares | None, reach: Array) -> Array:
        """The next column potential."""
        ladder, eps = [*self.warmer, *self.ladder.levels], self.eps
        shortfall, terms = iterate.wanted - iterate.received, []
        for level in ladder:
            shortfall, term = level.restrict(shortfall), None
            if level.eps > 1.5 * eps:
                change = level.smooth(np.clip(shortfall / level.mass, -MOST_RATIO, MOST_RATIO))
                if self.problem.balanced:  # the free constant would only grow
                    change -= ((change * level.mass).sum(axis=1) / level.mass.sum(axis=1))[:, None]
                shortfall = level.mass * change
                term, eps = change * (QUADRATURE * (level.eps - eps)), level.eps
            terms.append(term)

        total = None
        for level, term in zip(ladder[::-1], terms[::-1], strict=True):
            total = term if total is None else total if term is None else total + term
            if total is not None and level.transfer is not None:
                total = level.transfer.prolong(total)
        return iterate.plain if total is None else iterate.plain + total
