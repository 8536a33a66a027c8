"""A fast Gauss transform whose error is relative, whatever the potential.

The Gibbs kernel between two points is an integral, over the places half way, of two kernels of half
the `eps`. On a regular grid, the trapezoid rule gives that to a set relative error for every pair,
and all its terms are positive. So a sum over all the columns goes through a grid whose size does
not depend on their number.

Only the nodes that the plan passes through are kept. The log of the mass through a node is convex
but for a known quadratic, so its values on a coarser grid bound all that is dropped.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gpuot.backends.costs import Array, Groups, Points
from gpuot.backends.protocol import Backend, Precision

STRIDE = 4  # nodes along each axis of a coarse cell
MOST_NODES = 2**22
MARGIN = 4.0  # in eps: how far the potentials may drift before the nodes are chosen again


class Way(NamedTuple):
    """Some nodes, as a cost to each side."""

    rows: Points  # from the rows to the nodes
    columns: Points  # from the nodes to the columns
    log_weight: float  # of a node, times half of `eps`

    def softmin(
        self,
        backend: Backend,
        h: Array,
        eps: float,
        precision: Precision,
        values: Array | None = None,
    ) -> tuple[Array, Array]:
        """As `Geometry.average`."""
        values = np.empty_like(h, shape=(1, h.shape[1], 0)) if values is None else values
        at_nodes, means = backend.average(self.columns, h / 2, values, eps / 2, precision)
        softmin, means = backend.average(
            self.rows, self.log_weight - at_nodes, means, eps / 2, precision
        )
        return 2 * softmin, means

    @property
    def T(self) -> "Way":
        """From the columns to the rows."""
        return Way(self.columns.T, self.rows.T, self.log_weight)


class Choice(NamedTuple):
    """Nodes that miss at most `dropped` of the plan with these folded potentials."""

    way: Way
    row: Array
    column: Array
    dropped: float

    def misses(self, row: Array, column: Array, eps: float) -> float:
        """The same bound for other potentials."""
        if not self.dropped:
            return 0.0
        drift = sum(
            float(np.where(new > -np.inf, new - old, -np.inf).max())
            for new, old in [(row, self.row), (column, self.column)]
        )
        return self.dropped * math.exp(min(drift / eps, 700.0))


@dataclass(frozen=True)
class Midpoints:
    """The grid for one problem's squared distances, with both sides grouped."""

    cost: Points
    backend: Backend
    eps: float
    error: float  # relative, for the rule and again for the nodes that are dropped
    low: Array
    step: float
    cells: tuple[int, ...]  # coarse ones

    @classmethod
    def of(cls, cost: Points, backend: Backend, eps: float, error: float) -> Self | None:
        """Unless it would be too large."""
        axes, width = cost.x.shape[2], math.sqrt(eps / 8)
        digits = math.log(4 * axes / error)
        step, halo = width * math.pi * math.sqrt(2 / digits), width * math.sqrt(2 * digits)
        low, high = (
            backend.to_host(end(cost.x[0], axis=0) + end(cost.y[0], axis=0)) / 2
            for end in (np.min, np.max)
        )
        cells = np.ceil((high - low + 2 * halo) / (STRIDE * step))
        if not np.prod(cells * STRIDE) <= MOST_NODES:
            return None
        return cls(cost, backend, eps, error, low - halo, step, tuple(cells.astype(int).tolist()))

    @property
    def size(self) -> int:
        """The number of nodes."""
        return math.prod(n * STRIDE for n in self.cells)

    def _way(self, places: Array, block: int, spacing: int) -> Way:
        """`places` is (nodes, axes), in steps. Nodes in one block of so many steps form a group."""
        keys = np.ravel_multi_index(
            tuple((places // block).T), (places.max(axis=0) // block + 1).tolist()
        )
        order = np.argsort(keys, kind="stable")
        starts = np.append(np.flatnonzero(np.diff(keys[order], prepend=-1)), len(keys))
        cost, place = self.cost, self.backend.asarray
        nodes, groups = (
            place(self.low + self.step * places)[None],
            Groups(place(order), place(starts)),
        )
        weight = len(self.cells) * math.log(
            spacing * self.step * math.sqrt(4 / (math.pi * self.eps))
        )
        return Way(
            Points(cost.x, nodes, 2, 2.0, cost.row_groups, groups),
            Points(nodes, cost.y, 2, 2.0, groups, cost.column_groups),
            weight * self.eps / 2,
        )

    @cached_property
    def coarse(self) -> Way:
        """The corners of the coarse cells. Its own sums are right to within a few `eps`."""
        corners = np.indices([n + 1 for n in self.cells]).reshape(len(self.cells), -1).T
        return self._way(corners * STRIDE, 3 * STRIDE, STRIDE)

    def whole(self) -> Choice:
        """With every node."""
        places = np.indices([n * STRIDE for n in self.cells]).reshape(len(self.cells), -1).T
        return Choice(self._way(places, 2 * STRIDE, 1), places[:0], places[:0], 0.0)

    def choose(self, h: Array, log_shares: Array, softmin: Array | None) -> Choice:
        """For a plan whose rows have these shares of the mass. Their `softmin` may be missing."""
        backend, coarse, eps = self.backend, self.coarse, self.eps
        from_columns = backend.softmin(coarse.columns, h / 2, eps / 2, np.float32)
        if softmin is None:
            softmin = 2 * backend.softmin(
                coarse.rows, coarse.log_weight - from_columns, eps / 2, np.float32
            )
        row = softmin + eps * log_shares
        from_rows = backend.softmin(coarse.rows.T, row / 2, eps / 2, np.float32)
        logs = backend.to_host(coarse.log_weight - from_columns - from_rows)[0] / (eps / 2)
        logs = logs.reshape(np.add(self.cells, 1)) - len(self.cells) * math.log(STRIDE)
        for axis, count in enumerate(self.cells):
            before, within = np.divmod(np.arange(count * STRIDE), STRIDE)
            share = (within / STRIDE).reshape((-1,) + (1,) * (len(self.cells) - 1 - axis))
            bulge = 4 * (STRIDE * self.step) ** 2 / eps * share * (1 - share)
            logs = (
                (1 - share) * logs.take(before, axis) + share * logs.take(before + 1, axis) + bulge
            )
        masses = np.exp(np.minimum(logs, 0.0))
        sizes = np.sort(masses, axis=None)
        bar = sizes[np.searchsorted(np.cumsum(sizes[:-1]), self.error * math.exp(-MARGIN))]
        kept = masses >= bar
        return Choice(
            self._way(np.argwhere(kept), STRIDE, 1), row, h, float(masses[~kept].sum()) + 1e-300
        )
