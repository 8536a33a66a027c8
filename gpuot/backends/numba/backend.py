"""Converts between the protocol's potentials and the kernels' base-2 exponents."""

import math

import numba
import numpy as np

from gpuot import threads
from gpuot.backends import load_backend
from gpuot.backends.costs import Array, Cost, Dense, Full, Groups, Points, Sparse
from gpuot.backends.host import HostBackend
from gpuot.backends.lines import Line
from gpuot.backends.numba import cheapest, cutting, energy, lines, mixing, rows, small, staggered
from gpuot.backends.numba.operands import LOG2_E, Layout, lay_out
from gpuot.backends.numba.panels import CUTOFFS
from gpuot.backends.numba.shares import ReceivedShares, column_sums
from gpuot.backends.numba.simd import VECTOR_BYTES, aligned, padded
from gpuot.backends.numba.sparse import reduce_sparse
from gpuot.backends.protocol import History, Precision, Presolved, Rule, Stage, Sweep, folded
from gpuot.backends.staggered import Staggered

RUN_LENGTH = 32  # rows to a unit of work, where the cost has no groups
MOST_RUNS = 16  # in a sweep, where each unit keeps its own column sums
THREADED_COSINES = 30_000
SMALL_PAIRS = 2**18
TINY_TABLE = 100_000  # differences, below which laying points out for a kernel takes longer
PAIRS_PER_SMALL_ENTRY = 25  # what a whole small solve costs, in pairs of one sweep
_NO_ENTROPY = np.empty((0, 0))


def _exponents(h: Array, eps: float, precision: Precision) -> tuple[Array, Array]:
    """`h` in base 2, less a shift that makes it small enough for float32, and that shift."""
    shift = (
        h.max(axis=1, keepdims=True).clip(-1e300)
        if precision is np.float32
        else np.zeros((len(h), 1))
    )
    return np.multiply(h - shift, LOG2_E / eps, order="C"), shift


def _groups(cost: Full) -> Groups:
    return cost.row_groups or Groups.runs(np.arange(cost.shape[1]), RUN_LENGTH)


def _reduce(layout: Layout, groups: Groups, values: Array, entropies: Array) -> tuple[Array, Array]:
    problems, n, _ = layout.shape
    log_sums, averages = np.zeros((problems, n)), np.zeros((problems, n, values.shape[2]))
    channels = layout.by_tile(values.swapaxes(1, 2), 0.0, layout.precision)
    layout.run(rows.reduce_rows, groups, channels, log_sums, averages, entropies)
    return log_sums, averages


