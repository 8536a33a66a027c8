"""Gives the simplex its first guess, from a coarser problem."""

from dataclasses import replace

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.grids.base import GridGeometry
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.solve import solve as solve_entropic
from gpuot.solvers.exact.problem import Problem, Vertex
from gpuot.solvers.exact.rounds import Rounds

MERGED = 4  # points that one point of the next level stands for
FEWEST_PAIRS = 150**2
COARSE_ROUNDS = 40
COARSE_BLUR = 0.05  # a sample may lack the ways through walls that the whole has
GRID_TOL, GRID_STEPS, GRID_MARGIN = 1e-2, 60, 20.0


def solve_by_levels(problem: Problem, g: Array | None, monitor: Monitor) -> Vertex:
    """One problem, from a guess of the column potential if there is one."""
    geometry, (_, n, m) = problem.geometry, problem.geometry.shape
    if isinstance(geometry, GridGeometry) and geometry.convex_by_axis:
        rounds, step = Rounds(problem, np.arange(n), np.arange(m)), geometry.step_cost
        if g is None:
            return rounds.solve(_blurred(problem, step), GRID_MARGIN * step, monitor)
        return rounds.solve(g, None, monitor)
    points = geometry.coordinates() if n * m > FEWEST_PAIRS else None
    if points is None:
        return Rounds(problem, np.arange(n), np.arange(m)).solve(
            np.zeros(m) if g is None else g, None, monitor
        )
    return _refined(problem, _neighbourly(points[0]), _neighbourly(points[1]), g, monitor)


def _neighbourly(points: Array) -> Array:
    """The order of a k-d tree's leaves."""
    from scipy.spatial import KDTree

    return KDTree(points, 2, compact_nodes=False).indices


def _blurred(problem: Problem, eps: float) -> Array:
    """On a grid, the entropic solver's own pyramid gets much nearer than an exact coarse one."""
    solved = solve_entropic(problem.entropic(), eps, GRID_TOL, Monitor(GRID_STEPS))
    g = problem.geometry.backend.to_host(solved.plain[0])
    return np.where(problem.b[0] > 0, g, g[problem.b[0] > 0].min())


def _refined(
    problem: Problem, row_order: Array, column_order: Array, g: Array | None, monitor: Monitor
) -> Vertex:
    rounds = Rounds(problem, row_order, column_order)
    rows, columns = rounds.rows.points, rounds.columns.points
    if g is None and len(rows) * len(columns) > FEWEST_PAIRS:
        most = max(len(rows), len(columns))
        (rows, a), (columns, b) = _merged(rows, problem.a, most), _merged(columns, problem.b, most)
        coarse = replace(
            problem, geometry=rounds.priced.part(rows, columns), a=a, b=b, blur=COARSE_BLUR
        )
        solved = _refined(
            coarse, np.arange(len(rows)), np.arange(len(columns)), None, Monitor(COARSE_ROUNDS)
        )
        f = np.full(len(row_order), -np.inf)
        f[rows] = solved.f[0]
        least, reached = rounds.priced.T.cheapest(f, 1).least(f), solved.g[solved.g > -np.inf]
        # A column that the sample reaches only over a wall gets its potential later, from all rows.
        usual = least <= reached.max() + 1e3 * np.abs(solved.costs).max(initial=0.0)
        g = rounds.columns.spread(rounds.columns.answer(np.where(usual, least, reached.min())))
    return rounds.solve(np.zeros(len(column_order)) if g is None else g, None, monitor)


def _merged(points: Array, weights: Array, most: int) -> tuple[Array, Array]:
    """A point from each run of neighbours, with the run's weight. A much smaller side is kept."""
    length = MERGED if len(points) * MERGED > most else 1
    starts = np.arange(0, len(points), length)
    chosen = points[np.minimum(starts + length // 2, len(points) - 1)]
    return chosen, np.add.reduceat(weights[:, points], starts, axis=1)
