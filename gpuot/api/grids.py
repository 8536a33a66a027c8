"""A user's images or volumes, with their spacing and metric, as a geometry."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.clouds import check_reach, norm_and_power
from gpuot.api.inputs import Weights, as_finite, as_numbers, checked_weights, positive, stacked
from gpuot.api.matrices import Given, check_costs
from gpuot.api.options import FLOW_METHODS, Settings
from gpuot.api.placement import on_host
from gpuot.api.space import Space
from gpuot.backends.costs import Array
from gpuot.geometry.grids.base import GridGeometry, Power
from gpuot.geometry.grids.convolved import ConvolvedGrid
from gpuot.geometry.grids.lattice import Lattice
from gpuot.geometry.grids.separable import SeparableGrid
from gpuot.solvers.answer import Coupling
from gpuot.solvers.entropic.morph import Morph
from gpuot.solvers.entropic.plan import Plan
from gpuot.solvers.exact.plan import SparsePlan

type GridMetric = str | float | Callable[[Array], ArrayLike]
type Spacing = float | Sequence[float]
type Periodic = bool | Sequence[bool]

MOST_AXES = 3


def read_images(array: Array, given: Any, name: str, axes: int, *, normalize: bool) -> Weights:
    """One image of so many axes, or a stack of them. `array` is `as_finite(given)`."""
    weights = checked_weights(array, given, name, axes)
    if not normalize:
        return weights
    largest = weights.array.max(axis=-1, keepdims=True)  # the sum itself might overflow
    weights.array[...] /= largest
    sums = weights.array.sum(axis=-1, keepdims=True)
    weights.array[...] /= sums
    return weights._replace(totals=largest * sums)


def read_stack(images: Any, name: str, *, normalize: bool) -> tuple[tuple[int, ...], Weights]:
    """A list or a stack of images: the shape of one, and a row of weights for each."""
    given = stacked(images, name)
    if not 2 <= given.ndim <= MOST_AXES + 1 or not given.size:
        raise ValueError(
            f"{name} has shape {given.shape}, but it needs one or more arrays of 1, 2 or 3 axes"
        )
    return given.shape[1:], read_images(given, images, name, given.ndim - 1, normalize=normalize)


def common_shape(a: Array, b: Array, *, batch: bool) -> tuple[int, ...]:
    """The grid's shape. With `batch`, the array of more axes is a stack, or both are."""
    axes = max(a.ndim, b.ndim) - batch
    if not 1 <= axes <= MOST_AXES or not a.size or not b.size:
        raise ValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, but a grid needs 1, 2 or 3 axes, "
            "not empty; with batch=True, one more axis comes first"
        )
    if a.shape[-axes:] != b.shape[-axes:]:
        hint = ". For a stack of them, set batch=True" * (a.ndim != b.ndim and not batch)
        raise ValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, but they need one grid{hint}"
        )
    return a.shape[-axes:]


def _per_axis(value: Any, name: str, shape: tuple[int, ...]) -> list[Any]:
    if np.shape(value) not in ((), (len(shape),)):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but the grid has shape {shape}: "
            "give one value, or one for each axis"
        )
    return list(np.broadcast_to(value, len(shape)).tolist())


def read_lattice(shape: tuple[int, ...], spacing: Spacing, periodic: Periodic) -> Lattice:
    """`spacing` and `periodic` are each one value, or one for each axis."""
    steps = (positive(step, "spacing") for step in _per_axis(spacing, "spacing", shape))
    wraps = _per_axis(periodic, "periodic", shape)
    if any(wrap not in (True, False) for wrap in wraps):
        raise TypeError(f"periodic must be True or False, not {periodic!r}")
    return Lattice(shape, tuple(steps), tuple(map(bool, wraps)))


@dataclass(frozen=True)
class _Checked:
    """The user's metric."""

    function: Callable[[Array], ArrayLike]

    def __call__(self, displacements: Array) -> Array:
        costs = as_numbers(self.function(displacements.copy()), "metric(d)")
        if costs.shape != displacements.shape[:1]:
            raise ValueError(
                f"metric returned shape {costs.shape} for displacements of shape "
                f"{displacements.shape}: it must give one cost for each row"
            )
        check_costs(costs, "metric(d)")
        return costs.astype(np.float64)


