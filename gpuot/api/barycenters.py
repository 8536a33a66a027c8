"""`barycenter` and `barycenter_grid`."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.diagnosis import Diagnosed, warned
from gpuot.api.entropic import is_exact, read_reg, solve_entropic
from gpuot.api.feasibility import check_one_mass, reach
from gpuot.api.grids import (
    Grid,
    GridMetric,
    Periodic,
    Spacing,
    read_lattice,
    read_stack,
)
from gpuot.api.inputs import (
    SAME_MASS,
    Weights,
    as_numbers,
    as_weights,
    checked_weights,
    stacked,
)
from gpuot.api.matrices import Given, read_matrix
from gpuot.api.options import Options, Settings, read_options, refuse
from gpuot.api.placement import Placement, on_host
from gpuot.api.posing import Call, Reg
from gpuot.api.progress import reporting
from gpuot.api.space import Space
from gpuot.backends.costs import Array
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.barycenter import Barycenter, DebiasedBarycenter, Shared
from gpuot.solvers.entropic.marginals import KL, Exact
from gpuot.solvers.entropic.problem import Iterate, Side
from gpuot.solvers.entropic.sharpening import blur_limit, solve_debiased
from gpuot.solvers.entropic.solve import solve

ROUGH_COOLING, ROUGH_TOL, ROUGH_STEPS = 20, 1e-2, 300


class _Call(NamedTuple):
    cost: Given
    space: Space
    settings: Settings
    reg: float
    tol: float


class BarycenterResult(Diagnosed):
    """A barycenter and its diagnostics. `marginal_error` is that of the worst input's plan.

    Attributes:
        barycenter: Its mass in each cell, or at each column of the cost.
        potentials: `(f, g)`, for each input: `P_kij = a_ki exp((f_ki + g_kj - C_ij) / reg)`.
        value: The weighted mean of the `value` from each input to it. With `reg`, it takes a solve.
        sharpness_error: If debiased, the marginal error of the barycenter's plan to itself.
    """

    barycenter: Array
    potentials: tuple[Array, ...]
    value: float
    sharpness_error: float | None = None

    def _deliver(self, call: _Call, centre: Array, *potentials: Array) -> None:
        def shaped(array: Array) -> Array:
            array = array.reshape(*array.shape[:-1], *call.space.shape(array.shape[-1]))
            return call.settings.placement.deliver(array.copy(), call.settings.backend)

        self.barycenter, self.potentials = shaped(centre), tuple(map(shaped, potentials))

    def __repr__(self) -> str:
        return self._described(f"barycenter of shape {tuple(self.barycenter.shape)}")


class _Entropic(BarycenterResult):
    def __init__(self, call: _Call, problem: Barycenter, solved: Iterate, monitor: Monitor) -> None:
        settings, eps, tol = call.settings, call.reg, call.tol
        super().__init__(
            settings, monitor, settings.method or "sinkhorn", eps, tol, float(solved.error.max())
        )
        self._call, self._problem, self._centre = call, problem, problem.centre(solved, eps)[0]
        if problem.shared.rho == math.inf:
            self._centre *= problem.source.weights[0].sum() / self._centre.sum()
        self._deliver(call, self._centre, solved.f, solved.g)
        self._check_marginals(float(solved.rounding.max()))
        if isinstance(problem, DebiasedBarycenter):
            self.sharpness_error = blur = float(problem.blur(solved, eps)[1])
            if self.converged and not blur <= blur_limit(tol):
                reached = f"the sharpness error is {blur:.2g}, above {blur_limit(tol):.2g}"
                self._fall_short(reached, by_rounding=False)

    @cached_property
    def value(self) -> float:  # type: ignore[override]
        (cost, space, settings, eps, tol), problem = self._call, self._problem
        a, b = (Weights(each, False, SAME_MASS) for each in (problem.source.weights, self._centre))
        settings = replace(settings, progress=False, tol=tol, placement=Placement(None))
        with settings.backend.running():
            if cost.loan is not None:
                cost.loan.check_unchanged()
            debias = isinstance(problem, DebiasedBarycenter)
            values = warned(
                solve_entropic(Call(cost, (a, b), space, settings), eps, debias=debias)
            ).value
        return float(values @ settings.backend.to_host(problem.shared.shares)[:, 0])


def barycenter(
    M: Any,
    histograms: Any,
    weights: ArrayLike | None = None,
    reg: Reg = None,
    **options: Unpack[Options],
) -> BarycenterResult:
    """The histogram on the columns of `M` that is nearest, on average, to those on its rows.

    Args:
        M: Costs, (n, m), dense or sparse; or one dense (n_k, m) matrix for each histogram.
        histograms: One a row, (K, n); or a list of vectors, of the lengths that `M` gives.
        weights: How much each histogram counts. They are scaled to sum to one.
        reg: The weight of each plan's entropy, in cost units, or `"auto"`. None is exact.
        **options: `unbalanced`, `tol`, `backend`, `max_iter` and `progress`.
    """
    settings = barycenter_options(options, M, histograms)
    with settings.backend.running():
        if _is_list_of(M, 2):
            M, histograms = _padded(M, histograms)
        cost, given = read_matrix(M, settings.backend), stacked(histograms, "histograms")
        n = cost.geometry.shape[1]
        if given.shape[1:] != (n,) or not given.size or cost.batch not in (None, 1, len(given)):
            raise ValueError(
                f"histograms has shape {given.shape}, but M has shape "
                f"{cost.geometry.shape[cost.batch is None :]}: it needs one histogram in each row, "
                f"({cost.batch or 'K'}, {n})"
            )
        inputs = checked_weights(given, given, "histograms", 1)
        shares = read_shares(weights, len(given), "histograms")
        if cost.batch not in (None, 1) and not shares.all():
            cost = read_matrix(as_numbers(M, "M")[np.flatnonzero(shares)], settings.backend)
        result = solve_barycenter(cost, inputs, "histograms", shares, Space(), reg, settings, None)
    return warned(result)


def barycenter_grid(
    images: Any,
    weights: ArrayLike | None = None,
    reg: Reg = "auto",
    *,
    debias: bool = True,
    metric: GridMetric = "sqeuclidean",
    spacing: Spacing = 1.0,
    periodic: Periodic = False,
    normalize: bool = False,
    **options: Unpack[Options],
) -> BarycenterResult:
    """The image, volume or histogram that is nearest, on average, to several on one grid.

    Args:
        images: A list or a stack of arrays of one shape, with 1, 2 or 3 axes each.
        weights: How much each image counts. They are scaled to sum to one.
        reg: In cost units. `"auto"` is the cost of a step to the next cell.
        debias: Use the Sinkhorn divergence, which undoes the blur of `reg`.
        metric: See `solve_grid`, as for `spacing`, `periodic` and `normalize`.
        spacing: The distance between neighbouring cells.
        periodic: Whether the axes wrap round.
        normalize: Scale every image to mass 1 first.
        **options: `unbalanced`, `tol`, `backend`, `max_iter` and `progress`.
    """
    settings = barycenter_options(options, images)
    with settings.backend.running():
        shape, inputs = read_stack(images, "images", normalize=normalize)
        grid = Grid.read(read_lattice(shape, spacing, periodic), metric, settings)
        if debias and not grid.can_debias:
            raise ValueError("debias needs a named metric, or a power up to 2: set debias=False")
        step_cost = grid.geometry.step_cost
        reg = step_cost if isinstance(reg, str) and reg == "auto" and step_cost else reg
        shares = read_shares(weights, len(inputs.array), "images")
        result = solve_barycenter(
            grid.cost, inputs, "images", shares, grid, reg, settings, step_cost if debias else None
        )
    return warned(result)


def _is_list_of(value: Any, axes: int) -> bool:
    return (
        isinstance(value, list | tuple) and bool(value) and as_numbers(value[0], "M").ndim == axes
    )


def _padded(costs: Any, histograms: Any) -> tuple[Array, Array]:
    """Inputs on supports of different sizes, made up to one size with points of no mass."""
    costs = [as_numbers(each, "M") for each in costs]
    histograms = [as_numbers(each, "histograms") for each in histograms]
    shapes = [each.shape for each in costs], [each.shape for each in histograms]
    if shapes[0] != [(*shape, costs[0].shape[1]) for shape in shapes[1]] or not all(
        each.size for each in costs
    ):
        raise ValueError(
            f"M has shapes {shapes[0]} and histograms has shapes {shapes[1]}: "
            "each histogram of n_k entries needs an (n_k, m) matrix, with one m for all"
        )
    most = max(map(len, costs))
    return (
        np.stack([np.pad(each, ((0, most - len(each)), (0, 0)), "edge") for each in costs]),
        np.stack([np.pad(each, (0, most - len(each))) for each in histograms]),
    )


def barycenter_options(
    options: Options, *arrays: Any, methods: tuple[str, ...] = ("sinkhorn",)
) -> Settings:
    """Those that a barycenter takes."""
    settings = read_options(options, *arrays, methods=methods)
    refuse(options, "a barycenter", "mass", "marginals", "potentials_init")
    source, target = settings.marginals
    if source != target or not isinstance(source, Exact | KL):
        raise ValueError("a barycenter's unbalanced must be one number, with unbalanced_type='KL'")
    return settings


def read_shares(weights: Any, count: int, name: str) -> Array:
    """How much each of a barycenter's inputs counts, on the host."""
    given = as_weights(weights, "weights", count, f"there are {count} {name}").array
    if given.ndim != 1:
        raise ValueError(f"weights has shape {given.shape}, but it needs shape ({count},)")
    return on_host(given / given.sum())


