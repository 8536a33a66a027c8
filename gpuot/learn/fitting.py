"""Parameters that minimise a transport cost, by L-BFGS on the solvers' own gradients."""

import warnings
from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.inputs import as_finite, checked_weights, count, positive
from gpuot.api.options import read_options
from gpuot.api.pairwise import check_one_dimension, read_measures
from gpuot.api.placement import on_host
from gpuot.api.posing import Reg
from gpuot.api.solve import solve, solve_sample
from gpuot.backends.costs import Array
from gpuot.solvers.driver import ConvergenceWarning

INNER_TOL, NUDGE = 1e-8, 1e-6


class Fit(NamedTuple):
    """The parameters that were reached, and the objective there."""

    parameters: Array
    value: float
    converged: bool
    n_iter: int


def _host(value: Any, name: str) -> Array:
    return on_host(as_finite(value, name)).astype(np.float64)


def _minimise(
    objective: Callable[[Array], tuple[float, Array]], start: Array, max_iter: int, tol: float
) -> Fit:
    """It stops when a step gains under `tol` of the first value."""
    from scipy.optimize import minimize

    first, slopes = objective(start)
    unit = abs(first) or 1.0
    length = unit / (float(np.linalg.norm(slopes)) or 1.0)  # so that neither scale matters

    def scaled(moves: Array) -> tuple[float, Array]:
        value, slopes = objective(start + length * moves.reshape(start.shape))
        return value / unit, slopes.ravel() * (length / unit)

    limits: Any = {
        "maxiter": count(max_iter, "max_iter", 1),
        "ftol": positive(tol, "tol"),
        "gtol": 0.0,
    }
    solved = minimize(scaled, np.zeros(start.size), jac=True, method="L-BFGS-B", options=limits)
    if stopped := solved.status == 1:
        warnings.warn(
            f"not converged: it stopped at max_iter={max_iter}. Raise max_iter or tol.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return Fit(
        start + length * solved.x.reshape(start.shape),
        float(solved.fun * unit),
        not stopped,
        solved.nit,
    )


def fit_measure(
    model: Callable[[Array], Any],
    start: ArrayLike,
    data: ArrayLike,
    weights: ArrayLike | None = None,
    reg: Reg = "auto",
    *,
    max_iter: int = 200,
    tol: float = 1e-10,
    **options: Any,
) -> Fit:
    """The minimum Kantorovich estimator: the parameters whose measure is nearest to the data.

    Args:
        model: From parameters to points, or to a tuple of points and weights of one total. It must
            be smooth and repeatable, so a generator draws its noise once. It is differenced in each
            parameter: for many, use `gpuot.torch`.
        start: The first parameters.
        data: Points.
        weights: The data's.
        reg: Of the Sinkhorn divergence, or `"auto"` for the data's own. None is exact.
        max_iter: The most steps to take.
        tol: On what a step gains, over the first value.
        **options: For `solve_sample`.
    """
    target = _host(data, "data")
    if isinstance(reg, str):
        reg = solve_sample(target, target, weights, weights, reg=reg, tol=0.5, **options).reg

    def measure(parameters: Array) -> dict[str, Array]:
        made = model(parameters.copy())
        parts = made if isinstance(made, tuple) else (made,)
        return {
            name: _host(part, "model(parameters)")
            for name, part in zip(("X_a", "a"), parts, strict=False)
        }

    def objective(parameters: Array) -> tuple[float, Array]:
        here: Any = measure(parameters)
        result = solve_sample(
            X_b=target, b=weights, reg=reg, debias=bool(reg), tol=INNER_TOL, **here, **options
        )
        slopes, gradient = {name: result.gradient(name) for name in here}, np.zeros_like(parameters)
        for at in np.ndindex(parameters.shape):
            nudge = np.zeros_like(parameters)
            nudge[at] = NUDGE * (abs(parameters[at]) + 1e-2 * (np.abs(parameters).max() or 1.0))
            ahead, behind = measure(parameters + nudge), measure(parameters - nudge)
            gradient[at] = sum(
                np.vdot(slopes[name], ahead[name] - behind[name]) for name in here
            ) / (2 * nudge[at])
        return result.value, gradient

    return _minimise(objective, _host(start, "start"), max_iter, tol)


