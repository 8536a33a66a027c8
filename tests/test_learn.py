import numpy as np
import pytest
from scipy import stats

import gpuot
from gpuot import learn
from tests import reference


@pytest.mark.parametrize("reg", [None, "auto"])
def test_a_generator_is_fitted(reg, rng):
    noise = rng.normal(size=(60, 2))
    fit = learn.fit_measure(
        lambda p: noise * p[0] + p[1], [[1, 1], [0, 0]], noise[::-1] * [2, 0.5] + [3, -1], reg=reg
    )
    np.testing.assert_allclose(fit.parameters, [[2, 0.5], [3, -1]], atol=2e-3)


def test_a_density_is_fitted():
    x = np.linspace(-8, 8, 80)

    def model(p):
        masses = stats.norm.pdf(x, p[0], np.exp(p[1]))
        return x, masses / masses.sum()

    np.testing.assert_allclose(
        learn.fit_measure(model, [-2, 0], *model([1, 0.4])).parameters, [1, 0.4], atol=2e-3
    )


def test_a_metric_learns_to_ignore_a_nuisance(rng):
    labels = np.arange(8) % 2
    clouds = [0.1 * rng.normal(size=(10, 2)) + [label, 5 * rng.normal()] for label in labels]
    L = learn.learn_metric(clouds, labels).parameters
    assert np.linalg.norm(L[1]) < 0.03 * np.linalg.norm(L[0])


def test_a_cost_is_recovered_from_its_plan(rng):
    features, a, b = (
        rng.random((3, 8, 9)) * [[[1]], [[100]], [[1]]],
        reference.histogram(rng, 8),
        reference.histogram(rng, 9),
    )
    plan = gpuot.solve(np.tensordot([1, 0.02, -0.5], features, 1), a, b, 0.5, tol=1e-10).plan
    np.testing.assert_allclose(
        learn.inverse_transport(plan, features, 0.5).parameters, [1, 0.02, -0.5], rtol=1e-3
    )
    np.testing.assert_allclose(
        gpuot.solve(learn.inverse_transport(plan).parameters, a, b, 1.0).plan, plan, atol=1e-6
    )


def test_a_conjugate_posterior_and_its_evidence(rng):
    X, y = rng.normal(size=(20, 3)) * [1, 300, 0.1] + [0.5, 100, 0], rng.normal(size=20)
    precision = X.T @ X + np.eye(3)

    def log_density(w):
        return stats.norm.logpdf(w).sum(axis=1) + stats.norm.logpdf(y - w @ X.T).sum(axis=1)

    full, diagonal = (
        learn.fit_gaussian(log_density, lambda w: y @ X - w @ precision, np.zeros(3), mean_field=k)
        for k in (False, True)
    )
    np.testing.assert_allclose(
        [full.mean, diagonal.mean], [np.linalg.solve(precision, y @ X)] * 2, rtol=1e-3
    )
    np.testing.assert_allclose(full.cov @ precision, np.eye(3), atol=1e-3)
    np.testing.assert_allclose(diagonal.cov, np.diag(1 / precision.diagonal()), rtol=1e-4)
    assert (
        diagonal.elbo
        < full.elbo
        == pytest.approx(stats.multivariate_normal(cov=X @ X.T + np.eye(20)).logpdf(y))
    )


def test_a_quartic_well():
    fit = learn.fit_gaussian(
        lambda x: -((x[:, 0] - 5) ** 4), lambda x: -4 * (x - 5) ** 3, 0.0, samples=20_000
    )
    assert (fit.mean[0], fit.cov[0, 0]) == pytest.approx((5, 12**-0.5), rel=0.02)
