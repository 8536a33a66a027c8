"""`solve` and `solve_sample`."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.clouds import Cloud, Clouds, Metric
from gpuot.api.feasibility import check_feasible, settle_masses
from gpuot.api.inputs import as_finite, as_weights, batch_size, positive
from gpuot.api.matrices import Given, read_matrix
from gpuot.api.options import Options, Settings, read_options
from gpuot.api.progress import progress_bar
from gpuot.api.result import Context, Outcome, Result
from gpuot.backends.costs import Array
from gpuot.geometry.scale import automatic_reg
from gpuot.solvers.driver import ConvergenceWarning, Monitor
from gpuot.solvers.entropic import solve as entropic
from gpuot.solvers.entropic.divergence import solve_divergence
from gpuot.solvers.entropic.marginals import Partial
from gpuot.solvers.entropic.plan import Solution
from gpuot.solvers.entropic.problem import Problem, Side
from gpuot.solvers.entropic.proximal import solve_proximal
from gpuot.solvers.entropic.starts import Start

type Reg = float | Literal["auto"] | None


def solve(
    M: Any,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    reg: Reg = None,
    **options: Unpack[Options],
) -> Result:
    """Transport the weights `a` to the weights `b` at the costs `M`.

    Args:
        M: Costs, (n, m) or a batch (B, n, m), where `inf` forbids a pair; or a SciPy sparse
            matrix, where an absent pair is forbidden and a stored zero is free.
        a: Weights of the rows, (n,) or (B, n). Uniform with mass 1 if missing.
        b: Weights of the columns, (m,) or (B, m).
        reg: The weight of `KL(P | a x b)`, in cost units, or `"auto"`.
        **options: See `Options`.
    """
    settings = read_options(options, getattr(M, "data", None) if hasattr(M, "tocsr") else M, a, b)
    with settings.backend.running():
        cost = read_matrix(M, settings.backend)
        described = f"M has shape {cost.geometry.shape[cost.batch is None :]}"
        result = _solve(cost, (a, b), (described, described), reg, settings, None, debias=False)
    return _warned(result)


def solve_sample(
    X_a: ArrayLike,
    X_b: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    metric: Metric = "sqeuclidean",
    reg: Reg = None,
    *,
    rank: None = None,
    debias: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Transport one weighted point cloud to another, in memory linear in the points.

    Args:
        X_a: Source points, (n,), (n, d) or a batch (B, n, d).
        X_b: Target points, (m,), (m, d) or a batch (B, m, d).
        a: Weights of the sources, (n,) or (B, n). Uniform with mass 1 if missing.
        b: Weights of the targets, (m,) or (B, m).
        metric: `"sqeuclidean"`, `"euclidean"`, `"cityblock"`, `"cosine"`, a power `p` for
            `|x - y| ** p`, or a function from blocks (r, d) and (c, d) to their (r, c) costs.
        reg: The weight of `KL(P | a x b)`, in cost units, or `"auto"`.
        rank: Must be None: there is no low-rank solver yet.
        debias: Make `value` the Sinkhorn divergence.
        **options: See `Options`.
    """
    if rank is not None:
        raise ValueError("rank is not available: gpuot has no low-rank solver yet; set reg instead")
    settings = read_options(options, X_a, X_b, a, b)
    if debias and (settings.method == "proximal" or isinstance(settings.marginals[1], Partial)):
        raise ValueError("debias cannot be combined with mass or with method='proximal'")
    if debias and options.get("marginals") is not None:
        raise ValueError("debias cannot be combined with marginals of your own")
    with settings.backend.running():
        source, target = (
            Cloud.read(X_a, "X_a", settings.backend),
            Cloud.read(X_b, "X_b", settings.backend),
        )
        clouds = Clouds(source, target, metric, settings.backend, settings.placement)
        described = f"X_a has shape {source.shape}", f"X_b has shape {target.shape}"
        result = _solve(clouds.read(), (a, b), described, reg, settings, clouds, debias=debias)
    return _warned(result)


