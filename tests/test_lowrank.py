"""The manifolds' geometry against finite differences, and low-rank solves against dense arrays."""

import numpy as np
import pytest
from scipy.special import kl_div

import gpuot
from gpuot.backends import load_backend
from gpuot.geometry.products import Factored, Stored
from gpuot.solvers.entropic.marginals import KL, AtMost, Exact, Partial
from gpuot.solvers.lowrank.objectives import Gromov, Linear, Mixture
from gpuot.solvers.lowrank.optimisers import Visit
from gpuot.solvers.lowrank.solve import Problem
from tests import reference
from tests.test_gromov import gromov

MARGINALS = {
    "balanced": (Exact(), Exact()),
    "unbalanced": (KL(0.7), KL(2.0)),
    "one-sided": (Exact(), KL(2.0)),
    "partial": (AtMost(), Partial(0.6)),
}


@pytest.mark.parametrize("kind", MARGINALS)
@pytest.mark.parametrize("share", [0, 1, 0.4], ids=["linear", "gromov", "fused"])
@pytest.mark.parametrize("spread", [1e30, 3.0], ids=["plain", "stiff"])
def test_the_geometry(kind, share, spread, rng):
    (n, m), a, b = (30, 23), reference.histogram(rng, 30), reference.histogram(rng, 23)
    C, A, left = rng.random((n, m)), rng.random((n, n)), rng.random((3, m))
    objective = Mixture(Linear(Stored(C)), Gromov(Stored(A), Factored(left, left, True)), share)
    problem = Problem(objective, a, b, MARGINALS[kind], load_backend("numpy"))
    manifold = problem.manifold(4, spread)
    point = manifold.nearest(rng.lognormal(size=(4 + (kind == "partial"), n + m)), problem.weights)
    visit, (U, V, g) = Visit.at(point, problem), point.factors

    P = (U.T / g) @ V
    sides = zip(MARGINALS[kind], (P.sum(1), P.sum(0)), (a, b), strict=True)
    penalty = sum(
        side.rho * kl_div(held, w).sum() for side, held, w in sides if isinstance(side, KL)
    )
    wanted = (1 - share) * (C * P).sum() + share * gromov(A, left.T @ left, P) + penalty
    assert visit.value == pytest.approx(wanted, rel=1e-9)
    for side, held, weights in zip(MARGINALS[kind], (P.sum(1), P.sum(0)), (a, b), strict=True):
        assert np.sum(side.violation(held[None], weights[None])) < 1e-9

    x, y = (point.project(rng.normal(size=point.Z.shape)) for _ in range(2))
    np.testing.assert_allclose(manifold.imbalance(point.Z * x), 0, atol=1e-11)
    np.testing.assert_allclose(point.means(x)[manifold.stiffness == 1], 0, atol=1e-11)
    np.testing.assert_allclose(point.project(x.copy()), x, atol=1e-9)
    normal = (raw := rng.normal(size=x.shape)) - point.project(raw.copy())
    assert abs(point.inner(normal, y)) < 1e-10

    step, gradient = 1e-3, point.gradient(visit.slopes.copy())
    ahead, behind = (Visit.at(manifold.retract(point, t * x), problem) for t in (step, -step))
    np.testing.assert_allclose(
        (ahead.point.Z - behind.point.Z) / (2 * step), point.Z * x, atol=1e-6
    )
    assert (ahead.value - behind.value) / (2 * step) == pytest.approx(
        point.inner(gradient, x), rel=1e-3, abs=1e-7
    )
    of_x, of_y = (visit.hessian(problem, gradient, each) for each in (x, y))
    assert point.inner(of_x, y) == pytest.approx(point.inner(of_y, x), rel=1e-3, abs=1e-6)
    if spread > 1e9:  # along a curve that is a geodesic to second order
        curve = (point.Z * (1 + 0.01 * t * x) ** 2 for t in (1, -1))
        soft = np.array([isinstance(side, KL) for side in MARGINALS[kind]]).repeat([n, m])
        ends = (manifold.nearest(Z, np.where(soft, Z.sum(0), problem.weights)) for Z in curve)
        bend = (sum(problem(end.Z)[0] for end in ends) - 2 * visit.value) / 0.02**2
        assert point.inner(of_x, x) == pytest.approx(bend, rel=2e-2, abs=1e-4)


def clusters(rng, n, count=5, axes=4, noise=0.3):
    centres = np.random.default_rng(1).normal(size=(count, axes)) * 4
    return centres[np.arange(n) % count] + noise * rng.normal(size=(n, axes))


@pytest.mark.parametrize("method", [None, "steepest_descent", "trust_region"])
@pytest.mark.parametrize("n", [100, 1500])
def test_it_finds_a_plan_that_has_a_low_rank(method, n, rng):
    x = clusters(rng, n, noise=0)
    r = gpuot.solve_sample(x, x + 0.5, rank=5, method=method)
    assert r.converged
    assert r.value == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(r.map(), x + 0.5, atol=0.05)


