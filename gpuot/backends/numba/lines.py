"""Log-domain convolution along the lines of a grid. Each lane of a vector takes one line."""

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array
from gpuot.backends.lines import FACTORS_AT_ONCE, MOST_SPREAD, Line
from gpuot.backends.numba.simd import (
    Vector,
    above,
    aligned,
    exp2,
    full,
    lanes,
    largest,
    load,
    load_part,
    log2,
    maximum,
    store,
)
from gpuot.jit import helper, kernel

NEGLIGIBLE = -56.0
LOWEST = -1e300  # finite, so that a line with no mass gives no NaN
PAIRS_PER_CELL = 50  # a typical output's work


def convolve(line: Line, h: Array) -> Array:
    """See `Backend.convolve`."""
    h, (n, count), width = np.ascontiguousarray(h), h.shape, lanes(h)
    out = np.empty((count, n))

    def task(start: int, stop: int) -> None:
        room = aligned((3 * n + FACTORS_AT_ONCE, width), np.float64)
        space = room[:n], room[n : 2 * n], room[2 * n : 3 * n], room[3 * n :]
        _convolve_strips(start, stop, line, h, out, *space, np.empty(n, np.int64))

    threads.run(task, -(-count // width), h.size * PAIRS_PER_CELL)
    return out


@helper
def _gather(line: Line, h: Array, first: int, strip: Array, run_tops: Array) -> None:
    """Copy out the lines from `first` on, in base 2, with the top of each run of inputs."""
    count = h.shape[1] - first
    for lane in range(lanes(strip)):
        run_tops[0, lane] = 0.0 if lane < count else -np.inf
    absent = load(run_tops, (0, 0), strip)
    for start in range(0, len(h), line.run):
        top = full(-np.inf, strip)
        for j in range(start, min(start + line.run, len(h))):
            level = load_part(h, (j, first), strip, count) * line.scale + absent
            top = maximum(store(strip, (j, 0), level), top)
        store(run_tops, (start, 0), top)


@helper
def _select(
    line: Line, origin: int, strip: Array, run_tops: Array, terms: Array, offsets: Array
) -> tuple[int, Vector]:
    """List the inputs that matter to a block. Returns their count and their unit's logarithm."""
    n, floor = len(strip), full(LOWEST, strip)
    for start in range(0, n, line.run):
        floor = maximum(
            load(run_tops, (start, 0), strip) - line.run_greatest[origin - start], floor
        )
    count, top = 0, full(LOWEST, strip)
    for start in range(0, n, line.run):
        bound = load(run_tops, (start, 0), strip) - line.run_least[origin - start]
        if largest(bound - floor) > NEGLIGIBLE:
            for j in range(start, min(start + line.run, n)):
                level = load(strip, (j, 0), strip)
                floor = maximum(level - line.greatest[origin - j], floor)
                top = maximum(store(terms, (count, 0), level - line.least[origin - j]), top)
                offsets[count] = origin - j
                count += 1
    kept = 0
    for at in range(count):
        level = load(terms, (at, 0), strip)
        if largest(level - floor) > NEGLIGIBLE:
            store(terms, (kept, 0), exp2(level - top, NEGLIGIBLE - MOST_SPREAD))
            offsets[kept] = offsets[at]
            kept += 1
    return kept, top


@kernel
def _convolve_strips(
    start: int,
    stop: int,
    line: Line,
    h: Array,
    out: Array,
    strip: Array,
    run_tops: Array,
    terms: Array,
    sums: Array,
    offsets: Array,
) -> None:
    n, factors = len(h), line.factors
    for first in range(start * lanes(h), stop * lanes(h), lanes(h)):
        _gather(line, h, first, strip, run_tops)
        for block in range(0, n, line.block):
            count, top = _select(line, n - 1 + block, strip, run_tops, terms, offsets)
            size = min(line.block, n - block)
            for t in range(0, size, FACTORS_AT_ONCE):
                sum0 = sum1 = sum2 = sum3 = full(0.0, h)
                for at in range(count):
                    term, offset = load(terms, (at, 0), h), offsets[at]
                    sum0 += term * factors[offset, t]
                    sum1 += term * factors[offset, t + 1]
                    sum2 += term * factors[offset, t + 2]
                    sum3 += term * factors[offset, t + 3]
                for k, total in enumerate((sum0, sum1, sum2, sum3)):
                    if t + k < size:
                        empty = above(full(1e-300, h), total, full(-np.inf, h))
                        store(sums, (k, 0), (log2(total) + top + empty) * (1 / line.scale))
                for lane in range(min(lanes(h), len(out) - first)):
                    for k in range(min(FACTORS_AT_ONCE, size - t)):
                        out[first + lane, block + t + k] = sums[k, lane]
