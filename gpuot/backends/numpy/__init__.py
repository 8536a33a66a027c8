"""The reference backend: each kernel as plain NumPy on blocks of rows, always in float64."""

from gpuot.backends.numpy.backend import NumpyBackend


def create() -> NumpyBackend:
    """The backend."""
    return NumpyBackend()
