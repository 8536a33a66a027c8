"""Runs the simplex on a few arcs for each point, prices all pairs, and goes on with the best.

Whatever the arcs cannot carry goes through the root, at prices a little above a guess of the
potentials. That keeps the potentials near the guess, where the arcs were chosen. The margin grows
until nothing goes that way, so there is no big-M to swamp the costs.
"""

import math
from functools import cached_property

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Candidates
from gpuot.geometry.sparse import SparseGeometry
from gpuot.jit import kernel
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import TV, BuiltIn, Partial
from gpuot.solvers.exact.line import staircase
from gpuot.solvers.exact.problem import Problem, Vertex
from gpuot.solvers.exact.simplex import ROUNDING, UNBOUNDED, Arcs, Network
from gpuot.solvers.exact.units import dust_limit, in_units, is_dust, unit_of

WIDTH, MOST_WIDTH, ROUNDS_PER_WIDTH = 8, 64, 12  # arcs for each point
WALL = 1e150  # sums of larger costs might overflow, so they are never paid
SHRINKING_ROUNDS = 200  # after which the margin only grows, so that the rounds must end
GROWTH, MOST_GROWTH = 4.0, 1e8
# A sparse row's candidates span nearly all its costs. A narrower box takes a round more.
SPARSE_MARGIN, NARROW_FROM = 0.3, 2000


def _median(values: Array) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


class Side:
    """The points of one side that are nodes of the network."""

    def __init__(self, marginal: BuiltIn, weights: Array, order: Array, first_node: int) -> None:
        # A point with no weight matters only if it may make mass.
        self.points = order if isinstance(marginal, TV) else order[weights[order] > 0]
        self.nodes = slice(first_node, first_node + len(self.points))
        self.node_of = np.full(len(weights), -1)
        self.node_of[self.points] = np.arange(self.nodes.start, self.nodes.stop)
        self.marginal, self.weights = marginal, weights
        self.low, self.high = marginal.limits

    def spread(self, by_node: Array) -> Array:
        """A potential for every point, from one for the nodes."""
        potential = np.full(len(self.weights), -np.inf)
        potential[self.points] = by_node
        return potential

    def answer(self, least: Array) -> Array:
        """The nodes' best potential that stays below a c-transform."""
        least = least[self.points]
        least = np.where(least < WALL, least, least[least < WALL].max(initial=0.0))
        return self.marginal.capped(least[None], self.weights[None, self.points])[0]