def _one_mass(inputs: Weights, name: str) -> Array:
    masses = inputs.array.sum(axis=1)
    names = [f"{name}[{k}]" for k in range(len(masses))]
    check_one_mass(on_host(masses), names, inputs.rounding)
    return inputs.array * (masses.mean() / masses)[:, None]


def _usable_columns(cost: Given, a: Array, name: str, *, balanced: bool) -> Array:
    """One where the barycenter may hold mass, for each input."""
    geometry, backend = cost.geometry, cost.geometry.backend
    usable = np.ones((len(a), geometry.shape[2]))
    if cost.forbids and balanced:
        hosted = backend.to_host(a)
        usable *= np.all(
            [reach(geometry.problem(k).T, row) > 0 for k, row in enumerate(hosted)], axis=0
        )
        for k, row in enumerate(hosted):
            stranded = (row > 0) & ~(reach(geometry.problem(k), usable[0]) > 0)
            if stranded.any():
                raise ValueError(
                    f"the barycenter is infeasible: with the pairs that are forbidden, entry "
                    f"{stranded.argmax()} of {name}[{k}] can reach no point that all the others can"
                )
    return backend.asarray(usable)


def solve_barycenter(
    cost: Given,
    inputs: Weights,
    name: str,
    shares: Array,
    space: Space,
    reg: Reg,
    settings: Settings,
    step_cost: float | None,
) -> BarycenterResult:
    """With a `step_cost`, it is debiased."""
    backend, marginal = settings.backend, settings.marginals[0]
    rho = marginal.rho if isinstance(marginal, KL) else math.inf
    a = backend.asarray(inputs.array if rho < math.inf else _one_mass(inputs, name))
    a, shares = a[np.flatnonzero(shares)], backend.asarray(shares[shares > 0])
    cells = _usable_columns(cost, a, name, balanced=rho == math.inf)
    kind = Barycenter if step_cost is None or is_exact(reg) else DebiasedBarycenter
    problem = kind(cost.geometry, Side(marginal, a), Side(Shared(shares[:, None], rho), cells))
    tol = settings.tol or (1e-4 if cost.single and inputs.single else 1e-6)
    if is_exact(reg):
        return _exact(_Call(cost, space, settings, 0.0, tol), problem)
    eps = read_reg(reg, problem)
    with reporting(settings.progress, eps, tol) as report:
        monitor = Monitor(settings.max_iter, report)
        if isinstance(problem, DebiasedBarycenter):
            iterate = solve_debiased(problem, eps, tol, monitor, step_cost or 0.0)
        else:
            iterate = solve(problem, eps, tol, monitor)

    return _Entropic(_Call(cost, space, settings, eps, tol), problem, iterate, monitor)


