"""Entropic problems between points or over a stored cost, and a float64 check of an answer."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

DATA = Path(os.environ.get("GPUOT_DATA", Path(__file__).parents[3] / "shared" / "data"))


@dataclass
class Work:
    """Points, or a stored cost `M`. The points or the weights `b` may have a batch axis."""

    peers = "clouds"

    reg: float
    tol: float
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    M: np.ndarray | None = None
    a: np.ndarray | None = None
    b: np.ndarray | None = None
    rho: float | None = None

    def __post_init__(self):
        n, m = self.M.shape if self.x is None else (self.x.shape[-2], self.y.shape[-2])
        self.a = np.full(n, 1 / n) if self.a is None else self.a
        self.b = np.full(m, 1 / m) if self.b is None else self.b

    def solve(self, **options):
        """Solve it with gpuot."""
        import gpuot

        options |= {"reg": self.reg, "tol": self.tol, "unbalanced": self.rho}
        if self.x is None:
            return gpuot.solve(self.M, self.a, self.b, **options)
        return gpuot.solve_sample(self.x, self.y, self.a, self.b, **options)

    def answer(self, result):
        """What `error` takes, from gpuot's result."""
        return result.potentials

    def error(self, f, g):
        """The worst problem's marginal error, for potentials in gpuot's convention."""
        f, g = np.atleast_2d(f).astype(float), np.atleast_2d(g).astype(float)
        with np.errstate(all="ignore"):
            return np.max([self._error(index, f[index], g[index]) for index in range(len(f))])

    def _error(self, index, f, g):
        a, b = self.a, self.b[index] if self.b.ndim == 2 else self.b
        sent, received = np.zeros(len(f)), np.zeros(len(g))
        for start in range(0, len(f), 64):
            rows = slice(start, start + 64)
            if self.x is None:
                costs = self.M[rows]
            else:
                x, y = (z[index] if z.ndim == 3 else z for z in (self.x, self.y))
                costs = cdist(x[rows], y, "sqeuclidean")
            plan = np.exp((f[rows, None] + g - costs) / self.reg) * a[rows, None] * b
            sent[rows], received = plan.sum(axis=1), received + plan.sum(axis=0)
        if self.rho is not None:
            a, b = a * np.exp(-f / self.rho), b * np.exp(-g / self.rho)
        return (abs(sent - a).sum() + abs(received - b).sum()) / a.sum()


def _photos():
    from sklearn.datasets import load_sample_images

    return [image / 255 for image in load_sample_images().images]


def pixels(rng, n):
    """RGB values in [0, 1] from each of two photos."""
    return [rng.choice(image.reshape(-1, 3), n, replace=False) for image in _photos()]


def patches(rng, n):
    """Grey 8 x 8 patches from each of two photos, in the unit ball."""
    clouds = []
    for image in _photos():
        windows = np.lib.stride_tricks.sliding_window_view(image.mean(axis=2), (8, 8))
        corners = rng.integers(windows.shape[:2], size=(n, 2))
        clouds.append(windows[tuple(corners.T)].reshape(n, 64))
    centred = clouds - np.mean(clouds, axis=(0, 1))
    return centred / np.linalg.norm(centred, axis=2).max()


def vertices(rng, n):
    """Vertices of two meshes, each in the unit box. Raises FileNotFoundError without the data."""
    clouds = []
    for name in rng.permutation(["spot", "koala", "nefertiti"])[:2]:
        points = np.load(DATA / f"mesh_{name}.npz")["vertices"].astype(float)
        points -= points.min(axis=0)
        clouds.append(rng.choice(points, n, replace=False) / points.max())
    return clouds


def stored(rng):
    """Distances between mesh vertices."""
    distances = cdist(*vertices(rng, 4000))
    return Work(5e-3, 1e-4, M=distances / distances.max())


def histograms(rng):
    """One digit against many."""
    grid = np.indices((28, 28)).reshape(2, -1).T / 27
    digits = np.load(DATA / "mnist_1000.npz")["images"].reshape(-1, 784) + 1.0
    weights = rng.choice(digits / digits.sum(axis=1, keepdims=True), 257, replace=False)
    return Work(1e-2, 1e-6, M=cdist(grid, grid, "sqeuclidean"), a=weights[0], b=weights[1:])