class Rounds:
    """One problem on its way to the optimum. The orders list the points, neighbours together."""

    def __init__(self, problem: Problem, row_order: Array, column_order: Array) -> None:
        (a,), (b,), self.problem = problem.a, problem.b, problem
        self.priced = problem.geometry.for_pricing(row_order, column_order)
        self.rows = Side(problem.source, a, row_order, 0)
        self.columns = Side(problem.target, b, column_order, self.rows.nodes.stop)
        self.mass = min(a.sum(), b.sum())
        self.unit = unit_of(max(a.sum(), b.sum()))
        supplies = [
            in_units(a[self.rows.points], self.unit),
            -in_units(b[self.columns.points], self.unit),
        ]
        self.partial = isinstance(problem.target, Partial)
        if isinstance(problem.target, Partial):  # one more node fills what the targets do not get
            self.mass = problem.target.mass
            supplies.append(np.maximum([-supplies[1].sum() - round(self.mass / self.unit)], 0))
        self.supplies = np.concatenate(supplies)
        self.dust = dust_limit(len(self.supplies))

    def solve(self, g: Array, margin: float | None, monitor: Monitor) -> Vertex:
        """From a guess of the column potential. If there is no whole plan, it gives a part."""
        network, rows, columns = Network.star(self.supplies), self.rows, self.columns
        by_row, by_column, margin = self._begin(network, g[columns.points], margin)
        guessed = np.abs(np.where(self.supplies < 0, network.low[:-1], network.high[:-1])).max()
        stuck, nearly, moved_box, growth = np.zeros_like(self.supplies), None, True, GROWTH
        while True:
            pivots = self._optimise(network, by_row, by_column, stuck)
            stuck = self._stuck(network)
            leftover = np.abs(stuck).sum(dtype=float)
            error, carried = leftover * self.unit / self.mass, leftover <= 2 * self.dust
            monitor.record(0.0, error)

            f = rows.spread(network.potentials[rows.nodes])
            g = columns.spread(-network.potentials[columns.nodes])
            width = min(MOST_WIDTH, WIDTH << monitor.used // ROUNDS_PER_WIDTH)
            by_row = self.priced.cheapest(g, width)
            least = np.minimum(f, by_row.least(g))
            noise = 8 * ROUNDING * (np.abs(f) + np.abs(by_row.costs[:, 0]).clip(max=np.abs(least)))
            violations = np.where(f - least > noise, f - least, 0.0)[rows.points]
            settled = not (pivots or moved_box) or not violations.any()
            if (settled and carried) or monitor.left <= 0:
                return self._vertex(network, least, g)

            dearest = self._dearest(network)
            if settled:
                if nearly is None or error < 0.99 * nearly[0]:
                    nearly = error, self._vertex(network, least, g)
                # What is left may be the weights' own rounding, with no way but a big-M.
                if margin > 1e3 * dearest and (
                    error <= self.problem.blur or margin > self._reach + 4 * guessed
                ):
                    return nearly[1]

            # If most rows want other arcs, the potentials have strayed too far from the guess.
            typical = _median(violations)
            astray = typical > 1e-12 * dearest and monitor.used < SHRINKING_ROUNDS
            by_column = self.priced.T.cheapest(f, width)
            moved_box = not carried or (astray and typical < margin)
            growth = min(growth**2, MOST_GROWTH) if settled and not pivots else GROWTH
            if not moved_box:
                continue
            if astray:
                margin = min(GROWTH * margin, typical)
            elif settled:
                margin = max(GROWTH * margin, min(growth * margin, self._bridge(stuck, f, g)))
            elif margin < dearest:
                margin *= GROWTH
            # Half way to its c-transform, each potential is feasible with the other.
            middle = (g + np.minimum(g, by_column.least(f)))[columns.points] / 2
            self._set_box(network, (f + least)[rows.points] / 2, middle, margin)

    def _begin(
        self, network: Network, guess: Array, margin: float | None
    ) -> tuple[Candidates, Candidates, float]:
        """Make the guess feasible by two c-transforms, and put the box round it."""
        rows, columns = self.rows, self.columns
        g = columns.spread(guess - _median(guess) * self.problem.balanced)
        by_row = self.priced.cheapest(g, WIDTH)
        f = rows.spread(rows.answer(by_row.least(g)))
        by_column = self.priced.T.cheapest(f, WIDTH)
        centre = f[rows.points], columns.answer(by_column.least(f))
        if margin is None:
            narrow = isinstance(self.problem.geometry, SparseGeometry) and len(f) > NARROW_FROM
            margin = self._typical_gap(by_row, g) * (SPARSE_MARGIN if narrow else 1.0)
        margin = max(margin, 2.0**-30 * sum(np.abs(side).mean() for side in centre), 1e-290)
        self._set_box(network, *centre, margin)
        return by_row, by_column, margin

    def _optimise(
        self, network: Network, by_row: Candidates, by_column: Candidates, stuck: Array
    ) -> int:
        state, pivots = network.optimise(self._arcs(by_row, by_column, stuck))
        if state == UNBOUNDED:
            raise ValueError(
                "the cost has no lower bound: some pair costs less than minus both penalties, "
                "so making mass for it always pays"
            )
        return pivots

    def _paired_off(self, stuck: Array) -> tuple[Array, Array, Array]:
        """Rows, columns and costs of a plan between the points that have mass left."""
        rows, columns = self.rows, self.columns
        supplies, demands = stuck[rows.nodes], -stuck[columns.nodes]
        i, j = np.flatnonzero(supplies > 0), np.flatnonzero(demands > 0)
        steps = staircase(supplies[i], demands[j]) if len(i) and len(j) else (i[:0], j[:0])
        i, j = rows.points[i[steps[0]]], columns.points[j[steps[1]]]
        return i, j, self.priced.at(i, j)

    def _bridge(self, stuck: Array, f: Array, g: Array) -> float:
        """A margin at which some of the mass that is left is sure to move."""
        i, j, costs = self._paired_off(stuck)
        return float((costs - f[i] - g[j]).min(initial=np.inf)) / 2 * 1.001

    def _typical_gap(self, found: Candidates, g: Array) -> float:
        """Between a row's best candidate and its worst."""
        some = self.rows.points[:: 1 + len(self.rows.points) // 512]
        prices = found.costs[some] - g[found.columns[some]]
        gaps = prices - prices[:, :1]
        steps = np.sort(gaps[(gaps > 1e-13 * np.abs(prices)) & (gaps < WALL)])
        if not len(steps):
            return float(np.abs(found.costs[found.costs < WALL]).min(initial=1.0))
        widest = np.where(gaps <= 1e6 * steps[len(steps) // 10], gaps, 0.0).max(axis=1)
        return _median(widest[widest > 0])

    def _set_box(self, network: Network, f: Array, g: Array, margin: float) -> None:
        rows, columns = self.rows, self.columns
        network.low[rows.nodes], network.high[columns.nodes] = rows.low, -columns.low
        network.high[rows.nodes] = np.clip(f + margin, rows.low, rows.high)
        network.low[columns.nodes] = -np.clip(g + margin, columns.low, columns.high)
        if self.partial:
            network.low[-2], network.high[-2] = -np.inf, margin - g.max()

    def _stuck(self, network: Network) -> Array:
        """Each node's trade with the root, unless that is at a price that its marginal sets."""
        nodes, rows, columns = network.nodes[:-1], self.rows, self.columns
        stuck = np.where(nodes["parent"] == len(nodes), nodes["flow"], 0)
        for side, sign in ((rows, 1), (columns, -1)):
            price = sign * nodes["rise"][side.nodes]
            stuck[side.nodes][(price == side.low) | (price == side.high)] = 0
        return stuck

    def _dearest(self, network: Network) -> float:
        """The size of the largest cost in use."""
        nodes = network.nodes[:-1]
        return float(np.abs(nodes["rise"][nodes["parent"] < len(nodes)]).max(initial=0.0))

    @cached_property
    def _reach(self) -> float:
        """A margin at which any way of carrying mass beats the root."""
        least, greatest, _ = self.problem.geometry.extent()
        sizes = float(least[0]), float(greatest[0]), self.rows.high, self.columns.high
        largest = max((abs(size) for size in sizes if math.isfinite(size)), default=0.0)
        return min(4 * len(self.supplies) * largest, 1e9 * WALL)

    def _arcs(self, by_row: Candidates, by_column: Candidates, stuck: Array) -> Arcs:
        rows, columns = self.rows, self.columns
        room = by_row.columns.shape[1] * len(rows.points) + by_column.columns.shape[1] * len(
            columns.points
        )
        tails, heads, costs = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room)
        count = _collect(
            rows.points,
            rows.node_of,
            columns.node_of,
            *by_row,
            by_column.columns[:, :0].copy(),
            tails,
            heads,
            costs,
            0,
        )
        listed = np.where(by_row.costs < np.inf, by_row.columns, -1)
        count = _collect(
            columns.points,
            columns.node_of,
            rows.node_of,
            *by_column,
            listed,
            heads,
            tails,
            costs,
            count,
        )
        parts = [(tails[:count], heads[:count], costs[:count])]

        # Where many costs tie, all points want the same few partners. Pairing them off ends that.
        i, j, paired = self._paired_off(stuck)
        parts.append((rows.node_of[i], columns.node_of[j], paired))
        if self.partial:
            filled = columns.node_of[columns.points]
            parts.append((np.full_like(filled, columns.nodes.stop), filled, np.zeros(len(filled))))
        return Arcs.of(len(self.supplies), *map(np.concatenate, zip(*parts, strict=True)))

    def _vertex(self, network: Network, f: Array, g: Array) -> Vertex:
        nodes, real = network.nodes, self.columns.nodes.stop
        children = np.flatnonzero(nodes["parent"][:real] < real)
        arcs = nodes[children]
        tails, heads = np.minimum(children, arcs["parent"]), np.maximum(children, arcs["parent"])
        flows, lighter = (
            np.abs(arcs["flow"]),
            np.minimum(self.supplies[tails], -self.supplies[heads]),
        )
        kept = (flows > 0) & ~is_dust(flows, lighter, self.dust)
        return Vertex.single(
            self.rows.points[tails[kept]],
            self.columns.points[heads[kept] - self.columns.nodes.start],
            flows[kept] * self.unit,
            np.where(children == tails, arcs["rise"], -arcs["rise"])[kept],
            f,
            g,
        )


@kernel
def _collect(
    points: Array,
    own_nodes: Array,
    other_nodes: Array,
    partners: Array,
    prices: Array,
    listed: Array,
    ends: Array,
    other_ends: Array,
    costs: Array,
    count: int,
) -> int:
    """Append the points' candidates as arcs, but for those that the partner has `listed`."""
    for point in points:
        for slot in range(partners.shape[1]):
            partner, new = partners[point, slot], prices[point, slot] < np.inf
            for place in range(listed.shape[1]):
                new &= listed[partner, place] != point
            ends[count], other_ends[count] = own_nodes[point], other_nodes[partner]
            costs[count] = prices[point, slot]
            count += new & (other_nodes[partner] >= 0)
    return count
