"""Takes a call whose cost is a length, or smooth densities, to the solvers that need no pairs."""

import numpy as np

from gpuot.api.exact import exact_problem
from gpuot.api.graphs import check_components
from gpuot.api.grids import Grid
from gpuot.api.posing import Call, Posed, pose
from gpuot.api.progress import reporting
from gpuot.api.result import Result
from gpuot.backends.costs import Array
from gpuot.geometry.graphs import Edges
from gpuot.geometry.grids.lattice import Lattice
from gpuot.solvers.answer import Answer
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.morph import End, Morph
from gpuot.solvers.flows.back_and_forth import solve_back_and_forth
from gpuot.solvers.flows.beckmann import solve_beckmann
from gpuot.solvers.flows.mesh import Mesh
from gpuot.solvers.flows.network import NetworkAnswer, solve_network

DEFAULT_TOL = 1e-3


def solve_on_edges(call: Call, edges: Edges, lattice: Lattice | None = None) -> Result:
    """The min-cost flow. Call it inside `backend.running()`."""
    posed = pose(call, host=True)
    problem, context = exact_problem(call, posed), posed.context
    check_components(edges, posed.a, posed.b, posed.aim)
    with reporting(call.settings.progress, 0.0, context.tol) as report:
        monitor = Monitor(call.settings.max_iter, report)
        sides = zip(posed.a, posed.b, strict=True)
        forests = [solve_network(edges, a, b, problem.blur, monitor.branch()) for a, b in sides]
    return Result(NetworkAnswer(problem, forests, lattice), monitor, context)


def solve_grid_flow(call: Call, grid: Grid, method: str) -> Result:
    """For a `Grid.flow_method`. Call it inside `backend.running()`."""
    lattice = grid.geometry.lattice
    if method == "min-cost flow":
        return solve_on_edges(call, Edges.of_lattice(lattice), lattice)
    posed = pose(call, host=method != "beckmann", default_tol=DEFAULT_TOL)
    with reporting(call.settings.progress, 0.0, posed.context.tol) as report:
        monitor = Monitor(call.settings.max_iter, report)
        kind = _Beckmann if method == "beckmann" else _BackAndForth
        return Result(kind(lattice, posed, monitor), monitor, posed.context)


class _Continuous(Answer):
    """Of the continuous problem, discretised: it has no plan between cells."""

    def __init__(self, posed: Posed, values: list[float], gaps: list[float]) -> None:
        self._weights, self._masses = (posed.a, posed.b), posed.a.sum(axis=1)
        self.value = np.asarray(values, like=posed.a) * self._masses
        self.errors, self.gap = np.zeros(len(values)), max(gaps)

    def cost(self) -> Array:
        return self.value

    def marginal(self, side: int) -> Array:
        return self._weights[side].copy()


class _Beckmann(_Continuous):
    saved = ("flow",)
    method = "beckmann (the continuous problem, discretised)"

    def __init__(self, lattice: Lattice, posed: Posed, monitor: Monitor) -> None:
        self._unit = min(lattice.spacing)  # float32 needs lengths near one
        spacing = tuple(step / self._unit for step in lattice.spacing)
        mesh = Mesh(
            Lattice(lattice.shape, spacing, lattice.periodic), 0, posed.context.settings.backend
        )
        gains = (posed.b - posed.a) / posed.a.sum(axis=1, keepdims=True)
        self._flows = [
            solve_beckmann(mesh, row[None], posed.aim, monitor.branch()) for row in gains
        ]
        super().__init__(
            posed,
            [each.upper * self._unit for each in self._flows],
            [each.gap for each in self._flows],
        )

    def potentials(self) -> tuple[Array, Array]:
        g = np.concatenate([each.potential for each in self._flows]) * self._unit
        return -g, g

    def bounds(self) -> tuple[Array, Array]:
        return self.value * np.asarray(
            [1 - each.gap for each in self._flows], like=self.value
        ), self.value

    def flow(self) -> Array:
        return np.stack([each.flux.T for each in self._flows]) * (
            self._unit * self._masses[:, None, None]
        )


class _BackAndForth(_Continuous):
    method = "back_and_forth (the continuous problem, discretised)"
    gap_name = "residual"
    stall = "the densities are too rough for this method. Raise tol, or leave method out"

    def __init__(self, lattice: Lattice, posed: Posed, monitor: Monitor) -> None:
        self._lattice = lattice
        self._maps = [
            solve_back_and_forth(lattice, a / a.sum(), b / a.sum(), posed.aim, monitor.branch())
            for a, b in zip(posed.a, posed.b, strict=True)
        ]
        super().__init__(
            posed, [each.value for each in self._maps], [each.residual for each in self._maps]
        )

    def potentials(self) -> tuple[Array, Array]:
        f, g = np.swapaxes([each.potentials for each in self._maps], 0, 1)
        return f, g

    @property
    def mover(self) -> Morph:
        moves, shape = np.swapaxes([each.moves for each in self._maps], 0, 1), self._lattice.shape
        source, target = (
            End(weights.reshape(-1, *shape), own)
            for weights, own in zip(self._weights, moves, strict=True)
        )
        return Morph(self._lattice, source, target)
