"""The default backend: vectorised Numba kernels, run on a pool of threads."""

from gpuot.backends.numba.backend import NumbaBackend


def create() -> NumbaBackend:
    """The backend."""
    return NumbaBackend()
