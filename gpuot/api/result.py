"""What a solve returns."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Concatenate

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api import gradients, storage, tables
from gpuot.api.diagnosis import Diagnosed
from gpuot.api.inputs import Weights, as_array, as_finite, count, share_of_way
from gpuot.api.matrices import Loan
from gpuot.api.options import Seed, Settings, generator
from gpuot.api.space import Space
from gpuot.backends.costs import Array
from gpuot.solvers.answer import Answer, Coupling
from gpuot.solvers.driver import Monitor, worst

type Scalar = Any  # a float for one problem, and an array for a batch


@dataclass(frozen=True)
class Context:
    """What the result must know of the call."""

    settings: Settings
    tol: float
    batched: bool
    mass_ratio: Array | None  # what `b` was scaled by
    mass_mismatch: float  # the part of that which counts as error
    space: Space
    loan: Loan | None
    weights: tuple[Weights, Weights] | None = None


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


class Result(Diagnosed):
    """The answer to a transport problem, and whether to trust it.

    For a batch, values and arrays gain a leading axis, and the diagnostics describe the worst
    problem. Whatever takes a pass over the cost is worked out when it is first asked for.

    Attributes:
        value: The objective: `<C, P> + reg KL(P | a x b)`, plus any marginal penalties.
        marginal_errors: The marginal error of each problem of a batch.
        value_quad: The Gromov-Wasserstein term; otherwise None.
        local: Whether the problem is not convex, so that `converged` means a local optimum.
        spacing: Between the cells along each axis of a grid; otherwise None.
    """

    def __init__(self, answer: Answer, monitor: Monitor, context: Context) -> None:
        self._answer, self._context, self._backend = answer, context, context.settings.backend
        errors = answer.errors + context.mass_mismatch
        self.value: Scalar = self._scalar(answer.value)
        self.marginal_errors: Scalar = self._scalar(errors)
        super().__init__(
            context.settings, monitor, answer.method, answer.reg, context.tol, worst(errors)
        )
        self.spacing, self.local = context.space.spacing, answer.local
        self.value_quad = None if answer.quadratic is None else self._scalar(answer.quadratic)
        if not self.marginal_error <= self.tol:
            self._check_marginals(answer.rounding)
        elif not answer.gap <= self.tol:
            reached = f"the {answer.gap_name} is {answer.gap:.2g}, above tol={self.tol:g}"
            self._fall_short(reached, by_rounding=True, stall=answer.stall)

    def __repr__(self) -> str:
        value = np.array2string(self._backend.to_host(self._answer.value), threshold=6)
        return self._described(
            f"value={value if self._context.batched else format(self.value, '.9g')}"
            + " (a local optimum)" * self.local
        )

    def _scalar(self, array: Array) -> Scalar:
        return self._array(array.copy()) if self._context.batched else float(array[0])

    def _shaped(self, by_point: Array) -> Array:
        """With the axis of the points laid out as the caller's weights were."""
        problems, size, *channels = by_point.shape
        return by_point.reshape(problems, *self._context.space.shape(size), *channels)

    def _array(self, array: Array) -> Array:
        """A fresh array of ours as the caller wants it."""
        wanted = array if self._context.batched else array[0]
        return self._context.settings.placement.deliver(wanted, self._backend)

    @cached_property
    @_reads_cost
    def value_linear(self) -> Scalar:
        """`<C, P>`."""
        return self._scalar(self._answer.cost())

    @cached_property
    @_reads_cost
    def bounds(self) -> tuple[Scalar, Scalar]:
        """A lower and an upper bound on the unregularised cost, proved whether converged or not."""
        lower, upper = self._answer.bounds()
        return self._scalar(lower), self._scalar(upper)

    @cached_property
    @_reads_cost
    def contraction(self) -> float | None:
        """The most of the Hilbert distance to the answer that a plain iteration leaves.

        None where the bound is too near one to say anything, as it is at a small `reg`.
        """
        return self._answer.contraction()

    @cached_property
    def potentials(self) -> tuple[Array, Array]:
        """The dual potentials: `P_ij = a_i b_j exp((f_i + g_j - C_ij) / reg)`.

        With no `reg`, `f_i + g_j <= C_ij`, with equality where the plan has mass.
        """
        with self._backend.running():
            f, g = self._answer.potentials()
        if self._context.mass_ratio is not None and self.reg:
            g = g + self.reg * np.log(self._context.mass_ratio)[:, None]
        return self._array(self._shaped(f.copy())), self._array(self._shaped(g.copy()))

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
        return self._array(self._shaped(self._answer.marginal(0)))

    @cached_property
    @_reads_cost
    def marginal_b(self) -> Array:
        """The plan's column sums."""
        return self._array(self._shaped(self._answer.marginal(1)))

    @cached_property
    @_reads_cost
    def plan(self) -> Array:
        """The plan as an array. Raises `MemoryError` if it would take over half the free memory."""
        return self._array(tables.dense(self._answer.plan))

    @cached_property
    @_reads_cost
    def sparse_plan(self) -> Any:
        """A SciPy CSR array, or a list. With `reg`, only entries above 1e-12 of their row's sum."""
        plans = tables.sparse(self._answer.plan)
        return plans if self._context.batched else plans[0]

    @cached_property
    @_reads_cost
    def flow(self) -> Any:
        """Where the mass passes, for a cost that is a length.

        On a grid: `(*a.shape, axes)`, the mass that crosses to each next cell times that step.
        On a graph: a SciPy CSR array of the mass that goes from node to node, or a list of them.
        """
        flows = self._answer.flow()
        if isinstance(flows, list):
            return flows if self._context.batched else flows[0]
        return self._array(self._shaped(flows))

    @cached_property
    def factors(self) -> tuple[Array, ...] | None:
        """With `rank`: `(U, V, g)`, where the plan is `U diag(1/g) V^T`."""
        factors = self._answer.factors()
        return factors and tuple(self._array(each.copy()) for each in factors)

    @cached_property
    def gap(self) -> float:
        """The relative optimality residual that was held to `tol`, for methods that have one."""
        return self._answer.gap

    @cached_property
    @_reads_cost
    def permutation(self) -> Array:
        """Each source's target, or -1 if it has none. The plan must be an assignment."""
        plan = self._answer.plan
        partners = tables.permutation(plan) if self.reg is None and self.factors is None else None
        if partners is None:
            raise ValueError(
                "the plan splits mass, so it is no permutation: use sparse_plan, or solve with no "
                "reg and equal weights, as solve_assignment does"
            )
        return self._array(self._shaped(partners))

    @_reads_cost
    def apply(self, v: ArrayLike, *, transpose: bool = False) -> Array:
        """`P @ v`, or `P.T @ v`, for a vector or for a matrix with one row a point."""
        plan = self._answer.plan.T if transpose else self._answer.plan
        return self._product(plan.times, plan, as_finite(v, "v"), "v")

    @_reads_cost
    def push(self, values: ArrayLike) -> Array:
        """Carry something known at the sources to the targets.

        Numbers come back as each target's mean over the mass that it receives. Labels (strings,
        categories, booleans, or one integer a point) come back as the one that sends it most.
        """
        plan, given = self._answer.plan.T, as_array(values, "values")
        problems, _, size = plan.shape
        shape, batched = self._context.space.shape(size), self._context.batched
        one_each = given.shape == shape or (batched and given.shape == (problems, *shape))
        categorical = hasattr(getattr(values, "dtype", None), "categories")
        if one_each and (categorical or given.dtype.kind != "f"):
            labels = self._shaped(tables.vote(plan, given.reshape(-1, size)))
            return labels if batched else labels[0]
        return self._product(plan.row_means, plan, as_finite(values, "values"), "values")

    def _product(
        self, product: Callable[[Array], Array], plan: Coupling, values: Array, name: str
    ) -> Array:
        problems, _, size = plan.shape
        shape = self._context.space.shape(size)
        layouts = [(problems, *shape)] * self._context.batched + [shape, (size,)]
        layout = next((each for each in layouts if values.shape[: len(each)] == each), None)
        if layout is None:
            raise ValueError(
                f"{name} has shape {values.shape}, but it needs one row for each of {size} points"
                + f", or to start with the grid's shape {shape}" * (len(shape) > 1)
            )
        channels = values.reshape(math.prod(layout) // size, size, -1).astype(np.float64)
        result = product(self._backend.asarray(channels))
        result = result.reshape(*result.shape[:2], *values.shape[len(layout) :])
        return self._array(result if layout == (size,) else self._shaped(result))

    @_reads_cost
    def map(self, points: ArrayLike | None = None) -> Array:
        """The mean target of each source, or of new points: the barycentric map.

        On a grid and with no `points`, it is each cell's displacement: shape `(*a.shape, axes)`.
        """
        space, batched = self._context.space, self._context.batched
        return self._array(space.map(self._answer.mover, points, batched=batched))

    @_reads_cost
    def interpolate(self, t: float) -> Array:
        """The sources, a share `t` of the way to their `map`. Their weights are `marginal_a`.

        With no `reg` it is McCann's: a point for each entry of `sparse_plan`, whose `data` are the
        weights. On a grid it is an image, from `marginal_a` at 0 to `marginal_b` at 1.
        """
        return self._array(self._context.space.interpolate(self._answer.mover, share_of_way(t)))

    @_reads_cost
    def sample(self, k: int, *, random_state: Seed = None) -> Array:
        """`k` pairs of a source's and a target's index, (k, 2), drawn from the plan."""
        k, plan = count(k, "k", 0), self._answer.plan
        random = self._random if random_state is None else generator(random_state)
        pairs = np.stack([plan.sample(index, k, random) for index in range(plan.shape[0])])
        return self._array(self._backend.asarray(pairs))

    @_reads_cost
    def gradient(self, name: str) -> Array:
        """Of `value`, in `"a"`, `"b"`, `"X_a"`, `"X_b"` or `"M"`; in a batch, of each problem's.

        Where both marginals are exact, a gradient in the weights holds for changes that keep the
        two masses equal. An automatic `reg` counts as a constant.
        """
        answer, context = self._answer, self._context
        if name in gradients.WEIGHTS:
            return self._array(
                self._shaped(gradients.by_weight(answer, context, gradients.WEIGHTS.index(name)))
            )
        if name in gradients.POINTS:
            return self._array(gradients.by_position(answer, context, gradients.POINTS.index(name)))
        if name != "M":
            raise ValueError(f"name must be 'a', 'b', 'X_a', 'X_b' or 'M', not {name!r}")
        return self._array(answer.linear_share * tables.dense(answer.plan))

    def _batched(self, given: ArrayLike, name: str, shape: tuple[int, ...]) -> Array:
        array = self._backend.asarray(as_finite(given, name)).astype(np.float64)
        if array.shape != (wanted := shape[not self._context.batched :]):
            raise ValueError(f"{name} has shape {array.shape}, but it needs shape {wanted}")
        return array if self._context.batched else array[None]

    @_reads_cost
    def plan_gradient(self, slopes: ArrayLike) -> gradients.PlanGradient:
        """From a function's gradient in an entropic `plan` to its gradients in `M`, `a` and `b`."""
        given = self._batched(slopes, "slopes", self._answer.plan.shape)
        M, a, b = gradients.of_plan(self._answer, self._context, given)
        return gradients.PlanGradient(
            self._array(M), self._array(self._shaped(a)), self._array(self._shaped(b))
        )

    @_reads_cost
    def hessian_product(self, name: str, direction: ArrayLike) -> Array:
        """How an entropic result's gradient in `"X_a"`, `"X_b"` or `"M"` changes in a direction."""
        if name not in (*gradients.POINTS, "M"):
            raise ValueError(f"name must be 'X_a', 'X_b' or 'M', not {name!r}")
        given = self._batched(
            direction, "direction", gradients.shape_of(self._answer, self._context, name)
        )
        return self._array(gradients.hessian_product(self._answer, self._context, name, given))

    @_reads_cost
    def save(self, path: storage.PathLike) -> None:
        """Write the value, the diagnostics and what describes the plan, for `gpuot.load`."""
        arrays: dict[str, Any] = {"history": np.array(self.history, float).reshape(-1, 3)}
        fields = {
            "value": self.value,
            "value_quad": self.value_quad,
            "potential_a": self.potential_a,
            "potential_b": self.potential_b,
        }
        fields |= dict(zip("UVg", self.factors or (), strict=False))
        fields |= {name: getattr(self, name) for name in self._answer.saved}
        for name, value in fields.items():
            if value is not None:
                sparse = isinstance(value, list) or hasattr(value, "tocoo")
                arrays |= storage.packed(name, value if sparse else as_array(value, name))
        storage.write(path, "result", {name: getattr(self, name) for name in storage.FACTS}, arrays)

    @cached_property
    def _random(self) -> np.random.Generator:
        return generator(self._context.settings.random_state)
