"""A cloud whose rows are spread over the ranks. Every rank holds whole vectors, in rank order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuot.backends.costs import Array, Groups, Points
from gpuot.backends.protocol import Backend, Precision, Rule, Sweep, folded
from gpuot.distributed.ranks import Ranks
from gpuot.geometry.base import Block, Coarse, Entries, Geometry, chunks
from gpuot.geometry.cloud import CloudGeometry
from gpuot.geometry.large import LargeCloudGeometry, coarse_of
from gpuot.geometry.sampled import Cells, SampledShares

CELLS_PER_ROOT, MOST_CELLS, FINER = 8, 8192, 4


@dataclass
class Sharded(Geometry):
    """`local` is the cost from this rank's rows, and None if it has none."""

    ranks: Ranks
    counts: Array
    cost: Points
    local: Geometry | None
    backend: Backend
    cells: tuple[Cells, Cells] | None = None

    @classmethod
    def of(cls, ranks: Ranks, counts: Array, cost: Points, backend: Backend) -> Self:
        """From the cost of this rank's own rows."""
        kind = LargeCloudGeometry if LargeCloudGeometry.suits(cost) else CloudGeometry
        return cls(ranks, counts, cost, kind(cost, backend) if cost.shape[1] else None, backend)

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, int(self.counts.sum()), self.cost.shape[2]

    @property
    def own(self) -> slice:
        """This rank's rows."""
        start = int(self.counts[: self.ranks.comm.rank].sum())
        return slice(start, start + self.cost.shape[1])

    @property
    def T(self) -> Geometry:
        raise NotImplementedError("a sweep gives both sides, and results use each rank's own rows")

    def joined(self, by_row: Array | None, *channels: int) -> Array:
        """From a (1, own rows, *channels) array."""
        own = np.empty((0, *channels)) if by_row is None else self.backend.to_host(by_row[0])
        return self.backend.asarray(self.ranks.joined(own, self.counts)[None])

    def merged(self, softmin: Array | None, eps: float) -> Array:
        """The softmin of all the ranks' column softmins."""
        own = (
            np.full((1, self.shape[2]), np.inf)
            if softmin is None
            else self.backend.to_host(softmin)
        )
        least = np.minimum(self.ranks.reduced(own, "MIN"), 1e300)
        return self.backend.asarray(
            least - eps * np.log(self.ranks.reduced(np.exp((least - own) / eps), "SUM"))
        )

    def softmin(self, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        return self.joined(self.local.softmin(h, eps, precision) if self.local else None)

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        own = self.local.sweep(h, bias[:, self.own], rule, eps, precision) if self.local else None
        rows, columns = (
            self.joined(own.row_softmin if own else None),
            self.merged(own.column_softmin if own else None, eps),
        )
        rounding = -self.ranks.reduced(
            -self.backend.to_host(own.rounding) if own else np.zeros(1), "MIN"
        )
        shares = None
        if self.cells is not None:
            shares = SampledShares.of(
                *self.cells, self.cost, self.backend, rows, folded(bias, rule, rows), eps, precision
            )
        return Sweep(rows, columns, self.backend.asarray(rounding), shares)

    def sketch(self, h: Array, eps: float, width: int) -> Entries:
        own = self.local.sketch(h, eps, width) if self.local else None
        parts = self.ranks.gather(own and own._replace(rows=own.rows + self.own.start))
        return Entries._make(map(np.concatenate, zip(*filter(None, parts), strict=True)))

    def part(self, rows: Array, columns: Array) -> CloudGeometry:
        """It brings those rows to every rank."""
        x, here = (
            np.zeros((len(rows), self.cost.x.shape[2])),
            (rows >= self.own.start) & (rows < self.own.stop),
        )
        x[here] = self.backend.to_host(self.cost.x[0][rows[here] - self.own.start])
        points = self.backend.asarray(self.ranks.reduced(x, "SUM"))[None]
        return CloudGeometry(
            Points(points, self.cost.y[:, columns], self.cost.norm, self.cost.power), self.backend
        )

    def probe(self, rows: Array, columns: Array) -> Array:
        return self.part(rows, columns).probe(np.arange(len(rows)), np.arange(len(columns)))

    def accurate_to(self, tol: float) -> Self:
        return replace(self, local=self.local.accurate_to(tol) if self.local else None)

    @property
    def groups(self) -> Groups | None:
        return self.cells[0].merged(self.cells[0].per_group) if self.cells else None

    def _all_cells(self, a: Array, count: int) -> Cells:
        """Shares may overlap in space, so each rank cuts finely, and all then merge the cells."""
        backend, start, own = self.backend, self.own.start, None
        if self.local is not None:
            wanted = math.ceil(count * min(1, FINER * self.cost.shape[1] / self.shape[1]))
            cells = Cells.of(self.cost.x[0], a[:, self.own] + 1e-300, wanted, backend)
            (order, starts), chosen = cells.groups, cells.chosen + start
            arrays = order + start, np.diff(starts), chosen, cells.points, cells.centres
            own = [backend.to_host(each) for each in (*arrays, cells.weights[0])]
        parts = zip(*filter(None, self.ranks.gather(own)), strict=True)
        order, sizes, chosen, points, centres, masses = map(
            backend.asarray, map(np.concatenate, parts)
        )
        groups = Groups(order, np.concatenate([0 * sizes[:1], np.cumsum(sizes)]))
        cells = Cells(groups, chosen, points, centres, masses[None])
        return cells.coarsened(count, backend) if groups.size > count else cells

    def prepare(self, a: Array, b: Array) -> tuple[Geometry, Coarse | None]:
        backend, count = self.backend, min(int(CELLS_PER_ROOT * max(self.shape) ** 0.5), MOST_CELLS)
        local = self.local.for_sweeps(a[:, self.own] + 1e-300, b) if self.local else None
        rows, columns = self._all_cells(a, count), Cells.of(self.cost.y[0], b, count, backend)
        cost = replace(self.cost, column_groups=columns.merged(columns.per_group))
        return replace(self, local=local, cells=(rows, columns)), coarse_of(
            rows, columns, cost, backend
        )

    def average(
        self, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        softmin, means = (
            self.local.average(h, values, eps, precision) if self.local else (None, None)
        )
        return self.joined(softmin), self.joined(means, values.shape[2])

    def mean_cost(self, h: Array, eps: float) -> tuple[Array, Array]:
        softmin, means = self.local.mean_cost(h, eps) if self.local else (None, None)
        return self.joined(softmin), self.joined(means)

    def blocks(self, rows: Array) -> Iterator[Block]:
        for some in chunks(rows, self.shape[2]):
            yield Block(
                some, None, self.part(some, np.arange(self.shape[2])).table(np.arange(len(some)))
            )

    def at(self, rows: Array, columns: Array) -> Array:
        return self.part(rows, columns).at(np.arange(len(rows)), np.arange(len(rows)))
