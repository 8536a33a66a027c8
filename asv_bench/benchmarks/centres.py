"""Barycenters with no entropy. Each is judged by its mean cost to the inputs."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment, linprog
from scipy.spatial.distance import cdist

from .clouds import DATA, pixels


@dataclass
class CentreWork:
    """Clouds of one size; or with `M`, histograms."""

    peers, tol = "centres", 1e-6

    inputs: np.ndarray
    M: np.ndarray | None = None

    def solve(self, **options):
        """Solve it with gpuot."""
        import gpuot

        if self.M is None:
            return gpuot.barycenter_sample(self.inputs, init=self.inputs[0], **options)
        return gpuot.barycenter(self.M, self.inputs, **options)

    def answer(self, result):
        """What `error` and `cost` take, from gpuot's result."""
        return (result.barycenter,)

    def error(self, centre):
        """Of its mass."""
        return 0.0 if self.M is None else abs(centre.sum() - 1)

    def cost(self, centre):
        """By SciPy's solvers."""
        if self.M is None:
            tables = [cdist(centre, cloud, "sqeuclidean") for cloud in self.inputs]
            return np.mean([C[linear_sum_assignment(C)].mean() for C in tables])
        costs, held = [], centre > 1e-12
        for a in self.inputs:
            C = self.M[a > 0][:, held]
            sums = np.vstack(
                [np.kron(np.eye(len(C)), np.ones(held.sum())), np.tile(np.eye(held.sum()), len(C))]
            )
            costs.append(
                linprog(C.ravel(), A_eq=sums[:-1], b_eq=np.r_[a[a > 0], centre[held]][:-1]).fun
            )
        return np.mean(costs)


def free(rng):
    """Four clouds of 1,000 colours."""
    return CentreWork(np.concatenate([pixels(rng, 1000), pixels(rng, 1000)]))


def fixed(rng):
    """Four digits at 14 x 14."""
    digits = rng.choice(np.load(DATA / "mnist_1000.npz")["images"], 4).reshape(4, 14, 2, 14, 2)
    histograms, cells = (
        digits.sum(axis=(2, 4)).reshape(4, -1),
        np.indices((14, 14)).reshape(2, -1).T,
    )
    return CentreWork(
        histograms / histograms.sum(axis=1, keepdims=True), cdist(cells, cells, "sqeuclidean")
    )
