"""A user's point clouds and metric as a geometry."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.inputs import as_finite, as_numbers, batch_size, first, positive
from gpuot.api.matrices import LARGEST_COST, Given, check_costs
from gpuot.api.placement import Placement
from gpuot.api.space import Space
from gpuot.backends.costs import Array, Points
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Geometry
from gpuot.geometry.cloud import CloudGeometry
from gpuot.geometry.dense import DenseGeometry
from gpuot.geometry.function import FunctionGeometry
from gpuot.geometry.large import LargeCloudGeometry
from gpuot.solvers.answer import Coupling
from gpuot.solvers.entropic.plan import Plan
from gpuot.solvers.exact.plan import SparsePlan

type Metric = str | float | Callable[[Array, Array], ArrayLike]

# The norm and the power. The cosine distance is half a squared distance between unit vectors.
NAMED_METRICS = {
    "sqeuclidean": (2, 2.0),
    "euclidean": (2, 1.0),
    "cityblock": (1, 1.0),
    "cosine": (2, 2.0),
}


@dataclass(frozen=True)
class Cloud:
    """One side's points."""

    name: str
    points: Array  # (problems or 1, n, d), float64, ours
    shape: tuple[int, ...]  # as given
    single: bool  # given in float32

    @classmethod
    def read(cls, value: Any, name: str, backend: Backend) -> Self:
        """Points of shape (n,), (n, d) or (batch, n, d)."""
        given = as_finite(value, name)
        if given.ndim not in (1, 2, 3) or not given.size:
            raise ValueError(
                f"{name} has shape {given.shape}, but it needs (n,), (n, d) or (batch, n, d), "
                "not empty"
            )
        points = given.reshape((1, -1, 1) if given.ndim == 1 else (-1, *given.shape[-2:]))
        return cls(
            name,
            backend.asarray(points).astype(np.float64, order="C"),
            given.shape,
            given.dtype == np.float32,
        )

    @property
    def batch(self) -> int | None:
        """The length of the batch axis, if it has one."""
        return self.shape[0] if len(self.shape) == 3 else None


