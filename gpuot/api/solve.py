"""The calls that solve one linear transport problem, or a batch of them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

from numpy.typing import ArrayLike

from gpuot.api.circle import Circle
from gpuot.api.clouds import Cloud, Clouds, Metric
from gpuot.api.diagnosis import warned
from gpuot.api.entropic import is_exact, solve_entropic
from gpuot.api.grids import (
    Grid,
    GridMetric,
    Periodic,
    Spacing,
    common_shape,
    read_images,
    read_lattice,
)
from gpuot.api.inputs import Weights, as_finite, as_weights, positive
from gpuot.api.lowrank import LOW_RANK_METHODS, Rank, Ranks, solve_linear
from gpuot.api.matrices import Given, read_matrix
from gpuot.api.options import (
    EXACT_METHODS,
    FLOW_METHODS,
    GRID_METHODS,
    METHODS,
    Options,
    read_options,
)
from gpuot.api.posing import Call, Reg
from gpuot.api.result import Result
from gpuot.api.space import Space
from gpuot.solvers.entropic.marginals import AtMost, Partial


def solve(
    M: Any,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    reg: Reg = None,
    *,
    rank: Rank = None,
    max_rank: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """Transport the weights `a` to the weights `b` at the costs `M`.

    Args:
        M: Costs, (n, m) or a batch (B, n, m), where `inf` forbids a pair; or a SciPy sparse
            matrix, where an absent pair is forbidden and a stored zero is free.
        a: Weights of the rows, (n,) or (B, n). Uniform with mass 1 if missing.
        b: Weights of the columns, (m,) or (B, m).
        reg: The weight of `KL(P | a x b)`, in cost units, or `"auto"`. None is exact.
        rank: As for `solve_sample`.
        max_rank: The budget for `rank="auto"`.
        **options: See `Options`.
    """
    ranks = Ranks.read(rank, max_rank, reg)
    if reg is None and not ranks and not options and (result := _quick()(M, a, b)):
        return warned(result)
    settings = read_options(
        options, M, a, b, methods=LOW_RANK_METHODS if ranks else METHODS, resumable=not ranks
    )
    with settings.backend.running():
        cost = read_matrix(M, settings.backend)
        described = f"M has shape {cost.geometry.shape[cost.batch is None :]}"
        weights = _weights(a, b, cost, described, described)
        call = Call(cost, weights, Space(), settings)
        result = solve_linear(call, ranks) if ranks else route(call, reg)
    return warned(result)


def solve_assignment(M: Any, **options: Unpack[Options]) -> Result:
    """Match rows to columns, one to one and as many as the shorter side has, at the least sum.

    The result's `permutation` is each row's column, or -1, and its `value` is that sum.

    Args:
        M: Costs, as for `solve`.
        **options: See `Options`, but for those that set the marginals.
    """
    if not options and (result := _quick()(M, None, None, whole=True)):
        return warned(result)
    settings = read_options(options, M, methods=EXACT_METHODS)
    if not settings.balanced:
        raise ValueError("solve_assignment sets the marginals itself: for others, use solve")
    with settings.backend.running():
        cost = read_matrix(M, settings.backend)
        _, n, m = cost.geometry.shape
        if n != m:
            settings = replace(settings, marginals=(AtMost(), Partial(min(n, m))))
        weights = Weights.even(n, 1.0), Weights.even(m, 1.0)
        result = route(Call(cost, weights, Space(), settings), None)
    return warned(result)


def solve_sample(
    X_a: ArrayLike,
    X_b: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    metric: Metric = "sqeuclidean",
    reg: Reg = None,
    *,
    period: float | None = None,
    rank: Rank = None,
    max_rank: int | None = None,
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
        reg: The weight of `KL(P | a x b)`, in cost units, or `"auto"`. None is exact.
        period: Puts (n,) points on a circle of this length.
        rank: Of the plan, in place of `reg`; or `"auto"`, which grows it while that pays.
        max_rank: The budget for `rank="auto"`.
        debias: Make `value` the Sinkhorn divergence.
        **options: See `Options`.
    """
    ranks = Ranks.read(rank, max_rank, reg)
    if ranks and debias:
        raise ValueError("debias cannot be combined with rank")
    settings = read_options(
        options, X_a, X_b, a, b, methods=LOW_RANK_METHODS if ranks else METHODS, resumable=not ranks
    )
    with settings.backend.running():
        source, target = (
            Cloud.read(X_a, "X_a", settings.backend),
            Cloud.read(X_b, "X_b", settings.backend),
        )
        given = source, target, metric, settings.backend, settings.placement
        clouds = Clouds(*given) if period is None else Circle(*given, positive(period, "period"))
        described = f"X_a has shape {source.shape}", f"X_b has shape {target.shape}"
        cost = clouds.read()
        weights = _weights(a, b, cost, *described)
        call = Call(cost, weights, clouds, settings)
        result = solve_linear(call, ranks) if ranks else route(call, reg, debias=debias)
    return warned(result)


