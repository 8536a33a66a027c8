"""The line, the circle, Gaussians, and what is built on them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.linalg import sqrtm

import gpuot
from gpuot.backends.host import HostBackend
from tests import reference
from tests.test_exact import assert_certified, seeds


def tied_points(rng):
    n = rng.integers(1, 25)
    weights = rng.integers(0, 3, n) + (np.arange(n) == 0)
    return rng.normal(size=n).round(rng.choice([0, 1, 9])), weights / weights.sum()


@given(seeds, st.sampled_from([1, 1.5, 2, 3]), st.sampled_from([None, 1.0, 2.7]))
def test_the_line_and_the_circle(seed, power, period):
    rng = np.random.default_rng(seed)
    (x, a), (y, b) = tied_points(rng), tied_points(rng)
    steps = np.abs(x[:, None] - y)
    C = (steps if period is None else np.minimum(steps % period, -steps % period)) ** power
    r = gpuot.solve_sample(x, y, a, b, power, period=period)
    assert r.method == ("circle" if period else "line")
    assert r.value == pytest.approx(reference.exact(C, a, b), abs=1e-7)
    assert (r.potential_a[:, None] + r.potential_b <= C + 1e-9).all()
    assert a @ r.potential_a + b @ r.potential_b == pytest.approx(r.value, abs=1e-9)
    np.testing.assert_allclose(r.plan.sum(axis=0), b, atol=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_long_line_of_near_ties(weighted, rng):
    x, y = 1 + 1e-12 * rng.normal(size=(2, 40_000))
    a, b = reference.histogram(rng, (2, 40_000)) if weighted else (None, None)
    r = gpuot.solve_sample(x, y, a, b, "euclidean")
    assert r.value == pytest.approx(stats.wasserstein_distance(x, y, a, b), rel=1e-6, abs=0)
    assert r.value_linear == pytest.approx(r.value, rel=1e-9, abs=0)


@pytest.mark.parametrize("cost", [np.cosh, lambda d: np.sqrt(np.abs(d))], ids=["convex", "concave"])
def test_a_function_on_the_line(cost, rng, monkeypatch):
    monkeypatch.setattr(HostBackend, "cache_bytes", lambda _: 0)
    x, y, even = *rng.normal(size=(2, 600)), np.full(600, 1 / 600)
    r = gpuot.solve_sample(x, y, metric=lambda x, y: cost(x - y.T))
    assert_certified(r, cost(x[:, None] - y), even, even)
    assert (r.n_iter == 0) == (cost is np.cosh)


@pytest.mark.parametrize(
    ("metric", "periodic", "method"),
    [
        (2, False, "line"),
        (1, True, "circle"),
        (lambda d: np.exp(d[:, 0] / 9), False, "line"),
        (0.5, False, "simplex"),
    ],
)
def test_histograms(metric, periodic, method, rng):
    a, b = reference.histogram(rng, (2, 40))
    r = gpuot.solve_grid(a, b, metric, periodic=periodic, spacing=0.5)
    assert r.method == method
    assert_certified(r, reference.grid_costs((40,), metric, 0.5, periodic), a, b)


@pytest.mark.parametrize("reg", [None, 1e-4])
def test_points_cross_the_seam_of_a_circle(reg):
    r = gpuot.solve_sample([0.9, 0.5], [0.1, 0.6], reg=reg, period=1)
    np.testing.assert_allclose(r.map(), [0.1, 0.6])
    np.testing.assert_allclose(r.interpolate(0.75), [0.05, 0.575])


def test_sliced(rng):
    x, shift = rng.normal(size=(50, 4)), np.array([1.0, 2, 0, 2])
    estimate = gpuot.sliced_wasserstein(x, x + shift, projections=2000)
    assert abs(estimate.value - 9 / 4) < 4 * estimate.standard_error < 0.3
    y, b = rng.normal(size=(30, 4)), reference.histogram(rng, 30)
    by_axis = [stats.wasserstein_distance(x[:, k], y[:, k], None, b) for k in range(4)]
    along_axes = gpuot.sliced_wasserstein(x, y, None, b, 1, projections=3 * np.eye(4))
    assert along_axes.value == pytest.approx(np.mean(by_axis))


def test_matching_and_equalising_histograms(rng):
    values, wanted = rng.normal(size=(2, 6, 5, 3))
    matched = gpuot.match_histogram(values, wanted, channel_axis=-1).reshape(30, 3)
    np.testing.assert_allclose(np.sort(matched, axis=0), np.sort(wanted.reshape(30, 3), axis=0))
    np.testing.assert_array_equal(matched.argsort(axis=0), values.reshape(30, 3).argsort(axis=0))
    levels = np.array([7, 200, 7, 9], np.uint8)
    np.testing.assert_allclose(gpuot.match_histogram(levels, [0, 1, 2, 3]), [0.5, 3, 0.5, 2])
    np.testing.assert_allclose(gpuot.equalize_histogram(levels), (stats.rankdata(levels) - 0.5) / 4)


def covariance(rng, size, rank):
    factor = rng.normal(size=(size, rank))
    return factor @ factor.T


@given(seeds, st.integers(0, 4), st.integers(0, 4))
def test_gaussians_of_any_rank(seed, rank_a, rank_b):
    rng = np.random.default_rng(seed)
    (p, q), A, B = rng.normal(size=(2, 4)), covariance(rng, 4, rank_a), covariance(rng, 4, rank_b)
    r = gpuot.solve_gaussian(p, A, q, B)
    roots = np.sqrt(np.linalg.eigvals(A @ B).real.clip(0))
    assert r.value == pytest.approx(
        np.square(p - q).sum() + np.trace(A + B) - 2 * roots.sum(), abs=1e-5
    )
    assert r.deterministic == (rank_a >= rank_b)
    assert np.allclose(r.linear @ A @ r.linear.T, B, atol=1e-6) == r.deterministic
    np.testing.assert_allclose(r.map(p), q)
    assert gpuot.solve_gaussian(p, A, *r.interpolate(0.4)).value == pytest.approx(
        0.16 * r.value, rel=1e-6
    )
    assert gpuot.solve_gaussian(p, A, p, A).value < 1e-20


def test_entropic_gaussians_match_a_fine_grid():
    x = np.linspace(-9, 11, 400)
    a, b = stats.norm.pdf(x, 0, 1), stats.norm.pdf(x, 1, 1.5)
    grid = gpuot.solve_sample(x, x, a / a.sum(), b / b.sum(), reg=0.8, tol=1e-10)
    r = gpuot.solve_gaussian(0, 1, 1, 2.25, reg=0.8)
    assert (r.value, r.value_linear) == pytest.approx((grid.value, grid.value_linear), rel=1e-6)
    np.testing.assert_allclose(r.map([-1.0, 2.0]), grid.map([-1.0, 2.0]), rtol=1e-5)


def test_the_barycenter_of_gaussians(rng):
    means, covs, weights = (
        rng.normal(size=(3, 3)),
        [covariance(rng, 3, 5) for _ in range(3)],
        [0.2, 0.3, 0.5],
    )
    mean, cov = gpuot.barycenter_gaussian(means, covs, weights).barycenter
    root = sqrtm(cov)
    np.testing.assert_allclose(mean, weights @ means)
    np.testing.assert_allclose(
        sum(w * sqrtm(root @ C @ root) for w, C in zip(weights, covs, strict=True)), cov, atol=1e-7
    )
    flat = [covariance(rng, 3, 1), covariance(rng, 3, 2)]
    between = gpuot.solve_gaussian(means[0], flat[0], means[1], flat[1])
    assert gpuot.barycenter_gaussian(means[:2], flat).value == pytest.approx(between.value / 4)


@pytest.mark.parametrize(
    ("cov", "message"),
    [
        ([[1, 2], [2, 1]], "negative"),
        ([[1, 0], [1, 1]], "symmetric"),
        ([1, 1], "shape"),
        ([[1, 0], [0, np.nan]], "NaN"),
    ],
)
def test_a_bad_covariance(cov, message):
    with pytest.raises(ValueError, match=f"cov_b.*{message}"):
        gpuot.solve_gaussian([0, 0], np.eye(2), [0, 0], cov)


def test_c_transforms(backend, rng):
    x, y, g = rng.random((30, 2)), rng.random((42, 2)), rng.random(42)
    g[::5], C = -np.inf, reference.costs(x, y)
    np.testing.assert_allclose(gpuot.c_transform(C, g, backend=backend), (C - g).min(1))
    np.testing.assert_allclose(gpuot.c_transform_sample(x, y, g, backend=backend), (C - g).min(1))
    for metric, periodic in [
        ("sqeuclidean", (True, False)),
        ("cityblock", False),
        ("euclidean", True),
    ]:
        C = reference.grid_costs((6, 7), metric, 0.2, periodic)
        found = gpuot.c_transform_grid(
            g.reshape(6, 7), metric, spacing=0.2, periodic=periodic, backend=backend
        )
        np.testing.assert_allclose(found.ravel(), (C - g).min(1))
