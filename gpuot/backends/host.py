"""What the backends that compute in host memory have in common."""

from gpuot.backends.costs import Array


class HostBackend:
    """Arrays stay where they are, and reading a result costs nothing."""

    steps_per_read = 1

    def asarray(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def cache_bytes(self) -> int:
        return 256 * 2**20

    def free_bytes(self) -> int:
        import psutil

        return psutil.virtual_memory().available
