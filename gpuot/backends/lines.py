"""A cost between the cells of a line that depends only on their offset, laid out for the kernels.

A block of neighbouring outputs sees each input at nearly the same cost. So one exponential of the
least of those costs serves the whole block, and a stored factor makes up the rest for each output.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuot.backends.costs import Array

BLOCKS = (32, 16, 8, 4, 2, 1)
MOST_SPREAD = 480.0  # bits within a block, so that no product that matters is denormal
MOST_FACTORS = 2**22
FACTORS_AT_ONCE = 4


class Line(NamedTuple):
    """Tables in base 2. Entry `n - 1 + i - j` is for input `j` and the block that starts at `i`."""

    scale: float  # from costs to base 2
    block: int  # outputs
    least: Array
    greatest: Array
    factors: Array  # (2 n - 1, block or more): 2 ** (least - cost)
    run: int  # inputs that are bounded together, so that most need not be looked at
    run_least: Array  # over the run that starts at `j`
    run_greatest: Array

    @classmethod
    def of(cls, costs: Array, eps: float, place: Callable[[Array], Array]) -> Self:
        """From host costs at the offsets `1 - n` to `n - 1`. `place` is `Backend.asarray`."""
        scale, n = math.log2(math.e) / eps, (len(costs) + 1) // 2
        exponents = costs * scale
        steepest = np.abs(np.diff(exponents)).max(initial=0.0)
        block = next(
            size
            for size in BLOCKS
            if size == 1
            or ((size - 1) * steepest <= MOST_SPREAD and size <= min(n, MOST_FACTORS / n))
        )
        width, run = max(block, FACTORS_AT_ONCE), max(8, math.isqrt(n // 2))
        offsets = np.arange(len(costs))[:, None] + np.minimum(np.arange(width), block - 1)
        seen = exponents.take(offsets, mode="clip")
        least, greatest = seen.min(axis=1), seen.max(axis=1)
        factors = np.exp2(np.fmin(least[:, None] - seen, 0.0))
        run_least, run_greatest = _trailing(least, run).min(1), _trailing(greatest, run).max(1)
        least, greatest, factors, run_least, run_greatest = map(
            place, (least, greatest, factors, run_least, run_greatest)
        )
        return cls(scale, block, least, greatest, factors, run, run_least, run_greatest)


def _trailing(values: Array, count: int) -> Array:
    """Each value with those just before it."""
    return sliding_window_view(np.append(np.full(count - 1, values[0]), values), count)
