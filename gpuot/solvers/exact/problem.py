"""An unregularised problem, a solution of it, and the certificate that ties the two."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.jit import kernel
from gpuot.solvers.entropic import problem as blurred
from gpuot.solvers.entropic.marginals import KL, TV, BuiltIn, Exact

DUST = 2.0**-46  # of the mass
NOISE = 2.0**-49  # of the potentials' size: what rounding may add to the dual objective


class Vertex(NamedTuple):
    """A sparse plan, (problems, entries), and potentials with `f_i + g_j <= C_ij` for all pairs.

    Unused entries have the row -1. A potential may be `-inf` where there is no weight.
    """

    rows: Array
    columns: Array
    masses: Array
    costs: Array
    f: Array
    g: Array

    @classmethod
    def empty(cls, problems: int, n: int, m: int, room: int) -> Self:
        """With room for so many entries."""
        indices, numbers = np.full((2, problems, room), -1), np.zeros((2, problems, room))
        f, g = np.full((problems, n), -np.inf), np.full((problems, m), -np.inf)
        return cls(indices[0], indices[1], numbers[0], numbers[1], f, g)

    @classmethod
    def single(cls, *fields: Array) -> Self:
        """From one problem's fields."""
        return cls._make(np.ascontiguousarray(field)[None] for field in fields)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """One batch of several."""
        if len(parts) == 1:
            return parts[0]

        def stack(fields: tuple[Array, ...]) -> Array:
            width, fill = max(each.shape[1] for each in fields), -(fields[0].dtype.kind == "i")
            return np.concatenate(
                [
                    np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=fill)
                    for each in fields
                ]
            )

        return cls._make(map(stack, zip(*parts, strict=True)))

    def problems(self, chosen: slice) -> Self:
        """A part of the batch."""
        return type(self)(*(field[chosen] for field in self))


class Certificate(NamedTuple):
    """For each problem."""

    value: Array  # the plan's objective
    dual: Array  # the potentials'
    size: Array  # of the terms of the value
    noise: Array  # in the dual
    error: Array  # of the marginals, over the plan's mass
    unshipped: Array  # the part of the dual that is due to that error

    @property
    def gap(self) -> Array:
        """How far the value may be from the optimum, relative."""
        return (np.abs(self.value - self.dual + self.unshipped) + self.noise) / np.maximum(
            self.size, 1e-300
        )


@dataclass(frozen=True)
class Problem:
    """The weights are (problems, points) host arrays."""

    geometry: Geometry
    a: Array
    b: Array
    source: BuiltIn
    target: BuiltIn
    blur: float = 0.0  # the share of the mass that the weights' own rounding may misplace

    @property
    def balanced(self) -> bool:
        """Whether both marginals are exact."""
        return type(self.source) is type(self.target) is Exact

    @cached_property
    def plain_weights(self) -> tuple[Array, Array]:
        """`a` and `b` in the one layout that the kernels are compiled for."""
        return np.array(self.a, order="C"), np.array(self.b, order="C")

    def single(self, index: int) -> Self:
        """One problem of the batch."""
        chosen = slice(index, index + 1)
        return replace(
            self, geometry=self.geometry.problem(index), a=self.a[chosen], b=self.b[chosen]
        )

    def entropic(self) -> blurred.Problem:
        """The same, for the entropic solvers."""
        a, b = (
            self.geometry.backend.asarray(np.array(side, order="C")) for side in (self.a, self.b)
        )
        return blurred.Problem(
            self.geometry, blurred.Side(self.source, a), blurred.Side(self.target, b)
        )

    def certify(self, vertex: Vertex) -> Certificate:
        """It takes the potentials as feasible, and checks all the rest."""
        sent, received = np.zeros(self.a.shape), np.zeros(self.b.shape)
        sums = np.zeros((6, len(sent)))
        _add_up(*vertex, *self.plain_weights, sent, received, sums)
        certificate = Certificate(sums[0], sums[1], sums[2], sums[3], sums[4], sums[5])
        if self.balanced:
            return certificate
        value, dual, size, noise, error, _ = certificate
        dual[:] = error[:] = 0
        for side, weights, potential, marginal in [
            (self.source, self.a, vertex.f, sent),
            (self.target, self.b, vertex.g, received),
        ]:
            # A steep penalty must not be charged for rounding in the sums.
            dust = DUST * weights.sum(axis=1, keepdims=True)
            penalty = side.penalty(
                np.where(np.abs(marginal - weights) > dust, marginal, weights), weights
            )
            value, size = value + penalty, size + penalty
            dual += side.conjugate(np.where(weights > 0, potential, 0.0), weights)
            error += side.violation(marginal, weights)
            if isinstance(side, TV):  # or else making mass there would pay without end
                dual[potential.min(axis=1) < -side.rho * (1 + 1e-9)] = -math.inf
        soft = isinstance(self.source, KL | TV) or isinstance(self.target, KL | TV)
        mass = sent.sum(axis=1) + soft * (self.a.sum(axis=1) + self.b.sum(axis=1))
        return Certificate(value, dual, size, noise, error / np.maximum(mass, 1e-300), 0 * mass)


@kernel
def _add_up(
    rows: Array,
    columns: Array,
    masses: Array,
    costs: Array,
    f: Array,
    g: Array,
    a: Array,
    b: Array,
    sent: Array,
    received: Array,
    sums: Array,
) -> None:
    """The marginals, and the `Certificate` of a balanced problem."""
    for problem in range(len(a)):
        value = dual = size = noise = error = mass = unshipped = 0.0
        for at in range(rows.shape[1]):
            moved = masses[problem, at]
            if moved > 0:
                sent[problem, rows[problem, at]] += moved
                received[problem, columns[problem, at]] += moved
                value, size = (
                    value + moved * costs[problem, at],
                    size + moved * abs(costs[problem, at]),
                )
        for weights, potentials, marginals in ((a, f, sent), (b, g, received)):
            for at in range(weights.shape[1]):
                weight = weights[problem, at]
                error, mass = error + abs(marginals[problem, at] - weight), mass + weight / 2
                if weight > 0:
                    term = weight * potentials[problem, at]
                    dual, noise = dual + term, noise + NOISE * abs(term)
                    unshipped += (weight - marginals[problem, at]) * potentials[problem, at]
        sums[0, problem], sums[1, problem], sums[2, problem] = value, dual, size
        sums[3, problem], sums[4, problem], sums[5, problem] = noise, error / mass, unshipped
