"""`solve_dynamic`."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.diagnosis import Diagnosed, warned
from gpuot.api.feasibility import check_one_mass
from gpuot.api.graphs import check_components, read_edges
from gpuot.api.grids import Spacing, common_shape, read_images, read_lattice
from gpuot.api.inputs import as_finite, as_numbers, count, first, share_of_way
from gpuot.api.memory import require
from gpuot.api.options import Options, Settings, read_options, refuse
from gpuot.api.placement import on_host
from gpuot.api.progress import reporting
from gpuot.backends.costs import Array
from gpuot.geometry.graphs import Edges
from gpuot.solvers.driver import Monitor
from gpuot.solvers.flows.dynamic import Journey, solve_journey
from gpuot.solvers.flows.graph_dynamic import solve_graph_path

GRID_TOL, GRAPH_TOL = 1e-3, 1e-4
BYTES_PER_CELL = 100, 24  # of each frame: in all, and more for each axis


class DynamicResult(Diagnosed):
    """A path of densities. It is the continuous problem's, discretised.

    Attributes:
        value: Its kinetic energy, which is W2 squared.
        density: `steps + 1` frames of the mass in each cell or node, from `a` to `b`.
        momentum: Between the frames. On a grid, `(steps, *a.shape, axes)`: mass times velocity on
            the face to each next cell. On a graph, `(steps, edges)`: mass per unit of time.
        edges: On a graph, the `(edges, 2)` nodes that a positive momentum goes from and to.
        residual: What was held to `tol`: on a grid the relative error of the continuity and the
            Hamilton-Jacobi equations, and on a graph the relative duality gap.
    """

    value: float
    density: Array
    momentum: Array
    residual: float
    edges: Array | None = None

    def interpolate(self, t: float) -> Array:
        """The density at a time between 0 and 1."""
        steps = len(self.density) - 1
        before = min(int(share_of_way(t) * steps), steps - 1)
        share = t * steps - before
        return (1 - share) * self.density[before] + share * self.density[before + 1]

    def __repr__(self) -> str:
        return self._described(f"value={self.value:.6g}, residual={self.residual:.2g}")


def solve_dynamic(
    a: ArrayLike,
    b: ArrayLike,
    *,
    steps: int = 32,
    graph: Any = None,
    spacing: Spacing | None = None,
    normalize: bool = False,
    obstacles: ArrayLike | None = None,
    cap: ArrayLike | None = None,
    **options: Unpack[Options],
) -> DynamicResult:
    """The path of least kinetic energy from one density to another, after Benamou and Brenier.

    Args:
        a: The source's mass in each cell of a grid of 1, 2 or 3 axes, or at each node.
        b: The target's.
        steps: In time, at least 2.
        graph: A SciPy sparse matrix of edge lengths, as for `solve_graph`.
        spacing: The distance between neighbouring cells, or one for each axis. 1 by default.
        normalize: Scale both to mass 1 first.
        obstacles: A mask of the cells that no mass may enter.
        cap: The most mass that a cell may hold: one number, or one for each cell.
        **options: `tol`, `backend`, `max_iter` and `progress`.
    """
    settings = read_options(
        options, a, b, methods=("douglas_rachford" if graph is None else "newton",)
    )
    refuse(options, "solve_dynamic", "unbalanced", "mass", "marginals", "potentials_init")
    steps, tol = (
        count(steps, "steps", 2),
        settings.tol or (GRID_TOL if graph is None else GRAPH_TOL),
    )
    with settings.backend.running(), reporting(settings.progress, 0.0, tol) as report:
        arrays, monitor = (as_finite(a, "a"), as_finite(b, "b")), Monitor(settings.max_iter, report)
        shape = common_shape(*arrays, batch=False)
        sides = [
            read_images(*side, len(shape), normalize=normalize)
            for side in zip(arrays, (a, b), "ab", strict=True)
        ]
        source, target = (on_host(side.array) for side in sides)
        masses = np.array([source.sum(), target.sum()])
        check_one_mass(
            masses, ["a", "b"], max(side.rounding for side in sides), "set normalize=True"
        )
        source, target, mass = source / masses[0], target / masses[1], float(masses[0])
        if graph is None:
            lattice = read_lattice(shape, 1.0 if spacing is None else spacing, False)
            journey = Journey(
                lattice,
                steps,
                source,
                target,
                np.full(lattice.size, np.inf),
                None,
                settings.backend,
            )
            result = _on_grid(_limited(journey, obstacles, cap, mass), tol, monitor, settings)
        elif spacing is None and obstacles is None and cap is None:
            edges = read_edges(graph)
            if shape != (edges.size,):
                raise ValueError(f"a has shape {shape}, but graph has shape {graph.shape}")
            result = _on_graph(edges, source, target, steps, tol, monitor, settings)
        else:
            raise ValueError(
                "spacing, obstacles and cap are for grids, and cannot be combined with graph"
            )
        result.value *= mass
        result.density *= mass
        result.momentum *= mass
        result.density = settings.placement.deliver(
            result.density.reshape(-1, *shape), settings.backend
        )
        result.momentum = settings.placement.deliver(result.momentum, settings.backend)
    if not result.residual <= tol:
        result._fall_short(
            f"the residual is {result.residual:.2g}, above tol={tol:g}", by_rounding=True
        )
    return warned(result)


def _limited(journey: Journey, obstacles: Any, cap: Any, mass: float) -> Journey:
    shape = journey.lattice.shape
    ends = np.maximum(journey.a, journey.b).reshape(shape)
    if obstacles is not None:
        walls = on_host(as_finite(obstacles, "obstacles")) != 0
        if walls.shape != shape:
            raise ValueError(f"obstacles has shape {walls.shape}, but a has shape {shape}")
        # The tails of a bump reach everywhere, but are no reason to refuse it.
        if ends[walls].sum() > 1e-6:
            raise ValueError(
                f"the problem is infeasible: a share {ends[walls].sum():.2g} of the mass is inside "
                f"the obstacles, as at {first(ends * walls == ends[walls].max())}"
            )
        a, b = (
            side * ~walls.ravel() / side[~walls.ravel()].sum() for side in (journey.a, journey.b)
        )
        journey = replace(journey, a=a, b=b, walls=walls)
        if journey.cut_off() > 1e-6:
            raise ValueError(
                f"the problem is infeasible: obstacles cut off a share {journey.cut_off():.2g} of "
                "the mass"
            )
    if cap is not None:
        caps = on_host(as_numbers(cap, "cap")).astype(np.float64) / mass
        if caps.shape not in ((), shape) or np.isnan(caps).any():
            raise ValueError(
                f"cap has shape {caps.shape}, but it needs one number or shape {shape}, with no NaN"
            )
        if (over := ends > caps * (1 + 1e-6)).any():
            raise ValueError(f"the problem is infeasible: a or b is over the cap at {first(over)}")
        journey = replace(journey, caps=np.maximum(caps, ends).ravel())
    return journey


def _on_grid(journey: Journey, tol: float, monitor: Monitor, settings: Settings) -> DynamicResult:
    lattice = journey.lattice
    needed = (
        (journey.steps + 1)
        * lattice.size
        * (BYTES_PER_CELL[0] + BYTES_PER_CELL[1] * len(lattice.shape))
    )
    what = f"a path of {journey.steps} steps on {lattice.shape} cells"
    require(needed, what, "lower steps, or shrink the grid", settings.backend)
    path = solve_journey(journey, tol, monitor)
    result = DynamicResult(settings, monitor, "douglas_rachford", None, tol, 0.0)
    result.value, result.residual = path.value, path.residual
    result.density, result.momentum = journey.finish(path)
    return result


def _on_graph(
    edges: Edges, a: Array, b: Array, steps: int, tol: float, monitor: Monitor, settings: Settings
) -> DynamicResult:
    check_components(edges, a[None], b[None], 1e-6)
    parts, times = edges.components, np.linspace(0, 1, steps + 1)[:, None]
    held, wanted = np.bincount(parts, a), np.bincount(parts, b)
    # Only the components in which something changes take part.
    moving = (
        (np.bincount(parts, np.abs(a - b)) > 1e-14)
        & (np.minimum(held, wanted) > 0)
        & (np.bincount(parts) > 1)
    )[parts]
    density, momentum = (1 - times) * a + times * b, np.zeros((steps, len(edges.tails)))
    value = gap = 0.0
    if moving.any():
        kept, numbers = moving[edges.tails], np.cumsum(moving) - 1
        part = Edges(
            int(moving.sum()),
            numbers[edges.tails[kept]],
            numbers[edges.heads[kept]],
            edges.lengths[kept],
        )
        ends = a[moving], (b * (held / wanted)[parts])[moving]
        density[:, moving], momentum[:, kept], value, gap = solve_graph_path(
            part, *ends, steps, tol, monitor
        )
    result = DynamicResult(settings, monitor, "newton", None, tol, 0.0)
    result.value, result.residual, result.density, result.momentum = value, gap, density, momentum
    result.edges = np.stack([edges.tails, edges.heads], axis=1)
    return result
