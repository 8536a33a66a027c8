"""Unbalanced, partial and user-defined marginals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import kl_div

import gpuot
from tests.reference import (
    assert_optimal_clipped,
    assert_optimal_kl,
    costs,
    exact,
    histogram,
    objective,
    primal_optimum,
)


@pytest.fixture
def tiny(rng):
    return rng.random((3, 4)), histogram(rng, 3, 1.3), histogram(rng, 4, 0.8)


def check_partial(result, C, a, b, mass):
    limits = (-np.inf, 0), (-np.inf, result.potential_b[b > 0].max())
    P = assert_optimal_clipped(result, C, a, b, limits)
    assert P.sum() == pytest.approx(mass, rel=result.tol)
    return P


def test_kl_between_two_points_closed_form(backend):
    cost, a, b, reg, rho = 0.7, 2.0, 0.5, 0.1, (1.5, 0.4)
    log_mass = (reg * np.log(a * b) + rho[0] * np.log(a) + rho[1] * np.log(b) - cost) / (
        reg + sum(rho)
    )
    result = gpuot.solve([[cost]], [a], [b], reg, unbalanced=rho, tol=1e-10, backend=backend)
    assert result.plan[0, 0] == pytest.approx(np.exp(log_mass))
    assert result.value == pytest.approx(
        reg * a * b + rho[0] * a + rho[1] * b - (reg + sum(rho)) * np.exp(log_mass)
    )


def test_kl_matches_a_general_solver(tiny, backend):
    C, a, b = tiny
    expected = primal_optimum(
        C, a, b, 0.2, lambda p, q: 0.7 * kl_div(p, a).sum() + 0.3 * kl_div(q, b).sum()
    )
    assert gpuot.solve(C, a, b, 0.2, unbalanced=(0.7, 0.3), backend=backend).value == pytest.approx(
        expected
    )


def test_tv_matches_a_general_solver(tiny, backend):
    C, a, b = tiny
    expected = primal_optimum(
        C, a, b, 0.2, lambda p, q: 0.2 * (abs(p - a).sum() + abs(q - b).sum())
    )
    result = gpuot.solve(C, a, b, 0.2, unbalanced=0.2, unbalanced_type="TV", backend=backend)
    assert result.value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mass", [0.1, 0.7, 0.8])
def test_partial_matches_a_general_solver(tiny, mass, backend):
    C, a, b = tiny
    expected = primal_optimum(
        C, a, b, 0.2, constraints=lambda p, q: np.append(a - p, b - q), mass=mass
    )
    assert gpuot.solve(C, a, b, 0.2, mass=mass, backend=backend).value == pytest.approx(expected)


@pytest.mark.parametrize("n", [25, 600])
@pytest.mark.parametrize("reg", [1e-2, 2e-6])
@pytest.mark.parametrize("rho", [(0.05, 0.05), (300, 100), (np.inf, 1.0), (0.1, np.inf)])
def test_kl(n, reg, rho, rng):
    x, y, a, b = rng.random((n, 2)), rng.random((n, 2)), histogram(rng, n, 1.4), histogram(rng, n)
    C, result = costs(x, y), gpuot.solve_sample(x, y, a, b, reg=reg, unbalanced=rho)
    P = assert_optimal_kl(result, C, a, b, rho)
    sides = zip(rho, (P.sum(1), P.sum(0)), (a, b), strict=True)
    penalties = sum(r * kl_div(p, w).sum() for r, p, w in sides if r < np.inf)
    assert result.value == pytest.approx(objective(P, C, reg, a, b) + penalties, rel=1e-4)


@pytest.mark.parametrize("n", [25, 600])
@pytest.mark.parametrize("reg", [1e-2, 2e-6])
@pytest.mark.parametrize("rho", [(0.02, 0.02), (5, 5), (np.inf, 0.1)])
def test_tv(n, reg, rho, rng):
    x, y, a, b = rng.random((n, 2)), rng.random((n, 2)), histogram(rng, n, 1.4), histogram(rng, n)
    result = gpuot.solve_sample(x, y, a, b, reg=reg, unbalanced=rho, unbalanced_type="TV")
    assert_optimal_clipped(result, costs(x, y), a, b, [(-r, r) for r in rho])


@pytest.mark.parametrize("n", [20, 600])
@pytest.mark.parametrize("reg", [1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize("mass", [0.05, 0.7, 1.0])
def test_partial(n, reg, mass, rng):
    C, even = costs(rng.random((n, 2)), rng.random((n, 2)), "euclidean"), np.full(n, 1 / n)
    check_partial(gpuot.solve(C, reg=reg, mass=mass), C, even, even, mass)


@pytest.mark.parametrize("n", [10, 600])
@pytest.mark.parametrize("wall", [np.inf, 1e25])
def test_far_and_cut_off_points_are_dropped(n, wall, backend, rng):
    C, a, b = rng.random((n, n)), histogram(rng, n), histogram(rng, n)
    C[0], C[:, 1], C[2], C[:, 3] = wall, wall, C[2] + 1e4, C[:, 3] + 1e4
    allowed = np.isfinite(C)
    for cost in (C, sparse.coo_array((C[allowed], np.nonzero(allowed)))):
        result = gpuot.solve(cost, a, b, 0.01, unbalanced=0.5, backend=backend)
        P = assert_optimal_kl(result, C, a, b, (0.5, 0.5))
        penalties = 0.5 * (kl_div(P.sum(1), a).sum() + kl_div(P.sum(0), b).sum())
        assert result.value == pytest.approx(objective(P, C, 0.01, a, b) + penalties, rel=1e-5)
        assert np.isfinite(result.potentials).all()
        check_partial(gpuot.solve(cost, a, b, 0.01, mass=0.5, backend=backend), C, a, b, 0.5)


@pytest.mark.parametrize("n", [4, 600])
@pytest.mark.parametrize("kind", ["KL", "TV"])
def test_clouds_so_far_apart_that_nothing_moves(n, kind, backend, rng):
    x, y = rng.random((n, 2)), rng.random((n, 2)) + 100
    result = gpuot.solve_sample(
        x, y, reg=0.01, unbalanced=1.0, unbalanced_type=kind, backend=backend
    )
    assert result.converged
    assert result.value == pytest.approx(2.01)


class Band(gpuot.Marginal):
    """The marginal stays within a factor of the weights."""

    def __init__(self, factor):
        self.factor = factor

    def update(self, softmin, weights, eps):
        return np.clip(
            0.0, softmin - eps * np.log(self.factor), softmin + eps * np.log(self.factor)
        )

    def penalty(self, marginal, weights):
        return 0.0


class OwnKL(gpuot.Marginal):
    def __init__(self, rho):
        self.rho = rho

    def update(self, softmin, weights, eps):
        return self.rho / (self.rho + eps) * softmin

    def penalty(self, marginal, weights):
        return (self.rho * kl_div(marginal, weights)).sum(axis=1)


def test_own_marginal_matches_a_general_solver(tiny, backend):
    C, a, b = tiny

    def within(p, q):
        return np.concatenate([p - a / 1.4, 1.4 * a - p, q - b / 1.5, 1.5 * b - q])

    result = gpuot.solve(C, a, b, 0.1, marginals=(Band(1.4), Band(1.5)), backend=backend)
    assert result.value == pytest.approx(primal_optimum(C, a, b, 0.1, constraints=within))
    with pytest.raises(TypeError, match="your own"):
        _ = result.bounds


@pytest.mark.parametrize("reg", [1e-2, 1e-5])
def test_own_marginal_with_a_parameter_for_each_point(reg, rng):
    x, y, a, b = (
        rng.random((600, 2)),
        rng.random((500, 2)),
        histogram(rng, 600),
        histogram(rng, 500),
    )
    rho = rng.uniform(0.1, 2, 600)
    result = gpuot.solve_sample(x, y, a, b, reg=reg, marginals=(OwnKL(rho), None))
    assert_optimal_kl(result, costs(x, y), a, b, (rho, np.inf))


@given(
    seed=st.integers(0, 2**32),
    n=st.integers(1, 25),
    digits=st.floats(0, 6),
    share=st.floats(0.01, 1),
)
def test_any_partial_problem_converges_between_its_bounds(seed, n, digits, share):
    rng = np.random.default_rng(seed)
    C, a, b = rng.normal(size=(n, 12)), histogram(rng, n, 2), histogram(rng, 12, 3)
    result = gpuot.solve(C, a, b, 10**-digits, mass=2 * share)
    check_partial(result, C, a, b, 2 * share)
    assert result.bounds[0] - 1e-9 <= exact(C, a, b, 2 * share) <= result.bounds[1] + 1e-9


@pytest.mark.parametrize("kind", ["KL", "TV"])
@pytest.mark.parametrize("rho", [(0.3, 0.2), (np.inf, 0.2), (0.3, np.inf)])
def test_unbalanced_bounds_close_in_on_the_unregularised_cost(tiny, kind, rho, backend):
    C, a, b = tiny
    options = {"unbalanced": rho, "unbalanced_type": kind, "backend": backend}
    rough, sharp = (gpuot.solve(C, a, b, reg, **options) for reg in (0.1, 1e-6))
    for lower, upper in (rough.bounds, sharp.bounds):
        assert lower - 1e-5 <= sharp.value <= upper + 1e-5
    assert 0 <= sharp.bounds[1] - sharp.bounds[0] < 1e-4
    assert gpuot.solve(C, a, b, method="proximal", **options).value == pytest.approx(
        sharp.value, abs=1e-5
    )


@pytest.mark.parametrize(("n", "m", "share"), [(30, 1, 0.22), (700, 800, 0.999), (1, 30, 0.5)])
@pytest.mark.parametrize("reg", [1e-2, 1e-5])
def test_partial_mass_that_is_far_from_where_the_solve_starts(n, m, share, reg, rng):
    C = costs(rng.standard_t(2, (n, 30)), rng.random((m, 30)) + 5, 0.5)
    a, b = histogram(rng, n), histogram(rng, m)
    check_partial(gpuot.solve(C, a, b, reg, mass=share, max_iter=400), C, a, b, share)


@pytest.mark.parametrize("as_cost", [np.asarray, sparse.csr_array])
def test_a_plan_of_almost_no_mass_is_still_solved(as_cost, rng):
    C = costs(rng.normal(size=(30, 30)), rng.normal(size=(30, 30)), "euclidean")
    a, b = histogram(rng, 30), histogram(rng, 30, 0.1)
    result = gpuot.solve(as_cost(C), a, b, 2e-5, unbalanced=0.02, tol=1e-8)
    assert 0 < assert_optimal_kl(result, C, a, b, (0.02, 0.02)).sum() < 1e-30
