"""What the backends that compute in host memory have in common."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from gpuot.backends.costs import Array

CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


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

        free, process = [psutil.virtual_memory().available], psutil.Process()
        if hasattr(process, "rlimit"):
            used = process.memory_info()
            for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
                if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                    free.append(limit - taken)
        for limit_file in map(Path, CONTAINER_LIMITS):
            if limit_file.exists() and (text := limit_file.read_text().strip()).isdigit():
                free.append(int(text) - process.memory_info().rss)
        return max(min(free), 0)
