"""`propagate`."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.diagnosis import Diagnosed, warned
from gpuot.api.feasibility import check_one_mass
from gpuot.api.graphs import read_edges
from gpuot.api.grids import Grid, read_lattice, read_stack
from gpuot.api.inputs import count, positive
from gpuot.api.matrices import read_matrix
from gpuot.api.options import Options, Settings, read_options, refuse
from gpuot.api.placement import on_host
from gpuot.api.posing import Reg
from gpuot.api.progress import reporting
from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.geometry.scale import automatic_reg
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic import propagation

DEFAULT_TOL = 1e-4


class PropagationResult(Diagnosed):
    """`marginal_error` is that of the worst end of any edge's plan.

    Attributes:
        histograms: One for each node, with the known ones as they were given.
    """

    histograms: Array

    def __repr__(self) -> str:
        return self._described(f"histograms of shape {tuple(self.histograms.shape)}")


def propagate(
    graph: Any,
    known: Mapping[int, ArrayLike],
    M: Any = None,
    reg: Reg = "auto",
    **options: Unpack[Options],
) -> PropagationResult:
    """Fill in histograms at a graph's other nodes, at the least entropic cost along its edges.

    Each edge counts by the inverse of its length. So along a path, the histograms move evenly.

    Args:
        graph: A SciPy sparse matrix of edge lengths, as for `solve_graph`.
        known: Some nodes' histograms, all of one shape and one mass.
        M: The finite, symmetric cost between bins. By default they are the cells of a grid, at the
            squared Euclidean cost.
        reg: The weight of each plan's entropy, in cost units, or `"auto"`.
        **options: `tol`, `backend`, `max_iter` and `progress`.
    """
    if not isinstance(known, Mapping) or not known:
        raise TypeError("known must be a dict from nodes to their histograms, not empty")
    settings = read_options(options, list(known.values()), methods=("sinkhorn",))
    refuse(options, "propagate", "unbalanced", "mass", "marginals", "potentials_init")
    with settings.backend.running():
        edges, nodes = (
            read_edges(graph),
            np.array([count(node, "a node of known", 0) for node in known]),
        )
        if nodes.max() >= edges.size:
            raise ValueError(f"known has node {nodes.max()}, but graph has shape {graph.shape}")
        if (lost := ~np.isin(edges.components, edges.components[nodes])).any():
            raise ValueError(
                f"the problem is infeasible: node {lost.argmax()} has no path to a known one"
            )
        shape, weights = read_stack(list(known.values()), "known", normalize=False)
        given = on_host(weights.array)
        masses, bins = given.sum(axis=1), given.shape[1]
        check_one_mass(
            masses, [f"known[{node}]" for node in known], weights.rounding, "normalize them"
        )
        if M is None:
            grid = Grid.read(read_lattice(shape, 1.0, False), "sqeuclidean", settings).geometry
            cost: Geometry = grid
            automatic: float | None = 2 * grid.step_cost
        else:
            cost, automatic = _symmetric(M, bins, settings), None
        if isinstance(reg, str) and reg == "auto":
            reg = automatic or automatic_reg(cost, *[settings.backend.asarray(given)] * 2)
        eps, tol, error = positive(reg, "reg"), settings.tol or DEFAULT_TOL, 0.0
        histograms = np.zeros((edges.size, bins))
        histograms[nodes] = given / masses[:, None]
        with reporting(settings.progress, eps, tol) as report:
            monitor = Monitor(settings.max_iter, report)
            if len(nodes) < edges.size:
                is_known = np.isin(np.arange(edges.size), nodes)
                error = propagation.propagate(edges, cost, histograms, is_known, eps, tol, monitor)
        histograms *= masses[0] / histograms.sum(axis=1, keepdims=True)
        histograms[nodes] = given
        result = PropagationResult(settings, monitor, "sinkhorn", eps, tol, error)
        result.histograms = settings.placement.deliver(
            histograms.reshape(-1, *shape), settings.backend
        )
        result._check_marginals(0.0)
    return warned(result)


def _symmetric(M: Any, bins: int, settings: Settings) -> Geometry:
    cost = read_matrix(M, settings.backend)
    if cost.geometry.shape != (1, bins, bins):
        raise ValueError(
            f"M has shape {cost.geometry.shape[cost.batch is None :]}, but the histograms have "
            f"{bins} bins"
        )
    (table,) = cost.geometry.tables()
    if cost.forbids or np.abs(table - table.T).max() > 1e-6 * np.abs(table).max():
        raise ValueError("M must be finite and symmetric")
    return cost.geometry
