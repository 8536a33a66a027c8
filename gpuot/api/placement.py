"""Where the caller's arrays live, so that results go back as the same kind."""

import sys
from dataclasses import dataclass
from typing import Any, Self

from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend

CUDA_DEVICE_TYPES = (2, 13)  # DLPack's codes for device memory and managed memory


def on_device(value: Any) -> bool:
    """Whether this is an array on a GPU, of any library."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in CUDA_DEVICE_TYPES


def adopt(value: Any, name: str) -> Array:
    """A device array as a CuPy array over the same memory."""
    cupy = _cupy()
    home, current = value.__dlpack_device__()[1], cupy.cuda.runtime.getDevice()
    if home != current:
        raise ValueError(
            f"{name} is on GPU {home}, but GPU {current} is current: "
            f"make the call inside `with cupy.cuda.Device({home}):`"
        )
    return value if isinstance(value, cupy.ndarray) else cupy.from_dlpack(value)


def on_host(array: Array) -> Array:
    """A NumPy or CuPy array as a NumPy array."""
    return load_backend("numpy").asarray(array)


def _cupy() -> Any:
    backend: Any = load_backend("cupy")
    return backend.cupy


def _first_array(value: Any) -> Any:
    """A list of arrays is wherever its first is, and a sparse matrix wherever its entries are."""
    if isinstance(value, list | tuple) and value:
        return value[0]
    return getattr(value, "data", None) if hasattr(value, "tocsr") else value


@dataclass(frozen=True)
class Placement:
    """The module of the first device array among the inputs; None if all are on the host."""

    library: str | None

    @classmethod
    def of(cls, *inputs: Any) -> Self:
        """Look at a call's arrays."""
        for value in filter(on_device, map(_first_array, inputs)):
            if isinstance(value, _cupy().ndarray):
                return cls("cupy")
            if hasattr(value, "__array_namespace__"):
                return cls(value.__array_namespace__().__name__)
            return cls("torch" if hasattr(value, "is_cuda") else "cupy")
        return cls(None)

    def deliver(self, array: Array, backend: Backend) -> Any:
        """One of the backend's arrays as the caller's kind."""
        if self.library is None:
            return backend.to_host(array)
        array = _cupy().asarray(array)
        return array if self.library == "cupy" else sys.modules[self.library].from_dlpack(array)
