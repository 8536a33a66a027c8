"""A low-rank solve, as a result sees it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Entries, chunks
from gpuot.solvers.answer import Answer, entries_of
from gpuot.solvers.lowrank.solve import Found


@dataclass(frozen=True)
class LowRankPlan:
    """The factors are (problems, points, hubs)."""

    backend: Backend
    U: Array
    V: Array
    g: Array
    shares: tuple[Array, Array]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.U), self.U.shape[1], self.V.shape[1]

    @property
    def T(self) -> "LowRankPlan":
        return LowRankPlan(self.backend, self.V, self.U, self.g, self.shares[::-1])

    @property
    def _spreads(self) -> Array:
        """Where each hub sends a unit of mass."""
        return (self.V / self.V.sum(axis=1, keepdims=True)).swapaxes(1, 2)

    def row_sums(self) -> Array:
        return self.U.sum(axis=2)

    def row_means(self, values: Array) -> Array:
        return self.shares[0] @ (self._spreads @ values)

    def times(self, values: Array) -> Array:
        return self.U @ (self._spreads @ values)

    def dense(self) -> Array:
        return self.U @ self._spreads

    def entries(self, chosen: Array, floor: float) -> Iterator[tuple[Array, Entries]]:
        spreads = self._spreads
        for rows in chunks(chosen, len(self.V) * self.V.shape[1]):
            yield entries_of(rows, self.backend.to_host(self.U[:, rows] @ spreads), floor)

    def sample(self, index: int, count: int, random: np.random.Generator) -> Array:
        U, V, g = (self.backend.to_host(each[index]) for each in (self.U, self.V, self.g))
        hubs, pairs = random.choice(len(g), count, p=g / g.sum()), np.empty((count, 2), np.int64)
        for hub in np.unique(hubs):
            for side, masses in enumerate((U[:, hub], V[:, hub])):
                pairs[hubs == hub, side] = random.choice(
                    len(masses), (hubs == hub).sum(), p=masses / masses.sum()
                )
        return pairs


class LowRankAnswer(Answer):
    """The optimum is local."""

    gap_name = "share of the gain that the last steps made"
    local = True

    def __init__(self, method: str, found: list[Found], backend: Backend) -> None:
        def stacked(arrays: Iterator[Array]) -> Array:
            return np.stack([array.T for array in arrays])

        self.method, self._found = method, found
        U, V, g = (stacked(each.factors[k] for each in found) for k in range(3))
        source, target = (stacked(each.shares[k] for each in found) for k in range(2))
        self._plan = LowRankPlan(backend, U, V, g, (source, target))
        self.value, self.gap = (
            np.array([each.value for each in found]),
            max(each.residual for each in found),
        )
        self.errors = backend.to_host(
            np.abs(U.sum(axis=1) - V.sum(axis=1)).sum(axis=1) / g.sum(axis=1)
        )

    @property
    def plan(self) -> LowRankPlan:
        return self._plan

    def factors(self) -> tuple[Array, Array, Array]:
        return self._plan.U, self._plan.V, self._plan.g

    def potentials(self) -> tuple[Array, Array]:
        f, g = (np.stack([each.potentials[k] for each in self._found]) for k in range(2))
        return f, g
