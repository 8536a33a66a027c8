import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpuot
from gpuot.backends import load_backend
from tests.reference import assert_optimal, costs, exact, histogram, plan_of


@pytest.fixture
def solved(backend, rng):
    x, y, a, b = (
        rng.random((30, 2)),
        rng.random((25, 2)),
        histogram(rng, 30, 2),
        histogram(rng, 25, 2),
    )
    result = gpuot.solve_sample(x, y, a, b, reg=0.01, backend=backend)
    return result, x, y, b, assert_optimal(result, costs(x, y), a, b)


def test_products_agree_with_the_plan(solved, rng):
    result, x, y, b, P = solved
    v, w = rng.normal(size=(25, 3)), rng.normal(size=30)
    np.testing.assert_allclose(result.plan, P)
    np.testing.assert_allclose(result.marginal_a, P.sum(1))
    np.testing.assert_allclose(result.marginal_b, P.sum(0))
    np.testing.assert_allclose(result.apply(v), P @ v)
    np.testing.assert_allclose(result.apply(w, transpose=True), w @ P)
    np.testing.assert_allclose(result.push(w), w @ P / P.sum(0))
    np.testing.assert_allclose(result.map(), P @ y / P.sum(1)[:, None])
    np.testing.assert_allclose(result.interpolate(0.25), 0.75 * x + 0.25 * result.map())
    np.testing.assert_allclose(result.sparse_plan.toarray(), P, atol=1e-12)
    assert result.sparse_plan.nnz < P.size
    new = rng.normal(size=(7, 2))
    reached = plan_of((costs(new, y).min(1), result.potential_b), costs(new, y), 0.01, None, b)
    np.testing.assert_allclose(result.map(new), reached @ y / reached.sum(1)[:, None])


def test_large_results_agree_with_the_plan(rng):
    x, y = rng.random((2100, 2)), rng.random((2000, 2))
    result = gpuot.solve_sample(x, y, reg=1e-3)
    P = assert_optimal(result, costs(x, y))
    np.testing.assert_allclose(result.map(x), P @ y / P.sum(1)[:, None])
    np.testing.assert_allclose(result.push(x), P.T @ x / P.sum(0)[:, None])
    assert result.value_linear == pytest.approx((P * costs(x, y)).sum())


@pytest.mark.parametrize(
    "make",
    [
        lambda codes: codes * 10,
        lambda codes: np.array(["T cell", "B cell", None])[codes],
        lambda codes: pd.Series(codes + 0.5, dtype="category"),
        lambda codes: list(map(str, codes)),
    ],
)
def test_labels_are_pushed_by_vote(make, solved, rng):
    result, *_, P = solved
    codes = rng.integers(3, size=30)
    winners = (np.eye(3)[codes].T @ P).argmax(axis=0)
    assert list(result.push(make(codes))) == list(make(winners))


def test_a_label_for_every_point(rng):
    result = gpuot.solve(rng.random((150, 40)), reg=0.01)
    np.testing.assert_array_equal(result.push(np.arange(150)), result.plan.argmax(axis=0))


@pytest.mark.parametrize("as_cost", [np.asarray, sparse.csr_array])
def test_samples_follow_the_plan(as_cost, backend, rng):
    result = gpuot.solve(
        as_cost(rng.random((4, 5)) + 0.1), histogram(rng, 4), reg=0.2, backend=backend
    )
    counts = np.zeros((4, 5))
    np.add.at(counts, tuple(result.sample(200_000).T), 1)
    np.testing.assert_allclose(counts / 200_000, result.plan, atol=3e-3)


def test_samples_follow_their_seed():
    first, again, other = (
        gpuot.solve(np.eye(9), reg=1, random_state=seed).sample(30) for seed in (1, 1, 2)
    )
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize("max_iter", [1, 2, 5])
@pytest.mark.parametrize("n", [30, 600])
def test_stopping_short_warns_and_reports_the_true_error(n, max_iter, backend, rng):
    C = costs(rng.random((n, 2)), rng.random((n, 2)))
    with pytest.warns(gpuot.ConvergenceWarning, match="Raise max_iter") as caught:
        result = gpuot.solve(C, reg=1e-5, max_iter=max_iter, backend=backend)
    assert caught[0].filename == __file__
    assert (result.converged, result.n_iter, result.reg) == (False, max_iter, 1e-5)
    P = plan_of(result.potentials, C, 1e-5)
    assert result.marginal_error == pytest.approx(abs(P.sum(0) - 1 / n).sum(), abs=0.02)
    assert np.isfinite([result.value, result.value_linear]).all()
    if n < 100:
        assert result.bounds[0] <= exact(C) <= result.bounds[1]


