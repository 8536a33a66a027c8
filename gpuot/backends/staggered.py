"""The state of a flow on a staggered grid, laid out for the kernels. Cells are listed flat.

A potential has layers, which lie between the frames in time. Each cell of each frame keeps copies
of the potential's slopes on the faces next to it, so that its constraint involves nothing shared:

    in time:   rise + |slopes|^2 / 2 <= 0        (Benamou and Brenier)
    static:    |slopes| <= 1                     (Beckmann)

The copies are stored as Douglas-Rachford keeps them, before they are projected on that constraint.
The projection is `rise - pressure` and `slopes / (1 + pressure)`. The pressure is the multiplier,
which is the mass in the cell.
"""

from typing import NamedTuple

from gpuot.backends.costs import Array

NEWTON_STEPS = 3  # on the cubic, from the last iteration's root


class Staggered(NamedTuple):
    """All floats have one dtype."""

    slopes: Array  # (frames, copies, cells)
    rises: Array  # (frames, cells); the pressure in the end frames; if static, the sources
    pressure: Array  # (frames, cells); fixed in the end frames
    faces: Array  # (axes, cells): 1 / step to the next cell; negative if walled; zero if none
    caps: Array  # (cells,) on the pressure
    # For each copy: its axis, that axis's stride, whether its face is behind the cell, and whether
    # its layer is before the frame.
    copies: Array
    rate: float  # steps in time; zero if static
