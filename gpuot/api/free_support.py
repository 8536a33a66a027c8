"""`barycenter_sample`."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.barycenters import read_shares
from gpuot.api.clouds import Cloud, Clouds
from gpuot.api.diagnosis import Diagnosed, warned
from gpuot.api.feasibility import check_one_mass
from gpuot.api.inputs import Weights, as_weights, count
from gpuot.api.options import Options, generator, read_options, refuse
from gpuot.api.pairwise import check_one_dimension, read_measures
from gpuot.api.placement import Placement, on_host
from gpuot.api.posing import Call, Reg
from gpuot.api.progress import reporting
from gpuot.api.result import Result
from gpuot.api.solve import route
from gpuot.backends.costs import Array
from gpuot.solvers.driver import Monitor

DEFAULT_TOL = 1e-6


class CloudBarycenterResult(Diagnosed):
    """A barycenter whose points are free. The optimum is local.

    Attributes:
        barycenter: Its points.
        masses: Their weights.
        value: The weighted mean of the `value` from it to each cloud.
    """

    barycenter: Array
    masses: Array
    value: float

    def __repr__(self) -> str:
        return self._described(f"value={self.value:.9g} (a local optimum)")


def barycenter_sample(
    clouds: Any,
    weights: ArrayLike | None = None,
    reg: Reg = None,
    *,
    masses: Any = None,
    size: int | None = None,
    init: ArrayLike | None = None,
    **options: Unpack[Options],
) -> CloudBarycenterResult:
    """The cloud of equal weights that is nearest, on average, to several, in squared distance.

    Args:
        clouds: A list or a stack of point clouds, which may differ in size.
        weights: How much each cloud counts. They are scaled to sum to one.
        reg: The weight of each plan's entropy, or `"auto"`. It draws the points together.
        masses: A vector of weights for each cloud.
        size: The number of points. By default, that of the largest cloud.
        init: The points to start from, in place of `size`.
        **options: `tol`, on what a step gains over the value; `backend`, `max_iter`, `progress`
            and `random_state`.
    """
    from gpuot import threads  # it imports Numba

    settings = read_options(options, clouds, init)
    refuse(options, "barycenter_sample", "unbalanced", "mass", "marginals", "potentials_init")
    if size is not None and init is not None:
        raise ValueError("size and init each set the number of points: give only one of them")
    backend, tol = settings.backend, settings.tol or DEFAULT_TOL
    with backend.running(), reporting(settings.progress, 0.0, tol) as report:
        measures = read_measures(clouds, masses, "clouds", "masses", settings)
        shares, totals = (
            read_shares(weights, len(measures), "clouds"),
            np.array([float(w.array.sum()) for _, w in measures]),
        )
        check_one_mass(
            totals,
            [cloud.name for cloud, _ in measures],
            max(w.rounding for _, w in measures),
            "normalize them",
        )
        if init is None:
            size = (
                max(len(w.array) for _, w in measures) if size is None else count(size, "size", 1)
            )
            init = _drawn(*measures[int(shares.argmax())], size, generator(settings.random_state))
        centre = Cloud.read(init, "init", backend)
        check_one_dimension([*(cloud for cloud, _ in measures), centre])
        if centre.batch is not None:
            raise ValueError(f"init has shape {centre.shape}, but it needs (k, d)")
        size, monitor = centre.points.shape[1], Monitor(settings.max_iter, report)
        own = as_weights(np.full(size, totals[0] / size), "masses", size, "")
        inner = replace(
            settings, tol=None, progress=False, max_iter=10_000, placement=Placement(None)
        )
        results: list[Result | None] = [None] * len(measures)
        last, gain = np.inf, np.inf

        def solve(k: int) -> Result:
            (cloud, b), before = measures[k], results[k]
            space = Clouds(centre, cloud, "sqeuclidean", backend, inner.placement)
            start = before.potentials if before and gain < 1e-2 else None
            return route(
                Call(space.read(), (own, b), space, replace(inner, potentials_init=start)), reg
            )

        while True:
            if isinstance(reg, str):  # one for all the clouds and steps
                reg = solve(0).reg
            work = 0 if backend.on_device else 30 * size * sum(len(w.array) for _, w in measures)
            solved = threads.each(solve, range(len(measures)), work)
            results, value = [*solved], float(shares @ [each.value for each in solved])
            gain, last = (last - value) / max(abs(value), 1e-300), value
            monitor.record(0.0, max(gain, 0.0))
            if gain <= tol or monitor.left <= 0:
                break
            moved = sum(
                share * each.map().reshape(1, size, -1)
                for share, each in zip(shares, solved, strict=True)
            )
            centre = replace(centre, points=backend.asarray(moved))

        worst = max(solved, key=lambda each: (not each.converged, each.marginal_error))
        result = CloudBarycenterResult(
            settings, monitor, worst.method, worst.reg, tol, worst.marginal_error
        )
        points = centre.points[0, :, 0] if len(measures[0][0].shape) == 1 else centre.points[0]
        result.barycenter, result.masses = (
            settings.placement.deliver(each, backend) for each in (points, own.array)
        )
        result.value, result.status = value, worst.status
        if not gain <= tol:
            result._fall_short(
                f"the last step gained {gain:.2g}, above tol={tol:g}", by_rounding=False
            )
    return warned(result)


def _drawn(cloud: Cloud, weights: Weights, size: int, random: np.random.Generator) -> Array:
    """Points in proportion to the weights, a little apart so that copies can part."""
    order = random.permutation(len(weights.array))
    marks, points = np.cumsum(on_host(weights.array)[order]), on_host(cloud.points[0])
    chosen = points[order[np.searchsorted(marks, (np.arange(size) + 0.5) / size * marks[-1])]]
    return chosen + 1e-6 * points.std(axis=0) * random.standard_normal(chosen.shape)
