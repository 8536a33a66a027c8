"""Differences on a staggered grid, and its Poisson equation. Arrays are (layers, cells)."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend, Precision
from gpuot.backends.staggered import Staggered
from gpuot.geometry.grids.lattice import Lattice

OVERRELAXATION = 1.8


def precision_for(tol: float) -> Precision:
    """For the iterations. Residuals are always worked out in float64."""
    return np.float32 if tol >= 2e-4 else np.float64


@dataclass(frozen=True)
class Mesh:
    """A lattice with so many steps in a unit of time, or with none."""

    lattice: Lattice
    steps: int
    backend: Backend
    walls: Array | None = None  # a host mask of the cells that no mass may enter

    @functools.cached_property
    def axes(self) -> list[tuple[int, int]]:
        """Each axis that has more than one cell, and its stride."""
        shape = self.lattice.shape
        return [(axis, math.prod(shape[axis + 1 :])) for axis, n in enumerate(shape) if n > 1]

    @functools.cached_property
    def faces(self) -> Array:
        """As in `Staggered`."""
        lattice = self.lattice
        faces = np.zeros((len(lattice.shape), *lattice.shape))
        for axis, along in enumerate(faces):
            np.moveaxis(along, axis, 0)[:-1] = 1 / lattice.spacing[axis]
            if self.walls is not None:
                along[self.walls | np.roll(self.walls, -1, axis)] *= -1
        return self.backend.asarray(faces.reshape(len(faces), -1))

    def slope(self, potential: Array, axis: int, stride: int) -> Array:
        """On the open faces along an axis, which are listed by the cell behind them."""
        slope = potential[:, stride:] - potential[:, :-stride]
        slope *= np.maximum(self.faces[axis, :-stride], 0)
        return slope

    def drain(self, total: Array, flux: Array, axis: int, stride: int) -> None:
        """Add the divergence of a flux through those faces."""
        outflow = flux / self.lattice.spacing[axis]
        total[:, :-stride] += outflow
        total[:, stride:] -= outflow

    def state(
        self, potential: Array, pressure: Array, caps: Array, precision: Precision
    ) -> Staggered:
        """The one that stays as it is, if these are the answer."""
        ways = [(0, 0), (1, 0), (0, 1), (1, 1)] if self.steps else [(0, 0)]
        copies = [
            (axis, stride, behind, before) for behind, before in ways for axis, stride in self.axes
        ]
        state = Staggered(
            np.zeros((len(pressure), len(copies), self.lattice.size), precision, like=pressure),
            np.zeros_like(pressure, precision),
            np.zeros_like(pressure, precision),
            (self.faces / math.sqrt(len(ways))).astype(precision),
            caps.astype(precision),
            self.backend.asarray(np.array(copies, np.int64)),
            float(self.steps),
        )
        self.backend.relax(state, potential.astype(precision), 1.0)
        state.pressure[:] = pressure
        for copy, (axis, stride, behind, _) in enumerate(copies):
            is_open = np.roll(self.faces[axis], behind * stride) > 0
            state.slopes[:, copy] *= 1 + state.pressure * is_open
        state.rises[:] += state.pressure
        return state

    def iterate(self, state: Staggered, count: int) -> Array:
        """Steps of Douglas-Rachford. Returns the last potential."""
        for _ in range(count):
            potential = self.poisson(self.backend.diverge(state))
            self.backend.relax(state, potential, OVERRELAXATION)
        return potential

    @functools.cached_property
    def _inverses(self) -> dict[Any, Array]:
        return {}

    def poisson(self, sources: Array) -> Array:
        """Solve `-laplacian(potential) = sources` in space and time, with a closed edge.

        It may overwrite the sources.
        """
        shape = max(self.steps, 1), *self.lattice.shape
        if sources.dtype not in self._inverses:
            sides = zip(shape, (1 / shape[0], *self.lattice.spacing), strict=True)
            waves = (np.square(2 / h * np.sin(np.pi * np.arange(n) / (2 * n))) for n, h in sides)
            values = functools.reduce(np.add.outer, waves)
            values.flat[0] = np.inf
            self._inverses[sources.dtype] = self.backend.asarray((1 / values).astype(sources.dtype))
        axes = tuple(axis for axis, n in enumerate(shape) if n > 1)
        spectrum = self.backend.cosines(sources.reshape(shape), axes)
        spectrum *= self._inverses[sources.dtype]
        return self.backend.cosines(spectrum, axes, inverse=True).ravel().reshape(shape[0], -1)
