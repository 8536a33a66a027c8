"""What is built on transport along a line: sliced distances, and matching histograms."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.clouds import Cloud, check_reach
from gpuot.api.feasibility import check_one_mass
from gpuot.api.inputs import as_finite, as_weights, count, positive
from gpuot.api.options import Seed, generator
from gpuot.api.pairwise import check_one_dimension
from gpuot.api.placement import Placement, on_host
from gpuot.api.solve import solve_sample
from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.geometry.cloud import power_of

PROJECTED_ENTRIES = 2**18  # at once


class Sliced(NamedTuple):
    """A Monte Carlo estimate. As everywhere in gpuot, `value` has no root."""

    value: float
    standard_error: float
    directions: Array  # (projections, d)


def sliced_wasserstein(
    X_a: ArrayLike,
    X_b: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    p: float = 2,
    *,
    projections: int | ArrayLike = 50,
    random_state: Seed = None,
) -> Sliced:
    """The mean, over directions, of the cost `|x - y| ** p` between the projected clouds.

    Args:
        X_a: Source points, (n, d).
        X_b: Target points, (m, d).
        a: Their weights, uniform with mass 1 if missing.
        b: The targets' weights.
        p: At least 1.
        projections: How many random directions, or the directions themselves, one a row.
        random_state: Seeds the directions.
    """
    from gpuot import threads  # these import Numba
    from gpuot.solvers.exact.line import PAIRS_PER_SORTED, line_value

    host = load_backend("numpy")
    clouds = Cloud.read(X_a, "X_a", host), Cloud.read(X_b, "X_b", host)
    check_one_dimension(clouds)
    weights = [
        as_weights(given, name, cloud.points.shape[1], f"{cloud.name} has shape {cloud.shape}")
        for given, name, cloud in zip((a, b), "ab", clouds, strict=True)
    ]
    if any(cloud.batch or own.batch for cloud, own in zip(clouds, weights, strict=True)):
        raise ValueError(
            "sliced_wasserstein takes one problem, but an argument has a batch's shape"
        )
    if (power := positive(p, "p")) < 1:
        raise ValueError(f"p must be at least 1, not {p}")
    x, y = (cloud.points[0] - clouds[0].points[0, 0] for cloud in clouds)
    check_reach(float(max(np.abs(x).max(), np.abs(y).max())), power)
    source, target = (on_host(each.array) for each in weights)
    masses = np.array([source.sum(), target.sum()])
    check_one_mass(masses, ["a", "b"], max(each.rounding for each in weights), "normalize them")
    target = target if all(each.uniform for each in weights) else target * (masses[0] / masses[1])
    directions = _directions(projections, x.shape[1], random_state)

    def values(some: Array) -> list[float]:
        sides = zip(some @ x.T, some @ y.T, strict=True)
        return [line_value(*side, source, target, partial(power_of, power)) for side in sides]

    work = len(directions) * (len(x) + len(y))
    parts = np.array_split(directions, min(len(directions), 1 + work // PROJECTED_ENTRIES))
    costs = np.concatenate(threads.each(values, parts, work * PAIRS_PER_SORTED))
    error = costs.std(ddof=1) / math.sqrt(len(costs)) if len(costs) > 1 else math.inf
    return Sliced(float(costs.mean()), float(error), directions)


def _directions(projections: Any, axes: int, seed: Seed) -> Array:
    if np.ndim(projections):
        directions = on_host(as_finite(projections, "projections")).astype(np.float64)
        if (
            directions.shape[1:] != (axes,)
            or not directions.size
            or not directions.any(axis=1).all()
        ):
            raise ValueError(
                f"projections has shape {directions.shape}, but it needs (k, {axes}), with no row "
                "of zeros"
            )
    else:
        directions = generator(seed).standard_normal((count(projections, "projections", 1), axes))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def match_histogram(
    values: ArrayLike, reference: ArrayLike, *, channel_axis: int | None = None
) -> Array:
    """The values, moved as little as can be to the distribution of `reference`. In float64.

    Equal values stay equal: they go to the mean of what they are matched with. With
    `channel_axis`, each channel is matched by itself.
    """
    source, target = (
        _channels(values, "values", channel_axis),
        _channels(reference, "reference", channel_axis),
    )
    if len(source) != len(target):
        raise ValueError(
            f"values has {len(source)} channels and reference has {len(target)}: their shapes "
            "disagree"
        )

    def matched(own: Array, other: Array) -> Array:
        (x, places, a), (y, _, b) = _histogram(own), _histogram(other)
        return solve_sample(x, y, a, b).map()[places]

    return _restacked(
        list(map(matched, source, target)), channel_axis, Placement.of(values, reference)
    )


def equalize_histogram(values: ArrayLike, *, channel_axis: int | None = None) -> Array:
    """As `match_histogram`, to the uniform distribution on [0, 1]."""
    histograms = map(_histogram, _channels(values, "values", channel_axis))
    even = [(np.cumsum(shares) - shares / 2)[places] for _, places, shares in histograms]
    return _restacked(even, channel_axis, Placement.of(values))


def _channels(values: ArrayLike, name: str, axis: int | None) -> Array:
    array = on_host(as_finite(values, name))
    if not array.size:
        raise ValueError(f"{name} has shape {array.shape}, which is empty")
    return array[None] if axis is None else np.moveaxis(array, axis, 0)


def _restacked(channels: list[Array], axis: int | None, placement: Placement) -> Array:
    return placement.deliver(
        channels[0] if axis is None else np.stack(channels, axis), load_backend("numpy")
    )


def _histogram(values: Array) -> tuple[Array, Array, Array]:
    """The distinct values, each entry's place among them, and their shares."""
    low, high = values.min(), values.max()
    if high - low < 2**16 and ((places := (values - low).astype(np.intp)) + low == values).all():
        levels = low + np.arange(high - low + 1)  # counting is much faster than sorting
    else:
        levels, places = np.unique(values, return_inverse=True)
    return levels, places, np.bincount(places.ravel(), minlength=len(levels)) / values.size
