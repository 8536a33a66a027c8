"""Transport with a KL marginal and no entropy, which is no linear program.

Proximal steps find the marginals, and a lower bound. The simplex then finds the best plan between
those marginals, which is sparse, and whose objective is the upper bound.
"""

from dataclasses import replace

import numpy as np

from gpuot.backends.costs import Array
from gpuot.geometry.scale import automatic_reg
from gpuot.solvers.driver import Monitor
from gpuot.solvers.entropic.bounds import feasible_pair
from gpuot.solvers.entropic.marginals import Exact
from gpuot.solvers.entropic.proximal import solve_proximal
from gpuot.solvers.entropic.starts import Start
from gpuot.solvers.exact.answer import ExactAnswer
from gpuot.solvers.exact.problem import Problem
from gpuot.solvers.exact.solve import solve_exact


def solve_unbalanced(
    problem: Problem, tol: float, monitor: Monitor, g: Array | None
) -> ExactAnswer:
    """`g` is a guess of the column potentials."""
    backend, blurred = problem.geometry.backend, problem.entropic()
    reg = automatic_reg(problem.geometry, blurred.source.weights, blurred.target.weights)
    start = None if g is None else Start(backend.asarray(g))
    solution, _, upper, gap, best = solve_proximal(blurred, reg, tol, monitor, start)
    f, g = map(backend.to_host, feasible_pair(blurred, best, solution.eps))

    sent, received = map(backend.to_host, (solution.plan.row_sums(), solution.plan.T.row_sums()))
    sent = problem.a if isinstance(problem.source, Exact) else sent
    received = problem.b if isinstance(problem.target, Exact) else received
    # Where all mass is destroyed, a trace of it is left to give the simplex a problem.
    sent, received = (
        np.maximum(side, 1e-200 * given)
        for side, given in ((sent, problem.a), (received, problem.b))
    )
    ratio = sent.sum(axis=1, keepdims=True) / received.sum(axis=1, keepdims=True)
    if isinstance(problem.target, Exact):
        sent = sent / ratio
    else:
        received = received * ratio
    between = replace(problem, a=sent, b=received, source=Exact(), target=Exact(), blur=tol)
    vertex = solve_exact(between, "simplex", tol, Monitor(monitor.max_iter), g).vertex
    vertex = vertex._replace(f=np.ascontiguousarray(f), g=np.ascontiguousarray(g))
    answer = ExactAnswer("proximal and simplex", problem, vertex, problem.certify(vertex))
    # The proximal steps hold a value of nearly zero to an absolute gap, which holds here too.
    gaps = np.where(answer.value <= backend.to_host(upper), backend.to_host(gap), np.inf)
    answer.gap = float(np.fmin(gaps, answer.certificate.gap).max())
    return answer
