"""The second-order part of a step.

Sinkhorn quickly fixes each point against its neighbours, and only slowly moves whole regions. So
after the plain step, Newton's method moves the row potential by one amount in each group of rows.
Its matrix is the Laplacian of a graph in which two groups are linked by the columns they share.

With a few hundred groups that costs less than a sweep, and removes nearly all the slow modes. When
`eps` is far below the size of a group the plan is sparse, and each row becomes its own group.
"""

from collections.abc import Callable

import numpy as np

from gpuot.backends.costs import Array, Groups
from gpuot.backends.protocol import Backend, Shares
from gpuot.solvers.entropic.marginals import Partial
from gpuot.solvers.entropic.problem import TINY, Iterate, Problem

type Solve = Callable[[Array], Array]

LEAST_DAMPING = 1e-13
LEAST_SLOPE = 1e-12


class Newton:
    """Corrects the plain step of one problem. Masses are taken relative to the plan's."""

    def __init__(self, problem: Problem, eps: float) -> None:
        self.problem, self.eps = problem, eps

    def shares(self, iterate: Iterate, from_sweep: Shares | None) -> Shares | None:
        """The plan by groups of rows."""
        return from_sweep

    def group_sums(self, by_row: Array) -> Array:
        """Add up over each group of rows."""
        groups = self.problem.geometry.groups
        assert groups is not None
        return _group_sums(by_row, groups, self.problem.geometry.backend)

    def solver(self, shares: Shares, coupled: Array, grounded: Array) -> Solve:
        """Solves with the Laplacian of `shares.links(coupled)`, plus `diag(grounded)`."""
        matrix = -shares.links(coupled)
        diagonal = np.arange(matrix.shape[1], like=matrix)
        # Summing the links, not subtracting from the total, keeps weak links from cancelling.
        matrix[:, diagonal, diagonal] = 0
        matrix[:, diagonal, diagonal] = grounded - matrix.sum(axis=2)
        return lambda right: self.problem.geometry.backend.solve(matrix, right)

    def step(self, iterate: Iterate, from_sweep: Shares | None, damping: Array) -> Array:
        """The next column potential. `damping` runs from 0 (Newton) past 1 (plain Sinkhorn)."""
        source, target, eps = self.problem.source, self.problem.target, self.eps
        shares = self.shares(iterate, from_sweep)
        if shares is None:
            return iterate.plain
        unit = np.maximum(iterate.sent.sum(axis=1, keepdims=True), TINY)
        sent, wanted = iterate.sent / unit, iterate.wanted / unit
        group_mass = self.group_sums(sent)
        right = shares.collect(wanted - iterate.received / unit)
        grounded = np.maximum(damping, LEAST_DAMPING)[:, None] * group_mass + 1e-30
        if self.problem.balanced:
            right = right - group_mass * right.sum(axis=1, keepdims=True)
            coupled, loose = wanted, None
        else:
            # A point whose potential follows its softmin only in part lets mass leak.
            row_slope = source.marginal.slope(iterate.row_softmin, source.weights, eps)
            stiff = self.group_sums(sent * row_slope) / np.maximum(group_mass, TINY)
            coupled = wanted * target.marginal.slope(iterate.column_softmin, target.weights, eps)
            loose = shares.collect(wanted - coupled)
            grounded += loose + group_mass * (1 / np.maximum(stiff, LEAST_SLOPE) - 1)

        solve = self.solver(shares, coupled, grounded)
        shift = solve(right)
        if loose is not None and isinstance(target.marginal, Partial):
            # The total is fixed, so what leaks from one group reaches the others: a rank-one term.
            response = solve(loose)
            spare = np.maximum((loose * (1 - response)).sum(axis=1, keepdims=True), 1e-30)
            shift = shift + response * (loose * shift).sum(axis=1, keepdims=True) / spare
        return target.update(iterate.column_softmin + eps * shares.spread(shift), eps)


def _group_sums(by_row: Array, groups: Groups, backend: Backend) -> Array:
    return np.add.reduceat(by_row[:, backend.asarray(groups.order)], groups.starts[:-1], axis=1)
