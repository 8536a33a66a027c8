"""Smooth functions of a low-rank coupling. They know nothing of manifolds or optimisers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.products import Product
from gpuot.solvers.lowrank.manifold import Factors


class Objective(ABC):
    """Its gradient at a point must not need that point to have any mass."""

    @abstractmethod
    def __call__(self, factors: Factors) -> tuple[float, Factors]:
        """The value, and its partial derivatives in new arrays."""

    def part(self, rows: Array, columns: Array) -> "Objective | None":
        """The same on some of the sources and targets, if that is known."""
        return None


@dataclass(frozen=True)
class Linear(Objective):
    """`<C, P>`."""

    cost: Product

    def __call__(self, factors: Factors) -> tuple[float, Factors]:
        U, V, g = factors
        by_source, by_target = self.cost.times(V), self.cost.T.times(U)
        by_source /= g[:, None]
        by_target /= g[:, None]
        spent = np.einsum("ki,ki->k", U, by_source)
        return float(spent.sum()), Factors(by_source, by_target, -spent / g)

    def part(self, rows: Array, columns: Array) -> "Linear":
        return Linear(self.cost.part(rows, columns))


@dataclass(frozen=True)
class Gromov(Objective):
    """The sum of `(A_ik - B_jl)^2 P_ij P_kl`."""

    A: Product
    B: Product

    def __call__(self, factors: Factors) -> tuple[float, Factors]:
        U, V, g = factors
        from_a, from_b = self.A.times(U), self.B.times(V)
        within_a, within_b = U @ from_a.T / g / g[:, None], V @ from_b.T / g / g[:, None]
        shared = within_a * within_b * g * g[:, None]
        value, slopes = -2 * float(shared.sum()), []
        for structure, own, forward, other in [
            (self.A, U, from_a, within_b),
            (self.B, V, from_b, within_a),
        ]:
            masses = own.sum(axis=0)
            squares = structure.squared_times(masses)
            value += float(masses @ squares)
            if structure.symmetric:
                slopes.append(2 * squares - 2 * (other + other.T) @ forward)
            else:
                squares = squares + structure.T.squared_times(masses)
                slopes.append(squares - 2 * (other @ forward + other.T @ structure.T.times(own)))
        return value, Factors(
            slopes[0], slopes[1], 2 * (shared.sum(axis=0) + shared.sum(axis=1)) / g
        )

    def part(self, rows: Array, columns: Array) -> "Gromov":
        return Gromov(self.A.part(rows, rows), self.B.part(columns, columns))


@dataclass(frozen=True)
class Mixture(Objective):
    """`(1 - share) * first + share * second`."""

    first: Objective
    second: Objective
    share: float

    def __call__(self, factors: Factors) -> tuple[float, Factors]:
        (one, slopes), (two, others), share = self.first(factors), self.second(factors), self.share
        mixed = ((1 - share) * x + share * y for x, y in zip(slopes, others, strict=True))
        return (1 - share) * one + share * two, Factors(*mixed)

    def part(self, rows: Array, columns: Array) -> "Mixture | None":
        first, second = self.first.part(rows, columns), self.second.part(rows, columns)
        return Mixture(first, second, self.share) if first and second else None
