"""Newton's step with every row as its own group, on a sparse sketch of the plan. On the host."""

from dataclasses import dataclass

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend, Shares
from gpuot.geometry.base import Entries
from gpuot.solvers.entropic.newton import Newton, Solve
from gpuot.solvers.entropic.problem import TINY, Iterate, Problem


@dataclass(frozen=True)
class SparseShares:
    """`Shares` of one problem, as a list of entries."""

    entries: Entries
    shape: tuple[int, int]
    backend: Backend

    def collect(self, by_column: Array) -> Array:
        """`shares @ by_column`."""
        rows, columns, values = self.entries
        terms = values * self.backend.to_host(by_column)[0, columns]
        return self.backend.asarray(np.bincount(rows, terms, self.shape[0])[None])

    def spread(self, by_group: Array) -> Array:
        """`shares.T @ by_group`."""
        rows, columns, values = self.entries
        transposed = SparseShares(Entries(columns, rows, values), self.shape[::-1], self.backend)
        return transposed.collect(by_group)


class SparseNewton(Newton):
    """See `Newton`. `detail` is the number of entries that the sketch keeps for each point."""

    def __init__(self, problem: Problem, eps: float, detail: int) -> None:
        super().__init__(problem, eps)
        _, n, m = problem.geometry.shape
        self.width = min(m, detail * max(m, n) // n)  # enough for the columns to get theirs too

    def shares(self, iterate: Iterate, from_sweep: Shares | None) -> SparseShares:
        geometry = self.problem.geometry
        return SparseShares(self.sketch(iterate, 0), geometry.shape[1:], geometry.backend)

    def sketch(self, iterate: Iterate, index: int) -> Entries:
        """The shares of one problem of the batch."""
        geometry, eps, chosen = (
            self.problem.geometry.problem(index),
            self.eps,
            slice(index, index + 1),
        )
        h, sent = self.problem.target.fold(iterate.g, eps)[chosen], iterate.sent[index]
        sent = geometry.backend.to_host(sent)
        rows, columns, values = geometry.sketch(h, eps, self.width)
        held = sent[rows] > 0
        rows, columns, values = rows[held], columns[held], values[held] * sent[rows[held]]
        values /= np.maximum(np.bincount(columns, values, h.shape[1]), TINY)[columns]
        return Entries(rows, columns, values)

    @property
    def steps_per_read(self) -> int:
        return 1

    @property
    def exact(self) -> bool:
        return True

    def group_sums(self, by_row: Array) -> Array:
        return by_row

    def solver(self, shares: Shares, coupled: Array, grounded: Array) -> Solve:
        from gpuot.solvers.laplacian import laplacian_solver  # it imports Numba and SciPy

        # The links between rows would be far denser than the graph of rows and columns.
        assert isinstance(shares, SparseShares)
        (rows, columns, values), (n, m), backend = shares.entries, shares.shape, shares.backend
        weights = values * backend.to_host(coupled)[0, columns]
        ground = np.append(backend.to_host(grounded)[0], np.full(m, 1e-30))
        solve = laplacian_solver(rows, n + columns, weights, ground)
        return lambda right: backend.asarray(
            solve(np.pad(backend.to_host(right)[0], (0, m)))[None, :n]
        )
