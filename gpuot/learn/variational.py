"""Variational inference as a flow of the KL divergence among Gaussians."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.inputs import as_finite, count, positive
from gpuot.api.options import Seed, generator
from gpuot.api.placement import on_host
from gpuot.backends.costs import Array
from gpuot.solvers.driver import ConvergenceWarning


class Posterior(NamedTuple):
    """The ELBO is the log evidence, less the KL divergence from this Gaussian to the posterior."""

    mean: Array
    cov: Array
    elbo: float
    converged: bool
    n_iter: int


def fit_gaussian(
    log_density: Callable[[Array], ArrayLike],
    gradient: Callable[[Array], ArrayLike],
    start: ArrayLike,
    *,
    mean_field: bool = False,
    samples: int = 512,
    tol: float = 1e-6,
    max_iter: int = 10_000,
    random_state: Seed = None,
) -> Posterior:
    """The Gaussian nearest to a density, by forward-backward Bures-Wasserstein steps.

    Each step is taken in the coordinates that whiten the present Gaussian, so scales do not matter.

    Args:
        log_density: From (k, d) points to (k,) values. It need not be normalised.
        gradient: From (k, d) points to the (k, d) gradients of that.
        start: The first mean, (d,).
        mean_field: Keep the covariance diagonal.
        samples: Drawn once, with exact means and covariances. So a Gaussian is fitted exactly.
        tol: On the gradient of the KL divergence, in those coordinates.
        max_iter: The most steps to take.
        random_state: Seeds the samples.
    """
    mean = np.atleast_1d(on_host(as_finite(start, "start"))).astype(np.float64)
    if mean.ndim != 1 or not mean.size:
        raise ValueError(f"start has shape {mean.shape}, but it needs (d,)")
    axes, tol, limit = len(mean), positive(tol, "tol"), count(max_iter, "max_iter", 1)
    half = generator(random_state).standard_normal(
        (max(count(samples, "samples", 2) // 2, 2 * axes), axes)
    )
    half = np.linalg.qr(half)[0] * math.sqrt(len(half))
    noise, root, damping, last = np.concatenate([half, -half]), np.eye(axes), 1.0, math.inf

    def at_samples(
        function: Callable[[Array], ArrayLike], name: str, shape: tuple[int, ...]
    ) -> Array:
        values = on_host(as_finite(function(mean + noise @ root.T), name))
        if values.shape != shape:
            raise ValueError(
                f"{name} returned shape {values.shape} for points of shape {noise.shape}, not "
                f"{shape}"
            )
        return values

    for steps in range(1, limit + 1):
        slopes = -at_samples(gradient, "gradient", noise.shape) @ root
        drift, bends = slopes.mean(axis=0), slopes.T @ noise / len(noise)  # by Stein's lemma
        values, vectors = np.linalg.eigh((bends + bends.T) / 2)
        steepest = np.abs(values).max()
        if mean_field:
            values, vectors = bends.diagonal(), np.eye(axes)
        residual = max(np.abs(drift).max(), np.abs(values - 1).max())
        if residual <= tol or steps == limit:
            break
        damping, last = (
            max(damping / 2, 1e-3) if residual > 2 * last else min(1.05 * damping, 1.0),
            residual,
        )
        step = damping / max(steepest, 1.0) / 1.5
        shrunk = 1 - step * values
        mean = mean - step * root @ drift
        root = root @ vectors * (shrunk + np.sqrt(shrunk**2 + 4 * step)) / 2
        if not mean_field:  # the symmetric root, so that the samples do not turn from step to step
            left, sizes, _ = np.linalg.svd(root)
            root = left * sizes @ left.T

    if residual > tol:
        warnings.warn(
            f"not converged: the residual is {residual:.2g}, above tol={tol:g}. Raise max_iter or "
            "tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
    entropy = axes / 2 * math.log(math.tau * math.e) + np.linalg.slogdet(root)[1]
    elbo = float(at_samples(log_density, "log_density", noise.shape[:1]).mean() + entropy)
    return Posterior(mean, root @ root.T, elbo, bool(residual <= tol), steps)
