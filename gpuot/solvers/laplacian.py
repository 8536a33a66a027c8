"""Solves with a sparse graph Laplacian in nearly linear time, whatever the range of its weights.

Conjugate gradients, preconditioned by the approximate Gaussian elimination of Kyng and Sachdeva:
where exact elimination would join all of a node's neighbours, it joins them by a random tree with
the same expected weights. There is no fill-in, and no subtraction to lose a weak link in.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from gpuot.backends.costs import Array
from gpuot.jit import helper, kernel

RESIDUAL = 1e-4
MOST_STEPS = 40
EDGES_PER_CALL = 2**21  # so that Ctrl-C is seen


class Graph(NamedTuple):
    """Linked lists of half-edges. Half-edge `e ^ 1` is the reverse of `e`."""

    first: Array
    following: Array
    tip: Array
    weight: Array  # of an edge, `e >> 1`; zero once it is gone
    degree: Array  # -1 once a node is eliminated
    ground: Array


class Factor(NamedTuple):
    """For each node in the order of elimination: its pivot, and its neighbours' shares of that."""

    nodes: Array
    pivots: Array
    starts: Array
    neighbours: Array
    shares: Array


def laplacian_solver(
    tails: Array, heads: Array, weights: Array, ground: Array
) -> Callable[[Array], Array]:
    """Roughly solves with the graph's Laplacian plus `diag(ground)`, for a positive `ground`."""
    size, kept = len(ground), weights > 0
    tails, heads, weights = tails[kept], heads[kept], weights[kept]
    factor = _factorise(tails, heads, weights, ground)
    links = sparse.coo_array((weights, (tails, heads)), shape=(size, size))
    reverse = links.T
    diagonal = ground + np.bincount(tails, weights, size) + np.bincount(heads, weights, size)

    def multiply(vector: Array) -> Array:
        return diagonal * vector - (links @ vector + reverse @ vector)

    def precondition(vector: Array) -> Array:
        solution = vector.copy()
        _substitute(factor, solution)
        return solution

    matrix, inverse = (
        LinearOperator((size, size), f, dtype=float) for f in (multiply, precondition)
    )
    return lambda right: cg(matrix, right, rtol=RESIDUAL, maxiter=MOST_STEPS, M=inverse)[0]


def _factorise(tails: Array, heads: Array, weights: Array, ground: Array) -> Factor:
    size, tips = len(ground), np.column_stack([heads, tails]).ravel().astype(np.int64)
    degree = np.bincount(tips, minlength=size)
    graph = Graph(
        np.full(size, -1), np.empty_like(tips), tips, weights.copy(), degree, ground.copy()
    )
    _link(graph)
    room = 2 * len(weights) + size
    factor = Factor(
        np.empty(size, np.int64), np.empty(size), np.zeros(size + 1, np.int64), *_room(room)
    )
    slots, edges, tail_sums = np.full(size, -1), np.empty(size, np.int64), np.empty(size + 1)

    # Low degrees go first, which is exact on the tree-like plans of a small `eps`.
    done, most_degree = 0, 2
    while done < size:
        ready = np.flatnonzero((degree >= 0) & (degree <= most_degree))
        ready = ready[: EDGES_PER_CALL // most_degree + 1]
        if factor.starts[done] + len(ready) * most_degree > len(factor.shares):
            neighbours, shares = _room(2 * len(factor.shares) + len(ready) * most_degree)
            neighbours[: len(factor.shares)], shares[: len(factor.shares)] = factor[3:]
            factor = factor._replace(neighbours=neighbours, shares=shares)
        if len(ready) * 16 < size - done and len(ready) * most_degree < EDGES_PER_CALL:
            raised = most_degree + 1 + most_degree // 4
        else:
            raised = most_degree
        done = _eliminate_all(graph, ready, most_degree, factor, done, slots, edges, tail_sums)
        most_degree = raised
    return factor


def _room(entries: int) -> tuple[Array, Array]:
    return np.empty(entries, np.int64), np.empty(entries)


@helper
def _attach(graph: Graph, half: int, node: int) -> None:
    graph.following[half], graph.first[node] = graph.first[node], half


@kernel
def _link(graph: Graph) -> None:
    for half in range(len(graph.tip)):
        _attach(graph, half, graph.tip[half ^ 1])


@helper
def _gather(graph: Graph, node: int, slots: Array, edges: Array) -> int:
    """List one half-edge to each neighbour, merging repeats, lightest first."""
    count, half = 0, graph.first[node]
    while half >= 0:
        other = graph.tip[half]
        if graph.weight[half >> 1] > 0:
            if slots[other] < 0:
                slots[other] = edges[count] = half
                count += 1
            else:
                graph.weight[slots[other] >> 1] += graph.weight[half >> 1]
                graph.weight[half >> 1] = 0
                graph.degree[other] -= 1
        half = graph.following[half]
    gap = count
    while gap > 1:  # Shell sort
        gap = (gap + 1) // 3
        for at in range(gap, count):
            half, to = edges[at], at
            while to >= gap and graph.weight[edges[to - gap] >> 1] > graph.weight[half >> 1]:
                edges[to] = edges[to - gap]
                to -= gap
            edges[to] = half
    return count


@kernel
def _eliminate_all(
    graph: Graph,
    nodes: Array,
    most_degree: int,
    factor: Factor,
    done: int,
    slots: Array,
    edges: Array,
    tail_sums: Array,
) -> int:
    for node in nodes:
        if graph.degree[node] > most_degree:
            continue
        count, start = _gather(graph, node, slots, edges), factor.starts[done]
        tail_sums[count] = 0.0
        for at in range(count - 1, -1, -1):
            tail_sums[at] = tail_sums[at + 1] + graph.weight[edges[at] >> 1]
        pivot = tail_sums[0] + graph.ground[node]
        for at in range(count):
            half = edges[at]
            other, share = graph.tip[half], graph.weight[half >> 1] / pivot
            factor.neighbours[start + at], factor.shares[start + at] = other, share
            graph.ground[other] += share * graph.ground[node]
            slots[other] = -1
            # The edge is reused to join this neighbour to a heavier one, drawn by weight.
            graph.weight[half >> 1] = share * tail_sums[at + 1]
            if graph.weight[half >> 1] == 0:
                graph.degree[other] -= 1
                continue
            draw = ((start + at) * 0.6180339887498949) % 1.0 * tail_sums[at + 1]
            low, high = at + 1, count - 1
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if tail_sums[middle] > draw else (low, middle - 1)
            partner = graph.tip[half ^ 1] = graph.tip[edges[low]]
            _attach(graph, half, partner)
            graph.degree[partner] += 1
        factor.nodes[done], factor.pivots[done], factor.starts[done + 1] = (
            node,
            pivot,
            start + count,
        )
        graph.degree[node] = -1
        done += 1
    return done


@kernel
def _substitute(factor: Factor, vector: Array) -> None:
    for step, node in enumerate(factor.nodes):
        for at in range(factor.starts[step], factor.starts[step + 1]):
            vector[factor.neighbours[at]] += factor.shares[at] * vector[node]
    for step in range(len(factor.nodes) - 1, -1, -1):
        value = vector[factor.nodes[step]] / factor.pivots[step]
        for at in range(factor.starts[step], factor.starts[step + 1]):
            value += factor.shares[at] * vector[factor.neighbours[at]]
        vector[factor.nodes[step]] = value
