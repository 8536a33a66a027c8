"""Transport at the shortest-path cost, as a min-cost flow on the edges."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.graphs import Edges
from gpuot.geometry.grids.lattice import Lattice
from gpuot.jit import kernel
from gpuot.solvers.driver import Monitor, worst
from gpuot.solvers.exact.answer import ExactAnswer
from gpuot.solvers.exact.problem import NOISE, Certificate, Problem, Vertex
from gpuot.solvers.exact.simplex import Arcs, Network
from gpuot.solvers.exact.units import dust_limit, in_units, unit_of
from gpuot.solvers.flows.interior import rough_flow

GROWTH = 16.0
INTERIOR_FROM_EDGES, WIDEST_LENGTHS = 150_000, 1e6


class Forest(NamedTuple):
    """The edges that carry mass, in whole units, and a potential that falls along them."""

    tails: Array
    heads: Array
    flows: Array
    supplies: Array
    unit: float
    potential: Array
    certificate: tuple[float, ...]


def solve_network(edges: Edges, a: Array, b: Array, blur: float, monitor: Monitor) -> Forest:
    """Each component's masses must agree, but for a share `blur` of the total."""
    unit, size = unit_of(a.sum()), edges.size
    supplies = in_units(a, unit) - in_units(b, unit)
    dust = 2 * dust_limit(size)
    network, (floor, ceiling), reach = _start(edges, supplies)
    lists = edges.adjacency
    arcs = Arcs.of(
        size,
        np.repeat(np.arange(size), np.diff(lists.indptr)),
        lists.indices.astype(np.int64),
        lists.data,
    )
    unavoidable = np.abs(np.bincount(edges.components, a - b)).sum() / unit
    margin, longest = reach or 1e-9 * edges.positive_lengths.min(initial=1.0), 0.0
    nodes = network.nodes[:-1]
    while True:
        # As in `Rounds`, the root's prices rise only until it is not needed.
        network.high[:-1], network.low[:-1] = ceiling + margin, floor - margin
        network.optimise(arcs)
        at_root = nodes["parent"] == size
        leftover = np.abs(nodes["flow"][at_root]).sum(dtype=float)
        monitor.record(0.0, leftover * unit / a.sum())
        longest = np.abs(nodes["rise"][~at_root]).max(initial=longest)
        only_rounding = leftover * unit <= blur * a.sum() and margin > 1e3 * size * longest > 0
        if leftover <= 1.001 * unavoidable + dust or only_rounding or monitor.left <= 0:
            break
        margin *= GROWTH

    children = np.flatnonzero(~at_root & (nodes["flow"] != 0))
    held = nodes[children]
    tails, heads = np.where(
        held["flow"] > 0, [children, held["parent"]], [held["parent"], children]
    )
    flows, potential, gains = np.abs(held["flow"]), network.potentials[:-1], a - b
    value = float(flows * unit @ np.abs(held["rise"]))
    potential = potential - potential[np.abs(gains).argmax()] if value else np.zeros(size)
    # Any path takes an edge once at most, so this covers all that the potential is too steep by.
    steep = np.maximum(
        np.abs(potential[edges.tails] - potential[edges.heads]) - edges.lengths, 0
    ).sum()
    noise = float(np.abs(gains) @ (steep + NOISE * np.abs(potential)))
    unshipped = (
        gains - np.bincount(tails, flows * unit, size) + np.bincount(heads, flows * unit, size)
    )
    certificate = (
        value,
        gains @ potential,
        value,
        noise,
        np.abs(unshipped).sum() / a.sum(),
        unshipped @ potential,
    )
    return Forest(tails, heads, flows, supplies, unit, potential, certificate)


def _start(edges: Edges, supplies: Array) -> tuple[Network, tuple[Array | float, Array], float]:
    """A first basis, a box round its potentials, and how far a source may be from any target."""
    from scipy.sparse.csgraph import dijkstra

    if not (supplies < 0).any():
        return Network.star(supplies), (0.0, np.zeros(edges.size)), 0.0
    distances, parents, _ = dijkstra(
        edges.adjacency,
        indices=np.flatnonzero(supplies < 0),
        min_only=True,
        return_predecessors=True,
    )
    distances[distances == np.inf] = 0.0
    reach = distances[supplies > 0].max(initial=0.0)
    tame = edges.lengths.max(initial=0.0) < WIDEST_LENGTHS * edges.usual_length
    busy = len(edges.lengths) >= INTERIOR_FROM_EDGES and supplies.astype(bool).mean() > 0.01
    if not (busy and tame and reach):
        return _hung(edges, supplies, parents), (0.0, distances), reach
    flows, potential = rough_flow(edges, supplies.astype(float))
    return _hung(edges, supplies, _busiest_tree(edges, flows)), (potential, potential), reach


def _busiest_tree(edges: Edges, flows: Array) -> Array:
    """Each node's parent, in the spanning forest that carries most of these flows."""
    from scipy.sparse.csgraph import dijkstra, minimum_spanning_tree

    forest = minimum_spanning_tree(edges.matrix(1 / (np.abs(flows) + 1e-30)))
    roots = np.unique(edges.components, return_index=True)[1]
    return dijkstra(forest, False, roots, True, unweighted=True, min_only=True)[1]


def _hung(edges: Edges, supplies: Array, parents: Array) -> Network:
    """Any forest is a basis, since mass may pass an edge either way."""
    network, children = Network.star(supplies), np.flatnonzero(parents >= 0)
    nodes = network.nodes
    nodes["parent"][children] = parents[children]
    _gather(nodes, np.bincount(nodes["parent"][:-1], minlength=edges.size + 1))
    if len(children):
        lengths = edges.adjacency[children, parents[children]]
        nodes["rise"][children] = np.where(nodes["flow"][children] < 0, -lengths, lengths)
    return network


