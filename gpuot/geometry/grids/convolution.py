"""Convolutions with a Gibbs kernel that know how accurate they are.

Each takes a table as `GridGeometry.table` is laid out, and gives a softmin and a bound on the error
of each entry, in units of `eps`. That bound is `inf` where nothing is left of the answer.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.gibbs import STARVED, normal_exp
from gpuot.geometry.grids.lattice import Lattice

# A transform's error is spread evenly, so it is a share of the inputs' norms, not of each output.
FFT_ROUNDING = 16 * 2.0**-53
LONGEST_LINE = 4096  # of a direct convolution, which stores a line's square


def _softmin(sums: Array, noise: Array, log_unit: Array, eps: float) -> tuple[Array, Array]:
    sound = sums > 2 * noise
    softmin = -eps * (np.log(np.where(sound, sums, 1.0)) + log_unit)
    return softmin, np.where(sound, noise / (sums - noise), np.inf)


class Fourier:
    """By FFT: padded along plain axes, and circular along periodic ones."""

    def __init__(self, lattice: Lattice, table: Array, eps: float, backend: Backend) -> None:
        from scipy.fft import next_fast_len

        self.lattice, self.eps, self.backend, self.least = lattice, eps, backend, float(table.min())
        kernel = normal_exp((self.least - table) / eps)
        self.padded = []
        for axis, (n, periodic) in enumerate(zip(lattice.shape, lattice.periodic, strict=True)):
            self.padded.append(length := n if periodic else next_fast_len(2 * n - 1, real=True))
            # Offsets from zero up come first, and the negative ones wrap round to the end.
            offsets = np.where(np.arange(length) < n, np.arange(length), np.arange(length) - length)
            inside = np.expand_dims(offsets > -n, tuple(range(1, kernel.ndim - axis)))
            kernel = kernel.take(n - 1 + offsets, axis, mode="clip") * inside
        self.norm = math.sqrt(np.square(kernel).sum())
        self.axes = tuple(range(-kernel.ndim, 0))
        self.spectrum = backend.fft.rfftn(backend.asarray(kernel))

    def __call__(self, h: Array) -> tuple[Array, Array]:
        """The softmin and its error."""
        fft, shape, top = self.backend.fft, self.lattice.shape, h.max(axis=1, keepdims=True)
        terms = normal_exp((h - top) / self.eps)
        noise = FFT_ROUNDING * self.norm * np.sqrt(np.square(terms).sum(axis=1, keepdims=True))
        # Going one axis at a time spares the transforms of lines that are all padding.
        values = fft.rfft(terms.reshape(-1, *shape), self.padded[-1])
        for axis in self.axes[-2::-1]:
            values = fft.fft(values, self.padded[axis], axis, overwrite_x=True)
        values *= self.spectrum
        for axis in self.axes[:-1]:
            values = fft.ifft(values, None, axis, overwrite_x=True)
            values = values[(..., slice(shape[axis]), *[slice(None)] * (-1 - axis))]
        sums = fft.irfft(values, self.padded[-1])[..., : shape[-1]].reshape(h.shape)
        return _softmin(sums, noise, (top - self.least) / self.eps, self.eps)


class Direct:
    """By one matrix product for each offset between lines. No terms cancel."""

    def __init__(self, lattice: Lattice, table: Array, eps: float, backend: Backend) -> None:
        self.lattice, self.eps, n = lattice, eps, lattice.shape[-1]
        self.least = np.minimum(table.min(axis=-1), 1e300) / eps
        self.kernels = backend.asarray(normal_exp(self.least[..., None] - table / eps))
        self.toeplitz = backend.asarray(n - 1 + np.arange(n) - np.arange(n)[:, None])

    def _line_pairs(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each offset's place in the table, and the lines that it joins: outputs, then inputs."""
        leading = self.lattice.shape[:-1]
        for place in itertools.product(*(range(2 * n - 1) for n in leading)):
            overlaps = [
                (max(at + 1 - n, 0), min(at + 1, n), n)
                for at, n in zip(place, leading, strict=True)
            ]
            yield (
                place,
                (slice(None), *(slice(start, stop) for start, stop, _ in overlaps)),
                (slice(None), *(slice(n - stop, n - start) for start, stop, n in overlaps)),
            )

    def __call__(self, h: Array) -> tuple[Array, Array]:
        """The softmin and its error."""
        exponents = h.reshape(-1, *self.lattice.shape) / self.eps
        tops = np.maximum(exponents.max(axis=-1, keepdims=True), -1e300)
        terms, pairs = normal_exp(exponents - tops), list(self._line_pairs())
        log_units, sums = np.full_like(tops, -1e300), np.zeros_like(terms)
        for place, outputs, inputs in pairs:
            log_units[outputs] = np.maximum(log_units[outputs], tops[inputs] - self.least[place])
        for place, outputs, inputs in pairs:
            lines = terms[inputs] * normal_exp(
                tops[inputs] - self.least[place] - log_units[outputs]
            )
            kernel = self.kernels[place].take(self.toeplitz)
            sums[outputs] += (lines.reshape(-1, len(kernel)) @ kernel).reshape(lines.shape)
        softmin, error = _softmin(sums, STARVED, log_units, self.eps)
        return softmin.reshape(h.shape), error.reshape(h.shape)
