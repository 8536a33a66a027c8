"""Exact problems, and a float64 check of an answer by its dual."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial.distance import cdist

from .clouds import DATA
from .images import dotmark


@dataclass
class ExactWork:
    """`kind` says what the arrays are: points, a matrix, images, a line, pairs or a graph."""

    peers, tol = "programs", 1e-9

    kind: str
    arrays: tuple

    def solve(self, **options):
        """Solve it with gpuot."""
        import gpuot

        calls = {
            "matrix": gpuot.solve,
            "images": gpuot.solve_grid,
            "pairs": gpuot.pairwise_grid,
            "graph": gpuot.solve_graph,
        }
        return calls.get(self.kind, gpuot.solve_sample)(*self.arrays, **options)

    def answer(self, result):
        """What `error` takes, from gpuot's result."""
        return result.value, result.potential_b if self.kind not in ("line", "pairs") else None

    def dense(self):
        """The weights, and a function that gives some rows of the cost."""
        if self.kind == "matrix":
            (M, *weights), (n, m) = self.arrays, self.arrays[0].shape
            return *(weights or (np.full(n, 1 / n), np.full(m, 1 / m))), M.__getitem__
        if self.kind == "graph":
            graph, a, b = self.arrays
            return a, b, lambda rows: dijkstra(graph, False, np.arange(len(a))[rows]).clip(max=1e6)
        if self.kind == "images":
            a, b = (side.ravel() for side in self.arrays)
            x = y = np.indices(self.arrays[0].shape, float).reshape(2, -1).T
        else:
            x, y = self.arrays
            a, b = np.full(len(x), 1 / len(x)), np.full(len(y), 1 / len(y))
        return a, b, lambda rows: cdist(x[rows], y, "sqeuclidean")

    def error(self, value, g):
        """How far the value is from the dual objective of `g` and its c-transform, relative."""
        if self.kind == "line":
            return abs(value / np.square(np.subtract(*map(np.sort, self.arrays))).mean() - 1)
        if self.kind == "pairs":  # of two pairs, which HiGHS solves
            return max(abs(value[i, j] / self._by_highs(i, j) - 1) for i, j in [(1, 0), (7, 3)])
        a, b, costs = self.dense()
        g = np.where(b > 0, g.ravel(), -1e300)
        f = np.concatenate([(costs(slice(k, k + 256)) - g).min(1) for k in range(0, len(a), 256)])
        return abs(value / (a @ f + b @ g) - 1)

    def _by_highs(self, i, j):
        images = self.arrays[0][[i, j]]
        C = cdist(*map(np.argwhere, images), "sqeuclidean")
        (n, m), eye = C.shape, sparse.eye_array
        sums = sparse.vstack(
            [sparse.kron(eye(n), np.ones((1, m))), sparse.kron(np.ones((1, n)), eye(m))]
        )
        return optimize.linprog(C.ravel(), A_eq=sums, b_eq=1e4 * images[images > 0]).fun / 1e4


def images(kind, side, rng):
    """Two DOTmark images."""
    return ExactWork("images", tuple(dotmark(kind, side, 2, rng)))


def digits(rng):
    """Fifty MNIST digits."""
    chosen = rng.choice(np.load(DATA / "mnist_1000.npz")["images"], 50, replace=False)
    return ExactWork("pairs", (chosen / chosen.sum(axis=(1, 2), keepdims=True),))


def roads(rng):
    """Random masses on the main component of the Minnesota roads."""
    data = np.load(DATA / "graph_minnesota.npz")
    (tails, heads), points = data["edges"].T, data["coords"]
    lengths = np.linalg.norm(points[tails] - points[heads], axis=1)
    graph = sparse.csr_array((lengths, (tails, heads)), (len(points),) * 2)
    masses = rng.random((2, len(points))) * (connected_components(graph, False)[1] == 0)
    return ExactWork("graph", (graph, *masses / masses.sum(axis=1, keepdims=True)))


def noise(n, rng):
    """A random assignment."""
    return ExactWork("matrix", (rng.random((n, n)),))
