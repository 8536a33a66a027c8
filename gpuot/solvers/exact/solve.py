"""Picks the exact method for each problem of a batch, and holds it to its certificate."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpuot import threads
from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry, OnALine
from gpuot.geometry.dense import DenseGeometry
from gpuot.geometry.function import FunctionGeometry
from gpuot.solvers.driver import Monitor, worst
from gpuot.solvers.entropic.marginals import Partial
from gpuot.solvers.exact.answer import ExactAnswer, LineAnswer
from gpuot.solvers.exact.auction import solve_auction
from gpuot.solvers.exact.hungarian import solve_hungarian
from gpuot.solvers.exact.levels import solve_by_levels
from gpuot.solvers.exact.line import line_value, solve_circle, solve_line
from gpuot.solvers.exact.problem import Certificate, Problem, Vertex
from gpuot.solvers.exact.rounds import Rounds
from gpuot.solvers.exact.small import solve_tables

SMALL_POINTS = 1000  # on both sides together
SMALL_TABLES = 2**22  # entries that are tabulated at once
HUNGARIAN_ROWS = range(90, 900)
GOOD_GAP = 1e-10  # what a precise solve reaches with ease
ATTEMPTS = 4


def solve_exact(
    problem: Problem, method: str | None, tol: float, monitor: Monitor, g: Array | None
) -> ExactAnswer:
    """`g` is a guess of the column potentials. A plan may fall short, if there is none."""
    line = problem.geometry.on_a_line() if method is None and problem.balanced else None
    if line is not None and line.period is None:
        return _on_a_line(problem, line)
    if line is not None:
        method, vertex = "circle", _joined(problem, partial(_round_a_circle, line, problem))
    elif method is not None and method != "simplex":
        chosen = method
        vertex = _joined(
            problem, lambda index: _assign(problem.single(index), chosen, tol, monitor.branch())
        )
    elif method is None and _is_plain_assignment(problem):
        method, vertex = "hungarian", _assign(problem, "hungarian", tol, monitor)
        return _made_good(method, problem, vertex, tol, monitor, g)
    else:
        return _made_good("simplex", problem, _small(problem), tol, monitor, g)
    monitor.join()
    return ExactAnswer(method, problem, *_certified(problem, vertex))


def _joined(problem: Problem, solve: Callable[[int], Vertex]) -> Vertex:
    problems, n, m = len(problem.a), *problem.geometry.shape[1:]
    # Another thread would have another current device and stream.
    work = 0 if problem.geometry.backend.on_device else 20 * problems * n * m
    return Vertex.joined(threads.each(solve, range(problems), work))


def _sides(line: OnALine, problem: Problem, index: int) -> tuple[Array, Array, Array, Array]:
    own = index if len(line.x) > 1 else 0
    return line.x[own], line.y[own], problem.a[index], problem.b[index]


def _on_a_line(problem: Problem, line: OnALine) -> LineAnswer:
    work = 100 * (problem.a.size + problem.b.size)
    values = threads.each(
        lambda k: line_value(*_sides(line, problem, k), line.cost), range(len(problem.a)), work
    )
    return LineAnswer(problem, np.array(values), partial(_in_order, problem, line))


def _in_order(problem: Problem, line: OnALine) -> Vertex:
    return _joined(
        problem, lambda k: solve_line(*_sides(line, problem, k), problem.geometry.problem(k).at)
    )


def _round_a_circle(line: OnALine, problem: Problem, index: int) -> Vertex:
    return solve_circle(*_sides(line, problem, index), line.cost, line.period or 0.0)


def _certified(problem: Problem, vertex: Vertex) -> tuple[Vertex, Certificate]:
    """A plan that costs nothing needs potentials of zero, since any rounding is a large share."""
    certificate = problem.certify(vertex)
    if 0 not in certificate.size.tolist():
        return vertex, certificate
    for index in np.flatnonzero((certificate.size == 0) & (certificate.error < 1e-9)).tolist():
        f, g = (np.where(side[index] > -np.inf, 0.0, -np.inf) for side in (vertex.f, vertex.g))
        if (problem.geometry.problem(index).cheapest(g, 1).least(g) >= f).all():
            vertex.f[index], vertex.g[index] = f, g
    certificate = problem.certify(vertex)
    # With negative costs elsewhere, the potentials are the only scale there is.
    certificate.size[certificate.size == 0] = certificate.noise[certificate.size == 0] * 2.0**49
    return vertex, certificate


def _made_good(
    method: str,
    problem: Problem,
    vertex: Vertex | None,
    tol: float,
    monitor: Monitor,
    g: Array | None,
) -> ExactAnswer:
    """Solve by rounds of pricing whatever a quick method has not solved."""
    if vertex is not None:
        answer = ExactAnswer(method, problem, *_certified(problem, vertex))
        error = worst(answer.errors)
        if answer.gap <= min(tol, GOOD_GAP) and error <= min(tol, GOOD_GAP):
            monitor.record(0.0, error)
            return answer
        good = np.maximum(answer.certificate.gap, answer.errors) <= min(tol, GOOD_GAP)

    def solve(index: int) -> Vertex:
        if vertex is not None and good[index]:
            return vertex.problems(slice(index, index + 1))
        return _by_rounds(
            problem.single(index), tol, monitor.branch(), None if g is None else g[index]
        )

    solved = _joined(problem, solve)
    monitor.join()
    return ExactAnswer("simplex", problem, *_certified(problem, solved))


def _by_rounds(problem: Problem, tol: float, monitor: Monitor, g: Array | None) -> Vertex:
    _, n, m = problem.geometry.shape
    if g is None and problem.balanced and (vertex := _if_convex(problem)) is not None:
        return vertex
    vertex, certificate = _certified(problem, solve_by_levels(problem, g, monitor))
    if (
        g is not None
        and monitor.left > 0
        and not max(certificate.gap[0], certificate.error[0]) <= tol
    ):
        return _by_rounds(problem, tol, monitor, None)  # the guess may be to blame
    for _ in range(ATTEMPTS):
        if (
            certificate.gap[0] <= min(tol, 100 * GOOD_GAP)
            or certificate.error[0] > tol
            or monitor.left <= 0
        ):
            break
        # The potentials dwarf the plan's costs, so begin again at the scale of those.
        rounds = Rounds(problem, np.arange(n), np.arange(m))
        again = rounds.solve(np.zeros(m), float(certificate.size[0]) / rounds.mass, monitor)
        again, check = _certified(problem, again)
        if not (
            check.error[0] <= tol
            and check.gap[0] * check.size[0] < certificate.gap[0] * certificate.size[0] / 2
        ):
            break
        vertex, certificate = again, check
    return vertex


def _if_convex(problem: Problem) -> Vertex | None:
    """A user's cost on the line may well be convex. One pass over all pairs tells."""
    geometry = problem.geometry
    if not isinstance(geometry, FunctionGeometry) or geometry.x.shape[2] > 1:
        return None
    x, y = geometry.coordinates()
    vertex = solve_line(x[:, 0], y[:, 0], problem.a[0], problem.b[0], geometry.at)
    if not np.isfinite(vertex.costs).all():
        return None
    vertex.f[0] = geometry.cheapest(vertex.g[0], 1).least(vertex.g[0])
    return vertex if problem.certify(vertex).gap[0] <= GOOD_GAP else None


