"""Computational optimal transport: fast to a checked answer, and never silently wrong."""

from gpuot import plot
from gpuot.api.barycenters import BarycenterResult, barycenter, barycenter_grid
from gpuot.api.gaussians import Gaussian, GaussianResult, barycenter_gaussian, solve_gaussian
from gpuot.api.options import Options
from gpuot.api.pairwise import PairwiseResult, pairwise_grid, pairwise_sample
from gpuot.api.result import Result
from gpuot.api.solve import solve, solve_assignment, solve_grid, solve_sample
from gpuot.api.sorting import equalize_histogram, match_histogram, sliced_wasserstein
from gpuot.api.transforms import c_transform, c_transform_grid, c_transform_sample
from gpuot.backends.protocol import BackendError
from gpuot.solvers.driver import ConvergenceWarning, Step
from gpuot.solvers.entropic.marginals import Marginal

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "BarycenterResult",
    "ConvergenceWarning",
    "Gaussian",
    "GaussianResult",
    "Marginal",
    "Options",
    "PairwiseResult",
    "Result",
    "Step",
    "barycenter",
    "barycenter_gaussian",
    "barycenter_grid",
    "c_transform",
    "c_transform_grid",
    "c_transform_sample",
    "equalize_histogram",
    "match_histogram",
    "pairwise_grid",
    "pairwise_sample",
    "plot",
    "sliced_wasserstein",
    "solve",
    "solve_assignment",
    "solve_gaussian",
    "solve_grid",
    "solve_sample",
]
