"""Barycenters. The batch is the inputs, and one marginal ties their plans' columns together."""

import math
from dataclasses import dataclass

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Sweep
from gpuot.geometry.base import Geometry
from gpuot.solvers.entropic.marginals import BuiltIn
from gpuot.solvers.entropic.problem import Iterate, Problem, Side


@dataclass(frozen=True)
class Shared(BuiltIn):
    """Every plan has one marginal, or with a finite `rho` pays `rho * KL` for straying from it."""

    shares: Array  # of the inputs, (inputs, 1)
    rho: float

    def slope(self, eps: float) -> float:
        """How much of its softmin a potential follows."""
        return 1 / (1 + eps / self.rho)

    def mean(self, values: Array, softness: float) -> Array:
        """`-softness * log(mean(exp(-values / softness)))` over the inputs."""
        if softness == math.inf:
            return (self.shares * values).sum(axis=0, keepdims=True)
        least = values.min(axis=0, keepdims=True)
        exponents = (least - values) / softness
        excess, total = (
            (self.shares * exp(exponents)).sum(axis=0, keepdims=True) for exp in (np.expm1, np.exp)
        )
        return least - softness * np.where(total > 0.5, np.log1p(excess), np.log(total))

    def influence(self, softmin: Array, eps: float) -> Array:
        """The derivative of the mean softmin in each input's."""
        softness = self.rho + eps
        return self.shares * np.exp((self.mean(softmin, softness) - softmin) / softness)

    def update(self, softmin: Array, weights: Array, eps: float) -> Array:
        return self.slope(eps) * (softmin - self.mean(softmin, self.rho + eps))

    def conjugate(self, potential: Array, weights: Array) -> Array:
        return np.zeros_like(weights, shape=len(weights))


@dataclass(frozen=True)
class Barycenter(Problem):
    """The target's marginal is `Shared`, and its weights are the sizes of the cells."""

    coupled = True

    @property
    def shared(self) -> Shared:
        """The target's marginal."""
        assert isinstance(self.target.marginal, Shared)
        return self.target.marginal

    def assess(self, g: Array, sweep: Sweep, eps: float) -> Iterate:
        each = super().assess(g, sweep, eps)
        shares, ones = self.shared.shares[:, 0], np.ones_like(each.dual)
        return each._replace(
            measured_error=ones * (each.measured_error.max() / self.shared.slope(eps)),
            rounding=ones * each.rounding.max(),
            dual=ones * (shares * each.dual).sum(),
            dual_noise=ones * (shares * each.dual_noise).sum(),
        )

    def centre(self, iterate: Iterate, eps: float) -> Array:
        """The barycenter, (1, columns)."""
        return np.exp(self.target.log_weights[:1] - self._mean_softmin(iterate, eps) / eps)

    def _mean_softmin(self, iterate: Iterate, eps: float) -> Array:
        return self.shared.mean(iterate.column_softmin, self.shared.rho + eps)


@dataclass(frozen=True)
class DebiasedBarycenter(Barycenter):
    """Every column potential also holds one factor `d`, as `eps log d`, which undoes the blur.

    That factor is right when it scales the barycenter's plan to itself. While `sharpening` it takes
    steps toward that, and how far it is counts as error. There is then no objective to ascend.
    """

    sharpening: bool = True

    @property
    def has_objective(self) -> bool:
        return not self.sharpening

    def on(self, geometry: Geometry, a: Array, b: Array) -> Problem:
        # A coarse level only has to move mass between regions, which the factor does not do.
        return Barycenter(geometry, self.source, self.target).on(geometry, a, b)

    def factor(self, g: Array) -> Array:
        """`eps log d`."""
        return self.shared.mean(g, self.shared.rho)

    def plain_step(self, g: Array, eps: float) -> Array:
        return self.evaluate(self.geometry, g, eps, np.float64)[0].plain

    def assess(self, g: Array, sweep: Sweep, eps: float) -> Iterate:
        factor = self.factor(g)
        sized = Side(self.shared, np.exp(factor / eps) * self.target.weights)
        each = Barycenter(self.geometry, self.source, sized).assess(g - factor, sweep, eps)
        each = each._replace(g=g, plain=each.plain + factor)
        if not self.sharpening:
            return each
        gap, error = self.blur(each, eps)
        return each._replace(
            plain=each.plain + gap / 2,
            measured_error=np.maximum(each.measured_error, error),
            dual=np.zeros_like(each.dual),
        )

    def blur(self, iterate: Iterate, eps: float) -> tuple[Array, Array]:
        """How far the factor's own softmin is from the inputs': by cell, and as an error."""
        factor, mean = self.factor(iterate.g), self._mean_softmin(iterate, eps)
        own = self.geometry.softmin(factor, eps)
        # Masses are taken relative to the largest, since a far leap would overflow them.
        excess = -np.expm1(np.minimum((mean - own) / eps, 50.0))
        centre, blurred = (np.exp((log - log.max()) / eps) for log in (factor - mean, -mean))
        # The second term sees cells that should hold mass and have lost it.
        errors = (
            (centre * np.abs(excess)).sum() / centre.sum(),
            (blurred * np.maximum(excess, 0.0)).sum() / blurred.sum(),
        )
        return own - mean, np.maximum(*errors)

    def centre(self, iterate: Iterate, eps: float) -> Array:
        followed = self.shared.slope(eps) * self._mean_softmin(iterate, eps)
        return np.exp((self.factor(iterate.g) - followed) / eps)
