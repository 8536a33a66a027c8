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
from gpuot.geometry.grids.separable import SeparableGrid
from gpuot.geometry.grids.splat import splat
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import Exact
from gpuot.solvers.entropic.problem import Problem, Side
from gpuot.solvers.entropic.solve import solve
from gpuot.solvers.flows.mesh import Mesh

START_TOL, START_STEPS, PATIENCE = 1e-2, 60, 30
COST = Power(2, 2.0)


class Maps(NamedTuple):
    """For the source and then the target, each of mass one."""

    potentials: list[Array]
    moves: list[Array]
    value: float
    # The worst, for both maps and over the value, of: how far its cost is from the value, and the
    # linearised cost of carrying the density that it gives to the right one.
    residual: float


def solve_back_and_forth(
    lattice: Lattice, a: Array, b: Array, tol: float, monitor: Monitor
) -> Maps:
    """It gives up once the residual has stopped falling."""
    if np.abs(a - b).sum() < 1e-14:
        return Maps([0 * a] * 2, [np.zeros((*lattice.shape, len(lattice.shape)))] * 2, 0.0, 0.0)
    mesh, sides = Mesh(lattice, 0, load_backend("numba")), (a, b)
    potentials, moves = [np.zeros_like(a), _start(lattice, a, b)], [a, b]
    typical = float(np.square(a + b).sum()) / 4
    step, best, waited = 1 / max(a.max(), b.max()), None, 0
    while True:
        errors, misses = [], []
        for own, other in ((0, 1), (1, 0)):
            potentials[own], moves[own] = smooth_transform(lattice, COST, potentials[other])
            value = float(a @ potentials[0] + b @ potentials[1])
            wanting = (
                sides[other] - splat(lattice, sides[own].reshape(lattice.shape), moves[own]).ravel()
            )
            ascent = mesh.poisson(wanting[None].copy())[0]
            errors.append(float(ascent @ wanting))
            spent = float(sides[own] @ np.square(moves[own]).sum(axis=-1).ravel())
            misses += [errors[-1] / typical, abs(spent - value)]
            reached = Maps([*potentials], [*moves], value, max(misses) / max(value, 1e-300))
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


def _start(lattice: Lattice, a: Array, b: Array) -> Array:
    """A step in H^1 hardly moves a density's thin tails, but an entropic solve gets them right."""
    geometry = SeparableGrid(lattice, COST, load_backend("numba"))
    problem = Problem(geometry, Side(Exact(), a[None]), Side(Exact(), b[None]))
    return solve(problem, geometry.step_cost, START_TOL, Monitor(START_STEPS)).plain[0]
