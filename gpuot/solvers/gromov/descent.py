"""Conditional gradient. Each step solves the linearised problem, with its entropy and penalties."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.products import Product
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import KL, BuiltIn, Partial
from gpuot.solvers.gromov.isomorphism import find_isomorphism

MOST_RESTARTS, RESTART_ENTRIES = 12, 60_000  # in all the restarts' plans together
FUSED_RESTART_ENTRIES = 2000  # a cost between the spaces leaves few local optima
DEAR_STARTS = 3  # where each step is an entropic solve
WARM_BELOW = 1e-2  # a step that gained less leaves good potentials for the next
NOISE = 1e-13  # of the terms that cancel in the value


class Linearised(NamedTuple):
    """The solution of a linear problem."""

    plan: Any  # an array, or on the host a SciPy sparse array
    potentials: tuple[Array, Array]
    error: float


type Solver = Callable[[Array, tuple[Array, Array] | None], Linearised]


class Reached(NamedTuple):
    """A stationary point."""

    plan: Array
    value: float
    quadratic: float
    linear: float
    last: Linearised
    residual: float  # what the last step gained, over the value
    monitor: Monitor


@dataclass(frozen=True)
class Problem:
    """`(1 - alpha) <M, P> + alpha GW(P) + reg KL(P | a x b)`, and the marginals' penalties."""

    A: Product
    B: Product
    M: Array | None
    alpha: float
    reg: float
    a: Array
    b: Array
    marginals: tuple[BuiltIn, BuiltIn]
    backend: Backend

    def gradient(self, plan: Any) -> Array:
        """Of GW, which is half the inner product of this with the plan."""
        sent, received, total = plan.sum(axis=1), plan.sum(axis=0), 0.0
        symmetric = self.A.symmetric and self.B.symmetric
        for A, B in [(self.A, self.B)] + [(self.A.T, self.B.T)] * (not symmetric):
            part = B.times(A.times(plan.T).T)
            part *= -2 * (1 + symmetric)
            part += (1 + symmetric) * A.squared_times(sent)[:, None]
            part += (1 + symmetric) * B.squared_times(received)
            part += total
            total = part
        return total

    @cached_property
    def noise(self) -> float:
        """In the quadratic term."""
        return NOISE * float(
            self.a @ self.A.squared_times(self.a) + self.b @ self.B.squared_times(self.b)
        )

    def convex(self, plan: Array) -> tuple[float, float]:
        """`<M, P>`, and the penalties with the entropy."""
        sides = zip(
            self.marginals, (plan.sum(axis=1), plan.sum(axis=0)), (self.a, self.b), strict=True
        )
        rest = sum(
            float(side.penalty(held[None], weights[None])[0]) for side, held, weights in sides
        )
        if self.reg:
            logs = np.where(plan > 0, np.log(plan / self.a[:, None] / self.b), 0.0)
            rest += self.reg * float(np.vdot(plan, logs) - plan.sum() + self.a.sum() * self.b.sum())
        return 0.0 if self.M is None else float(np.vdot(self.M, plan)), rest

    def starts(self, solve: Solver, random: np.random.Generator) -> Iterator[Array]:
        """An isomorphism if there is one, the independent plan, and some at random."""
        a, b, (n, m), backend = self.a, self.b, (len(self.a), len(self.b)), self.backend
        target = self.marginals[1]
        mass = target.mass if isinstance(target, Partial) else float(a.sum())
        matching = find_isomorphism(self.A, self.B, backend.to_host(a), backend.to_host(b), backend)
        if matching is not None:
            plan = np.zeros((n, m), like=a)
            plan[np.arange(n), matching] = a * (mass / a.sum())
            yield plan
        yield solve(
            self._linearised(self.gradient(a[:, None] * b * (mass / a.sum() / b.sum()))), None
        ).plan
        for _ in range(MOST_RESTARTS):
            # The points are matched by their relation to a few pairs, which breaks any symmetry.
            pairs = np.zeros((n, m))
            pairs[random.integers(n, size=2), random.integers(m, size=2)] = mass / 2
            yield solve(self.gradient(backend.asarray(pairs)), None).plan

    def _linearised(self, gradient: Array) -> Array:
        return gradient if self.M is None else self.alpha * gradient + (1 - self.alpha) * self.M

    def solve(
        self, solve: Solver, tol: float, monitor: Monitor, random: np.random.Generator
    ) -> Reached:
        """The best from many starts if it is small. A large one gets another only if it stalls."""
        guided = self.M is not None and self.alpha <= 0.5 and self.M.max() > self.M.min()
        entries = FUSED_RESTART_ENTRIES if guided else RESTART_ENTRIES
        best, wanted = None, 1 + min(entries // (len(self.a) * len(self.b)), MOST_RESTARTS + 1)
        if self.reg or any(isinstance(side, KL) for side in self.marginals):
            wanted = min(wanted, DEAR_STARTS)
        for tried, start in enumerate(self.starts(solve, random), 1):
            reached = self.descend(start, solve, tol, Monitor(monitor.max_iter, monitor.report))
            best = reached if best is None or reached.value < best.value else best
            perfect = best.value <= self.noise and (self.M is None or float(self.M.min()) >= 0)
            if perfect or tried >= wanted + (reached.monitor.used < 3):
                break
        assert best is not None
        return best

    def descend(self, start: Any, solve: Solver, tol: float, monitor: Monitor) -> Reached:
        """From a feasible plan."""
        alpha, plan, gradient, warm = self.alpha, _dense(start), self.gradient(start), None
        quadratic, (linear, rest) = float(np.vdot(gradient, plan)) / 2, self.convex(plan)
        while True:
            value = alpha * quadratic + (1 - alpha) * linear + rest
            solved = solve(self._linearised(gradient), warm)
            other, aim = self.gradient(solved.plan), _dense(solved.plan)
            across, its_own = float(np.vdot(gradient, aim)), float(np.vdot(other, aim)) / 2
            its_linear, its_rest = self.convex(aim)
            # Along the way, the convex terms are at most the line between their ends.
            slope = (
                alpha * (across - 2 * quadratic)
                + (1 - alpha) * (its_linear - linear)
                + its_rest
                - rest
            )
            bend = alpha * (its_own - across + quadratic)
            step = min(max(-slope / (2 * bend), 0.0), 1.0) if bend > 0 else float(slope + bend <= 0)
            if step == 1:
                plan, gradient, quadratic, linear, rest = aim, other, its_own, its_linear, its_rest
            elif step:
                plan, gradient = plan + step * (aim - plan), gradient + step * (other - gradient)
                quadratic, (linear, rest) = float(np.vdot(gradient, plan)) / 2, self.convex(plan)
            quadratic *= quadratic > self.noise
            reached = alpha * quadratic + (1 - alpha) * linear + rest
            residual = max(value - reached - self.noise, 0.0) / max(
                abs(reached), self.noise, 1e-300
            )
            monitor.record(self.reg, residual)
            if residual <= tol or monitor.left <= 0:
                return Reached(plan, reached, abs(quadratic), linear, solved, residual, monitor)
            warm = solved.potentials if self.reg or residual < WARM_BELOW else None


def _dense(plan: Any) -> Array:
    return plan.toarray() if hasattr(plan, "toarray") else plan
