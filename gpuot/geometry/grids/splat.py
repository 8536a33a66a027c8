"""Moves an image's mass along a displacement field. On the host.

Each cell is a box that stretches with the field and is then shared out by overlap. So a stretch
leaves no gaps, and a shift by whole cells changes nothing.
"""

import itertools
import math

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.grids.lattice import Lattice

NARROWEST, WIDEST = 0.5, 32  # boxes, in cells
DUST = 1e-12  # of the greatest cell: what the running sums leave where there is nothing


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
    held, margins = np.nonzero(image), []
    edges: list[list[tuple[Array, Array]]] = []
    for axis, (n, periodic) in enumerate(zip(lattice.shape, lattice.periodic, strict=True)):
        steps = moves[..., axis] / lattice.spacing[axis]
        widths, centres = _widths(steps, axis, periodic)[held], held[axis] + steps[held]
        margins.append(margin := math.ceil(widths.max(initial=1) / 2) + 1)
        centres = (centres % n if periodic else centres.clip(0, n - 1)) + margin + 0.5
        # A box is the running sum of a step up and a step down, each shared between two cells.
        edges.append(taps := [])
        for sign in (1, -1):
            past, cell = np.modf(centres - sign * widths / 2)
            first = cell.astype(np.intp)
            taps += [(first, sign * (1 - past) / widths), (first + 1, sign * past / widths)]

    shape = [n + 2 * margin + 1 for n, margin in zip(lattice.shape, margins, strict=True)]
    canvas, masses = np.zeros(math.prod(shape)), image[held]
    for corner in itertools.product(*edges):
        cells, shares = zip(*corner, strict=True)
        canvas += np.bincount(
            np.ravel_multi_index(cells, shape), masses * math.prod(shares), len(canvas)
        )
    canvas = canvas.reshape(shape)
    for axis, (n, periodic) in enumerate(zip(lattice.shape, lattice.periodic, strict=True)):
        lines = np.moveaxis(canvas.cumsum(axis), axis, 0)
        cells = np.arange(len(lines)) - margins[axis]
        inside = lines[margins[axis] : margins[axis] + n]
        for at in np.flatnonzero((cells < 0) | (cells >= n)):
            inside[cells[at] % n if periodic else cells[at].clip(0, n - 1)] += lines[at]
        canvas = np.moveaxis(inside, 0, axis)
    canvas = np.where(canvas > DUST * canvas.max(), canvas, 0.0)
    return canvas * (masses.sum() / (canvas.sum() or 1.0))
