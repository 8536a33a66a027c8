"""Steps down an energy: JKO's on cells, and Euler's on particles."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.clouds import Cloud
from gpuot.api.graphs import read_edges, table_of
from gpuot.api.grids import Spacing, common_shape, read_lattice
from gpuot.api.inputs import as_finite, as_weights, checked_weights, count, positive
from gpuot.api.options import read_options
from gpuot.api.placement import Placement, on_host
from gpuot.api.result import Result
from gpuot.api.solve import solve, solve_grid
from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.flows.energies import Cells, Energy
from gpuot.solvers.entropic.marginals import Marginal

REG_RANGE = 0.7, 2.0  # in squared steps between cells. With less, mass sticks to its cell.


@dataclass(frozen=True)
class _Step(Marginal):
    """`<potential, p> + heat * sum(p log p - p)`, with `p` under the cap. The weights are ones."""

    potential: Array
    heat: float
    log_cap: Array

    def update(self, softmin: Array, weights: Array, eps: float) -> Array:
        return softmin + eps * np.minimum(
            (softmin + self.potential) / -(eps + self.heat), self.log_cap
        )

    def penalty(self, marginal: Array, weights: Array) -> Array:
        logs = np.log(np.maximum(marginal, 1e-300))
        return (marginal * (self.potential + self.heat * (logs - 1))).sum(axis=1)


def jko(
    energy: Energy,
    start: ArrayLike,
    step: float,
    steps: int,
    *,
    spacing: Spacing | None = None,
    graph: Any = None,
    reg: float | None = None,
    backend: str | None = None,
) -> Array:
    """The `steps + 1` frames of a flow on a grid or a graph. Each is one entropic solve.

    A step's blur diffuses as an `Entropy` of weight `reg / (4 step)` would. That much is taken off
    the energy's own entropy; what it does not cover remains.

    Args:
        energy: What to go down.
        start: The mass in each cell or node.
        step: The time from one frame to the next.
        steps: How many.
        spacing: The distance between neighbouring cells, or one for each axis. 1 by default.
        graph: A SciPy sparse matrix of edge lengths, small enough for all its distances.
        reg: By default, the blur that the entropy covers, within 0.7 to 2 squared steps.
        backend: See `Options`.
    """
    settings = read_options({"backend": backend}, start)
    given, step = on_host(as_finite(start, "start")), positive(step, "step")
    shape = common_shape(given, given, batch=False)
    frames = [checked_weights(given, start, "start", len(shape)).array]
    cells, usual = _cells(shape, spacing, graph, settings.backend.name)
    potentials, mass = None, frames[0].sum()
    for _ in range(count(steps, "steps", 0)):
        potential, temperature, cap = energy.field(frames[-1], cells)
        caps = np.broadcast_to(cap, frames[0].shape)
        if caps.min() < 0 or caps.sum() < mass:
            raise ValueError(
                "the problem is infeasible: the cap is negative, or holds less than the mass "
                f"{mass:.9g}"
            )
        eps = (
            float(np.clip(4 * step * temperature, *np.multiply(REG_RANGE, usual)))
            if reg is None
            else positive(reg, "reg")
        )
        prices, log_caps = (
            2 * step * (potential - np.min(potential)) + 0 * frames[0],
            np.log(np.maximum(caps, 1e-300)),
        )
        marginal = _Step(
            settings.backend.asarray(prices),
            max(2 * step * temperature - eps / 2, 0.0),
            settings.backend.asarray(log_caps),
        )
        result = cells.solve(
            frames[-1],
            np.ones_like(prices),
            reg=eps,
            marginals=(None, marginal),
            potentials_init=potentials,
        )
        potentials, frame = result.potentials, result.marginal_b.ravel()
        frames.append(frame * (mass / frame.sum()))
    return settings.placement.deliver(np.reshape(frames, (-1, *shape)), settings.backend)


def _cells(
    shape: tuple[int, ...], spacing: Spacing | None, graph: Any, backend: str
) -> tuple[Cells, float]:
    """And the cost of a usual step."""
    if graph is None:
        lattice = read_lattice(shape, 1.0 if spacing is None else spacing, False)

        def on_grid(a: Array, b: Array, **options: Any) -> Result:
            return solve_grid(
                a.reshape(shape),
                b.reshape(shape),
                spacing=lattice.spacing,
                backend=backend,
                **options,
            )

        return Cells(shape, lattice, on_grid), max(lattice.spacing) ** 2
    edges = read_edges(graph)
    if spacing is not None or shape != (edges.size,):
        raise ValueError(
            f"with a graph of shape {graph.shape}, start needs shape ({edges.size},), and spacing "
            "has no meaning"
        )
    costs = np.square(table_of(edges, load_backend("numpy")).cost.matrix[0])
    return Cells(
        shape, None, lambda a, b, **options: solve(costs, a, b, backend=backend, **options)
    ), edges.usual_length**2


def particles(
    energy: Energy,
    start: ArrayLike,
    step: float,
    steps: int,
    *,
    weights: ArrayLike | None = None,
    implicit: bool = False,
) -> Array:
    """The `steps + 1` positions of particles that follow a flow. It runs on the host.

    An explicit step must be short beside the energy's curvature. An `implicit` one is stable at any
    length. Either way, `Entropy` diffuses too little unless a step is below the squared spacing.
    """
    host, step = load_backend("numpy"), positive(step, "step")
    cloud = Cloud.read(start, "start", host)
    masses = as_weights(weights, "weights", cloud.points.shape[1], f"start has shape {cloud.shape}")
    if cloud.batch is not None or masses.batch is not None or not masses.array.all():
        raise ValueError("particles takes one cloud, not a batch's shape, and no weight of zero")
    frames, own = [cloud.points[0]], np.array(on_host(masses.array))
    for _ in range(count(steps, "steps", 0)):
        points = frames[-1]
        frames.append(
            _implicit(energy.near(points), points, own, step)
            if implicit
            else points - step * energy(points, own)[1] / own[:, None]
        )
        if not np.abs(frames[-1]).max() < 1e12 * (1 + np.abs(frames[0]).max()):
            raise ValueError(
                f"step={step:g} is too long, and the particles flew apart: shorten it, or set "
                "implicit=True"
            )
    return Placement.of(start).deliver(np.reshape(frames, (-1, *cloud.shape)), host)


def _implicit(energy: Energy, points: Array, weights: Array, step: float) -> Array:
    from scipy.optimize import minimize

    # In these units, the cost of moving is half a squared length, and the first gradient is one.
    scales = np.sqrt(step / weights)[:, None]
    value, slopes = energy(points, weights)
    size = float(np.linalg.norm(slopes * scales)) or 1.0

    def objective(moves: Array) -> tuple[float, Array]:
        reached, slopes = energy(points + size * scales * moves.reshape(points.shape), weights)
        return (reached - value) / size**2 + moves @ moves / 2, (
            slopes * scales
        ).ravel() / size + moves

    solved = minimize(
        objective,
        np.zeros(points.size),
        jac=True,
        method="L-BFGS-B",
        options={"ftol": 1e-10, "gtol": 1e-9, "maxiter": 1000},
    )
    return points + size * scales * solved.x.reshape(points.shape)
