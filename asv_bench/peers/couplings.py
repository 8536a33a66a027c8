"""Low-rank and Gromov-Wasserstein solvers, at their own stopping rules."""

import numpy as np


def ott(work, threshold):
    """On costs whose mean is about one, which its step needs, and compiled ahead of time."""
    import jax
    from ott.geometry.pointcloud import PointCloud
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.problems.quadratic.quadratic_problem import QuadraticProblem
    from ott.solvers.linear.sinkhorn_lr import LRSinkhorn
    from ott.solvers.quadratic.gromov_wasserstein_lr import LRGromovWasserstein

    tau = 1.0 if work.rho is None else work.rho / (work.rho + 1)  # as its low-rank solvers read it

    def solve(x, y):
        if not work.alpha:
            out = LRSinkhorn(rank=work.rank)(LinearProblem(PointCloud(x, y), tau_a=tau, tau_b=tau))
        else:
            fused = (
                {"geom_xy": PointCloud(x, y), "fused_penalty": 1 / work.alpha - 1}
                if work.alpha < 1
                else {}
            )
            out = LRGromovWasserstein(rank=work.rank)(
                QuadraticProblem(PointCloud(x), PointCloud(y), **fused)
            )
        return out.q, out.r, out.g

    given = [jax.numpy.asarray(side) for side in (work.x, work.y)]
    compiled = jax.jit(solve).lower(*given).compile()
    return lambda: jax.block_until_ready(compiled(*given)), tuple


def pot_low_rank(work, threshold):
    """With its cost rescaled, as by default."""
    import ot

    return lambda: ot.lowrank_sinkhorn(work.x, work.y, rank=work.rank), tuple


def pot_gromov(work, threshold):
    """Conditional gradient, told that the structures are symmetric."""
    import ot

    def solve():
        return ot.gromov.gromov_wasserstein(*work.structures, symmetric=True, numItermaxEmd=10**9)

    return solve, lambda plan: (np.asarray(plan),)


def suited(work):
    """The usual winners come first, since a peer is stopped once it is behind."""
    if work.structures:
        return {"POT": pot_gromov}
    return {"OTT": ott} | ({"POT": pot_low_rank} if not work.alpha and work.rho is None else {})
