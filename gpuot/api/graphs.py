"""`solve_graph` and `barycenter_graph`."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.barycenters import (
    BarycenterResult,
    barycenter_options,
    read_shares,
    solve_barycenter,
)
from gpuot.api.diagnosis import warned
from gpuot.api.entropic import is_exact
from gpuot.api.inputs import as_numbers, as_weights, checked_weights, positive, stacked
from gpuot.api.matrices import Given, check_costs
from gpuot.api.memory import require
from gpuot.api.options import METHODS, Options, Settings, read_options
from gpuot.api.placement import on_device, on_host
from gpuot.api.posing import Call, Reg
from gpuot.api.result import Result
from gpuot.api.solve import route
from gpuot.api.space import Space
from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Geometry, evenly
from gpuot.geometry.dense import DenseGeometry
from gpuot.geometry.graphs import Edges, Heat, HeatGeometry, NodeGeometry

AUTO_SHARE = 0.05  # of the mean squared distance


def read_edges(graph: Any, name: str = "graph") -> Edges:
    """A stored entry is an edge, in both directions. Of two lengths, the shorter counts."""
    if not hasattr(graph, "tocoo"):
        raise TypeError(
            f"{name} must be a SciPy sparse matrix of edge lengths, not {type(graph).__name__}"
        )
    if graph.ndim != 2 or graph.shape[0] != graph.shape[1] or not graph.shape[0]:
        raise ValueError(f"{name} has shape {graph.shape}, but it needs (n, n), not empty")
    pairs, size = (
        (graph.get() if on_device(getattr(graph, "data", None)) else graph).tocsr().tocoo(),
        graph.shape[0],
    )
    lengths = as_numbers(pairs.data, name).astype(np.float64)
    check_costs(lengths, f"{name}.data")
    if (lengths < 0).any():
        at = lengths.argmin()
        raise ValueError(
            f"{name}[{pairs.row[at]}, {pairs.col[at]}] is a negative length: {lengths[at]:g}"
        )
    kept = (lengths < np.inf) & (pairs.row != pairs.col)
    rows, columns, lengths = pairs.row[kept].astype(np.int64), pairs.col[kept], lengths[kept]
    keys, places = np.unique(
        np.minimum(rows, columns) * size + np.maximum(rows, columns), return_inverse=True
    )
    shortest = np.full(len(keys), np.inf)
    np.minimum.at(shortest, places, lengths)
    return Edges(size, keys // size, keys % size, shortest)


def check_components(edges: Edges, a: Array, b: Array, tol: float) -> None:
    """Refuse (problems, nodes) weights whose mass would have to leave a component."""
    parts = edges.components
    for source, target in zip(*np.broadcast_arrays(on_host(a), on_host(b)), strict=True):
        held, wanted = (
            np.bincount(parts, source),
            np.bincount(parts, target) * (source.sum() / target.sum()),
        )
        if np.abs(held - wanted).sum() > tol * held.sum():
            part = np.abs(held - wanted).argmax()
            raise ValueError(
                f"the problem is infeasible: in the component of node {(parts == part).argmax()}, "
                f"one side has mass {held[part]:.9g} and the other {wanted[part]:.9g}"
            )


@dataclass(frozen=True)
class Nodes(Space):
    """The nodes of a graph, on both sides."""

    geometry: Geometry

    @property
    def is_metric(self) -> bool:
        return not isinstance(self.geometry, HeatGeometry)

    def within(self) -> tuple[Geometry, Geometry]:
        return self.geometry, self.geometry


def _cost(edges: Edges, reg: Reg, settings: Settings) -> tuple[Given, Reg]:
    backend, size = settings.backend, edges.size
    if settings.method == "heat":
        if is_exact(reg):
            raise ValueError("method='heat' needs reg: set it to a positive number or 'auto'")
        if isinstance(reg, str) and reg == "auto":
            squares = np.square(edges.distances(evenly(size, 8)))
            reg = AUTO_SHARE * float(squares[squares < np.inf].mean()) or 1.0
        return Given(
            HeatGeometry.of(Heat(edges, positive(reg, "reg")), size, backend), None, True, False
        ), reg
    return Given(table_of(edges, backend), None, True, bool(edges.components.any())), reg


def table_of(edges: Edges, backend: Backend) -> DenseGeometry:
    """The distances between all the nodes, if they fit."""
    size, way_out = (
        edges.size,
        "solve_graph needs none with method='heat', or with no reg and exact marginals",
    )
    require(
        8 * size**2, f"the table of distances between {size} nodes", way_out, backend, share=0.5
    )
    return NodeGeometry.of(edges.distances, size, backend).tabulated()


def solve_graph(
    graph: Any,
    a: ArrayLike | None,
    b: ArrayLike | None,
    reg: Reg = None,
    *,
    debias: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Transport masses between the nodes of a graph, at the length of the shortest path.

    With no `reg` and exact marginals it is a flow on the edges, and needs no distances.

    Args:
        graph: A SciPy sparse matrix of edge lengths. An entry is an edge both ways, even a zero.
        a: The source's mass at each node, (n,) or (B, n).
        b: The target's.
        reg: The weight of `KL(P | a x b)`, in cost units, or `"auto"`. None is exact.
        debias: Make `value` the Sinkhorn divergence.
        **options: See `Options`. `method="heat"` makes the cost about the squared distance.
    """
    settings = read_options(options, a, b, methods=(*METHODS, "heat"))
    with settings.backend.running():
        edges = read_edges(graph)
        described = f"graph has shape {graph.shape}"
        weights = (
            as_weights(a, "a", edges.size, described),
            as_weights(b, "b", edges.size, described),
        )
        if is_exact(reg) and settings.method is None and settings.balanced:
            from gpuot.api.flows import solve_on_edges  # it imports Numba

            paths = NodeGeometry.of(edges.distances, edges.size, settings.backend)
            result = solve_on_edges(
                Call(Given(paths, None, True, False), weights, Nodes(paths), settings), edges
            )
        else:
            cost, reg = _cost(edges, reg, settings)
            if (
                settings.method == "heat"
                and settings.balanced
                and weights[0].batch in (None, weights[1].batch)
            ):
                check_components(
                    edges,
                    weights[0].repeated(weights[0].batch or 1),
                    weights[1].repeated(weights[1].batch or 1),
                    settings.tol or 1e-6,
                )
            result = route(Call(cost, weights, Nodes(cost.geometry), settings), reg, debias=debias)
    return warned(result)


