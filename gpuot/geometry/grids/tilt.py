"""Means under a conditional plan, from a geometry that can only take softmins."""

from typing import NamedTuple, Self

import numpy as np

from gpuot.backends.costs import Array


class Tilt(NamedTuple):
    """Taking `rebate` off the costs multiplies each pair's term by `1 + (value - least) / unit`."""

    rebate: Array
    least: float
    most: float
    unit: float  # a mean is right to a few roundings of this, or of its own excess over `least`
    eps: float

    @classmethod
    def of(cls, values: Array, eps: float) -> Self:
        """For finite values of either sign."""
        least, most = float(values.min()), float(values.max())
        return cls._in_units(values, least, most, most - least or 1.0, eps)

    @classmethod
    def of_costs(cls, costs: Array, eps: float) -> Self:
        """For host costs, whose mean may be far nearer to the least than to the greatest."""
        allowed = costs[costs < np.inf]
        least, most = float(allowed.min()), float(allowed.max())
        unit = float(allowed.min(where=allowed > least, initial=most)) - least or 1.0
        return cls._in_units(np.minimum(costs, most), least, most, unit, eps)

    @classmethod
    def _in_units(cls, values: Array, least: float, most: float, unit: float, eps: float) -> Self:
        return cls(eps * np.log1p((values - least) / unit), least, most, unit, eps)

    def mean(self, softmin: Array, tilted: Array) -> Array:
        """From the softmin without the rebate and with it."""
        means = self.least + self.unit * np.expm1((softmin - tilted) / self.eps)
        return np.where(softmin < np.inf, np.clip(means, self.least, self.most), 0.0)
