"""Costs between the nodes of a graph. They are worked out on the host."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend, Precision, Rule, Sweep
from gpuot.geometry.base import Coarse, Geometry, evenly
from gpuot.geometry.function import FunctionGeometry
from gpuot.geometry.grids.lattice import Lattice

SHORTEST = 1e-3  # of the usual length: where a length divides, a shorter edge counts as this
FEWEST_STEPS, MOST_STEPS, SAMPLED_NODES = 12, 64, 4
FAINTEST = 1e-280


@dataclass(frozen=True)
class Edges:
    """An undirected graph, with each edge listed once."""

    size: int
    tails: Array
    heads: Array
    lengths: Array

    @classmethod
    def of_lattice(cls, lattice: Lattice) -> Self:
        """From each cell to the next along each axis."""
        cells, parts = np.arange(lattice.size).reshape(lattice.shape), []
        for axis, (n, wraps) in enumerate(zip(lattice.shape, lattice.periodic, strict=True)):
            kept = np.arange(n if wraps and n > 2 else n - 1)
            tails, heads = (
                each.take(kept, axis).ravel() for each in (cells, np.roll(cells, -1, axis))
            )
            parts.append((tails, heads, np.full(len(tails), lattice.spacing[axis])))
        return cls(lattice.size, *map(np.concatenate, zip(*parts, strict=True)))

    def matrix(self, values: Array) -> Any:
        """A symmetric CSR array, which keeps its zeros."""
        from scipy.sparse import csr_array

        ends = np.append(self.tails, self.heads), np.append(self.heads, self.tails)
        return csr_array((np.tile(values, 2), ends), (self.size, self.size))

    @cached_property
    def adjacency(self) -> Any:
        """The `matrix` of the lengths."""
        return self.matrix(self.lengths)

    @cached_property
    def components(self) -> Array:
        """Each node's."""
        from scipy.sparse.csgraph import connected_components

        return connected_components(self.adjacency, directed=False)[1]

    @cached_property
    def incidence(self) -> Any:
        """(edges, nodes): takes the difference from tail to head."""
        from scipy.sparse import csr_array

        at = np.tile(np.arange(len(self.tails)), 2), np.append(self.tails, self.heads)
        return csr_array(
            (np.repeat([-1.0, 1.0], len(self.tails)), at), (len(self.tails), self.size)
        )

    @property
    def usual_length(self) -> float:
        """The median of those that are not zero."""
        return float(np.median(self.lengths[self.lengths > 0])) if self.lengths.any() else 1.0

    @cached_property
    def positive_lengths(self) -> Array:
        """For dividing by."""
        return np.maximum(self.lengths, SHORTEST * self.usual_length)

    def distances(self, nodes: Array) -> Array:
        """From each of these to all."""
        from scipy.sparse.csgraph import dijkstra

        return dijkstra(self.adjacency, indices=nodes)


def factored(matrix: Any) -> Any:
    """The LU factors of a symmetric sparse matrix whose diagonal serves as pivots."""
    from scipy.sparse.linalg import splu

    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})


class NodeGeometry(FunctionGeometry):
    """A symmetric cost whose function gives whole rows. Its points are the nodes' numbers."""

    @classmethod
    def of(cls, rows: Any, size: int, backend: Backend) -> Self:
        """`rows` takes a host vector of nodes to their (nodes, size) costs."""
        nodes = backend.asarray(np.arange(size))[None, :, None]
        return cls(_Rows(rows, backend), nodes, nodes, backend)

    @property
    def T(self) -> Self:
        return self

    def coordinates(self) -> None:  # type: ignore[override]
        return None

    def prepare(self, a: Array, b: Array) -> tuple[Geometry, Coarse | None]:
        return self, None


@dataclass(frozen=True)
class _Rows:
    rows: Any
    backend: Backend

    def __call__(self, x: Array, y: Array) -> Array:
        rows, columns = (self.backend.to_host(side[:, 0]) for side in (x, y))
        return self.backend.asarray(self.rows(rows)[:, columns])


