"""Primal-dual ascent by shortest augmenting paths: the Hungarian method, for any weights."""

import math
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.jit import helper, kernel
from gpuot.solvers.exact.problem import Vertex
from gpuot.solvers.exact.units import dust_limit, in_units, is_dust, unit_of

SCANNED_PAIRS = 2**28  # between two returns to Python
ROW, COLUMN, FLOW, NEXT = range(4)


class State(NamedTuple):
    """The plan so far is a linked list of entries for each column. One more list has the unused."""

    supplies: Array
    demands: Array
    g: Array
    first: Array
    entries: Array  # (room, 4)


def solve_hungarian(table: Array, a: Array, b: Array, *, columns_fill: bool) -> Vertex:
    """All of `a` moves. Without `columns_fill`, `b` only caps what each column takes."""
    (n, m), unit = table.shape, unit_of(b.sum())
    g = table.min(axis=0) if columns_fill else np.zeros(m)
    g = np.where(b > 0, np.where(g < np.inf, g, 0.0), -np.inf)
    state = State(
        in_units(a, unit), in_units(b, unit), g, np.full(m + 1, -1), np.empty((0, 4), np.int64)
    )
    scratch, row = (np.empty((3, m)), np.empty((2, m), np.int64), np.full((2, n), -1)), 0
    while row < n:
        # A path adds at most one entry for each row on it.
        if np.count_nonzero(state.entries[:, FLOW] == 0) < n:
            fresh = np.zeros((n + m + len(state.entries), 4), np.int64)
            fresh[:, NEXT] = np.arange(len(state.entries) + 1, len(state.entries) + len(fresh) + 1)
            fresh[-1, NEXT], state.first[m] = state.first[m], len(state.entries)
            state = state._replace(entries=np.concatenate([state.entries, fresh]))
        row = _ascend(table, row, *state, *scratch)
    rows, columns, flows = state.entries[state.entries[:, FLOW] > 0, :NEXT].T
    f = np.where(a > 0, (table - g).min(axis=1), -np.inf)
    return Vertex.single(rows, columns, flows * unit, table[rows, columns], f, g)


@helper
def _scan(
    costs: Array, row: int, offset: float, open_g: Array, distances: Array, via: Array
) -> int:
    """Go on from a row. Returns the least distance, as the integer with the same bits."""
    least = np.float64(math.inf).view(np.int64)
    for column in range(len(costs)):  # with no branch, and an integer minimum, it is vectorised
        distance, old = abs(costs[column] - open_g[column] + offset), distances[column]
        via[column] = row if distance < old else via[column]
        distances[column] = distance = distance if distance < old else old
        least = min(least, np.float64(distance).view(np.int64))
    return int(least)


@helper
def _nearest(distances: Array, demands: Array, least: float) -> int:
    """Of the columns at this distance, one that still has room if there is any."""
    nearest, m = -1, len(distances)
    for column in range(m):
        nearest = max(
            nearest, (column + m * (demands[column] > 0)) if distances[column] == least else -1
        )
    return nearest % m


@helper
def _shift(state: State, row: int, column: int, change: int) -> int:
    """Change an entry of the plan. Returns by how much that changes the number in use."""
    first, entries, unused = state.first, state.entries, len(state.first) - 1
    before, at = -1, first[column]
    while at >= 0 and entries[at, ROW] != row:
        before, at = at, entries[at, NEXT]
    if at < 0:
        at = first[unused]
        first[unused], entries[at, NEXT], first[column] = entries[at, NEXT], first[column], at
        entries[at, ROW], entries[at, COLUMN], entries[at, FLOW] = row, column, change
        return 1
    entries[at, FLOW] += change
    if entries[at, FLOW]:
        return 0
    if before < 0:
        first[column] = entries[at, NEXT]
    else:
        entries[before, NEXT] = entries[at, NEXT]
    entries[at, NEXT], first[unused] = first[unused], at
    return -1


@kernel
def _ascend(
    table: Array,
    source: int,
    supplies: Array,
    demands: Array,
    g: Array,
    first: Array,
    entries: Array,
    numbers: Array,
    indices: Array,
    by_row: Array,
) -> int:
    """Send the rows' supplies, from this one on. Returns the row to go on from."""
    state, (n, m) = State(supplies, demands, g, first, entries), table.shape
    open_g, distances, reached = numbers[0], numbers[1], numbers[2]
    via, closed, seen, arrival = indices[0], indices[1], by_row[0], by_row[1]
    unused, scanned, search = 0, 0, 0
    for at in range(len(entries)):
        unused += entries[at, FLOW] == 0
    seen[:] = -1
    while source < n and unused >= n and scanned < SCANNED_PAIRS:
        if not supplies[source]:
            source += 1
            continue
        search, count, offset = search + 1, 0, math.inf
        for column in range(m):
            open_g[column], distances[column] = g[column], math.inf
            offset = min(offset, table[source, column] - g[column])
        seen[source], column, least = search, -1, math.inf
        if offset < math.inf:
            least = np.int64(_scan(table[source], source, -offset, open_g, distances, via)).view(
                np.float64
            )
        while least < math.inf:
            column = _nearest(distances, demands, least)
            if demands[column] > 0:
                break
            closed[count], reached[count], count = column, least, count + 1
            open_g[column], distances[column] = -math.inf, math.inf
            at, bits = first[column], -1
            while at >= 0:
                row = entries[at, ROW]
                if seen[row] != search:
                    seen[row], arrival[row] = search, at
                    bits = _scan(
                        table[row],
                        row,
                        least - (table[row, column] - g[column]),
                        open_g,
                        distances,
                        via,
                    )
                at = entries[at, NEXT]
            if bits < 0:
                bits = _scan(table[source], source, math.inf, open_g, distances, via)
            least, scanned = np.int64(bits).view(np.float64), scanned + m
        if least == math.inf:  # no column can take it
            source += 1
            continue

        sent, row = min(supplies[source], demands[column]), via[column]
        while row != source:
            sent, row = min(sent, entries[arrival[row], FLOW]), via[entries[arrival[row], COLUMN]]
        for at in range(count):
            g[closed[at]] -= least - reached[at]
        supplies[source], demands[column] = supplies[source] - sent, demands[column] - sent
        # Rounding dust must not be sent along a dear path.
        if is_dust(demands[column], sent, dust_limit(n + m)):
            demands[column] = 0
        if is_dust(supplies[source], sent, dust_limit(n + m)):
            supplies[source] = 0
        while True:
            row = via[column]
            unused -= _shift(state, row, column, sent)
            if row == source:
                break
            column = entries[arrival[row], COLUMN]
            unused -= _shift(state, row, column, -sent)
    return source
