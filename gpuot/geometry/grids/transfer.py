"""Carries vectors between a grid and a coarser one over the same box."""

import functools
from dataclasses import dataclass

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.grids.lattice import Lattice

BLOCK = 64  # outputs of one small matrix product
LINEAR, CUBIC = 2, 4  # nodes in a stencil


@dataclass(frozen=True)
class Banded:
    """A banded matrix, as dense blocks over windows of its input."""

    windows: Array  # (blocks, width)
    weights: Array  # (blocks, width, outputs of a block)
    outputs: int

    def __call__(self, lines: Array) -> Array:
        """A map for `Lattice.along_axes`."""
        products = np.matmul(lines.take(self.windows, axis=0).swapaxes(1, 2), self.weights)
        return products.swapaxes(0, 1).reshape(lines.shape[1], -1)[:, : self.outputs]


def _lagrange(at: Array, node: Array, nodes: int, stencil: int, periodic: bool) -> Array:
    """The weight of a node in the polynomial through those nearest to `at`."""
    first = np.floor(at) - (stencil // 2 - 1)
    if not periodic:
        stencil = min(stencil, nodes)
        first = first.clip(0, nodes - stencil)
        at = at.clip(0, nodes - 1) if stencil == LINEAR else at  # so that no weight is negative
    weight = 1.0 * ((first <= node) & (node < first + stencil))
    for other in (first + offset for offset in range(stencil)):
        weight *= np.where(
            other == node, 1.0, (at - other) / np.where(other == node, 1, node - other)
        )
    return weight


@functools.lru_cache(256)
def _interpolation(fine: int, coarse: int, periodic: bool, stencil: int, adjoint: bool) -> Banded:
    inputs, outputs = (fine, coarse) if adjoint else (coarse, fine)
    block, margin = min(BLOCK, outputs), stencil + 1
    targets = np.arange(-(-outputs // block) * block).reshape(-1, 1, block)
    width = -(-block * inputs // outputs) + 2 * margin
    sources = targets[:, :, :1] * inputs // outputs + np.arange(width)[:, None] - margin
    cell, node = (sources, targets) if adjoint else (targets, sources)
    weights = _lagrange((cell + 0.5) * coarse / fine - 0.5, node, coarse, stencil, periodic)
    weights *= periodic | ((sources >= 0) & (sources < inputs))
    return Banded(sources[:, :, 0] % inputs, weights, outputs)


@dataclass(frozen=True)
class GridTransfer:
    """See `gpuot.geometry.base.Transfer`."""

    fine: Lattice
    coarse: Lattice
    backend: Backend

    def _maps(self, stencil: int, *, adjoint: bool) -> list[Banded]:
        axes = zip(self.fine.shape, self.coarse.shape, self.fine.periodic, strict=True)
        place = self.backend.asarray
        bands = (_interpolation(*axis, stencil, adjoint) for axis in axes)
        return [Banded(place(band.windows), place(band.weights), band.outputs) for band in bands]

    @functools.cached_property
    def _down(self) -> list[Banded]:
        return self._maps(LINEAR, adjoint=True)

    @functools.cached_property
    def _up(self) -> list[Banded]:
        return self._maps(LINEAR, adjoint=False)

    def restrict(self, masses: Array) -> Array:
        """Share each cell's mass among the coarse cells around it."""
        return self.fine.along_axes(masses, self._down)

    def prolong(self, values: Array, *, smooth: bool = False) -> Array:
        """Interpolate linearly, or by cubics."""
        maps = self._maps(CUBIC, adjoint=False) if smooth else self._up
        return self.coarse.along_axes(values, maps)