def barycenter_graph(
    graph: Any,
    histograms: Any,
    weights: ArrayLike | None = None,
    reg: Reg = "auto",
    **options: Unpack[Options],
) -> BarycenterResult:
    """The histogram on a graph's nodes that is nearest, on average, to several.

    The cost is that of `solve_graph` with `method="heat"`, unless `method="sinkhorn"` asks for the
    length of the shortest path. The other arguments are those of `barycenter`.
    """
    settings = barycenter_options(options, histograms, methods=("heat", "sinkhorn"))
    settings = replace(settings, method=settings.method or "heat")
    with settings.backend.running():
        edges, given = read_edges(graph), stacked(histograms, "histograms")
        if given.shape[1:] != (edges.size,) or not given.size:
            raise ValueError(
                f"histograms has shape {given.shape}, but it needs one in each row: (K, "
                f"{edges.size})"
            )
        inputs = checked_weights(given, given, "histograms", 1)
        if settings.balanced:
            check_components(edges, inputs.array[:1], inputs.array, settings.tol or 1e-6)
        cost, reg = _cost(edges, reg, settings)
        shares = read_shares(weights, len(given), "histograms")
        result = solve_barycenter(
            cost, inputs, "histograms", shares, Nodes(cost.geometry), reg, settings, None
        )
    return warned(result)
