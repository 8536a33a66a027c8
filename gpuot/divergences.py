"""Other ways to compare two measures.

The phi-divergences take two arrays of one shape, of any mass, and sum over `axis`: by default, all.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.clouds import Metric
from gpuot.api.discrepancy import Discrepancy, Kernel
from gpuot.api.feasibility import check_one_mass
from gpuot.api.graphs import check_components, read_edges
from gpuot.api.grids import Spacing, common_shape, read_lattice
from gpuot.api.inputs import SAME_MASS, as_finite, first, positive
from gpuot.api.placement import Placement, on_host
from gpuot.api.solve import solve_sample
from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.geometry.graphs import factored
from gpuot.solvers.flows.mesh import Mesh

type Axis = int | tuple[int, ...] | None


def _masses(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    p, q = (as_finite(*side).astype(np.float64, copy=False) for side in ((a, "a"), (b, "b")))
    if p.shape != q.shape:
        raise ValueError(f"a has shape {p.shape}, but b has shape {q.shape}")
    for name, side in (("a", p), ("b", q)):
        if (side < 0).any():
            raise ValueError(f"{name} has a negative weight at {name}{first(side < 0)}")
    return p, q


def _summed(terms: Array, axis: Axis, *given: Any) -> Any:
    total, placement = terms.sum(axis=axis), Placement.of(*given)
    return placement.deliver(total, load_backend("numpy")) if total.ndim else float(total)


@np.errstate(all="ignore")
def _kl_terms(p: Array, q: Array) -> Array:
    excess = p - q
    # `log1p` keeps the digits. Where it is clipped, `p` is too small to count.
    logs = np.log1p(np.fmax(excess / q, 2.0**-53 - 1))
    if (logs == np.inf).any():
        logs = np.where(logs == np.inf, np.log(p) - np.log(q), logs)
    return np.maximum(p * logs - excess, 0.0)


def kl(a: ArrayLike, b: ArrayLike, axis: Axis = None) -> Any:
    """`sum(a log(a / b) - a + b)`. It is `inf` if `a` has mass where `b` has none."""
    return _summed(_kl_terms(*_masses(a, b)), axis, a, b)


def total_variation(a: ArrayLike, b: ArrayLike, axis: Axis = None) -> Any:
    """`sum(|a - b|)`, with no 1/2."""
    p, q = _masses(a, b)
    return _summed(np.abs(p - q), axis, a, b)


def hellinger(a: ArrayLike, b: ArrayLike, axis: Axis = None) -> Any:
    """`sum((sqrt(a) - sqrt(b))^2)`, with no 1/2 and no root."""
    p, q = _masses(a, b)
    return _summed(np.square((p - q) / np.maximum(np.sqrt(p) + np.sqrt(q), 1e-300)), axis, a, b)


def jensen_shannon(a: ArrayLike, b: ArrayLike, axis: Axis = None) -> Any:
    """The mean of the KL divergences of `a` and `b` to their mean."""
    p, q = _masses(a, b)
    return _summed((_kl_terms(p, (p + q) / 2) + _kl_terms(q, (p + q) / 2)) / 2, axis, a, b)


@np.errstate(all="ignore")
def chi_squared(a: ArrayLike, b: ArrayLike, axis: Axis = None) -> Any:
    """`sum((a - b)^2 / b)`. It is `inf` if `a` has mass where `b` has none."""
    p, q = _masses(a, b)
    return _summed(np.where(p == q, 0.0, (p - q) * ((p - q) / q)), axis, a, b)


def dudley(
    X_a: ArrayLike,
    X_b: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    metric: Metric = "euclidean",
    *,
    bound: float = 1.0,
    backend: str | None = None,
) -> Any:
    """The flat norm: the most that `a` and `b` differ on a 1-Lipschitz function within `bound`."""
    return solve_sample(
        X_a,
        X_b,
        a,
        b,
        metric,
        unbalanced=positive(bound, "bound"),
        unbalanced_type="TV",
        backend=backend,
    ).value


def mmd(
    X_a: ArrayLike,
    X_b: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    kernel: Kernel = "energy",
    *,
    sigma: float | None = None,
    backend: str | None = None,
) -> Any:
    """MMD squared, for the kernel `-|x - y|` or `exp(-|x - y|^2 / (2 sigma^2))`."""
    return Discrepancy(X_a, X_b, a, b, kernel, sigma, backend).value


def sobolev(
    a: ArrayLike, b: ArrayLike, *, spacing: Spacing | None = None, graph: Any = None
) -> float:
    """The H^-1 norm of `a - b`, squared: the least sum of squared fluxes times squared lengths.

    They are masses on a grid, or on the nodes of a `graph` of edge lengths. It runs on the host.
    """
    p, q = map(on_host, _masses(a, b))
    shape, gains = common_shape(p, q, batch=False), (p - q).ravel()
    if not gains.any():
        return 0.0
    check_one_mass(np.array([p.sum(), q.sum()]), ["a", "b"], 20 * SAME_MASS, "normalize them")
    if graph is None:
        mesh = Mesh(
            read_lattice(shape, 1.0 if spacing is None else spacing, False),
            0,
            load_backend("numpy"),
        )
        return float(mesh.poisson(gains[None].copy())[0] @ gains)
    edges = read_edges(graph)
    if spacing is not None or shape != (edges.size,):
        raise ValueError(
            f"with a graph of shape {graph.shape}, a needs shape ({edges.size},), and spacing has "
            "no meaning"
        )
    check_components(edges, p[None], q[None], 20 * SAME_MASS)
    free = np.delete(np.arange(edges.size), np.unique(edges.components, return_index=True)[1])
    slopes = edges.incidence[:, free]
    return float(
        factored(slopes.T / np.square(edges.positive_lengths) @ slopes).solve(gains[free])
        @ gains[free]
    )
