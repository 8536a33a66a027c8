"""`solve_gromov` and `solve_gromov_sample`."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.clouds import Cloud, Clouds, Metric
from gpuot.api.diagnosis import warned
from gpuot.api.entropic import is_exact
from gpuot.api.inputs import SAME_MASS, Weights, as_finite, as_weights, positive
from gpuot.api.lowrank import LOW_RANK_METHODS, Rank, Ranks, search
from gpuot.api.matrices import Given, read_matrix
from gpuot.api.memory import require
from gpuot.api.options import Options, Settings, generator, read_options, refuse
from gpuot.api.placement import Placement, on_device
from gpuot.api.posing import Call, Posed, Reg, pose
from gpuot.api.progress import reporting
from gpuot.api.result import Result
from gpuot.api.solve import route
from gpuot.api.space import Space
from gpuot.backends.costs import Array, Dense
from gpuot.geometry.dense import DenseGeometry
from gpuot.geometry.products import Product, Stored, product_of
from gpuot.solvers.answer import Answer, Coupling
from gpuot.solvers.dense_plan import DensePlan
from gpuot.solvers.driver import Monitor
from gpuot.solvers.gromov.descent import Linearised, Problem, Reached
from gpuot.solvers.lowrank.answer import LowRankAnswer
from gpuot.solvers.lowrank.objectives import Gromov, Linear, Mixture
from gpuot.solvers.lowrank.solve import Found

METHOD, DEFAULT_TOL, AUTO_SHARE = "conditional_gradient", 1e-6, 0.05
LOW_RANK_STARTS, PLAN_COPIES = 3, 8
SPARSE_FROM = 150**2  # entries of a plan


@dataclass(frozen=True)
class _Structures:
    A: Product
    B: Product
    sizes: tuple[int, int]
    between: Given | None
    alpha: float
    space: Space


def solve_gromov(
    Ca: Any,
    Cb: Any,
    M: Any = None,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    alpha: float = 0.5,
    reg: Reg = None,
    rank: Rank = None,
    max_rank: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Match two spaces by their inner structure: the least sum of `(Ca_ik - Cb_jl)^2 P_ij P_kl`.

    The problem is not convex, so the optimum is local.

    Args:
        Ca: The sources' (n, n) structure. It may be asymmetric, or sparse with absent entries zero.
        Cb: The targets', (m, m).
        M: Costs between the spaces, (n, m).
            The value is then `(1 - alpha) * linear + alpha * quadratic`.
        a: Weights of the sources, uniform with mass 1 if missing.
        b: Weights of the targets.
        alpha: Between 0 and 1.
        reg: The weight of `KL(P | a x b)`, or `"auto"`.
        rank: Of the plan, or `"auto"`.
        max_rank: The budget for `rank="auto"`.
        **options: See `Options`.
    """
    ranks = Ranks.read(rank, max_rank, reg)
    settings = _read_options(options, ranks, Ca, Cb, M, a, b)
    with settings.backend.running():
        A, B = _structure(Ca, "Ca", settings), _structure(Cb, "Cb", settings)
        between = None if M is None else read_matrix(M, settings.backend)
        given = _Structures(A, B, (A.matrix.shape[0], B.matrix.shape[0]), between, alpha, Space())
        result = _solve(given, a, b, reg, ranks, settings)
    return warned(result)


