"""A plan that is a short list of entries."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Entries, Geometry

if TYPE_CHECKING:
    from gpuot.solvers.exact.problem import Vertex


@dataclass(frozen=True)
class SparsePlan:
    """The entries of a whole batch, on the host. One of no mass still says who belongs to whom."""

    geometry: Geometry
    problems: Array
    rows: Array
    columns: Array
    masses: Array
    costs: Array
    f: Array
    g: Array

    @classmethod
    def of(cls, geometry: Geometry, vertex: "Vertex") -> Self:
        """Without the vertex's padding."""
        used = vertex.rows >= 0
        rows, columns, masses, costs = (field[used] for field in vertex[:4])
        return cls(geometry, used.nonzero()[0], rows, columns, masses, costs, vertex.f, vertex.g)

    @property
    def backend(self) -> Backend:
        return self.geometry.backend

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.f), self.f.shape[1], self.g.shape[1]

    @cached_property
    def T(self) -> "SparsePlan":
        return SparsePlan(
            self.geometry.T,
            self.problems,
            self.columns,
            self.rows,
            self.masses,
            self.costs,
            self.g,
            self.f,
        )

    @cached_property
    def moving(self) -> Array:
        """The entries with mass, in the order of a CSR array."""
        _, n, m = self.shape
        held = np.flatnonzero(self.masses)
        return held[np.argsort(((self.problems * n + self.rows) * m + self.columns)[held])]

    def by_problem(self) -> Array:
        """`moving` with a row for each problem. A short row repeats its last entry."""
        starts = np.searchsorted(self.problems[self.moving], np.arange(len(self.f) + 1))
        places = starts[:-1, None] + np.arange(np.diff(starts).max())
        return self.moving[np.minimum(places, starts[1:, None] - 1)]

    def row_sums(self) -> Array:
        problems, n, _ = self.shape
        return (
            np.bincount(self.problems * n + self.rows, self.masses, problems * n).reshape(-1, n)
            * 1.0
        )

    @cached_property
    def conditional(self) -> tuple[Array, Array, Array, Array]:
        """Problems, rows, columns and shares. A row with no mass goes to its cheapest column."""
        sums = self.row_sums()
        own, counts = sums[self.problems, self.rows], np.zeros(sums.shape, np.int64)
        np.add.at(counts, (self.problems, self.rows), 1)
        shares = np.where(own > 0, self.masses / own, 1 / counts[self.problems, self.rows])
        parts = [(self.problems, self.rows, self.columns, shares)]
        for index in np.flatnonzero(~counts.all(axis=1)).tolist():
            found = self.geometry.problem(index).cheapest(self.g[index], 1)
            rows = np.flatnonzero((counts[index] == 0) & (found.costs[:, 0] < np.inf))
            parts.append(
                (np.full_like(rows, index), rows, found.columns[rows, 0], np.ones(len(rows)))
            )
        problems, rows, columns, shares = map(np.concatenate, zip(*parts, strict=True))
        return problems, rows, columns, shares

    def _product(
        self, problems: Array, rows: Array, columns: Array, weights: Array, values: Array
    ) -> Array:
        from scipy.sparse import coo_array

        (size, n, m), values = self.shape, self.backend.to_host(values)
        at = problems * n + rows, problems * m * (len(values) > 1) + columns
        matrix: Any = coo_array((weights, at), (size * n, len(values) * m))
        product = matrix @ values.reshape(len(values) * m, values.shape[2])
        return self.backend.asarray(product.reshape(size, n, values.shape[2]))

    def row_means(self, values: Array) -> Array:
        return self._product(*self.conditional, values)

    def times(self, values: Array) -> Array:
        return self._product(self.problems, self.rows, self.columns, self.masses, values)

    def cost(self) -> Array:
        spent = np.where(self.masses > 0, self.masses * self.costs, 0.0)
        return np.bincount(self.problems, spent, len(self.f)) * 1.0

    def dense(self) -> Array:
        plan = np.zeros(self.shape)
        np.add.at(plan, (self.problems, self.rows, self.columns), self.masses)
        return plan

    def entries(self, chosen: Array, floor: float) -> Iterator[tuple[Array, Entries]]:
        kept = np.isin(self.rows, chosen, kind="table") & (self.masses > 0)
        yield self.problems[kept], Entries(self.rows[kept], self.columns[kept], self.masses[kept])

    def sample(self, index: int, count: int, random: np.random.Generator) -> Array:
        own = self.moving[self.problems[self.moving] == index]
        if not len(own):
            raise ValueError("the plan has no mass, so there is nothing to sample")
        drawn = random.choice(own, count, p=self.masses[own] / self.masses[own].sum())
        return np.stack([self.rows[drawn], self.columns[drawn]], axis=1)
