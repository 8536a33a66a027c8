"""Products with the per-group column sums that a sweep leaves behind.

These avoid BLAS, whose idle threads spin for milliseconds and take cores from the next sweep.
"""

from dataclasses import dataclass

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array
from gpuot.backends.numba.operands import Layout
from gpuot.backends.numba.simd import (
    above,
    aligned,
    full,
    lanes,
    largest,
    load,
    maximum,
    store,
    total,
)
from gpuot.jit import helper, kernel

CHUNK = 512  # columns whose links are summed at once
SLABS = 8  # fixed, so that the order of summation does not depend on the threads
FAINT = 1e-15  # products of anything smaller would be denormal in float32


def column_sums(received: Array, by_group: Array) -> Array:
    """`by_group @ received` for each problem, in float64."""
    sums = np.zeros((len(received), received.shape[2]))
    _spread(received, np.ascontiguousarray(by_group), sums)
    return sums


@dataclass(frozen=True)
class ReceivedShares:
    """`Shares`, as `diag(group_scale) @ received @ diag(column_scale)` in the layout's order."""

    received: Array
    group_scale: Array
    column_scale: Array
    layout: Layout

    def collect(self, by_column: Array) -> Array:
        """`shares @ by_column`."""
        sums = np.empty_like(self.group_scale)
        _collect(self.received, self._tiled(by_column) * self.column_scale, sums)
        return sums * self.group_scale

    def spread(self, by_group: Array) -> Array:
        """`shares.T @ by_group`."""
        sums = column_sums(self.received, by_group * self.group_scale)
        return self.layout.by_column(sums * self.column_scale)

    def links(self, weights: Array) -> Array:
        """`shares @ diag(weights) @ shares.T`, to float32 accuracy: it only shapes a step."""
        problems, groups, columns = self.received.shape
        unit = weights.max(axis=1, keepdims=True).clip(1e-300)
        scale = np.sqrt(self._tiled(weights / unit)) * self.column_scale
        work = problems * groups**2 * columns / 20
        slabs = int(np.clip(work / threads.WORTH_A_THREAD / 4, 1, SLABS))
        parts = np.zeros((problems, slabs, groups, groups))

        def task(start: int, stop: int) -> None:
            packed, active = aligned((groups + 3, CHUNK), np.float32), np.empty(groups, np.int64)
            _links(start, stop, self.received, self.group_scale, scale, packed, active, parts)

        threads.run(task, problems * slabs, work)
        lower = parts.sum(axis=1) * unit[:, :, None]
        return lower + np.tril(lower, -1).swapaxes(1, 2)

    def _tiled(self, by_column: Array) -> Array:
        return self.layout.by_tile(by_column, 0.0, np.float64)


@kernel
def _spread(received: Array, by_group: Array, sums: Array) -> None:
    for problem in range(len(received)):
        for group in range(received.shape[1]):
            factor = full(by_group[problem, group], sums)
            for at in range(0, received.shape[2], lanes(sums)):
                added = factor * load(received, (problem, group, at), sums)
                store(sums, (problem, at), load(sums, (problem, at), sums) + added)


@kernel
def _collect(received: Array, by_column: Array, sums: Array) -> None:
    for problem in range(len(received)):
        for group in range(received.shape[1]):
            product = full(0.0, sums)
            for at in range(0, received.shape[2], lanes(sums)):
                column = load(by_column, (problem, at), sums)
                product += column * load(received, (problem, group, at), sums)
            sums[problem, group] = total(product)


@kernel
def _links(
    start: int,
    stop: int,
    received: Array,
    group_scale: Array,
    column_scale: Array,
    packed: Array,
    active: Array,
    parts: Array,
) -> None:
    """The lower triangle, a chunk of columns at a time, among the groups that reach the chunk."""
    columns, slabs = received.shape[2], parts.shape[1]
    for unit in range(start, stop):
        problem, slab = divmod(unit, slabs)
        for first in range(slab * CHUNK, columns, slabs * CHUNK):
            depth, count = min(CHUNK, columns - first), 0
            for group in range(received.shape[1]):
                top = full(0.0, load(column_scale, (problem, first), received))
                for at in range(0, depth, lanes(received)):
                    scale = load(column_scale, (problem, first + at), received)
                    share = load(received, (problem, group, first + at), received) * scale
                    share *= group_scale[problem, group]
                    top = maximum(share, top)
                    store(packed, (count, at), above(share, FAINT, share))
                packed[count, depth : depth + -depth % lanes(packed)] = 0
                active[count] = group
                count += largest(top) > FAINT
            packed[count : count + 3] = 0
            _add_products(packed, depth, active[:count], parts[problem, slab])


@helper
def _add_products(packed: Array, depth: int, active: Array, links: Array) -> None:
    for row in range(0, len(active), 4):
        end = min(row + 4, len(active))
        for other in range(end):
            s0 = s1 = s2 = s3 = full(0.0, packed)
            for at in range(0, depth, lanes(packed)):
                shares = load(packed, (other, at), packed)
                s0 += shares * load(packed, (row, at), packed)
                s1 += shares * load(packed, (row + 1, at), packed)
                s2 += shares * load(packed, (row + 2, at), packed)
                s3 += shares * load(packed, (row + 3, at), packed)
            products = total(s0), total(s1), total(s2), total(s3)
            for line in range(max(row, other), end):
                links[active[line], active[other]] += products[line - row]
