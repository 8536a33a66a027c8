"""The updates on a staggered grid, in plain NumPy."""

from collections.abc import Iterator

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.staggered import NEWTON_STEPS, Staggered


def _copies(
    state: Staggered, layers: int
) -> Iterator[tuple[Array, Array, Array, int, tuple[slice, slice]]]:
    """For each copy: its slopes, their faces, what projection keeps of them, and where they are."""
    cells = state.caps.size
    for copy, (axis, stride, behind, before) in enumerate(state.copies.tolist()):
        at = (
            slice(before, before + layers),
            slice(behind * stride, cells - stride + behind * stride),
        )
        faces = state.faces[axis, : cells - stride]
        kept = np.where(faces > 0, 1 / (1 + state.pressure[at]), 1)
        yield state.slopes[:, copy][at], faces, kept, stride, at


def relax(state: Staggered, potential: Array, step: float) -> None:
    """See `Backend.relax`."""
    squares = np.zeros_like(state.pressure)
    for slopes, faces, kept, stride, at in _copies(state, len(potential)):
        slopes += step * (
            np.abs(faces) * (potential[:, stride:] - potential[:, :-stride]) - kept * slopes
        )
        squares[at] += np.square(slopes) * (faces > 0)
    if not state.rate:
        state.pressure[:] = np.maximum(np.sqrt(squares) - 1, 0)
        return
    rises, pressure, squares = state.rises[1:-1], state.pressure[1:-1], squares[1:-1]
    rises += step * (state.rate * np.diff(potential, axis=0) - rises + pressure)
    for _ in range(NEWTON_STEPS):
        kept = 1 / (1 + pressure)
        energy = squares * kept**2
        pressure[:] = np.maximum(
            pressure + (rises - pressure + energy / 2) / (1 + energy * kept), 0
        )
    np.minimum(pressure, state.caps, out=pressure)


def diverge(state: Staggered) -> Array:
    """See `Backend.diverge`."""
    if state.rate:
        total = -state.rate * np.diff(state.rises - 2 * state.pressure, axis=0)
    else:
        total = state.rises.copy()
    for slopes, faces, kept, stride, _ in _copies(state, len(total)):
        flux = np.abs(faces) * slopes * (2 * kept - 1)
        total[:, stride:] += flux
        total[:, :-stride] -= flux
    return total
