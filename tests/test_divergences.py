import numpy as np
import pytest
from scipy import stats
from scipy.optimize import linprog
from scipy.spatial.distance import jensenshannon
from scipy.special import kl_div

from gpuot import divergences
from gpuot.api.discrepancy import Discrepancy
from tests import reference
from tests.test_graphs import line


def test_phi_divergences_at_zeros():
    a, b = np.array([0.0, 0, 0.25, 0.75]), np.array([0.0, 0.5, 0.25, 0.25])
    assert divergences.kl(a, 2 * b) == pytest.approx(kl_div(a, 2 * b).sum())
    assert divergences.kl(b, a) == divergences.chi_squared(b, a) == np.inf
    assert divergences.total_variation(a, b) == 1
    assert divergences.hellinger(a, b) == pytest.approx(2 - 2 * np.sqrt(a * b).sum())
    assert divergences.jensen_shannon(a, b) == pytest.approx(jensenshannon(a, b) ** 2)
    np.testing.assert_allclose(divergences.chi_squared([a, b], [b, b], axis=1), [1.5, 0])
    assert divergences.kl([1 + 1e-6], [1]) == pytest.approx(5e-13, rel=1e-5, abs=0)
    with pytest.raises(ValueError, match="negative"):
        divergences.kl([-1], [1])


def test_dudley_is_its_dual(rng):
    x, masses = 4 * rng.random((9, 2)), rng.random(9)
    steps = (np.eye(9)[:, None] - np.eye(9)).reshape(-1, 9)
    wanted = -linprog(
        np.r_[-masses[:5], masses[5:]],
        steps,
        reference.costs(x, x, "euclidean").ravel(),
        bounds=(-1, 1),
    ).fun
    assert divergences.dudley(x[:5], x[5:], masses[:5], masses[5:]) == pytest.approx(wanted)


def test_mmd(backend, rng):
    x, y, b = rng.random((20, 3)), rng.random((15, 3)), reference.histogram(rng, 15)
    signed, K = (
        np.r_[np.full(20, 0.05), -b],
        np.exp(-reference.costs(np.r_[x, y], np.r_[x, y]) / 0.18),
    )
    assert divergences.mmd(x, y, None, b, "gaussian", sigma=0.3, backend=backend) == pytest.approx(
        signed @ K @ signed
    )
    wanted = stats.energy_distance(x[:, 0], y[:, 0], None, b) ** 2
    assert divergences.mmd(x[:, 0], y[:, 0], None, b, backend=backend) == pytest.approx(wanted)


def test_the_sobolev_norm_on_a_line_is_that_of_the_cumulative_sums(rng):
    a, b = reference.histogram(rng, (2, 12))
    wanted = pytest.approx(0.25 * np.square(np.cumsum(a - b)).sum())
    assert divergences.sobolev(a, b, spacing=0.5) == wanted
    assert divergences.sobolev(a, b, graph=line(12, 0.5)) == wanted
    assert (
        3 * divergences.sobolev(np.tile(a / 3, (3, 1)), np.tile(b / 3, (3, 1)), spacing=0.5)
        == wanted
    )


@pytest.mark.parametrize("axes", [1, 5])
def test_energy_gradients_in_a_batch_with_coincident_points(axes, backend, rng):
    x, y = rng.random((2, 21, axes)), rng.random((300, axes))
    x[:, 0], a = y[0], reference.histogram(rng, (2, 21))

    def pull(others, weights):
        steps = x[:, :, None] - others
        lengths = np.linalg.norm(steps, axis=3, keepdims=True)
        return (weights * steps / np.where(lengths > 0, lengths, 1)).sum(axis=2)

    wanted = 2 * a[..., None] * (pull(y, 1 / 300) - pull(x[:, None], a[:, None, :, None]))
    found = Discrepancy(x, y, a, None, "energy", None, backend, ("X_a",)).gradient("X_a")
    np.testing.assert_allclose(found, wanted, atol=1e-9)
