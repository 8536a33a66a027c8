"""Bertsekas's auction with eps-scaling, for assignments. A phase ends within `n eps` of optimal."""

import math

import numpy as np

from gpuot.backends.costs import Array
from gpuot.jit import kernel
from gpuot.solvers.driver import Monitor
from gpuot.solvers.exact.problem import Vertex

COOLING = 6.0
SCANNED_PAIRS = 2**28  # between two returns to Python


def solve_auction(table: Array, weight: float, tol: float, monitor: Monitor) -> Vertex:
    """Gives each row a column of its own. Columns left over go to rows that value all alike."""
    (n, m), rows = table.shape, np.arange(len(table))
    floor = table.min(axis=1)
    excess = table - np.where(floor < np.inf, floor, 0.0)[:, None]
    # No pair that costs more than a whole assignment is in the best one, so it can cost less.
    ceiling = min(2 * n * float(excess[excess < np.inf].max(initial=0.0)), 1e300) or 1.0
    prices, eps = np.zeros(m), ceiling / n / COOLING
    while True:
        np.minimum(excess, ceiling, out=excess)
        owners, waiting, count = np.full(m, -1), np.arange(m)[::-1].copy(), m
        while count:
            count = _bid(excess, eps, prices, owners, waiting, count)
        monitor.record(0.0, 0.0)
        prices -= prices.min()
        columns = np.argsort(owners)[:n]
        spent, costs = float(excess[rows, columns].sum()), table[rows, columns]
        if not spent:
            prices[:] = 0
        f = (table + prices).min(axis=1)
        gap = (costs - f).sum() + prices.sum()
        done = gap <= tol / 2 * np.abs(costs).sum() < math.inf or eps < 2.0**-48 * prices.max()
        if done or not spent or monitor.left <= 0:
            kept = costs < np.inf
            masses = np.full(n, weight)
            return Vertex.single(rows[kept], columns[kept], masses[kept], costs[kept], f, -prices)
        eps /= COOLING
        if 2 * spent < ceiling / 1e3:
            ceiling, prices = 2 * spent, np.zeros(m)
            eps = ceiling / COOLING


@kernel
def _bid(costs: Array, eps: float, prices: Array, owners: Array, waiting: Array, count: int) -> int:
    """The last of the `count` waiting rows outbids another, for a while. Returns the new count."""
    n, m = costs.shape
    for _ in range(SCANNED_PAIRS // m + 1):
        row, best, second, chosen = waiting[count - 1], math.inf, math.inf, 0
        for column in range(m):
            price = prices[column] + (costs[row, column] if row < n else 0.0)
            if price < second:
                if price < best:
                    best, second, chosen = price, best, column
                else:
                    second = price
        raised = prices[chosen] + (second - best if m > 1 else 0.0) + eps
        prices[chosen] = max(raised, np.nextafter(prices[chosen], math.inf))
        waiting[count - 1], owners[chosen] = owners[chosen], row
        count -= waiting[count - 1] < 0
        if not count:
            break
    return count
