"""Refuses what cannot fit, before it is allocated."""

from gpuot.backends.protocol import Backend

ALWAYS_FITS = 2**26  # asking takes longer than a small solve


def require(size: float, what: str, way_out: str, backend: Backend, *, share: float = 1.0) -> None:
    """`size` is in bytes, and may take this share of the free memory."""
    if size > ALWAYS_FITS and size > share * (free := backend.free_bytes()):
        raise MemoryError(
            f"{what} takes about {size / 2**30:.3g} GiB, and {free / 2**30:.3g} GiB of memory is "
            f"free: {way_out}"
        )
