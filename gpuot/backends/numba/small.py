"""Annealed Sinkhorn for problems so small that a Python loop would cost more than the arithmetic.

It only makes the easy progress: Anderson steps on a Gibbs kernel that stays in the cache. What it
cannot finish, it hands back to the solver. Inside, potentials are base-2 exponents.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.numba.mixing import dot, extrapolate
from gpuot.backends.numba.operands import LOG2_E
from gpuot.backends.numba.simd import (
    Vector,
    aligned,
    exp2,
    full,
    lanes,
    largest,
    load,
    load_part,
    log2,
    maximum,
    minimum,
    padded,
    sqrt,
    store,
    total,
)
from gpuot.backends.protocol import History, Rule
from gpuot.jit import helper, kernel

DEPTH = 10
STEPS_PER_STAGE = 250
FLOOR = -450.0  # the product of two factors above this is not denormal
STARVED = 2.0**-380  # a sum below this may have lost terms to the floor
MOST_DRIFT = 200.0  # of a potential from where the kernel was built


class Side(NamedTuple):
    """The vectors of the rows or of the columns, padded with points of no weight."""

    weights: Array
    log_weights: Array
    absorbed: Array  # the potential that is built into the kernel
    potential: Array
    scaling: Array
    sums: Array
    softmin: Array


class Space(NamedTuple):
    """One thread's scratch memory."""

    gibbs: Array
    rows: Side
    columns: Side
    vectors: Array
    history: History
    mixing: Array

    @classmethod
    def allocate(cls, n: int, m: int) -> "Space":
        """Room for one problem."""
        n, m, fields = padded(n, np.float64), padded(m, np.float64), len(Side._fields)
        by_column = aligned((n + fields + 3, m), np.float64)
        by_column[n:] = 0
        gibbs, vectors = by_column[:n], by_column[-3:]
        rows, columns = Side(*np.zeros((fields, n))), Side(*by_column[n:-3])
        history = History.empty(vectors[:1], DEPTH)
        return cls(gibbs, rows, columns, vectors, history, np.empty((DEPTH + 2, DEPTH)))


@helper
def _absorb(cost: Array, scale: float, space: Space) -> None:
    """Build a kernel near the current potential with a one in each row and column, and no more."""
    gibbs, rows, columns = space.gibbs, space.rows, space.columns
    (n, m), width = cost.shape, lanes(gibbs)
    tops = columns.absorbed
    tops[:] = -math.inf
    for i in range(n):
        top = full(-math.inf, gibbs)
        for at in range(0, m, width):
            row = load_part(cost, (i, at), gibbs, m - at)
            exponent = store(gibbs, (i, at), load(columns.potential, at, gibbs) - scale * row)
            top = maximum(exponent + load(columns.log_weights, at, gibbs), top)
        rows.absorbed[i] = -largest(top) if largest(top) > -math.inf else 0.0
        for at in range(0, m, width):
            exponent = load(gibbs, (i, at), gibbs) + rows.absorbed[i]
            store(tops, at, maximum(exponent, load(tops, at, gibbs)))
    for j in range(len(tops)):
        tops[j] = tops[j] if j < m and tops[j] > -math.inf else 0.0
    for i in range(n):
        for at in range(0, m, width):
            exponent = load(gibbs, (i, at), gibbs) + rows.absorbed[i] - load(tops, at, gibbs)
            store(gibbs, (i, at), exp2(minimum(exponent, 0.0), FLOOR))
    for j in range(len(tops)):
        columns.absorbed[j] = columns.potential[j] - tops[j]


@helper
def _rescale(side: Side) -> float:
    """Set the scalings from the potential. They are at most one; returns the log of their unit."""
    like, top = side.scaling, full(-math.inf, side.scaling)
    for at in range(0, len(like), lanes(like)):
        drift = load(side.potential, at, like) - load(side.absorbed, at, like)
        top = maximum(store(like, at, drift + load(side.log_weights, at, like)), top)
    log_unit = largest(top)
    for at in range(0, len(like), lanes(like)):
        store(like, at, exp2(load(like, at, like) - log_unit, FLOOR))
    return float(log_unit)


@helper
def _answer(side: Side, log_unit: float, rule: Rule, answer: Array) -> None:
    """Turn the sums into the softmin, and apply the rule to that."""
    for at in range(0, len(answer), lanes(answer)):
        log_sum = log2(maximum(load(side.sums, at, answer), STARVED)) + log_unit
        softmin = store(side.softmin, at, load(side.absorbed, at, answer) - log_sum)
        store(answer, at, minimum(maximum(rule.slope * softmin, rule.low), rule.high))


@helper
def _mass(side: Side, potential: Array, at: int) -> Vector:
    gap = load(potential, at, potential) - load(side.softmin, at, potential)
    return exp2(minimum(gap + load(side.log_weights, at, potential), 900.0), -900.0)


@helper
def _dual(side: Side, potential: Array, rule: Rule) -> tuple[float, float]:
    """This side's term of the dual objective over `eps`, and the mass that it asks for."""
    mass = full(0.0, potential)
    for at in range(0, len(potential), lanes(potential)):
        mass += _mass(side, potential, at)
    if rule.slope == 1:
        return dot(side.weights, potential, len(potential)) / LOG2_E, total(mass)
    return -total(mass) * rule.slope / (1 - rule.slope), total(mass)