@dataclass
class Heat:
    """The cost `-reg log(heat kernel)`, with the time fitted so that it is the squared distance.

    Implicit Euler steps add up only positive terms, so even the faintest heat keeps its digits.
    """

    edges: Edges
    reg: float
    pace: float = 0.5  # time, over eps
    _solvers: dict[float, tuple[Any, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        edges, self._sample = self.edges, evenly(self.edges.size, SAMPLED_NODES)
        squares = np.square(edges.distances(self._sample))
        linked = squares < np.inf
        self._steps = int(np.clip(squares[linked].max() / self.reg / 2, FEWEST_STEPS, MOST_STEPS))
        self._volumes = edges.matrix(edges.positive_lengths).sum(axis=1) / 2
        self._volumes[self._volumes == 0] = self._volumes.max() or 1.0
        near = (
            linked & (squares > 0) & (squares <= np.quantile(squares[linked], 0.02) + 8 * self.reg)
        )
        for _ in range(3):
            costs = self(self._sample)
            fit = costs[near].sum() / squares[near].sum() if near.any() else 1.0
            if abs(fit - 1) < 0.02:
                break
            self.pace *= float(np.clip(fit, 0.3, 3))
            self._solvers.clear()
        if not (costs[linked] < -self.reg * math.log(FAINTEST)).all():
            raise ValueError(
                f"reg={self.reg:g} is too small for method='heat': the heat does not cross the "
                "graph in float64. Raise reg"
            )

    def __call__(self, nodes: Array) -> Array:
        """The costs from these nodes to all."""
        return -self.reg * np.log(self.spread(self._points(nodes), self.reg)).T

    def _points(self, nodes: Array) -> Array:
        return 1.0 * (np.arange(self.edges.size)[:, None] == nodes)

    def spread(self, values: Array, eps: float) -> Array:
        """The Gibbs kernel at `eps` times (nodes, channels) values. Its diagonal is about one."""
        from scipy.sparse import diags_array

        if eps not in self._solvers:
            slopes, step = self.edges.incidence, self.pace * eps / self._steps
            system = (
                diags_array(self._volumes)
                + slopes.T * (step / self.edges.positive_lengths) @ slopes
            )
            solver = factored(system)
            self._solvers = {k: v for k, v in self._solvers.items() if k == self.reg} | {
                eps: (solver, 1.0)
            }
            own = self.spread(self._points(self._sample), eps)[self._sample].diagonal()
            self._solvers[eps] = solver, float(np.median(own))
        solver, peak = self._solvers[eps]
        for _ in range(self._steps - 1):
            values = solver.solve(values) * self._volumes[:, None]
        return solver.solve(values) / peak


class HeatGeometry(NodeGeometry):
    """Its rows are a `Heat`. While annealing, a larger `eps` takes a longer time instead."""

    visits_all_pairs = False

    def average(
        self, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        backend, heat = self.backend, self.function.rows  # type: ignore[attr-defined]
        if not heat.reg <= eps < 1e100:
            return super().average(h, values, eps)
        h, values, parts = (
            backend.to_host(h).T,
            backend.to_host(values).swapaxes(0, 1),
            heat.edges.components,
        )
        tops = np.full((parts.max() + 1, h.shape[1]), -1e300)
        np.maximum.at(tops, parts, h)
        weights = np.exp((h - tops[parts]) / eps)[:, :, None]
        terms = np.concatenate([weights, weights * values], axis=2)
        sums = heat.spread(terms.reshape(len(h), -1), eps).reshape(terms.shape).swapaxes(0, 1)
        softmin = -tops[parts].T - eps * np.log(sums[:, :, 0])
        means = sums[:, :, 1:] / np.maximum(sums[:, :, :1], 1e-308)
        return backend.asarray(np.ascontiguousarray(softmin)), backend.asarray(means)

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        return Geometry.sweep(self, h, bias, rule, eps, precision)