def _exact(call: _Call, problem: Barycenter) -> BarycenterResult:
    """A rough entropic barycenter says which pairs the linear program should start with."""
    from gpuot.solvers.exact import barycenter as exact  # it imports Numba

    settings, to_host = call.settings, call.settings.backend.to_host
    if problem.shared.rho < math.inf or settings.method is not None:
        raise ValueError("a barycenter with no reg cannot take unbalanced or method")
    eps = read_reg("auto", problem) / ROUGH_COOLING
    rough = solve(problem, eps, ROUGH_TOL, Monitor(ROUGH_STEPS))
    a, centre = to_host(problem.source.weights), to_host(problem.centre(rough, eps)[0])
    mass, guess = float(a[0].sum()), (centre / centre.sum(), to_host(rough.plain))
    with reporting(settings.progress, 0.0, call.tol) as report:
        monitor, shares = Monitor(settings.max_iter, report), to_host(problem.shared.shares)[:, 0]
        best = exact.solve_barycenter(problem.geometry, a / mass, shares, guess, call.tol, monitor)
    result = BarycenterResult(settings, monitor, "linear program", None, call.tol, 0.0)
    result._deliver(call, best.centre * mass, np.where(best.f < np.inf, best.f, 0.0), best.g)
    result.value = best.value * mass
    if not best.gap <= call.tol:
        result._fall_short(
            f"the duality gap is {best.gap:.2g}, above tol={call.tol:g}", by_rounding=True
        )
    return result
