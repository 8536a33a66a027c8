"""POT and OTT-JAX on entropic problems between points, or over a stored cost."""

import functools

import numpy as np


def pot(work, threshold, dtype, method="sinkhorn"):
    """`ot.sinkhorn`, or its unbalanced form; problems with their own costs go in a loop.

    In float32 it overflows on clouds that lie apart, so there it gets a cost with each row's and
    column's least entry taken off, which leaves a balanced plan as it is.
    """
    import ot

    a, b = work.a.astype(dtype), work.b.T.astype(dtype)
    given = [z.astype(dtype) for z in ([work.M] if work.x is None else [work.x, work.y])]
    options = {"numItermax": 100_000, "log": True, "method": method}

    def solve(*arrays):
        M = arrays[0] if work.x is None else ot.dist(*arrays)
        if work.rho is not None:
            log = ot.sinkhorn_unbalanced(a, b, M, work.reg, work.rho, stopThr=threshold, **options)[
                1
            ]
            return log["logu"], log["logv"], 0, 0
        rows = columns = 0
        if dtype is np.float32:
            rows = M.min(axis=1)
            M = M - rows[:, None]
            columns = M.min(axis=0)
            M -= columns
        # It stops on the 2-norm of the error.
        log = ot.sinkhorn(a, b, M, work.reg, stopThr=threshold / len(b) ** 0.5, **options)[1]
        return log["u"], log["v"], rows, columns

    def potentials(output):
        u, v, rows, columns = (np.array(side, float) for side in zip(*output, strict=True))
        if work.rho is not None:
            return work.reg * u, work.reg * v
        u, v = (u[0].T, v[0].T) if b.ndim == 2 else (u, v)
        f, g = work.reg * np.log(u / work.a), work.reg * np.log(v / work.b)
        return (f + rows, g + columns) if dtype is np.float32 else (f, g)

    problems = list(zip(*given, strict=True)) if given[0].ndim == 3 else [given]
    return lambda: [solve(*arrays) for arrays in problems], potentials


def ott(work, threshold, log_domain, momentum):
    """Compiled ahead of time, in float32 where the tolerance allows; batches go through `vmap`."""
    import jax

    jax.config.update("jax_enable_x64", work.tol < 1e-5)
    from ott.geometry import geometry, pointcloud
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear import acceleration, sinkhorn

    tau = 1.0 if work.rho is None else work.rho / (work.rho + work.reg)
    solver = sinkhorn.Sinkhorn(
        lse_mode=log_domain,
        threshold=threshold / 4,
        max_iterations=100_000,
        momentum=acceleration.Momentum(start=30) if momentum else None,
    )

    def solve(b, *arrays):
        M = arrays[0] if work.x is None else pointcloud.PointCloud(*arrays).cost_matrix
        cost = geometry.Geometry(M, epsilon=work.reg)
        weights = jax.numpy.asarray(work.a ** (1 / tau)), b ** (1 / tau)
        out = solver(LinearProblem(cost, *weights, tau_a=tau, tau_b=tau))
        return out.f, out.g

    given = [jax.numpy.asarray(z) for z in (work.b, work.M, work.x, work.y) if z is not None]
    if work.b.ndim == 2:
        solve = jax.vmap(solve, (0, None))
    elif given[1].ndim == 3:
        solve = jax.vmap(solve, (None, 0, 0))
    compiled = jax.jit(solve).lower(*given).compile()

    def potentials(output):
        f, g = (np.array(side, float) for side in output)
        return f - work.reg * np.log(work.a), g - work.reg * np.log(work.b)

    return lambda: jax.block_until_ready(compiled(*given)), potentials


# The usual winners come first, since a peer is stopped once it is behind.
PEERS = {
    "POT float32": functools.partial(pot, dtype=np.float32),
    "OTT log + momentum": functools.partial(ott, log_domain=True, momentum=True),
    "POT float64": functools.partial(pot, dtype=np.float64),
    "POT float64, translation-invariant": functools.partial(
        pot, dtype=np.float64, method="sinkhorn_translation_invariant"
    ),
    "OTT kernel + momentum": functools.partial(ott, log_domain=False, momentum=True),
    "OTT kernel": functools.partial(ott, log_domain=False, momentum=False),
    "OTT log": functools.partial(ott, log_domain=True, momentum=False),
}


def suited(work):
    """The settings that are meant for this work."""
    return {name: peer for name, peer in PEERS.items() if _suits(name, work)}


def _suits(name, work):
    if "invariant" in name:
        return work.rho is not None
    return "float32" not in name or work.tol >= 1e-5