def solve_grid(
    a: ArrayLike,
    b: ArrayLike,
    metric: GridMetric = "sqeuclidean",
    reg: Reg = None,
    *,
    spacing: Spacing = 1.0,
    periodic: Periodic = False,
    normalize: bool = False,
    debias: bool = False,
    batch: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Transport one image, volume or histogram to another, in memory linear in the cells.

    Args:
        a: The source's mass in each cell of a grid of 1, 2 or 3 axes.
        b: The target's, on the same grid.
        metric: `"sqeuclidean"`, `"euclidean"`, `"cityblock"`, a power `p` for `|d| ** p`, or a
            function from a (k, axes) NumPy array of displacements `d` to their (k,) costs.
        reg: The weight of `KL(P | a x b)`, in cost units, or `"auto"`. None is exact.
        spacing: The distance between neighbouring cells: one number, or one for each axis.
        periodic: Whether the axes wrap round: one answer, or one for each axis.
        normalize: Scale both arrays to mass 1 first.
        debias: Make `value` the Sinkhorn divergence.
        batch: The first axis lists problems. One of the arrays may go without it.
        **options: See `Options`. `method="fft"` refuses what the FFT cannot do accurately.
    """
    settings = read_options(options, a, b, methods=GRID_METHODS, resumable=True)
    with settings.backend.running():
        arrays = as_finite(a, "a"), as_finite(b, "b")
        shape = common_shape(*arrays, batch=batch)
        grid = Grid.read(read_lattice(shape, spacing, periodic), metric, settings)
        source, target = (
            read_images(*side, len(shape), normalize=normalize)
            for side in zip(arrays, (a, b), "ab", strict=True)
        )
        result = route(Call(grid.cost, (source, target), grid, settings), reg, debias=debias)
    return warned(result)


@functools.cache
def _quick() -> Callable[..., Result | None]:
    from gpuot.api.quick import solve_quickly  # it imports Numba

    return solve_quickly


def route(call: Call, reg: Reg, *, debias: bool = False) -> Result:
    """To the exact or the entropic solvers. Call it inside `backend.running()`."""
    method = call.settings.method
    if call.settings.checkpoint is not None and (is_exact(reg) or debias or method == "proximal"):
        raise ValueError(
            "checkpoint needs reg, and cannot be combined with debias or method='proximal'"
        )
    if (
        is_exact(reg)
        and isinstance(call.space, Grid)
        and (chosen := call.space.flow_method(call.settings))
    ):
        from gpuot.api.flows import solve_grid_flow  # it imports Numba

        return solve_grid_flow(call, call.space, chosen)
    if is_exact(reg) and method in (None, *EXACT_METHODS):
        from gpuot.api.exact import solve_exact  # it imports Numba

        return solve_exact(call, debias=debias)
    if method in (*EXACT_METHODS, *FLOW_METHODS):
        raise ValueError(f"method={method!r} is exact, so it cannot take reg={reg!r}")
    return solve_entropic(call, reg, debias=debias)


def _weights(a: Any, b: Any, cost: Given, *described: str) -> tuple[Weights, Weights]:
    given_a, given_b = map(as_weights, (a, b), "ab", cost.geometry.shape[1:], described)
    return given_a, given_b
