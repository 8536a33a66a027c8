"""Low-rank and Gromov-Wasserstein problems. They are not convex, so costs are compared too."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import kl_div


def mixture(rng, n, axes):
    """Ten unit Gaussians with scattered means, scaled so that squared distances are about one."""
    means = 3 * rng.normal(size=(10, axes))
    return (means[rng.integers(10, size=n)] + rng.normal(size=(n, axes))) / (20 * axes) ** 0.5


def _lifted(x, y):
    """Factors of the squared distances."""
    squares = [np.square(side).sum(axis=1) for side in (x, y)]
    return np.c_[squares[0], np.ones(len(x)), -2 * x], np.c_[np.ones(len(y)), squares[1], y]


@dataclass
class CouplingWork:
    """`alpha` is the share of the quadratic term. Without a `rank`, the structures are stored."""

    peers, tol = "couplings", 2e-3

    x: np.ndarray
    y: np.ndarray
    rank: int | None = None
    alpha: float = 0.0
    rho: float | None = None

    def __post_init__(self):
        self.structures = None if self.rank else [cdist(z, z) for z in (self.x, self.y)]

    def solve(self, **options):
        """Solve it with gpuot."""
        import gpuot

        options |= {"rank": self.rank, "unbalanced": self.rho}
        if self.structures:
            return gpuot.solve_gromov(*self.structures, **options)
        if not self.alpha:
            return gpuot.solve_sample(self.x, self.y, **options)
        features = (self.x, self.y) if self.alpha < 1 else None
        return gpuot.solve_gromov_sample(
            self.x, self.y, features=features, alpha=self.alpha, **options
        )

    def answer(self, result):
        """What `error` and `cost` take, from gpuot's result."""
        return result.factors or (result.plan,)

    def _plan(self, U, V=None, g=None):
        """As `left @ right.T`."""
        U = np.asarray(U, float)
        return (
            (U, np.eye(U.shape[1]))
            if V is None
            else (U / np.asarray(g, float), np.asarray(V, float))
        )

    def error(self, *answer):
        """Of the marginals, if they are exact."""
        left, right = self._plan(*answer)
        sums = left @ right.sum(axis=0), right @ left.sum(axis=0)
        return sum(np.abs(side - 1 / len(side)).sum() for side in sums) * (self.rho is None)

    def cost(self, *answer):
        """The objective of the plan."""
        (left, right), x, y = self._plan(*answer), self.x, self.y
        p, q = left @ right.sum(axis=0), right @ left.sum(axis=0)
        total = (self.rho or 0) * sum(kl_div(side, 1 / len(side)).sum() for side in (p, q))
        if self.structures:
            A, B = self.structures
            return total + p @ A**2 @ p + q @ B**2 @ q - 2 * (A @ left * (left @ B)).sum()
        if self.alpha < 1:
            first, second = _lifted(x, y)
            total += (1 - self.alpha) * ((first.T @ left) * (second.T @ right)).sum()
        (a1, a2), (b1, b2) = _lifted(x, x), _lifted(y, y)
        own = sum(((u.T * w @ u) * (v.T * w @ v)).sum() for u, v, w in [(a1, a2, p), (b1, b2, q)])
        shared = ((left.T @ a1 @ (a2.T @ left)) * (right.T @ b1 @ (b2.T @ right))).sum()
        return total + self.alpha * (own - 2 * shared)


def low_rank(rng, n=10_000, **options):
    """At rank 10 in ten dimensions."""
    return CouplingWork(mixture(rng, n, 10), mixture(rng, n, 10), 10, **options)


def full_rank(n, rng):
    """Between the distances in two unlike clouds."""
    return CouplingWork(mixture(rng, n, 3), mixture(rng, n, 4), alpha=1.0)


class LargeLowRank:
    """How time and memory grow."""

    params, param_names, timeout = [50_000, 500_000], ("points",), 900

    def setup(self, points):
        self.work = low_rank(np.random.default_rng(0), points)

    def time_solve(self, _):
        self.work.solve()

    def peakmem_solve(self, _):
        self.work.solve()
