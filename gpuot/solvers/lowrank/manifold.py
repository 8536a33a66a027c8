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

FLOOR = -30.0  # below a point's largest share, so that it can always change its mind
BALANCE, NEWTON_STEPS, LONGEST_STEP, RIDGE = 1e-10, 60, 5.0, 1e-12


class Factors(NamedTuple):
    """`U` and `V` with a row for each hub, and the hubs' masses."""

    U: Array
    V: Array
    g: Array


@dataclass(frozen=True)
class Point:
    """With what every projection at it shares."""

    manifold: "Manifold"
    logs: Array
    Z: Array
    totals: Array  # of each source and target

    @cached_property
    def factors(self) -> Factors:
        """Without the mass that stays."""
        return self.manifold.factors(self.Z)

    @cached_property
    def curvature(self) -> Array:
        """How the hubs' balance answers their prices: a graph Laplacian, but for soft sides."""
        manifold, (rank, _) = self.manifold, self.Z.shape
        result = np.zeros((rank, rank), like=self.Z)
        for side, signs, stiffness in manifold.sides:
            part = self.Z[:, side]
            links = (part / self.totals[side]) @ part.T
            own = links.sum(axis=1)
            links -= np.diag(links.diagonal())  # the diagonal would cancel as assignments harden
            block = stiffness * (np.diag(links.sum(axis=1)) - links) + np.diag(
                (1 - stiffness) * own
            )
            result += signs[:, None] * block * signs
        return result

    def prices(self, imbalance: Array, ridge: float = 0.0) -> Array:
        """The change in the hubs' prices that makes this imbalance."""
        masses = self.Z.sum(axis=1) + 1e-30
        return np.linalg.solve(self.curvature + np.diag((RIDGE + ridge) * masses), imbalance)

    def means(self, vector: Array) -> Array:
        """For each source and target."""
        return np.einsum("ki,ki->i", self.Z, vector) / self.totals

    def inner(self, left: Array, right: Array) -> float:
        """The metric, on tangent vectors."""
        weighted, manifold = self.Z * left, self.manifold
        product = np.vdot(weighted, right)
        if manifold.inertia is not None:
            product += (weighted.sum(axis=0) * manifold.inertia) @ self.means(right)
        return float(product)

    def split(self, gradient: Array, stiffness: Array) -> tuple[Array, Array, Array]:
        """A tangent vector, and the potentials and the prices that were taken off to leave it."""
        manifold, means = self.manifold, self.means(gradient) * stiffness
        tangent = gradient - means
        prices = self.prices(manifold.imbalance(self.Z * tangent))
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

    def retract(self, point: Point, step: Array) -> Point | None:
        """An exponential step, and a KL projection. None if that does not converge."""
        totals = self.weights
        if any(self.softness):
            growth = np.maximum(point.totals * np.exp(point.means(step)), 1e-100 * self.weights)
            totals = np.where(self.stiffness < 1, growth, totals)
        return self.nearest(point.logs + step, totals)

    def nearest(self, logs: Array, totals: Array) -> Point | None:
        """Scale shares, given as logarithms, to these totals. Then balance the hubs by Newton."""
        wanted = np.zeros(len(logs), like=logs)
        if self.staying is not None:
            wanted[-1] = self.staying[0]
            for (side, _, _), staying in zip(self.sides, self.staying, strict=True):
                if not staying:
                    logs[-1, side] = -np.inf
        logs -= logs.max(axis=0)
        floored = len(logs) if self.staying is None or all(self.staying) else self.rank
        np.maximum(logs, 4 * FLOOR, out=logs)
        np.maximum(logs[:floored], FLOOR, out=logs[:floored])
        shares = np.exp(logs)
        base = shares.sum(axis=0)

        def priced(prices: Array) -> tuple[Array, Array, float]:
            """The exponential is taken only once, since prices just scale the rows."""
            sums, new, dual = np.empty_like(base), totals.copy(), -float(wanted @ prices)
            for side, signs, stiffness in self.sides:
                sums[side] = np.exp(signs * prices) @ shares[:, side]
                growth = np.log(sums[side] / base[side])
                if stiffness < 1:
                    new[side] *= np.exp((1 - stiffness) * growth)
                    growth = np.expm1((1 - stiffness) * growth) / (1 - stiffness)
                dual += float(totals[side] @ growth)
            return new / sums, new, dual

        prices = np.zeros_like(wanted)
        scales, new, dual = priced(prices)
        for _ in range(NEWTON_STEPS):
            Z = shares * scales
            for side, signs, _ in self.sides:
                Z[:, side] *= np.exp(signs * prices)[:, None]
            point, excess = Point(self, logs, Z, new), self.imbalance(Z) - wanted
            if (error := float(np.abs(excess).sum() / new.sum())) < BALANCE:
                for side, signs, _ in self.sides:
                    logs[:, side] += (signs * prices)[:, None]
                return point
            step = -point.prices(excess, 0.01 * error)
            step *= min(1.0, LONGEST_STEP / float(np.abs(step).max()))
            for _ in range(20):
                scales, new, reached = priced(prices + step)
                if reached <= dual + 1e-4 * float(excess @ step) + 1e-14 * (1 + abs(dual)):
                    break
                step /= 2
            prices, dual = prices + step, reached
        return None
