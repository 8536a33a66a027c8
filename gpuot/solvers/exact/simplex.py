"""The network simplex, for flows with no capacities. Its basis outlives any list of arcs.

The basis is a tree that holds its own arcs' costs and flows, so arcs may come and go between runs.
A pivot walks only its cycle, and the costs along that say whether it gains. Potentials just propose
pivots. They are left to go stale, and are refreshed once failed proposals have cost about as much.

Flows are whole numbers, and every arc with none points toward the root. So ties cannot cycle.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.jit import helper, kernel

type Index = Any  # an integer of whichever width and sign indexes fastest

ROUNDING = 2.0**-52
NODE = np.dtype(
    [
        ("parent", np.uint32),
        ("mark", np.uint32),  # the last walk that came by
        ("rise", np.float64),  # its potential less its parent's
        ("walked", np.float64),  # the rises on that walk so far
        ("flow", np.int64),  # toward the parent; negative on an arc that comes from there
    ]
)
OUT, IN = 1, 2  # a node's lists that may hold a violated arc
ENDLESS = 2**63 - 1
OPTIMAL, PAUSED, UNBOUNDED = range(3)


WASTE = 0.4  # steps a node that may go on failed proposals, before a refresh
RUN = 8  # nodes that are looked at in a row


class Arcs(NamedTuple):
    """List `k` is `starts[k]:starts[k + 1]`. List `2 u` has the arcs out of `u`, the next in."""

    starts: Array
    partners: Array
    costs: Array

    @classmethod
    def empty(cls, nodes: int, arcs: int) -> Self:
        """Room for so many."""
        return cls(
            np.zeros(2 * nodes + 2, np.uint64), np.empty(2 * arcs, np.uint32), np.empty(2 * arcs)
        )

    @classmethod
    def of(cls, nodes: int, tails: Array, heads: Array, costs: Array) -> Self:
        """From a list of arcs."""
        arcs = cls.empty(nodes, len(tails))
        _sort(tails, heads, costs, *arcs)
        return arcs


class Network(NamedTuple):
    """An arc from `u` to `v` asks that `potentials[u] - potentials[v] <= cost`.

    The last node is the root, with potential zero. It trades flow with every other node, at the
    prices that keep that node's potential between `low` and `high`.
    """

    nodes: Array
    potentials: Array
    low: Array
    high: Array
    pending: Array
    order: Array  # the nodes with parents first, as of the last two refreshes; and a stack

    @classmethod
    def empty(cls, size: int) -> Self:
        """Room for so many nodes and the root."""
        (potentials, low, high), size = np.zeros((3, size + 1)), size + 1
        return cls(
            np.zeros(size, NODE),
            potentials,
            low,
            high,
            np.zeros(size, np.uint8),
            np.empty((3, size), np.uint32),
        )

    @classmethod
    def star(cls, supplies: Array) -> Self:
        """Every node trades with the root alone."""
        network = cls.empty(len(supplies))
        network.nodes["parent"], network.nodes["flow"][:-1] = len(supplies), supplies
        return network

    def optimise(self, arcs: Arcs) -> tuple[int, int]:
        """Pivot until no arc gains. Returns `OPTIMAL` or `UNBOUNDED`, and the number of pivots."""
        state, pivots = PAUSED, 0
        while state == PAUSED:  # so that Ctrl-C is seen
            state, more = _run(self, arcs, max(2**25, 64 * len(self.nodes)))
            pivots += more
        return state, pivots


@kernel
def _sort(
    tails: Array, heads: Array, costs: Array, starts: Array, partners: Array, listed: Array
) -> None:
    one = np.uint64(1)
    for arc in range(len(tails)):
        starts[2 * tails[arc] + 2] += one
        starts[2 * heads[arc] + 3] += one
    for at in range(2, len(starts)):
        starts[at] += starts[at - 1]
    for arc in range(len(tails)):
        for own, other in ((2 * tails[arc] + 1, heads[arc]), (2 * heads[arc] + 2, tails[arc])):
            at = starts[own]
            partners[at], listed[at], starts[own] = other, costs[arc], at + one


@helper
def _refresh(network: Network, turn: int) -> None:
    """Work out the potentials, and note which lists that may violate. It clears every mark."""
    nodes, potentials, pending = network.nodes, network.potentials, network.pending
    before, after, path = network.order[turn & 1], network.order[~turn & 1], network.order[2]
    root, done = len(nodes) - 1, np.uint64(0)
    for node in range(root):
        nodes[node].mark = 1
    nodes[root].mark = 0
    for node in before[:root]:
        if not nodes[node].mark:
            continue
        length = np.uint64(0)
        while nodes[nodes[node].parent].mark:
            path[length], length, node = node, length + np.uint64(1), nodes[node].parent
        level = potentials[nodes[node].parent]
        while True:
            level += nodes[node].rise
            pending[node] |= OUT * (level > potentials[node]) + IN * (level < potentials[node])
            potentials[node], nodes[node].mark = level, 0
            after[done], done = node, done + np.uint64(1)
            if not length:
                break
            length -= np.uint64(1)
            node = path[length]


@helper
def _walk(nodes: Array, tail: int, head: int, mark: int) -> tuple[Index, float, float, int]:
    """Climb from both ends until they meet.

    Returns where, their difference in potential, a size that bounds its rounding, and the steps.
    """
    left, right = np.uint32(tail), np.uint32(head)
    from_left = from_right = size = 0.0
    steps = 0
    while True:
        node = nodes[left]
        if node.mark == mark + 1:
            return left, from_left - node.walked, size, steps
        node.mark, node.walked = mark, from_left
        from_left, left = from_left + node.rise, node.parent
        node = nodes[right]
        if node.mark == mark:
            return right, node.walked - from_right, size, steps
        node.mark, node.walked = mark + 1, from_right
        from_right, right = from_right + node.rise, node.parent
        size, steps = size + (abs(from_left) + abs(from_right)), steps + 1


@helper
def _pivot(nodes: Array, tail: int, head: int, cost: float, apex: int) -> bool:
    """Push flow round the cycle, unless nothing limits it.

    Of the arcs that empty, the last one after the apex leaves.
    """
    pushed, leaving, entering, other = np.int64(ENDLESS), np.uint32(0), tail, head
    node = np.uint32(tail)
    while node != apex:
        if np.uint64(nodes[node].flow) < np.uint64(pushed):
            pushed, leaving = nodes[node].flow, node
        node = nodes[node].parent
    node = np.uint32(head)
    while node != apex:
        if np.uint64(~nodes[node].flow) < np.uint64(pushed):
            pushed, leaving, entering, other = -nodes[node].flow, node, head, tail
        node = nodes[node].parent
    if pushed == ENDLESS:
        return False
    if pushed:
        for end, change in ((tail, -pushed), (head, pushed)):
            node = np.uint32(end)
            while node != apex:
                nodes[node].flow += change
                node = nodes[node].parent

    # Hang the part that was cut off from the new arc, which turns the path up to the cut around.
    rise, flow = (cost, pushed) if entering == tail else (-cost, -pushed)
    node, parent = np.uint32(entering), np.uint32(other)
    while True:
        held = nodes[node]
        above, next_rise, next_flow = held.parent, -held.rise, -held.flow
        held.parent, held.rise, held.flow = parent, rise, flow
        if node == leaving:
            return True
        parent, node, rise, flow = node, above, next_rise, next_flow


@helper
def _propose(network: Network, arcs: Arcs, node: int, outward: bool) -> tuple[Index, Any, float]:
    """The most violated arc of one of a node's lists: its other end, cost and reduced cost."""
    potentials, sign, listed = (
        network.potentials,
        1.0 if outward else -1.0,
        np.uint64(2 * node + 1 - outward),
    )
    limit = network.high[node] if outward else -network.low[node]
    least = limit
    best: Index = np.uint64(ENDLESS)
    for at in range(arcs.starts[listed], arcs.starts[listed + np.uint64(1)]):
        price = arcs.costs[at] + sign * potentials[arcs.partners[at]]
        least, best = (price, at) if price < least else (least, best)
    reduced = least - sign * potentials[node]
    if best == np.uint64(ENDLESS):
        return len(potentials) - 1, limit, reduced
    return np.int64(arcs.partners[best]), arcs.costs[best], reduced


