"""The kernels in plain NumPy. Written to be read; the other backends are tested against it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuot.backends.costs import Array, Compressed, Cost, Dense, Full, Groups, Points, Sparse
from gpuot.backends.host import HostBackend
from gpuot.backends.lines import Line
from gpuot.backends.numpy import staggered
from gpuot.backends.protocol import (
    ANDERSON_RIDGE,
    History,
    Precision,
    Presolved,
    Rule,
    Stage,
    Sweep,
    folded,
)
from gpuot.backends.staggered import Staggered

BLOCK_ENTRIES = 2**18
SORTED_RUN = 32  # a partition sorts points down to runs of about this length


@dataclass(frozen=True)
class ArrayShares:
    """`Shares` held as a (problems, groups, columns) array."""

    shares: Array

    def collect(self, by_column: Array) -> Array:
        """`shares @ by_column`."""
        return np.matmul(self.shares, by_column[:, :, None])[:, :, 0]

    def spread(self, by_group: Array) -> Array:
        """`shares.T @ by_group`."""
        return np.matmul(by_group[:, None, :], self.shares)[:, 0]

    def links(self, weights: Array) -> Array:
        """`shares @ diag(weights) @ shares.T`."""
        return np.matmul(self.shares * weights[:, None, :], self.shares.swapaxes(1, 2))


def softmin(gaps: Array, eps: float, axis: int) -> tuple[Array, Array]:
    """`-eps log sum exp(-gaps / eps)` along an axis, and each term's share of the sum."""
    least = gaps.min(axis=axis, keepdims=True)
    terms = np.exp((np.where(np.isfinite(least), least, 0.0) - gaps) / eps)
    total = np.maximum(terms.sum(axis=axis, keepdims=True), 1.0)
    return (least - eps * np.log(total)).squeeze(axis), terms / total


def lowest(prices: Array, width: int) -> Array:
    """The places of each row's lowest prices, in rising order, with -1 for those that are `inf`."""
    places = np.argpartition(prices, width - 1, axis=1)[:, :width]
    order = np.argsort(np.take_along_axis(prices, places, 1), axis=1)
    places = np.take_along_axis(places, order, 1)
    return np.where(np.take_along_axis(prices, places, 1) < np.inf, places, -1)


def _rows(cost: Full, rows: Array) -> Array:
    if isinstance(cost, Dense):
        matrix = cost.matrix.swapaxes(1, 2) if cost.transposed else cost.matrix
        return matrix[:, rows].astype(np.float64, copy=False)
    x, total = cost.x[:, rows], np.zeros((len(cost.x), len(rows), cost.y.shape[1]), like=cost.x)
    # Each axis is made contiguous, since every row goes along it.
    for axis, along in enumerate(cost.y.transpose(2, 0, 1).copy()):
        difference = x[:, :, None, axis] - along[:, None]
        total += np.abs(difference) if cost.norm == 1 else np.square(difference)
    return total if cost.power == cost.norm else total ** (cost.power / cost.norm)


