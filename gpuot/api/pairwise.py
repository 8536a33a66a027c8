"""`pairwise_grid` and `pairwise_sample`: many solves, in batches, with nothing solved twice."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack

import numpy as np

from gpuot.api.clouds import Cloud, Clouds, Metric
from gpuot.api.diagnosis import Diagnosed, warned
from gpuot.api.entropic import check_debias, is_exact
from gpuot.api.feasibility import check_one_mass
from gpuot.api.grids import Grid, GridMetric, Periodic, Spacing, read_lattice, read_stack
from gpuot.api.inputs import Weights, as_weights
from gpuot.api.memory import require
from gpuot.api.options import GRID_METHODS, METHODS, Options, Settings, read_options
from gpuot.api.placement import Placement, on_host
from gpuot.api.posing import Call, Reg
from gpuot.api.progress import counting
from gpuot.api.solve import route
from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.geometry.scale import automatic_reg
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import Partial

BYTES_PER_PAIR = 100
BATCH_POINTS = 2**17  # in all the problems of one batch
DEBIASED_TOL = 1e-7  # by default, since a divergence is a difference of large terms

type Poser = Callable[[Array, Array], Call]  # from the indices of some pairs of measures


class Sharing(NamedTuple):
    """Something like `threads.each` that shares work among so many processes."""

    each: Callable[..., list[Any]]
    processes: int


SHARING: ContextVar[Sharing | None] = ContextVar("SHARING", default=None)


class PairwiseResult(Diagnosed):
    """The diagnostics describe the worst pair.

    Attributes:
        value: The matrix of each pair's `value`.
    """

    value: Array

    def __repr__(self) -> str:
        return self._described(f"value of shape {tuple(self.value.shape)}")


def pairwise_grid(
    images: Any,
    others: Any = None,
    metric: GridMetric = "sqeuclidean",
    reg: Reg = None,
    *,
    spacing: Spacing = 1.0,
    periodic: Periodic = False,
    normalize: bool = False,
    debias: bool = False,
    **options: Unpack[Options],
) -> PairwiseResult:
    """What `solve_grid` gives for each of `images` with each of `others`, or with each other.

    Both are lists or stacks of arrays of one shape. `reg="auto"` picks one `reg` for all pairs.
    """
    settings = _read_options(options, images, others, GRID_METHODS)
    with settings.backend.running():
        shape, weights = read_stack(images, "images", normalize=normalize)
        named = {"images": weights}
        if others is not None:
            other_shape, named["others"] = read_stack(others, "others", normalize=normalize)
            if other_shape != shape:
                raise ValueError(
                    f"each of images has shape {shape}, but each of others has shape {other_shape}"
                )
        grid = Grid.read(read_lattice(shape, spacing, periodic), metric, settings)
        every = weights._replace(
            array=np.concatenate([on_host(each.array) for each in named.values()])
        )

        def pose(i: Array, j: Array) -> Call:
            sides = every._replace(array=every.array[i]), every._replace(array=every.array[j])
            return Call(grid.cost, sides, grid, settings)

        sizes = np.full(len(every.array), every.array.shape[1])
        counts = {name: len(each.array) for name, each in named.items()}
        result = _Pairs(pose, sizes, every.array.sum(axis=1), settings).solve(
            counts, every.rounding, reg, debias
        )
    return warned(result)


def pairwise_sample(
    clouds: Any,
    others: Any = None,
    metric: Metric = "sqeuclidean",
    reg: Reg = None,
    *,
    weights: Any = None,
    other_weights: Any = None,
    debias: bool = False,
    **options: Unpack[Options],
) -> PairwiseResult:
    """What `solve_sample` gives for each of `clouds` with each of `others`, or with each other.

    Both are lists or stacks of point clouds, which may differ in size. `weights` and
    `other_weights` have a vector for each cloud. `reg="auto"` picks one `reg` for all pairs.
    """
    if others is None and other_weights is not None:
        raise ValueError("other_weights needs others")
    settings = _read_options(options, clouds, others, METHODS)
    with settings.backend.running():
        named = {"clouds": read_measures(clouds, weights, "clouds", "weights", settings)}
        if others is not None:
            named["others"] = read_measures(
                others, other_weights, "others", "other_weights", settings
            )
        measures = [measure for each in named.values() for measure in each]
        check_one_dimension([cloud for cloud, _ in measures])
        sizes = np.array([len(each.array) for _, each in measures])
        rounding = max(each.rounding for _, each in measures)
        single = all(cloud.single and each.single for cloud, each in measures)

        def side(indices: Array) -> tuple[Cloud, Weights]:
            """Made up to one size with copies of a point, of no weight."""
            places = np.arange(sizes[indices].max())
            chosen = [(*measures[k], np.minimum(places, sizes[k] - 1)) for k in indices]
            points = np.stack([cloud.points[0][at] for cloud, _, at in chosen])
            masses = np.stack([on_host(each.array)[at] * (at == places) for _, each, at in chosen])
            return Cloud("clouds", points, points.shape, single), Weights(masses, single, rounding)

        def pose(i: Array, j: Array) -> Call:
            (source, a), (target, b) = side(i), side(j)
            space = Clouds(source, target, metric, settings.backend, settings.placement)
            return Call(space.read(), (a, b), space, settings)

        masses = np.array([float(each.array.sum()) for _, each in measures])
        counts = {name: len(each) for name, each in named.items()}
        result = _Pairs(pose, sizes, masses, settings).solve(counts, rounding, reg, debias)
    return warned(result)


def read_measures(
    clouds: Any, weights: Any, name: str, weights_name: str, settings: Settings
) -> list[tuple[Cloud, Weights]]:
    """A list or a stack of clouds, with a list of their weights or None."""
    if not hasattr(clouds, "__len__") or not len(clouds):
        raise ValueError(f"{name} must be a list or a stack of point clouds, not empty")
    if weights is not None and len(weights) != len(clouds):
        raise ValueError(
            f"{weights_name} has {len(weights)} entries, but {name} has {len(clouds)}: their "
            "shapes disagree"
        )
    measures = []
    for index, points in enumerate(clouds):
        cloud = Cloud.read(points, f"{name}[{index}]", settings.backend)
        described = f"{cloud.name} has shape {cloud.shape}"
        given = None if weights is None else weights[index]
        own = as_weights(given, f"{weights_name}[{index}]", cloud.points.shape[1], described)
        if cloud.batch is not None or own.batch is not None:
            raise ValueError(f"{described}, but it and its weights must be one cloud, not a batch")
        measures.append((cloud, own))
    return measures


def check_one_dimension(clouds: Sequence[Cloud]) -> None:
    """Refuse clouds that lie in different spaces."""
    for cloud in clouds:
        if cloud.points.shape[2] != clouds[0].points.shape[2]:
            raise ValueError(
                f"{clouds[0].name} has shape {clouds[0].shape} and {cloud.name} has shape "
                f"{cloud.shape}: their points differ in dimension"
            )


def _read_options(options: Options, first: Any, second: Any, methods: tuple[str, ...]) -> Settings:
    settings = read_options(options, first, second, methods=methods)
    if settings.potentials_init is not None:
        raise ValueError("pairwise solves cannot take potentials_init")
    if callable(settings.progress):
        raise ValueError("pairwise solves count pairs, not steps: progress must be True or False")
    return settings


@dataclass(frozen=True)
class _Pairs:
    """Measures are numbered through the first list, and on through the second."""

    pose: Poser
    sizes: Array
    masses: Array
    settings: Settings

    def solve(
        self, counts: dict[str, int], rounding: float, reg: Reg, debias: bool
    ) -> PairwiseResult:
        settings, every, n = self.settings, np.arange(len(self.sizes)), next(iter(counts.values()))
        if settings.balanced:
            check_one_mass(
                self.masses,
                [f"{name}[{k}]" for name, count in counts.items() for k in range(count)],
                rounding,
            )
        source, target = settings.marginals
        if debias:
            check_debias(settings)
        some = every[:: 1 + len(every) // 8]
        sample = self.pose(some, np.roll(some, 1))
        if isinstance(reg, str) and reg == "auto":
            a, b = (settings.backend.asarray(side.array) for side in sample.weights)
            reg = automatic_reg(sample.cost.geometry, a, b)

        columns = every[n:] if len(counts) > 1 else every
        what, way_out = (
            f"a matrix of {n} x {len(columns)} solves",
            "give a part of the list at a time",
        )
        require(BYTES_PER_PAIR * n * len(columns), what, way_out, load_backend("numpy"))
        i, j = (side.ravel() for side in np.meshgrid(every[:n], columns, indexing="ij"))
        mirrored = sample.space.is_metric and (source == target or isinstance(target, Partial))
        keys = np.minimum(i, j) * len(every) + np.maximum(i, j) if mirrored else i * len(every) + j
        selves = every * (len(every) + 1)
        needed = np.unique(np.concatenate([keys, selves]) if debias else keys)
        free = is_exact(reg) and sample.space.is_metric and settings.method != "proximal"
        solved = np.flatnonzero(~np.isin(needed, selves) | (not free) | (len(every) == 1))
        values, tol = np.zeros(len(needed)), settings.tol or (DEBIASED_TOL if debias else None)
        values[solved], result = self._values(*np.divmod(needed[solved], len(every)), reg, tol)

        value = values[np.searchsorted(needed, keys)]
        if debias:
            own = values[np.searchsorted(needed, selves)]
            value += (result.reg or 0.0) * (self.masses[i] - self.masses[j]) ** 2 / 2 - (
                own[i] + own[j]
            ) / 2
        result.value = settings.placement.deliver(value.reshape(n, -1), settings.backend)
        return result

    def _values(
        self, i: Array, j: Array, reg: Reg, tol: float | None
    ) -> tuple[Array, PairwiseResult]:
        from gpuot import threads  # it imports Numba

        settings, sizes, values = self.settings, self.sizes, np.empty(len(i))
        quiet = replace(settings, progress=False, placement=Placement(None), tol=tol)
        sharing = SHARING.get() or Sharing(threads.each, 1)
        # Measures of like size share a batch, so that little of it is padding.
        classes = np.ceil(np.log2(sizes))
        kinds, batches = classes[i] * 64 + classes[j], []
        for kind in np.unique(kinds):
            pairs = np.flatnonzero(kinds == kind)
            count = -(-(sizes[i[pairs]] + sizes[j[pairs]]).sum() // BATCH_POINTS)
            batches += np.array_split(pairs, min(max(count, sharing.processes), len(pairs)))

        with counting(bool(settings.progress), len(i)) as advance:

            def solve(pairs: Array) -> tuple[Array, PairwiseResult]:
                result = route(self.pose(i[pairs], j[pairs])._replace(settings=quiet), reg)
                advance(len(pairs))
                monitor = Monitor(settings.max_iter, history=result.history)
                summary = PairwiseResult(
                    settings, monitor, result.method, result.reg, result.tol, result.marginal_error
                )
                summary.status = result.status
                return result.value, summary

            work = 0 if settings.backend.on_device else len(batches) * threads.LONGEST_TASK
            found, summaries = zip(*sharing.each(solve, batches, work), strict=True)
        values[np.concatenate(batches)] = np.concatenate(found)
        return values, max(summaries, key=lambda each: (not each.converged, each.marginal_error))
