"""A convex cost on the line, where the best plan keeps the order, and on the circle."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array
from gpuot.jit import kernel
from gpuot.solvers.exact.problem import Vertex
from gpuot.solvers.exact.units import dust_limit, in_units, is_dust, unit_of

type Cost = Callable[[Array], Array]  # of a vector of displacements
type PairCost = Callable[[Array, Array], Array]  # of rows and columns

CHUNK = 2**15  # entries that stay in the cache
PAIRS_PER_SORTED = 40  # what sorting costs, in the units of `threads.run`
PACKED_FROM = 2000


def staircase(supplies: Array, demands: Array) -> tuple[Array, Array, Array]:
    """The plan that keeps the order: a path of rows, columns and flows through every point."""
    steps = len(supplies) + len(demands) - 1
    (rows, columns), flows = np.empty((2, steps), np.int32), np.empty(steps, np.int64)
    _descend(supplies, demands, rows, columns, flows)
    return rows, columns, flows


@kernel
def _descend(supplies: Array, demands: Array, rows: Array, columns: Array, flows: Array) -> None:
    i, j, last_i, last_j = 0, 0, len(supplies) - 1, len(demands) - 1
    supply, demand, limit = supplies[0], demands[0], dust_limit(len(rows))
    for step in range(len(rows)):
        flow = min(supply, demand)
        rows[step], columns[step] = i, j
        flows[step] = flow * (not is_dust(flow, min(supplies[i], demands[j]), limit))
        down = (j == last_j) | ((supply <= demand) & (i < last_i))
        i, j = min(i + down, last_i), j + (not down)
        supply, demand = (supplies[i], demand - flow) if down else (supply - flow, demands[j])


def _potentials(rows: Array, columns: Array, costs: Array) -> tuple[Array, Array]:
    """Those that make every step of a staircase tight. A convex cost makes them feasible."""
    rises, down = np.diff(costs), np.diff(rows) > 0
    return np.cumsum(np.append(costs[0], rises[down])), np.cumsum(np.append(0.0, rises[~down]))


def _sort(points: Array) -> tuple[Array, Array]:
    """The sorted points, and their order. A sort with indices in the last bits beats `argsort`."""
    if len(points) < PACKED_FROM:
        order = np.argsort(points, kind="stable")
        return points[order], order
    mask = (1 << len(points).bit_length()) - 1
    order = (points + 0.0).view(np.int64)  # which has no negative zero
    order &= ~mask
    order |= np.arange(len(points))
    order.view(np.float64).sort()
    alike = np.flatnonzero((order[1:] ^ order[:-1]).view(np.uint64) <= mask)
    order &= mask
    points = points.take(order)
    if (points[alike] > points[alike + 1]).any():  # they differ only in those bits
        places = np.union1d(alike, alike + 1)
        mended = places[np.argsort(points[places], kind="stable")]
        points[places], order[places] = points[mended], order[mended]
    return points, order


class Sorted(NamedTuple):
    """One side, from left to right."""

    points: Array
    units: Array
    order: Array

    @classmethod
    def of(cls, points: Array, weights: Array, unit: float) -> Self:
        """From points in any order."""
        points, order = _sort(points)
        return cls(points, in_units(weights.take(order), unit), order)

    def restored(self, values: Array) -> Array:
        """In the order that the points came in."""
        result = np.empty(len(values))
        result[self.order] = values
        return result


def _both[T](function: Callable[..., T], *pairs: tuple[Array, Array]) -> list[T]:
    """A function of each side's arrays, on a thread each."""
    sides = list(zip(*pairs, strict=True))
    return threads.each(
        lambda side: function(*side), sides, sum(map(len, pairs[0])) * PAIRS_PER_SORTED
    )


