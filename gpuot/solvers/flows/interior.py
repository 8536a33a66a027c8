"""A nearly optimal flow on a large graph, by interior points, for the simplex to start from.

The simplex alone takes nearly quadratic time. A step here is one Laplacian solve.
"""

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.graphs import Edges
from gpuot.solvers.laplacian import laplacian_solver

GAP, MOST_STEPS = 1e-4, 80
TO_THE_WALL = 0.95


def rough_flow(edges: Edges, gains: Array) -> tuple[Array, Array]:
    """Each edge's flow, up to a factor, and a potential that falls along it."""
    falls, scale = -edges.incidence, edges.usual_length
    lengths, potential = edges.positive_lengths / scale, np.zeros(edges.size)
    parts = edges.components
    gains = gains - (np.bincount(parts, gains) / np.bincount(parts))[parts]
    gains /= np.abs(gains).mean()
    signs = np.array([[1.0], [-1.0]])
    flows = np.tile(edges.size**0.25 / lengths, (2, 1))  # along each edge, and against it
    centring = 0.3
    for _ in range(MOST_STEPS):
        slacks = lengths - signs * (falls @ potential)
        gap = float(np.vdot(flows, slacks))
        if gap < GAP * (gains @ potential):
            break
        weights, central = flows / slacks, centring * gap / flows.size / slacks
        links = weights.sum(axis=0)
        ground = np.full(edges.size, 1e-10 * np.median(links))
        solve = laplacian_solver(edges.tails, edges.heads, links, ground)
        step = solve(gains - (central[0] - central[1]) @ falls)
        tightening = signs * (falls @ step)
        change = central + weights * tightening - flows
        primal, dual = (
            TO_THE_WALL / max(float(each.max()), TO_THE_WALL)
            for each in (-change / flows, tightening / slacks)
        )
        flows += primal * change
        potential += dual * step
        centring = max(0.1, (1 - min(primal, dual)) ** 2 / 2)
    return flows[0] - flows[1], scale * potential