def test_the_result_is_its_factors(backend, rng):
    x, y, a = rng.random((20, 2)), rng.random((15, 2)), reference.histogram(rng, 20, 3.0) ** 1
    a[:2], a[2] = 0, a[2] * 1e-12
    b, C = np.full(15, a.sum() / 15), reference.costs(x, y)
    r = gpuot.solve_sample(x, y, a, b, rank=3, backend=backend)
    U, V, g = r.factors
    P = U / g @ V.T
    np.testing.assert_allclose(r.plan, P, atol=1e-9)
    np.testing.assert_allclose(r.sparse_plan.toarray(), P, atol=1e-9)
    np.testing.assert_allclose(P.sum(1), a, rtol=1e-8)
    np.testing.assert_allclose(P.sum(0), b, rtol=1e-8)
    np.testing.assert_allclose(r.apply(y), P @ y, atol=1e-9)
    np.testing.assert_allclose(r.push(x), P.T @ x / b[:, None], atol=1e-8)
    assert r.value == pytest.approx((C * P).sum()) == pytest.approx(r.value_linear)
    assert (P[tuple(r.sample(50).T)] > 1e-9).all()
    assert np.isfinite(r.map()).all()
    assert r.bounds[0] <= reference.exact(C, a, b) <= r.bounds[1]


@pytest.mark.parametrize(
    "options",
    [{"mass": 0.5}, {"unbalanced": 0.3}, {"unbalanced": (np.inf, 0.3)}, {"unbalanced": 1e4}],
)
def test_other_marginals_come_near_the_full_optimum(options, rng):
    x, y = clusters(rng, 60, noise=0.01) / 4, clusters(rng, 48, 4, noise=0.01) / 4 + 0.2
    full, low = gpuot.solve_sample(x, y, **options), gpuot.solve_sample(x, y, rank=9, **options)
    assert low.bounds[0] <= full.value <= low.value <= 1.05 * full.value


def test_a_partial_plan_may_use_up_one_side(rng):
    C, a, b = rng.random((9, 12)), np.ones(9), np.ones(12)
    for r in (
        gpuot.solve(C, a, b, mass=9, rank=3).plan,
        gpuot.solve(C.T, b, a, mass=9, rank=3).plan.T,
    ):
        np.testing.assert_allclose(r.sum(axis=1), 1)
        assert r.sum(axis=0).max() <= 1 + 1e-9


def test_units_and_the_form_of_the_cost_do_not_matter(rng):
    x, y = clusters(rng, 70), clusters(rng, 50, 3)
    value = gpuot.solve_sample(x, y, rank=4).value
    for scale in (1e-20, 1e20):
        assert gpuot.solve(scale * reference.costs(x, y), rank=4).value == pytest.approx(
            scale * value, rel=1e-3
        )
    assert gpuot.solve_sample(x + 1e6, y + 1e6, rank=4).value == pytest.approx(value, rel=1e-3)


def test_costs_too_large_to_store(rng, monkeypatch):
    x, y = clusters(rng, 40), clusters(rng, 30, 3)
    stored = gpuot.solve_sample(x, y, metric="cityblock", rank=3).value
    monkeypatch.setattr(type(load_backend("numba")), "cache_bytes", lambda _: 0)
    assert gpuot.solve_sample(x, y, metric="cityblock", rank=3).value == pytest.approx(stored)


def test_an_automatic_rank_stops_at_the_clusters_or_the_budget(rng):
    x = clusters(rng, 200, noise=0.01)
    assert 5 <= len(gpuot.solve_sample(x, x + 1, rank="auto").factors[2]) <= 6
    assert len(gpuot.solve_sample(x, x + 1, rank="auto", max_rank=3).factors[2]) == 3


def test_an_objective_of_your_own(rng):
    blocks = np.equal.outer(np.arange(12) % 3, np.arange(9) % 3) / 36

    def distance(U, V, g):
        error = 2 * (U / g @ V.T - blocks)
        return (
            (error**2).sum() / 4,
            error @ V / g,
            error.T @ U / g,
            -((error @ V) * U).sum(0) / g**2,
        )

    r = gpuot.solve_low_rank(distance, blocks.sum(1), blocks.sum(0), 3)
    np.testing.assert_allclose(r.plan, blocks, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be at least"),
        ({"rank": 2, "reg": 1}, "only one"),
        ({"max_rank": 2}, "auto"),
        ({"rank": 2, "unbalanced": 1, "unbalanced_type": "TV"}, "TV"),
        ({"rank": 2, "method": "sinkhorn"}, "method"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        gpuot.solve(np.eye(3), **options)
    with pytest.raises(ValueError, match="finite"):
        gpuot.solve([[0, np.inf], [1, 0]], rank=2)
