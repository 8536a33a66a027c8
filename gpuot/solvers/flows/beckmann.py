"""Beckmann's problem on a grid: the least total flow that turns one density into another.

A cell's flow is the vector of the fluxes through its forward faces, and costs its Euclidean length.
"""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Precision
from gpuot.geometry.grids.transfer import GridTransfer
from gpuot.solvers.driver import Monitor
from gpuot.solvers.flows.mesh import Mesh, precision_for

COARSEST_CELLS, COARSE_ITERATIONS = 16, 40
FIRST_CHECK, CHECKS_FROM, LONGEST_CHECK = 40, 20, 200
STEP = 5.0  # the unit of flow, in mean flows. More favours the potential over the flow.


class Flow(NamedTuple):
    """A flow with the right divergence and a potential whose slope is at most one: two bounds."""

    flux: Array  # (axes, cells)
    potential: Array  # (1, cells), high at the targets
    lower: float
    upper: float

    @property
    def gap(self) -> float:
        """Relative."""
        return 1 - self.lower / self.upper if self.upper else 0.0


def solve_beckmann(mesh: Mesh, gains: Array, tol: float, monitor: Monitor) -> Flow:
    """`gains` is `b - a`, as (1, cells)."""
    if not gains.any():
        return Flow(np.zeros_like(mesh.faces), gains, 0.0, 0.0)
    iterates = _iterates(mesh, gains, precision_for(tol))
    next(iterates)
    best, count = Flow(mesh.faces, np.zeros_like(gains), 0.0, math.inf), FIRST_CHECK
    while True:
        count = min(count, monitor.left)
        flux, potential = iterates.send(count)
        flux = _balanced(mesh, flux, gains)
        if (upper := float(_lengths(flux).sum())) < best.upper:
            best = best._replace(flux=flux, upper=upper)
        # A blur never makes the slope steeper, and it evens out the few cells that are too steep.
        for candidate in (potential, _blurred(mesh, _blurred(mesh, potential))):
            steepest = max(float(_lengths(_slopes(mesh, candidate)).max()), 1e-300)
            if (lower := float(np.vdot(candidate, gains)) / steepest) > best.lower:
                best = best._replace(potential=candidate / steepest, lower=lower)
        for _ in range(count):
            monitor.record(0.0, best.gap)
        if best.gap <= tol or monitor.left <= 0:
            return best
        count = min(max(monitor.used // 4, CHECKS_FROM), LONGEST_CHECK)


def _iterates(
    mesh: Mesh, gains: Array, precision: Precision
) -> Generator[tuple[Array, Array], int, None]:
    """A flux and a potential: first from a coarser grid, then after each count of steps sent."""
    lattice, potential = mesh.lattice.coarser(), np.zeros_like(gains)
    flux = np.zeros_like(mesh.faces)
    if lattice is not None and max(lattice.shape) >= COARSEST_CELLS:
        transfer = GridTransfer(mesh.lattice, lattice, mesh.backend)
        coarse = _iterates(Mesh(lattice, 0, mesh.backend), transfer.restrict(gains), np.float32)
        next(coarse)
        flux, potential = coarse.send(COARSE_ITERATIONS)
        flux = transfer.prolong(flux) * (mesh.faces > 0) * (lattice.size / mesh.lattice.size)
        potential = transfer.prolong(potential, smooth=True)
    sizes = _lengths(_balanced(mesh, flux, gains))
    unit = STEP * float(sizes.mean()) or 1.0
    state = mesh.state(potential, sizes / unit, sizes[0], precision)
    state.rises[:] = gains / unit
    while True:
        potential = mesh.iterate(state, (yield flux, potential)).astype(np.float64)
        flux, moving = np.zeros_like(flux), state.pressure[0] / (1 + state.pressure[0])
        for (axis, _), slopes in zip(mesh.axes, state.slopes[0], strict=True):
            flux[axis] = slopes * moving
        flux *= unit


def _lengths(vectors: Array) -> Array:
    return np.sqrt(np.square(vectors).sum(axis=0, keepdims=True))


def _slopes(mesh: Mesh, potential: Array) -> Array:
    slopes = np.zeros_like(mesh.faces)
    for axis, stride in mesh.axes:
        slopes[axis, :-stride] = mesh.slope(potential, axis, stride)[0]
    return slopes


def _balanced(mesh: Mesh, flux: Array, gains: Array) -> Array:
    """The nearest flow that has the right divergence."""
    leak = gains.copy()
    for axis, stride in mesh.axes:
        mesh.drain(leak, flux[axis, None, :-stride], axis, stride)
    return flux + _slopes(mesh, mesh.poisson(leak))


def _blurred(mesh: Mesh, potential: Array) -> Array:
    potential = potential.copy()
    for axis, stride in mesh.axes:
        slope = mesh.slope(potential, axis, stride)
        mesh.drain(potential, slope * (mesh.lattice.spacing[axis] ** 2 / 4), axis, stride)
    return potential
