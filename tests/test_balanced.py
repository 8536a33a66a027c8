import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import gpuot
from gpuot.backends import load_backend
from tests.reference import assert_optimal, costs, exact, histogram, linear, objective, sinkhorn


def chebyshev(x, y):
    return abs(x[:, None] - y).max(axis=2)


METRICS = ["sqeuclidean", "euclidean", "cityblock", "cosine", 1.5, 0.5, chebyshev]


def test_two_by_two_closed_form(backend):
    # The diagonal holds p each, with p / (1/2 - p) = exp(1 / reg).
    reg = 0.4
    p = 0.5 / (1 + np.exp(-1 / reg))
    result = gpuot.solve([[0, 1], [1, 0]], reg=reg, backend=backend)
    np.testing.assert_allclose(result.plan, [[p, 0.5 - p], [0.5 - p, p]])
    assert result.value == pytest.approx(-reg * np.log((1 + np.exp(-1 / reg)) / 2))


def test_gaussians_match_their_closed_form():
    # The coupling of N(0, s^2) and N(0, t^2) has covariance sqrt(s^2 t^2 + reg^2/16) - reg/4.
    grid, reg = np.linspace(-12, 12, 1500), 0.3
    a, b = (np.exp(-0.5 * (grid / width) ** 2) for width in (1.0, 0.7))
    result = gpuot.solve_sample(grid, grid + 2, a / a.sum(), b / b.sum(), reg=reg, tol=1e-9)
    covariance = np.sqrt(0.49 + reg**2 / 16) - reg / 4
    assert result.value_linear == pytest.approx(4 + 1 + 0.49 - 2 * covariance, rel=1e-8)
    np.testing.assert_allclose(
        result.map([-1.0, 0.5]), 2 + covariance * np.array([-1, 0.5]), atol=1e-7
    )


@pytest.mark.parametrize("metric", METRICS)
def test_metric_matches_the_textbook_iteration(metric, backend, rng):
    x, y = rng.normal(size=(13, 3)), rng.normal(size=(17, 3))
    a, b, C = histogram(rng, 13, 2.5), histogram(rng, 17, 2.5), costs(x, y, metric)
    result = gpuot.solve_sample(x, y, a, b, metric, reg=0.5, tol=1e-10, backend=backend)
    P = sinkhorn(C, a, b, 0.5, 400)
    np.testing.assert_allclose(result.plan, P, atol=1e-9)
    assert result.value == pytest.approx(objective(P, C, 0.5, a, b), rel=1e-9)
    assert result.value_linear == pytest.approx(linear(P, C), rel=1e-8)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("axes", "tol"), [(2, 1e-3), (3, 1e-9), (40, 1e-4), (100, 1e-7)])
def test_large_clouds(metric, axes, tol, rng):
    x, y = rng.random((900, axes)) ** 2, rng.random((700, axes)) + 0.1
    a, b, C = histogram(rng, 900), histogram(rng, 700), costs(x, y, metric)
    assert_optimal(gpuot.solve_sample(x, y, a, b, metric, reg=C.std() / 50, tol=tol), C, a, b)


@pytest.mark.parametrize(("n", "m"), [(600, 500), (20_000, 15), (15, 20_000), (1, 300_000)])
def test_lopsided_sizes(n, m, backend, rng):
    x, y = rng.random((n, 2)), rng.random((m, 2))
    assert_optimal(gpuot.solve_sample(x, y, reg=2e-3, backend=backend), costs(x, y))


def test_function_too_large_to_store(monkeypatch, backend, rng):
    monkeypatch.setattr(type(load_backend(backend)), "cache_bytes", lambda _: 0)
    x, y = rng.random((260, 2)), rng.random((240, 2))
    C = chebyshev(x, y)
    for reg in (1e-2, 1e-5):
        result = gpuot.solve_sample(x, y, metric=chebyshev, reg=reg, backend=backend)
        P = assert_optimal(result, C)
        assert result.value_linear == pytest.approx(linear(P, C))
        np.testing.assert_allclose(result.marginal_b, P.sum(0))


