"""What a solve returns."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Concatenate, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api import tables
from gpuot.api.clouds import Cloud, Clouds
from gpuot.api.inputs import as_array, as_finite, count
from gpuot.api.matrices import Loan
from gpuot.api.options import Seed, Settings, generator
from gpuot.backends.costs import Array
from gpuot.solvers.driver import Monitor, Step
from gpuot.solvers.entropic.annealing import NEAR_ROUNDING
from gpuot.solvers.entropic.bounds import contraction, lower_bound, upper_bound
from gpuot.solvers.entropic.plan import Plan, Solution

type Scalar = Any  # a float for one problem, and an array for a batch


class Outcome(NamedTuple):
    """What a method found. The first solution is the one that the result describes."""

    solutions: list[Solution]
    value: Array
    bounds: tuple[Array, Array] | None = None
    gap: float = 0.0  # between those bounds, relative


@dataclass(frozen=True)
class Context:
    """What the result must know of the call."""

    settings: Settings
    tol: float
    batched: bool
    mass_ratio: Array | None  # what `b` was scaled by
    mass_mismatch: float  # the part of that which counts as error
    clouds: Clouds | None
    loan: Loan | None


def _reads_cost[**P, R](
    method: Callable[Concatenate["Result", P], R],
) -> Callable[Concatenate["Result", P], R]:
    @functools.wraps(method)
    def guarded(self: "Result", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._backend.running():
            if self._context.loan is not None:
                self._context.loan.check_unchanged()
            return method(self, *args, **kwargs)

    return guarded


class Result:
    """The answer to a transport problem, and whether to trust it.

    For a batch, values and arrays gain a leading axis, and the diagnostics describe the worst
    problem. Whatever takes a pass over the cost is worked out when it is first asked for.

    Attributes:
        value: The objective: `<C, P> + reg KL(P | a x b)`, plus any marginal penalties.
        converged: Whether `tol` holds in float64.
        marginal_error: The L1 error of both marginals over the plan's mass, with room for rounding.
        marginal_errors: That error for each problem of a batch.
        n_iter: The number of Sinkhorn iterations.
        history: Each iteration's `Step`.
        status: `"converged"`, or why not and what to change.
    """

    value_quad = None
    factors = None

    def __init__(self, outcome: Outcome, monitor: Monitor, context: Context) -> None:
        self._outcome, self._solution, self._context = outcome, outcome.solutions[0], context
        self._backend = context.settings.backend
        errors = functools.reduce(np.maximum, (each.iterate.error for each in outcome.solutions))
        errors = errors + context.mass_mismatch
        self.value: Scalar = self._scalar(outcome.value)
        self.marginal_errors: Scalar = self._scalar(errors)
        self.marginal_error: float = float(errors.max())
        self.converged: bool = self.marginal_error <= context.tol and outcome.gap <= context.tol
        self._potentials = self._solution.potentials()
        self.history: list[Step] = monitor.history
        self.n_iter: int = len(monitor.history)
        self.method: str = context.settings.method
        self.backend: str = self._backend.name
        self.reg: float = self._solution.eps
        self.tol: float = context.tol
        self.status: str = "converged" if self.converged else self._why_not()

    def _why_not(self) -> str:
        reached = f"the marginal error is {self.marginal_error:.2g}"
        if self.marginal_error <= self.tol:
            reached = f"the bounds are {self._outcome.gap:.2g} apart"
        rounding = max(float(each.iterate.rounding.max()) for each in self._outcome.solutions)
        max_iter = self._context.settings.max_iter
        if self.n_iter < max_iter and (
            self._outcome.bounds or not NEAR_ROUNDING * rounding < self.marginal_error
        ):
            cause = (
                "float64 can resolve no more at this reg. "
                "Raise tol or reg, or shrink the largest costs"
            )
        else:
            cause = f"it stopped at max_iter={max_iter}. Raise max_iter, tol or reg"
        return f"not converged: {reached}, above tol={self.tol:g}, and {cause}."

    def __repr__(self) -> str:
        value = np.array2string(self._backend.to_host(self._outcome.value), threshold=6)
        return (
            f"Result(value={value if self._context.batched else format(self.value, '.9g')}, "
            f"converged={self.converged}, marginal_error={self.marginal_error:.2g}, "
            f"n_iter={self.n_iter}, status={self.status!r}, method={self.method!r}, "
            f"backend={self.backend!r}, reg={self.reg:.6g})"
        )

    def _scalar(self, array: Array) -> Scalar:
        return self._array(array.copy()) if self._context.batched else float(array[0])

    def _array(self, array: Array) -> Array:
        """A fresh array of ours as the caller wants it."""
        wanted = array if self._context.batched else array[0]
        return self._context.settings.placement.deliver(wanted, self._backend)

    @cached_property
    @_reads_cost
    def value_linear(self) -> Scalar:
        """`<C, P>`."""
        return self._scalar(self._solution.plan.cost())

    @cached_property
    @_reads_cost
    def bounds(self) -> tuple[Scalar, Scalar]:
        """A lower and an upper bound on the unregularised cost, proved whether converged or not."""
        solution = self._solution
        lower, upper = self._outcome.bounds or (
            lower_bound(solution.problem, solution.iterate.plain, solution.eps),
            upper_bound(solution),
        )
        return self._scalar(lower), self._scalar(upper)

    @cached_property
    @_reads_cost
    def contraction(self) -> float | None:
        """The most of the Hilbert distance to the answer that a plain iteration leaves.

        None where the bound is too near one to say anything, as it is at a small `reg`.
        """
        return contraction(self._solution)

    @cached_property
    def potentials(self) -> tuple[Array, Array]:
        """The dual potentials: `P_ij = a_i b_j exp((f_i + g_j - C_ij) / reg)`."""
        f, g = self._potentials
        if self._context.mass_ratio is not None:
            g = g + self.reg * np.log(self._context.mass_ratio)[:, None]
        return self._array(f.copy()), self._array(g.copy())

    @property
    def potential_a(self) -> Array:
        """The potential of the sources."""
        return self.potentials[0]

    @property
    def potential_b(self) -> Array:
        """The potential of the targets."""
        return self.potentials[1]

    @cached_property
    @_reads_cost
    def marginal_a(self) -> Array:
        """The plan's row sums."""
        return self._array(self._solution.plan.row_sums())

    @cached_property
    @_reads_cost
    def marginal_b(self) -> Array:
        """The plan's column sums."""
        return self._array(self._solution.plan.T.row_sums())

    @cached_property
    @_reads_cost
    def plan(self) -> Array:
        """The plan as an array. Raises `MemoryError` if it would take over half the free memory."""
        return self._array(tables.dense(self._solution.plan))

    @cached_property
    @_reads_cost
    def sparse_plan(self) -> Any:
        """The entries above 1e-12 of their row's sum: a SciPy CSR array, or a list of them."""
        plans = tables.sparse(self._solution.plan)
        return plans if self._context.batched else plans[0]

    @_reads_cost
    def apply(self, v: ArrayLike, *, transpose: bool = False) -> Array:
        """`P @ v`, or `P.T @ v`, for a vector or for a matrix with one row a point."""
        plan = self._solution.plan.T if transpose else self._solution.plan
        return self._product(Plan.times, plan, as_finite(v, "v"), "v")

    @_reads_cost
    def push(self, values: ArrayLike) -> Array:
        """Carry something known at the sources to the targets.

        Numbers come back as each target's mean over the mass that it receives. Labels (strings,
        categories, booleans, or one integer a point) come back as the one that sends it most.
        """
        plan, given = self._solution.plan.T, as_array(values, "values")
        one_each = given.shape in (plan.column.shape[1:], plan.column.shape * self._context.batched)
        categorical = hasattr(getattr(values, "dtype", None), "categories")
        if one_each and (categorical or given.dtype.kind != "f"):
            labels = tables.vote(plan, given.reshape(-1, given.shape[-1]))
            return labels if self._context.batched else labels[0]
        return self._product(Plan.row_means, plan, as_finite(values, "values"), "values")

    def _product(
        self, product: Callable[[Plan, Array], Array], plan: Plan, values: Array, name: str
    ) -> Array:
        problems, size = plan.column.shape
        leading = 2 if self._context.batched and values.shape[:2] == (problems, size) else 1
        if values.shape[leading - 1 : leading] != (size,):
            raise ValueError(
                f"{name} has shape {values.shape}, but it needs one row for each of {size} points"
            )
        channels = values.reshape(problems if leading == 2 else 1, size, -1).astype(np.float64)
        result = product(plan, self._backend.asarray(channels))
        return self._array(result.reshape(*result.shape[:2], *values.shape[leading:]))

    def map(self, points: ArrayLike | None = None) -> Array:
        """The mean target of each source, or of new points: the barycentric map."""
        return self._moved(points, 1.0, "map")

    def interpolate(self, t: float) -> Array:
        """The sources, a share `t` of the way to their `map`. Their weights are `marginal_a`."""
        if not 0 <= t <= 1:
            raise ValueError(f"t must be between 0 and 1, not {t}")
        return self._moved(None, t, "interpolate")

    @_reads_cost
    def _moved(self, points: ArrayLike | None, t: float, wanted: str) -> Array:
        clouds, plan = self._context.clouds, self._solution.plan
        if clouds is None:
            raise ValueError(
                f"{wanted} needs points, which a cost matrix lacks: use solve_sample or apply"
            )
        if points is not None:
            source = Cloud.read(points, "points", self._backend)
            if source.batch not in (None, len(plan.column) if self._context.batched else None):
                raise ValueError(f"points has shape {source.shape}, which does not fit this batch")
            clouds = replace(clouds, source=source)
            geometry = clouds.read(cached=False).geometry
            even = np.ones_like(plan.column, shape=geometry.shape[:2])
            plan = replace(
                plan, geometry=geometry.for_products(even, self._solution.problem.target.weights)
            )
        moved = (1 - t) * clouds.source.points + t * plan.row_means(clouds.target.points)
        return self._array(moved[..., 0] if len(clouds.source.shape) == 1 else moved)

    @_reads_cost
    def sample(self, k: int, *, random_state: Seed = None) -> Array:
        """`k` pairs of a source's and a target's index, (k, 2), drawn from the plan."""
        k, plan = count(k, "k", 0), self._solution.plan
        random = self._random if random_state is None else generator(random_state)
        pairs = np.stack([plan.single(index).sample(k, random) for index in range(len(plan.row))])
        return self._array(self._backend.asarray(pairs))

    @cached_property
    def _random(self) -> np.random.Generator:
        return generator(self._context.settings.random_state)
