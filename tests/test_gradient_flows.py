"""Gradient flows against the closed forms for Gaussians."""

import numpy as np
import pytest

from gpuot import flows
from tests.test_flows import bump
from tests.test_graphs import line


def moments(masses):
    cells = np.indices(masses.shape).reshape(masses.ndim, -1)
    mean = cells @ masses.ravel()
    return mean, np.square(cells - mean[:, None]) @ masses.ravel()


def well(centre):
    return flows.Potential(lambda x: np.square(x - centre).sum(axis=1) / 2)


def test_the_heat_equation():
    frames = flows.jko(2 * flows.Entropy(), bump((70, 64), (35, 32), 4), 0.25, 20)
    assert np.abs(frames[-1] - bump((70, 64), (35, 32), 6)).sum() < 0.02


@pytest.mark.parametrize("on_graph", [False, True])
def test_fokker_planck(on_graph):
    V, where = np.square(np.arange(120) - 70.0) / 2, {"graph": line(120)} if on_graph else {}
    frames = flows.jko(
        flows.Potential(V) + 64 * flows.Entropy(), bump((120,), [40], 4), 0.01, 60, **where
    )
    mean, variance = moments(frames[-1])
    assert mean == pytest.approx(70 - 30 * np.exp(-0.6), abs=0.1)
    assert variance == pytest.approx(64 - 48 * np.exp(-1.2), rel=0.02)


def test_a_quadratic_attraction_is_a_well_at_the_mean(backend):
    start, heat = bump((40,), [20], 4), 9 * flows.Entropy()
    drawn = flows.jko(
        flows.Interaction(lambda d: d[:, 0] ** 2 / 2) + heat, start, 0.05, 2, backend=backend
    )
    np.testing.assert_allclose(
        drawn, flows.jko(well(moments(start)[0]) + heat, start, 0.05, 2), atol=1e-5
    )


def test_a_crowd_packs_to_its_cap():
    frames = flows.jko(well(30) + flows.Congestion(0.05), bump((60,), [22], 9), 0.5, 20)
    assert frames.max() <= 0.05 * (1 + 1e-5)
    np.testing.assert_allclose(frames[-1, 22:39], 0.05, rtol=1e-2)


def test_the_distance_to_a_target_falls_exponentially(rng):
    frames = flows.jko(flows.Distance(bump((80,), [55], 5), reg=2.0), bump((80,), [25], 5), 0.1, 5)
    assert moments(frames[-1])[0] == pytest.approx(55 - 30 * 0.9**5, abs=0.2)
    x = rng.random((30, 2))
    np.testing.assert_allclose(flows.particles(flows.Distance(x + 1), x, 0.5, 2)[-1], x + 0.75)
    np.testing.assert_allclose(
        flows.particles(flows.Distance(x + 1), x, 3, 1, implicit=True)[-1], x + 0.75, atol=1e-5
    )


@pytest.mark.parametrize("implicit", [False, True])
def test_particles_follow_fokker_planck(implicit, rng):
    x = rng.normal(size=(300, 2)) * 0.7 + 3
    last = flows.particles(well(0) + flows.Entropy(), x, 0.002, 100, implicit=implicit)[-1]
    np.testing.assert_allclose(last.mean(axis=0), x.mean(axis=0) * np.exp(-0.2), rtol=0.01)
    assert last.var(axis=0).mean() == pytest.approx(
        1 - (1 - x.var(axis=0).mean()) * np.exp(-0.4), rel=0.05
    )


@pytest.mark.parametrize(
    "energy",
    [
        flows.Entropy(),
        flows.Congestion(0.5),
        flows.Interaction(lambda d: np.cos(d).prod(axis=1)),
        well(1),
    ],
    ids=lambda e: type(e).__name__,
)
def test_the_forces_on_particles_are_the_gradient(energy, rng):
    (x, along), weights = rng.random((2, 25, 2)), rng.random(25)
    wanted = (energy(x + 1e-7 * along, weights)[0] - energy(x - 1e-7 * along, weights)[0]) / 2e-7
    assert (energy(x, weights)[1] * along).sum() == pytest.approx(wanted, rel=1e-5)


def test_a_step_that_is_too_long_is_an_error():
    with pytest.raises(ValueError, match="implicit"):
        flows.particles(well(0), [[1.0]], 100, 20)
