"""Takes a checked call through the exact solvers, to a result. Importing it imports Numba."""

import numpy as np

from gpuot.api.feasibility import check_feasible
from gpuot.api.posing import Call, Posed, pose
from gpuot.api.progress import reporting
from gpuot.api.result import Result
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.marginals import KL, BuiltIn, Partial
from gpuot.solvers.exact import solve as exact
from gpuot.solvers.exact.problem import Problem
from gpuot.solvers.exact.unbalanced import solve_unbalanced

FLOAT32_BLUR = 2.0**-22


def exact_problem(call: Call, posed: Posed) -> Problem:
    """For weights that were posed on the host."""
    source, target = posed.marginals
    if not isinstance(source, BuiltIn) or not isinstance(target, BuiltIn):
        raise ValueError("marginals of your own need reg: set it to a positive number or 'auto'")
    blur = FLOAT32_BLUR * any(side.single and not side.uniform for side in call.weights)
    if posed.context.mass_ratio is not None:
        blur += 2 * float(np.abs(posed.context.mass_ratio - 1).max())
    return Problem(call.cost.geometry, posed.a, posed.b, source, target, min(blur, posed.aim))


def solve_exact(call: Call, *, debias: bool = False) -> Result:
    """Call it inside `backend.running()`."""
    cost, _, space, settings = call
    if debias and (isinstance(settings.marginals[1], Partial) or not space.is_metric):
        raise ValueError("with no reg, debias cannot be combined with mass or a metric function")
    a, b, (source, target), g, context = posed = pose(call, host=True)
    problem = exact_problem(call, posed)
    with reporting(settings.progress, 0.0, context.tol) as report:
        monitor = Monitor(settings.max_iter, report)
        if not isinstance(source, KL) and not isinstance(target, KL):
            answer = exact.solve_exact(problem, settings.method, posed.aim, monitor, g)
        elif settings.method is None:
            if cost.forbids:
                check_feasible(cost.geometry, (source, target), a, b)
            answer = solve_unbalanced(problem, posed.aim, monitor, g)
        else:
            raise ValueError(f"method={settings.method!r} cannot take KL marginals: leave it out")
    if monitor.left > 0 and float(answer.errors.max()) > posed.aim:
        check_feasible(cost.geometry, (source, target), a, b)
    return Result(answer, monitor, context)
