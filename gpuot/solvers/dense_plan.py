"""A plan that is held as an array."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Entries, chunks
from gpuot.solvers.answer import entries_of


@dataclass(frozen=True)
class DensePlan:
    """(problems, rows, columns) masses. A row with none takes the mean over all the mass."""

    backend: Backend
    masses: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        problems, n, m = self.masses.shape
        return problems, n, m

    @property
    def T(self) -> "DensePlan":
        return DensePlan(self.backend, self.masses.swapaxes(1, 2))

    def row_sums(self) -> Array:
        return self.masses.sum(axis=2)

    def row_means(self, values: Array) -> Array:
        sums, products = self.row_sums()[:, :, None], self.times(values)
        overall = products.sum(axis=1, keepdims=True) / np.maximum(
            sums.sum(axis=1, keepdims=True), 1e-300
        )
        return np.where(sums > 0, products / sums, overall)

    def times(self, values: Array) -> Array:
        return self.masses @ values

    def dense(self) -> Array:
        return self.masses.copy()

    def entries(self, chosen: Array, floor: float) -> Iterator[tuple[Array, Entries]]:
        for rows in chunks(chosen, self.masses[:, 0].size):
            yield entries_of(rows, self.backend.to_host(self.masses[:, rows]), floor)

    def sample(self, index: int, count: int, random: np.random.Generator) -> Array:
        masses = self.backend.to_host(self.masses[index])
        drawn = random.choice(masses.size, count, p=masses.ravel() / masses.sum())
        return np.stack(np.unravel_index(drawn, masses.shape), axis=1)
