"""An entropic problem, and the evaluation of one Sinkhorn iteration on it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Precision, Rule, Shares, Sweep
from gpuot.geometry.base import Geometry
from gpuot.solvers.entropic.marginals import KL, BuiltIn, Exact, Marginal

UNREACHABLE = 1e200  # stands in for the infinite softmin of a point with no allowed pair
TINY = 1e-300
FLOAT64_UNIT = 2.0**-53


class Operator(Protocol):
    """The part of a `Geometry` that an iteration needs."""

    def softmin(self, h: Array, eps: float, precision: Precision = ...) -> Array:
        """See `Geometry.softmin`."""

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        """See `Geometry.sweep`."""


@dataclass(frozen=True)
class Side:
    """The weights of the rows or of the columns, and what is asked of their marginal."""

    marginal: Marginal
    weights: Array

    @cached_property
    def log_weights(self) -> Array:
        """`-inf` where a weight is zero."""
        return np.log(self.weights)

    def fold(self, potential: Array, eps: float) -> Array:
        """The potential with the weights folded in, as geometries take it."""
        folded = eps * self.log_weights
        folded += potential
        return folded

    def update(self, softmin: Array, eps: float) -> Array:
        """The potential that answers the other side's softmin."""
        return self.marginal.update(softmin, self.weights, eps)

    def mass(self, potential: Array, softmin: Array, eps: float) -> Array:
        """The plan's marginal on this side."""
        if potential is softmin:
            return self.weights
        # In place, since on a large image new memory costs more than the arithmetic.
        exponents = potential - softmin
        exponents *= 1 / eps
        exponents += self.log_weights
        return np.exp(exponents, out=exponents)


def _size(sent: Array, f: Array, wanted: Array, g: Array) -> Array:
    return np.abs(sent * f).sum(axis=1) + np.abs(wanted * g).sum(axis=1)


class Iterate(NamedTuple):
    """A column potential `g` and all that follows from it. The rows are always answered."""

    g: Array
    f: Array
    row_softmin: Array
    column_softmin: Array
    plain: Array  # the next `g` of plain Sinkhorn
    sent: Array  # the row marginal
    received: Array  # the column marginal
    wanted: Array  # the column marginal after the plain step
    measured_error: Array
    rounding: Array  # how much error the arithmetic could hide
    dual: Array  # at `(f, plain)`, less the constant `eps * mass_a * mass_b`
    dual_noise: Array

    @property
    def error(self) -> Array:
        """The relative marginal error that the answer is held to."""
        return self.measured_error + self.rounding

    @property
    def size(self) -> Array:
        """The size of the terms in the dual objective."""
        return _size(self.sent, self.f, self.wanted, self.plain)

    def where(self, keep: Array, other: "Iterate") -> "Iterate":
        """This iterate for the problems in `keep`, and the other for the rest."""
        masks = {1: keep, 2: keep[:, None]}
        pairs = zip(self, other, strict=True)
        return Iterate._make(
            new if new is old else np.where(masks[new.ndim], new, old) for new, old in pairs
        )


@dataclass(frozen=True)
class Problem:
    """A batch of problems. With `symmetric`, the cost and both sides are their own mirror image."""

    geometry: Geometry
    source: Side
    target: Side
    symmetric: bool = False

    coupled = False  # whether the batch is really one problem, whose scalars are all the same

    @property
    def has_objective(self) -> bool:
        """Whether the plain step raises `dual`. If not, only the error can judge a leap."""
        return True

    @property
    def size(self) -> int:
        """The number of problems."""
        return len(self.source.weights)

    @property
    def balanced(self) -> bool:
        """Whether both marginals are exact, which leaves a constant in the potentials free."""
        return isinstance(self.source.marginal, Exact) and isinstance(self.target.marginal, Exact)

    @property
    def built_in(self) -> bool:
        """Whether neither marginal is the user's own, which might be tied to these very points."""
        return isinstance(self.source.marginal, BuiltIn) and isinstance(
            self.target.marginal, BuiltIn
        )

    def centred(self, g: Array) -> Array:
        """Less its free constant, which would otherwise wander and take digits with it."""
        if not self.balanced or self.symmetric:
            return g
        b = self.target.weights
        return g - (b * g).sum(axis=1, keepdims=True) / b.sum(axis=1, keepdims=True)

    def joined(self, vectors: Array) -> Array:
        """One row for each problem that is solved in its own right."""
        return vectors.reshape(1, -1) if self.coupled else vectors

    def on(self, geometry: Geometry, a: Array, b: Array) -> "Problem":
        """The same kind of problem on other data."""
        source, target = Side(self.source.marginal, a), Side(self.target.marginal, b)
        return replace(self, geometry=geometry, source=source, target=target)

    def single(self, index: int) -> "Problem":
        """One problem of the batch."""
        a, b = (side.weights[index : index + 1] for side in (self.source, self.target))
        return self.on(self.geometry.problem(index), a, b)

    def evaluate(
        self, operator: Operator, g: Array, eps: float, precision: Precision
    ) -> tuple[Iterate, Shares | None]:
        """Sweep the cost once."""
        h, rule = self.target.fold(g, eps), self.source.marginal.rule(eps)
        if rule is not None:
            sweep = operator.sweep(h, eps * self.source.log_weights, rule, eps, precision)
        else:
            # No kernel can run this update, so it takes a pass of its own.
            softmin = np.minimum(operator.softmin(h, eps, precision), UNREACHABLE)
            sent = self.source.fold(self.source.update(softmin, eps), eps)
            sweep = operator.sweep(h, sent, Rule(slope=0.0), eps, precision)
        return self.assess(g, sweep, eps), sweep.shares

    def plain_step(self, g: Array, eps: float) -> Array:
        """The `plain` of an iterate, and no more."""
        source, target, geometry = self.source, self.target, self.geometry
        f = source.update(geometry.softmin(target.fold(g, eps), eps), eps)
        return target.update(geometry.T.softmin(source.fold(f, eps), eps), eps)

    def assess(self, g: Array, sweep: Sweep, eps: float) -> Iterate:
        """Work out the marginals, the error and the dual objective from a sweep of `g`."""
        source, target = self.source, self.target
        row_softmin = np.minimum(sweep.row_softmin, UNREACHABLE)
        column_softmin = np.minimum(sweep.column_softmin, UNREACHABLE)
        f, plain = source.update(row_softmin, eps), target.update(column_softmin, eps)
        sent, wanted = source.mass(f, row_softmin, eps), target.mass(plain, column_softmin, eps)
        received = target.mass(g, column_softmin, eps)
        mass = np.maximum(sent.sum(axis=1), TINY)

        # A soft marginal is right when it is what its own potential implies.
        implied = wanted
        if isinstance(target.marginal, KL):
            implied = np.exp(target.log_weights - g / target.marginal.rho)
        excess = received - implied
        error = np.abs(excess, out=excess).sum(axis=1) / mass

        size = _size(sent, f, wanted, plain)
        rounding = sweep.rounding + FLOAT64_UNIT * (4 * size / (eps * mass) + 4)
        row_term = source.marginal.dual(f, sent, source.weights)
        column_term = target.marginal.dual(plain, wanted, target.weights)
        dual = row_term + column_term - eps * wanted.sum(axis=1)
        noise = eps * mass * sweep.rounding / 8
        noise += 16 * FLOAT64_UNIT * (size + np.abs(dual) + eps * mass)
        potentials, marginals = (g, f, row_softmin, column_softmin, plain), (sent, received, wanted)
        return Iterate(*potentials, *marginals, error, rounding, dual, noise)
