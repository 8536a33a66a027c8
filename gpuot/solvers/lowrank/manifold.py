"""Couplings `U diag(1/g) V^T` as a manifold, with the Fisher-Rao metric.

A point is `Z = [U^T, V^T]`: a row for each hub, and a column for each source and then each target.
Each hub takes as much from the sources as it gives to the targets. Partial transport has one more
row, for the mass that stays. A tangent vector is held as its ratio to `Z`.

A side's stiffness is one if its marginal is exact. For a KL marginal it may be anything less: zero
gives the plain metric, and more makes moving a point's total dearer, as a steep penalty does.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array

FLOOR = 1e-13  # of a point's largest share, so that it can always change its mind
NEWTON_STEPS, LONGEST_STEP, RIDGE = 60, 5.0, 1e-12


class Factors(NamedTuple):
    """`U` and `V` with a row for each hub, and the hubs' masses."""

    U: Array
    V: Array
    g: Array


@dataclass(frozen=True)
class Point:
    """With what every projection at it shares."""

    manifold: "Manifold"
    Z: Array
    totals: Array  # of each source and target

    @cached_property
    def factors(self) -> Factors:
        """Without the mass that stays."""
        return self.manifold.factors(self.Z)

    @cached_property
    def curvature(self) -> tuple[Array, Array]:
        """How the hubs' balance answers their prices, and their masses."""
        manifold, (rank, _) = self.manifold, self.Z.shape
        result = np.zeros((rank, rank), like=self.Z)
        masses = np.zeros(rank, like=self.Z)
        for side, signs, stiffness in manifold.sides:
            part = self.Z[:, side]
            links = (part / self.totals[side]) @ part.T
            own = links.sum(axis=1)
            links -= np.diag(links.diagonal())  # the diagonal would cancel as assignments harden
            block = stiffness * (np.diag(links.sum(axis=1)) - links) + np.diag(
                (1 - stiffness) * own
            )
            result += signs[:, None] * block * signs
            masses += own
        return result, masses

    def prices(self, imbalance: Array, ridge: float = 0.0) -> Array:
        """The change in the hubs' prices that makes this imbalance."""
        masses = self.curvature[1] + 1e-30
        return np.linalg.solve(self.curvature[0] + np.diag((RIDGE + ridge) * masses), imbalance)

    def means(self, vector: Array) -> Array:
        """For each source and target."""
        return np.einsum("ki,ki->i", self.Z, vector) / self.totals

    def inner(self, left: Array, right: Array) -> float:
        """The metric, on tangent vectors."""
        product, inertia = np.einsum("ki,ki,ki->", self.Z, left, right), self.manifold.inertia
        if inertia is not None:
            product += (self.means(left) * self.totals * inertia) @ self.means(right)
        return float(product)

    def split(self, gradient: Array, stiffness: Array) -> tuple[Array, Array, Array]:
        """A tangent vector, and the potentials and the prices that were taken off to leave it.

        Like `gradient` and `project`, it works in place.
        """
        manifold, means = self.manifold, self.means(gradient) * stiffness
        tangent = np.subtract(gradient, means, out=gradient)
        prices = self.prices(
            sum(
                signs * np.einsum("ki,ki->k", self.Z[:, side], tangent[:, side])
                for side, signs, _ in manifold.sides
            )
        )
        for side, signs, own in manifold.sides:
            shift = own * ((signs * prices) @ self.Z[:, side]) / self.totals[side]
            tangent[:, side] -= (signs * prices)[:, None]
            tangent[:, side] += shift
            means[side] -= shift
        return tangent, means, prices

    def gradient(self, euclidean: Array) -> Array:
        """The Riemannian gradient."""
        return self.split(euclidean, self.manifold.stiffness)[0]

    def project(self, vector: Array) -> Array:
        """Onto the tangent space. This is also the transport from another point."""
        return self.split(vector, np.floor(self.manifold.stiffness))[0]


