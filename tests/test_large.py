"""The fast Gauss transform, and the solves that go through it, against dense sums."""

import numpy as np
import pytest

import gpuot
from gpuot.backends import load_backend
from gpuot.backends.costs import Points
from gpuot.geometry import large
from gpuot.geometry.midpoints import Midpoints
from tests import reference
from tests.test_conformance import softmin


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("error", [1e-3, 1e-8])
def test_the_error_is_relative_and_bounded(axes, error, rng):
    x, y, eps = rng.random((1, 60, axes)), rng.random((1, 50, axes)) + 30, 0.02
    h, backend = rng.normal(size=(1, 50)) * 0.05 + 60 * y.sum(axis=2), load_backend("numba")
    wanted = softmin(reference.costs(x[0], y[0])[None], h, eps)
    with backend.running():
        grid, shares = (
            Midpoints.of(Points(x, y, 2, 2.0), backend, eps, error),
            np.full((1, 60), -np.log(60)),
        )
        whole = grid.whole().way.softmin(backend, h, eps, np.float64)[0]
        choice = grid.choose(h, shares, wanted)
        some = choice.way.softmin(backend, h, eps, np.float64)[0]
    assert np.abs(whole - wanted).max() <= error * eps
    assert np.abs(np.expm1((whole - some) / eps)).mean() <= choice.dropped + 1e-10 <= error
    assert choice.way.rows.shape[2] < grid.size or axes == 1


@pytest.fixture(params=[1e-9, 1e9], ids=["nodes", "direct"])
def _small_is_large(request, monkeypatch):
    monkeypatch.setattr(large, "LARGE_FROM", 100)
    monkeypatch.setattr(large, "PASSES", request.param)
    monkeypatch.setattr(Midpoints, "whole", lambda _: None)


@pytest.mark.usefixtures("_small_is_large")
@pytest.mark.parametrize(
    "options", [{}, {"unbalanced": 0.3}, {"mass": 0.6}, {"debias": True}], ids=str
)
def test_solves_meet_their_tolerance(options, rng):
    x, y, a = rng.random((700, 2)), rng.normal(size=(600, 2)) / 3, reference.histogram(rng, 700)
    a[:9], y[0] = 0, 3
    a, C = a / a.sum(), reference.costs(x, y)
    r = gpuot.solve_sample(x, y, a, reg=5e-3, tol=1e-5, **options)
    stored = gpuot.solve(
        C, a, reg=5e-3, tol=1e-9, **{k: v for k, v in options.items() if k != "debias"}
    )
    assert np.abs(r.plan - stored.plan).sum() < 2e-4
    assert r.value_linear == pytest.approx(stored.value_linear, rel=1e-3)
    assert "debias" in options or r.value == pytest.approx(stored.value, rel=1e-5)
    np.testing.assert_allclose(r.apply(y), stored.apply(y), atol=1e-5)
    if not options:
        reference.assert_optimal(r, C, a)


@pytest.mark.usefixtures("_small_is_large")
def test_on_every_backend(backend, rng):
    x, y = rng.random((2, 110, 1))
    reference.assert_optimal(
        gpuot.solve_sample(x, y, reg=0.02, tol=1e-3, backend=backend, max_iter=60),
        reference.costs(x, y),
    )
