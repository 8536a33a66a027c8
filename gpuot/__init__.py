"""Computational optimal transport: fast to a checked answer, and never silently wrong."""

from gpuot import divergences, flows, graph, learn, plot
from gpuot.api.barycenters import BarycenterResult, barycenter, barycenter_grid
from gpuot.api.dynamic import DynamicResult, solve_dynamic
from gpuot.api.free_support import barycenter_sample
from gpuot.api.gaussians import Gaussian, GaussianResult, barycenter_gaussian, solve_gaussian
from gpuot.api.graphs import barycenter_graph, solve_graph
from gpuot.api.gromov import solve_gromov, solve_gromov_sample
from gpuot.api.lowrank import solve_low_rank
from gpuot.api.options import Options
from gpuot.api.pairwise import PairwiseResult, pairwise_grid, pairwise_sample
from gpuot.api.propagation import PropagationResult, propagate
from gpuot.api.result import Result
from gpuot.api.solve import solve, solve_assignment, solve_grid, solve_sample
from gpuot.api.sorting import equalize_histogram, match_histogram, sliced_wasserstein
from gpuot.api.storage import SavedResult, load
from gpuot.api.transforms import c_transform, c_transform_grid, c_transform_sample
from gpuot.backends.protocol import BackendError
from gpuot.solvers.driver import ConvergenceWarning, Step
from gpuot.solvers.entropic.marginals import Marginal

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "BarycenterResult",
    "ConvergenceWarning",
    "DynamicResult",
    "Gaussian",
    "GaussianResult",
    "Marginal",
    "Options",
    "PairwiseResult",
    "PropagationResult",
    "Result",
    "SavedResult",
    "Step",
    "barycenter",
    "barycenter_gaussian",
    "barycenter_graph",
    "barycenter_grid",
    "barycenter_sample",
    "c_transform",
    "c_transform_grid",
    "c_transform_sample",
    "divergences",
    "equalize_histogram",
    "flows",
    "graph",
    "learn",
    "load",
    "match_histogram",
    "pairwise_grid",
    "pairwise_sample",
    "plot",
    "propagate",
    "sliced_wasserstein",
    "solve",
    "solve_assignment",
    "solve_dynamic",
    "solve_gaussian",
    "solve_graph",
    "solve_grid",
    "solve_gromov",
    "solve_gromov_sample",
    "solve_low_rank",
    "solve_sample",
]