def _blocks(
    cost: Full, problems: int, rows: Array | None = None, entries: int = BLOCK_ENTRIES
) -> Iterator[tuple[Array, Array]]:
    _, n, m = cost.shape
    rows = np.arange(n) if rows is None else rows
    height = max(1, entries // (problems * m))
    for start in range(0, len(rows), height):
        chosen = rows[start : start + height]
        yield chosen, _rows(cost, chosen)


def _reduce_sparse(cost: Compressed, h: Array, eps: float, values: Array) -> tuple[Array, Array]:
    """The softmin, and the mean of (problems or 1, stored entries, channels) values."""
    n = len(cost.starts) - 1
    at: Any = (slice(None), np.repeat(np.arange(n), np.diff(cost.starts)))

    def row_sums(entries: Array) -> Array:
        sums = np.zeros((len(h), n, *entries.shape[2:]))
        np.add.at(sums, at, entries)
        return sums

    gaps = cost.values - h[:, cost.columns]
    least = np.full((len(h), n), np.inf)
    np.minimum.at(least, at, gaps)
    terms = np.exp((np.where(np.isfinite(least), least, 0.0)[at] - gaps) / eps)
    total = np.maximum(row_sums(terms), 1.0)
    return least - eps * np.log(total), row_sums(terms[:, :, None] * values) / total[:, :, None]


def _reduce(
    cost: Full, h: Array, eps: float, mean: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """The softmin, and `mean(conditional plan, cost)`, by blocks of rows."""
    softmins, means = [], []
    for _, block in _blocks(cost, len(h)):
        smallest, plan = softmin(block - h[:, None], eps, axis=2)
        softmins.append(smallest)
        means.append(mean(plan, block))
    return np.concatenate(softmins, axis=1), np.concatenate(means, axis=1)


class NumpyBackend(HostBackend):
    """See `gpuot.backends.protocol.Backend` for what each method means."""

    name = "numpy"
    block_entries = BLOCK_ENTRIES

    def describe(self) -> str:
        return f"NumPy {np.__version__}"

    def softmin(self, cost: Cost, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        return self.average(cost, h, np.empty((1, h.shape[1], 0)), eps)[0]

    def average(
        self, cost: Cost, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        if isinstance(cost, Sparse):
            return _reduce_sparse(cost.by_row, h, eps, values[:, cost.by_row.columns])
        return _reduce(cost, h, eps, lambda plan, _: plan @ values)

    def mean_cost(self, cost: Cost, h: Array, eps: float) -> tuple[Array, Array]:
        if isinstance(cost, Sparse):
            smallest, mean = _reduce_sparse(cost.by_row, h, eps, cost.by_row.values[None, :, None])
            return smallest, mean[:, :, 0]
        return _reduce(cost, h, eps, lambda plan, C: (plan * np.where(plan > 0, C, 0.0)).sum(2))

    def sweep(
        self, cost: Cost, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision
    ) -> Sweep:
        row_softmin = self.softmin(cost, h, eps)
        sent = folded(bias, rule, row_softmin)
        rounding = np.zeros_like(h, shape=len(h))
        if isinstance(cost, Sparse) or cost.row_groups is None:
            return Sweep(row_softmin, self.softmin(cost.T, sent, eps), rounding)

        def from_rows(group: Array) -> Array:
            blocks = _blocks(cost, len(h), group)
            parts = [softmin(block - sent[:, rows, None], eps, 1)[0] for rows, block in blocks]
            return softmin(np.stack(parts), eps, axis=0)[0]

        groups = np.split(cost.row_groups.order, cost.row_groups.starts[1:-1])
        column_softmin, shares = softmin(np.stack(list(map(from_rows, groups)), 1), eps, axis=1)
        return Sweep(row_softmin, column_softmin, rounding, ArrayShares(shares))

    def convolve(self, line: Line, h: Array) -> Array:
        n, exponents = len(h), h.T * line.scale
        log_sums = np.empty(exponents.shape)
        for first in range(0, n, line.block):
            offsets, size = n - 1 + first - np.arange(n), min(line.block, n - first)
            levels = exponents - line.least[offsets]
            top = levels.max(axis=1, keepdims=True, initial=-1e300)
            sums = np.exp2(levels - top) @ line.factors[offsets, :size]
            log_sums[:, first : first + size] = np.log2(sums) + top
        return log_sums / line.scale

    def relax(self, state: Staggered, potential: Array, step: float) -> None:
        staggered.relax(state, potential, step)

    def diverge(self, state: Staggered) -> Array:
        return staggered.diverge(state)

    def cosines(self, array: Array, axes: tuple[int, ...], *, inverse: bool = False) -> Array:
        transform = self.fft.idctn if inverse else self.fft.dctn
        return transform(array, axes=axes, overwrite_x=True)

    def sketch(self, cost: Full, h: Array, eps: float, width: int) -> tuple[Array, Array]:
        # Priority sampling: keep the largest of value / uniform, raised to the first one left out.
        random = np.random.default_rng(0)
        columns, values = [], []
        for _, block in _blocks(cost, 1, entries=self.block_entries):
            plan = np.pad(softmin(block[0] - h, eps, axis=1)[1], ((0, 0), (0, 1)))
            by_row, by_column = (self.asarray(random.random(size)) for size in plan.shape)
            priority = plan / (1.0 - (1e6 * by_row[:, None] * by_column) % 1.0)
            best = np.argpartition(-priority, width, axis=1)[:, : width + 1]
            threshold = np.take_along_axis(priority, best[:, width:], axis=1)
            columns.append(np.minimum(best[:, :width], h.shape[1] - 1))
            values.append(np.maximum(np.take_along_axis(plan, best[:, :width], 1), threshold))
        return np.concatenate(columns), np.concatenate(values)

    def cheapest(self, cost: Full, h: Array, width: int) -> Array:
        found, m = [], cost.shape[2]
        for _, block in _blocks(cost, 1, entries=self.block_entries):
            prices = np.pad(block[0] - h, ((0, 0), (0, max(width - m, 0))), constant_values=np.inf)
            found.append(lowest(prices, width))
        return np.concatenate(found)

    def tabulate(self, cost: Points, precision: Precision) -> Array:
        table = np.empty(cost.shape, precision)
        for rows, block in _blocks(cost, len(cost.x)):
            table[:, rows] = block
        return table

    def distance_sums(self, cost: Points, weights: Array) -> Array | None:
        return None

    def partition(self, points: Array, weights: Array, count: int) -> Groups:
        # Halve every group along its widest axis, and go on past `count` to sort within groups.
        n, by_axis = len(points), (points - points[0]).T
        positions = np.arange(n, like=points)

        def halves(order: Array, parts: int) -> Groups:
            return Groups(order, -(np.arange(parts + 1, like=order) * -n // parts))

        order = positions
        for level in range(max(count, n // SORTED_RUN).bit_length() - 1 if count < n else 0):
            groups, labels = halves(order, 2**level), positions * 2**level // n
            sizes = groups.starts[1:] - groups.starts[:-1]
            squares = groups.sums(np.square(by_axis)) - np.square(groups.sums(by_axis)) / sizes
            keys = by_axis[squares.argmax(axis=0)[labels], order]
            order = order[np.argsort(labels + keys / (4 * np.abs(keys).max() + 1e-300))]
        return halves(order, n if count == n else 2 ** (count.bit_length() - 1))

    def extrapolate(self, history: History, output: Array, residual: Array) -> Array:
        outputs, residuals, gram, count = history
        problems, slots = np.arange(len(count), like=count), np.arange(gram.shape[1], like=count)
        newest = count % len(slots)
        outputs[problems, newest] = output
        residuals[problems, newest] = residual
        products = np.matmul(residuals, residual[:, :, None])[:, :, 0]
        gram[problems, newest] = products
        gram[problems, :, newest] = products
        count += 1

        squares = gram[:, slots, slots]
        used = (slots < count[:, None]) & (squares > 0)
        scale = np.where(used, 1 / np.sqrt(np.where(used, squares, 1.0)), 0.0)
        system = np.where(used[:, :, None] & used[:, None], gram, 0.0)
        system *= scale[:, :, None] * scale[:, None]
        system[:, slots, slots] = 1 + ANDERSON_RIDGE
        mix = self.solve(system, scale) * scale
        mix /= np.maximum(mix.sum(axis=1, keepdims=True), 1e-300)
        offsets = np.where(used[:, :, None], outputs - output[:, None], 0.0)
        return output + np.matmul(mix[:, None], offsets)[:, 0]

    def solve(self, matrix: Array, right: Array) -> Array:
        return np.linalg.solve(matrix, right[:, :, None])[:, :, 0]

    def presolve(
        self, cost: Full, a: Array, b: Array, g: Array, stages: list[Stage], max_iter: int
    ) -> Presolved | None:
        return None
