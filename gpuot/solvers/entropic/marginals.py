"""Marginals: what each side of a problem asks of the plan's row or column sums.

All arrays are (problems, points). A side with weights `w` that answers the other side's softmin
`s` with the potential `f` has the marginal `w * exp((f - s) / eps)`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Rule


class Response(NamedTuple):
    """The slope of an update, and how far the softmin can move, in `eps`, before it is clipped."""

    slope: Array
    room: tuple[Array, Array] | None = None

    @classmethod
    def clipped(cls, down: Array, up: Array) -> Self:
        """The response of a potential that follows its softmin between two limits."""
        return cls(np.where((down < 0) & (up > 0), 1.0, 0.0), (down, up))

    def pin(self, move: Array, offset: Array) -> tuple[Self, Array]:
        """Hold each point that `move` would take past a limit at that limit, as its `offset`."""
        if self.room is None:
            return self, offset
        allowed = np.clip(move, *self.room)
        stopped = (self.slope > 0) & (allowed != move)
        return self._replace(slope=self.slope * ~stopped), np.where(stopped, allowed, offset)


class Marginal(ABC):
    """A convex penalty on one marginal of the plan. Subclass it to give `solve` your own.

    All arrays are float64 of shape (problems, points).
    """

    @abstractmethod
    def update(self, softmin: Array, weights: Array, eps: float) -> Array:
        """The proximal step, in the log domain.

        With `q = weights * exp(-softmin / eps)` and `p` the minimiser of
        `penalty(p) + eps * KL(p | q)`, return the potential `eps * log(p / q)`.
        """

    @abstractmethod
    def penalty(self, marginal: Array, weights: Array) -> Array | float:
        """The penalty of each problem's marginal, counting hard constraints as met."""

    def rule(self, eps: float) -> Rule | None:
        """`update` in the form that kernels run, if it has one."""
        return None

    def linearise(self, softmin: Array, weights: Array, eps: float) -> Response:
        """How each point's update follows its own softmin. It only shapes a step."""
        step = 1e-2 * eps
        rise = self.update(softmin + step, weights, eps) - self.update(softmin - step, weights, eps)
        return Response(np.clip(rise / (2 * step), 0.0, 1.0))

    def dual(self, potential: Array, marginal: Array, weights: Array) -> Array:
        """This side's term of the dual objective, at an update and the marginal it gives."""
        return self.penalty(marginal, weights) + (potential * marginal).sum(axis=1)


class BuiltIn(Marginal):
    """A marginal whose dual term has a closed form, which is what `bounds` need."""

    @abstractmethod
    def conjugate(self, potential: Array, weights: Array) -> Array:
        """The least of `penalty(p) + <potential, p>` over all marginals `p`."""

    def dual(self, potential: Array, marginal: Array, weights: Array) -> Array:
        return self.conjugate(potential, weights)

    def penalty(self, marginal: Array, weights: Array) -> Array:
        return np.zeros_like(weights, shape=len(weights))

    @property
    def limits(self) -> tuple[float, float]:
        """The range of the potential when there is no entropy."""
        return -math.inf, math.inf

    def capped(self, potential: Array, weights: Array) -> Array:
        """The potential, lowered to where more of it would gain nothing."""
        return np.minimum(potential, self.limits[1])

    def violation(self, marginal: Array, weights: Array) -> Array | float:
        """How far, in L1, each problem's marginal breaks this side's hard constraints."""
        return 0.0


class Pointwise(BuiltIn):
    """A marginal whose update is a `Rule`."""

    @abstractmethod
    def rule(self, eps: float) -> Rule: ...

    @property
    def limits(self) -> tuple[float, float]:
        return self.rule(0.0)[1:]

    def update(self, softmin: Array, weights: Array, eps: float) -> Array:
        return self.rule(eps)(softmin)

    def linearise(self, softmin: Array, weights: Array, eps: float) -> Response:
        slope, low, high = self.rule(eps)
        if high == math.inf:
            return Response(np.full_like(softmin, slope))
        return Response.clipped((low - softmin) / eps, (high - softmin) / eps)


