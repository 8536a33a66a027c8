"""Solves for a debiased barycenter.

Finding its factor is a deconvolution. Where the blur is a cell or less, that is soon done. Where it
is wider, detail finer than the blur hardly shows in any residual, and thousands of steps would only
turn it to spikes. So that detail is taken from a barycenter at a smaller `eps`, and sharpening may
end at a stall once its error is below the root of `tol`. The marginals are then brought to `tol`.
"""

import math
from dataclasses import replace

import numpy as np

from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.barycenter import DebiasedBarycenter
from gpuot.solvers.entropic.problem import TINY, Iterate, Problem, Side
from gpuot.solvers.entropic.solve import solve
from gpuot.solvers.entropic.starts import Start

MOST_COOLING = 64  # from `reg` to the barycenter that gives the detail
SLOW = 0.8  # a round that leaves more of the error has stalled
START_TOL, START_STEPS = 1e-4, 100


def blur_limit(tol: float) -> float:
    """The error of the factor at which a stall may end the sharpening."""
    return max(math.sqrt(tol), tol)


def solve_debiased(
    problem: DebiasedBarycenter, reg: float, tol: float, monitor: Monitor, step_cost: float
) -> Iterate:
    """`step_cost` is that of the shortest move. The iterate's error is of the marginals alone."""
    start, enough, blur = None, tol, math.inf
    # Well under a cell the factor hardly matters, and the plans need all of the loop's safeguards.
    if reg > step_cost / 2 and monitor.left > 1:
        sharp_eps, enough = max(step_cost, reg / MOST_COOLING), blur_limit(tol)
        start = _detailed_start(problem, sharp_eps, reg) if reg > 1.5 * sharp_eps else None
        most = replace(monitor, max_iter=monitor.max_iter - 1)  # one step measures the marginals
        start = Start(solve(problem, reg, tol, most, start, settles_for=enough / 2).g, reg)
        monitor.join()
    while True:
        iterate = solve(replace(problem, sharpening=False), reg, tol, monitor, start)
        last, (gap, error) = blur, problem.blur(iterate, reg)
        blur = float(error)
        settled = blur <= enough or SLOW * last < blur <= blur_limit(tol)
        if settled or monitor.left <= 0 or not float(iterate.error.max()) <= tol:
            return iterate
        start = Start(iterate.plain + gap / 2, reg)


def _detailed_start(problem: DebiasedBarycenter, sharp_eps: float, eps: float) -> Start:
    """The potentials at `eps` between the inputs and their barycenter at `sharp_eps`."""
    sharp = solve(problem, sharp_eps, START_TOL, Monitor(START_STEPS), settles_for=math.inf)
    centre, (marginal, inputs) = (
        problem.centre(sharp, sharp_eps) + TINY,
        (problem.source.marginal, problem.source.weights),
    )
    if problem.shared.rho == math.inf:
        centre *= inputs[0].sum() / centre.sum()
    copies, one = Side(marginal, np.repeat(centre, len(inputs), axis=0)), Side(marginal, centre)
    across, within = (
        solve(each, eps, START_TOL / 10, Monitor(START_STEPS))
        for each in (
            Problem(problem.geometry, problem.source, copies),
            Problem(problem.geometry, one, one, symmetric=True),
        )
    )
    factor = one.fold((within.f + within.plain) / 2, eps)
    return Start(across.plain - problem.factor(across.plain) + factor, eps)
