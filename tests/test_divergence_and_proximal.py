import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import gpuot
from tests.reference import costs, exact, histogram


@pytest.mark.parametrize("n", [20, 700])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shift", [0.0, 2.0**-13, 0.5])
def test_divergence_of_a_translate_is_its_squared_shift(n, dtype, shift, rng):
    x = (rng.integers(1024, size=(n, 2)) / 1024).astype(dtype)
    result = gpuot.solve_sample(x, x + dtype(shift), reg=0.01, debias=True)
    assert result.converged
    assert result.value == pytest.approx(2 * shift**2, rel=1e-3, abs=1e-13)


@pytest.mark.parametrize("n", [11, 560])
@pytest.mark.parametrize("rho", [0.4, (np.inf, 0.4)])
def test_unbalanced_divergence_follows_its_definition(n, rho, backend, rng):
    x, y, a, b = rng.random((n, 2)), rng.random((n, 2)), histogram(rng, n, 1.5), histogram(rng, n)

    def value(*arguments, **options):
        return gpuot.solve_sample(
            *arguments, reg=0.05, unbalanced=rho, backend=backend, **options
        ).value

    expected = value(x, y, a, b) - value(x, x, a, a) / 2 - value(y, y, b, b) / 2 + 0.05 * 0.5**2 / 2
    assert value(x, y, a, b, debias=True) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("n", [8, 80, 560])
def test_proximal_steps_find_the_assignment(n, rng):
    x, y = rng.random((n, 2)), rng.random((n, 2))
    C = costs(x, y)
    optimum = C[linear_sum_assignment(C)].mean()
    result = gpuot.solve_sample(x, y, reg=0.1, method="proximal")
    assert (result.converged, result.method) == (True, "proximal")
    assert result.bounds[0] <= optimum <= result.bounds[1] <= result.bounds[0] * (1 + 1.1e-6)
    assert result.value == pytest.approx(optimum, rel=1e-6)
    assert (result.plan * C).sum() == pytest.approx(optimum, rel=1e-5)


@pytest.mark.parametrize("mass", [None, 0.4])
def test_proximal_steps_solve_a_batch_of_linear_programs(mass, backend, rng):
    C, a, b = rng.random((3, 14, 9)), histogram(rng, 14), histogram(rng, 9)
    result = gpuot.solve(C, a, b, 1.0, method="proximal", mass=mass, backend=backend)
    np.testing.assert_allclose(result.value, [exact(each, a, b, mass) for each in C], rtol=1e-6)


def test_proximal_steps_go_past_what_float32_resolves(rng):
    x, y = rng.random((2, 600, 2), np.float32)
    C = costs(x, y)
    r = gpuot.solve_sample(x, y, method="proximal")
    assert r.value == pytest.approx(C[linear_sum_assignment(C)].mean(), rel=1e-4)


def test_proximal_steps_cut_short_say_so(rng):
    with pytest.warns(gpuot.ConvergenceWarning, match="max_iter=20"):
        result = gpuot.solve(rng.random((30, 30)), reg=1.0, method="proximal", max_iter=20)
    assert not result.converged
