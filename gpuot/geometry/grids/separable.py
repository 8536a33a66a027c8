"""A cost that is a sum over the axes. Its softmin is exact, and takes one pass for each axis."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.lines import Line
from gpuot.backends.protocol import Precision
from gpuot.geometry.base import Candidates, Extent
from gpuot.geometry.grids.base import GridGeometry, Power
from gpuot.geometry.grids.lattice import Lattice
from gpuot.geometry.grids.tilt import Tilt


@dataclass
class SeparableGrid(GridGeometry):
    """The cost must be even, finite, and zero at no displacement."""

    _lines: dict[tuple[object, ...], Line] = field(default_factory=dict, init=False)

    @property
    def T(self) -> Self:
        return self

    def on(self, lattice: Lattice) -> Self:
        return type(self)(lattice, self.cost, self.backend)

    def _costs(self, axis: int) -> Array:
        return self.cost(self.lattice.displacements(axis)[:, None])

    def _line(self, axis: int, eps: float) -> Line:
        lattice = self.lattice
        key = lattice.shape[axis], lattice.spacing[axis], lattice.periodic[axis], eps
        if key not in self._lines:
            self._lines[key] = Line.of(self._costs(axis), eps, self.backend.asarray)
        return self._lines[key]

    def _through(self, h: Array, lines: list[Line]) -> Array:
        softmax = self.lattice.along_axes(
            h, (partial(self.backend.convolve, line) for line in lines)
        )
        return np.negative(softmax, out=softmax)

    def softmin(self, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        return self._through(h, [self._line(axis, eps) for axis in self.lattice.axes])

    def _means(self, h: Array, eps: float, tilt_of: Callable[[int], Tilt]) -> tuple[Array, Array]:
        """The softmin, and for each axis the mean of a function of the step along it."""
        softmin, means = self.softmin(h, eps), []
        for axis in self.lattice.axes:
            tilt, lines = tilt_of(axis), [self._line(each, eps) for each in self.lattice.axes]
            lines[axis] = Line.of(self._costs(axis) - tilt.rebate, eps, self.backend.asarray)
            means.append(tilt.mean(softmin, self._through(h, lines)))
        return softmin, np.stack(means, axis=2)

    def mean_cost(self, h: Array, eps: float) -> tuple[Array, Array]:
        softmin, means = self._means(h, eps, lambda axis: Tilt.of_costs(self._costs(axis), eps))
        return softmin, means.sum(axis=2)

    def mean_displacement(self, h: Array, eps: float) -> Array:
        return self._means(h, eps, lambda axis: Tilt.of(self.lattice.displacements(axis), eps))[1]

    @property
    def convex_by_axis(self) -> bool:
        return isinstance(self.cost, Power) and self.cost.power >= 1

    def cheapest(self, h: Array, width: int) -> Candidates:
        if not self.convex_by_axis:
            return super().cheapest(h, width)
        from gpuot.geometry.grids import envelope  # it imports Numba

        return envelope.cheapest(self.lattice, self.cost, h, width)

    def extent(self) -> Extent:
        greatest = sum(self._costs(axis).max() for axis in self.lattice.axes)
        ends = self.backend.asarray(np.array([[0.0], [greatest]]))
        return Extent(ends[0], ends[1], False)
