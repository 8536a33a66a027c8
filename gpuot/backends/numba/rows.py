"""The reductions over rows, each written once for every kind of cost in `panels`.

Everything is in base-2 exponents. A call covers units `start` to `stop`, where a unit is one group
of rows of one problem. Units share no output, so the answer never depends on the threads.
"""

import math

from gpuot.backends.costs import Array, Groups
from gpuot.backends.numba.panels import (
    PANEL_ROWS,
    Operand,
    Work,
    exponentiate,
    four_rows,
    negligible,
)
from gpuot.backends.numba.simd import above, full, lanes, load, log2, maximum, store, total
from gpuot.backends.protocol import Rule
from gpuot.jit import helper, kernel

SKETCH_FLOOR = 2.0**-50
# A group's column sums are rescaled when a row outweighs their unit by more than 2 ** HEADROOM.
HEADROOM = 20.0


@helper
def _unit(groups: Groups, unit: int) -> tuple[int, int, Array]:
    problem, group = divmod(unit, len(groups.starts) - 1)
    return problem, group, groups.order[groups.starts[group] : groups.starts[group + 1]]


@kernel
def reduce_rows(
    start: int,
    stop: int,
    work: Work,
    cost: Operand,
    groups: Groups,
    values: Array,
    log_sums: Array,
    averages: Array,
    entropies: Array,
) -> None:
    """Each row's log-sum, its averages of (problems, channels, columns) values, and its entropy."""
    panel, width = work.panel, lanes(work.panel)
    for unit in range(start, stop):
        problem, _, rows = _unit(groups, unit)
        channels = values[problem if len(values) > 1 else 0]
        count, _ = cost.open(problem, rows, work)
        for first in range(0, len(rows), PANEL_ROWS):
            cost.fill(problem, four_rows(rows, first), count, work)
            for row in range(min(PANEL_ROWS, len(rows) - first)):
                at = problem, rows[first + row]
                row_sum = exponentiate(cost, problem, rows, first, row, count, work)
                log_sums[at] = work.offset[row] + work.top[row] + math.log2(row_sum)
                if row_sum == 0:
                    continue
                for channel in range(len(channels)):
                    product = full(0.0, panel)
                    for tile in range(count):
                        value = load(channels, (channel, work.tiles[tile] * width), panel)
                        product += value * load(panel, (row, tile * width), panel)
                    averages[at][channel] = total(product) / row_sum
                if entropies.size:
                    product = full(0.0, panel)
                    for tile in range(count):
                        term = load(panel, (row, tile * width), panel)
                        product += term * log2(maximum(term, 2.0 ** negligible(panel)))
                    entropies[at] = math.log2(row_sum) - total(product) / row_sum


@kernel
def sweep_rows(
    start: int,
    stop: int,
    work: Work,
    cost: Operand,
    groups: Groups,
    shifts: Array,
    bias: Array,
    rule: Rule,
    log_sums: Array,
    received: Array,
    summary: Array,
) -> None:
    """A whole Sinkhorn iteration for one exponential a pair.

    Each row is summed, given the mass `2 ** (bias + rule(-log_sum) + log_sum)`, and added to its
    group's row of `received`. `shifts` restores what was taken off the operand's bias. A group's
    `summary` is the log of the unit of its column sums, the mass sent in that unit, and the
    mass-weighted size of the exponents. A later call may go on from it with more of the rows.
    """
    for unit in range(start, stop):
        problem, group, rows = _unit(groups, unit)
        columns = received[problem, group]
        log_unit, sent, size = summary[problem, group]
        if sent == 0:
            columns[:] = 0
        count, magnitude = cost.open(problem, rows, work)
        for first in range(0, len(rows), PANEL_ROWS):
            cost.fill(problem, four_rows(rows, first), count, work)
            work.weight[:] = 0
            height = min(PANEL_ROWS, len(rows) - first)
            for row in range(height):
                at = problem, rows[first + row]
                row_sum = exponentiate(cost, problem, rows, first, row, count, work)
                log_sum = log_sums[at] = (
                    work.offset[row] + work.top[row] + math.log2(row_sum) + shifts[problem]
                )
                if row_sum == 0:
                    continue
                log_mass = bias[at] + (
                    min(max(-rule.slope * log_sum, rule.low), rule.high) + log_sum
                )
                if log_mass > log_unit + HEADROOM:
                    shrink = _flushed_exp2(log_unit - log_mass)
                    if sent > 0:
                        _scale(columns, shrink)
                        _scale(work.weight, shrink)
                    log_unit, sent, size = log_mass, sent * shrink, size * shrink
                mass = _flushed_exp2(log_mass - log_unit)
                work.weight[row] = mass / row_sum
                sent += mass
                size += mass * (magnitude + abs(work.top[row]))
            _add_panel(work.panel, work.weight[:height], work.tiles[:count], columns)
        state = summary[problem, group]
        state[0], state[1], state[2] = log_unit, sent, size


