"""Sharp images part of the way along an entropic plan on a grid."""

from typing import NamedTuple, Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.grids.base import GridGeometry
from gpuot.geometry.grids.lattice import Lattice
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import Exact
from gpuot.solvers.entropic.plan import Plan
from gpuot.solvers.entropic.problem import Problem, Side
from gpuot.solvers.entropic.solve import solve

SELF_TOL, SELF_STEPS = 1e-3, 100


class End(NamedTuple):
    """One marginal of the plan and its way to the other, on the host."""

    images: Array
    moves: Array

    @classmethod
    def of(cls, geometry: GridGeometry, plan: Plan) -> Self:
        """For the plan's rows."""
        side, eps, shape = Side(Exact(), plan.row_sums()), plan.eps, geometry.lattice.shape
        # The blur draws every edge inward. An image's plan to itself shows by how much.
        itself = Problem(geometry, side, side, symmetric=geometry.T is geometry)
        bias = side.fold(solve(itself, eps, SELF_TOL, Monitor(SELF_STEPS)).plain, eps)
        moves = geometry.mean_displacement(plan.column, eps) - geometry.mean_displacement(bias, eps)
        images, moves = map(geometry.backend.to_host, (side.weights, moves))
        return cls(images.reshape(-1, *shape), moves.reshape(-1, *shape, len(shape)))

    def moved(self, lattice: Lattice, share: float) -> Array:
        """The images, so much of the way."""
        from gpuot.geometry.grids.splat import splat  # it imports Numba

        return np.stack(
            [splat(lattice, image, share * moves) for image, moves in zip(*self, strict=True)]
        )


class Morph(NamedTuple):
    """Both ends move, and each counts for more as it is nearer."""

    lattice: Lattice
    source: End
    target: End

    @classmethod
    def of(cls, geometry: GridGeometry, plan: Plan) -> Self:
        """For a plan over this geometry."""
        return cls(geometry.lattice, End.of(geometry, plan), End.of(geometry.T, plan.T))

    def frame(self, t: float) -> Array:
        """(problems, *shape) images with the plan's mass."""
        lattice, source, target = self
        return (1 - t) * source.moved(lattice, t) + t * target.moved(lattice, 1 - t)
