"""The c-transform: the highest potential of the sources that a potential of the targets allows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.clouds import Cloud, Clouds, Metric
from gpuot.api.grids import Grid, GridMetric, Periodic, Spacing, common_shape, read_lattice
from gpuot.api.inputs import as_numbers, first
from gpuot.api.matrices import Given, read_matrix
from gpuot.api.options import Settings, read_options
from gpuot.api.placement import on_host
from gpuot.backends.costs import Array


def c_transform(M: Any, g: ArrayLike, *, backend: str | None = None) -> Array:
    """`min_j M[i, j] - g[j]` for each row. An entry of `g` that is `-inf` is left out."""
    settings = read_options({"backend": backend}, M, g)
    with settings.backend.running():
        return _transform(read_matrix(M, settings.backend), _potential(g), settings)


def c_transform_sample(
    X_a: ArrayLike,
    X_b: ArrayLike,
    g: ArrayLike,
    metric: Metric = "sqeuclidean",
    *,
    backend: str | None = None,
) -> Array:
    """As `c_transform` at the points `X_a`, for `g` at the points `X_b`, with no n x m array."""
    settings = read_options({"backend": backend}, X_a, X_b, g)
    with settings.backend.running():
        source, target = (
            Cloud.read(X_a, "X_a", settings.backend),
            Cloud.read(X_b, "X_b", settings.backend),
        )
        clouds = Clouds(source, target, metric, settings.backend, settings.placement)
        return _transform(clouds.read(cached=False), _potential(g), settings)


def c_transform_grid(
    g: ArrayLike,
    metric: GridMetric = "sqeuclidean",
    *,
    spacing: Spacing = 1.0,
    periodic: Periodic = False,
    backend: str | None = None,
) -> Array:
    """As `c_transform` on a grid. It is `N log N` for `"sqeuclidean"` and `"cityblock"`."""
    settings = read_options({"backend": backend}, g)
    with settings.backend.running():
        given = _potential(g)
        grid = Grid.read(
            read_lattice(common_shape(given, given, batch=False), spacing, periodic),
            metric,
            settings,
        )
        return _transform(grid.cost, given.ravel(), settings).reshape(given.shape)


def _potential(g: ArrayLike) -> Array:
    given = on_host(as_numbers(g, "g")).astype(np.float64)
    if not (given < np.inf).all():
        raise ValueError(f"g{first(~(given < np.inf))} is NaN or inf; -inf leaves a point out")
    return given


def _transform(cost: Given, g: Array, settings: Settings) -> Array:
    costs, _, m = cost.geometry.shape
    if g.ndim not in (1, 2) or g.shape[-1] != m or (g.ndim == 2 and costs not in (1, len(g))):
        raise ValueError(f"g has shape {g.shape}, but it needs one entry for each of {m} targets")
    each = np.broadcast_to(g, (max(costs, g.size // m), m))
    least = np.stack(
        [cost.geometry.problem(k).cheapest(h.copy(), 1).least(h) for k, h in enumerate(each)]
    )
    return settings.placement.deliver(
        least[0] if g.ndim == 1 and cost.batch is None else least, settings.backend
    )
