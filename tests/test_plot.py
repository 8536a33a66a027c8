"""What `gpuot.plot` draws is the result's own numbers."""

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import gpuot
from tests.test_grids import blob

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _drawn():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


@pytest.fixture(scope="module")
def shift():
    a = blob((20, 30), (6, 6), 4)
    return gpuot.solve_grid(a, np.roll(a, (6, 16), (0, 1)), reg=0.2, spacing=(2, 1))


def test_a_large_plan_is_binned(shift):
    shown = gpuot.plot.plan(shift).images[0].get_array()
    np.testing.assert_allclose(
        shown, shift.plan.reshape(200, 3, 200, 3).sum(axis=(1, 3)), atol=1e-9
    )


def test_arrows_point_across_and_down_in_the_grid_s_units(shift):
    (arrows,) = gpuot.plot.displacement(shift).collections
    np.testing.assert_allclose([arrows.U, arrows.V], np.full((arrows.N, 2), (16, 12)).T, atol=0.1)
    assert np.hypot(arrows.X - 6, arrows.Y / 2 - 6).max() < 4


def test_points_get_arrows_and_a_strip(rng):
    x = rng.random((30, 2))
    result = gpuot.solve_sample(x, np.add(x, (3, 0)), reg=1e-4)
    np.testing.assert_allclose(gpuot.plot.displacement(result).collections[-1].U, 3, atol=0.02)
    middle = gpuot.plot.interpolation(result, 3)[1].collections[0].get_offsets()
    np.testing.assert_allclose(middle, np.add(x, (1.5, 0)), atol=0.02)


def test_the_strip_shows_each_frame(shift):
    axes = gpuot.plot.interpolation(shift, 3)
    np.testing.assert_array_equal(axes[1].images[0].get_array(), shift.interpolate(0.5))


@pytest.mark.parametrize("shape", [(9,), (4, 5, 6)])
def test_lines_and_volumes_have_strips(shape, rng):
    result = gpuot.solve_grid(*rng.random((2, *shape)), reg=1.0, normalize=True)
    assert len(gpuot.plot.interpolation(result)) == 7
    with pytest.raises(ValueError, match="in the plane"):
        gpuot.plot.displacement(result)


def test_convergence_shows_every_iteration(shift):
    *stages, _ = gpuot.plot.convergence(shift).lines
    assert [y for line in stages for y in line.get_ydata()] == [
        s.marginal_error for s in shift.history
    ]


def test_a_batch_is_refused():
    with pytest.raises(ValueError, match="batch"):
        gpuot.plot.plan(gpuot.solve(np.ones((2, 3, 3)), reg=1.0))


def test_a_flow_is_drawn_only_for_an_image(rng):
    ax = gpuot.plot.flow(gpuot.solve_grid(*rng.random((2, 9, 8)), "cityblock", normalize=True))
    assert ax.images[0].get_array().shape == (9, 8)
    with pytest.raises(ValueError, match="plane"):
        gpuot.plot.flow(gpuot.solve(np.eye(2)))
