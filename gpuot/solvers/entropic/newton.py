"""The second-order part of a step.

Sinkhorn quickly fixes each point against its neighbours, and only slowly moves whole regions. So
after the plain step, Newton's method moves the row potential by one amount in each group of rows.
Its matrix is the Laplacian of a graph in which two groups are linked by the columns they share.

With a few hundred groups that costs less than a sweep, and removes nearly all the slow modes. When
`eps` is far below the size of a group the plan is sparse, and each row becomes its own group.
"""

from collections.abc import Callable

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import DenseShares, Shares
from gpuot.solvers.entropic.marginals import Partial
from gpuot.solvers.entropic.problem import TINY, Iterate, Problem

type Solve = Callable[[Array], Array]

LEAST_DAMPING = 1e-13
LEAST_SLOPE = 1e-12
MOST_PINNING_ROUNDS = 6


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
        return np.maximum(groups.sums(by_row), 0.0)

    def solver(self, shares: Shares, coupled: Array, grounded: Array) -> Solve:
        """Solves with the Laplacian of `shares.links(coupled)`, plus `diag(grounded)`."""
        assert isinstance(shares, DenseShares)
        matrix = -shares.links(coupled)
        diagonal = np.arange(matrix.shape[1], like=matrix)
        # Summing the links, not subtracting from the total, keeps weak links from cancelling.
        matrix[:, diagonal, diagonal] = 0
        matrix[:, diagonal, diagonal] = grounded - matrix.sum(axis=2)
        return lambda right: self.problem.geometry.backend.solve(matrix, right)

    @property
    def steps_per_read(self) -> int:
        """See `Backend.steps_per_read`."""
        return self.problem.geometry.backend.steps_per_read

    @property
    def exact(self) -> bool:
        """Whether every row is its own group."""
        groups = self.problem.geometry.groups
        return groups is not None and groups.single

    def step(self, iterate: Iterate, from_sweep: Shares | None, reach: Array) -> Array:
        """The next column potential. No group moves by more than `reach` times `eps`."""
        shares = self.shares(iterate, from_sweep)
        if shares is None:
            return iterate.plain
        unit = np.maximum(iterate.sent.sum(axis=1, keepdims=True), TINY)
        sent, wanted = iterate.sent / unit, iterate.wanted / unit
        group_mass = self.group_sums(sent)
        demand = shares.collect(wanted - iterate.received / unit)
        if self.problem.balanced:
            demand -= group_mass * demand.sum(axis=1, keepdims=True)  # nothing but rounding
        # By the maximum principle this damping bounds the step, and it fades with the error.
        grounded = np.abs(demand) / reach[:, None] + LEAST_DAMPING * group_mass + 1e-30
        if self.problem.balanced:
            shift = self.solver(shares, wanted, grounded)(demand)
            shift -= _total(group_mass * shift)
        else:
            shift = self._soft_shift(iterate, shares, sent, wanted, demand, grounded)
        moved = iterate.column_softmin + self.eps * shares.spread(shift)
        return self.problem.target.update(moved, self.eps)

    def _soft_shift(
        self,
        iterate: Iterate,
        shares: Shares,
        sent: Array,
        wanted: Array,
        demand: Array,
        damping: Array,
    ) -> Array:
        """The step where potentials follow their softmin only in part, which lets mass leak."""
        source, target, eps = self.problem.source, self.problem.target, self.eps
        rows = source.marginal.linearise(iterate.row_softmin, source.weights, eps)
        columns = target.marginal.linearise(iterate.column_softmin, target.weights, eps)
        row_offset, column_offset = np.zeros_like(sent), np.zeros_like(wanted)
        group_mass = self.group_sums(sent)
        reading_is_free = self.steps_per_read == 1
        # A step through a limit would be wasted, so pin each point that meets one and solve again.
        for _ in range(MOST_PINNING_ROUNDS):
            row_slope = self.group_sums(sent * rows.slope) / np.maximum(group_mass, TINY)
            stiffness = group_mass * (1 / np.clip(row_slope, LEAST_SLOPE, 1.0) - 1)
            coupled = wanted * columns.slope
            leak, pushed = shares.collect(wanted - coupled), wanted * column_offset
            solve = self.solver(shares, coupled, damping + leak + stiffness)
            right = demand
            if self.exact:
                right = demand + shares.collect(pushed) - stiffness * row_offset
            shift, level = solve(right), 0.0
            if isinstance(target.marginal, Partial):
                # The total is fixed, so the cap on the potential moves too: a rank-one term.
                response = solve(leak)
                spare = np.maximum(_total(leak * (1 - response)), 1e-30)
                level = (_total(leak * shift) - _total(pushed)) / spare
                shift += level * response
            if not self.exact or (rows.room is None and columns.room is None):
                break
            free = rows.slope.sum() + columns.slope.sum()
            rows, row_offset = rows.pin(-shift, row_offset)
            columns, column_offset = columns.pin(shares.spread(shift) - level, column_offset)
            if reading_is_free and rows.slope.sum() + columns.slope.sum() == free:
                break
        return shift


def _total(array: Array) -> Array:
    return array.sum(axis=1, keepdims=True)
