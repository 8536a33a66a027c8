"""A short way in for a small exact problem in plain arrays, where checks would be most of the time.

Anything unusual is left to the full checks, which know what to say about it.
"""

import functools
from typing import Any

import numpy as np

from gpuot.api.options import read_options
from gpuot.api.result import Context, Result
from gpuot.api.space import Space
from gpuot.backends.costs import Array, Dense
from gpuot.geometry.dense import DenseGeometry
from gpuot.jit import kernel
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import Exact
from gpuot.solvers.exact.problem import Problem
from gpuot.solvers.exact.solve import solve_exact

MOST_ENTRIES = 300**2
EXACT = Exact()


@functools.cache
def _context() -> Context:
    return Context(read_options({}), 1e-6, False, None, 0.0, Space(), None)


def _is_plain(array: Any, shape: tuple[int, ...]) -> bool:
    return type(array) is np.ndarray and array.shape == shape and array.dtype == np.float64


def solve_quickly(M: Any, a: Any, b: Any, *, whole: bool = False) -> Result | None:
    """With default options. With `whole`, missing weights are one each."""
    if getattr(M, "ndim", 0) != 2 or not _is_plain(M, M.shape) or not 0 < M.size <= MOST_ENTRIES:
        return None
    weights = np.empty((1, len(M))), np.empty((1, M.shape[1]))
    for given, own in zip((a, b), weights, strict=True):
        if given is not None and not _is_plain(given, own.shape[1:]):
            return None
        own[0] = (1.0 if whole else 1 / own.size) if given is None else given
    table, context = M[None].copy(), _context()
    if not _are_sound(table, *weights):
        return None
    backend, monitor = context.settings.backend, Monitor(context.settings.max_iter)
    problem = Problem(DenseGeometry(Dense(table), backend), *weights, EXACT, EXACT)
    with backend.running():
        return Result(solve_exact(problem, None, context.tol, monitor, None), monitor, context)


@kernel
def _are_sound(table: Array, a: Array, b: Array) -> bool:
    sound, mass_a, mass_b = True, 0.0, 0.0
    for row in range(table.shape[1]):
        sound, mass_a = sound & (a[0, row] >= 0), mass_a + a[0, row]
        for column in range(table.shape[2]):
            sound &= abs(table[0, row, column]) < 1e100
    for column in range(table.shape[2]):
        sound, mass_b = sound & (b[0, column] >= 0), mass_b + b[0, column]
    return sound and abs(mass_a - mass_b) < 2e-15 * mass_a