def learn_metric(
    clouds: Any,
    labels: ArrayLike,
    reg: float | None = None,
    *,
    masses: Any = None,
    max_iter: int = 200,
    tol: float = 1e-4,
) -> Fit:
    """A matrix `L` such that, for points `x @ L`, clouds of one label are near and others far.

    It minimises the mean transport cost within labels over that between them. `L` is scaled to the
    norm of the identity. For histograms, repeat their bins' positions and give them as `masses`.
    """
    measures = read_measures(clouds, masses, "clouds", "masses", read_options({"backend": "numpy"}))
    check_one_dimension([cloud for cloud, _ in measures])
    classes, pairs = np.asarray(labels), list(combinations(range(len(measures)), 2))
    if classes.shape != (len(measures),) or not 1 < len(np.unique(classes)) < len(classes):
        raise ValueError(
            f"labels has shape {classes.shape}, but it needs one for each of {len(measures)} "
            "clouds, with some alike and some not"
        )
    points, axes = [cloud.points[0] for cloud, _ in measures], measures[0][0].points.shape[2]
    alike = np.array([classes[i] == classes[j] for i, j in pairs])

    def objective(free: Array) -> tuple[float, Array]:
        scale = axes**0.5 / np.linalg.norm(free)
        values, slopes = np.empty(len(pairs)), np.empty((len(pairs), axes, axes))
        for at, (i, j) in enumerate(pairs):
            x, y = points[i], points[j]
            result = solve_sample(
                x @ free * scale,
                y @ free * scale,
                on_host(measures[i][1].array),
                on_host(measures[j][1].array),
                reg=reg,
                debias=bool(reg),
            )
            values[at], slopes[at] = (
                result.value,
                x.T @ result.gradient("X_a") + y.T @ result.gradient("X_b"),
            )
        ratio = values[alike].mean() / values[~alike].mean()
        gradient = (
            scale
            * (slopes[alike].mean(axis=0) - ratio * slopes[~alike].mean(axis=0))
            / values[~alike].mean()
        )
        return ratio, gradient - free * np.vdot(gradient, free) / np.vdot(free, free)

    fit = _minimise(objective, np.eye(axes), max_iter, tol)
    return fit._replace(parameters=fit.parameters * axes**0.5 / np.linalg.norm(fit.parameters))


def inverse_transport(
    plan: ArrayLike,
    features: ArrayLike | None = None,
    reg: float = 1.0,
    *,
    max_iter: int = 500,
    tol: float = 1e-12,
) -> Fit:
    """The cost under which an observed (n, m) plan is likeliest, as an entropic plan at `reg`.

    With (K, n, m) `features`, the parameters are their weights, and the value is the KL divergence
    of the plan from the model's. Without, they are the cost itself, which is known only up to a
    number for each row and each column, and is `inf` where the plan is zero.
    """
    given, eps = _host(plan, "plan"), positive(reg, "reg")
    if given.ndim != 2:
        raise ValueError(f"plan has shape {given.shape}, but it needs (n, m)")
    seen = checked_weights(given, given, "plan", 2).array.reshape(given.shape) / given.sum()
    a, b, held = seen.sum(axis=1), seen.sum(axis=0), seen > 0
    costs = np.full_like(seen, np.inf)
    costs[held] = -eps * np.log(seen[held] / np.outer(a, b)[held])
    if features is None:
        return Fit(costs, 0.0, True, 0)
    bases = _host(features, "features")
    if bases.shape[1:] != seen.shape:
        raise ValueError(
            f"features has shape {bases.shape}, but it needs (K, {seen.shape[0]}, {seen.shape[1]})"
        )
    sizes = np.where(bases.std(axis=(1, 2)) > 0, bases.std(axis=(1, 2)), 1.0)
    bases, entropy = bases / sizes[:, None, None], -float(seen[held] @ costs[held])

    def objective(weights: Array) -> tuple[float, Array]:
        cost = np.tensordot(weights, bases, 1)
        result = solve(cost, a, b, eps, tol=INNER_TOL)
        return (np.vdot(cost, seen) + entropy - result.value) / eps, np.tensordot(
            bases, seen - result.plan
        ) / eps

    fit = _minimise(objective, np.zeros(len(bases)), max_iter, tol)
    return fit._replace(parameters=fit.parameters / sizes)
