"""`solve_gaussian` and `barycenter_gaussian`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.barycenters import read_shares
from gpuot.api.diagnosis import Diagnosed, warned
from gpuot.api.entropic import is_exact
from gpuot.api.inputs import as_finite, positive, share_of_way, stacked
from gpuot.api.options import Settings, read_options
from gpuot.api.placement import on_host
from gpuot.backends.costs import Array
from gpuot.solvers import gaussian
from gpuot.solvers.driver import Monitor

BARYCENTER_TOL = 1e-10


class Gaussian(NamedTuple):
    """A normal distribution."""

    mean: Array
    cov: Array


class _Closed(Diagnosed):
    def __init__(
        self, settings: Settings, monitor: Monitor, method: str, reg: float | None
    ) -> None:
        super().__init__(settings, monitor, method, reg, settings.tol or BARYCENTER_TOL, 0.0)
        self._settings, self.backend = settings, "numpy"

    def _array(self, array: Array) -> Array:
        return self._settings.placement.deliver(array, self._settings.backend)


class GaussianResult(_Closed):
    """Transport between two Gaussians at the squared Euclidean cost.

    Attributes:
        value: The objective, which with no `reg` is W2 squared.
        value_linear: The mean cost under the plan.
        linear: The matrix of `map`.
        cross_covariance: Of source and target, under the plan.
        deterministic: Whether `map` is the whole plan. With no `reg` it is, unless the target
            spans more dimensions than the source.
    """

    def __init__(
        self, settings: Settings, means: list[Array], plan: gaussian.Coupled, reg: float | None
    ) -> None:
        super().__init__(settings, Monitor(0), "gaussian", reg)
        self._means, self._plan, shift = means, plan, float(np.square(means[1] - means[0]).sum())
        self.value, self.value_linear = shift + plan.value, shift + plan.cost
        self.deterministic = reg is None and plan.source.shape[1] >= plan.target.shape[1]

    def __repr__(self) -> str:
        return self._described(f"value={self.value:.9g}")

    @property
    def linear(self) -> Array:
        return self._array(self._plan.linear)

    @property
    def cross_covariance(self) -> Array:
        return self._array(self._plan.cross_covariance)

    def map(self, points: ArrayLike) -> Array:
        """The mean target of each point: Brenier's map, if the result is `deterministic`."""
        given, (source, target) = on_host(as_finite(points, "points")), self._means
        if given.shape[-1:] != source.shape and (len(source) > 1 or given.ndim > 1):
            raise ValueError(f"points has shape {given.shape}, but it needs (k, {len(source)})")
        moved = (given.reshape(-1, len(source)) - source) @ self._plan.linear.T + target
        return self._array(moved.reshape(given.shape))

    def interpolate(self, t: float) -> Gaussian:
        """The law of `(1 - t) x + t y` under the plan."""
        t, plan, cross = share_of_way(t), self._plan, self._plan.cross_covariance
        ends = (1 - t) * plan.source, t * plan.target
        cov = sum(end @ end.T for end in ends) + t * (1 - t) * (cross + cross.T)
        return Gaussian(
            self._array((1 - t) * self._means[0] + t * self._means[1]), self._array(cov)
        )


class GaussianBarycenterResult(_Closed):
    """The Wasserstein barycenter of some Gaussians.

    Attributes:
        barycenter: Its `mean` and `cov`.
        value: The weighted mean of W2 squared to the inputs.
    """

    barycenter: Gaussian
    value: float

    def __repr__(self) -> str:
        return self._described(f"value={self.value:.9g}")


def solve_gaussian(
    mean_a: ArrayLike,
    cov_a: ArrayLike,
    mean_b: ArrayLike,
    cov_b: ArrayLike,
    reg: float | None = None,
) -> GaussianResult:
    """Transport one Gaussian to another, in closed form. The covariances may be singular.

    Means are (d,) and covariances (d, d); on a line, both may be numbers. `reg` is the weight of
    `KL(P | a x b)`.
    """
    settings = read_options({"backend": "numpy"}, mean_a, cov_a, mean_b, cov_b)
    source = _read(mean_a, cov_a, "mean_a", "cov_a")
    target = _read(mean_b, cov_b, "mean_b", "cov_b")
    if source.mean.shape != target.mean.shape:
        raise ValueError(
            f"mean_a has shape {source.mean.shape}, but mean_b has shape {target.mean.shape}"
        )
    eps = None if is_exact(reg) else positive(reg, "reg")
    plan = gaussian.Coupled.of(source.cov, target.cov, eps or 0.0)
    return GaussianResult(settings, [source.mean, target.mean], plan, eps)


def barycenter_gaussian(
    means: Any,
    covs: Any,
    weights: ArrayLike | None = None,
    *,
    tol: float | None = None,
    max_iter: int | None = None,
) -> GaussianBarycenterResult:
    """The Gaussian that is nearest, on average, to several.

    Args:
        means: (K, d).
        covs: (K, d, d). They may be singular.
        weights: How much each counts. They are scaled to sum to one.
        tol: On the relative change that one more step makes to the root of the covariance.
        max_iter: The most steps to take.
    """
    settings = read_options({"backend": "numpy", "tol": tol, "max_iter": max_iter}, means, covs)
    centres, spreads = stacked(means, "means"), stacked(covs, "covs")
    if not centres.size or not centres.ndim or centres.shape[:1] != spreads.shape[:1]:
        raise ValueError(
            f"means has shape {centres.shape} and covs has shape {spreads.shape}, but they need "
            "(K, d) and (K, d, d)"
        )
    inputs = [
        _read(*each, f"means[{k}]", f"covs[{k}]")
        for k, each in enumerate(zip(centres, spreads, strict=True))
    ]
    shares, monitor = read_shares(weights, len(inputs), "means"), Monitor(settings.max_iter)
    root, residual = gaussian.barycenter(
        [each.cov for each in inputs], shares, settings.tol or BARYCENTER_TOL, monitor
    )
    mean = shares @ [each.mean for each in inputs]
    result = GaussianBarycenterResult(settings, monitor, "fixed point", None)
    result.barycenter = Gaussian(result._array(mean), result._array(root @ root.T))
    costs = [
        np.square(each.mean - mean).sum() + gaussian.Coupled.of(each.cov, root, 0.0).cost
        for each in inputs
    ]
    result.value = float(shares @ costs)
    if not residual <= result.tol:
        result._fall_short(
            f"the residual is {residual:.2g}, above tol={result.tol:g}", by_rounding=False
        )
    return warned(result)


def _read(mean: Any, cov: Any, mean_name: str, cov_name: str) -> Gaussian:
    """With a factor in place of the covariance."""
    centre, given = (
        np.atleast_1d(on_host(as_finite(mean, mean_name))),
        on_host(as_finite(cov, cov_name)),
    )
    size, rounding = len(centre), float(np.finfo(given.dtype).eps)
    if (
        centre.ndim > 1
        or not size
        or (given.shape != (size, size) and (size, given.size) != (1, 1))
    ):
        raise ValueError(
            f"{mean_name} has shape {centre.shape} and {cov_name} has shape {given.shape}, but "
            "they need (d,) and (d, d)"
        )
    matrix = given.reshape(size, size).astype(np.float64)
    if np.abs(matrix - matrix.T).max() > max(1e-8, 1e2 * rounding) * np.abs(matrix).max():
        raise ValueError(f"{cov_name} is not symmetric")
    root = gaussian.factor((matrix + matrix.T) / 2, rounding)
    if root is None:
        raise ValueError(f"{cov_name} has a negative eigenvalue, so it is no covariance")
    return Gaussian(centre.astype(np.float64), root)