@kernel
def _gather(nodes: Array, waiting: Array) -> None:
    """Add each node's flow to its parent's, once all its own children have been added."""
    for node in range(len(nodes) - 1):
        while not waiting[node] and nodes[node].parent < len(nodes) - 1:
            parent = nodes[node].parent + 0
            nodes[parent].flow += nodes[node].flow
            waiting[node], waiting[parent], node = -1, waiting[parent] - 1, parent


class NetworkAnswer(ExactAnswer):
    """The plan is traced along the flow only when it is asked for."""

    saved = ("sparse_plan", "flow")

    def __init__(self, problem: Problem, forests: list[Forest], lattice: Lattice | None) -> None:
        self.method, self.problem, self._forests, self._lattice = (
            "min-cost flow",
            problem,
            forests,
            lattice,
        )
        self.certificate = Certificate(*np.array([forest.certificate for forest in forests]).T)
        self.value, self.errors, self.gap = (
            self.certificate.value,
            self.certificate.error,
            worst(self.certificate.gap),
        )

    def cost(self) -> Array:
        return self.value

    def potentials(self) -> tuple[Array, Array]:
        f = np.stack([forest.potential for forest in self._forests])
        return f, -f

    def flow(self) -> Any:
        from scipy.sparse import csr_array

        lattice, size = self._lattice, self.problem.a.shape[1]
        if lattice is None:
            return [
                csr_array((each.flows * each.unit, (each.tails, each.heads)), (size, size))
                for each in self._forests
            ]
        fields = np.zeros((len(self._forests), size, len(lattice.shape)))
        for field, each in zip(fields, self._forests, strict=True):
            moves = lattice.moves(each.tails, each.heads)
            behind = np.where(moves.sum(axis=1) > 0, each.tails, each.heads)
            np.add.at(field, behind, moves * (each.flows * each.unit)[:, None])
        return fields

    @cached_property
    def vertex(self) -> Vertex:  # type: ignore[override]
        """What can stay in place does."""
        parts, nodes = [], np.arange(self.problem.a.shape[1])
        for forest, staying in zip(
            self._forests, np.minimum(self.problem.a, self.problem.b), strict=True
        ):
            order = np.argsort(forest.tails, kind="stable")
            starts = np.searchsorted(forest.tails[order], np.arange(len(nodes) + 1))
            parcels, lists = (
                np.zeros((2 * len(nodes) + len(order), 4), np.int64),
                np.full((3, len(nodes)), -1),
            )
            waiting = np.bincount(forest.heads, minlength=len(nodes))
            _trace(
                starts,
                forest.heads[order],
                forest.flows[order],
                forest.supplies,
                waiting,
                parcels,
                *lists,
            )
            rows, units, _, columns = parcels[(parcels[:, UNITS] > 0) & (parcels[:, END] >= 0)].T
            rows, columns, f = np.append(rows, nodes), np.append(columns, nodes), forest.potential
            parts.append(
                Vertex.single(
                    rows,
                    columns,
                    np.append(units * forest.unit, staying),
                    f[rows] - f[columns],
                    f,
                    -f,
                )
            )
        return Vertex.joined(parts)


ORIGIN, UNITS, NEXT, END = range(4)


@kernel
def _trace(
    starts: Array,
    heads: Array,
    flows: Array,
    supplies: Array,
    waiting: Array,
    parcels: Array,
    first: Array,
    last: Array,
    ready: Array,
) -> None:
    """Follow parcels of mass downstream. Each node holds a linked list of those that reached it."""
    count = queued = 0
    for node in range(len(supplies)):
        if supplies[node] > 0:
            parcels[count, ORIGIN], parcels[count, UNITS] = node, supplies[node]
            parcels[count, NEXT], parcels[count, END] = -1, -1
            first[node] = last[node] = count
            count += 1
        if not waiting[node]:
            ready[queued], queued = node, queued + 1
    for turn in range(len(supplies)):
        node = ready[turn]
        # The step before its first arc is the node's own demand.
        for arc in range(starts[node] - 1, starts[node + 1]):
            own, start, end = arc < starts[node], first[node], -1
            wanted = -supplies[node] if own else flows[arc]
            if not own and arc == starts[node + 1] - 1:  # the last arc takes the rest, unwalked
                end, wanted = last[node] if start >= 0 else -1, 0
            while wanted > 0 and first[node] >= 0:
                end = first[node]
                if parcels[end, UNITS] > wanted:
                    parcels[count, ORIGIN], parcels[count, UNITS] = (
                        parcels[end, ORIGIN],
                        parcels[end, UNITS] - wanted,
                    )
                    parcels[count, NEXT], parcels[count, END] = parcels[end, NEXT], -1
                    parcels[end, UNITS], parcels[end, NEXT] = wanted, count
                    last[node], count = count if last[node] == end else last[node], count + 1
                wanted, first[node] = wanted - parcels[end, UNITS], parcels[end, NEXT]
                parcels[end, END] = node if own else -1
            if own:
                continue
            head = heads[arc]
            if end >= 0:
                parcels[end, NEXT], last[head] = first[head], end if first[head] < 0 else last[head]
                first[head] = start
            waiting[head] -= 1
            if not waiting[head]:
                ready[queued], queued = head, queued + 1
