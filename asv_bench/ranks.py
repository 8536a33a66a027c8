"""Times one solve over the ranks: `NUMBA_NUM_THREADS=1 mpiexec -n 2 python ranks.py POINTS`."""

import sys
import time

import numpy as np
from benchmarks.scale import cloud_pair
from mpi4py import MPI

from gpuot import distributed

comm = MPI.COMM_WORLD
x, y = cloud_pair("colours", int(sys.argv[1]), np.random.default_rng(0))
share, times = np.array_split(x, comm.size)[comm.rank], []
for _ in range(3):
    start = time.perf_counter()
    r = distributed.solve_sample(share, y, reg=1e-3, tol=1e-3)
    times.append(time.perf_counter() - start)
short = distributed.solve_sample(share, y, reg=1e-3, tol=1e-2)
if comm.rank == 0:
    more = r.n_iter - short.n_iter
    print(f"{comm.size} ranks: {min(times):.3g} s for {r.n_iter} iterations, each with", end=" ")
    print(f"{(r.collectives - short.collectives) / more:.0f} collectives", end=" ")
    print(f"and {(r.bytes_sent - short.bytes_sent) / more:,.0f} bytes from this rank")
