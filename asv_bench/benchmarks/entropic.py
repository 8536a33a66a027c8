"""Time, peak memory and achieved error of entropic solves."""

import numpy as np

import gpuot
from gpuot import BackendError
from gpuot.backends import load_backend

from .clouds import Work, pixels
from .images import GridWork, waves
from .workloads import WORKLOADS


def _require(backend):
    try:
        load_backend(backend)
    except BackendError as error:
        raise NotImplementedError(error) from None


class _Solve:
    timeout = 600

    def time_solve(self, *_):
        self.work.solve(backend=self.backend)

    def peakmem_solve(self, *_):
        self.work.solve(backend=self.backend)

    def track_error(self, *_):
        return self.work.error(*self.work.answer(self.work.solve(backend=self.backend)))

    track_error.unit = "relative L1"

    def track_iterations(self, *_):
        return self.work.solve(backend=self.backend).n_iter

    track_iterations.unit = "iterations"


class BySize(_Solve):
    """Pixels of two photos at reg 1e-3."""

    params = (("numba", "numpy", "cupy"), (100, 1000, 8000, 50_000))
    param_names = ("backend", "points")

    def setup(self, backend, points):
        _require(backend)
        if backend == "numpy" and points > 1000:
            raise NotImplementedError("too slow on the reference backend")
        self.work, self.backend = (
            Work(1e-3, 1e-3, *pixels(np.random.default_rng(0), points)),
            backend,
        )


class ByGrid(_Solve):
    """Smooth images and a volume, with a blur that is a fixed share of the side."""

    params = (
        ("numba", "numpy", "cupy"),
        ("64x64", "256x256", "512x512", "1024x1024", "2048x2048", "128x128x128"),
    )
    param_names = ("backend", "shape")

    def setup(self, backend, shape):
        _require(backend)
        sides = tuple(map(int, shape.split("x")))
        if backend == "numpy" and np.prod(sides) > 256**2:
            raise NotImplementedError("too slow on the reference backend")
        self.work, self.backend = GridWork(sides[0] ** 2 / 2048, 1e-6, *waves(sides)), backend


class ByConvolution:
    """The Euclidean distance at 256 x 256, where the FFT is accurate, beside the same as points."""

    params, param_names, timeout = ["fft", "points"], ("path",), 600

    def time_solve(self, path):
        a, b = waves((256, 256))
        if path == "fft":
            gpuot.solve_grid(a, b, "euclidean", 32.0, tol=1e-3, method="fft")
        else:
            x = np.indices(a.shape).reshape(2, -1).T
            gpuot.solve_sample(x, x, a.ravel(), b.ravel(), "euclidean", 32.0, tol=1e-3)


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