class NumbaBackend(HostBackend):
    """See `gpuot.backends.protocol.Backend` for what each method means."""

    name = "numba"

    def describe(self) -> str:
        return (
            f"Numba {numba.__version__} on {threads.THREADS} threads, {VECTOR_BYTES * 4}-bit SIMD"
        )

    def softmin(self, cost: Cost, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        return self.average(cost, h, np.empty((1, h.shape[1], 0)), eps, precision)[0]

    def average(
        self, cost: Cost, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        bias, shift = _exponents(h, eps, precision)
        if isinstance(cost, Sparse):
            log_sums, averages = reduce_sparse(cost.by_row, bias, LOG2_E / eps, values, False)
        else:
            layout = lay_out(cost, bias, LOG2_E / eps, precision)
            log_sums, averages = _reduce(layout, _groups(cost), values, _NO_ENTROPY)
        return -log_sums * (eps / LOG2_E) - shift, averages

    def mean_cost(self, cost: Cost, h: Array, eps: float) -> tuple[Array, Array]:
        bias, scale = _exponents(h, eps, np.float64)[0], LOG2_E / eps
        if isinstance(cost, Sparse):
            entries = cost.by_row.values[None, :, None]
            log_sums, means = reduce_sparse(cost.by_row, bias, scale, entries, True)
            return -log_sums / scale, means[:, :, 0]
        # The kernels never hold the cost itself, but it is the bias less the exponent.
        entropies = np.zeros((len(h), cost.shape[1]))
        layout = lay_out(cost, bias, scale, np.float64)
        log_sums, mean_bias = _reduce(
            layout, _groups(cost), bias.clip(-1e300)[..., None], entropies
        )
        means = mean_bias[:, :, 0] - log_sums + entropies
        noise = 2.0**-50 * (np.abs(log_sums) + entropies + 1)  # which must not make a zero negative
        size = means if isinstance(cost, Points) else np.abs(means)
        means = np.where(size > noise, means, 0.0)
        return -log_sums / scale, means / scale

    def sweep(
        self, cost: Cost, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision
    ) -> Sweep:
        if isinstance(cost, Sparse):
            row_softmin = self.softmin(cost, h, eps)
            column_softmin = self.softmin(cost.T, folded(bias, rule, row_softmin), eps)
            return Sweep(row_softmin, column_softmin, np.zeros(len(h)))

        problems, (_, n, m), scale = len(h), cost.shape, LOG2_E / eps
        exponents, shift = _exponents(h, eps, precision)
        layout = lay_out(cost, exponents, scale, precision)
        runs = -(-MOST_RUNS // problems)
        groups = cost.row_groups or Groups.runs(np.arange(n), max(RUN_LENGTH, -(-n // runs)))
        log_sums, summary = np.empty((problems, n)), np.zeros((problems, groups.size, 3))
        summary[:, :, 0] = -np.inf
        received = aligned((problems, groups.size, padded(m, precision)), precision)
        in_exponents = Rule(float(rule.slope), rule.low * scale, rule.high * scale)
        row_bias = np.multiply(bias, scale, order="C")
        shifts = shift[:, 0] * scale
        layout.run(
            rows.sweep_rows, groups, shifts, row_bias, in_exponents, log_sums, received, summary
        )
        row_softmin = log_sums / -scale

        log_units, sent, sizes = summary.transpose(2, 0, 1)
        log_unit = log_units.max(axis=1, keepdims=True).clip(-1e300)
        group_scale = np.exp2(log_units - log_unit)
        mass = (sent * group_scale).sum(axis=1, keepdims=True).clip(1e-300)
        totals = column_sums(received, group_scale)
        # What the kernel dropped could be all that a starved column gets: reduce those exactly.
        fed = totals > mass * 2.0 ** (CUTOFFS[precision is np.float64] + 5)
        totals = np.where(fed, totals, np.inf)
        log_totals, fed = layout.by_column(np.log2(totals) + log_unit), layout.by_column(fed)
        column_softmin = np.where(fed, h - log_totals / scale, 0.0)
        starved = ~fed & (h > -np.inf)
        if starved.any():
            exact = self._column_softmin(cost, folded(bias, rule, row_softmin), eps, starved)
            column_softmin = np.where(starved, exact, column_softmin)

        size = (sizes * group_scale).sum(axis=1) / mass[:, 0]
        if precision is np.float32:
            # Only float64 can tell a row that is very far from one that is forbidden.
            size[np.isinf(log_sums).any(axis=1)] = np.inf
        rounding = np.finfo(precision).epsneg * (size + 16 + np.diff(groups.starts).max() / 16)
        shares = cost.row_groups and ReceivedShares(received, group_scale, 1 / totals, layout)
        return Sweep(row_softmin, column_softmin, rounding, shares or None)

    def _column_softmin(self, cost: Full, h: Array, eps: float, wanted: Array) -> Array:
        """Right only in the wanted columns."""
        order = _groups(cost.T).order
        groups = Groups.runs(order[wanted.any(axis=0)[order]], RUN_LENGTH)
        layout = lay_out(cost.T, _exponents(h, eps, np.float64)[0], LOG2_E / eps, np.float64)
        log_sums, _ = _reduce(layout, groups, np.empty((1, h.shape[1], 0)), _NO_ENTROPY)
        return log_sums * -(eps / LOG2_E)

    def convolve(self, line: Line, h: Array) -> Array:
        return lines.convolve(line, h)

    def relax(self, state: Staggered, potential: Array, step: float) -> None:
        staggered.relax(state, potential, step)

    def diverge(self, state: Staggered) -> Array:
        return staggered.diverge(state)

    def cosines(self, array: Array, axes: tuple[int, ...], *, inverse: bool = False) -> Array:
        transform = self.fft.idctn if inverse else self.fft.dctn
        workers = threads.THREADS if array.size > THREADED_COSINES else 1
        return transform(array, axes=axes, overwrite_x=True, workers=workers)

    def sketch(self, cost: Full, h: Array, eps: float, width: int) -> tuple[Array, Array]:
        layout = lay_out(cost, _exponents(h, eps, np.float64)[0], LOG2_E / eps, np.float64)
        values = np.zeros((cost.shape[1], width))
        columns = np.zeros_like(values, np.int64)
        layout.run(rows.sketch_rows, _groups(cost), columns, values)
        return columns if layout.order is None else layout.order[columns], values

    def cheapest(self, cost: Full, h: Array, width: int) -> Array:
        levels = np.full((cost.shape[1], width), -np.inf)
        found = np.full_like(levels, -1, np.int64)
        if isinstance(cost, Dense) and cost.transposed:
            cheapest.down_columns(cost.matrix[0], np.ascontiguousarray(h[0]), levels, found)
            return found
        # At so steep a scale, only the tiles that may hold a row's very best are kept.
        framed = isinstance(cost, Points) and cost.quadratic and cost.row_groups is not None
        scale = (
            2.0 ** (40 - 2 * math.frexp(cost.diameter)[1])
            if isinstance(cost, Points) and framed
            else 1.0
        )
        layout = lay_out(cost, h * scale, scale, np.float64, framed)
        layout.run(cheapest.along_rows, _groups(cost), levels, found)
        return found if layout.order is None else np.where(found < 0, -1, layout.order[found])

    def tabulate(self, cost: Points, precision: Precision) -> Array:
        problems, _, m = cost.shape
        if math.prod(cost.shape) * cost.x.shape[2] <= TINY_TABLE:
            return load_backend("numpy").tabulate(cost, precision)
        table = np.empty(cost.shape, precision)
        layout = lay_out(cost, np.zeros((problems, m)), 1.0, precision, framed=False)
        layout.run(rows.tabulate_rows, _groups(cost), table)
        return table

    def distance_sums(self, cost: Points, weights: Array) -> Array | None:
        return energy.distance_sums(cost, weights)

    def partition(self, points: Array, weights: Array, count: int) -> Groups:
        return cutting.partition(points, weights, count)

    def extrapolate(self, history: History, output: Array, residual: Array) -> Array:
        mixed, residual = np.array(output, order="C"), np.ascontiguousarray(residual)
        depth = history.gram.shape[1]

        def task(start: int, stop: int) -> None:
            scratch = np.empty((depth + 2, depth))
            mixing.extrapolate_all(start, stop, history, mixed, residual, scratch)

        threads.run(task, len(mixed), 5 * history.outputs.size)
        return mixed

    def solve(self, matrix: Array, right: Array) -> Array:
        solution = np.array(right, order="C")
        mixing.solve_all(np.array(matrix, order="C"), solution)
        return solution

    def presolve(
        self, cost: Full, a: Array, b: Array, g: Array, stages: list[Stage], max_iter: int
    ) -> Presolved | None:
        problems, (_, n, m) = len(g), cost.shape
        if n * padded(m, np.float64) > SMALL_PAIRS:
            return None
        table = np.array([(stage.eps, stage.tol, *stage.source, *stage.target) for stage in stages])
        out = (
            np.array(g, order="C"),
            np.zeros((problems, n)),
            np.zeros((problems, m)),
            np.full(problems, np.inf),
            np.zeros(problems, np.int64),
        )
        traces = []

        def task(start: int, stop: int) -> None:
            part = slice(start, stop)
            traces.append(trace := np.full((len(stages), small.STEPS_PER_STAGE), -1.0))
            weights = np.array(a[part], order="C"), np.array(b[part], order="C")
            outputs = [array[part] for array in out]
            costs, space = self._matrices(cost.problems(part)), small.Space.allocate(n, m)
            small.anneal(costs, *weights, table, max_iter, space, tuple(outputs), trace)

        threads.run(task, problems, problems * (n + 30) * (m + 30) * PAIRS_PER_SMALL_ENTRY)
        worst = np.maximum.reduce(traces)
        stage, step = np.nonzero(worst >= 0)
        return Presolved(*out, list(zip(stage.tolist(), worst[stage, step].tolist(), strict=True)))

    def _matrices(self, cost: Full) -> Array:
        if isinstance(cost, Dense):
            matrix = cost.matrix.swapaxes(1, 2) if cost.transposed else cost.matrix
            return np.array(matrix, np.float64, order="C")
        return self.tabulate(cost, np.float64)
