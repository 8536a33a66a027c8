"""Flows on grids and graphs, beside the baselines that their targets are stated in."""

import time

import numpy as np
from scipy import fft, sparse

import gpuot
from gpuot.backends import load_backend
from gpuot.geometry.grids.lattice import Lattice
from gpuot.solvers.flows.mesh import Mesh

from .images import dotmark
from .textbook import douglas_rachford


def _images(kind, side):
    try:
        return dotmark(kind, side, 2, np.random.default_rng(3))
    except FileNotFoundError as error:
        raise NotImplementedError(error) from None


def _best(call, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


class Dynamic:
    """Benamou-Brenier with 32 steps."""

    params, param_names, timeout = (["ClassicImages", "Shapes"], [128, 512]), ("kind", "side"), 900

    def setup(self, kind, side):
        self.a, self.b = _images(kind, side)

    def time_solve(self, *_):
        gpuot.solve_dynamic(self.a, self.b)

    def peakmem_solve(self, *_):
        gpuot.solve_dynamic(self.a, self.b)


class DynamicLead:
    """At 128 x 128 x 32, to 1% of the exact value, over the textbook method at its best step."""

    params, param_names, timeout = ["ClassicImages", "Shapes"], ("kind",), 1800

    def setup(self, kind):
        self.a, self.b = _images(kind, 128)

    def track_lead(self, _):
        a, b = self.a, self.b
        exact, textbook = gpuot.solve_grid(a, b).value, 120.0
        assert abs(gpuot.solve_dynamic(a, b).value / exact - 1) < 0.01
        for step in (1.0, 0.1, 10.0):
            start, settled = time.perf_counter(), 0
            for value in douglas_rachford(a, b, 32, step):
                settled = settled + 1 if abs(value / exact - 1) < 0.01 else 0
                if settled == 5 or time.perf_counter() - start > textbook:
                    break
            textbook = min(textbook, time.perf_counter() - start)
        return textbook / _best(lambda: gpuot.solve_dynamic(a, b))

    track_lead.unit = "times"


def track_staggered_bandwidth():
    """The bytes that the two kernels must read and write, as a share of a copy's speed."""
    backend, lattice = load_backend("numba"), Lattice((512, 512), (1.0, 1.0), (False, False))
    masses = np.random.default_rng(0).random((33, lattice.size))
    state = Mesh(lattice, 32, backend).state(masses[1:], masses, masses[0] + 9, np.float32)
    potential, copy = masses[1:].astype(np.float32), state.slopes.copy()
    held = state.slopes.nbytes + state.rises.nbytes + state.pressure.nbytes
    seconds = _best(lambda: (backend.relax(state, potential, 1.0), backend.diverge(state)), 5)
    copying = _best(lambda: np.copyto(copy, state.slopes), 5)
    return (3 * held + 2 * potential.nbytes) / seconds / (2 * copy.nbytes / copying)


track_staggered_bandwidth.unit = "of copy bandwidth"


class Beckmann:
    """W1 at 512 x 512 to a gap of 1e-3."""

    params, param_names = ["ClassicImages", "Shapes"], ("kind",)

    def setup(self, kind):
        self.a, self.b = _images(kind, 512)

    def track_poisson_solves(self, _):
        ours = _best(lambda: gpuot.solve_grid(self.a, self.b, "euclidean"))
        return ours / _best(lambda: fft.idctn(fft.dctn(self.a) * self.b), 20)

    track_poisson_solves.unit = "SciPy DCT Poisson solves"


class Graph:
    """A square lattice of random lengths, with mass at every node."""

    params, param_names, timeout = [10_000, 100_000, 1_000_000], ("edges",), 1800

    def setup(self, edges):
        rng, side = np.random.default_rng(0), round((edges / 2) ** 0.5)
        path = sparse.eye_array(side, k=1)
        self.graph = sparse.kronsum(path, path, "csr")
        self.graph.data = 0.5 + rng.random(self.graph.nnz)
        self.a, self.b = rng.dirichlet(np.ones(side**2), 2)

    def time_solve(self, _):
        gpuot.solve_graph(self.graph, self.a, self.b)

    def peakmem_solve(self, _):
        gpuot.solve_graph(self.graph, self.a, self.b)