def solve_gromov_sample(
    X_a: ArrayLike,
    X_b: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    metric: Metric = "sqeuclidean",
    M: Any = None,
    features: tuple[ArrayLike, ArrayLike] | None = None,
    alpha: float = 0.5,
    reg: Reg = None,
    rank: Rank = None,
    max_rank: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """As `solve_gromov`, where `metric` gives each cloud's structure. Their dimensions may differ.

    With `rank` it needs no n x n array. In place of `M`, `features` is a pair of (n, k) and (m, k)
    arrays, compared by their squared Euclidean distance.
    """
    ranks = Ranks.read(rank, max_rank, reg)
    settings = _read_options(options, ranks, X_a, X_b, M, a, b)
    backend, placement = settings.backend, settings.placement
    if M is not None and features is not None:
        raise ValueError("M and features each set the cost between the spaces: give only one")
    with backend.running():
        source, target = Cloud.read(X_a, "X_a", backend), Cloud.read(X_b, "X_b", backend)
        costs = [Clouds(each, each, metric, backend, placement).read() for each in (source, target)]
        if any(each.batch is not None or each.forbids for each in costs):
            raise ValueError(
                "Gromov-Wasserstein takes finite costs, and points of shape (n, d), not a batch"
            )
        between = None if M is None else read_matrix(M, backend)
        if features is not None:
            if len(features) != 2:
                raise ValueError("features must be a pair: one for X_a and one for X_b")
            first, second = (
                Cloud.read(each, f"features[{k}]", backend) for k, each in enumerate(features)
            )
            between = Clouds(first, second, "sqeuclidean", backend, placement).read()
        A, B = (product_of(each.geometry, symmetric=not callable(metric)) for each in costs)
        space = _Apart(source, target, metric, backend, placement)
        given = _Structures(
            A, B, (source.points.shape[1], target.points.shape[1]), between, alpha, space
        )
        result = _solve(given, a, b, reg, ranks, settings)
    return warned(result)


class _Apart(Clouds):
    """Two clouds in spaces of their own."""

    def map(self, plan: Coupling, points: Any, *, batched: bool) -> Array:
        if points is not None:
            raise ValueError("map cannot move new points between two spaces: it knows only X_a")
        targets = self._targets(plan)
        return targets[..., 0] if len(self.target.shape) == 1 else targets

    def interpolate(self, plan: Coupling, t: float) -> Array:
        raise ValueError("interpolate needs one space, but Gromov-Wasserstein has two: use map")


def _read_options(options: Options, ranks: Ranks | None, *arrays: Any) -> Settings:
    refuse(options, "Gromov-Wasserstein", "marginals", "potentials_init")
    return read_options(options, *arrays, methods=LOW_RANK_METHODS if ranks else (METHOD,))


def _structure(given: Any, name: str, settings: Settings) -> Stored:
    from scipy.sparse import csr_array

    backend = settings.backend
    matrix: Any
    if hasattr(given, "tocsr") and given.ndim == 2:
        matrix = csr_array(given.get() if on_device(getattr(given, "data", None)) else given)
        matrix = csr_array(
            (
                as_finite(matrix.data, f"{name}.data").astype(np.float64),
                matrix.indices,
                matrix.indptr,
            ),
            matrix.shape,
        )
        matrix = backend.asarray(matrix.toarray()) if backend.on_device else matrix
    else:
        matrix = backend.asarray(as_finite(given, name)).astype(np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(f"{name} has shape {matrix.shape}, but it needs (n, n), not empty")
    if (size := float(abs(matrix).max())) > 1e100:
        raise ValueError(
            f"{name} has an entry of size {size:g}, whose square might overflow: rescale it"
        )
    return Stored(matrix, float(abs(matrix - matrix.T).max()) <= 1e-14 * size)


def _solve(
    given: _Structures, a: Any, b: Any, reg: Reg, ranks: Ranks | None, settings: Settings
) -> Result:
    (n, m), between = given.sizes, given.between
    if not 0 <= given.alpha <= 1:
        raise ValueError(f"alpha must be between 0 and 1, not {given.alpha}")
    given = replace(given, alpha=1.0 if between is None else float(given.alpha))
    if between is not None and (between.geometry.shape != (1, n, m) or between.forbids):
        raise ValueError(
            "the cost between the spaces has shape "
            f"{between.geometry.shape[between.batch is None :]}, but it needs ({n}, {m}), with "
            "every entry finite"
        )
    weights = (
        as_weights(a, "a", n, f"there are {n} sources"),
        as_weights(b, "b", m, f"there are {m} targets"),
    )
    if any(side.batch is not None for side in weights):
        raise ValueError("Gromov-Wasserstein takes one problem, but a or b has a batch's shape")
    no_cost: Any = None
    call = Call(Given(no_cost, None, False, False), weights, given.space, settings)
    if ranks is None:
        return _full(given, call, reg)
    quadratic, linear = Gromov(given.A, given.B), between and Linear(product_of(between.geometry))
    objective = Mixture(linear, quadratic, given.alpha) if linear else quadratic
    posed, found, monitor = search(call, lambda _: objective, ranks, LOW_RANK_STARTS)
    answer = _LowRank(settings, found, quadratic, linear)
    answer.linear_share = 1 - given.alpha
    return Result(answer, monitor, posed.context)


class _LowRank(LowRankAnswer):
    def __init__(
        self, settings: Settings, found: list[Found], quadratic: Gromov, linear: Linear | None
    ) -> None:
        super().__init__(settings.method or LOW_RANK_METHODS[0], found, settings.backend)
        self.quadratic = np.array([max(quadratic(found[0].factors)[0], 0.0)])
        self._linear = np.array([linear(found[0].factors)[0] if linear else 0.0])

    def cost(self) -> Array:
        return self._linear


def _full(given: _Structures, call: Call, reg: Reg) -> Result:
    settings, (n, m) = call.settings, given.sizes
    backend, posed = settings.backend, pose(call, default_tol=DEFAULT_TOL)
    require(8 * PLAN_COPIES * n * m, f"solving for a full {n} x {m} plan", "set rank", backend)
    M = given.between and backend.asarray(given.between.geometry.tables()[0])
    if isinstance(reg, str) and reg == "auto":
        reg = _automatic_reg(given, M, posed)
    eps, tol = 0.0 if is_exact(reg) else positive(reg, "reg"), posed.context.tol
    marginals: Any = posed.marginals
    problem = Problem(
        given.A, given.B, M, given.alpha, eps, posed.a[0], posed.b[0], marginals, backend
    )
    inner = replace(settings, marginals=marginals, method=None, progress=False, max_iter=10_000)
    inner = replace(
        inner,
        tol=min(posed.aim, 1e-4) / 2,
        placement=Placement("cupy" if backend.on_device else None),
    )
    source, target = (Weights(side[0], False, SAME_MASS) for side in (posed.a, posed.b))

    def solve(costs: Array, potentials: tuple[Array, Array] | None) -> Linearised:
        cost = Given(
            DenseGeometry(Dense(costs.ravel().reshape(1, n, m)), backend), None, False, False
        )
        solved = route(
            Call(cost, (source, target), Space(), replace(inner, potentials_init=potentials)), eps
        )
        plan = (
            solved.plan if eps or backend.on_device or n * m < SPARSE_FROM else solved.sparse_plan
        )
        return Linearised(plan, solved.potentials, solved.marginal_error)

    with reporting(settings.progress, eps, tol) as report:
        reached = problem.solve(
            solve, tol, Monitor(settings.max_iter, report), generator(settings.random_state)
        )
    return Result(_Full(problem, reached), reached.monitor, posed.context)


def _automatic_reg(given: _Structures, M: Array | None, posed: Posed) -> float:
    """A twentieth of how much the linearised cost can vary."""
    spreads = []
    for structure, weights in ((given.A, posed.a[0]), (given.B, posed.b[0])):
        shares = weights / weights.sum()
        variance = (
            shares @ structure.squared_times(shares)
            - (structure.times(shares[None])[0] @ shares) ** 2
        )
        spreads.append(max(float(variance), 0.0) ** 0.5)
    linear = 0.0 if M is None else (1 - given.alpha) * float(M.std())
    return (
        AUTO_SHARE * (2 * given.alpha * spreads[0] * spreads[1] * float(posed.a.sum()) + linear)
        or 1.0
    )


class _Full(Answer):
    saved = ("sparse_plan",)
    method, local, gap_name = METHOD, True, "share of the value that the last step gained"

    def __init__(self, problem: Problem, reached: Reached) -> None:
        self._plan, self._reached = DensePlan(problem.backend, reached.plan[None]), reached
        self.value, self.quadratic = np.array([reached.value]), np.array([reached.quadratic])
        self.reg, self.gap = problem.reg or None, reached.residual
        self.linear_share = 1 - problem.alpha
        sides = zip(
            problem.marginals, (self._plan, self._plan.T), (problem.a, problem.b), strict=True
        )
        broken = sum(
            side.violation(plan.row_sums(), weights[None]) for side, plan, weights in sides
        )
        self.errors = np.array([max(float(np.sum(broken) / problem.a.sum()), reached.last.error)])

    @property
    def plan(self) -> DensePlan:
        return self._plan

    def cost(self) -> Array:
        return np.array([self._reached.linear])

    def potentials(self) -> tuple[Array, Array]:
        f, g = self._reached.last.potentials
        return f[None], g[None]
