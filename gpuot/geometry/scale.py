"""How much a cost varies, from a sample: it sets where annealing starts, and `reg="auto"`."""

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry, evenly

BIG_M = 1e9  # a cost this many times the usual only says "forbidden"
AUTO_SHARE = 0.05


def spread(geometry: Geometry, reg: float, *, by_row: bool) -> float:
    """The mean amount by which a cost exceeds the least of all, or of its own row."""
    _, n, m = geometry.shape
    for columns in (32, m):
        costs = geometry.probe(evenly(n, 16), evenly(m, columns))
        allowed = costs - costs.min(initial=1e300) < 1e3 * BIG_M * reg
        if allowed.all():  # otherwise a few columns may hold too few allowed pairs
            break
    excess = (costs - costs.min(axis=1 if by_row else None, keepdims=True, initial=1e300))[allowed]
    return float(excess.sum() / max(excess.size, 1))


def automatic_reg(geometry: Geometry, a: Array, b: Array) -> float:
    """A twentieth of the standard deviation of the cost between points drawn by their weights."""
    rows, columns = (geometry.backend.to_host(_draw(weights, 96)) for weights in (a, b))
    costs = geometry.probe(rows, columns)
    levels = np.unique(costs[np.isfinite(costs)])
    if len(levels) < 2:  # any reg gives the same plan
        return AUTO_SHARE * float(np.abs(levels).sum() or 1.0)
    excess = levels[1:] - levels[0]
    jumps = np.flatnonzero((excess[1:] > BIG_M * excess[:-1]) & (np.arange(len(excess) - 1) >= 2))
    usual = costs[costs <= levels[jumps[-1] + 1 if len(jumps) else -1]] - levels[0]
    return AUTO_SHARE * float(usual.max() * np.std(usual / usual.max()))


def _draw(weights: Array, count: int) -> Array:
    cumulative = np.cumsum(weights.sum(axis=0))
    return np.searchsorted(
        cumulative, (np.arange(count, like=weights) + 0.5) / count * cumulative[-1]
    )