def _small(problem: Problem) -> Vertex | None:
    geometry, (a, b) = problem.geometry, problem.plain_weights
    (costs, rows, columns), problems = geometry.shape, len(a)
    n, m = rows, columns
    if n + m > 64:
        n, m = (int(np.count_nonzero(side, axis=1).max()) for side in (a, b))
    if not problem.balanced or n + m > SMALL_POINTS:
        return None
    if problems == 1 and n * m < rows * columns / 2:
        i, j = np.flatnonzero(a), np.flatnonzero(b)
        part = solve_tables(geometry.part(i, j).tables(), a.take(i, 1), b.take(j, 1), n, m)
        whole = Vertex.empty(1, rows, columns, 0)
        whole.f[:, i], whole.g[:, j] = part.f, part.g
        return part._replace(
            rows=np.append(i, -1)[part.rows], columns=j[part.columns], f=whole.f, g=whole.g
        )
    if rows * columns > SMALL_TABLES:
        return None
    if costs == 1:
        return solve_tables(geometry.tables(), a, b, n, m)
    step = SMALL_TABLES // (rows * columns)
    parts = (slice(start, start + step) for start in range(0, problems, step))
    return Vertex.joined(
        [solve_tables(geometry.tables(part), a[part], b[part], n, m) for part in parts]
    )


def _is_plain_assignment(problem: Problem) -> bool:
    """Of a size where the Hungarian method is the fastest, given how much structure it has."""
    geometry, (_, n, m) = problem.geometry, problem.geometry.shape
    if (
        len(problem.a) > 1
        or min(n, m) not in HUNGARIAN_ROWS
        or not isinstance(geometry, DenseGeometry)
    ):
        return False
    even = problem.a.min() == problem.a.max() == problem.b.min() == problem.b.max()
    whole = n == m if problem.balanced else _full_side(problem) is not None
    return bool(even and whole and (min(n, m) <= 150 or not geometry.has_structure()))


def _full_side(problem: Problem) -> str | None:
    """The side that a partial problem uses up, if any."""
    if isinstance(problem.target, Partial):
        for side, weights in (("rows", problem.a), ("columns", problem.b)):
            if problem.target.mass >= weights.sum() * (1 - 1e-12):
                return side
    return None


def _assign(problem: Problem, method: str, tol: float, monitor: Monitor) -> Vertex:
    """One problem, by a method that needs the whole table, and one side to be used up."""
    side = "both" if problem.balanced else _full_side(problem)
    if side is None:
        raise ValueError(
            f"method={method!r} moves all the mass of one side, so it cannot take unbalanced, or a "
            "mass below both totals: leave method out"
        )
    table, (a,), (b,) = _whole_table(problem.geometry, method), problem.a, problem.b
    if side == "columns":
        table, a, b = np.ascontiguousarray(table.T), b, a
    if method == "hungarian":
        vertex = solve_hungarian(table, a, b, columns_fill=side == "both")
    elif max(a.max(), b.max()) - min(a.min(), b.min()) <= 1e-12 * a[0]:
        vertex = solve_auction(table, a[0], tol, monitor)
    else:
        raise ValueError(
            "method='auction' solves assignments, where all the weights are equal: leave method "
            "out, or for a rectangular assignment use solve_assignment"
        )
    rows, columns, masses, costs, f, g = vertex
    if side == "columns":
        return Vertex(columns, rows, masses, costs, g, f)
    level = f[f < np.inf].max(initial=0.0) if side == "rows" else 0.0  # rows may not be above zero
    return vertex._replace(f=f - level, g=g + level)


def _whole_table(geometry: Geometry, method: str) -> Array:
    _, n, m = geometry.shape
    if n * m > SMALL_TABLES and 24 * n * m > load_backend("numpy").free_bytes():
        raise MemoryError(
            f"method={method!r} needs the {n} x {m} costs as an array, which is too large: "
            "leave method out"
        )
    return geometry.tables()[0]
