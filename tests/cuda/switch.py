"""Points the CuPy backend at the stand-in, or says why that cannot be done here."""

import importlib.util
import shutil


def missing():
    """What the CUDA tests need and this machine lacks, if anything."""
    if shutil.which("g++") is None:
        return "g++ is not installed, so the kernels cannot be built for the CPU"
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed: pip install --group cuda-on-cpu"
    return None


def use_standin():
    """Make the backend load the stand-in in place of CuPy."""
    import gpuot.backends.cupy as backend
    from tests.cuda import standin

    backend.import_cupy = lambda: standin
    backend.CupyBackend.fft = standin.fft
    return standin
