"""Checks that a problem has a plan at all: masses that agree, and enough allowed pairs."""

from typing import Any

import numpy as np

from gpuot.api.placement import on_host
from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.solvers.entropic.marginals import Exact, Marginal, Partial

FLOW_UNITS = 2**30  # SciPy's maximum flow counts in 32 bits


def settle_masses(
    marginals: tuple[Marginal, Marginal], a: Array, b: Array, rounding: float
) -> tuple[tuple[Marginal, Marginal], Array | None]:
    """The marginals, and what to scale `b` by so that totals that differ by rounding are equal."""
    source, target = marginals
    mass_a, mass_b = a.sum(axis=1), b.sum(axis=1)
    if isinstance(target, Partial):
        most = float(np.minimum(mass_a, mass_b).min())
        if target.mass > most * (1 + rounding):
            raise ValueError(f"mass={target.mass:g} is infeasible: a or b holds only {most:.9g}")
        return (source, Partial(min(target.mass, most))), None
    if not isinstance(source, Exact) or not isinstance(target, Exact):
        return marginals, None
    if (mass_a == mass_b).all():
        return marginals, None
    ratio = mass_a / mass_b
    unequal = ~(np.abs(ratio - 1) <= rounding)
    if unequal.any():
        at = int(unequal.argmax())
        raise ValueError(
            f"a has mass {float(mass_a[at]):.9g} and b has mass {float(mass_b[at]):.9g}"
            f"{f' in problem {at}' if len(a) > 1 else ''}: normalize them, "
            "or set unbalanced (to create and destroy mass) or mass (to move only a part)"
        )
    return marginals, ratio


def check_one_mass(
    masses: Array,
    names: list[str],
    rounding: float,
    remedy: str = "normalize them, or set unbalanced",
) -> None:
    """Refuse several measures, unless their totals differ only by rounding."""
    unequal = ~(np.abs(masses / masses[0] - 1) <= rounding)
    if unequal.any():
        at = int(unequal.argmax())
        raise ValueError(
            f"{names[0]} has mass {masses[0]:.9g} and {names[at]} has mass {masses[at]:.9g}: "
            f"{remedy}"
        )


def check_feasible(
    geometry: Geometry, marginals: tuple[Marginal, Marginal], a: Array, b: Array
) -> None:
    """For a cost with forbidden pairs."""
    for index, weights in enumerate(zip(on_host(a), on_host(b), strict=True)):
        if (cause := _obstacle(geometry.problem(index), marginals, *weights)) is not None:
            which = f"problem {index}" if len(a) > 1 else "the problem"
            raise ValueError(f"{which} is infeasible: with the pairs that are forbidden, {cause}")


def _obstacle(
    geometry: Geometry, marginals: tuple[Marginal, Marginal], a: Array, b: Array
) -> str | None:
    source, target = marginals
    reach_a, reach_b = reach(geometry, b), reach(geometry.T, a)
    for name, marginal, weights, reached in [("a", source, a, reach_a), ("b", target, b, reach_b)]:
        stranded = (weights > 0) & (reached == 0)
        if isinstance(marginal, Exact) and stranded.any():
            return f"{name}[{stranded.argmax()}] has no partner with any mass"
    if isinstance(target, Partial):
        needed = target.mass
    elif isinstance(source, Exact) and isinstance(target, Exact):
        needed = a.sum()
    else:
        return None
    # By Hall's theorem only a wholly forbidden block can stop the flow, and none is that big.
    if reach_a[a > 0].min() + reach_b[b > 0].min() >= needed:
        return None
    moved = _most_flow(_allowed_pairs(geometry), a / needed, b / needed)
    return None if moved >= 1 else f"only {moved * needed:.6g} of the mass {needed:.6g} can move"


def reach(geometry: Geometry, weights: Array) -> Array:
    """The mass that each row may send to: at an `eps` above all costs, the kernel is 0 or 1."""
    backend, eps = geometry.backend, 1e200
    softmin = geometry.softmin(backend.asarray(eps * np.log(weights)[None]), eps)
    return np.exp(backend.to_host(softmin)[0] / -eps)


def _allowed_pairs(geometry: Geometry) -> Any:
    from scipy import sparse

    to_host, (_, n, m) = geometry.backend.to_host, geometry.shape
    rows, columns = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    for block in geometry.blocks(np.arange(n)):
        lines, slots = np.nonzero(to_host(block.costs[0] < np.inf))
        found = slots if block.columns is None else to_host(block.columns)[lines, slots]
        rows.append(block.rows[lines].astype(np.int32))
        columns.append(found.astype(np.int32))
    pairs = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape=(n, m))


def _most_flow(allowed: Any, supply: Array, demand: Array) -> float:
    """The maximum flow up to one, rounded up so that a feasible problem is never refused."""
    from scipy import sparse
    from scipy.sparse.csgraph import maximum_flow

    n, m = allowed.shape
    supply, demand = (np.ceil(np.minimum(w * (1 + 1e-7), 1) * FLOW_UNITS) for w in (supply, demand))
    # Nodes: the rows, the columns, a hub that caps the total, the source and the sink.
    hub, sink = n + m, n + m + 2
    lengths = np.concatenate([np.diff(allowed.indptr), np.ones(m, int), [n, 1, 0]])
    heads = np.concatenate(
        [allowed.indices + n, np.full(m, sink), np.arange(n), [hub]], dtype=np.int32
    )
    capacities = np.full(len(heads), FLOW_UNITS, np.int32)
    capacities[allowed.nnz : -1] = np.concatenate([demand, supply])
    starts = np.append(0, np.cumsum(lengths)).astype(np.int32)
    network = sparse.csr_array((capacities, heads, starts), shape=(sink + 1, sink + 1))
    return float(maximum_flow(network, hub + 1, sink).flow_value) / FLOW_UNITS
