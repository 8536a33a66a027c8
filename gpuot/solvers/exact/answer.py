"""An exact solve, as a result sees it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.base import Geometry
from gpuot.solvers.answer import Answer
from gpuot.solvers.driver import worst
from gpuot.solvers.entropic.marginals import BuiltIn
from gpuot.solvers.exact.plan import SparsePlan
from gpuot.solvers.exact.problem import NOISE, Certificate, Problem, Vertex


class ExactAnswer(Answer):
    """A vertex and its certificate."""

    saved: tuple[str, ...] = ("sparse_plan",)

    def __init__(
        self, method: str, problem: Problem, vertex: Vertex, certificate: Certificate
    ) -> None:
        self.method, self.problem, self.vertex, self.certificate = (
            method,
            problem,
            vertex,
            certificate,
        )
        self.value, self.errors = certificate.value, certificate.error
        self.gap = worst(certificate.gap)

    @cached_property
    def plan(self) -> SparsePlan:
        return SparsePlan.of(self.problem.geometry, self.vertex)

    def cost(self) -> Array:
        return self.plan.cost()

    def potentials(self) -> tuple[Array, Array]:
        problem, f, g = self.problem, self.vertex.f.copy(), self.vertex.g.copy()
        for index in np.flatnonzero(np.isinf(f).any(axis=1) | np.isinf(g).any(axis=1)).tolist():
            geometry = problem.geometry.problem(index)
            _complete(geometry, problem.source, f[index], g[index], problem.a[index])
            _complete(geometry.T, problem.target, g[index], f[index], problem.b[index])
        return f, g

    def bounds(self) -> tuple[Array, Array]:
        value, dual, size, noise, error, _ = self.certificate
        slack = 16 * NOISE * size
        upper = np.where(error <= max(self.problem.blur, 1e-9), value + slack, np.inf)
        return np.minimum(dual - noise, value) - slack, upper


class LineAnswer(ExactAnswer):
    """A closed form's value. Its plan and potentials take longer, so they wait until asked for."""

    def __init__(self, problem: Problem, value: Array, vertex: Callable[[], Vertex]) -> None:
        self.method, self.problem, self.value, self._vertex = "line", problem, value, vertex
        self.errors = np.zeros(len(value))

    @cached_property
    def vertex(self) -> Vertex:  # type: ignore[override]
        """The plan and the potentials."""
        return self._vertex()

    @cached_property
    def certificate(self) -> Certificate:  # type: ignore[override]
        """Of the vertex."""
        return self.problem.certify(self.vertex)


def _complete(geometry: Geometry, side: BuiltIn, own: Array, other: Array, weights: Array) -> None:
    """Give the points that have no potential the highest that is feasible."""
    if (missing := np.isinf(own)).any():
        least = np.where(missing, geometry.cheapest(other, 1).least(other), own)
        least = side.capped(least[None], weights[None])[0]
        own[missing] = np.where(least < np.inf, least, 0.0)[missing]