@dataclass(frozen=True)
class Exact(Pointwise):
    """The marginal equals the weights."""

    def rule(self, eps: float) -> Rule:
        return Rule()

    def conjugate(self, potential: Array, weights: Array) -> Array:
        return _total(weights * potential)

    def violation(self, marginal: Array, weights: Array) -> Array:
        return _total(np.abs(marginal - weights))


@dataclass(frozen=True)
class KL(Pointwise):
    """`rho * KL(marginal | weights)`."""

    rho: float

    def rule(self, eps: float) -> Rule:
        return Rule(self.rho / (self.rho + eps))

    def conjugate(self, potential: Array, weights: Array) -> Array:
        exponents = np.where(weights > 0, potential / -self.rho, 0.0)
        return -self.rho * _total(weights * np.expm1(exponents))

    def penalty(self, marginal: Array, weights: Array) -> Array:
        excess = np.where(weights > 0, (marginal - weights) / weights, 0.0)
        entropy = np.where(excess > -1, marginal * np.log1p(excess), 0.0)
        return self.rho * _total(entropy - (marginal - weights))


@dataclass(frozen=True)
class TV(Pointwise):
    """`rho * |marginal - weights|`, summed."""

    rho: float

    def rule(self, eps: float) -> Rule:
        return Rule(1.0, -self.rho, self.rho)

    def conjugate(self, potential: Array, weights: Array) -> Array:
        return _total(weights * np.minimum(potential, self.rho))

    def penalty(self, marginal: Array, weights: Array) -> Array:
        return self.rho * _total(np.abs(marginal - weights))


@dataclass(frozen=True)
class AtMost(Pointwise):
    """The marginal is at most the weights."""

    def rule(self, eps: float) -> Rule:
        return Rule(high=0.0)

    def conjugate(self, potential: Array, weights: Array) -> Array:
        return _total(weights * np.minimum(potential, 0.0))

    def violation(self, marginal: Array, weights: Array) -> Array:
        return _total(np.maximum(marginal - weights, 0.0))


@dataclass(frozen=True)
class Partial(BuiltIn):
    """The marginal is at most the weights, and adds up to `mass`."""

    mass: float

    def update(self, softmin: Array, weights: Array, eps: float) -> Array:
        return np.minimum(softmin, self.level(softmin, weights, eps))

    def linearise(self, softmin: Array, weights: Array, eps: float) -> Response:
        room = (self.level(softmin, weights, eps) - softmin) / eps
        return Response.clipped(np.full_like(room, -np.inf), room)

    def conjugate(self, potential: Array, weights: Array) -> Array:
        ordered, weights, before, last = self._fill(potential, weights)
        return _total(np.clip(self.mass - before, 0.0, weights) * np.minimum(ordered, last))

    def capped(self, potential: Array, weights: Array) -> Array:
        return np.minimum(potential, self._fill(potential, weights)[3])

    def violation(self, marginal: Array, weights: Array) -> Array:
        return _total(np.maximum(marginal - weights, 0.0)) + np.abs(_total(marginal) - self.mass)

    def _fill(self, prices: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
        """Sorted by price: prices, weights, the weight before each, and the last price needed."""
        order = np.argsort(prices, axis=1)
        prices, weights = (
            np.take_along_axis(prices, order, 1),
            np.take_along_axis(weights, order, 1),
        )
        before = np.cumsum(weights, axis=1) - weights
        needed = (before < self.mass) & (weights > 0)
        return prices, weights, before, np.where(needed, prices, -np.inf).max(axis=1, keepdims=True)

    def level(self, softmin: Array, weights: Array, eps: float) -> Array:
        """The cap on the potential at which the marginal adds up to `mass`."""
        ordered, weights, before, last = self._fill(softmin, weights)
        # Taking the first k points as full gives a level that is never too high, and is right
        # for the true k. Terms overflow only for a k that is far off.
        terms = np.where(weights > 0, weights * np.exp((last - ordered) / eps), 0.0)
        tails = np.cumsum(terms[:, ::-1], axis=1)[:, ::-1]
        ratios = np.where((before < self.mass) & (tails > 0), (self.mass - before) / tails, 0.0)
        return last + eps * np.log(ratios.max(axis=1, keepdims=True))


def _total(array: Array) -> Array:
    return array.sum(axis=1)
