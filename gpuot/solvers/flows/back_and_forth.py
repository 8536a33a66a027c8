"""Jacobs and Léger's back-and-forth method, for the quadratic cost between smooth densities.

It climbs the dual in the metric of H^1, on each potential in turn. On the host.
"""

from typing import NamedTuple

import numpy as np

from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.geometry.grids.base import Power
from gpuot.geometry.grids.envelope import smooth_transform
from gpuot.geometry.grids.lattice import Lattice
from gpuot.geometry.grids.splat import splat
from gpuot.geometry.grids.transfer import GridTransfer
from gpuot.solvers.driver import Monitor
from gpuot.solvers.flows.mesh import Mesh

COARSEST_CELLS, COARSE_ITERATIONS, PATIENCE = 24, 20, 30
COST = Power(2, 2.0)


class Maps(NamedTuple):
    """For the source and then the target, each of mass one."""

    potentials: list[Array]
    moves: list[Array]
    value: float
    residual: float  # a linearised cost of carrying the mapped densities to the right ones


def solve_back_and_forth(
    lattice: Lattice, a: Array, b: Array, tol: float, monitor: Monitor
) -> Maps:
    """The residual is over the value."""
    mesh, sides = Mesh(lattice, 0, load_backend("numba")), (a, b)
    potentials, moves = [np.zeros_like(a), _start(lattice, a, b, tol)], [a, b]
    typical = float(np.square(a + b).sum()) / 4
    step, best, waited = 1 / max(a.max(), b.max()), None, 0
    while True:
        errors = []
        for own, other in ((0, 1), (1, 0)):
            potentials[own], moves[own] = smooth_transform(lattice, COST, potentials[other])
            value = float(a @ potentials[0] + b @ potentials[1])
            wanting = (
                sides[other] - splat(lattice, sides[own].reshape(lattice.shape), moves[own]).ravel()
            )
            ascent = mesh.poisson(wanting[None].copy())[0]
            errors.append(float(ascent @ wanting))
            reached = Maps(
                [*potentials], [*moves], value, max(errors) / typical / max(value, 1e-300)
            )
            potentials[other] = potentials[other] + step * ascent
            potentials[own], _ = smooth_transform(lattice, COST, potentials[other])
            gain = float(a @ potentials[0] + b @ potentials[1]) - value
            step *= (
                1.25
                if gain > 0.75 * step * errors[-1]
                else 0.8
                if gain < 0.25 * step * errors[-1]
                else 1
            )
            step = max(step, 0.25 / max(a.max(), b.max()))
        monitor.record(0.0, reached.residual)
        waited = 0 if best is None or reached.residual < 0.9 * best.residual else waited + 1
        best = reached if best is None or reached.residual < best.residual else best
        if best.residual <= tol or monitor.left <= 0 or waited > PATIENCE:
            return best


def _start(lattice: Lattice, a: Array, b: Array, tol: float) -> Array:
    coarse = lattice.coarser()
    if coarse is None or max(coarse.shape) < COARSEST_CELLS:
        return np.zeros_like(b)
    transfer = GridTransfer(lattice, coarse, load_backend("numpy"))
    a, b = transfer.restrict(np.stack([a, b]))
    solved = solve_back_and_forth(coarse, a, b, tol, Monitor(COARSE_ITERATIONS))
    return transfer.prolong(solved.potentials[1][None], smooth=True)[0]
