"""Takes a checked call through the low-rank solver, and `solve_low_rank` for a user's objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.diagnosis import warned
from gpuot.api.entropic import is_exact
from gpuot.api.inputs import as_finite, as_weights, count
from gpuot.api.matrices import Given
from gpuot.api.memory import require
from gpuot.api.options import Options, Settings, generator, read_options
from gpuot.api.posing import Call, Posed, Reg, pose
from gpuot.api.progress import reporting
from gpuot.api.result import Result
from gpuot.api.space import Space
from gpuot.backends.costs import Array
from gpuot.geometry.products import product_of
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic import problem as entropic
from gpuot.solvers.entropic.bounds import lower_bound
from gpuot.solvers.entropic.marginals import KL, AtMost, Exact, Partial
from gpuot.solvers.lowrank.answer import LowRankAnswer
from gpuot.solvers.lowrank.manifold import Factors
from gpuot.solvers.lowrank.objectives import Linear, Objective
from gpuot.solvers.lowrank.optimisers import OPTIMISERS
from gpuot.solvers.lowrank.solve import Found, Problem, Search

type Rank = int | Literal["auto"] | None
type Smooth = Callable[[Array, Array, Array], tuple[float, ArrayLike, ArrayLike, ArrayLike]]

LOW_RANK_METHODS = tuple(OPTIMISERS)
DEFAULT_TOL, DEFAULT_MAX_RANK = 3e-4, 50
BYTES_PER_ENTRY = 100  # of the factors, with all that an optimiser keeps


@dataclass(frozen=True)
class Ranks:
    """A call's `rank` and `max_rank`."""

    rank: int
    automatic: bool

    @classmethod
    def read(cls, rank: Rank, max_rank: int | None, reg: Reg = None) -> "Ranks | None":
        """None for a full plan."""
        automatic = isinstance(rank, str) and rank == "auto"
        if max_rank is not None and not automatic:
            raise ValueError("max_rank is the budget of rank='auto': set that too")
        if rank is not None and not is_exact(reg):
            raise ValueError("rank and reg each regularise the plan: give only one of them")
        if automatic:
            return cls(
                DEFAULT_MAX_RANK if max_rank is None else count(max_rank, "max_rank", 1), True
            )
        return None if rank is None else cls(count(rank, "rank", 1), False)


def search(
    call: Call, objectives: Callable[[int], Objective], ranks: Ranks, starts: int = 1
) -> tuple[Posed, list[Found], Monitor]:
    """Solve each problem of a batch. Call it inside `backend.running()`."""
    settings, posed = call.settings, pose(call, host=True, default_tol=DEFAULT_TOL)
    source, target = posed.marginals
    if not isinstance(source, Exact | KL | AtMost) or not isinstance(target, Exact | KL | Partial):
        raise ValueError("rank cannot be combined with TV marginals, or with marginals of your own")
    if call.cost.forbids:
        raise ValueError("rank needs every cost to be finite, since a low-rank plan uses all pairs")
    if posed.g is not None or (ranks.automatic and len(posed.a) > 1):
        raise ValueError("rank cannot take potentials_init, and rank='auto' cannot take a batch")
    points = posed.a.shape[1] + posed.b.shape[1]
    what = f"rank {ranks.rank} on {points} points"
    require(BYTES_PER_ENTRY * points * ranks.rank, what, "lower the rank", settings.backend)
    optimiser, found = OPTIMISERS[settings.method or LOW_RANK_METHODS[0]], []
    with reporting(settings.progress, 0.0, posed.context.tol) as report:
        monitor = Monitor(settings.max_iter, report)
        for index, (a, b) in enumerate(zip(posed.a, posed.b, strict=True)):
            problem = Problem(
                objectives(index),
                a,
                b,
                (source, target),
                settings.backend,
                min(posed.aim / 10, 1e-8),
            )
            seeker = Search(
                ranks.rank, ranks.automatic, optimiser, starts, generator(settings.random_state)
            )
            found.append(seeker.solve(problem, posed.context.tol, monitor.branch()))
    return posed, found, monitor


def solve_linear(call: Call, ranks: Ranks) -> Result:
    """Call it inside `backend.running()`."""
    geometry = call.cost.geometry
    posed, found, monitor = search(call, lambda k: Linear(product_of(geometry.problem(k))), ranks)
    return Result(_LinearAnswer(call, posed, found), monitor, posed.context)


class _LinearAnswer(LowRankAnswer):
    def __init__(self, call: Call, posed: Posed, found: list[Found]) -> None:
        super().__init__(call.settings.method or LOW_RANK_METHODS[0], found, call.settings.backend)
        weights = (
            call.settings.backend.asarray(np.array(side, order="C")) for side in (posed.a, posed.b)
        )
        source, target = map(entropic.Side, posed.marginals, weights)
        self._full = entropic.Problem(call.cost.geometry, source, target)

    def cost(self) -> Array:
        geometry = self._full.geometry
        return np.array(
            [
                Linear(product_of(geometry.problem(k)))(each.factors)[0]
                for k, each in enumerate(self._found)
            ]
        )

    def bounds(self) -> tuple[Array, Array]:
        """The projector's multipliers are potentials for the full problem, once made feasible."""
        g = self.potentials()[1]
        scale = float(np.abs(g).max()) + float(np.abs(self.value).max()) + 1e-290
        return lower_bound(self._full, g, scale), self.value + 1e-9 * np.abs(self.value)


@dataclass(frozen=True)
class _Users(Objective):
    function: Smooth
    settings: Settings

    def __call__(self, factors: Factors) -> tuple[float, Factors]:
        placement, backend = self.settings.placement, self.settings.backend
        value, *slopes = self.function(
            *(placement.deliver(each.T.copy(), backend) for each in factors)
        )
        checked = [
            backend.asarray(as_finite(each, "the objective's gradient")).T for each in slopes
        ]
        if [each.shape for each in checked] != [each.shape for each in factors]:
            raise ValueError(
                "objective must return a value, and gradients with the shapes of U, V and g"
            )
        return float(as_finite(value, "the objective's value")), Factors(*checked)


def solve_low_rank(
    objective: Smooth,
    a: ArrayLike,
    b: ArrayLike,
    rank: Rank,
    *,
    max_rank: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Minimise a smooth function of your own over the couplings `U diag(1/g) V^T`.

    Args:
        objective: From `U` (n, r), `V` (m, r) and `g` (r,) to the value and its three partial
            derivatives. It is called with other ranks too, up to twice the one asked for.
        a: Weights of the sources, (n,).
        b: Weights of the targets, (m,).
        rank: A whole number, or `"auto"`.
        max_rank: The budget for `"auto"`.
        **options: See `Options`.
    """
    settings, ranks = (
        read_options(options, a, b, methods=LOW_RANK_METHODS),
        Ranks.read(rank, max_rank),
    )
    if ranks is None:
        raise ValueError("rank must be a whole number or 'auto', not None")
    with settings.backend.running():
        source, target = (
            as_weights(w, name, np.shape(w)[-1] if np.ndim(w) else 1, "it lists the points")
            for w, name in ((a, "a"), (b, "b"))
        )
        no_cost: Any = None
        call = Call(Given(no_cost, None, False, False), (source, target), Space(), settings)
        posed, found, monitor = search(call, lambda _: _Users(objective, settings), ranks)
        result = Result(
            LowRankAnswer(settings.method or LOW_RANK_METHODS[0], found, settings.backend),
            monitor,
            posed.context,
        )
    return warned(result)
