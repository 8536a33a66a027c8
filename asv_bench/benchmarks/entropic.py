"""Time, peak memory and achieved error of entropic solves."""

import numpy as np

from gpuot import BackendError
from gpuot.backends import load_backend

from .workloads import WORKLOADS, Work, pixels


class _Solve:
    timeout = 600

    def time_solve(self, *_):
        self.work.solve(backend=self.backend)

    def peakmem_solve(self, *_):
        self.work.solve(backend=self.backend)

    def track_error(self, *_):
        return self.work.error(*self.work.solve(backend=self.backend).potentials)

    track_error.unit = "relative L1"

    def track_iterations(self, *_):
        return self.work.solve(backend=self.backend).n_iter

    track_iterations.unit = "iterations"


class BySize(_Solve):
    """Pixels of two photos at reg 1e-3."""

    params = (("numba", "numpy", "cupy"), (100, 1000, 8000, 50_000))
    param_names = ("backend", "points")

    def setup(self, backend, points):
        try:
            load_backend(backend)
        except BackendError as error:
            raise NotImplementedError(error) from None
        if backend == "numpy" and points > 1000:
            raise NotImplementedError("too slow on the reference backend")
        self.work, self.backend = (
            Work(1e-3, 1e-3, *pixels(np.random.default_rng(0), points)),
            backend,
        )


class ByWorkload(_Solve):
    """The rows of the race against the peers."""

    params, param_names, backend = list(WORKLOADS), ("workload",), "numba"

    def setup(self, name):
        try:
            self.work = WORKLOADS[name][2](np.random.default_rng(0))
        except FileNotFoundError as error:
            raise NotImplementedError(error) from None


class ByReg(_Solve):
    """2,000 points in a square, down to a cost of a million times reg."""

    params, param_names, backend = [1e-2, 1e-4, 2e-6], ("reg",), "numba"

    def setup(self, reg):
        self.work = Work(reg, 1e-6, *np.random.default_rng(0).random((2, 2000, 2)))
