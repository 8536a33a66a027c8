"""What every cost on a grid shares. A subclass adds a fast softmin; the rest follows from it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from gpuot.backends.costs import Array, Points
from gpuot.backends.protocol import Backend, Precision, Presolved, Stage
from gpuot.geometry.base import (
    Block,
    Candidates,
    Coarser,
    Entries,
    Extent,
    Geometry,
    OnALine,
    chunks,
)
from gpuot.geometry.cloud import CloudGeometry, power_of
from gpuot.geometry.function import FunctionGeometry
from gpuot.geometry.grids.lattice import Lattice
from gpuot.geometry.grids.tilt import Tilt
from gpuot.geometry.grids.transfer import GridTransfer

type Cost = Callable[[Array], Array]  # from (count, axes) displacements, on the host

RESOLVED_STEPS = 2.0  # the least eps that a grid resolves, in costs of one step
PRESOLVED_CELLS = 100


@dataclass(frozen=True)
class Power:
    """The cost `|displacement| ** power`, in the 1-norm or the 2-norm."""

    norm: int
    power: float

    def __call__(self, displacements: Array) -> Array:
        """The cost of each displacement."""
        return (np.abs(displacements) ** self.norm).sum(axis=-1) ** (self.power / self.norm)


@dataclass
class GridGeometry(Geometry):
    """One cost for the whole batch, between the cells of one lattice."""

    lattice: Lattice
    cost: Cost
    backend: Backend

    visits_all_pairs = False

    @property
    @abstractmethod
    def T(self) -> Self: ...

    @abstractmethod
    def softmin(self, h: Array, eps: float, precision: Precision = np.float64) -> Array: ...

    @abstractmethod
    def mean_displacement(self, h: Array, eps: float) -> Array:
        """Each row's mean displacement under the conditional plan: (problems, rows, axes)."""

    @abstractmethod
    def on(self, lattice: Lattice) -> Self:
        """The same cost on a coarser lattice."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, self.lattice.size, self.lattice.size

    @cached_property
    def displacements(self) -> list[Array]:
        """Each axis's `Lattice.displacements`, shaped to broadcast against `table`."""
        return list(
            np.meshgrid(
                *map(self.lattice.displacements, self.lattice.axes), sparse=True, indexing="ij"
            )
        )

    @cached_property
    def table(self) -> Array:
        """The cost from a cell `i` to a cell `j`, at `shape - 1 + i - j`. On the host."""
        along = np.broadcast_arrays(*self.displacements)
        table = np.empty(along[0].shape)
        for part in chunks(np.arange(len(table)), table[0].size):
            steps = np.stack([axis[part] for axis in along], axis=-1)
            table[part] = self.cost(steps.reshape(-1, len(along))).reshape(steps.shape[:-1])
        return table

    @cached_property
    def pairs(self) -> Geometry:
        """The same cost pair by pair, for what has no faster way."""
        even = self.backend.asarray(np.ones((1, self.lattice.size)))
        return self._unsorted_pairs.for_products(even, even)

    @cached_property
    def _unsorted_pairs(self) -> Geometry:
        if isinstance(self.cost, Power) and not any(self.lattice.periodic):
            points = self.backend.asarray(self.coordinates()[0])[None]
            return CloudGeometry(
                Points(points, points, self.cost.norm, self.cost.power), self.backend
            )
        return self.looked_up(self.table)

    def looked_up(self, table: Array) -> Geometry:
        """The cost that a `table` gives, pair by pair."""
        cells, backend = self.lattice.cells(np.arange(self.lattice.size)), self.backend
        places = backend.asarray(np.ravel_multi_index(tuple(cells.T), table.shape))[None, :, None]
        return FunctionGeometry(_Lookup(backend.asarray(table.ravel())), places, places, backend)

    def average(
        self, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        softmin = self.softmin(h, eps)
        means = np.empty_like(h, shape=(*h.shape, values.shape[2]), order="C")
        for channel in range(values.shape[2]):
            tilt = Tilt.of(values[:, :, channel], eps)
            means[:, :, channel] = tilt.mean(softmin, self.softmin(h + tilt.rebate, eps))
        return softmin, means

    def mean(self, a: Array, b: Array) -> Array:
        if self.forbids:
            return super().mean(a, b)
        flat = 1e200  # an eps at which the conditional plan is just `b`
        return (a * self.mean_cost(flat * np.log(b), flat)[1]).sum(axis=1)

    @property
    def convex_by_axis(self) -> bool:
        """Whether the cost is a sum of convex costs along the axes, so `cheapest` is quick."""
        return False

    @property
    def forbids(self) -> bool:
        """Whether any cost is `inf`."""
        return not isinstance(self.cost, Power) and self.extent().forbidden

    def extent(self) -> Extent:
        allowed = self.table[self.table < np.inf]
        ends = self.backend.asarray(np.array([[allowed.min()], [allowed.max()]]))
        return Extent(ends[0], ends[1], allowed.size < self.table.size)

    def sketch(self, h: Array, eps: float, width: int) -> Entries:
        return self.pairs.sketch(h, eps, width)

    def blocks(self, rows: Array) -> Iterator[Block]:
        return self.pairs.blocks(rows)

    def probe(self, rows: Array, columns: Array) -> Array:
        costs = self.at(rows.repeat(len(columns)), np.tile(columns, len(rows)))
        return costs.reshape(len(rows), len(columns))

    def at(self, rows: Array, columns: Array) -> Array:
        return self.cost(self.lattice.moves(rows, columns))

    def part(self, rows: Array, columns: Array) -> Geometry:
        return self._unsorted_pairs.part(rows, columns)

    def cheapest(self, h: Array, width: int) -> Candidates:
        return self.pairs.cheapest(h, width)

    def tables(self, problems: slice = slice(None)) -> Array:
        return self._unsorted_pairs.tables()

    def on_a_line(self) -> OnALine | None:
        lattice, axis = self.lattice, int(np.argmax(self.lattice.shape))
        n, step = lattice.shape[axis], lattice.spacing[axis]
        if n < lattice.size:
            return None
        x = step * np.arange(n)[None]
        if isinstance(self.cost, Power):
            period = n * step if lattice.periodic[axis] else None
            return (
                OnALine(x, x, partial(power_of, self.cost.power), period)
                if self.cost.power >= 1
                else None
            )
        costs = self.table.ravel()
        if (
            lattice.periodic[axis]
            or not (np.diff(costs, 2) >= -1e-15 * np.abs(costs[1:-1])).all()
            or self.forbids
        ):
            return None
        return OnALine(x, x, lambda steps: costs[n - 1 - np.rint(steps / step).astype(np.int64)])

    def for_pricing(self, row_order: Array, column_order: Array) -> Geometry:
        return (
            self
            if self.convex_by_axis
            else self._unsorted_pairs.for_pricing(row_order, column_order)
        )

    def coordinates(self) -> tuple[Array, Array]:
        points = self.lattice.cells(np.arange(self.lattice.size)) * self.lattice.spacing
        return points, points

    def presolve(
        self, a: Array, b: Array, g: Array, stages: list[Stage], max_iter: int
    ) -> Presolved | None:
        small = self.lattice.size <= PRESOLVED_CELLS
        return self.pairs.presolve(a, b, g, stages, max_iter) if small else None

    def coarser(self) -> Coarser | None:
        fine, coarse = self.lattice, self.lattice.coarser()
        # With forbidden pairs, a coarse problem might have no plan.
        if coarse is None or self.forbids:
            return None
        halved = [axis for axis in fine.axes if coarse.shape[axis] < fine.shape[axis]]
        least_eps, own = (RESOLVED_STEPS * self._step_cost(each, halved) for each in (coarse, fine))
        transfer = GridTransfer(fine, coarse, self.backend)
        return Coarser(self.on(coarse), transfer, least_eps, own)

    @property
    def step_cost(self) -> float:
        """The most that a step to the next cell changes the cost. Zero if that is not finite."""
        cost = self._step_cost(
            self.lattice, [axis for axis, n in enumerate(self.lattice.shape) if n > 1]
        )
        return cost if cost < math.inf else 0.0

    def _step_cost(self, lattice: Lattice, axes: list[int]) -> float:
        steps = np.diag(lattice.spacing)[axes]
        costs = self.cost(np.concatenate([np.zeros((1, len(lattice.shape))), steps, -steps]))
        return float(np.abs(costs - costs[0]).max())


@dataclass(frozen=True)
class _Lookup:
    """The cost between cells that are given by their places in a flattened table."""

    table: Array

    def __call__(self, rows: Array, columns: Array) -> Array:
        return self.table.take(rows + (len(self.table) // 2 - columns.T))
