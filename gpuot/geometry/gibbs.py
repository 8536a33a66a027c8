"""One stored Gibbs kernel for many histograms, which makes a sweep two matrix products."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Precision, Rule, Sweep, folded
from gpuot.geometry.base import Geometry, chunks

FLOOR = -690.0  # exponents are cut off here, just above the denormals
STARVED = 1e-280  # a sum below this may have lost terms


def normal_exp(exponents: Array) -> Array:
    """The exponential, or zero where that would be denormal."""
    return np.where(exponents > FLOOR, np.exp(np.maximum(exponents, FLOOR)), 0.0)


@dataclass(frozen=True)
class GibbsKernel:
    """`exp((row_shift_i + column_shift_j - C_ij) / eps)`, with a one in each row and column."""

    geometry: Geometry
    matrix: Array
    row_shift: Array
    column_shift: Array

    @staticmethod
    def fits(geometry: Geometry) -> bool:
        """Whether the batch shares one cost whose kernel is within the backend's budget."""
        costs, n, m = geometry.shape
        return (
            costs == 1 and geometry.visits_all_pairs and n * m * 8 <= geometry.backend.cache_bytes()
        )

    @classmethod
    def build(cls, geometry: Geometry, eps: float) -> Self:
        """The kernel of a geometry that `fits`."""
        _, n, m = geometry.shape
        matrix = geometry.backend.asarray(np.empty((n, m)))
        for block in geometry.blocks(np.arange(n)):
            matrix[block.rows] = block.costs[0]
        row_shift = np.nan_to_num(matrix.min(axis=1), posinf=0.0)
        matrix -= row_shift[:, None]
        column_shift = np.nan_to_num(matrix.min(axis=0), posinf=0.0)
        for rows in chunks(np.arange(n), m):
            matrix[rows] = normal_exp((column_shift - matrix[rows]) / eps)
        return cls(geometry, matrix, row_shift, column_shift)

    @property
    def T(self) -> "GibbsKernel":
        """The kernel of the transposed cost."""
        return GibbsKernel(self.geometry.T, self.matrix.T, self.column_shift, self.row_shift)

    def softmin(self, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        """As `Geometry.softmin`, for the `eps` that the kernel was built with."""
        exponents = (h - self.column_shift) / eps
        top = exponents.max(axis=1, keepdims=True)
        sums = normal_exp(exponents - top) @ self.matrix.T
        softmin: Array = self.row_shift - eps * (top + np.log(sums))
        starved = sums.min(axis=1) < STARVED
        if starved.any():
            softmin[starved] = self.geometry.softmin(h[starved], eps)
        return softmin

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        """As `Geometry.sweep`, for the `eps` that the kernel was built with."""
        row_softmin = self.softmin(h, eps)
        column_softmin = self.T.softmin(folded(bias, rule, row_softmin), eps)
        return Sweep(row_softmin, column_softmin, np.zeros_like(h, shape=len(h)))