@helper
def optimise(network: Network, arcs: Arcs, budget: int) -> tuple[int, int]:
    """Pivot for about `budget` steps at most. Returns why it stopped, and the number of pivots."""
    nodes, potentials, pending = network.nodes, network.potentials, network.pending
    root = len(nodes) - 1
    for node in range(root):
        pending[node], network.order[0, node] = OUT | IN, node
        if nodes[node].parent == root:
            nodes[node].rise = network.high[node] if nodes[node].flow >= 0 else network.low[node]
    # Runs are taken in a scattered order, since neighbours would propose the same change.
    runs = -(-root // RUN)
    stride = int(0.382 * runs)
    while math.gcd(stride, runs) > 1:
        stride += 1
    run = pivots = turn = 0
    while True:
        _refresh(network, turn)
        if budget < 0:
            return PAUSED, pivots
        mark, wasted, before, turn, budget = 0, 0, pivots, turn + 1, budget - root
        for _ in range(runs):
            run += stride - runs * (run + stride >= runs)
            for node in range(run * RUN, min(run * RUN + RUN, root)):
                while pending[node]:
                    outward = pending[node] & OUT > 0
                    partner, cost, reduced = _propose(network, arcs, node, outward)
                    if reduced < -4 * ROUNDING * (abs(potentials[node]) + abs(potentials[partner])):
                        tail, head = (node, partner) if outward else (partner, node)
                        mark += 2
                        apex, difference, size, steps = _walk(nodes, tail, head, mark)
                        budget -= steps
                        if cost - difference < -ROUNDING * size:
                            if not _pivot(nodes, tail, head, cost, apex):
                                return UNBOUNDED, pivots
                            pivots += 1
                        else:
                            wasted += steps
                        if pivots > before:  # the potentials are stale, so look again later
                            break
                    pending[node] &= IN if outward else 0
            if wasted > WASTE * root and pivots > before:
                break
        if pivots == before:
            return OPTIMAL, pivots


@kernel
def _run(network: Network, arcs: Arcs, budget: int) -> tuple[int, int]:
    return optimise(network, arcs, budget)