@dataclass(frozen=True)
class Clouds(Space):
    """Two clouds and the metric between them."""

    source: Cloud
    target: Cloud
    metric: Metric
    backend: Backend
    placement: Placement

    def read(self, *, cached: bool = True) -> Given:
        """The cost. With `cached`, a function's costs are stored if they fit the budget."""
        source, target = self.source, self.target
        if source.points.shape[2] != target.points.shape[2]:
            raise ValueError(
                f"{source.name} has shape {source.shape} and {target.name} has shape "
                f"{target.shape}: their points differ in dimension"
            )
        batch = batch_size(**{source.name: source.batch, target.name: target.batch})
        x, y = (self._placed(cloud, batch or 1) for cloud in (source, target))
        geometry = self._geometry(x, y, cached=cached)
        forbids = isinstance(geometry, DenseGeometry) and bool(geometry.cost.matrix.max() == np.inf)
        return Given(geometry, batch, source.single and target.single, forbids)

    def _geometry(self, x: Array, y: Array, *, cached: bool) -> Geometry:
        backend = self.backend
        if callable(self.metric):
            geometry = FunctionGeometry(
                _Checked(self.metric, self.placement, backend), x, y, backend
            )
            fits = math.prod(geometry.shape) * 8 <= backend.cache_bytes()
            return geometry.tabulated() if cached and fits else geometry
        norm, power = norm_and_power(self.metric)
        check_reach(float(max(x.max(), y.max()) - min(x.min(), y.min())), power)
        cost = Points(x, y, norm, power)
        return (LargeCloudGeometry if LargeCloudGeometry.suits(cost) else CloudGeometry)(
            cost, backend
        )

    def within(self) -> tuple[Geometry, Geometry]:
        return self.alone(0).read().geometry, self.alone(1).read().geometry

    def alone(self, side: int) -> Self:
        """The sources, or for side 1 the targets, on both sides."""
        return replace(self, source=self.target) if side else replace(self, target=self.source)

    def points(self) -> Points:
        """The cost of a named metric or a power."""
        problems = max(len(self.source.points), len(self.target.points))
        x, y = (self._placed(cloud, problems) for cloud in (self.source, self.target))
        return Points(x, y, *norm_and_power(self.metric))

    def unplaced(self, slopes: Array, side: int) -> Array:
        """A gradient in one side of `points()`, as one in the points that were given."""
        cloud = self.target if side else self.source
        if self.metric == "cosine":
            unit = self._placed(cloud, len(cloud.points)) * math.sqrt(2)
            lengths = (cloud.points * unit).sum(axis=2, keepdims=True) * math.sqrt(2)
            slopes = (slopes - unit * (slopes * unit).sum(axis=2, keepdims=True)) / lengths
        return slopes[..., 0] if len(cloud.shape) == 1 else slopes

    @property
    def is_metric(self) -> bool:
        return not callable(self.metric)

    def map(self, plan: Coupling, points: Any, *, batched: bool) -> Array:
        if points is None:
            return self._shaped(self._targets(plan))
        source = Cloud.read(points, "points", self.backend)
        if source.batch not in (None, plan.shape[0] if batched else None):
            raise ValueError(f"points has shape {source.shape}, which does not fit this batch")
        clouds = replace(self, source=source)
        geometry = clouds.read(cached=False).geometry
        if not isinstance(plan, Plan):
            return clouds._shaped(self._carried(plan, source.points))
        sizes = (np.ones_like(plan.column, shape=(1, size)) for size in geometry.shape[1:])
        return clouds._shaped(self._targets(replace(plan, geometry=geometry.for_products(*sizes))))

    def _targets(self, plan: Coupling) -> Array:
        return plan.row_means(self.target.points)

    def _steps(self, starts: Array, ends: Array) -> Array:
        return ends - starts

    def _carried(self, plan: Coupling, points: Array) -> Array:
        """Each point moves as the nearest source with any mass does."""
        from scipy.spatial import KDTree

        moves = self._steps(self.source.points, self._targets(plan))
        host = (
            self.backend.to_host(each)
            for each in (self.source.points, points, moves, plan.row_sums())
        )
        sources, points, moves, masses = (
            np.broadcast_to(each, (len(moves), *each.shape[1:])) for each in host
        )
        moved = []
        for x, new, move, mass in zip(sources, points, moves, masses, strict=True):
            held = mass >= min(mass.max(), 1e-300)
            moved.append(new + move[held][KDTree(x[held]).query(new)[1]])
        return self.backend.asarray(np.stack(moved))

    def interpolate(self, plan: Coupling, t: float) -> Array:
        starts, ends = self.source.points, self.target.points
        if isinstance(plan, SparsePlan):
            entries = plan.by_problem()
            starts, ends = (
                side[np.arange(len(entries))[:, None] % len(side), indices[entries]]
                for side, indices in ((starts, plan.rows), (ends, plan.columns))
            )
        else:
            ends = self._targets(plan)
        steps = self._steps(starts, ends)
        return self._shaped(starts + t * steps if t < 0.5 else ends - (1 - t) * steps)

    def _shaped(self, points: Array) -> Array:
        return points[..., 0] if len(self.source.shape) == 1 else points

    def _placed(self, cloud: Cloud, problems: int) -> Array:
        points = cloud.points
        if isinstance(self.metric, str) and self.metric == "cosine":
            largest = np.abs(points).max(axis=2, keepdims=True)
            if not largest.all():
                at = first((largest == 0).reshape(cloud.shape[:-1] or cloud.shape))
                raise ValueError(
                    f"{cloud.name}{at} is zero, so it has no cosine distance to anything"
                )
            points = points / largest
            points /= np.sqrt(2 * np.square(points).sum(axis=2, keepdims=True))
        return points if len(points) == problems else np.repeat(points, problems, axis=0)


def norm_and_power(metric: object) -> tuple[int, float]:
    """Of a metric that is a name or a number."""
    if not isinstance(metric, str):
        return 2, positive(metric, "metric")
    if metric not in NAMED_METRICS:
        names = ", ".join(map(repr, NAMED_METRICS))
        raise ValueError(f"metric must be one of {names}, a power or a function, not {metric!r}")
    return NAMED_METRICS[metric]


def check_reach(reach: float, power: float) -> None:
    """Refuse points so far apart that their cost is no number."""
    if reach > 1 and math.log(reach) * max(power, 2) > math.log(LARGEST_COST):
        raise ValueError(f"the points span {reach:g}, and their costs would overflow: rescale them")


@dataclass(frozen=True)
class _Checked:
    """The user's metric. It gets copies, of the kind of array that the user gave."""

    function: Callable[[Array, Array], ArrayLike]
    placement: Placement
    backend: Backend

    def __call__(self, x: Array, y: Array) -> Array:
        blocks = (self.placement.deliver(side.copy(), self.backend) for side in (x, y))
        result = as_numbers(self.function(*blocks), "metric(x, y)")
        if result.shape != (len(x), len(y)):
            raise ValueError(
                f"metric returned shape {result.shape} for blocks of {len(x)} and {len(y)} points: "
                "it must give the cost of every pair"
            )
        check_costs(result, "metric(x, y)")
        return self.backend.asarray(result)
