"""Chooses where the Sinkhorn loop starts, and how a batch goes through it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Stage, Sweep
from gpuot.geometry.base import Coarse
from gpuot.geometry.gibbs import GibbsKernel
from gpuot.geometry.scale import spread
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.annealing import COOLING, Annealer, schedule
from gpuot.solvers.entropic.marginals import KL, TV, Exact
from gpuot.solvers.entropic.problem import Iterate, Problem

import os
COLD_START = float(os.environ.get("COLD", 1 / 30))  # of the cost's spread: the eps that is easy from a flat potential
RES = float(os.environ.get("RES", 0.1))
WARM_STEPS = 30  # before a warm start is given up as a bad one
SHARED_FROM = 8  # histograms, from which one kernel and matrix products beat one solve each
SHARED_STEPS = 300
COARSE_TOL = 3e-3
COARSE_STEPS = 400


class Task(NamedTuple):
    """What stays the same for a whole batch."""

    reg: float
    tol: float
    spread: float

    def stages(self, start: float) -> list[tuple[float, float]]:
        """The annealing schedule from `start`."""
        return schedule(start, self.reg, self.tol)

    def annealer(self, problem: Problem, monitor: Monitor, shared_kernel: bool = False) -> Annealer:
        """An annealer that leaves float32 alone where `eps` dwarfs the cost."""
        return Annealer(problem, monitor, 10 * self.spread, shared_kernel)


def solve(problem: Problem, reg: float, tol: float, monitor: Monitor, g: Array | None = None) -> Iterate:
    """Solve a batch, from the column potential `g` if that turns out to be a good start."""
    task = Task(reg, tol, spread(problem.geometry, reg))
    if problem.symmetric and g is None:
        g = np.zeros_like(problem.target.weights)
    stages = task.stages(COLD_START * task.spread if g is None else reg)
    together, starts = _together(problem, task, monitor, g, stages)
    if together is None:
        alone = [_alone(problem.single(i), task, monitor.branch(), *starts(i)) for i in range(problem.size)]
        return Iterate._make(map(np.concatenate, zip(*alone, strict=True)))

    unfinished = np.flatnonzero(~(problem.geometry.backend.to_host(together.error) <= tol))
    if len(unfinished) and monitor.left > 0:
        together = Iterate._make(field.copy() for field in together)
        for index in unfinished.tolist():
            finished = _alone(problem.single(index), task, monitor.branch(), *starts(index))
            for whole, part in zip(together, finished, strict=True):
                whole[index] = part[0]
    return together


def _together(problem, task, monitor, g, stages):
    geometry, (a, b) = problem.geometry, (problem.source.weights, problem.target.weights)
    start = _flat_start(problem) if g is None else g

    def given(index):
        return (None, None) if g is None else (g[index : index + 1], None)

    rules = [(problem.source.marginal.rule(eps), problem.target.marginal.rule(eps)) for eps, _ in stages]
    if None not in rules[0] and monitor.left > 1:
        table = [Stage(*stage, *pair) for stage, pair in zip(stages, rules, strict=True)]
        steps = monitor.left - 1 if g is None else min(monitor.left - 1, 3 * WARM_STEPS)
        presolved = geometry.presolve(a, b, start, table, steps)
        if presolved is not None:
            for stage, error in presolved.trace:
                monitor.record(stages[stage][0], error)
            sweep = Sweep(presolved.row_softmin, presolved.column_softmin, np.where(presolved.error < np.inf, 0.0, np.inf))

            def reached(index):
                met = int(presolved.stages_met[index])
                if met == 0:
                    return given(index)
                return presolved.g[index : index + 1], stages[met - 1][0]

            return problem.assess(presolved.g, sweep, task.reg), reached
    if problem.size >= SHARED_FROM and GibbsKernel.fits(geometry):
        return task.annealer(problem, monitor, True).anneal(start, stages, SHARED_STEPS), given
    return None, given


def _alone(problem: Problem, task: Task, monitor: Monitor, g: Array | None, eps: float | None) -> Iterate:
    """Solve one problem, from `g` if given: a solution at `eps`, or a guess if that is None."""
    geometry, coarse = problem.geometry.prepare(problem.source.weights, problem.target.weights)
    problem = replace(problem, geometry=geometry)
    if g is not None and eps is None:
        warm = task.annealer(problem, monitor).stage(g, task.reg, task.tol, WARM_STEPS)
        error = float(warm.error[0])
        if error <= task.tol or monitor.left <= 0:
            return warm
        g = None
    problem = replace(problem, symmetric=False)
    if g is None or eps is None:
        if coarse is not None and problem.built_in:
            g, eps = _coarse_start(problem, task, coarse)
        else:
            g, eps = _flat_start(problem), COLD_START * task.spread
    return task.annealer(problem, monitor).anneal(g, task.stages(eps), monitor.left)


def _flat_start(problem: Problem) -> Array:
    """The constant potential at which two soft marginals of unequal mass would agree."""
    source, target = problem.source, problem.target
    g = np.zeros_like(target.weights)
    soft = [side.marginal for side in (source, target) if isinstance(side.marginal, KL | TV)]
    if not soft or not problem.built_in:
        return g
    imbalance = np.log(source.weights.sum(axis=1) / target.weights.sum(axis=1))[:, None]
    if isinstance(soft[0], KL):
        return np.add(g, imbalance / sum(1 / marginal.rho for marginal in soft))
    sign = np.where(np.abs(imbalance) > 1e-12, np.sign(imbalance), 0.0)
    return np.add(g, sign * min(marginal.rho for marginal in soft))


def _coarse_start(problem: Problem, task: Task, coarse: Coarse) -> tuple[Array, float]:
    """A potential from the coarse problem, and the least `eps` at which it is a good one."""
    small, backend = problem.on(coarse.geometry, coarse.a, coarse.b), problem.geometry.backend
    eps = max(task.reg, task.spread / 100)
    solved = solve(small, eps, COARSE_TOL, Monitor(COARSE_STEPS))
    if task.reg < task.spread / 20:
        # Below the gap between a row's best few columns, a coarse plan says nothing new.
        (block,) = coarse.geometry.blocks(np.arange(coarse.a.shape[1]))
        prices = backend.to_host(block.costs[0] - solved.plain)
        best = np.partition(prices, (0, min(3, prices.shape[1] - 1)), axis=1)[:, :4]
        finest = max(task.reg, RES * float(np.median(best[:, -1] - best[:, 0])))
        if not eps / 1.5 < finest < eps * 1.5 or finest == task.reg != eps:
            eps = finest
            solved = solve(small, eps, COARSE_TOL, Monitor(COARSE_STEPS), solved.plain)
    softmin = coarse.bridge.softmin(small.source.fold(solved.f, eps), eps)
    return problem.target.update(softmin, eps), eps
