"""Moves an image's mass along a displacement field. On the host.

Each cell is a box that stretches with the field and is then shared out by overlap. So a stretch
leaves no gaps, and a shift by whole cells changes nothing.
"""

import math

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.grids.lattice import Lattice
from gpuot.jit import helper, kernel

NARROWEST, WIDEST = 0.5, 32  # boxes, in cells


def _widths(steps: Array, axis: int, periodic: bool) -> Array:
    """The gentler of the stretches toward the two neighbours, so that a tear is not smeared."""
    ahead = np.roll(steps, -1, axis) - steps
    if not periodic:
        along = np.moveaxis(ahead, axis, 0)
        along[-1] = np.inf
    gentler = np.minimum(ahead, np.roll(ahead, 1, axis))
    return np.clip(1 + np.where(gentler < np.inf, gentler, 0.0), NARROWEST, WIDEST)


def splat(lattice: Lattice, image: Array, moves: Array) -> Array:
    """The image after each cell has moved by its entry in the (*shape, axes) `moves`."""
    held, steps = np.nonzero(image), moves / lattice.spacing
    centres = [held[axis] + steps[..., axis][held] for axis in lattice.axes]
    widths = [
        _widths(steps[..., axis], axis, wraps)[held] for axis, wraps in enumerate(lattice.periodic)
    ]
    return _paint(lattice, image[held], np.array(centres), np.array(widths))


def carry(lattice: Lattice, starts: Array, ends: Array, masses: Array, t: float) -> Array:
    """The image of masses that are a share `t` of the way from one cell to another."""
    centres = lattice.cells(starts) + t * np.rint(lattice.moves(starts, ends) / lattice.spacing)
    return _paint(lattice, masses, centres.T, 1.0)


def _paint(lattice: Lattice, masses: Array, centres: Array, widths: Array | float) -> Array:
    absent = 3 - len(lattice.shape)  # the kernel always sees three axes
    lows, highs = np.zeros((3, len(masses))), np.ones((3, len(masses)))
    lows[absent:], highs[absent:] = centres + 0.5 - widths / 2, centres + 0.5 + widths / 2
    canvas = np.zeros((1,) * absent + lattice.shape)
    _share_out(masses, lows, highs, (False,) * absent + lattice.periodic, canvas)
    return canvas.reshape(lattice.shape)


@helper
def _overlap(low: float, high: float, cell: int, n: int, periodic: bool) -> tuple[int, float]:
    """Where a cell of the endless line lands, and its share of a box. Nothing passes an edge."""
    share = (min(high, cell + 1) - max(low, cell)) / (high - low)
    return cell % n if periodic else min(max(cell, 0), n - 1), share


@kernel
def _share_out(
    masses: Array, lows: Array, highs: Array, periodic: tuple[bool, ...], canvas: Array
) -> None:
    for box in range(len(masses)):
        low, high = lows[:, box], highs[:, box]
        for i in range(math.floor(low[0]), math.ceil(high[0])):
            z, deep = _overlap(low[0], high[0], i, canvas.shape[0], periodic[0])
            for j in range(math.floor(low[1]), math.ceil(high[1])):
                y, tall = _overlap(low[1], high[1], j, canvas.shape[1], periodic[1])
                for k in range(math.floor(low[2]), math.ceil(high[2])):
                    x, wide = _overlap(low[2], high[2], k, canvas.shape[2], periodic[2])
                    canvas[z, y, x] += masses[box] * deep * tall * wide
