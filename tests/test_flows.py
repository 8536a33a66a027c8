"""Benamou-Brenier, Beckmann and back-and-forth on grids."""

import numpy as np
import pytest

import gpuot
from tests import reference
from tests.test_exact import assert_certified


def bump(shape, centre, width):
    squares = sum(np.square(axis - c) for axis, c in zip(np.indices(shape), centre, strict=True))
    values = np.exp(-squares / (2 * width**2))
    return values / values.sum()


def assert_path(r, a, b):
    assert r.converged
    assert r.density.min() >= 0
    np.testing.assert_allclose(r.density.reshape(len(r.density), -1).sum(axis=1), a.sum())
    np.testing.assert_allclose(r.density[[0, -1]], [a, b], atol=1e-7 * a.sum())


@pytest.mark.parametrize(
    ("shape", "start", "shift"),
    [
        ((70,), [20], [30]),
        ((41, 60), [15, 16], [10, 26]),
        ((38, 28, 29), [15, 13.5, 13.5], [7, 0, 1]),
    ],
)
def test_a_bump_moves_by_its_shift(shape, start, shift):
    start, shift = np.array(start), np.array(shift)
    a, middle, b = (5 * bump(shape, start + t * shift, 4) for t in (0, 0.5, 1))
    r = gpuot.solve_dynamic(a, b, spacing=0.1)
    assert_path(r, a, b)
    assert r.value == pytest.approx(0.05 * shift @ shift, rel=0.01)
    assert np.abs(r.interpolate(0.5) - middle).sum() < 0.05 * 5
    np.testing.assert_allclose(
        r.momentum[7].reshape(-1, len(shape)).sum(axis=0), 0.5 * shift, atol=0.02 * shift.max()
    )


def test_every_backend_agrees(backend):
    a, b = bump((10, 9), (3, 3), 1.5), bump((10, 9), (6, 5), 2)
    for solve in (
        lambda **o: gpuot.solve_dynamic(a, b, steps=4, **o),
        lambda **o: gpuot.solve_grid(a, b, "euclidean", **o),
    ):
        assert solve(backend=backend, tol=1e-2).value == pytest.approx(
            solve(tol=1e-4).value, rel=1e-2
        )


def test_errors_fall_as_the_grid_is_refined():
    errors = []
    for n in (16, 32, 64):
        a, b = (bump((n, n), np.multiply(centre, n), n / 14) for centre in [(0.3, 0.3), (0.6, 0.7)])
        values = (
            gpuot.solve_dynamic(a, b, steps=n // 2, tol=5e-4).value / n,
            gpuot.solve_grid(a, b, 1, tol=3e-4).value * 0.5,
        )
        errors.append(np.abs(np.divide(values, 0.25 * n) - 1))
    assert (np.diff(errors, axis=0) < 0).all()


def test_shapes_with_empty_cells_match_the_exact_solver():
    i, j = np.indices((48, 48))
    a, b = 1.0 * (np.hypot(i - 15, j - 14) < 9), 1.0 * ((abs(i - 32) < 4) & (abs(j - 28) < 15))
    r = gpuot.solve_dynamic(a, b, normalize=True)
    assert_path(r, a / a.sum(), b / b.sum())
    assert r.value == pytest.approx(gpuot.solve_grid(a, b, normalize=True).value, rel=0.01)


def test_mass_goes_round_a_thin_wall():
    walls = np.zeros((40, 41), bool)
    walls[:25, 20] = True
    a, b = bump(walls.shape, (10, 8), 1.5), bump(walls.shape, (10, 32), 1.5)
    r = gpuot.solve_dynamic(a, b, obstacles=walls, tol=1e-2)
    assert_path(r, a, b)
    assert not r.density[:, walls].any()
    assert 1 < r.value / (2 * np.hypot(14.5, 11.5) + 1) ** 2 < 1.25


def test_a_cap_spreads_a_crowd():
    a, b = np.zeros((2, 24, 40))
    a[7:17, 3:9], b[7:17, 31:37] = 1, 1
    cap = np.where(abs(np.arange(40) - 20) < 4, 0.3, 1) * np.ones_like(a)
    r = gpuot.solve_dynamic(a, b, cap=cap, tol=1e-2)
    assert_path(r, a, b)
    assert (r.density <= cap * (1 + 1e-9)).all()
    assert r.value > 1.005 * 60 * 28**2


def test_no_move_and_a_tiny_one():
    a = bump((40, 40), (20, 20), 4)
    assert gpuot.solve_dynamic(a, a).value == gpuot.solve_grid(a, a, "euclidean").value == 0
    assert gpuot.solve_dynamic(a, bump(a.shape, (20, 20.001), 4)).value == pytest.approx(
        1e-6, rel=0.02
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obstacles": [0, 1, 0]}, "infeasible.*cut off"),
        ({"obstacles": [1, 0, 0]}, "infeasible.*inside"),
        ({"obstacles": [1, 0]}, "shape"),
        ({"cap": 0.5}, "infeasible.*cap"),
        ({"steps": 1}, "steps"),
        ({"unbalanced": 1}, "cannot take unbalanced"),
    ],
)
def test_bad_dynamic_input(options, message):
    with pytest.raises(ValueError, match=message):
        gpuot.solve_dynamic([1, 0, 0], [0, 0, 1], **options)


