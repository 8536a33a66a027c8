"""Takes a batch through the Sinkhorn loop: together while that pays, then one problem at a time."""

from dataclasses import replace

import numpy as np

from gpuot.backends.protocol import Stage, Sweep
from gpuot.geometry.gibbs import GibbsKernel
from gpuot.geometry.scale import spread
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.annealing import Annealer, Task
from gpuot.solvers.entropic.problem import Iterate, Problem
from gpuot.solvers.entropic.pyramid import Pyramid
from gpuot.solvers.entropic.starts import Start, coarse_start, flat_start

GUESS_STEPS = 30  # before a warm start is given up as a bad one
SHARED_FROM = 8  # histograms, from which matrix products with one kernel beat a solve each
SHARED_STEPS = 200
COARSE_TOL, COARSE_STEPS = 3e-3, 1000

type Together = tuple[Iterate, dict[int, Start]]


def solve(
    problem: Problem,
    reg: float,
    tol: float,
    monitor: Monitor,
    start: Start | None = None,
    *,
    settles_for: float = 0.0,
) -> Iterate:
    """Solve a batch. The iterate's `error` says which problems met `tol`.

    `settles_for` is for a coupled batch: see `Annealer`.
    """
    problem = replace(problem, geometry=problem.geometry.accurate_to(tol))
    task = Task(reg, tol, spread(problem.geometry, reg, by_row=problem.balanced))
    if problem.symmetric and start is None:
        start = Start(np.zeros_like(problem.target.weights, order="C"))

    def alone(index: int, start: Start | None) -> Iterate:
        return _alone(problem.single(index), task, monitor.branch(), start)

    if problem.coupled:
        return _in_step(problem, task, monitor, start, monitor.left, settles_for)
    together = _presolved(problem, task, monitor, start)
    if together is None and _better_in_step(problem):
        together = _in_step(problem, task, monitor, start, SHARED_STEPS), {}
    if together is None:
        parts = [alone(index, start and start.single(index)) for index in range(problem.size)]
        iterate = Iterate._make(map(np.concatenate, zip(*parts, strict=True)))
    else:
        iterate, reached = together
        unfinished = np.flatnonzero(~(problem.geometry.backend.to_host(iterate.error) <= tol))
        if len(unfinished) and monitor.left > 0:
            iterate = Iterate._make(field.copy() for field in iterate)
            for index in unfinished.tolist():
                finished = alone(index, reached.get(index) or (start and start.single(index)))
                for whole, part in zip(iterate, finished, strict=True):
                    whole[index] = part[0]
    monitor.join()
    return iterate


def _presolved(
    problem: Problem, task: Task, monitor: Monitor, start: Start | None
) -> Together | None:
    """Small problems, in the backend's own loop, with where each unfinished one got to."""
    source, target = problem.source, problem.target
    g, first_eps = start or flat_start(problem, task)
    stages = []
    for eps, tol in task.stages(first_eps or task.reg):
        row_rule, column_rule = source.marginal.rule(eps), target.marginal.rule(eps)
        if row_rule is None or column_rule is None or monitor.left < 2:
            return None
        stages.append(Stage(eps, tol, row_rule, column_rule))
    presolved = problem.geometry.presolve(
        source.weights, target.weights, g, stages, monitor.left - 1
    )
    if presolved is None:
        return None
    for stage, error in presolved.trace[: monitor.left - 1]:
        monitor.record(stages[stage].eps, error)
    unknown = np.where(presolved.error < np.inf, 0.0, np.inf)
    sweep = Sweep(presolved.row_softmin, presolved.column_softmin, unknown)
    reached = {
        index: Start(presolved.g[index : index + 1], stages[met - 1].eps)
        for index, met in enumerate(presolved.stages_met.tolist())
        if met
    }
    return problem.assess(presolved.g, sweep, task.reg), reached


def _shares_a_kernel(problem: Problem) -> bool:
    many = problem.size >= SHARED_FROM or problem.coupled
    return many and not problem.geometry.backend.on_device and GibbsKernel.fits(problem.geometry)


def _better_in_step(problem: Problem) -> bool:
    """On a device, on a grid, or where it is many histograms over one cost."""
    geometry = problem.geometry
    return problem.size > 1 and (
        geometry.backend.on_device or geometry.coarser() is not None or _shares_a_kernel(problem)
    )


def _in_step(
    problem: Problem,
    task: Task,
    monitor: Monitor,
    start: Start | None,
    steps: int,
    settles_for: float = 0.0,
) -> Iterate:
    pyramid = Pyramid.under(replace(problem, symmetric=False), task)
    g, eps = start or (pyramid.start if pyramid else flat_start(problem, task))
    annealer = Annealer(problem, task, monitor, pyramid, settles_for, _shares_a_kernel(problem))
    return annealer.anneal(g, eps or task.reg, steps)


def _alone(problem: Problem, task: Task, monitor: Monitor, start: Start | None) -> Iterate:
    geometry, coarse = problem.geometry.prepare(problem.source.weights, problem.target.weights)
    problem = replace(problem, geometry=geometry)
    general = replace(problem, symmetric=False)
    pyramid = Pyramid.under(general, task)
    if start is not None and start.eps is None:
        annealer = Annealer(problem, task, monitor, pyramid, maybe_solved=not problem.symmetric)
        guessed = annealer.anneal(start.g, task.reg, GUESS_STEPS)
        error, rounding = float(guessed.error[0]), float(guessed.rounding[0])
        if error <= task.tol or monitor.left <= 0:
            return guessed
        nearly = error < 1e-4 and rounding < task.tol
        start = Start(guessed.g, task.reg) if nearly else None
    if start is None and coarse is not None and problem.built_in:
        start = coarse_start(general, task, coarse, _roughly)
    g, eps = start or (pyramid.start if pyramid else flat_start(general, task))
    return Annealer(general, task, monitor, pyramid).anneal(g, eps or task.reg, monitor.left)


def _roughly(problem: Problem, eps: float, start: Start | None) -> Iterate:
    return solve(problem, eps, COARSE_TOL, Monitor(COARSE_STEPS), start)