@helper
def _flushed_exp2(exponent: float) -> float:
    return math.exp2(exponent) if exponent > -64 else 0.0


@helper
def _scale(array: Array, factor: float) -> None:
    for at in range(len(array)):
        array[at] *= factor


@helper
def _add_panel(panel: Array, weights: Array, tiles: Array, columns: Array) -> None:
    # A short panel's other rows still hold exponents, which may be infinite: repeat its last.
    last, width = len(weights) - 1, lanes(panel)
    r1, r2 = min(1, last), min(2, last)
    w0, w1 = full(weights[0], panel), full(weights[r1] * (last >= 1), panel)
    w2, w3 = full(weights[r2] * (last >= 2), panel), full(weights[last] * (last >= 3), panel)
    for tile in range(len(tiles)):
        at, to = tile * width, tiles[tile] * width
        added = w0 * load(panel, (0, at), panel) + w1 * load(panel, (r1, at), panel)
        added += w2 * load(panel, (r2, at), panel) + w3 * load(panel, (last, at), panel)
        store(columns, to, load(columns, to, panel) + added)


@kernel
def sketch_rows(
    start: int, stop: int, work: Work, cost: Operand, groups: Groups, columns: Array, values: Array
) -> None:
    """A few entries of each row of the conditional plan. The outputs come in as zeros."""
    width, room = lanes(work.panel), columns.shape[1]
    for unit in range(start, stop):
        problem, _, rows = _unit(groups, unit)
        count, _ = cost.open(problem, rows, work)
        for first in range(0, len(rows), PANEL_ROWS):
            cost.fill(problem, four_rows(rows, first), count, work)
            for row in range(min(PANEL_ROWS, len(rows) - first)):
                index, terms = rows[first + row], work.panel[row, : count * width]
                row_sum = exponentiate(cost, problem, rows, first, row, count, work)
                threshold = _threshold(terms, room)
                # Systematic sampling: a term is drawn each time the running chance passes one.
                chance, taken = (index * 0.6180339887498949) % 1.0, 0
                for tile in range(count):
                    if total(load(terms, tile * width, terms)) <= SKETCH_FLOOR:
                        continue
                    for at in range(tile * width, (tile + 1) * width):
                        chance += min(terms[at] / threshold, 1.0)
                        if chance >= 1 and taken < room:
                            columns[index, taken] = work.tiles[tile] * width + at % width
                            values[index, taken] = max(terms[at], threshold) / row_sum
                            chance, taken = chance - 1, taken + 1


@helper
def _threshold(terms: Array, room: int) -> float:
    """The least level, no lower than the floor, at which `sum(min(terms / level, 1))` fits."""
    level = math.inf
    while True:
        large, small = full(0.0, terms), full(0.0, terms)
        for at in range(0, len(terms), lanes(terms)):
            term = load(terms, at, terms)
            large += above(term, level, full(1.0, terms))
            small += term - above(term, level, term)
        lower = max(total(small) / max(room - total(large), 1.0), SKETCH_FLOOR)
        if lower > 0.99 * level:
            return level
        level = lower


@kernel
def tabulate_rows(
    start: int, stop: int, work: Work, cost: Operand, groups: Groups, table: Array
) -> None:
    """The cost itself, from an operand with no bias."""
    for unit in range(start, stop):
        problem, _, rows = _unit(groups, unit)
        for first in range(0, len(rows), PANEL_ROWS):
            cost.fill(problem, four_rows(rows, first), len(work.tiles), work)
            for row in range(min(PANEL_ROWS, len(rows) - first)):
                out, exponents = table[problem, rows[first + row]], work.panel[row]
                for at in range(len(out)):
                    out[at] = abs(exponents[at])
