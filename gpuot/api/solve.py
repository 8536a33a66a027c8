"""`solve`, `solve_sample` and `solve_grid`."""

from typing import Any, Unpack

from numpy.typing import ArrayLike

from gpuot.api.clouds import Cloud, Clouds, Metric
from gpuot.api.diagnosis import warned
from gpuot.api.entropic import Reg, solve_entropic
from gpuot.api.grids import (
    Grid,
    GridMetric,
    Periodic,
    Spacing,
    common_shape,
    read_images,
    read_lattice,
)
from gpuot.api.inputs import Weights, as_finite, as_weights
from gpuot.api.matrices import Given, read_matrix
from gpuot.api.options import METHODS, Options, read_options
from gpuot.api.result import Result
from gpuot.api.space import Space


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
    settings = read_options(options, M, a, b)
    with settings.backend.running():
        cost = read_matrix(M, settings.backend)
        described = f"M has shape {cost.geometry.shape[cost.batch is None :]}"
        weights = _weights(a, b, cost, described, described)
        result = solve_entropic(cost, weights, Space(), reg, settings)
    return warned(result)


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
    with settings.backend.running():
        source, target = (
            Cloud.read(X_a, "X_a", settings.backend),
            Cloud.read(X_b, "X_b", settings.backend),
        )
        clouds = Clouds(source, target, metric, settings.backend, settings.placement)
        described = f"X_a has shape {source.shape}", f"X_b has shape {target.shape}"
        cost = clouds.read()
        weights = _weights(a, b, cost, *described)
        result = solve_entropic(cost, weights, clouds, reg, settings, debias=debias)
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
        reg: The weight of `KL(P | a x b)`, in cost units, or `"auto"`.
        spacing: The distance between neighbouring cells: one number, or one for each axis.
        periodic: Whether the axes wrap round: one answer, or one for each axis.
        normalize: Scale both arrays to mass 1 first.
        debias: Make `value` the Sinkhorn divergence.
        batch: The first axis lists problems. One of the arrays may go without it.
        **options: See `Options`. `method="fft"` refuses what the FFT cannot do accurately.
    """
    settings = read_options(options, a, b, methods=(*METHODS, "fft"))
    with settings.backend.running():
        arrays = as_finite(a, "a"), as_finite(b, "b")
        shape = common_shape(*arrays, batch=batch)
        grid = Grid.read(read_lattice(shape, spacing, periodic), metric, settings)
        source, target = (
            read_images(*side, len(shape), normalize=normalize)
            for side in zip(arrays, (a, b), "ab", strict=True)
        )
        result = solve_entropic(grid.cost, (source, target), grid, reg, settings, debias=debias)
    return warned(result)


def _weights(a: Any, b: Any, cost: Given, *described: str) -> tuple[Weights, Weights]:
    given_a, given_b = map(as_weights, (a, b), "ab", cost.geometry.shape[1:], described)
    return given_a, given_b
