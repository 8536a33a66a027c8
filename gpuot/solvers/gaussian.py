"""Transport between Gaussians, in closed form. On the host.

A covariance is held as a factor `F` with `F F^T` equal to it and a column for each direction that
it spans. So a singular one is no special case, and no root is taken of a rounding error.
"""

import contextlib
from typing import NamedTuple, Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.solvers.driver import Monitor

CLEAR_PIVOT = 0.1  # of a Cholesky factor, from which no direction is in doubt


def factor(covariance: Array, rounding: float) -> Array | None:
    """None if it is not positive semidefinite to within `rounding`."""
    variances = covariance.diagonal()
    # As a correlation, a small variance is not lost beside a large one.
    scales = np.sqrt(np.where(variances > 0, variances, variances.max(initial=0.0) or 1.0))
    correlation = covariance / scales / scales[:, None]
    with contextlib.suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(correlation)
        if lower.diagonal().min() > CLEAR_PIVOT:
            return scales[:, None] * lower
    values, vectors = np.linalg.eigh(correlation)
    noise = len(values) * rounding * max(values[-1], 1.0)
    if values[0] < -1e3 * noise:
        return None
    return scales[:, None] * (vectors * np.sqrt(np.abs(values)))[:, values > noise]


class Coupled(NamedTuple):
    """`x = source @ u` and `y = target @ v`, for unit normals `u[k]` correlated with `v[k]`."""

    source: Array
    target: Array
    correlations: Array
    value: float
    cost: float

    @classmethod
    def of(cls, source: Array, target: Array, reg: float) -> Self:
        """The best coupling of two centred Gaussians."""
        left, overlaps, right = np.linalg.svd(source.T @ target)
        source, target, paired = source @ left, target @ right.T, len(overlaps)
        # A sum of squares, where the usual traces would cancel.
        parts = source[:, :paired] - target[:, :paired], source[:, paired:], target[:, paired:]
        exact = float(sum(np.square(part).sum() for part in parts))
        if not reg:
            return cls(source, target, np.ones(paired), exact, exact)
        half = np.hypot(2 * overlaps, reg / 2) + reg / 2
        correlations = 2 * overlaps / half
        cost = exact + float((2 * overlaps * (reg / half) / (1 + correlations)).sum())
        # `1 - correlations ** 2` is `reg / half`, but each is precise at only one end.
        logs = np.where(
            correlations < 0.5, np.log1p(-np.square(correlations.clip(max=0.5))), np.log(reg / half)
        )
        return cls(source, target, correlations, cost - reg / 2 * float(logs.sum()), cost)

    @property
    def cross_covariance(self) -> Array:
        """`E[x y^T]`."""
        paired = len(self.correlations)
        return (self.source[:, :paired] * self.correlations) @ self.target[:, :paired].T

    @property
    def linear(self) -> Array:
        """The matrix that takes `x` to `E[y | x]`."""
        paired, lengths = len(self.correlations), np.linalg.norm(self.source, axis=1, keepdims=True)
        lengths = np.where(lengths > 0, lengths, 1.0)
        inverse = np.linalg.pinv(self.source / lengths) / lengths.T
        return (self.target[:, :paired] * self.correlations) @ inverse[:paired]


def barycenter(
    factors: list[Array], shares: Array, tol: float, monitor: Monitor
) -> tuple[Array, float]:
    """A factor of the barycenter, and its residual. A step turns all inputs to their mean."""
    size = len(factors[0])
    square = np.stack([np.pad(each, ((0, 0), (0, size - each.shape[1]))) for each in factors])
    values, vectors = np.linalg.eigh(
        np.einsum("k,kij,klj->il", shares, square, square, optimize=True)
    )
    mean = vectors * np.sqrt(values.clip(0))
    while True:
        left, _, right = np.linalg.svd(square.swapaxes(1, 2) @ mean)
        mean, last = np.tensordot(shares, square @ left @ right, 1), mean
        residual = float(np.linalg.norm(mean - last) / (np.linalg.norm(mean) or 1.0))
        monitor.record(0.0, residual)
        if residual <= tol or monitor.left <= 0:
            return mean, residual
