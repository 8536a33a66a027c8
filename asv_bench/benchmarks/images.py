"""Entropic problems on grids, and a float64 check of an answer."""

from dataclasses import dataclass

import numpy as np

from .clouds import DATA

CLASSES = {
    "ClassicImages": "photos",
    "GRFmoderate": "fields",
    "MicroscopyImages": "cells",
    "Shapes": "shapes",
}


def log_blur(exponents, reg):
    """`log sum_j exp(exponents_j - |i - j|^2 / reg)` over all axes."""
    for n in exponents.shape:
        lines, steps = exponents.reshape(n, -1), np.arange(n)
        blurred = np.empty_like(lines)
        # Each few outputs are shifted by their first one's costs, so that nothing underflows.
        for rows in np.array_split(steps, min(n, int(n * n / reg / 100) + 1)):
            costs = np.square(rows[:, None] - steps) / reg
            shifted = lines - costs[0][:, None]
            top = shifted.max(axis=0, initial=-1e300)
            blurred[rows] = top + np.log(np.exp(costs[0] - costs) @ np.exp(shifted - top))
        exponents = blurred.T.reshape(*exponents.shape[1:], n)
    return exponents


@dataclass
class GridWork:
    """Two images."""

    peers = "images"

    reg: float
    tol: float
    a: np.ndarray
    b: np.ndarray

    def solve(self, **options):
        """Solve it with gpuot."""
        import gpuot

        return gpuot.solve_grid(self.a, self.b, reg=self.reg, tol=self.tol, **options)

    def answer(self, result):
        """What `error` takes, from gpuot's result."""
        return result.potentials

    def error(self, f, g):
        """The marginal error, for potentials in gpuot's convention."""
        with np.errstate(all="ignore"):
            u, v = f / self.reg + np.log(self.a), g / self.reg + np.log(self.b)
            sent, received = np.exp(u + log_blur(v, self.reg)), np.exp(v + log_blur(u, self.reg))
        return (abs(sent - self.a).sum() + abs(received - self.b).sum()) / self.a.sum()


@dataclass
class BarycenterWork:
    """Images of equal weight, not debiased."""

    peers = "images"

    reg: float
    tol: float
    images: np.ndarray

    def solve(self, **options):
        """Solve it with gpuot."""
        import gpuot

        return gpuot.barycenter_grid(
            self.images, reg=self.reg, tol=self.tol, debias=False, **options
        )

    def answer(self, result):
        """What `error` takes, from gpuot's result."""
        return result.barycenter, result.potentials[1]

    def error(self, centre, g):
        """The worst plan's marginal error, once the potentials add up to zero and the rows fit."""
        with np.errstate(all="ignore"):
            v = (g - g.mean(axis=0)) / self.reg
            u = np.log(self.images) - [log_blur(each, self.reg) for each in v]
            received = np.exp(v + [log_blur(each, self.reg) for each in u])
        return abs(received - centre).sum(axis=(1, 2)).max()


def dotmark(kind, side, count, rng):
    """Images of mass 1. Raises FileNotFoundError without the data."""
    images = rng.choice(np.load(DATA / f"dotmark_{side}.npz")[kind], count, replace=False)
    return images / images.sum(axis=(1, 2), keepdims=True, dtype=float)


def pair(kind, rng):
    """Two DOTmark images."""
    return GridWork(32.0, 1e-3, *dotmark(kind, 256, 2, rng))


def four(kind, rng):
    """Four DOTmark images."""
    return BarycenterWork(32.0, 1e-4, dotmark(kind, 128, 4, rng))


def waves(shape):
    """Two smooth arrays of mass 1, of any size."""
    first, *_, last = np.indices(shape) / shape[0]
    a, b = 1.1 + np.sin(7 * first) * np.cos(4 * last), 0.1 + first * last
    return a / a.sum(), b / b.sum()
