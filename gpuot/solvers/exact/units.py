"""Mass in whole units, so that flows add up exactly and ties stay ties."""

import math

import numpy as np

from gpuot.backends.costs import Array
from gpuot.jit import shared

UNIT_BITS = 60


@shared
def unit_of(total: float) -> float:
    """A power of two, so that whole weights stay whole."""
    return math.ldexp(1.0, max(math.frexp(total)[1] - UNIT_BITS, -1074))


def in_units(weights: Array, unit: float) -> Array:
    """Rounded up, so that no weight is lost."""
    units = weights / unit
    return np.ceil(units, out=units).astype(np.int64)


@shared
def dust_limit(points: int) -> int:
    """The units that rounding may misplace among so many weights."""
    return 2**12 + points


@shared
def is_dust(flow: Array | int, lighter_end: Array | int, limit: int) -> Array:
    """Whether a flow is only there because the weights were rounded. It may have a huge cost."""
    return (flow <= limit) & (flow < lighter_end >> 20)
