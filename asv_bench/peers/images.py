"""OTT-JAX's grid geometry, and POT's convolutional barycenter."""

from functools import partial

import numpy as np


def ott(work, threshold, log_domain, double):
    """With momentum, and compiled ahead of time."""
    import jax

    jax.config.update("jax_enable_x64", double)
    from ott.geometry.grid import Grid
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear import acceleration, sinkhorn

    solver = sinkhorn.Sinkhorn(
        lse_mode=log_domain,
        threshold=threshold / 4,
        max_iterations=100_000,
        momentum=acceleration.Momentum(start=30),
    )

    def solve(a, b):
        grid = Grid([jax.numpy.arange(float(n)) for n in work.a.shape], epsilon=work.reg)
        out = solver(LinearProblem(grid, a, b))
        return out.f, out.g

    given = [jax.numpy.asarray(side.ravel()) for side in (work.a, work.b)]
    compiled = jax.jit(solve).lower(*given).compile()

    def potentials(output):
        sides = zip(output, (work.a, work.b), strict=True)
        return [np.where(w > 0, np.reshape(p, w.shape) - work.reg * np.log(w), 0) for p, w in sides]

    return lambda: jax.block_until_ready(compiled(*given)), potentials


def pot(work, threshold, dtype):
    """Its grid is the unit square, and its default `stabThr` would add mass to the background."""
    import ot

    images, reg = work.images.astype(dtype), work.reg / (work.images.shape[1] - 1) ** 2
    options = {"numItermax": 100_000, "stopThr": threshold, "stabThr": np.finfo(dtype).tiny}

    def answer(output):
        return output[0], work.reg * np.log(output[1]["V"].astype(float))

    return lambda: ot.bregman.convolutional_barycenter2d(images, reg, log=True, **options), answer


def suited(work):
    """The usual winners come first, since a peer is stopped once it is behind."""
    if hasattr(work, "images"):
        return {
            f"POT {kind.__name__}": partial(pot, dtype=kind) for kind in (np.float64, np.float32)
        }
    return {
        "OTT grid, kernel, float64": partial(ott, log_domain=False, double=True),
        "OTT grid, kernel, float32": partial(ott, log_domain=False, double=False),
        "OTT grid, log, float32": partial(ott, log_domain=True, double=False),
    }
