"""What the backends that compute in host memory have in common."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuot.backends.costs import Array


class HostBackend:
    """Reading a result costs nothing here."""

    on_device = False
    steps_per_read = 1

    @property
    def cached_from_axes(self) -> int:
        return 24

    @property
    def fft(self) -> Any:
        import scipy.fft

        return scipy.fft

    def running(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def asarray(self, array: Array) -> Array:
        return array if isinstance(array, np.ndarray) else array.get()

    def to_host(self, array: Array) -> Array:
        return array

    def cache_bytes(self) -> int:
        return 256 * 2**20

    def free_bytes(self) -> int:
        import psutil

        return psutil.virtual_memory().available
