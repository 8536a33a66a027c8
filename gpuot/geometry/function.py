"""A cost given by the user's function of two blocks of points."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuot.backends.costs import Array, Dense, Groups
from gpuot.backends.numpy.backend import ArrayShares, softmin
from gpuot.backends.protocol import Backend, Precision, Rule, Sweep, folded
from gpuot.geometry.base import Block, Coarse, Entries, Geometry, chunks, evenly
from gpuot.geometry.dense import PROBED_PROBLEMS, DenseGeometry, has_walls
from gpuot.geometry.partition import Partition

DIAGONAL = 64  # pairs that are read off one square block


@dataclass
class FunctionGeometry(Geometry):
    """Calls the function anew on every pass, a block of rows at a time."""

    function: Callable[[Array, Array], Array]
    x: Array
    y: Array
    backend: Backend
    row_groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.x), self.x.shape[1], self.y.shape[1]

    @property
    def T(self) -> "FunctionGeometry":
        return FunctionGeometry(lambda y, x: self.function(x, y).T, self.y, self.x, self.backend)

    def _costs(self, x: Array, y: Array) -> Array:
        return np.stack(list(map(self.function, x, y))).astype(np.float64, order="C", copy=False)

    def blocks(self, rows: Array) -> Iterator[Block]:
        problems, _, m = self.shape
        for chosen in chunks(rows, problems * m):
            yield Block(chosen, None, self._costs(self.x[:, chosen], self.y))

    def _by_rows(
        self, reduce: Callable[[Dense], tuple[Array, Array]], axis: int
    ) -> tuple[Array, Array]:
        parts = [reduce(Dense(block.costs)) for block in self.blocks(np.arange(self.shape[1]))]
        first, second = (np.concatenate(field, axis) for field in zip(*parts, strict=True))
        return first, second

    def average(
        self, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        return self._by_rows(lambda cost: self.backend.average(cost, h, values, eps), axis=1)

    def mean_cost(self, h: Array, eps: float) -> tuple[Array, Array]:
        return self._by_rows(lambda cost: self.backend.mean_cost(cost, h, eps), axis=1)

    def sketch(self, h: Array, eps: float, width: int) -> Entries:
        drawn = self._by_rows(lambda cost: self.backend.sketch(cost, h, eps, width), axis=0)
        return Entries.from_rows(*map(self.backend.to_host, drawn))

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        row_softmin = np.empty_like(bias)

        def from_rows(block: Block) -> Array:
            cost = Dense(block.costs)
            smallest = row_softmin[:, block.rows] = self.backend.softmin(cost, h, eps)
            return self.backend.softmin(cost.T, folded(bias[:, block.rows], rule, smallest), eps)

        def from_group(rows: Array) -> Array:
            merged = np.full_like(h, np.inf)
            for block in self.blocks(rows):
                merged = softmin(np.stack([merged, from_rows(block)]), eps, axis=0)[0]
            return merged

        n = self.shape[1]
        order, starts = map(self.backend.to_host, self.row_groups or Groups.runs(np.arange(n), n))
        by_group = np.stack([from_group(rows) for rows in np.split(order, starts[1:-1])], axis=1)
        column_softmin, shares = softmin(by_group, eps, axis=1)
        rounding = np.zeros_like(h, shape=len(h))
        return Sweep(row_softmin, column_softmin, rounding, self.row_groups and ArrayShares(shares))

    def probe(self, rows: Array, columns: Array) -> Array:
        problems = evenly(self.shape[0], PROBED_PROBLEMS)[:, None]
        costs = self._costs(self.x[problems, rows], self.y[problems, columns])
        return self.backend.to_host(costs).reshape(-1, len(columns))

    def at(self, rows: Array, columns: Array) -> Array:
        costs = np.empty(len(rows))
        for start in range(0, len(rows), DIAGONAL):
            part = slice(start, start + DIAGONAL)
            block = self.function(self.x[0][rows[part]], self.y[0][columns[part]])
            costs[part] = self.backend.to_host(block.diagonal())
        return costs

    def part(self, rows: Array, columns: Array) -> "FunctionGeometry":
        return FunctionGeometry(self.function, self.x[:, rows], self.y[:, columns], self.backend)

    def coordinates(self) -> tuple[Array, Array]:
        return self.backend.to_host(self.x[0]), self.backend.to_host(self.y[0])

    def problem(self, index: int) -> Self:
        chosen = slice(index, index + 1)
        return self if len(self.x) == 1 else replace(self, x=self.x[chosen], y=self.y[chosen])

    @property
    def groups(self) -> Groups | None:
        return self.row_groups

    def prepare(self, a: Array, b: Array) -> tuple[Geometry, Coarse | None]:
        (_, n, m), backend = self.shape, self.backend
        rows, columns = (
            Partition.of(self.x[0], a, m, backend),
            Partition.of(self.y[0], b, n, backend),
        )
        # Medoids, not centres: the function may make sense only at the points themselves.
        x_coarse = self.x[:, rows.medoids()]
        coarse = replace(self, x=x_coarse, y=self.y[:, columns.medoids()]).tabulated()
        grouped = replace(self, row_groups=rows.groups)
        if has_walls(coarse.cost.matrix):
            return grouped, None
        return grouped, Coarse(coarse, rows.weights, columns.weights, replace(self, x=x_coarse).T)

    def tabulated(self) -> DenseGeometry:
        """The same cost, worked out once and stored."""
        table = np.empty(self.shape, like=self.x)
        for block in self.blocks(np.arange(self.shape[1])):
            table[:, block.rows] = block.costs
        return DenseGeometry(Dense(table), self.backend)