@pytest.mark.parametrize("options", [{"reg": 1e-2, "tol": 1e-18}, {"reg": 1e-15}])
def test_a_tolerance_below_rounding_is_given_up(options, backend, rng):
    with pytest.warns(gpuot.ConvergenceWarning, match="float64 can resolve no more"):
        result = gpuot.solve(rng.random((20, 23)), backend=backend, **options)
    assert np.isfinite(result.value)


def test_bounds_stay_finite_with_forbidden_pairs(backend, rng):
    C = np.where(
        (rng.random((20, 20)) < 0.3) | np.eye(20, dtype=bool), rng.random((20, 20)), np.inf
    )
    lower, upper = gpuot.solve(C, reg=1e-4, backend=backend).bounds
    assert lower - 1e-9 <= exact(C) <= upper < lower + 1e-3


@pytest.mark.parametrize("n", [20, 600])
def test_history_and_progress_see_every_iteration(n, backend, rng):
    steps = []
    result = gpuot.solve(rng.random((n, n)), reg=1e-3, progress=steps.append, backend=backend)
    assert steps == result.history
    assert [step.iteration for step in steps] == list(range(1, result.n_iter + 1))
    assert steps[-1].reg == 1e-3
    assert steps[-1].marginal_error == pytest.approx(result.marginal_error, rel=1e-3, abs=1e-12)


def test_progress_bar_goes_to_standard_error(capsys):
    gpuot.solve(np.eye(3), reg=0.1, progress=True)
    out, err = capsys.readouterr()
    assert (out, "error" in err) == ("", True)


def test_contraction_bounds_the_plain_iteration(rng):
    C, a, b = rng.random((6, 6)), histogram(rng, 6), histogram(rng, 6)
    result = gpuot.solve(C, a, b, 0.5, tol=1e-13)
    kernel, answer, v = np.exp(-C / 0.5), b * np.exp(result.potential_b / 0.5), rng.random(6)
    after = b / (kernel.T @ (a / (kernel @ v)))
    assert np.ptp(np.log(after / answer)) <= result.contraction * np.ptp(np.log(v / answer))
    assert result.contraction == pytest.approx(np.tanh(np.ptp(C)) ** 2)
    assert gpuot.solve(C, a, b, 1e-3).contraction is None


def test_a_plan_too_large_is_refused_with_its_size(monkeypatch, rng):
    monkeypatch.setattr(type(load_backend("numba")), "free_bytes", lambda _: 2**27)
    result = gpuot.solve_sample(rng.random(4096), rng.random(4096), reg=1.0)
    with pytest.raises(MemoryError, match=r"0\.125 GiB.*apply.*sparse_plan"):
        _ = result.plan
    with pytest.raises(MemoryError, match="apply"):
        _ = result.sparse_plan


def test_changing_the_input_later_never_changes_the_answer(rng):
    small, large, x = rng.random((9, 9)), rng.random((800, 800)), rng.random((9, 2))
    expected = (
        gpuot.solve(small.copy(), reg=0.1).plan,
        gpuot.solve_sample(x.copy(), x[::-1].copy(), reg=0.1).plan,
    )
    results = gpuot.solve(small, reg=0.1), gpuot.solve_sample(x, x[::-1], reg=0.1)
    borrowing = gpuot.solve(large, reg=0.1)
    small *= 2
    x *= 2
    large[3, 4] += 1
    np.testing.assert_array_equal([result.plan for result in results], expected)
    with pytest.raises(ValueError, match="M was changed"):
        _ = borrowing.plan


def test_results_print_and_pickle(solved):
    result, *_ = solved
    for word in (
        "converged=True",
        "marginal_error",
        "n_iter",
        "sinkhorn",
        result.backend,
        "reg=0.01",
    ):
        assert word in str(result)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).plan, result.plan)


def test_misuse_is_named(solved):
    result, *_ = solved
    with pytest.raises(ValueError, match="shape"):
        result.apply(np.ones(30))
    with pytest.raises(ValueError, match="dimension"):
        result.map(np.ones((4, 3)))
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.interpolate(2)
    with pytest.raises(ValueError, match="solve_sample"):
        gpuot.solve(np.eye(2), reg=1).map()