def line_value(x: Array, y: Array, a: Array, b: Array, cost: Cost) -> float:
    """The least cost alone, which needs no indices if the weights are even."""
    if len(x) == len(y) and a.min() == a.max() == b.min() == b.max():
        x, y = _both(np.sort, (x, y))
        parts = (slice(start, start + CHUNK) for start in range(0, len(x), CHUNK))
        return float(a[0] * sum(cost(y[part] - x[part]).sum() for part in parts))
    unit = unit_of(a.sum())
    left, right = _both(partial(Sorted.of, unit=unit), (x, y), (a, b))
    rows, columns, flows = staircase(left.units, right.units)
    parts = (slice(start, start + CHUNK) for start in range(0, len(rows), CHUNK))
    moves = (
        (flows[part], right.points.take(columns[part]) - left.points.take(rows[part]))
        for part in parts
    )
    return float(sum((flow * unit * cost(steps)).sum() for flow, steps in moves))


def solve_line(x: Array, y: Array, a: Array, b: Array, cost: PairCost) -> Vertex:
    """The plan that keeps the order. Its potentials are feasible only if the cost is convex."""
    unit = unit_of(a.sum())
    left, right = _both(partial(Sorted.of, unit=unit), (x, y), (a, b))
    i, j, flows = staircase(left.units, right.units)
    rows, columns = left.order[i], right.order[j]
    costs = cost(rows, columns)
    f, g = _potentials(i, j, costs)
    return Vertex.single(rows, columns, flows * unit, costs, left.restored(f), right.restored(g))


class Turn(NamedTuple):
    """The order-keeping plan once the targets' mass is turned round the circle by `shift` units."""

    shift: int
    value: float
    slope: float  # of the value, in the shift
    rows: Array
    columns: Array
    flows: Array
    costs: Array
    f: Array
    g: Array  # at each target's first place


def solve_circle(x: Array, y: Array, a: Array, b: Array, cost: Cost, period: float) -> Vertex:
    """The value is convex and piecewise linear in the turn (Delon, Salomon and Sobolevski)."""
    unit = unit_of(a.sum())
    left, right = Sorted.of(x % period, a, unit), Sorted.of(y % period, b, unit)
    ends, m = np.cumsum(right.units), len(y)
    total = int(ends[-1])

    def turn(shift: int) -> Turn:
        laps, within = divmod(shift, total)
        first = int(np.searchsorted(ends, within, side="right"))
        # The target that is cut in two comes first, and again a lap later.
        lap, places = np.divmod(np.arange(first, first + m + 1) + laps * m, m)
        demands = right.units[places]
        demands[0] = ends[first] - within
        demands[-1] -= demands[0]
        i, j, flows = staircase(left.units, demands)
        costs = cost((right.points[places] + lap * period)[j] - left.points[i])
        f, g = _potentials(i, j, costs)
        slope = float(g[-1] - g[0])
        g = np.roll((g - lap * slope)[:-1], first)
        return Turn(shift, float(flows * 1.0 @ costs), slope, i, places[j], flows, costs, f, g)

    low, high = turn(-total - 1), turn(total + 1)
    best = low
    while high.shift - low.shift > 1 and low.slope < 0 < high.slope:
        # The tangents at the two ends cross at the least value that is still possible.
        span = high.shift - low.shift
        step = min(
            max(round((low.value - high.value + high.slope * span) / (high.slope - low.slope)), 1),
            span - 1,
        )
        best, possible = turn(low.shift + step), low.value + low.slope * step
        if (
            best.value - possible <= 1e-14 * (abs(best.value) + abs(low.slope * step))
            and span < total
        ):
            break
        low, high = (best, high) if best.slope < 0 else (low, best)
    best = min(best, low, high, key=lambda each: each.value)
    # This mix of the ends' potentials comes back to itself after a lap.
    share = high.slope / (high.slope - low.slope) if high.slope > low.slope else 1.0
    f, g = share * low.f + (1 - share) * high.f, share * low.g + (1 - share) * high.g
    rows, columns = left.order[best.rows], right.order[best.columns]
    return Vertex.single(
        rows, columns, best.flows * unit, best.costs, left.restored(f), right.restored(g)
    )
