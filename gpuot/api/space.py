"""Where a problem's points lie. That decides how arrays are shaped, and what it means to move."""

from typing import Any

from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.solvers.answer import Coupling


class Space:
    """The rows and columns of a cost matrix, which lie nowhere. Results keep their batch axis."""

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Between the cells along each axis, if this is a grid."""
        return None

    @property
    def is_metric(self) -> bool:
        """Whether costs are known to be zero from a point to itself, and never negative."""
        return False

    def shape(self, size: int) -> tuple[int, ...]:
        """The shape of one number for each of a side's `size` points."""
        return (size,)

    def within(self) -> tuple[Geometry, Geometry]:
        """The costs from each side to itself."""
        raise _no_points("debias")

    def map(self, plan: Coupling, points: Any, *, batched: bool) -> Array:
        """See `Result.map`."""
        raise _no_points("map")

    def interpolate(self, plan: Coupling, t: float) -> Array:
        """See `Result.interpolate`."""
        raise _no_points("interpolate")


def _no_points(wanted: str) -> ValueError:
    return ValueError(
        f"{wanted} needs points, which a cost matrix lacks: use solve_sample or apply"
    )
