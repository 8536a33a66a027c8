"""Small dense algebra: a Cholesky solve, and the Anderson step built on it."""

import math

from gpuot.backends.costs import Array
from gpuot.backends.numba.simd import full, lanes, load, load_part, total
from gpuot.backends.protocol import ANDERSON_RIDGE, History
from gpuot.jit import helper, kernel


@helper
def dot(left: Array, right: Array, size: int) -> float:
    """The inner product of the first `size` entries."""
    rest = size % lanes(left)
    product = full(0.0, left)
    for at in range(0, size - rest, lanes(left)):
        product += load(left, at, left) * load(right, at, left)
    product += load_part(left, size - rest, left, rest) * load_part(right, size - rest, left, rest)
    return float(total(product))


@helper
def _cholesky_solve(matrix: Array, vector: Array, size: int) -> None:
    """Solve in place from the lower triangle. An unknown whose pivot is lost gets zero."""
    for j in range(size):
        pivot = matrix[j, j] - dot(matrix[j], matrix[j], j)
        inverse = matrix[j, j] = 1 / math.sqrt(pivot) if pivot > 0 else 0.0
        vector[j] = (vector[j] - dot(matrix[j], vector, j)) * inverse
        for i in range(j + 1, size):
            entry = (matrix[i, j] - dot(matrix[i], matrix[j], j)) * inverse
            matrix[i, j] = entry if abs(entry) > 1e-100 else 0.0  # denormals are slow
    for i in range(size - 1, -1, -1):
        vector[i] *= matrix[i, i]
        for j in range(i):
            vector[j] -= matrix[i, j] * vector[i]


@kernel
def solve_all(matrices: Array, vectors: Array) -> None:
    """Overwrite each vector with its solution, and each matrix with its factor."""
    for problem in range(len(vectors)):
        _cholesky_solve(matrices[problem], vectors[problem], vectors.shape[1])


@helper
def extrapolate(
    history: History, problem: int, output: Array, residual: Array, scratch: Array
) -> None:
    """One problem's Anderson step, in place in `output`. `scratch` is (depth + 2, depth)."""
    outputs, residuals, gram = (
        history.outputs[problem],
        history.residuals[problem],
        history.gram[problem],
    )
    depth, size = outputs.shape
    newest = history.steps[problem] % depth
    history.steps[problem] += 1
    used = min(history.steps[problem], depth)
    for at in range(size):
        outputs[newest, at] = output[at]
        residuals[newest, at] = residual[at]
    for slot in range(used):
        gram[newest, slot] = gram[slot, newest] = dot(residuals[slot], residual, size)

    scale, mix = scratch[depth], scratch[depth + 1]
    for i in range(used):
        mix[i] = scale[i] = 1 / math.sqrt(gram[i, i]) if gram[i, i] > 0 else 0.0
        for j in range(i):
            scratch[i, j] = gram[i, j] * scale[i] * scale[j]
        scratch[i, i] = 1 + ANDERSON_RIDGE
    _cholesky_solve(scratch, mix, used)
    whole = max(dot(mix, scale, used), 1e-300)
    for slot in range(used):
        share = mix[slot] * scale[slot] / whole
        for at in range(size):
            output[at] += share * (outputs[slot, at] - outputs[newest, at])


@kernel
def extrapolate_all(
    start: int, stop: int, history: History, outputs: Array, residuals: Array, scratch: Array
) -> None:
    """`extrapolate` for a range of problems."""
    for problem in range(start, stop):
        extrapolate(history, problem, outputs[problem], residuals[problem], scratch)