@helper
def _iterate(space: Space, n: int, source: Rule, target: Rule) -> tuple[float, float, float]:
    """Evaluate the column potential: the error, the dual objective and the noise in that."""
    gibbs, rows, columns = space.gibbs, space.rows, space.columns
    plain, residual = space.vectors[0], space.vectors[1]
    log_unit = _rescale(columns)
    for i in range(n):
        rows.sums[i] = dot(gibbs[i], columns.scaling, len(plain))
    _answer(rows, log_unit, source, rows.potential)
    log_unit = _rescale(rows)
    columns.sums[:] = 0
    for i in range(n):
        for at in range(0, len(plain), lanes(plain)):
            added = rows.scaling[i] * load(gibbs, (i, at), plain)
            store(columns.sums, at, load(columns.sums, at, plain) + added)
    _answer(columns, log_unit, target, plain)

    row_term, sent = _dual(rows, rows.potential, source)
    column_term, wanted = _dual(columns, plain, target)
    error = size = full(0.0, plain)
    for at in range(0, len(plain), lanes(plain)):
        mass, potential = _mass(columns, plain, at), load(columns.potential, at, plain)
        error += abs(mass - _mass(columns, columns.potential, at))
        size += mass * abs(potential)
        store(residual, at, (load(plain, at, plain) - potential) * sqrt(mass * (1 / wanted)))
    noise = 1e-14 * (abs(row_term) + abs(column_term) + total(size) + wanted)
    return total(error) / (sent * target.slope), row_term + column_term - wanted, noise


@helper
def _drift(side: Side) -> float:
    """How far the kernel is from the potential, up to a constant."""
    low, high = math.inf, -math.inf
    for at in range(len(side.weights)):
        if side.weights[at] > 0:
            drift = side.potential[at] - side.absorbed[at]
            low, high = min(low, drift), max(high, drift)
    return high - low


@helper
def _run_stage(
    cost: Array, stage: Array, space: Space, max_iter: int, trace: Array
) -> tuple[float, int]:
    """Iterate until the stage's tolerance is met. Returns the error and the iterations taken."""
    scale, tol = LOG2_E / stage[0], stage[1]
    source = Rule(stage[2], stage[3] * scale, stage[4] * scale)
    target = Rule(stage[5], stage[6] * scale, stage[7] * scale)
    potential, plain, safe = space.columns.potential, space.vectors[0], space.vectors[2]
    best, error = -math.inf, math.inf
    space.history.steps[0] = 0
    for step in range(max_iter):
        if step == 0 or (step % 8 == 0 and _drift(space.columns) > MOST_DRIFT):
            _absorb(cost, scale, space)
        error, dual, noise = _iterate(space, len(cost), source, target)
        trace[step] = max(trace[step], error)
        if not error > tol:
            return error, step + 1
        if dual >= best - noise:
            best = dual
            for j in range(len(plain)):
                safe[j] = plain[j]
            extrapolate(space.history, 0, plain, space.vectors[1], space.mixing)
            for j in range(len(plain)):
                potential[j] = plain[j]
        else:
            # Back away from the failed leap, toward the plain step, which always gains.
            space.history.steps[0] = 0
            for j in range(len(plain)):
                potential[j] = safe[j] + 0.25 * (potential[j] - safe[j])
    return math.inf, max_iter


@helper
def _set_weights(side: Side, weights: Array) -> None:
    side.log_weights[:] = -math.inf
    for at in range(len(weights)):
        side.weights[at] = weights[at]
        side.log_weights[at] = math.log2(weights[at])


@helper
def _export(exponents: Array, scale: float, out: Array) -> None:
    for at in range(len(out)):
        out[at] = exponents[at] / scale


@helper
def _starved(side: Side) -> bool:
    least = math.inf
    for at in range(len(side.sums)):
        least = min(least, side.sums[at]) if side.weights[at] > 0 else least
    return least <= STARVED


@kernel
def anneal(
    costs: Array,
    a: Array,
    b: Array,
    stages: Array,
    max_iter: int,
    space: Space,
    out: tuple[Array, ...],
    trace: Array,
) -> None:
    """Take each problem through the stages. `out` is the head of a `Presolved`, with `g` set."""
    g, row_softmin, column_softmin, errors, stages_met = out
    m = costs.shape[2]
    for problem in range(len(a)):
        _set_weights(space.rows, a[problem])
        _set_weights(space.columns, b[problem])
        left = max_iter
        for number in range(len(stages)):
            scale = LOG2_E / stages[number, 0]
            space.columns.potential[:] = 0
            _export(g[problem], 1 / scale, space.columns.potential[:m])
            cost = costs[problem if len(costs) > 1 else 0]
            steps = min(left, STEPS_PER_STAGE)
            error, steps = _run_stage(cost, stages[number], space, steps, trace[number])
            left -= steps
            if not error <= stages[number, 1]:
                break
            stages_met[problem] += 1
            _export(space.columns.potential, scale, g[problem])
            if number == len(stages) - 1 and not (_starved(space.rows) or _starved(space.columns)):
                _export(space.rows.softmin, scale, row_softmin[problem])
                _export(space.columns.softmin, scale, column_softmin[problem])
                errors[problem] = error
