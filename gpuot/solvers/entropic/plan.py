"""An entropic plan, used through its potentials without ever being formed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Block, Entries, Geometry
from gpuot.solvers.entropic.marginals import KL, Exact
from gpuot.solvers.entropic.problem import UNREACHABLE, Iterate, Problem, Side


@dataclass(frozen=True)
class Plan:
    """`exp((row_i + column_j - C_ij) / eps)`, where the potentials have the weights folded in."""

    geometry: Geometry
    row: Array
    column: Array
    eps: float

    @property
    def backend(self) -> Backend:
        return self.geometry.backend

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.row), self.row.shape[1], self.column.shape[1]

    @property
    def T(self) -> "Plan":
        return Plan(self.geometry.T, self.column, self.row, self.eps)

    def single(self, index: int) -> "Plan":
        """The plan of one problem of the batch."""
        chosen = slice(index, index + 1)
        return Plan(self.geometry.problem(index), self.row[chosen], self.column[chosen], self.eps)

    def _row_mass(self, softmin: Array) -> Array:
        return np.exp((self.row - softmin) / self.eps)

    def row_sums(self) -> Array:
        return self._row_mass(self.geometry.softmin(self.column, self.eps))

    def row_means(self, values: Array) -> Array:
        return self.geometry.average(self.column, values, self.eps)[1]

    def times(self, values: Array) -> Array:
        softmin, means = self.geometry.average(self.column, values, self.eps)
        return self._row_mass(softmin)[:, :, None] * means

    def cost(self) -> Array:
        softmin, means = self.geometry.mean_cost(self.column, self.eps)
        return (self._row_mass(softmin) * means).sum(axis=1)

    def masses(self, block: Block) -> Block:
        """The plan's entries in place of the costs."""
        column = self.column[:, None] if block.columns is None else self.column[:, block.columns]
        exponents = self.row[:, block.rows, None] + column
        exponents -= block.costs
        exponents /= self.eps
        return block._replace(costs=np.exp(exponents, out=exponents))

    def blocks(self, rows: Array) -> Iterator[Block]:
        """Rows of the plan, which stand where a block has costs."""
        return map(self.masses, self.geometry.blocks(rows))

    def dense(self) -> Array:
        plan = np.zeros_like(self.row, shape=(*self.row.shape, self.column.shape[1]))

        def fill(block: Block) -> None:
            rows, columns, masses = self.masses(block)
            if columns is None:
                plan[:, rows] = masses
            else:  # padding repeats a column with no mass, so it must be added, not written
                at: Any = slice(None), self.backend.asarray(rows)[:, None], columns
                np.add.at(plan, at, masses)

        self.geometry.visit(fill)
        return plan

    def entries(self, chosen: Array, floor: float) -> Iterator[tuple[Array, Entries]]:
        to_host = self.geometry.backend.to_host
        for rows, columns, masses in self.blocks(chosen):
            kept = np.nonzero(masses > floor * masses.sum(axis=2, keepdims=True))
            problems, lines, slots = map(to_host, kept)
            found = slots if columns is None else to_host(columns)[lines, slots]
            yield problems, Entries(rows[lines], found, to_host(masses[kept]))

    def sample(self, index: int, count: int, random: np.random.Generator) -> Array:
        return self.single(index)._sample(count, random)

    def _sample(self, count: int, random: np.random.Generator) -> Array:
        to_host = self.geometry.backend.to_host
        sent = to_host(self.row_sums()[0])
        pairs = np.empty((count, 2), np.int64)
        pairs[:, 0] = random.choice(len(sent), count, p=sent / sent.sum())
        order = np.argsort(pairs[:, 0], kind="stable")
        starts = np.searchsorted(pairs[order, 0], np.arange(len(sent) + 1))
        for rows, columns, masses in self.blocks(np.flatnonzero(np.diff(starts))):
            cumulative = to_host(np.cumsum(masses[0], axis=1))
            listed = None if columns is None else to_host(columns)
            for line, (row, totals) in enumerate(zip(rows, cumulative, strict=True)):
                draws = order[starts[row] : starts[row + 1]]
                slots = np.searchsorted(totals, (1 - random.random(len(draws))) * totals[-1])
                pairs[draws, 1] = slots if listed is None else listed[line, slots]
        return pairs


@dataclass(frozen=True)
class Solution:
    """Where the solver stopped."""

    problem: Problem
    iterate: Iterate
    eps: float

    @cached_property
    def g(self) -> Array:
        """The column potential. Taking the plain step never raises the marginal error."""
        iterate = self.iterate
        if not isinstance(self.problem.target.marginal, Exact | KL):
            return iterate.plain  # a leap may have left the range that the marginal allows
        # The error says nothing about the potential of so light a column.
        light = iterate.received + iterate.wanted <= 1e-20 * iterate.sent.sum(axis=1, keepdims=True)
        return np.where(light, iterate.plain, iterate.g)

    @cached_property
    def plan(self) -> Plan:
        """The plan whose error the solver measured."""
        source, target, eps = self.problem.source, self.problem.target, self.eps
        row, column = source.fold(self.iterate.f, eps), target.fold(self.g, eps)
        return Plan(
            self.problem.geometry.for_products(source.weights, target.weights), row, column, eps
        )

    @property
    def value(self) -> Array:
        """The dual objective, whose error is of second order in the marginal error."""
        masses = self.problem.source.weights.sum(axis=1) * self.problem.target.weights.sum(axis=1)
        return self.iterate.dual + self.eps * masses

    def potentials(self) -> tuple[Array, Array]:
        """Both potentials, with the points that carry no mass answering the others."""
        source, target, f, g = self.problem.source, self.problem.target, self.iterate.f, self.g
        if source.weights.all() and target.weights.all():
            return f, g
        return _answered(source, f, self.plan), _answered(target, g, self.plan.T)


def _answered(side: Side, potential: Array, plan: Plan) -> Array:
    if side.weights.all():
        return potential
    softmin = np.minimum(plan.geometry.softmin(plan.column, plan.eps), UNREACHABLE)
    answer = np.where(softmin < UNREACHABLE, side.update(softmin, plan.eps), 0.0)
    return np.where(side.weights > 0, potential, answer)
