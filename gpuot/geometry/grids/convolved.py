"""Any cost of the displacement. Its softmin is the fastest convolution that is accurate enough."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Precision, Rule, Sweep, folded
from gpuot.geometry.grids.base import Cost, GridGeometry, Power
from gpuot.geometry.grids.convolution import LONGEST_LINE, Direct, Fourier
from gpuot.geometry.grids.lattice import Lattice
from gpuot.geometry.grids.tilt import Tilt

TOL_SHARE = 0.05  # that the error of each half of a sweep may take


@dataclass
class ConvolvedGrid(GridGeometry):
    """With `only_fft`, a solve that the FFT cannot serve is refused, not slowed down."""

    only_fft: bool = False
    accuracy: float = 1e-9  # of each softmin, in eps
    _built: dict[tuple[type, float], Fourier | Direct] = field(default_factory=dict, init=False)

    @functools.cached_property
    def _mirrored(self) -> Self:
        return replace(self, cost=_Mirrored(self.cost, self.lattice))

    @property
    def T(self) -> Self:
        return self if isinstance(self.cost, Power) else self._mirrored

    def on(self, lattice: Lattice) -> Self:
        return type(self)(lattice, self.cost, self.backend)

    def accurate_to(self, tol: float) -> Self:
        return replace(self, accuracy=TOL_SHARE * tol)

    def _convolved(self, kind: type[Fourier | Direct], h: Array, eps: float) -> tuple[Array, Array]:
        if (kind, eps) not in self._built:
            self._built = {key: built for key, built in self._built.items() if key[1] == eps}
            self._built[kind, eps] = kind(self.lattice, self.table, eps, self.backend)
        return self._built[kind, eps](h)

    def _first_accurate(
        self, attempt: Callable[[type[Fourier | Direct]], tuple[Array, Array]]
    ) -> tuple[Array, Array] | None:
        """The result of the fastest convolution whose error is small enough, and that error."""
        for kind in (Fourier, Direct)[: 1 + (self.lattice.shape[-1] <= LONGEST_LINE)]:
            result, errors = attempt(kind)
            if float(errors.max()) <= self.accuracy:
                return result, errors.max(axis=1)
        return None

    def _softmin(self, h: Array, eps: float) -> tuple[Array, Array]:
        found = self._first_accurate(lambda kind: self._convolved(kind, h, eps))
        return found or (self.pairs.softmin(h, eps), np.zeros_like(h, shape=len(h)))

    def softmin(self, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        return self._softmin(h, eps)[0]

    def _half_sweep(self, h: Array, eps: float, bias: Array) -> tuple[Array, Array]:
        if not self.only_fft:
            return self._softmin(h, eps)
        softmin, errors = self._convolved(Fourier, h, eps)
        errors = np.where(bias > -np.inf, errors, 0.0).max(axis=1)
        if not (worst := float(errors.max())) <= self.accuracy:
            loss = f"an error of up to {worst:.0e}" if worst < 1 else "nothing of some of the sums"
            raise ValueError(
                f"method='fft' cannot reach tol at this reg: the FFT's rounding leaves {loss}. "
                "Raise reg or tol, or leave method out to switch to an exact product"
            )
        return softmin, errors

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        rows, row_error = self._half_sweep(h, eps, bias)
        columns, column_error = self.T._half_sweep(folded(bias, rule, rows), eps, h)
        return Sweep(rows, columns, row_error + column_error)

    def _mean(self, h: Array, eps: float, softmin: Array, tilt: Tilt) -> Array:
        table = self.table - tilt.rebate
        found = self._first_accurate(lambda kind: kind(self.lattice, table, eps, self.backend)(h))
        return tilt.mean(softmin, found[0] if found else self.looked_up(table).softmin(h, eps))

    def mean_cost(self, h: Array, eps: float) -> tuple[Array, Array]:
        found = self._first_accurate(lambda kind: self._convolved(kind, h, eps))
        if found is None:
            return self.pairs.mean_cost(h, eps)
        return found[0], self._mean(h, eps, found[0], Tilt.of_costs(self.table, eps))

    def mean_displacement(self, h: Array, eps: float) -> Array:
        softmin = self.softmin(h, eps)
        means = [self._mean(h, eps, softmin, Tilt.of(steps, eps)) for steps in self.displacements]
        return np.stack(means, axis=2)


@dataclass(frozen=True)
class _Mirrored:
    """The cost of going back. Half way round a periodic axis, that is the same displacement."""

    cost: Cost
    lattice: Lattice

    def __call__(self, displacements: Array) -> Array:
        lattice, steps = self.lattice, np.rint(displacements / self.lattice.spacing)
        back = [lattice.displacement(axis, -steps[:, axis]) for axis in lattice.axes]
        return self.cost(np.stack(back, axis=1))
