"""Finds each row's few largest exponents, which are its cheapest columns."""

import math

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array, Groups
from gpuot.backends.numba.panels import PANEL_ROWS, Operand, Work, four_rows
from gpuot.backends.numba.simd import full, lanes, largest, load, maximum, padded, prefetch
from gpuot.jit import helper, kernel

ROWS_AHEAD = 4


@helper
def _scattered(index: int, count: int) -> int:
    """A place in `range(count)` that is far from those of the neighbouring indices."""
    return int((index * 0.6180339887498949) % 1.0 * count)


@helper
def _insert(levels: Array, found: Array, level: float, index: int) -> float:
    """Put an entry into a list that is in falling order. Returns the list's last level."""
    at = len(levels) - 1
    while at and levels[at - 1] < level:
        levels[at], found[at], at = levels[at - 1], found[at - 1], at - 1
    levels[at], found[at] = level, index
    return levels[-1]  # type: ignore[no-any-return]


@kernel
def along_rows(
    start: int, stop: int, work: Work, cost: Operand, groups: Groups, levels: Array, found: Array
) -> None:
    """`levels` comes in as `-inf`. Rows start at scattered tiles, so ties go to many columns."""
    panel, width = work.panel, lanes(work.panel)
    for group in range(start, stop):
        rows = groups.order[groups.starts[group] : groups.starts[group + 1]]
        count, _ = cost.open(0, rows, work)
        for first in range(0, len(rows), PANEL_ROWS):
            cost.fill(0, four_rows(rows, first), count, work)
            for row in range(min(PANEL_ROWS, len(rows) - first)):
                index, bar = rows[first + row], -math.inf
                upcoming = rows[min(first + row + PANEL_ROWS, len(rows) - 1)]
                if found.shape[1] <= width:  # every lane has an entry at least this large
                    tops = full(bar, panel)
                    for tile in range(count):
                        cost.fetch(0, upcoming, tile * width, panel)
                        tops = maximum(load(panel, (row, tile * width), panel), tops)
                    bar = np.nextafter(-largest(0.0 - tops), bar)
                tile = _scattered(index, count)
                for _ in range(count):
                    tile = tile + 1 if tile + 1 < count else 0
                    if largest(load(panel, (row, tile * width), panel)) <= bar:
                        continue
                    for lane in range(width):
                        level = panel[row, tile * width + lane]
                        if level > bar:
                            column = work.tiles[tile] * width + lane
                            bar = max(bar, _insert(levels[index], found[index], level, column))


@kernel
def _down(
    matrix: Array, h: Array, order: Array, start: int, bars: Array, levels: Array, found: Array
) -> None:
    width, whole = lanes(bars), len(bars) - len(bars) % lanes(bars)
    for turn, row in enumerate(order):
        upcoming = order[min(turn + ROWS_AHEAD, len(order) - 1)]
        for first in range(0, len(bars), width):
            if first < whole:
                prefetch(matrix, (upcoming, start + first), bars)
                gains = full(h[row], bars) - load(matrix, (row, start + first), bars)
                if largest(gains - load(bars, first, bars)) <= 0:
                    continue
            for at in range(first, min(first + width, len(bars))):
                level = h[row] - matrix[row, start + at]
                if level > bars[at]:
                    bars[at] = _insert(levels[at], found[at], level, row)


def down_columns(matrix: Array, h: Array, levels: Array, found: Array) -> None:
    """As `along_rows` for the columns of a matrix, which it still reads by rows."""
    # In a shuffled order, few entries beat all those before them.
    order = np.random.default_rng(0).permutation(np.flatnonzero(h > -np.inf))
    matrix, bars = matrix.view(), np.full(len(levels), -np.finfo(float).max)
    matrix.flags.writeable, strip = False, 64 * padded(1, np.float64)

    def task(start: int, stop: int) -> None:
        part = slice(start * strip, stop * strip)
        _down(matrix, h, order, part.start, bars[part], levels[part], found[part])

    threads.run(task, -(-len(bars) // strip), matrix.size)