@dataclass(frozen=True)
class Manifold:
    """Weights are positive, and their mass is about one."""

    weights: Array  # of the sources, then of the targets
    sources: int
    rank: int
    softness: tuple[float, float] = (0.0, 0.0)  # one less the stiffness
    staying: tuple[float, float] | None = None  # the mass that partial transport leaves
    balance: float = 1e-10  # how nearly the hubs must give what they take

    @cached_property
    def sides(self) -> list[tuple[slice, Array, float]]:
        """Each side's columns, the signs of its rows in the hubs' balance, and its stiffness."""
        # What stays at the targets follows from the rest, so it needs no price.
        signs = np.ones_like(self.weights, shape=(2, self.rank + (self.staying is not None)))
        signs[1, : self.rank], signs[1, self.rank :] = -1, 0
        columns = slice(self.sources), slice(self.sources, None)
        return [(columns[k], signs[k], 1 - self.softness[k]) for k in range(2)]

    @cached_property
    def stiffness(self) -> Array:
        """Of each source and target."""
        return np.concatenate(
            [np.full_like(self.weights[side], own) for side, _, own in self.sides]
        )

    @cached_property
    def inertia(self) -> Array | None:
        """What the metric adds for a change in a soft point's total."""
        stiffness = self.stiffness
        return (
            stiffness / np.where(stiffness < 1, 1 - stiffness, np.inf)
            if any(self.softness)
            else None
        )

    def factors(self, Z: Array) -> Factors:
        """Of any array shaped like a point."""
        hubs = Z[: self.rank]
        return Factors(hubs[:, : self.sources], hubs[:, self.sources :], hubs.sum(axis=1) / 2)

    def imbalance(self, Z: Array) -> Array:
        """What each hub takes, less what it gives."""
        (sources, _, _), (targets, signs, _) = self.sides
        return Z[:, sources].sum(axis=1) + signs * Z[:, targets].sum(axis=1)

    def retract(self, point: Point, direction: Array, stride: float = 1.0) -> Point | None:
        """An exponential step, and a KL projection. None if that does not converge."""
        totals, shares = self.weights, direction * stride
        if any(self.softness):
            growth = np.maximum(point.totals * np.exp(point.means(shares)), 1e-100 * self.weights)
            totals = np.where(self.stiffness < 1, growth, totals)
        np.exp(np.maximum(shares, -60.0, out=shares), out=shares)
        shares *= point.Z
        return self.nearest(shares, totals)

    def nearest(self, Z: Array, totals: Array) -> Point | None:
        """Scale each column of `Z` to its total, and balance the hubs by Newton. In place."""
        np.maximum(Z, FLOOR * Z.max(axis=0), out=Z)
        wanted = np.zeros(len(Z), like=Z)
        if self.staying is not None:
            wanted[-1] = self.staying[0]
            for (side, _, _), staying in zip(self.sides, self.staying, strict=True):
                Z[-1, side] *= staying > 0
        Z *= totals / Z.sum(axis=0)
        for _ in range(NEWTON_STEPS):
            point, excess = Point(self, Z, totals), self.imbalance(Z) - wanted
            if (error := float(np.abs(excess).sum() / totals.sum())) < self.balance:
                return point
            step = -point.prices(excess, 0.01 * error)
            step *= min(1.0, LONGEST_STEP / float(np.abs(step).max()))
            for _ in range(20):
                scales, new, rise = self._priced(point, step)
                if rise - float(wanted @ step) <= 1e-4 * float(excess @ step) + 1e-15:
                    break
                step /= 2
            for side, signs, _ in self.sides:
                Z[:, side] *= np.exp(signs * step)[:, None]
            Z *= scales
            totals = new
        return None

    def _priced(self, point: Point, prices: Array) -> tuple[Array, Array, float]:
        """If the hubs had these prices: each column's scale, its total, and the dual's rise."""
        totals, rise = point.totals, 0.0
        scales, new = np.empty_like(totals), totals.copy()
        for side, signs, stiffness in self.sides:
            scales[side] = ratios = np.exp(signs * prices) @ point.Z[:, side] / totals[side]
            growth = np.log(ratios)
            if stiffness < 1:
                growth = np.expm1((1 - stiffness) * growth)
                new[side] *= 1 + growth
                scales[side] /= 1 + growth
                growth /= 1 - stiffness
            rise += float(totals[side] @ growth)
        return 1 / scales, new, rise