@dataclass(frozen=True)
class Grid(Space):
    """The cells of a grid, on both sides."""

    geometry: GridGeometry
    _morphs: list[Morph] = field(default_factory=list)  # kept, since frames are asked for in a row

    @classmethod
    def read(cls, lattice: Lattice, metric: GridMetric, settings: Settings) -> Self:
        """With the fastest geometry that serves the metric."""
        backend, only_fft = settings.backend, settings.method == "fft"
        if callable(metric):
            return cls(ConvolvedGrid(lattice, _Checked(metric), backend, only_fft))
        if isinstance(metric, str) and metric == "cosine":
            raise ValueError("metric='cosine' is no function of a displacement: use solve_sample")
        cost = Power(*norm_and_power(metric))
        check_reach(math.hypot(*np.multiply(lattice.shape, lattice.spacing)), cost.power)
        if not only_fft and (cost.norm == cost.power or sum(n > 1 for n in lattice.shape) <= 1):
            return cls(SeparableGrid(lattice, cost, backend))
        return cls(ConvolvedGrid(lattice, cost, backend, only_fft))

    @property
    def cost(self) -> Given:
        """It is exact, so the weights alone set the default tolerance."""
        return Given(self.geometry, None, True, self.geometry.forbids)

    @property
    def can_debias(self) -> bool:
        """Whether the Gibbs kernel is known to be positive definite."""
        return isinstance(self.geometry.cost, Power) and self.geometry.cost.power <= 2

    @property
    def spacing(self) -> tuple[float, ...]:
        return self.geometry.lattice.spacing

    def shape(self, size: int) -> tuple[int, ...]:
        return self.geometry.lattice.shape

    def within(self) -> tuple[GridGeometry, GridGeometry]:
        return self.geometry, self.geometry

    @property
    def is_metric(self) -> bool:
        return isinstance(self.geometry.cost, Power)

    def flow_method(self, settings: Settings) -> str | None:
        """The method for a solve with no `reg`, if it is one that has no use for pairs of cells."""
        cost, lattice, method = self.geometry.cost, self.geometry.lattice, settings.method
        plain = (
            settings.balanced and not any(lattice.periodic) and max(lattice.shape) < lattice.size
        )
        if method in FLOW_METHODS:
            wanted = Power(2, 1.0 if method == "beckmann" else 2.0)
            if cost != wanted or not plain or settings.potentials_init is not None:
                metric = "euclidean" if method == "beckmann" else "sqeuclidean"
                raise ValueError(
                    f"method={method!r} needs metric={metric!r}, exact marginals, 2 or 3 axes that "
                    "are not periodic, and no potentials_init"
                )
            return method
        if method is not None or not settings.balanced or max(lattice.shape) == lattice.size:
            return None
        return (
            "min-cost flow"
            if cost == Power(1, 1.0)
            else "beckmann"
            if plain and cost == Power(2, 1.0)
            else None
        )

    def _mean_moves(self, plan: Coupling | Morph) -> Array:
        geometry, lattice = self.geometry, self.geometry.lattice
        if isinstance(plan, Morph):
            return geometry.backend.asarray(plan.source.moves)
        if isinstance(plan, Plan):
            return geometry.mean_displacement(plan.column, plan.eps)
        problems, rows, columns, shares = cast(SparsePlan, plan).conditional
        moves = np.zeros((*plan.shape[:2], len(lattice.shape)))
        np.add.at(moves, (problems, rows), shares[:, None] * lattice.moves(rows, columns))
        return geometry.backend.asarray(moves)

    def map(self, plan: Coupling, points: Any, *, batched: bool) -> Array:
        geometry, lattice, moves = self.geometry, self.geometry.lattice, self._mean_moves(plan)
        moves = moves.reshape(len(moves), *lattice.shape, len(lattice.shape))
        if points is None:
            return moves
        given = on_host(as_finite(points, "points"))
        if given.shape[1:] != moves.shape[-1:] and (given.ndim, moves.shape[-1]) != (1, 1):
            raise ValueError(f"points has shape {given.shape}, but it needs (k, {moves.shape[-1]})")
        at = given.reshape(-1, moves.shape[-1])
        moved = [at + lattice.sample(field, at) for field in geometry.backend.to_host(moves)]
        return geometry.backend.asarray(np.reshape(moved, (len(moves), *given.shape)))

    def interpolate(self, plan: Coupling | Morph, t: float) -> Array:
        if isinstance(plan, Morph):
            return plan.frame(t)
        if isinstance(plan, SparsePlan):
            from gpuot.geometry.grids.splat import carry  # it imports Numba

            own = (plan.problems == index for index in range(plan.shape[0]))
            return np.stack(
                [
                    carry(self.geometry.lattice, plan.rows[k], plan.columns[k], plan.masses[k], t)
                    for k in own
                ]
            )
        if not self._morphs:
            self._morphs.append(Morph.of(self.geometry, cast(Plan, plan)))
        return self.geometry.backend.asarray(self._morphs[0].frame(t))
