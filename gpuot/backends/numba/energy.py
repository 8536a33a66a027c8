"""Weighted sums of distances, and of their slopes. Each lane of a vector takes one row."""

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array, Points
from gpuot.backends.numba.simd import above, full, lanes, load, sqrt, store
from gpuot.jit import kernel


def distance_sums(cost: Points, weights: Array) -> Array:
    """See `Backend.distance_sums`."""
    (_, n, m), axes, width = cost.shape, cost.x.shape[2], lanes(weights)
    tiles = -(-n // width)
    x = np.pad(cost.x, ((0, 0), (0, tiles * width - n), (0, 0)), "edge")
    x = np.array(x.reshape(-1, tiles, width, axes).swapaxes(2, 3), order="C")
    y, weights = np.array(cost.y, order="C"), np.array(weights, order="C")
    sums = np.zeros((len(weights), tiles, axes + 1, width))

    def task(start: int, stop: int) -> None:
        _add_tiles(start, stop, x, y, weights, sums)

    threads.run(task, len(sums) * tiles, len(sums) * n * m * axes)
    return sums.swapaxes(2, 3).reshape(len(sums), -1, axes + 1)[:, :n]


@kernel
def _add_tiles(start: int, stop: int, x: Array, y: Array, weights: Array, sums: Array) -> None:
    axes, zero = y.shape[2], full(0.0, sums)
    for unit in range(start, stop):
        problem, tile = divmod(unit, x.shape[1])
        rows, columns = x[min(problem, len(x) - 1), tile], y[min(problem, len(y) - 1)]
        out, lengths = sums[problem, tile], zero
        for j in range(len(columns)):
            squares, weight = zero, full(weights[problem, j], sums)
            for axis in range(axes):
                step = load(rows, (axis, 0), sums) - columns[j, axis]
                squares += step * step
            length = sqrt(squares)
            lengths += weight * length
            pull = above(length, 0.0, weight / length)
            for axis in range(axes):
                step = load(rows, (axis, 0), sums) - columns[j, axis]
                store(out, (axis, 0), load(out, (axis, 0), sums) + pull * step)
        store(out, (axes, 0), lengths)
