"""The GPU backend: the CUDA C++ of `kernels/`, launched through CuPy."""

from typing import Any

from gpuot.backends.cupy.backend import CupyBackend
from gpuot.backends.protocol import BackendError


def import_cupy() -> Any:
    """CuPy, if it is installed and has a device to run on."""
    try:
        import cupy
    except ImportError as error:
        raise BackendError(
            f"the cupy backend needs CuPy ({error}). In gpuot's folder, run pip install "
            "'.[cuda13]', or '.[cuda12]' if nvidia-smi shows CUDA 12; or use backend='numba'"
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise BackendError(
            f"CuPy finds no GPU ({error}). Check that nvidia-smi works and shows a CUDA version "
            "no older than CuPy's, and that CUDA_VISIBLE_DEVICES allows one; or use backend='numba'"
        ) from error
    return cupy


def create() -> CupyBackend:
    """The backend, or a `BackendError` that says what is missing."""
    return CupyBackend(import_cupy())
