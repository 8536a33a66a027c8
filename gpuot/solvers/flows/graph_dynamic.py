"""Dynamic transport on a graph, with the logarithmic mean on its edges (Maas; Mielke). On the host.

A flux `m` along an edge of length `l` costs `(m l)^2` over the logarithmic mean of the masses at
its ends, which are those half way between two frames. Newton's method follows a barrier's path.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.graphs import Edges, factored
from gpuot.solvers.driver import Monitor


class GraphPath(NamedTuple):
    """For a total mass of one."""

    masses: Array  # (steps + 1, nodes)
    fluxes: Array  # (steps, edges), from tail to head
    value: float
    gap: float  # to a lower bound, relative


def log_mean(x: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """Its value, its two slopes, and minus `x y` times its mixed curvature."""
    half = (np.log(x) - np.log(y)) / 2
    small, t = np.abs(half) < 1e-2, np.where(np.abs(half) < 1e-2, 1.0, half)
    # The mean is `sqrt(x y) sinh(t) / t`. These are that ratio, and its two derivatives in `t`.
    ratio = np.where(small, 1 + half**2 / 6 + half**4 / 120, np.sinh(t) / t)
    slope = np.where(small, half / 3 + half**3 / 30, (np.cosh(t) - ratio) / t)
    bend = np.where(small, 2 / 3 + half**2 / 15, 2 * slope / t)
    root = np.sqrt(x) * np.sqrt(y)
    return (
        root * ratio,
        root * (ratio + slope) / (2 * x),
        root * (ratio - slope) / (2 * y),
        root * bend / 4,
    )


class _Action:
    """The least energy of a path of masses, over all fluxes. Every component must hold mass."""

    def __init__(self, edges: Edges, steps: int) -> None:
        from scipy import sparse

        self.steps, self.size = steps, edges.size
        each, nodes = sparse.eye_array(steps), sparse.eye_array(edges.size, format="csr")
        early, late = sparse.eye_array(steps, steps + 1), sparse.eye_array(steps, steps + 1, k=1)
        self.change = sparse.kron(steps * (late - early), nodes, "csr")
        self.ends = [
            sparse.kron((early + late) / 2, nodes[side], "csr")
            for side in (edges.tails, edges.heads)
        ]
        self.lengths = np.tile(edges.positive_lengths, steps)
        self.slope = sparse.diags_array(1 / self.lengths) @ sparse.kron(
            each, edges.incidence, "csr"
        )
        firsts = np.unique(edges.components, return_index=True)[1]
        self.pinned = np.tile(np.isin(np.arange(edges.size), firsts), steps)

    def laplacian(self, means: Array) -> Any:
        return self.slope.T * means @ self.slope

    def __call__(self, masses: Array) -> tuple[float, Array]:
        """The energy and the potential."""
        free, change = ~self.pinned, self.change @ masses
        means, potential = log_mean(*(end @ masses for end in self.ends))[0], np.zeros(len(free))
        potential[free] = factored(self.laplacian(means).tocsr()[free][:, free]).solve(change[free])
        return float(
            2 * potential @ change - means @ np.square(self.slope @ potential)
        ) / self.steps, potential

    def expand(self, masses: Array, potential: Array) -> tuple[Array, Any, Any, Array]:
        """Half the Lagrangian, times the steps: its gradient, its two curvatures, and the means."""
        from scipy.sparse import diags_array

        (x, y), (tail, head), speeds = (
            (end @ masses for end in self.ends),
            self.ends,
            self.slope @ potential,
        )
        means, by_x, by_y, bend = log_mean(x, y)
        rise = diags_array(by_x) @ tail + diags_array(by_y) @ head
        skew = diags_array(1 / x) @ tail - diags_array(1 / y) @ head
        gradient = self.change.T @ potential - rise.T @ np.square(speeds) / 2
        return (
            gradient,
            skew.T * (bend * np.square(speeds) / 2) @ skew,
            self.change - self.slope.T * speeds @ rise,
            means,
        )


def solve_graph_path(
    edges: Edges, a: Array, b: Array, steps: int, tol: float, monitor: Monitor
) -> GraphPath:
    """Every component must hold mass, and as much of `a` as of `b`."""
    from scipy.sparse import block_array, diags_array

    action, parts, size = _Action(edges, steps), edges.components, edges.size
    totals, times = np.bincount(parts, a), np.linspace(0, 1, steps + 1)[:, None]
    frames = ((1 - times) * a + times * b + (totals / np.bincount(parts))[parts]) / 2
    frames[0], frames[-1] = a, b
    masses, inner = frames.ravel(), slice(size, -size)
    value, potential = action(masses)
    count = masses[inner].size
    barrier = value * steps / count / 10
    prices = barrier / masses[inner]
    # All the constants in the potential but the first keep each frame's mass.
    free = ~action.pinned | (np.arange(steps * size) >= size)
    while True:
        gradient, curvature, coupling, means = action.expand(masses, potential)
        # By convexity, no path gains more than all mass moved to where the gradient is least.
        least = np.full((steps - 1, len(totals)), np.inf)
        np.minimum.at(
            least, (np.arange(steps - 1)[:, None], parts), gradient[inner].reshape(-1, size)
        )
        gap = 2 * (gradient[inner] @ masses[inner] - (least * totals).sum()) / steps / value
        monitor.record(0.0, gap)
        if gap <= tol or monitor.left <= 0 or barrier * count < 1e-6 * tol * value:
            fluxes = (means * (action.slope @ potential) / action.lengths).reshape(steps, -1)
            return GraphPath(frames, fluxes, value, gap)

        gradient, coupling = (
            gradient[inner] - barrier / masses[inner],
            coupling.tocsr()[free][:, inner],
        )
        laplacian = action.laplacian(means).tocsr()[free][:, free]
        laplacian += diags_array(1e-11 * laplacian.diagonal() + 1e-300)  # so that any pivot will do
        curvature = curvature.tocsr()[inner, inner] + diags_array(prices / masses[inner])
        system = block_array([[curvature, coupling.T], [coupling, -laplacian]])
        move = factored(system).solve(np.append(-gradient, np.zeros(free.sum())))[:count]

        before, decrease = masses[inner].copy(), -float(gradient @ move)
        stride, merit = (
            min(1.0, 0.99 / max((-move / before).max(), 1e-9)),
            value * steps / 2 - barrier * np.log(before).sum(),
        )
        for _ in range(30):
            masses[inner] = before + stride * move
            frames[1:-1] *= np.array(
                [totals / np.bincount(parts, frame) for frame in frames[1:-1]]
            )[:, parts]
            value, potential = action(masses)
            if value * steps / 2 - barrier * np.log(
                masses[inner]
            ).sum() <= merit - 1e-2 * stride * decrease + 1e-13 * abs(merit):
                break
            stride /= 2
        prices = np.clip(
            (barrier - prices * stride * move) / before,
            barrier / masses[inner] / 1e3,
            barrier / masses[inner] * 1e3,
        )
        barrier *= (
            0.2
            if decrease < barrier * count and barrier * count > gap * value * steps / 200
            else 1.0
        )
