"""The updates on a staggered grid. Each inner loop is simple enough to be vectorised."""

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array
from gpuot.backends.staggered import NEWTON_STEPS, Staggered
from gpuot.jit import helper, kernel

CHUNK = 1024  # cells that go through all their copies while they are in the cache


def relax(state: Staggered, potential: Array, step: float) -> None:
    """See `Backend.relax`."""
    frames, cells = state.pressure.shape
    numbers = np.array([step, state.rate, 0, 0.5, 1], potential.dtype)  # so nothing is widened

    def task(start: int, stop: int) -> None:
        _relax(start, stop, state, potential, numbers, np.empty((2, CHUNK), potential.dtype))

    threads.run(task, frames * -(-cells // CHUNK), 2 * state.slopes.size)


def diverge(state: Staggered) -> Array:
    """See `Backend.diverge`."""
    frames, cells = state.pressure.shape
    total = np.empty((max(frames - 1, 1), cells), state.pressure.dtype)
    numbers = np.array([0, state.rate, 0, 0.5, 1], total.dtype)

    def task(start: int, stop: int) -> None:
        _diverge(start, stop, state, total, numbers, np.empty((2, CHUNK), total.dtype))

    threads.run(task, len(total), 2 * state.slopes.size)
    return total


@helper
def _span(first: int, last: int, cells: int, stride: int, behind: int) -> tuple[int, int, int]:
    """The cells of a chunk that have a copy's face: their start, their stop, and the first face."""
    start = max(first, behind * stride)
    return start, max(min(last, cells - stride + behind * stride), start), start - behind * stride


@kernel
def _relax(
    start: int, stop: int, state: Staggered, potential: Array, numbers: Array, scratch: Array
) -> None:
    step, rate, zero, half, one = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    frames, cells = state.pressure.shape
    for unit in range(start, stop):
        frame, chunk = divmod(unit, -(-cells // CHUNK))
        first, last = chunk * CHUNK, min(chunk * CHUNK + CHUNK, cells)
        pressure, squares = state.pressure[frame, first:last], scratch[1]
        for at in range(len(pressure)):
            scratch[0, at], squares[at] = one / (one + pressure[at]), zero
        for copy in range(len(state.copies)):
            axis, stride, behind, before = state.copies[copy]
            if not 0 <= frame - before < len(potential):
                continue
            begin, end, face = _span(first, last, cells, stride, behind)
            slopes, faces = state.slopes[frame, copy, begin:end], state.faces[axis, face:]
            low, high = potential[frame - before, face:], potential[frame - before, face + stride :]
            kept, sums = scratch[0, begin - first :], squares[begin - first :]
            for at in range(len(slopes)):
                open_, slope, share = faces[at] > zero, slopes[at], kept[at]
                slope += step * (
                    abs(faces[at]) * (high[at] - low[at]) - (share if open_ else one) * slope
                )
                slopes[at] = slope
                sums[at] += slope * slope if open_ else zero
        if not rate:
            for at in range(len(pressure)):
                excess = np.sqrt(squares[at]) - one
                pressure[at] = excess if excess > zero else zero
        elif 0 < frame < frames - 1:
            rises, caps = state.rises[frame, first:last], state.caps[first:last]
            low, high = potential[frame - 1, first:last], potential[frame, first:last]
            for at in range(len(pressure)):
                root, cap = pressure[at], caps[at]
                rise = rises[at] + step * (rate * (high[at] - low[at]) - rises[at] + root)
                for _ in range(NEWTON_STEPS):
                    share = one / (one + root)
                    energy = squares[at] * share * share
                    root += (rise - root + half * energy) / (one + energy * share)
                    root = root if root > zero else zero
                rises[at], pressure[at] = rise, root if root < cap else cap


@kernel
def _diverge(
    start: int, stop: int, state: Staggered, totals: Array, numbers: Array, scratch: Array
) -> None:
    rate, zero, one, cells = numbers[1], numbers[2], numbers[4], totals.shape[1]
    for layer in range(start, stop):
        total, after = totals[layer], min(layer + 1, len(state.rises) - 1)
        early, late = state.rises[layer], state.rises[after]
        old, new = state.pressure[layer], state.pressure[after]
        for at in range(cells):
            change = early[at] - late[at] + (one + one) * (new[at] - old[at])
            total[at] = rate * change if rate else early[at]
        for first in range(0, cells, CHUNK):
            last, reflected = min(first + CHUNK, cells), -1
            for copy in range(len(state.copies)):
                axis, stride, behind, before = state.copies[copy]
                if before != reflected:
                    pressure, reflected = state.pressure[layer + before, first:last], before
                    for at in range(len(pressure)):
                        scratch[0, at] = (one - pressure[at]) / (one + pressure[at])
                begin, end, face = _span(first, last, cells, stride, behind)
                slopes, faces = (
                    state.slopes[layer + before, copy, begin:end],
                    state.faces[axis, face:],
                )
                factors, flux = scratch[0, begin - first :], scratch[1]
                low, high = total[face:], total[face + stride :]
                for at in range(len(slopes)):
                    factor = factors[at]
                    flux[at] = faces[at] * slopes[at] * (factor if faces[at] > zero else -one)
                    low[at] -= flux[at]
                for at in range(len(slopes)):
                    high[at] += flux[at]
