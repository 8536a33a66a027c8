"""One entropic problem whose source points are spread over the ranks."""

import hashlib
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.clouds import Cloud, check_reach, norm_and_power
from gpuot.api.diagnosis import Diagnosed, warned
from gpuot.api.entropic import read_reg
from gpuot.api.inputs import as_finite, as_weights
from gpuot.api.matrices import Given
from gpuot.api.options import Options, read_options, refuse
from gpuot.api.placement import on_host
from gpuot.api.posing import Call, Reg, pose
from gpuot.api.progress import reporting
from gpuot.api.space import Space
from gpuot.backends.costs import Array, Points
from gpuot.distributed.geometry import Sharded
from gpuot.distributed.ranks import Ranks
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.plan import Solution
from gpuot.solvers.entropic.problem import Problem, Side
from gpuot.solvers.entropic.solve import solve


class ShardResult(Diagnosed):
    """The whole value and diagnostics, and this rank's part of the rest. It needs no other rank.

    Attributes:
        value: As for `gpuot.solve_sample`.
        potential_a: At this rank's sources.
        potential_b: At all the targets.
        collectives: How many this rank took part in.
        bytes_sent: What it gave to them.
    """

    def __init__(
        self,
        call: Call,
        geometry: Sharded,
        solution: Solution,
        monitor: Monitor,
        tol: float,
        mismatch: float,
        ratio: Array | None,
    ) -> None:
        settings, iterate, eps = call.settings, solution.iterate, solution.eps
        super().__init__(
            settings, monitor, "sinkhorn", eps, tol, float(iterate.error[0]) + mismatch
        )
        self._settings, self._local, self._targets = settings, geometry.local, geometry.cost.y
        self._column = solution.problem.target.fold(solution.g, eps)
        self.value = float(solution.value[0])
        self.potential_a = self._array(iterate.f[0, geometry.own].copy())
        self.potential_b = self._array(
            solution.g[0] + (0.0 if ratio is None else eps * np.log(ratio[0]))
        )
        self.collectives, self.bytes_sent = geometry.ranks.collectives, geometry.ranks.bytes_sent
        self._check_marginals(float(iterate.rounding[0]))

    def _array(self, array: Array) -> Array:
        return self._settings.placement.deliver(array, self._settings.backend)

    def map(self) -> Array:
        """The mean target of each of this rank's sources, (n, d)."""
        if self._local is None:
            return self._array(self._targets[0, :0])
        with self._settings.backend.running():
            even = (np.ones_like(self._column, shape=(1, size)) for size in self._local.shape[1:])
            return self._array(
                self._local.for_products(*even).average(
                    self._column, self._targets, self.reg or 0.0
                )[1][0]
            )

    def __repr__(self) -> str:
        return self._described(f"value={self.value:.9g}")


def solve_sample(
    X_a: ArrayLike,
    X_b: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    metric: str | float = "sqeuclidean",
    reg: Reg = "auto",
    *,
    comm: Any = None,
    **options: Unpack[Options],
) -> ShardResult:
    """`gpuot.solve_sample` with `reg`, where each rank holds only its share of the sources.

    Args:
        X_a: This rank's sources, (n, d). Shares may be unequal, or empty.
        X_b: All the targets, the same on every rank.
        a: The weights of this rank's sources. If missing on all, the whole has mass 1.
        b: The targets' weights.
        metric: `"sqeuclidean"`, `"euclidean"`, `"cityblock"` or a power.
        reg: A positive number, or `"auto"`.
        comm: An mpi4py communicator. By default, the whole job.
        **options: See `Options`. Only rank 0 shows a bar.
    """
    ranks = Ranks.of(comm)
    with ranks.together():
        refuse(options, "a distributed solve", "marginals", "potentials_init")
        options["backend"] = ranks.take_hardware(options.get("backend"))
        settings = read_options(options, X_a, X_b, a, b, methods=("sinkhorn",))
        backend = settings.backend
        with backend.running():
            call, geometry = _read(ranks, X_a, X_b, a, b, metric, reg, settings)
            posed = pose(call)
            source, target = map(Side, posed.marginals, (posed.a, posed.b))
            problem = Problem(geometry.accurate_to(posed.aim), source, target)
            eps, context = read_reg(reg, problem), posed.context
            shown = settings.progress is not True or ranks.comm.rank == 0
            with reporting(shown and settings.progress, eps, context.tol) as report:
                monitor = Monitor(settings.max_iter, report)
                solution = Solution(problem, solve(problem, eps, posed.aim, monitor), eps)
            result = ShardResult(
                call,
                geometry.accurate_to(posed.aim),
                solution,
                monitor,
                context.tol,
                context.mass_mismatch,
                context.mass_ratio,
            )
    return warned(result)


def _read(
    ranks: Ranks, X_a: Any, X_b: Any, a: Any, b: Any, metric: Any, reg: Reg, settings: Any
) -> tuple[Call, Sharded]:
    backend = settings.backend
    if callable(metric) or metric == "cosine":
        raise ValueError("a distributed solve needs a metric that is a power of a distance")
    target, given = Cloud.read(X_b, "X_b", backend), as_finite(X_a, "X_a")
    axes, (norm, power) = target.points.shape[2], norm_and_power(metric)
    if target.batch is not None or (given.size and given.shape[1:] != target.shape[1:]):
        raise ValueError(
            f"X_a has shape {given.shape} and X_b has shape {target.shape}, but they need (n, d) "
            "and (m, d)"
        )
    x = backend.asarray(given).astype(np.float64).reshape(1, -1, axes)
    own = None if a is None else on_host(as_finite(a, "a"))
    if own is not None and own.shape != (x.shape[1],):
        raise ValueError(f"a has shape {own.shape}, but X_a has shape {given.shape}")
    wanted = as_weights(b, "b", target.points.shape[1], f"X_b has shape {target.shape}")
    if wanted.batch is not None:
        raise ValueError("a distributed solve takes one problem, but b has a batch's shape")

    digest = hashlib.sha256(
        on_host(target.points).tobytes() + on_host(wanted.array).tobytes()
    ).digest()
    common, single = (
        (digest, norm, power, reg, settings.marginals, settings.tol, settings.max_iter),
        given.dtype == np.float32 or not given.size,
    )
    commons, counts, weights, singles = zip(
        *ranks.gather((common, x.shape[1], own, single)), strict=True
    )
    if any(each != common for each in commons):
        raise ValueError("X_b, b, metric, reg and the options must be the same on every rank")
    held = [each for each, count in zip(weights, counts, strict=True) if count]
    if not held or len({each is None for each in held}) > 1:
        raise ValueError(
            "X_a must have points on some rank, and a must be given on all of those or on none"
        )
    source = as_weights(None if held[0] is None else np.concatenate(held), "a", sum(counts), "")
    check_reach(
        float(np.abs(np.concatenate([x, target.points], axis=1) - target.points[:, :1]).max()),
        power,
    )
    geometry = Sharded.of(ranks, np.array(counts), Points(x, target.points, norm, power), backend)
    return Call(
        Given(geometry, None, all(singles) and target.single, False),
        (source, wanted),
        Space(),
        settings,
    ), geometry
