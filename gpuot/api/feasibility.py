"""Checks that a problem has a plan at all: masses that agree, and enough allowed pairs."""

import numpy as np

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


def check_feasible(
    geometry: Geometry, marginals: tuple[Marginal, Marginal], a: Array, b: Array
) -> None:
    """For a cost with forbidden pairs."""
    to_host, shared = geometry.backend.to_host, geometry.shape[0] == 1
    pairs = _allowed_pairs(geometry) if shared else None
    for index, weights in enumerate(zip(to_host(a), to_host(b), strict=True)):
        allowed = pairs if shared else _allowed_pairs(geometry.problem(index))
        if (cause := _obstacle(allowed, marginals, *weights)) is not None:
            which = f"problem {index}" if len(a) > 1 else "the problem"
            raise ValueError(
                f"{which} is infeasible: with the pairs that the cost forbids, {cause}"
            )


def _allowed_pairs(geometry: Geometry):
    from scipy import sparse

    to_host, (_, n, m) = geometry.backend.to_host, geometry.shape
    rows, parts = [], [sparse.csr_array((0, m), dtype=bool)]
    for block in geometry.blocks(np.arange(n)):
        allowed = to_host(block.costs[0] < np.inf)
        starts = np.append(0, np.cumsum(allowed.sum(axis=1)))
        listed = np.arange(m, dtype=np.int32) if block.columns is None else to_host(block.columns)
        columns = np.broadcast_to(listed, allowed.shape)[allowed]
        parts.append(
            sparse.csr_array((np.ones(len(columns), bool), columns, starts), (len(allowed), m))
        )
        rows.append(block.rows)
    rows.append(np.setdiff1d(np.arange(n), np.concatenate([np.empty(0, int), *rows])))
    parts.append(sparse.csr_array((len(rows[-1]), m), dtype=bool))
    return sparse.vstack(parts, format="csr")[np.argsort(np.concatenate(rows))]


def _obstacle(allowed, marginals: tuple[Marginal, Marginal], a: Array, b: Array) -> str | None:
    source, target = marginals
    reach_a, reach_b = allowed @ b, allowed.T @ a
    for name, marginal, weights, reach in [("a", source, a, reach_a), ("b", target, b, reach_b)]:
        stranded = (weights > 0) & (reach == 0)
        if isinstance(marginal, Exact) and stranded.any():
            return f"{name}[{stranded.argmax()}] has no partner with any mass"
    if isinstance(target, Partial):
        needed = target.mass
    elif isinstance(source, Exact) and isinstance(target, Exact):
        needed = a.sum()
    else:
        return None
    # By Hall's theorem only a wholly forbidden block can stop the flow, and none is big enough here.
    if min(reach_a[a > 0].min() + reach_b[b > 0].min(), a.sum(), b.sum()) >= needed * (1 - 1e-12):
        return None
    moved = _most_flow(allowed, a / needed, b / needed)
    return None if moved >= 1 else f"only {moved * needed:.6g} of the mass {needed:.6g} can move"


def _most_flow(allowed, supply: Array, demand: Array) -> float:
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
