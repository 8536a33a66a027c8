"""The terms of an energy. Each acts on the cells of a grid or a graph, and on particles.

Functions take and give NumPy arrays: (k, d) points to (k,) values, or to (k, d) gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.inputs import as_finite, as_numbers, positive
from gpuot.api.placement import on_host
from gpuot.api.result import Result
from gpuot.api.solve import solve_sample
from gpuot.backends.costs import Array
from gpuot.geometry.base import chunks
from gpuot.geometry.grids.lattice import Lattice

NEIGHBOURS = 8

type Function = Callable[[Array], ArrayLike]


class Cells(NamedTuple):
    """Where a JKO flow takes place. `solve` compares two flat vectors of mass there."""

    shape: tuple[int, ...]
    lattice: Lattice | None
    solve: Callable[..., Result]

    def flat(self, given: Any, name: str) -> Array:
        """One number for each cell, from an array or from a function of the positions."""
        if callable(given):
            if self.lattice is None:
                raise ValueError(
                    f"on a graph, {name} must be an array, since nodes have no position"
                )
            points = self.lattice.cells(np.arange(self.lattice.size)) * self.lattice.spacing
            return _values(given, points, name)
        array = on_host(as_numbers(given, name))
        if array.shape not in ((), self.shape) or np.isnan(array).any():
            raise ValueError(
                f"{name} has shape {array.shape}, but it needs shape {self.shape}, with no NaN"
            )
        return np.broadcast_to(array, self.shape).ravel()


class Field(NamedTuple):
    """What a JKO step sees of an energy. A term that is not local is frozen at the last frame."""

    potential: Array | float = 0.0
    temperature: float = 0.0
    cap: Array | float = np.inf


def _values(
    function: Function, points: Array, name: str, shape: tuple[int, ...] | None = None
) -> Array:
    values, wanted = on_host(as_finite(function(points.copy()), name)), shape or points.shape[:1]
    if values.shape != wanted:
        raise ValueError(
            f"{name} returned shape {values.shape} for points of shape {points.shape}, not {wanted}"
        )
    return values.astype(np.float64)


def _slopes(function: Function, gradient: Function | None, points: Array, name: str) -> Array:
    if gradient is not None:
        return _values(gradient, points, "gradient", points.shape)
    steps = 1e-5 * (np.abs(points).max() or 1.0) * np.eye(points.shape[1])
    rises = [
        _values(function, points + step, name) - _values(function, points - step, name)
        for step in steps
    ]
    return np.stack(rises, axis=1) / (2 * steps[0, 0])


class Energy:
    """A sum of terms. Add energies, and multiply them by positive numbers."""

    _terms: tuple[tuple[float, "Energy"], ...] = ()

    def __init__(self, terms: tuple[tuple[float, "Energy"], ...] = ()) -> None:
        self._terms = terms

    def __add__(self, other: "Energy") -> "Energy":
        return Energy(((1.0, self), (1.0, other)))

    def __mul__(self, weight: float) -> "Energy":
        return Energy(((positive(weight, "an energy's weight"), self),))

    __rmul__ = __mul__

    def field(self, masses: Array, cells: Cells) -> Field:
        """For a flat vector of masses."""
        total = Field()
        for weight, term in self._terms:
            own = term.field(masses, cells)
            total = Field(
                total.potential + weight * own.potential,
                total.temperature + weight * own.temperature,
                np.minimum(total.cap, own.cap),
            )
        return total

    def near(self, points: Array) -> "Energy":
        """The same at these particles, and smooth round them."""
        return (
            Energy(tuple((weight, term.near(points)) for weight, term in self._terms))
            if self._terms
            else self
        )

    def __call__(self, points: Array, weights: Array) -> tuple[float, Array]:
        """The energy of particles, and its gradient in their positions."""
        parts = [(weight, *term(points, weights)) for weight, term in self._terms]
        return sum(w * value for w, value, _ in parts), sum(
            (w * slopes for w, _, slopes in parts), np.zeros_like(points)
        )


@dataclass(frozen=True)
class Potential(Energy):
    """The integral of `V`: an array, or a function. A missing `gradient` is differenced."""

    V: Function | ArrayLike
    gradient: Function | None = None

    def field(self, masses: Array, cells: Cells) -> Field:
        return Field(as_finite(cells.flat(self.V, "V"), "V"))

    def __call__(self, points: Array, weights: Array) -> tuple[float, Array]:
        if not callable(self.V):
            raise ValueError("for particles, V must be a function")
        return float(weights @ _values(self.V, points, "V")), weights[:, None] * _slopes(
            self.V, self.gradient, points, "V"
        )


@dataclass(frozen=True)
class Interaction(Energy):
    """Half the double integral of `W(x - y)`, for an even function `W`; or a symmetric matrix."""

    W: Any
    gradient: Function | None = None

    def field(self, masses: Array, cells: Cells) -> Field:
        from scipy.signal import fftconvolve

        if not callable(self.W):
            if np.shape(self.W) != (len(masses),) * 2:
                raise ValueError(
                    f"W has shape {np.shape(self.W)}, but there are {len(masses)} cells"
                )
            return Field(as_finite(self.W @ masses, "W"))
        if cells.lattice is None:
            raise ValueError("on a graph, W must be a matrix, since nodes have no position")
        steps = np.stack(
            np.meshgrid(*map(cells.lattice.displacements, cells.lattice.axes), indexing="ij"), -1
        )
        table = _values(self.W, steps.reshape(-1, steps.shape[-1]), "W").reshape(steps.shape[:-1])
        return Field(fftconvolve(table, masses.reshape(cells.shape), "valid").ravel())

    def __call__(self, points: Array, weights: Array) -> tuple[float, Array]:
        if not callable(self.W):
            raise ValueError("for particles, W must be a function")
        value, slopes = 0.0, np.zeros_like(points)
        for block in chunks(np.arange(len(points)), points.size):
            rows, columns = np.nonzero(block[:, None] < np.arange(len(points)))
            if len(rows := block[rows]):
                steps, masses = points[rows] - points[columns], weights[rows] * weights[columns]
                value += float(masses @ _values(self.W, steps, "W"))
                _push(
                    slopes,
                    rows,
                    columns,
                    masses[:, None] * _slopes(self.W, self.gradient, steps, "W"),
                )
        return value, slopes


def _nearest(points: Array) -> Array:
    from scipy.spatial import KDTree

    return KDTree(points).query(points, range(1, NEIGHBOURS + 2))[1][:, 1 : len(points)].ravel()


def _push(slopes: Array, rows: Array, columns: Array, forces: Array) -> None:
    for axis, along in enumerate(forces.T):
        slopes[:, axis] += np.bincount(rows, along, len(slopes)) - np.bincount(
            columns, along, len(slopes)
        )


@dataclass(frozen=True)
class Entropy(Energy):
    """The integral of `rho log rho`. Its flow is the heat equation.

    For particles it is estimated, up to a constant, from the distances to the nearest few.
    """

    _neighbours: Array | None = None

    def field(self, masses: Array, cells: Cells) -> Field:
        return Field(temperature=1.0)

    def near(self, points: Array) -> Self:
        return replace(self, _neighbours=_nearest(points))

    def __call__(self, points: Array, weights: Array) -> tuple[float, Array]:
        (n, axes), slopes = points.shape, np.zeros_like(points)
        if not (count := min(NEIGHBOURS, n - 1)):
            return 0.0, slopes
        rows = np.arange(n).repeat(count)
        columns = _nearest(points) if self._neighbours is None else self._neighbours
        steps = points[rows] - points[columns]
        # The mean square stays finite where two particles meet, which one distance would not.
        squares = np.square(steps).sum(axis=1).reshape(n, count).sum(axis=1) + 1e-300
        _push(slopes, rows, columns, (-axes * weights / squares)[rows, None] * steps)
        return -axes / 2 * float(weights @ np.log(squares)), slopes


@dataclass(frozen=True)
class Congestion(Energy):
    """The density stays under `cap`: mass for each unit of volume, or on a graph for each node.

    Particles are soft balls of that density, which resist overlap with the term's weight.
    """

    cap: ArrayLike

    def field(self, masses: Array, cells: Cells) -> Field:
        return Field(
            cap=cells.flat(self.cap, "cap")
            * (np.prod(cells.lattice.spacing) if cells.lattice else 1.0)
        )

    def __call__(self, points: Array, weights: Array) -> tuple[float, Array]:
        from scipy.spatial import KDTree

        widths, slopes = (
            (weights / positive(self.cap, "cap")) ** (1 / points.shape[1]),
            np.zeros_like(points),
        )
        rows, columns = KDTree(points).query_pairs(widths.max(), output_type="ndarray").T
        steps, masses = points[rows] - points[columns], (weights[rows] + weights[columns]) / 2
        lengths, room = np.linalg.norm(steps, axis=1), (widths[rows] + widths[columns]) / 2
        overlaps = np.maximum(1 - lengths / room, 0)
        _push(
            slopes,
            rows,
            columns,
            (-2 * masses * overlaps / room / np.maximum(lengths, 1e-300))[:, None] * steps,
        )
        return float(masses @ np.square(overlaps)), slopes


@dataclass(frozen=True)
class Distance(Energy):
    """Half of W2 squared to a `target`, or with `reg` half the Sinkhorn divergence.

    The target is an array of mass on the same cells, or for particles a cloud with `weights`.
    """

    target: ArrayLike
    weights: ArrayLike | None = None
    reg: float | None = None

    def field(self, masses: Array, cells: Cells) -> Field:
        result = cells.solve(
            masses, cells.flat(self.target, "target"), reg=self.reg, debias=bool(self.reg)
        )
        return Field(result.gradient("a").ravel() / 2)

    def __call__(self, points: Array, weights: Array) -> tuple[float, Array]:
        result = solve_sample(
            points,
            on_host(as_finite(self.target, "target")),
            weights,
            self.weights,
            reg=self.reg,
            debias=bool(self.reg),
        )
        return result.value / 2, result.gradient("X_a") / 2
