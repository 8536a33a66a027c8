import numpy as np
import pytest
from scipy import sparse

import gpuot
from tests.reference import costs, histogram, linear, plan_of

OPTIONS = [{}, {"unbalanced": 0.5}, {"unbalanced": 0.1, "unbalanced_type": "TV"}, {"mass": 0.6}]


def assert_each_optimal(result, matrices, a, b):
    assert result.converged
    for index, (C, f, g) in enumerate(zip(matrices, *result.potentials, strict=True)):
        P = plan_of((f, g), C, result.reg, a[index], b[index])
        assert abs(P.sum(1) - a[index]).sum() + abs(P.sum(0) - b[index]).sum() <= result.tol
        assert result.value_linear[index] == pytest.approx(linear(P, C))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("problems", "n"), [(3, 20), (9, 20), (9, 520)])
def test_histograms_over_one_cost_match_single_solves(problems, n, options, backend, rng):
    C, a, b = (
        costs(rng.random((n, 2)), rng.random((n, 2))),
        histogram(rng, n),
        histogram(rng, (problems, n)),
    )
    batch = gpuot.solve(C, a, b, 0.02, backend=backend, **options)
    for index in (0, -1):
        single = gpuot.solve(C, a, b[index], 0.02, **options)
        assert batch.value[index] == pytest.approx(single.value, rel=1e-6)
        np.testing.assert_allclose(batch.plan[index], single.plan, atol=1e-6)


@pytest.mark.parametrize("reg", [1e-2, 1e-3, 2e-5])
def test_narrow_histograms_with_empty_bins(reg, rng):
    grid = np.linspace(0, 1, 520)
    a, b = np.exp(-(((grid - rng.random((2, 8, 1))) / 0.03) ** 2))
    a, b = a / a.sum(1, keepdims=True), b / b.sum(1, keepdims=True)
    C = costs(grid, grid)
    assert_each_optimal(gpuot.solve(C, a, b, reg), [C] * 8, a, b)


@pytest.mark.parametrize(
    ("problems", "n", "reg"), [(1, 5, 0.1), (40, 12, 1e-2), (12, 30, 1e-6), (2, 530, 1e-2)]
)
def test_problems_with_their_own_costs(problems, n, reg, backend, rng):
    x, y = rng.random((problems, n, 2)), rng.random((problems, n + 1, 2))
    a, b = histogram(rng, (problems, n)), histogram(rng, (problems, n + 1))
    matrices = np.stack(list(map(costs, x, y)))
    assert_each_optimal(gpuot.solve_sample(x, y, a, b, reg=reg, backend=backend), matrices, a, b)
    assert_each_optimal(gpuot.solve(matrices, a, b, reg, backend=backend), matrices, a, b)


def test_sparse_cost_with_many_histograms(backend, rng):
    C, a, b = rng.random((6, 7)) + 0.1, histogram(rng, (10, 6)), histogram(rng, (10, 7))
    assert_each_optimal(
        gpuot.solve(sparse.csr_array(C), a, b, 0.05, backend=backend), [C] * 10, a, b
    )


def test_every_field_has_the_batch_axis(backend, rng):
    x, y, v = rng.random((3, 5, 2)), rng.random((6, 2)), rng.random((3, 6))
    batch = gpuot.solve_sample(x, y, reg=0.1, debias=True, tol=1e-10, backend=backend)
    single = gpuot.solve_sample(x[1], y, reg=0.1, debias=True, tol=1e-10)
    for field in ("value", "value_linear", "potential_a", "plan", "marginal_a", "marginal_b"):
        actual, expected = getattr(batch, field)[1], getattr(single, field)
        if field == "potential_a":  # up to its free constant
            actual, expected = actual - actual[0], expected - expected[0]
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    np.testing.assert_allclose([side[1] for side in batch.bounds], single.bounds, atol=1e-8)
    np.testing.assert_allclose(batch.apply(v)[1], single.apply(v[1]), atol=1e-9)
    np.testing.assert_allclose(batch.apply(v[0])[1], single.apply(v[0]), atol=1e-9)
    np.testing.assert_allclose(batch.map(y)[1], single.map(y), atol=1e-8)
    np.testing.assert_allclose(batch.interpolate(0.3)[1], single.interpolate(0.3), atol=1e-8)
    np.testing.assert_allclose(batch.sparse_plan[1].toarray(), single.plan, atol=1e-9)
    assert list(batch.push(list("abcde"))[1]) == list(single.push(list("abcde")))
    assert batch.sample(4).shape == (3, 4, 2)
    assert batch.marginal_errors.max() == batch.marginal_error


def test_a_mass_mismatch_names_its_problem():
    with pytest.raises(ValueError, match="mass 2 in problem 1"):
        gpuot.solve(np.eye(2), b=[[0.5, 0.5], [1, 1]], reg=1)
