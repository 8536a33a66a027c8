"""An entropic solve, as a result sees it."""

import functools

import numpy as np

from gpuot.backends.costs import Array
from gpuot.solvers.answer import Answer
from gpuot.solvers.entropic.bounds import contraction, lower_bound, upper_bound
from gpuot.solvers.entropic.plan import Plan, Solution
from gpuot.solvers.entropic.proximal import Certified


class EntropicAnswer(Answer):
    """It describes the first solution. The others count toward the error."""

    def __init__(self, method: str, value: Array, solutions: list[Solution]) -> None:
        self.method, self.value, self.solutions = method, value, solutions
        self.reg = solutions[0].eps
        self.errors = functools.reduce(np.maximum, (each.iterate.error for each in solutions))
        self._potentials = solutions[0].potentials()

    @property
    def rounding(self) -> float:  # type: ignore[override]
        return max(float(each.iterate.rounding.max()) for each in self.solutions)

    @property
    def plan(self) -> Plan:
        return self.solutions[0].plan

    def cost(self) -> Array:
        return self.plan.cost()

    def potentials(self) -> tuple[Array, Array]:
        return self._potentials

    def bounds(self) -> tuple[Array, Array]:
        solution = self.solutions[0]
        lower = lower_bound(solution.problem, solution.iterate.plain, solution.eps)
        return lower, upper_bound(solution)

    def contraction(self) -> float | None:
        return contraction(self.solutions[0])


class ProximalAnswer(EntropicAnswer):
    """Its value is the upper bound."""

    rounding = np.inf  # nothing else stops it before `max_iter`

    def __init__(self, certified: Certified) -> None:
        super().__init__("proximal", certified.upper, [certified.solution])
        self.gap, self._bounds = float(certified.gap.max()), (certified.lower, certified.upper)

    def bounds(self) -> tuple[Array, Array]:
        return self._bounds
