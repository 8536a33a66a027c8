"""Each cell's cheapest partners, for a cost that is a sum of convex costs along the axes."""

import math

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.numpy.backend import lowest
from gpuot.geometry.base import Candidates
from gpuot.geometry.grids.base import Cost
from gpuot.geometry.grids.lattice import Lattice
from gpuot.jit import kernel


def _least(lattice: Lattice, cost: Cost, h: Array) -> tuple[Array, Array]:
    """The c-transform, and the cell at which each minimum is reached."""
    least, best = -h, np.arange(lattice.size)
    for n, step, periodic in zip(lattice.shape, lattice.spacing, lattice.periodic, strict=True):
        reach = n * periodic  # a periodic line is unrolled this far on both sides
        costs = cost(step * np.arange(-2 * n, 2 * n + 1.0)[:, None])
        prices, origins = (np.ascontiguousarray(each.reshape(n, -1).T) for each in (least, best))
        least, best = np.empty_like(prices), np.empty_like(origins)
        _along(prices, origins, costs, reach, np.empty(n, np.int64), least, best)
    return least.ravel(), best.ravel()


def smooth_transform(lattice: Lattice, cost: Cost, h: Array) -> tuple[Array, Array]:
    """For the quadratic cost: the c-transform and the (*shape, axes) moves to where it is reached.

    Along each axis, a parabola through three cells finds the minimum between them.
    """
    least, best = _least(lattice, cost, h)
    own, cells = (
        np.indices(lattice.shape).reshape(len(lattice.shape), -1),
        np.unravel_index(best, lattice.shape),
    )
    moves = np.zeros((lattice.size, len(own)))
    for axis, (n, step) in enumerate(zip(lattice.shape, lattice.spacing, strict=True)):
        inside, apart = (cells[axis] > 0) & (cells[axis] < n - 1), cells[axis] - own[axis]
        stride = math.prod(lattice.shape[axis + 1 :]) * inside
        behind, ahead = h.take(best - stride), h.take(best + stride)
        slope = 2 * step**2 * apart - (ahead - behind) / 2
        bend = 2 * step**2 - (ahead + behind - 2 * h.take(best))
        shift = np.clip(-slope / np.maximum(bend, 1e-9 * step**2), -0.5, 0.5) * inside
        least += shift * (slope + shift * bend / 2)
        moves[:, axis] = step * (apart + shift)
    return least, moves.reshape(*lattice.shape, -1)


def cheapest(lattice: Lattice, cost: Cost, h: Array, width: int) -> Candidates:
    """The very cheapest, found one axis at a time, and the cells round it."""
    best = _least(lattice, cost, h)[1]
    tables = [cost(lattice.displacements(axis)[:, None]) for axis in lattice.axes]
    radius = max(1, round(width ** (1 / max(1, sum(n > 1 for n in lattice.shape))) / 2 - 0.25))
    own, centres = (
        np.unravel_index(each, lattice.shape) for each in (np.arange(lattice.size), best)
    )
    columns, costs = np.zeros((1, lattice.size), np.int64), np.zeros((1, lattice.size))
    for axis, (n, table) in enumerate(zip(lattice.shape, tables, strict=True)):
        steps = np.array(
            sorted(range(-radius, radius + 1), key=abs)[
                : n if lattice.periodic[axis] else 2 * n - 1
            ]
        )
        places = centres[axis] + steps[:, None]
        along = table[n - 1 + own[axis] - places % n]
        if not lattice.periodic[axis]:
            along[(places < 0) | (places >= n)] = np.inf
        columns = (columns[:, None] * n + places % n).reshape(-1, lattice.size)
        costs = (costs[:, None] + along).reshape(-1, lattice.size)
    if h.min() == -np.inf:
        costs[h[columns] == -np.inf] = np.inf
    columns, costs = columns.T, costs.T
    if columns.shape[1] > 2 * width:
        kept = lowest(costs - h[columns], 2 * width if width > 1 else 1)
        columns, costs = (
            np.take_along_axis(columns, kept, 1),
            np.where(kept < 0, np.inf, np.take_along_axis(costs, kept, 1)),
        )
    return Candidates(np.ascontiguousarray(columns), np.ascontiguousarray(costs))


@kernel
def _along(
    prices: Array, origins: Array, costs: Array, reach: int, at: Array, least: Array, best: Array
) -> None:
    """The least of `prices[j] + cost(j - i)` on each line. The best `j` never falls with `i`."""
    lines, n = prices.shape
    for line in range(lines):
        stride = 1
        while 2 * stride <= n:
            stride *= 2
        while stride:
            for i in range(stride - 1, n, 2 * stride):
                first = at[i - stride] if i >= stride else -reach
                last = at[i + stride] if i + stride < n else n - 1 + reach
                lowest, chosen = np.inf, first
                for j in range(first, last + 1):
                    price = prices[line, j - n if j >= n else j] + costs[2 * n + j - i]
                    lowest, chosen = (price, j) if price < lowest else (lowest, chosen)
                at[i], least[line, i] = chosen, lowest
                best[line, i] = origins[line, chosen - n if chosen >= n else chosen]
            stride //= 2