@pytest.mark.parametrize(("shape", "shift"), [((90, 101), (24, -32)), ((40, 30, 30), (9, 0, 0))])
def test_w1_of_a_bump_is_its_shift(shape, shift):
    a, b = (
        3 * bump(shape, np.divide(shape, 2) + np.multiply(shift, t), min(shape) / 9)
        for t in (-0.5, 0.5)
    )
    r = gpuot.solve_grid(a, b, "euclidean", spacing=2.0)
    assert r.value == pytest.approx(6 * np.linalg.norm(shift), rel=5e-3)
    assert r.value == pytest.approx(np.linalg.norm(r.flow, axis=-1).sum())
    axes = range(len(shape))
    np.testing.assert_allclose(
        sum(np.diff(r.flow[..., k], axis=k, prepend=0) for k in axes) / 2, a - b, atol=1e-12
    )
    f = r.potential_a
    slopes = [np.diff(f, axis=k, append=f.take([-1], k)) / 2 for k in axes]
    assert np.linalg.norm(slopes, axis=0).max() <= 1 + 1e-12
    assert (f * (a - b)).sum() == pytest.approx(r.bounds[0])
    assert r.bounds[0] >= r.value * (1 - 1e-3)
    with pytest.raises(ValueError, match=r"continuous.*simplex"):
        r.plan  # noqa: B018


def test_w1_is_near_the_discrete_optimum():
    a, b = bump((30, 30), (9, 9), 3), (bump((30, 30), (20, 8), 3) + bump((30, 30), (15, 22), 4)) / 2
    discrete = gpuot.solve_grid(a, b, "euclidean", method="simplex")
    assert gpuot.solve_grid(a, b, "euclidean").value == pytest.approx(discrete.value, rel=0.02)


@pytest.mark.parametrize(("shape", "periodic"), [((9, 11), False), ((4, 2, 5), True)])
def test_cityblock_is_an_exact_flow(shape, periodic, rng):
    a, b = reference.image(rng, shape), reference.image(rng, shape)
    r = gpuot.solve_grid(a, b, "cityblock", spacing=0.5, periodic=periodic)
    assert_certified(
        r, reference.grid_costs(shape, "cityblock", 0.5, periodic), a.ravel(), b.ravel()
    )
    assert np.abs(r.flow).sum() == pytest.approx(r.value)


def test_back_and_forth_matches_two_gaussians():
    a, b = bump((128, 120), (50, 50), 8), bump((128, 120), (70, 65), 12)
    r = gpuot.solve_grid(a, b, method="back_and_forth")
    assert r.value == pytest.approx(20**2 + 15**2 + 2 * 4**2, rel=2e-3)
    np.testing.assert_allclose(r.map([[50, 50], [58, 46]]), [[70, 65], [82, 59]], atol=0.4)
    assert np.abs(r.interpolate(0.5) - bump(a.shape, (60, 57.5), 10)).sum() < 0.05
