"""A power of the distance along a circle."""

from dataclasses import dataclass
from functools import partial
from typing import cast

from gpuot.backends.costs import Array
from gpuot.geometry.base import OnALine
from gpuot.geometry.cloud import power_of
from gpuot.geometry.function import FunctionGeometry


def shorter_way(steps: Array, period: float) -> Array:
    """Displacements, between minus and plus half a period."""
    return steps - period * (steps / period).round()


@dataclass(frozen=True)
class ArcCost:
    """A function for `FunctionGeometry`."""

    power: float
    period: float

    def __call__(self, x: Array, y: Array) -> Array:
        return power_of(self.power, shorter_way(y.T - x, self.period))


class CircleGeometry(FunctionGeometry):
    """Its function is an `ArcCost`."""

    def on_a_line(self) -> OnALine | None:
        cost = cast(ArcCost, self.function)
        x, y = (self.backend.to_host(side[:, :, 0]) for side in (self.x, self.y))
        return (
            OnALine(x, y, partial(power_of, cost.power), cost.period) if cost.power >= 1 else None
        )
