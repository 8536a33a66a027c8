"""The cells of a regular grid."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuot.backends.costs import Array

FEWEST_CELLS = 4  # an axis with no more is not coarsened


@dataclass(frozen=True)
class Lattice:
    """Cell `(i, j)` sits at `(i, j) * spacing`. Vectors list the cells in C order."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    periodic: tuple[bool, ...]

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @property
    def axes(self) -> range:
        """The axes' numbers."""
        return range(len(self.shape))

    def cells(self, indices: Array) -> Array:
        """The whole coordinates of these cells, along a new last axis."""
        return np.stack(np.unravel_index(indices, self.shape), axis=-1)

    def displacement(self, axis: int, steps: Array) -> Array:
        """The length of so many steps, the shorter way round a periodic axis."""
        n = self.shape[axis]
        wrapped = (steps + n // 2) % n - n // 2 if self.periodic[axis] else steps
        return wrapped * self.spacing[axis]

    def moves(self, starts: Array, ends: Array) -> Array:
        """The (count, axes) displacements between pairs of cells."""
        steps = self.cells(ends) - self.cells(starts)
        return np.stack([self.displacement(axis, steps[:, axis]) for axis in self.axes], axis=1)

    def displacements(self, axis: int) -> Array:
        """From a row `i` to a column `j` along an axis, at `n - 1 + i - j`."""
        n = self.shape[axis]
        return self.displacement(axis, np.arange(n - 1, -n, -1))

    def coarser(self) -> Self | None:
        """The same box with about half as many cells along the axes where they are finest."""
        axes = list(zip(self.shape, self.spacing, strict=True))
        steps = [step for n, step in axes if n > FEWEST_CELLS]
        if not steps:
            return None
        shape = [-(-n // 2) if n > FEWEST_CELLS and h < 1.5 * min(steps) else n for n, h in axes]
        spacing = [step * n / fewer for (n, step), fewer in zip(axes, shape, strict=True)]
        return type(self)(tuple(shape), tuple(spacing), self.periodic)

    def sample(self, field: Array, points: Array) -> Array:
        """A (*shape, channels) field between the cells, at (count, axes) points. On the host."""
        from scipy.ndimage import map_coordinates

        places, last = points / self.spacing, np.subtract(self.shape, 1)
        places = np.where(self.periodic, places, places.clip(0, last)).T
        channels = np.moveaxis(field, -1, 0)
        return np.stack(
            [map_coordinates(c, places, order=1, mode="grid-wrap") for c in channels], 1
        )

    def along_axes(self, vectors: Array, maps: Iterable[Callable[[Array], Array]]) -> Array:
        """Put (problems, cells) vectors through a map for each axis.

        A map takes (cells of its axis, lines) to (lines, cells), which brings the next axis to the
        front. So no pass of its own is spent on transposing.
        """
        values = vectors.T
        for n, apply in zip(self.shape, maps, strict=True):
            values = apply(values.reshape(n, -1))
        return values.reshape(len(vectors), -1)