@pytest.mark.parametrize("n", [9, 90, 620])
@pytest.mark.parametrize("kind", ["plane", "clusters", "random", "duplicates"])
def test_cost_a_million_times_reg(kind, n, rng):
    x, y = rng.random((n, 2)), rng.random((n + 3, 2))
    if kind == "clusters":
        x, y = (0.1 * z + rng.integers(3, size=z.shape) for z in (x, y))
    if kind == "duplicates":
        x, y = x.round(1), y.round(1)
    C = rng.random((n, n + 3)) if kind == "random" else costs(x, y)
    a, b = histogram(rng, n) ** 3, histogram(rng, n + 3) ** 3
    a, b, reg = a / a.sum(), b / b.sum(), C.max() / 1e6
    assert_optimal(gpuot.solve(C, a, b, reg), C, a, b)
    if kind != "random":
        assert_optimal(gpuot.solve_sample(x, y, reg=reg), C)


def test_tiny_reg_approaches_the_linear_program(backend, rng):
    C, a, b = rng.random((200, 170)), histogram(rng, 200), histogram(rng, 170)
    result = gpuot.solve(C, a, b, 1e-6, backend=backend)
    assert result.value_linear == pytest.approx(exact(C, a, b), rel=1e-4)


@pytest.mark.parametrize("n", [12, 600])
@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 0), (1e25, 0), (1, -1e4), (1e-40, 0)])
def test_units_and_offsets_of_the_cost_do_not_matter(n, scale, offset, rng):
    C = costs(rng.random((n, 2)), rng.random((n, 2)))
    plain, scaled = gpuot.solve(C, reg=0.01), gpuot.solve(C * scale + offset, reg=0.01 * scale)
    assert_optimal(scaled, C * scale + offset)
    assert (scaled.value - offset) / scale == pytest.approx(plain.value, rel=1e-8)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-10, 0), (1e12, 0), (1, 1e9)])
def test_units_and_offsets_of_the_points_do_not_matter(metric, scale, offset, rng):
    x, y = scale * rng.random((700, 2)) + offset, scale * rng.random((600, 2)) + offset
    C = costs(x, y, metric)
    assert_optimal(gpuot.solve_sample(x, y, metric=metric, reg=C.max() / 500, tol=1e-4), C)


@pytest.mark.parametrize("n", [12, 600])
@pytest.mark.parametrize("mass", [1e-30, 1e12])
def test_any_total_mass(n, mass, rng):
    C, a, b = rng.random((n, n)), histogram(rng, n, mass), histogram(rng, n, mass)
    result = gpuot.solve(C, a, b, 0.01)
    assert result.value == pytest.approx(
        objective(assert_optimal(result, C, a, b), C, 0.01, a, b), rel=1e-5
    )


@pytest.mark.parametrize("n", [12, 600])
def test_reg_far_above_the_cost(n, rng):
    C = rng.random((n, n)).astype(np.float32)
    assert gpuot.solve(C, reg=1e5).value == pytest.approx(C.mean(dtype=float), rel=1e-5)


@pytest.mark.parametrize("n", [14, 640])
@pytest.mark.parametrize("wall", [np.inf, 1e25, 1e5])
def test_forbidden_pairs_dense_and_sparse(n, wall, backend, rng):
    C = costs(rng.random((n, 2)), rng.random((n, 2)))
    allowed = (rng.random((n, n)) < max(0.03, 5 / n)) | np.eye(n, dtype=bool)
    C[0, 0] = 0.0
    walled = np.where(allowed, C, wall)
    dense = gpuot.solve(walled, reg=0.003, backend=backend)
    assert not assert_optimal(dense, walled)[~allowed].any()
    stored = sparse.coo_array((C[allowed], np.nonzero(allowed)), C.shape)
    result = gpuot.solve(stored, reg=0.003, backend=backend)
    np.testing.assert_allclose(result.plan, assert_optimal(result, walled), atol=1e-12)
    assert result.value == pytest.approx(dense.value, rel=1e-6)
    assert result.value_linear == pytest.approx(dense.value_linear, rel=1e-4)


def test_pattern_whose_only_plan_is_on_its_edge(backend):
    C = np.where(np.tri(30, dtype=bool), 0.0, np.inf) + np.eye(30)
    np.testing.assert_allclose(
        gpuot.solve(C, reg=0.1, backend=backend).plan, np.eye(30) / 30, atol=1e-5
    )


@pytest.mark.parametrize("n", [15, 700])
def test_potentials_answer_the_other_side_where_weights_vanish(n, backend, rng):
    x, y, reg = rng.random((n, 2)), rng.random((n, 2)), 0.004
    a, b = histogram(rng, n), histogram(rng, n)
    a[::3], b[1::2], b[2] = 0, 0, 1e-200
    a, b, C = a / a.sum(), b / b.sum(), costs(x, y)
    result = gpuot.solve_sample(x, y, a, b, reg=reg, backend=backend)
    assert_optimal(result, C, a, b)
    kernel = np.exp((result.potential_a[:, None] + result.potential_b - C) / reg)
    np.testing.assert_allclose(kernel @ b, 1, atol=1e-3)
    np.testing.assert_allclose(a @ kernel, 1, atol=1e-3)


