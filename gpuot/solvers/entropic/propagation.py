"""Wasserstein propagation (Solomon and others): the histograms nearest, along edges, to known ones.

Each edge is a plan, with a potential at each end. A known node sets its ends as Sinkhorn does, and
any other as a barycenter does. Nodes of one colour share no edge, so they are set together.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.backends.protocol import History
from gpuot.geometry.base import Geometry
from gpuot.geometry.graphs import Edges
from gpuot.geometry.scale import spread
from gpuot.solvers.driver import Monitor

DEPTH, COOLING, STAGE_TOL = 12, 3.0, 1e-2
FLOOR = 1e-30  # a known weight of zero, so that potentials stay finite


class Colour(NamedTuple):
    """Some nodes, and the ends of edges that meet them."""

    nodes: Array
    ends: Array
    owners: Array  # each end's place in `nodes`
    means: Any  # sparse (nodes, ends), by the edges' weights


def _colours(edges: Edges) -> list[Colour]:
    from scipy.sparse import csr_array

    lists, colours = edges.adjacency, np.full(edges.size, -1)
    for node in range(edges.size):
        taken = set(colours[lists.indices[lists.indptr[node] : lists.indptr[node + 1]]].tolist())
        colours[node] = min(set(range(len(taken) + 1)) - taken)
    owners, weights, found = (
        np.append(edges.tails, edges.heads),
        np.tile(1 / edges.positive_lengths, 2),
        [],
    )
    for colour in range(colours.max() + 1):
        ends = np.flatnonzero(colours[owners] == colour)
        nodes, places = np.unique(owners[ends], return_inverse=True)
        shares = weights[ends] / np.bincount(places, weights[ends])[places]
        found.append(
            Colour(nodes, ends, places, csr_array((shares, (places, np.arange(len(ends))))))
        )
    return found


def propagate(
    edges: Edges,
    cost: Geometry,
    histograms: Array,
    known: Array,
    reg: float,
    tol: float,
    monitor: Monitor,
) -> float:
    """Fill in the rows of `histograms` that are not known, on the host. Returns the worst error."""
    backend, host, colours, count = (
        cost.backend,
        load_backend("numba"),
        _colours(edges),
        len(edges.tails),
    )
    logs = np.log(np.maximum(histograms, FLOOR))

    def sweep(potentials: Array, eps: float) -> tuple[Array, Array, float]:
        potentials, sizes, error = potentials.copy(), np.empty_like(potentials), 0.0
        for nodes, ends, owners, means in colours:
            softmin = backend.to_host(
                cost.softmin(backend.asarray(potentials[(ends + count) % (2 * count)]), eps)
            )
            wanted = np.where(known[nodes, None], logs[nodes], means @ softmin / -eps)
            histograms[nodes] = np.where(known[nodes, None], histograms[nodes], np.exp(wanted))
            held = np.exp(np.minimum((potentials[ends] - softmin) / eps, 50))
            sizes[ends] = np.exp(np.minimum(wanted, 0))[owners]
            error = max(error, float(np.abs(held - sizes[ends]).sum(axis=1).max()))
            potentials[ends] = softmin + eps * wanted[owners]
        return potentials, sizes, error

    potentials, eps = (
        np.zeros((2 * count, histograms.shape[1])),
        max(spread(cost, reg, by_row=True) / 4, reg),
    )
    while True:
        history, best = History.empty(potentials.reshape(1, -1), DEPTH), (np.inf, potentials)
        while True:
            plain, sizes, error = sweep(potentials, eps)
            monitor.record(eps, error)
            if error <= (tol if eps == reg else STAGE_TOL) or monitor.left <= 0:
                break
            if history.steps[0] > 1 and not error < 4 * best[0]:  # the leap went wrong
                potentials, best, history.steps[0] = best[1], (np.inf, best[1]), 0
                continue
            best = min(best, (error, plain), key=lambda each: each[0])
            residual = (plain - potentials) * np.sqrt(sizes + 1e-6 * sizes.mean())
            potentials = host.extrapolate(
                history, plain.reshape(1, -1), residual.reshape(1, -1)
            ).reshape(plain.shape)
        if eps == reg or monitor.left <= 0:
            return error if eps == reg else np.inf
        potentials, eps = plain, max(eps / COOLING, reg)
