"""A cost as a plain linear operator, for the solvers that only multiply by it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.geometry.cloud import CloudGeometry
from gpuot.geometry.dense import DenseGeometry


class Product(ABC):
    """One problem's matrix `C`. Vectors are the rows of the arrays that it takes."""

    symmetric: bool = False

    @property
    @abstractmethod
    def T(self) -> "Product":
        """Its transpose."""

    @abstractmethod
    def times(self, vectors: Array) -> Array:
        """`vectors @ C.T`."""

    @abstractmethod
    def squared_times(self, vector: Array) -> Array:
        """`(C * C) @ vector`."""

    @abstractmethod
    def part(self, rows: Array, columns: Array) -> "Product":
        """Between the rows and columns that these host vectors list."""


@dataclass
class Factored(Product):
    """`left.T @ right`."""

    left: Array
    right: Array
    symmetric: bool = False

    @property
    def T(self) -> "Factored":
        return Factored(self.right, self.left, self.symmetric)

    def times(self, vectors: Array) -> Array:
        return (vectors @ self.right.T) @ self.left

    def squared_times(self, vector: Array) -> Array:
        return np.einsum("ki,ki->i", ((self.right * vector) @ self.right.T) @ self.left, self.left)

    def part(self, rows: Array, columns: Array) -> "Factored":
        return Factored(self.left[:, rows].copy(), self.right[:, columns].copy(), self.symmetric)


@dataclass
class Stored(Product):
    """A float64 array, or a SciPy sparse array whose absent entries are zero."""

    matrix: Any
    symmetric: bool = False

    @cached_property
    def T(self) -> "Stored":
        return self if self.symmetric else Stored(self.matrix.T)

    @cached_property
    def _squared(self) -> Any:
        return self.matrix * self.matrix

    def times(self, vectors: Array) -> Array:
        product = vectors @ (self.matrix if self.symmetric else self.matrix.T)
        return product.toarray() if hasattr(product, "toarray") else product

    def squared_times(self, vector: Array) -> Array:
        return self._squared @ vector

    def part(self, rows: Array, columns: Array) -> "Stored":
        return Stored(self.matrix[rows][:, columns], self.symmetric)


@dataclass
class Blockwise(Product):
    """Works the costs out anew for each product."""

    geometry: Geometry
    symmetric: bool = False

    @property
    def T(self) -> "Blockwise":
        return self if self.symmetric else Blockwise(self.geometry.T)

    def _product(self, vectors: Array, power: int) -> Array:
        n = self.geometry.shape[1]
        product = self.geometry.backend.asarray(np.empty((vectors.shape[0], n)))
        for rows, _, costs in self.geometry.blocks(np.arange(n)):
            product[:, rows] = vectors @ (costs[0] ** power).T
        return product

    def times(self, vectors: Array) -> Array:
        return self._product(vectors, 1)

    def squared_times(self, vector: Array) -> Array:
        return self._product(vector[None], 2)[0]

    def part(self, rows: Array, columns: Array) -> Product:
        return product_of(self.geometry.part(rows, columns), symmetric=self.symmetric)


def product_of(geometry: Geometry, *, symmetric: bool = False) -> Product:
    """The fastest form of one problem's cost, in which no pair may be forbidden."""
    backend, (_, n, m) = geometry.backend, geometry.shape
    if isinstance(geometry, CloudGeometry) and geometry.cost.quadratic:
        x, y = ((side - geometry.cost.centre)[0].T for side in (geometry.cost.x, geometry.cost.y))
        from_x, from_y = (np.square(side).sum(axis=0, keepdims=True) for side in (x, y))
        left, right = [from_x, np.ones_like(from_x), -2 * x], [np.ones_like(from_y), from_y, y]
        return Factored(np.concatenate(left).copy(), np.concatenate(right).copy(), symmetric)
    if isinstance(geometry, DenseGeometry) and geometry.cost.matrix.dtype == np.float64:
        matrix = geometry.cost.matrix[0]
        return Stored(matrix.T if geometry.cost.transposed else matrix, symmetric)
    if 8 * n * m <= backend.cache_bytes():
        return Stored(backend.asarray(geometry.tables()[0]), symmetric)
    return Blockwise(geometry, symmetric)
