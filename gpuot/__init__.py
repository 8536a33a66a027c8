"""Computational optimal transport: fast to a checked answer, and never silently wrong."""

from gpuot import plot
from gpuot.api.barycenters import BarycenterResult, barycenter, barycenter_grid
from gpuot.api.options import Options
from gpuot.api.result import Result
from gpuot.api.solve import solve, solve_grid, solve_sample
from gpuot.backends.protocol import BackendError
from gpuot.solvers.driver import ConvergenceWarning, Step
from gpuot.solvers.entropic.marginals import Marginal

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "BarycenterResult",
    "ConvergenceWarning",
    "Marginal",
    "Options",
    "Result",
    "Step",
    "barycenter",
    "barycenter_grid",
    "plot",
    "solve",
    "solve_grid",
    "solve_sample",
]
