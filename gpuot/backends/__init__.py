"""Backends: the kernels that everything above is written in, and the choice among them."""

import functools
import importlib

from gpuot.backends.protocol import Backend

NAMES = ("numba", "numpy", "cupy")


@functools.cache
def load_backend(name: str) -> Backend:
    """Import a backend on first use, since importing Numba takes most of a second."""
    backend: Backend = importlib.import_module(f"{__name__}.{name}").create()
    return backend
