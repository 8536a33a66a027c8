"""The barycenter with no entropy: HiGHS on a few pairs for each point, priced until none gains."""

from typing import Any, NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import Exact
from gpuot.solvers.exact.problem import Problem
from gpuot.solvers.exact.solve import solve_exact

WIDTH = 4  # pairs that each row and each column may add in a round


class Optimum(NamedTuple):
    """For inputs of mass one."""

    centre: Array
    f: Array
    g: Array  # its weighted mean is nowhere negative
    value: float
    gap: float


def solve_barycenter(
    geometry: Geometry,
    a: Array,
    shares: Array,
    guess: tuple[Array, Array],
    tol: float,
    monitor: Monitor,
) -> Optimum:
    """`guess` is a barycenter that every input can reach, and each input's column potential."""
    (inputs, n), m = a.shape, geometry.shape[2]
    centre, g = guess
    first = solve_exact(
        Problem(geometry, a, np.tile(centre, (inputs, 1)), Exact(), Exact(), 1e-6),
        "simplex",
        1e-6,
        Monitor(1000),
        None,
    ).plan
    pairs = np.unique((first.problems * n + first.rows) * m + first.columns)
    scale = float(shares[first.problems] * first.masses @ np.abs(first.costs)) or 1.0
    best = None
    while True:
        f, found = _priced(geometry, a, g)
        lower = float(shares @ np.where(a > 0, a * f, 0.0).sum(axis=1) + (shares @ g).min())
        grown = np.union1d(pairs, found)
        if best is not None:
            best = best._replace(
                f=f, g=g, gap=max(best.value - lower, 0.0) / max(abs(best.value), 1e-6 * scale)
            )
            monitor.record(0.0, best.gap)
            if best.gap <= tol or monitor.left <= 0 or len(grown) == len(pairs):
                return best
        pairs = grown
        centre, g, value = _restricted(geometry, a, shares, pairs, scale)
        best = Optimum(centre, f, g, value, np.inf)


def _priced(geometry: Geometry, a: Array, g: Array) -> tuple[Array, Array]:
    """The c-transforms, and the cheapest pairs, numbered through inputs, rows and columns."""
    (_, n), m, f, pairs = a.shape, g.shape[1], np.empty_like(a), []
    for k, (weights, own) in enumerate(zip(a, g, strict=True)):
        cost = geometry.problem(k)
        by_row = cost.cheapest(own, WIDTH)
        f[k] = by_row.least(own)
        by_column = cost.T.cheapest(np.where(weights > 0, f[k], -np.inf), WIDTH)
        rows, slots = np.nonzero((by_row.costs < np.inf) & (weights > 0)[:, None])
        columns, places = np.nonzero(by_column.costs < np.inf)
        pairs += [
            (k * n + rows) * m + by_row.columns[rows, slots],
            (k * n + by_column.columns[columns, places]) * m + columns,
        ]
    return f, np.concatenate(pairs)


def _restricted(
    geometry: Geometry, a: Array, shares: Array, pairs: Array, scale: float
) -> tuple[Array, Array, float]:
    """The barycenter, the column potentials and the value, using these pairs alone."""
    from scipy import sparse
    from scipy.optimize import linprog

    (inputs, n), m, count = a.shape, geometry.shape[2], len(pairs)
    which, rows, columns = np.unravel_index(pairs, (inputs, n, m))
    costs = np.concatenate(
        [geometry.problem(k).at(rows[which == k], columns[which == k]) for k in range(inputs)]
    )
    sent, received = (
        sparse.csr_array(
            (np.ones(count), (which * size + side, np.arange(count))), (inputs * size, count)
        )
        for side, size in ((rows, n), (columns, m))
    )
    blocks: Any = [[sent, None], [received, -sparse.vstack([sparse.eye_array(m)] * inputs)]]
    # HiGHS's tolerances are absolute, so costs and masses are brought to about a thousand and one.
    unit, prices = (
        scale / 1e3,
        np.append(np.minimum(shares[which] * costs / scale * 1e3, 1e12), np.zeros(m)),
    )
    solved = linprog(
        prices,
        A_eq=sparse.block_array(blocks),
        b_eq=np.append(a * n, np.zeros(inputs * m)),
        method="highs-ipm",
    )
    if solved.x is None:
        raise ValueError(f"the barycenter's linear program failed: {solved.message}")
    centre, g = (
        np.maximum(solved.x[count:], 0),
        solved.eqlin.marginals[inputs * n :].reshape(inputs, m) * unit / shares[:, None],
    )
    return centre / centre.sum(), g - shares @ g, float(prices @ solved.x) * unit / n
