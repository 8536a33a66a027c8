"""Exact transport against HiGHS, `linear_sum_assignment` and its own optimality conditions."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linear_sum_assignment, linprog, minimize
from scipy.special import kl_div

import gpuot
from gpuot.solvers.exact import levels
from gpuot.solvers.exact import solve as routing
from tests import reference

DATA = Path(__file__).parents[2] / "shared" / "data"
seeds = st.integers(0, 2**32)


@pytest.fixture(params=["small", "rounds"])
def path(request, monkeypatch):
    """Sends small problems the way of large ones too."""
    if request.param == "rounds":
        monkeypatch.setattr(routing, "SMALL_POINTS", 0)
        monkeypatch.setattr(levels, "FEWEST_PAIRS", 30)


def assert_certified(r, C, a, b):
    """Feasible, complementary and a vertex, all checked on the dense arrays."""
    P, (f, g) = r.plan, (each.ravel() for each in r.potentials)
    slack = C - f[:, None] - g
    noise = 1e-11 * (np.abs(f).max() + np.abs(g).max())
    assert r.converged
    np.testing.assert_allclose(P.sum(1), a, rtol=0, atol=1e-11 * a.sum())
    np.testing.assert_allclose(P.sum(0), b, rtol=0, atol=1e-11 * a.sum())
    assert P.min() >= 0
    assert slack.min() >= -noise
    assert slack[P > 0].max() <= noise
    assert r.value == pytest.approx(reference.linear(P, C), rel=1e-12, abs=0)
    assert r.bounds[0] <= r.value <= r.bounds[1]
    assert r.method in ("hungarian", "circle", "min-cost flow") or np.count_nonzero(P) < len(
        a
    ) + len(b)


def awkward(rng, most=30):
    """Costs with ties, signs and gaps, and weights with zeros, that have a plan."""
    n, m = rng.integers(1, most, 2)
    a, b = (
        rng.integers(0, 4, k) + (np.arange(k) == 0) + rng.choice(2) * rng.random(k) ** 9
        for k in (n, m)
    )
    C = [
        rng.normal(size=(n, m)),
        rng.integers(-1, 3, (n, m)) * 1.0,
        reference.costs(rng.random((n, 2)), rng.random((m, 2))),
    ][rng.integers(3)]
    a, b = a / a.sum(), b / b.sum()
    needed = (
        np.minimum(a.cumsum()[:, None], b.cumsum())
        >= np.maximum((a.cumsum() - a)[:, None], b.cumsum() - b) - 1e-9
    )
    return np.where(~needed & (rng.random((n, m)) < rng.choice([0, 0.6])), np.inf, C), a, b


@given(seeds, st.sampled_from([None, "simplex", "hungarian"]), st.sampled_from([1e-20, 1, 1e25]))
def test_matches_highs_at_any_scale(path, seed, method, scale):
    C, a, b = awkward(np.random.default_rng(seed))
    r = gpuot.solve(C * scale, a, b, method=method)
    assert_certified(r, C * scale, a, b)
    assert r.value / scale == pytest.approx(reference.exact(C, a, b), abs=1e-6)


@given(
    seeds, st.sampled_from([1e9, 1e25, np.finfo(float).max]), st.sampled_from([None, "hungarian"])
)
def test_big_m_and_absent_pairs_are_like_inf(path, seed, big, method):
    C, a, b = awkward(np.random.default_rng(seed))
    allowed = np.nonzero(np.inf > C)
    wanted = pytest.approx(gpuot.solve(C, a, b).value, rel=1e-6, abs=1e-12)
    assert gpuot.solve(np.minimum(C, big), a, b, method=method).value == wanted
    assert (
        gpuot.solve(sparse.coo_array((C[allowed], allowed), C.shape), a, b, method=method).value
        == wanted
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_in_the_weights_is_not_sent_over_a_big_m(path, dtype):
    C = np.where(np.equal.outer([0, 0, 1, 1], [0, 1, 1]), [1.0, 2, 3], 1e25)
    r = gpuot.solve(C, np.array([0.1, 0.2, 0.3, 0.4], dtype), np.array([0.3, 0.6, 0.1], dtype))
    assert r.value == pytest.approx(1.8, rel=1e-6)


def test_a_big_m_that_is_needed_is_paid(path):
    r = gpuot.solve([[0, 1e25], [1e25, 0]], [0.5, 0.5], [0.5 - 1e-4, 0.5 + 1e-4])
    assert r.value == pytest.approx(1e21, rel=1e-9)


@pytest.mark.parametrize("method", [None, "hungarian", "auction"])
def test_real_infeasibility_is_an_error(path, method, rng):
    C = rng.random((12, 12))
    C[:5, 4:] = np.inf
    with pytest.raises(ValueError, match=r"infeasible.*only 0\.91"):
        gpuot.solve(C, method=method)


@given(seeds)
def test_partial(path, seed):
    rng = np.random.default_rng(seed)
    C, a, b = awkward(rng)
    b, mass = b * rng.choice([1, 3]), rng.choice([0.01, 0.6, 1])
    r = gpuot.solve(C, a, b, mass=mass)
    assert r.value == pytest.approx(reference.exact(C, a, b, mass * (1 - 1e-12)), abs=1e-6)
    assert r.plan.sum() == pytest.approx(mass, rel=1e-9)
    assert (r.marginal_a <= a + 1e-12).all()
    assert (r.marginal_b <= b + 1e-12).all()
    assert (r.potential_a[:, None] + r.potential_b <= C + 1e-9).all()


@given(seeds, st.sampled_from([(0.3, 0.3), (0.01, 2.0), (np.inf, 0.2), (0.5, np.inf)]))
def test_total_variation(path, seed, rhos):
    C, a, b = awkward(np.random.default_rng(seed), 16)
    C, b, (n, m) = np.abs(C).clip(max=9), 1.5 * b, C.shape
    sums = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    prices = np.repeat(np.minimum(rhos, 1e3), (n, m))
    wanted = linprog(
        np.r_[C.ravel(), prices, prices],
        A_eq=np.c_[sums, np.eye(n + m), -np.eye(n + m)],
        b_eq=np.r_[a, b],
    ).fun
    r = gpuot.solve(C, a, b, unbalanced=rhos, unbalanced_type="TV")
    assert r.value == pytest.approx(wanted, abs=1e-5)


def test_a_cost_below_minus_both_penalties_has_no_optimum():
    with pytest.raises(ValueError, match="no lower bound"):
        gpuot.solve([[-3.0]], unbalanced=1, unbalanced_type="TV")


@pytest.mark.parametrize("rho", [0.05, 3.0])
def test_kl_marginals(rho, rng):
    C, a, b = rng.random((5, 7)), rng.random(5), rng.random(7)

    def objective(flat):
        P = flat.reshape(C.shape)
        p, q = P.sum(1), P.sum(0)
        slopes = C + rho * (np.log(p / a)[:, None] + np.log(q / b))
        return (P * C).sum() + rho * (kl_div(p, a).sum() + kl_div(q, b).sum()), slopes.ravel()

    wanted = minimize(
        objective, np.full(35, 0.01), jac=True, bounds=[(1e-30, None)] * 35, tol=1e-15
    ).fun
    r = gpuot.solve(C, a, b, unbalanced=rho)
    assert r.value == pytest.approx(wanted, rel=1e-6)
    assert r.value == pytest.approx(objective(r.plan.ravel())[0], rel=1e-12)
    assert r.sparse_plan.nnz < 12


@given(seeds, st.sampled_from([None, "simplex", "hungarian", "auction"]))
def test_assignments(path, seed, method):
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 50, 2) if rng.random() < 0.5 else [rng.integers(1, 50)] * 2
    C = rng.integers(-3, 9, (n, m)) + rng.choice(2) * rng.random((n, m))
    C[(rng.random((n, m)) < 0.3) & ~np.eye(n, m, dtype=bool)] = rng.choice([np.inf, 1e25, 5])
    r = gpuot.solve_assignment(C, method=method)
    rows = np.flatnonzero(r.permutation >= 0)
    assert len(set(r.permutation[rows])) == len(rows) == min(n, m)
    assert C[rows, r.permutation[rows]].sum() == pytest.approx(r.value)
    assert r.value == pytest.approx(C[linear_sum_assignment(C)].sum(), rel=1e-5, abs=1e-9)
    assert r.bounds[0] <= C[linear_sum_assignment(C)].sum() <= r.bounds[1]


def test_an_auction_at_a_loose_tolerance_stops_sooner_within_its_bound(rng):
    C = rng.random((80, 80))
    loose, tight = (gpuot.solve(C, method="auction", tol=tol) for tol in (0.1, 1e-9))
    assert loose.n_iter < tight.n_iter
    assert loose.bounds[0] <= tight.value <= loose.value <= tight.value / 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "auction"}, "weights are equal"),
        ({"method": "hungarian", "mass": 0.5}, "all the mass of one side"),
        ({"method": "simplex", "unbalanced": 1}, "KL"),
    ],
)
def test_a_method_refuses_what_it_cannot_do(options, message):
    with pytest.raises(ValueError, match=message):
        gpuot.solve(np.ones((2, 3)), **options)


@pytest.mark.parametrize(
    ("metric", "axes"),
    [
        ("sqeuclidean", 3),
        ("sqeuclidean", 12),
        ("cityblock", 2),
        (0.5, 1),
        (lambda x, y: -x @ y.T, 2),
    ],
)
def test_clouds(metric, axes, backend, rng):
    x, y = rng.random((420, axes)), rng.random((330, axes)) + 0.3
    a, b = reference.histogram(rng, 420), reference.histogram(rng, 330)
    C = metric(x, y) if callable(metric) else reference.costs(x, y, metric)
    assert_certified(gpuot.solve_sample(x, y, a, b, metric, backend=backend), C, a, b)


@pytest.mark.parametrize("kind", ["constant", "sums", "duplicates", "lopsided", "apart", "float32"])
def test_large_degenerate_problems_take_few_rounds(kind, rng):
    n, m = (4, 5000) if kind == "lopsided" else (700, 600)
    x, y = rng.random((n, 2)), rng.random((m, 2))
    C = {
        "constant": lambda: np.full((n, m), 2.5),
        "sums": lambda: x[:, :1] + y[:, 0],
        "duplicates": lambda: reference.costs(x.round(), y.round(1)),
        "lopsided": lambda: reference.costs(x, y),
        "apart": lambda: reference.costs(x + 1e4 * (x[:, :1] < 0.3), y + 1e4 * (y[:, :1] < 0.5)),
        "float32": lambda: rng.random((n, m), np.float32),
    }[kind]()
    r = gpuot.solve(C)
    assert_certified(r, C.astype(float), np.full(n, 1 / n), np.full(m, 1 / m))
    assert r.n_iter < 30


@pytest.mark.parametrize("noise", [0, 1e-9])
def test_a_tiny_value_keeps_its_digits(noise, path, rng):
    x = rng.random((200, 2))
    y = x + noise * rng.normal(size=x.shape)
    r = gpuot.solve_sample(x, y[::-1])
    assert r.value == pytest.approx(np.square(x - y).sum(1).mean(), rel=1e-9, abs=0)
    np.testing.assert_array_equal(r.permutation, np.arange(200)[::-1])


@pytest.mark.parametrize(
    ("shape", "metric", "options"),
    [
        ((26, 23), "sqeuclidean", {}),
        ((26, 23), "sqeuclidean", {"periodic": (True, False), "spacing": (0.3, 1.0)}),
        ((9, 8, 9), "sqeuclidean", {"periodic": True}),
        ((2, 300), "cityblock", {}),
        ((26, 23), "euclidean", {"method": "simplex"}),
        ((26, 23), lambda d: np.abs(d - 1).max(axis=1), {}),
        ((6, 5), "sqeuclidean", {}),
    ],
)
def test_grids(shape, metric, options, rng):
    a, b = reference.image(rng, shape), reference.image(rng, shape)
    C = reference.grid_costs(
        shape, metric, options.get("spacing", 1.0), options.get("periodic", False)
    )
    assert_certified(gpuot.solve_grid(a, b, metric, **options), C, a.ravel(), b.ravel())


@pytest.mark.parametrize("options", [{"mass": 0.7}, {"unbalanced": 3, "unbalanced_type": "TV"}])
def test_a_grid_with_other_marginals_matches_its_matrix(options, rng):
    a, b = reference.image(rng, (20, 17)), reference.image(rng, (20, 17))
    stored = gpuot.solve(reference.grid_costs(a.shape), a.ravel(), b.ravel(), **options)
    assert gpuot.solve_grid(a, b, **options).value == pytest.approx(stored.value, rel=1e-10)


@given(seeds, st.sampled_from([1, 2]))
def test_the_metric_axioms(seed, power):
    rng = np.random.default_rng(seed)
    clouds = [rng.normal(size=(rng.integers(1, 20), 2)) for _ in range(3)]
    D = np.array(
        [[gpuot.solve_sample(x, y, metric=power).value for y in clouds] for x in clouds]
    ) ** (1 / power)
    np.testing.assert_allclose(D, D.T, rtol=1e-12)
    np.testing.assert_array_equal(D == 0, np.eye(3))
    assert D[0, 2] <= D[0, 1] + D[1, 2] + 1e-12


def test_a_batch_matches_single_solves(path, rng):
    C, a = rng.random((4, 9, 7)), reference.histogram(rng, (4, 9))
    C[2, 0, :3] = 1e25
    r = gpuot.solve(C, a)
    for k in range(4):
        assert r.value[k] == pytest.approx(gpuot.solve(C[k], a[k]).value)
        np.testing.assert_allclose(r.apply(np.arange(7.0))[k], r.sparse_plan[k] @ np.arange(7.0))


def test_max_iter_and_warm_starts(rng):
    x, y = rng.random((2, 900, 2)) ** [[[1]], [[3]]]
    with pytest.warns(gpuot.ConvergenceWarning, match="max_iter=1"):
        short = gpuot.solve_sample(x, y, max_iter=1)
    r = gpuot.solve_sample(x, y)
    assert short.bounds[0] <= r.value <= short.bounds[1]
    assert gpuot.solve_sample(x, y, potentials_init=r.potentials).n_iter < r.n_iter
    wild = rng.normal(size=(2, 900)) * 1e20
    assert gpuot.solve_sample(x, y, potentials_init=wild).value == pytest.approx(r.value, rel=1e-12)


def test_using_an_exact_plan(backend, rng):
    x, y = rng.random((12, 2)), rng.random((8, 2))
    r = gpuot.solve_sample(x, y, backend=backend)
    P = r.plan
    np.testing.assert_allclose(r.map(), 12 * P @ y)
    np.testing.assert_allclose(r.map(x + 1e-4), r.map() + 1e-4)
    np.testing.assert_allclose(r.push(x), 8 * P.T @ x)
    assert (P[r.push(np.arange(12)), np.arange(8)] == P.max(axis=0)).all()
    counts = np.zeros_like(P)
    np.add.at(counts, tuple(r.sample(20_000).T), 1 / 20_000)
    np.testing.assert_allclose(counts, P, atol=0.01)
    on_the_way = gpuot.solve_sample(x, r.interpolate(0.3), None, r.sparse_plan.data)
    assert on_the_way.value == pytest.approx(0.09 * r.value)
    with pytest.raises(ValueError, match="splits mass"):
        r.permutation  # noqa: B018


def test_an_exact_shift_on_a_grid():
    a = np.zeros((9, 12))
    a[1:4, 2:5] = np.arange(1, 10).reshape(3, 3)
    r = gpuot.solve_grid(a, np.roll(a, (4, 6), (0, 1)))
    assert r.value == 52 * a.sum()
    np.testing.assert_allclose(r.map()[a > 0], np.tile([4, 6], (9, 1)))
    np.testing.assert_allclose(r.interpolate(0.5), np.roll(a, (2, 3), (0, 1)))


@pytest.mark.skipif(not DATA.exists(), reason="needs the DOTmark data")
@pytest.mark.parametrize("side", [32, 64, 128])
def test_the_published_dotmark_costs(side):
    images, table = (
        np.load(DATA / f"dotmark_{side}.npz"),
        dict(np.load(DATA / "dotmark_published_costs.npz")),
    )
    rows = np.flatnonzero((table["res"] == side) & (table["i"] == 1) & (table["j"] == 2))
    assert len(rows) == 10
    for row in rows:
        value = gpuot.solve_grid(*images[table["cls"][row]][:2] + 1).value
        assert float(f"{value:.3g}") in (table["cost"][row], table["cost_multiscaleot"][row])
