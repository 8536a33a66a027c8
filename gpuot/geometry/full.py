"""What stored matrices and point clouds have in common: every pair has a cost."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from gpuot.backends.costs import Array, Dense, Groups, Points
from gpuot.backends.protocol import Presolved, Stage
from gpuot.geometry.base import Block, Candidates, Direct, Entries, chunks

CACHED_ENTRIES = 2**16  # of a block whose passes stay in a core's cache


class FullGeometry[C: (Dense, Points)](Direct[C]):
    """A `Direct` geometry over a dense matrix or two point clouds."""

    @abstractmethod
    def table(self, rows: Array) -> Array:
        """The costs of some rows as a (problems, rows, columns) float64 array."""

    def blocks(self, rows: Array) -> Iterator[Block]:
        problems, _, m = self.shape
        return (Block(chosen, None, self.table(chosen)) for chosen in chunks(rows, problems * m))

    def visit(self, take: Callable[[Block], None]) -> None:
        problems, n, m = self.shape
        if self.backend.on_device or problems * n * m <= 2 * CACHED_ENTRIES:
            return super().visit(take)
        from gpuot import threads  # it imports Numba

        parts = np.array_split(np.arange(n), min(n, problems * n * m // CACHED_ENTRIES))
        threads.each(
            lambda rows: take(Block(rows, None, self.table(rows))), parts, 10 * problems * n * m
        )
        return None

    def sketch(self, h: Array, eps: float, width: int) -> Entries:
        drawn = self.backend.sketch(self.cost, h, eps, width)
        return Entries.from_rows(*map(self.backend.to_host, drawn))

    def cheapest(self, h: Array, width: int) -> Candidates:
        backend = self.backend
        columns = backend.to_host(backend.cheapest(self.cost, backend.asarray(h[None]), width))
        empty, columns = columns < 0, np.maximum(columns, 0)
        costs = self.at(np.arange(len(columns)).repeat(width), columns.ravel())
        return Candidates(columns, np.where(empty, np.inf, costs.reshape(columns.shape)))

    def problem(self, index: int) -> Self:
        return type(self)(self.cost.problems(slice(index, index + 1)), self.backend)

    @property
    def groups(self) -> Groups | None:
        return self.cost.row_groups

    def presolve(
        self, a: Array, b: Array, g: Array, stages: list[Stage], max_iter: int
    ) -> Presolved | None:
        return self.backend.presolve(self.cost, a, b, g, stages, max_iter)
