"""One problem, through every call, option, dtype and backend: each is right, or is refused."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import minimize

import gpuot
from tests import reference

SHAPE = 2, 3
A, B = np.array([3, 0, 1, 2, 0, 2]), np.array([1, 2, 0, 0, 4, 1])
X, C = np.indices(SHAPE).reshape(2, -1).T, reference.grid_costs(SHAPE, "cityblock")
ROWS, COLUMNS = np.indices(C.shape).reshape(2, -1)


def manhattan(x, y):
    return np.abs(x[:, None] - y).sum(axis=2)


def on_grid(a, b, **options):
    return gpuot.solve_grid(a.reshape(SHAPE), b.reshape(SHAPE), "cityblock", **options)


def stored(kind):
    return sparse.csr_array((C.ravel().astype(kind), (ROWS, COLUMNS)))


CALLS = {
    "dense": lambda a, b, **o: gpuot.solve(C.astype(a.dtype), a, b, **o),
    "batch": lambda a, b, **o: gpuot.solve(C.astype(a.dtype), np.stack([a, a]), b, **o),
    "sparse": lambda a, b, **o: gpuot.solve(stored(np.promote_types(a.dtype, "i2")), a, b, **o),
    "points": lambda a, b, **o: gpuot.solve_sample(X.astype(a.dtype), X, a, b, "cityblock", **o),
    "function": lambda a, b, **o: gpuot.solve_sample(X, X, a, b, manhattan, **o),
    "grid": on_grid,
    "graph": lambda a, b, **o: gpuot.solve_graph(sparse.csr_array(1.0 * (C == 1)), a, b, **o),
    "pairwise": lambda a, b, **o: gpuot.pairwise_sample(
        [X], [X], "cityblock", weights=[a], other_weights=[b], **o
    ),
}
MARGINALS = {
    "exact": {},
    "KL": {"unbalanced": 1.5},
    "one KL": {"unbalanced": (np.inf, 1.5)},
    "TV": {"unbalanced": 0.75, "unbalanced_type": "TV"},
    "partial": {"mass": 6.5},
}
METHODS = None, "sinkhorn", "proximal", "simplex", "hungarian", "auction", "fft", "trust_region"
DTYPES = np.float64, np.float32, np.float16, np.int64, np.uint8


@cache
def dual_optimum(marginals, reg, sides="ab"):
    """By a general-purpose solver."""
    options, (a, b) = MARGINALS[marginals], ({"a": A, "b": B}[side] for side in sides)
    rhos = np.broadcast_to(options.get("unbalanced", np.inf), 2)
    box = {"TV": (-0.75, 0.75), "partial": (None, 0)}.get(marginals, (None, None))

    def slack(z):
        return C - z[:6, None] - z[6:12] - z[12] * ("mass" in options)

    def dual(z):
        total = z[12] * options.get("mass", 0)
        for weights, f, rho in zip((a, b), (z[:6], z[6:12]), rhos, strict=True):
            total += weights @ (
                -rho * np.expm1(-f / rho) if "KL" in marginals and rho < np.inf else f
            )
        return total - (reg * a @ np.expm1(np.minimum(-slack(z) / reg, 30)) @ b if reg else 0)

    return -minimize(
        lambda z: -dual(z),
        np.zeros(13),
        method="SLSQP",
        bounds=[box] * 12 + [(None, None)],
        constraints=[] if reg else {"type": "ineq", "fun": lambda z: slack(z).ravel()},
        options={"ftol": 1e-13, "maxiter": 1000},
    ).fun


def expected(marginals, reg, method, debias):
    reg = None if method == "proximal" else reg
    own = sum(dual_optimum(marginals, reg, sides) for sides in ("aa", "bb")) if debias else 0
    return dual_optimum(marginals, reg) - own / 2


@pytest.mark.parametrize("call", CALLS)
def test_every_combination_is_right_or_refused(call, backend):
    debiasing = [{}] if call in ("dense", "batch", "sparse") else [{}, {"debias": True}]
    choices = list(product(MARGINALS, (None, 0.5), METHODS, debiasing))
    for turn, (marginals, reg, method, debias) in enumerate(choices):
        dtype = DTYPES[turn % 7 % len(DTYPES)]
        options = MARGINALS[marginals] | debias | {"reg": reg, "method": method}
        refusal = None
        try:
            r = CALLS[call](A.astype(dtype), B.astype(dtype), backend=backend, **options)
        except ValueError as error:
            refusal = str(error)
        if refusal:
            assert "method" in refusal or "debias" in refusal
            assert method or (debias and (marginals == "partial" or call == "function")), refusal
        else:
            wanted = expected(marginals, reg, method, bool(debias))
            assert r.value == pytest.approx(wanted, rel=5e-4, abs=1e-5), (options, dtype)
