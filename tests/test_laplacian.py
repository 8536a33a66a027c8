import numpy as np
import pytest

from gpuot.solvers.laplacian import laplacian_solver


@pytest.mark.parametrize(("edges", "decades"), [(0, 0), (250, 9), (3000, 0), (3000, 9)])
def test_solves_to_a_small_error_in_energy(edges, decades, rng):
    tails = rng.integers(300, size=edges)
    heads = (tails + rng.integers(1, 300, size=edges)) % 300
    weights, ground = 10 ** -rng.uniform(0, decades, edges), np.full(300, 1e-9)
    matrix = np.diag(ground)
    for sign, rows, columns in [
        (1, tails, tails),
        (1, heads, heads),
        (-1, tails, heads),
        (-1, heads, tails),
    ]:
        np.add.at(matrix, (rows, columns), sign * weights)
    expected = rng.normal(size=300)
    error = laplacian_solver(tails, heads, weights, ground)(matrix @ expected) - expected
    assert error @ matrix @ error < 1e-6 * expected @ matrix @ expected