def _warned(result: Result) -> Result:
    if not result.converged:
        warnings.warn(result.status, ConvergenceWarning, stacklevel=3)
    return result


def _solve(
    cost: Given,
    weights: tuple[Any, Any],
    described: tuple[str, str],
    reg: Reg,
    settings: Settings,
    clouds: Clouds | None,
    *,
    debias: bool,
) -> Result:
    geometry, backend = cost.geometry, settings.backend
    given_a, given_b = map(as_weights, weights, "ab", geometry.shape[1:], described)
    batch = batch_size(**{"the cost": cost.batch}, a=given_a.batch, b=given_b.batch)
    a, b = (backend.asarray(given.repeated(batch or 1)) for given in (given_a, given_b))
    marginals, ratio = settle_masses(
        settings.marginals, a, b, max(given_a.rounding, given_b.rounding)
    )
    tol = settings.tol or (1e-4 if cost.single and given_a.single and given_b.single else 1e-6)
    mismatch = 0.0
    if ratio is not None:
        b, mismatch = b * ratio[:, None], float(np.abs(ratio - 1).max())
        # It counts as error, unless no plan could then meet the tolerance.
        mismatch *= mismatch < 0.9 * tol
    if cost.forbids:
        check_feasible(geometry, marginals, a, b)

    problem = Problem(geometry, Side(marginals[0], a), Side(marginals[1], b))
    start = _warm_start(settings, problem)
    eps, aim = _read_reg(reg, problem, settings.method), tol - mismatch
    reporting = (
        progress_bar(eps, tol)
        if settings.progress is True
        else nullcontext(settings.progress or None)
    )
    with reporting as report:
        monitor = Monitor(settings.max_iter, report)
        if settings.method == "proximal":
            solution, lower, upper, gap = solve_proximal(problem, eps, aim, monitor, start)
            outcome = Outcome([solution], upper, (lower, upper), float(gap.max()))
        elif debias and clouds is not None:
            within_a = replace(clouds, target=clouds.source).read().geometry
            within_b = replace(clouds, source=clouds.target).read().geometry
            value, solutions = solve_divergence(
                problem, (within_a, within_b), eps, aim, monitor, start
            )
            outcome = Outcome(solutions, value)
        else:
            solution = Solution(problem, entropic.solve(problem, eps, aim, monitor, start), eps)
            outcome = Outcome([solution], solution.value)
    context = Context(settings, tol, batch is not None, ratio, mismatch, clouds, cost.loan)
    return Result(outcome, monitor, context)


def _read_reg(reg: Reg, problem: Problem, method: str) -> float:
    if isinstance(reg, str) and reg != "auto":
        raise ValueError(f"reg must be a positive number or 'auto', not {reg!r}")
    if isinstance(reg, str) or (reg is None and method == "proximal"):
        return automatic_reg(problem.geometry, problem.source.weights, problem.target.weights)
    if reg is None or (np.ndim(reg) == 0 and reg == 0):
        raise ValueError(
            f"reg={reg} asks for exact transport, and gpuot has no exact solver yet: set reg to a "
            "positive number or 'auto', or set method='proximal' to approach the exact plan"
        )
    return positive(reg, "reg")


def _warm_start(settings: Settings, problem: Problem) -> Start | None:
    given = settings.potentials_init
    if given is None:
        return None

    def read(index: int, weights: Array) -> Array:
        name = f"potentials_init[{index}]"
        potential = as_finite(given[index], name)
        if potential.shape not in (weights.shape, weights.shape[1:]):
            wanted = weights.shape if len(weights) > 1 else weights.shape[1:]
            raise ValueError(
                f"{name} has shape {potential.shape}, but its weights have shape {wanted}"
            )
        return np.zeros_like(weights) + settings.backend.asarray(potential)

    # The first half-step answers the column potential, so the row one is only checked.
    read(0, problem.source.weights)
    return Start(read(1, problem.target.weights))
