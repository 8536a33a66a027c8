"""A user's points on a circle."""

import math
from dataclasses import dataclass

import numpy as np

from gpuot.api.clouds import Clouds, check_reach, norm_and_power
from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.geometry.circle import ArcCost, CircleGeometry, shorter_way
from gpuot.solvers.answer import Coupling


@dataclass(frozen=True)
class Circle(Clouds):
    """Mass takes the shorter way, and means are circular. Positions come back in `[0, period)`."""

    period: float

    def _geometry(self, x: Array, y: Array, *, cached: bool) -> Geometry:
        if x.shape[2] != 1 or callable(self.metric) or self.metric == "cosine":
            raise ValueError(
                "period needs points with one coordinate, and a metric that is a power of the "
                f"distance, but X_a has shape {self.source.shape} and metric is {self.metric!r}"
            )
        cost = ArcCost(norm_and_power(self.metric)[1], self.period)
        check_reach(self.period, cost.power)
        return CircleGeometry(cost, x, y, self.backend)

    def _targets(self, plan: Coupling) -> Array:
        angles = self.target.points * (math.tau / self.period)
        means = plan.row_means(np.concatenate([np.sin(angles), np.cos(angles)], axis=2))
        return np.arctan2(means[..., :1], means[..., 1:]) * (self.period / math.tau)

    def _steps(self, starts: Array, ends: Array) -> Array:
        return shorter_way(ends - starts, self.period)

    def _shaped(self, points: Array) -> Array:
        # The second remainder is for a tiny negative number, which the first rounds up.
        return super()._shaped(points % self.period % self.period)
