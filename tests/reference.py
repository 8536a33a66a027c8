"""Independent, slow and plain ways to the right answers. Nothing here imports gpuot."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog, minimize
from scipy.spatial.distance import cdist
from scipy.special import kl_div, logsumexp


def costs(x, y, metric="sqeuclidean"):
    x, y = (np.asarray(side, float).reshape(len(side), -1) for side in (x, y))
    if callable(metric):
        return metric(x, y)
    return cdist(x, y, metric) if isinstance(metric, str) else cdist(x, y) ** metric


def histogram(rng, shape, mass=1.0):
    weights = rng.random(shape) + 0.05
    return mass * weights / weights.sum(axis=-1, keepdims=True)


def uniform(C, a, b):
    n, m = C.shape
    return np.full(n, 1 / n) if a is None else a, np.full(m, 1 / m) if b is None else b


def plan_of(potentials, C, reg, a=None, b=None):
    a, b = uniform(C, a, b)
    f, g = potentials
    with np.errstate(divide="ignore"):
        return np.exp((f[:, None] + g - C) / reg + np.log(a)[:, None] + np.log(b))


def linear(P, C):
    return (P * np.where(P > 0, C, 0)).sum()


def objective(P, C, reg, a, b):
    return linear(P, C) + reg * kl_div(P, np.outer(a, b)).sum()


def assert_optimal(result, C, a=None, b=None, tol=None):
    """A plan of the Gibbs form with the right marginals is the optimum, so check just that."""
    a, b = uniform(C, a, b)
    P = plan_of(result.potentials, C, result.reg, a, b)
    error = (abs(P.sum(1) - a).sum() + abs(P.sum(0) - b).sum()) / a.sum()
    assert result.converged
    assert error <= (tol or result.tol)
    assert error <= result.marginal_error * (1 + 1e-6) + 1e-13
    assert all(np.isfinite(potential).all() for potential in result.potentials)
    return P


def assert_optimal_kl(result, C, a, b, rho):
    P = plan_of(result.potentials, C, result.reg, a, b)
    sides = zip((P.sum(1), P.sum(0)), (a, b), result.potentials, rho, strict=True)
    error = sum(abs(p - w * np.exp(-f / r)).sum() for p, w, f, r in sides)
    assert result.converged
    assert error <= result.tol * P.sum()
    return P


def assert_optimal_clipped(result, C, a, b, limits):
    """Complementary slackness: a marginal misses its weight only at a limit of its potential."""
    P = plan_of(result.potentials, C, result.reg, a, b)
    error = 0.0
    for p, w, f, (low, high) in zip(
        (P.sum(1), P.sum(0)), (a, b), result.potentials, limits, strict=True
    ):
        near = 1e-3 * result.reg
        error += ((w - p).clip(0) * (f < high - near) + (p - w).clip(0) * (f > low + near)).sum()
        error += (p * ((f - high).clip(0) + (low - f).clip(0))).sum() / result.reg
    assert result.converged
    assert error <= 1.01 * result.tol * P.sum()
    return P


def sinkhorn(C, a, b, reg, steps=3000):
    """The textbook iteration, for mild problems."""
    g = np.zeros(len(b))
    for _ in range(steps):
        f = -reg * logsumexp((g - C) / reg, b=b, axis=1)
        g = -reg * logsumexp((f[:, None] - C) / reg, b=a[:, None], axis=0)
    return plan_of((f, g), C, reg, a, b)


def primal_optimum(
    C, a, b, reg, penalty=lambda p, q: 0.0, constraints=lambda p, q: [0.0], mass=None
):
    """A tiny problem's value from a general-purpose solver. `constraints` must not be negative."""

    def sums(z):
        return z.reshape(C.shape).sum(1), z.reshape(C.shape).sum(0)

    conditions = [{"type": "ineq", "fun": lambda z: np.asarray(constraints(*sums(z)))}]
    if mass is not None:
        conditions.append({"type": "eq", "fun": lambda z: z.sum() - mass})
    return minimize(
        lambda z: objective(z.reshape(C.shape), C, reg, a, b) + penalty(*sums(z)),
        np.outer(a, b).ravel() / 2,
        method="SLSQP",
        bounds=[(1e-12, None)] * C.size,
        constraints=conditions,
        options={"ftol": 1e-14, "maxiter": 2000},
    ).fun


def exact(C, a=None, b=None, mass=None):
    """The linear program, by HiGHS."""
    a, b = uniform(C, a, b)
    n, m = C.shape
    sums = sparse.vstack(
        [sparse.kron(sparse.eye(n), np.ones((1, m))), sparse.kron(np.ones((1, n)), sparse.eye(m))]
    )
    allowed = np.isfinite(C).ravel()
    sums, total = sums.tocsc()[:, allowed], [(1 - 1e-13) * a.sum() if mass is None else mass]
    return linprog(
        C.ravel()[allowed],
        sums,
        np.append(a, b),
        np.ones((1, allowed.sum())),
        total,
        options={"presolve": False},
    ).fun


def displacements(shape, spacing=1.0, periodic=False):
    """From each cell of a grid to each other: (cells, cells, axes)."""
    cells, sides = np.indices(shape).reshape(len(shape), -1).T, np.array(shape)
    steps = cells - cells[:, None]
    wrapped = steps - sides * np.floor(steps / sides + 0.5)
    return np.where(periodic, wrapped, steps) * spacing


def grid_costs(shape, metric="sqeuclidean", spacing=1.0, periodic=False):
    steps = displacements(shape, spacing, periodic)
    flat = steps.reshape(-1, len(shape))
    return (metric(flat) if callable(metric) else costs(flat, 0 * flat[:1], metric)).reshape(
        steps.shape[:2]
    )


def image(rng, shape, empty=0.3):
    """Mass 1, with cells and a whole line that hold none."""
    cells = (rng.random(shape) + 0.05) * (rng.random(shape) > empty)
    cells[1:2] = 0
    cells.flat[0] += 0.1
    return cells / cells.sum()


def barycenter(costs, histograms, weights, reg, rho=np.inf, debias=False, steps=3000):
    """Iterative Bregman projections, with Chizat's exponent and Janati's factor."""
    kernels, power = [np.exp(-C / reg) for C in costs], 1 / (1 + reg / rho)
    v = np.ones((len(kernels), kernels[0].shape[1]))
    d = np.ones(v.shape[1])
    for _ in range(steps):
        q = np.array(
            [K.T @ (a * (K @ z) ** -power) for K, a, z in zip(kernels, histograms, v, strict=True)]
        )
        if rho == np.inf:
            centre = d * np.exp(weights @ np.log(q))
        else:
            centre = (weights @ q ** (1 - power)) ** (1 / (1 - power))
        v = (centre / q) ** power
        if debias:
            d = np.sqrt(d * centre / (kernels[0] @ d))
    return centre