def test_float32_input_is_checked_in_float64(rng):
    x, y = (rng.random((800, 3), np.float32) * 10 + 1000 for _ in range(2))
    default, tight = (
        gpuot.solve_sample(x, y, reg=0.02),
        gpuot.solve_sample(x, y, reg=0.02, tol=1e-10),
    )
    assert (default.tol, default.potential_a.dtype) == (1e-4, np.float64)
    assert_optimal(default, costs(x, y))
    assert_optimal(tight, costs(x, y))
    assert gpuot.solve_sample(x, y.astype(float), reg=1.0).tol == 1e-6


def test_automatic_reg_follows_the_spread_and_ignores_walls(backend, rng):
    C = rng.random((40, 50))
    walled = np.where(rng.random(C.shape) < 0.6, 1e25, C)
    for cost in (C, C + 100, walled):
        assert gpuot.solve(cost, reg="auto", backend=backend).reg == pytest.approx(
            0.05 / 12**0.5, rel=0.1
        )
    assert gpuot.solve(1e-9 * C, reg="auto").reg == pytest.approx(
        1e-9 * gpuot.solve(C, reg="auto").reg
    )
    assert gpuot.solve_sample([1.0], [3.0], reg="auto").value == pytest.approx(4)


@pytest.mark.parametrize("n", [40, 700])
def test_warm_starts(n, backend, rng):
    x, y = rng.random((n, 2)), rng.random((n, 2))
    cold = gpuot.solve_sample(x, y, reg=1e-3, backend=backend)
    warm = gpuot.solve_sample(x, y, reg=1e-3, backend=backend, potentials_init=cold.potentials)
    assert warm.n_iter <= 3 < cold.n_iter
    useless = 50 * rng.random(n), 50 * rng.random(n)
    assert_optimal(
        gpuot.solve_sample(x, y, reg=1e-3, backend=backend, potentials_init=useless), costs(x, y)
    )


@given(
    seed=st.integers(0, 2**32),
    n=st.integers(1, 30),
    m=st.integers(1, 30),
    digits=st.floats(-1, 6),
    metric=st.sampled_from(METRICS),
)
def test_any_small_problem_converges_between_its_bounds(seed, n, m, digits, metric):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(n, 2)), rng.normal(size=(m, 2))
    a, b, C = histogram(rng, n), histogram(rng, m), costs(x, y, metric)
    result = gpuot.solve_sample(x, y, a, b, metric, reg=C.max() / 10**digits)
    assert_optimal(result, C, a, b)
    lower, upper = result.bounds
    assert lower - 1e-9 <= exact(C, a, b) <= upper + 1e-9
    assert upper - lower <= 2 * result.reg * np.log(n * m) + 1e-5 * C.max()


def test_groups_swept_in_pieces(monkeypatch, rng):
    from gpuot.backends.numba import operands

    monkeypatch.setattr(operands, "PIECE_PAIRS", 2000)
    x, y, a = rng.random((900, 2)) ** 3, rng.random((700, 2)), histogram(rng, 900) ** 9
    for metric in ("sqeuclidean", "euclidean"):
        result = gpuot.solve_sample(x, y, a / a.sum(), metric=metric, reg=2e-3)
        P = assert_optimal(result, costs(x, y, metric), a / a.sum())
        np.testing.assert_allclose(result.marginal_a, P.sum(1))


@pytest.mark.parametrize("n", [7, 600])
def test_a_cost_of_zero_never_comes_out_negative(n, backend, rng):
    x, a = rng.permutation(n) + rng.random(n) / 9, histogram(rng, n)
    result = gpuot.solve_sample(x, x, a, a, reg=1e-3, debias=True, backend=backend)
    assert result.bounds[0] <= 0 == result.value <= result.value_linear <= result.bounds[1] < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_plan_with_bottlenecks(seed):
    # On a line the cityblock plan stays dense at any reg, so a sketch of it is only a sample.
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=700), rng.random(450)
    result = gpuot.solve_sample(x, y, metric="cityblock", reg=1e-4, max_iter=400)
    assert_optimal(result, costs(x, y, "cityblock"))
