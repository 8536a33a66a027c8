"""Run by `test_distributed` on several ranks. Each rank checks itself against the serial answer."""

import os

import numpy as np
import pytest
from mpi4py import MPI

import gpuot
from gpuot import distributed

comm, rng = MPI.COMM_WORLD, np.random.default_rng(0)
x, y, a = rng.random((900, 3)), rng.random((700, 3)) ** 2, rng.dirichlet(np.ones(900))
cuts = [0, 250, 900] if comm.size == 2 else [0, 0, 600, 900]
own = slice(*cuts[comm.rank : comm.rank + 2])

for options in [
    {"reg": 2e-3},
    {"reg": 1e-2, "unbalanced": 0.5},
    {"reg": "auto", "metric": "cityblock"},
    {"reg": 2e-5, "tol": 1e-4},
    {"reg": 1e-2, "mass": 0.7},
]:
    serial, r = (
        gpuot.solve_sample(x, y, a, **options),
        distributed.solve_sample(x[own], y, a[own], **options),
    )
    assert r.converged
    assert r.value == pytest.approx(serial.value, rel=1e-6)
    np.testing.assert_allclose(r.map(), serial.map()[own], atol=2e-3)
assert distributed.solve_sample(x[own], y, reg=0.1).value == pytest.approx(
    gpuot.solve_sample(x, y, reg=0.1).value
)

images = rng.random((5, 6, 6))
np.testing.assert_allclose(
    distributed.pairwise_grid(images, normalize=True).value,
    gpuot.pairwise_grid(images, normalize=True).value,
)
assert distributed.spread(lambda k: (k, os.getpid()), range(7))[5][0] == 5
assert len(set(distributed.spread(lambda _: os.getpid(), range(7)))) == comm.size

last = comm.rank == comm.size - 1
with pytest.raises(ValueError, match=f"on rank {comm.size - 1}: X_a must be finite"):
    distributed.solve_sample(x[own] * (np.nan if last else 1), y)
with pytest.raises(ValueError, match="the same on every rank"):
    distributed.solve_sample(x[own], y + last)
with pytest.raises(RuntimeError, match="ZeroDivisionError"):
    distributed.solve_sample(
        x[own], y, reg=1e-3, progress=lambda step: 1 / (step.iteration != 2 or not last)
    )
with pytest.raises(RuntimeError, match="ZeroDivisionError"):
    distributed.spread(lambda k: 1 / (k - 1), range(4))
print("done")
