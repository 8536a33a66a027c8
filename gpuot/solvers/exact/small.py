"""The simplex on all pairs of small balanced problems, where Python would be the cost."""

import math

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array
from gpuot.jit import helper, kernel
from gpuot.solvers.exact.problem import Vertex
from gpuot.solvers.exact.simplex import ENDLESS, Arcs, Network, optimise
from gpuot.solvers.exact.units import dust_limit, is_dust, unit_of

PAIRS_PER_ENTRY = 100  # what a solve costs, in the units of `threads.run`


def solve_tables(tables: Array, a: Array, b: Array, n: int, m: int) -> Vertex:
    """For (problems or 1, rows, columns) costs, of which at most `n` and `m` points have weight.

    Forbidden pairs or very unlike costs may leave a plan that fails its certificate.
    """
    vertex = Vertex.empty(len(a), a.shape[1], b.shape[1], n + m)

    def task(start: int, stop: int) -> None:
        scratch = np.empty((2, n + m), np.int64), *Network.empty(n + m), *Arcs.empty(n + m, n * m)
        _solve(start, stop, tables, a, b, *vertex, *scratch)

    threads.run(task, len(a), len(a) * n * m * PAIRS_PER_ENTRY)
    return vertex


@helper
def _list_points(
    weights: Array, unit: float, sign: int, points: Array, supplies: Array, count: int
) -> int:
    for point in range(len(weights)):
        if weights[point] > 0:
            points[count], supplies[count] = point, sign * math.ceil(weights[point] / unit)
            count += 1
    return count


@helper
def _connect(table: Array, points: Array, n: int, size: int, arcs: Arcs) -> float:
    """List all pairs. Returns a price at the root that any pair beats."""
    m, largest = size - n, 1e-290
    for row in range(n):
        arcs.starts[2 * row], arcs.starts[2 * row + 1] = row * m, row * m + m
        costs = table[points[row]]
        for column in range(m):
            cost, out, back = costs[points[n + column]], row * m + column, (m + column) * n + row
            arcs.partners[out], arcs.costs[out] = n + column, cost
            arcs.partners[back], arcs.costs[back] = row, cost
            largest = max(largest, abs(cost) if cost < 1e290 else 0.0)
    for column in range(m + 1):
        arcs.starts[2 * (n + column)] = arcs.starts[2 * (n + column) + 1] = (m + column) * n
    return 2 * largest


@kernel
def _solve(
    start: int,
    stop: int,
    tables: Array,
    a: Array,
    b: Array,
    rows: Array,
    columns: Array,
    masses: Array,
    costs: Array,
    f: Array,
    g: Array,
    held: Array,
    nodes: Array,
    potentials: Array,
    low: Array,
    high: Array,
    pending: Array,
    order: Array,
    starts: Array,
    partners: Array,
    listed: Array,
) -> None:
    """Its arguments are plain arrays, which Numba takes in far less time than tuples."""
    points, supplies, arcs = held[0], held[1], Arcs(starts, partners, listed)
    for problem in range(start, stop):
        mass = 0.0
        for weight in a[problem]:
            mass += weight
        unit = unit_of(mass)
        n = _list_points(a[problem], unit, 1, points, supplies, 0)
        root = _list_points(b[problem], unit, -1, points, supplies, n)
        price = _connect(tables[min(problem, len(tables) - 1)], points, n, root, arcs)
        for node in range(root):
            nodes[node].parent, nodes[node].flow = root, supplies[node]
            low[node], high[node] = -price, price
        nodes[root].parent, nodes[root].rise, potentials[root] = root, 0.0, 0.0
        optimise(
            Network(nodes[: root + 1], potentials[: root + 1], low, high, pending, order),
            arcs,
            ENDLESS,
        )

        level = potentials[0]
        for node in range(root):
            parent = nodes[node].parent + 0  # which makes it signed
            tail, head = min(node, parent), max(node, parent)
            flow = abs(nodes[node].flow)
            if (
                head < root
                and flow
                and not is_dust(flow, min(supplies[tail], -supplies[head]), dust_limit(root))
            ):
                rows[problem, node], columns[problem, node] = points[tail], points[head]
                masses[problem, node] = flow * unit
                costs[problem, node] = listed[tail * (root - n) + head - n]
            potentials[node] -= level
        for node in range(n, root):
            g[problem, points[node]] = -potentials[node]
        for row in range(n):
            least = math.inf
            for column in range(root - n):
                least = min(least, listed[row * (root - n) + column] + potentials[n + column])
            f[problem, points[row]] = least
