"""Takes a checked call through the entropic solvers, to a result."""

import numpy as np

from gpuot.api.feasibility import check_feasible
from gpuot.api.inputs import positive
from gpuot.api.options import Settings
from gpuot.api.placement import on_host
from gpuot.api.posing import Call, Reg, pose
from gpuot.api.progress import reporting
from gpuot.api.result import Result
from gpuot.api.storage import Checkpoint
from gpuot.geometry.base import evenly
from gpuot.geometry.scale import automatic_reg
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic import solve as entropic
from gpuot.solvers.entropic.answer import EntropicAnswer, ProximalAnswer
from gpuot.solvers.entropic.divergence import solve_divergence
from gpuot.solvers.entropic.marginals import BuiltIn, Partial
from gpuot.solvers.entropic.plan import Solution
from gpuot.solvers.entropic.problem import Problem, Side
from gpuot.solvers.entropic.proximal import solve_proximal
from gpuot.solvers.entropic.starts import Start


def solve_entropic(call: Call, reg: Reg, *, debias: bool = False) -> Result:
    """Call it inside `backend.running()`."""
    cost, _, space, settings = call
    method = settings.method or "sinkhorn"
    if debias:
        check_debias(settings)
    a, b, marginals, g, context = posed = pose(call)
    if cost.forbids:
        check_feasible(cost.geometry, marginals, a, b)

    problem = Problem(
        cost.geometry.for_result(posed.aim), Side(marginals[0], a), Side(marginals[1], b)
    )
    start, aim = None if g is None else Start(g), posed.aim
    eps = read_reg("auto" if is_exact(reg) and method == "proximal" else reg, problem)
    checkpoint = _checkpoint(call, problem, eps)
    if checkpoint and (kept := checkpoint.restore()):
        start = Start(settings.backend.asarray(kept[0]), kept[1])
    with reporting(settings.progress, eps, context.tol) as report:
        monitor = Monitor(settings.max_iter, report, keep=checkpoint)
        answer: EntropicAnswer
        if method == "proximal":
            answer = ProximalAnswer(solve_proximal(problem, eps, aim, monitor, start))
        elif debias:
            divergence = solve_divergence(problem, space.within(), eps, aim, monitor, start)
            answer = EntropicAnswer(method, *divergence)
        else:
            solution = Solution(problem, entropic.solve(problem, eps, aim, monitor, start), eps)
            answer = EntropicAnswer(method, solution.value, [solution])
            if checkpoint:
                checkpoint(solution.g, eps, last=True)
    return Result(answer, monitor, context)


def check_debias(settings: Settings) -> None:
    """Refuse the options under which a divergence has no meaning."""
    if settings.method == "proximal" or isinstance(settings.marginals[1], Partial):
        raise ValueError("debias cannot be combined with mass or with method='proximal'")
    if not all(isinstance(side, BuiltIn) for side in settings.marginals):
        raise ValueError("debias cannot be combined with marginals of your own")


def _checkpoint(call: Call, problem: Problem, eps: float) -> Checkpoint | None:
    if call.settings.checkpoint is None:
        return None
    if problem.size > 1 or not problem.built_in:
        raise ValueError("checkpoint takes one problem, not a batch, and no marginals of your own")
    (_, n, m), sides = problem.geometry.shape, (problem.source, problem.target)
    costs = problem.geometry.probe(evenly(n, 64), evenly(m, 64))
    weights = (on_host(side.weights) for side in sides)
    return Checkpoint.of(
        call.settings.checkpoint, costs, *weights, f"{eps:.6g}", call.settings.marginals
    )


def is_exact(reg: Reg) -> bool:
    """Whether this asks for no regularisation."""
    return reg is None or (not isinstance(reg, str | bool) and np.ndim(reg) == 0 and reg == 0)


def read_reg(reg: Reg, problem: Problem) -> float:
    """A positive number, picked from the cost if need be."""
    if isinstance(reg, str) and reg != "auto":
        raise ValueError(f"reg must be a positive number or 'auto', not {reg!r}")
    if isinstance(reg, str):
        return automatic_reg(problem.geometry, problem.source.weights, problem.target.weights)
    if is_exact(reg):
        raise ValueError(
            f"reg={reg} asks for exact transport, but this method is entropic: "
            "set reg to a positive number or 'auto'"
        )
    return positive(reg, "reg")
