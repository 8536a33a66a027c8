"""Entropic barycenters, against textbook projections and closed forms."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

import gpuot
from tests import reference
from tests.reference import costs, grid_costs, histogram, image
from tests.test_grids import blob, windy

WEIGHTS = np.array([0.2, 0.5, 0.3])


def distance(result, expected):
    assert result.converged
    return np.abs(result.barycenter.ravel() - np.ravel(expected)).sum()


@pytest.mark.parametrize("rho", [np.inf, 0.4])
def test_inputs_on_different_supports(rho, backend, rng):
    support, sizes = rng.random((21, 2)), (9, 30, 17)
    M = [costs(rng.random((n, 2)), support) for n in sizes]
    inputs = [histogram(rng, n, 3 if rho == np.inf else n) for n in sizes]
    result = gpuot.barycenter(
        M, inputs, 7 * WEIGHTS, 0.05, unbalanced=rho, backend=backend, tol=1e-9
    )
    assert distance(result, reference.barycenter(M, inputs, WEIGHTS, 0.05, rho)) < 1e-6


@pytest.mark.parametrize(
    ("reg", "options"),
    [
        (2.0, {"debias": False}),
        (1.0, {"debias": True}),
        (1.5, {"debias": False, "unbalanced": 4.0}),
        (1.0, {"debias": False, "metric": windy, "periodic": True}),
    ],
)
def test_images_against_the_textbook(reg, options, backend, rng):
    images = [image(rng, (7, 10), empty=0) + 0.002 for _ in WEIGHTS]
    C = grid_costs(
        (7, 10), options.get("metric", "sqeuclidean"), 1.0, options.get("periodic", False)
    )
    flat, rho = np.reshape(images, (3, -1)), options.get("unbalanced", np.inf)
    expected = reference.barycenter([C] * 3, flat, WEIGHTS, reg, rho, options["debias"])
    result = gpuot.barycenter_grid(images, WEIGHTS, reg, backend=backend, **options)
    assert result.barycenter.shape == (7, 10)
    assert distance(result, expected) < 1e-4


@pytest.mark.parametrize("reg", [0.05, "auto", 4.0, 32.0])
def test_translates_give_the_shape_at_the_mean_shift(reg):
    shape = blob((40, 52), (8, 9), 6) + 2 * blob((40, 52), (5, 12), 3)
    images = [np.roll(shape, shift, (0, 1)) for shift in [(0, 0), (20, 10), (10, 30)]]
    result = gpuot.barycenter_grid(images, WEIGHTS, reg)
    assert distance(result, np.roll(shape, (13, 14), (0, 1))) < 0.01 * shape.sum()
    assert result.barycenter.sum() == pytest.approx(shape.sum())


def test_gaussians_in_a_volume():
    def gaussian(mean, deviation):
        cells = np.exp(
            -np.square(np.indices((26, 24, 22)).T - mean).sum(axis=-1).T / (2 * deviation**2)
        )
        return cells / cells.sum()

    images = gaussian((8, 9, 12), 1.8), gaussian((16, 13, 10), 1.8)
    sharp, blurred = (gpuot.barycenter_grid(images, reg=3.0, debias=each) for each in (True, False))
    assert distance(sharp, gaussian((12, 11, 11), 1.8)) < 1e-3
    assert distance(blurred, gaussian((12, 11, 11), np.sqrt(1.8**2 + 3.0 / 2))) < 1e-3
    assert pickle.loads(pickle.dumps(sharp)).value == pytest.approx(16 + 4 + 1, rel=1e-3)


@pytest.mark.parametrize("reg", [0.02, 0.3])
def test_under_a_cell_of_blur(reg, rng):
    images = [image(rng, (9, 11)) for _ in WEIGHTS]
    sharp, plain = (gpuot.barycenter_grid(images, reg=reg, debias=each) for each in (True, False))
    worse = gpuot.solve_grid(images, plain.barycenter, reg=reg, debias=True, batch=True).value
    assert sharp.sharpness_error < 1e-4
    assert sharp.value < worse.mean()


@pytest.mark.parametrize("seed", range(6))
def test_sharpening_goes_on_where_a_plain_step_raises_the_error(seed):
    rng = np.random.default_rng(seed)
    images = [np.kron(image(rng, (6, 8)) ** 3, np.ones((5, 5))) for _ in range(2)]
    result = gpuot.barycenter_grid(images, normalize=True, tol=1e-4, max_iter=500)
    assert result.sharpness_error < 5e-3


def test_the_unbalanced_debiased_barycenter_is_a_minimum(rng):
    images = np.stack([mass * image(rng, (6, 5), empty=0) for mass in (1, 2, 3)])
    result = gpuot.barycenter_grid(images, WEIGHTS, 0.8, unbalanced=3.0, tol=1e-9)

    def objective(centre):
        options = {"unbalanced": 3.0, "debias": True, "batch": True, "tol": 1e-10}
        return WEIGHTS @ gpuot.solve_grid(images, centre, reg=0.8, **options).value

    assert result.value == pytest.approx(objective(result.barycenter))
    for nudge in 1e-3 * rng.standard_normal((4, 6, 5)):
        assert (
            min(objective(result.barycenter * (1 + sign * nudge)) for sign in (1, -1))
            > result.value
        )


def test_on_a_line_a_tiny_reg_gives_the_mean_of_the_quantiles(rng):
    x, inputs = np.linspace(0, 1, 80), histogram(rng, (3, 80)) ** 3
    inputs /= inputs.sum(axis=1, keepdims=True)
    result, levels = (
        gpuot.barycenter(costs(x, x), inputs, WEIGHTS, 1e-6),
        np.linspace(0, 1, 4001)[1:-1],
    )
    quantiles = np.array(
        [x[np.searchsorted(each.cumsum(), levels)] for each in (*inputs, result.barycenter)]
    )
    assert result.converged
    assert np.abs(WEIGHTS @ quantiles[:3] - quantiles[3]).mean() < 0.3 / 79


def test_forbidden_pairs_and_an_input_of_no_weight():
    x = np.arange(12.0)
    C = np.where(np.abs(x[:, None] - x) <= 3, costs(x, x), np.inf)
    inputs = np.eye(12)[[2, 11, 6]]
    pairs = np.nonzero(np.inf > C)
    for M in (C, [C] * 3, sparse.csr_array((C[pairs], pairs))):
        expected = np.where(np.abs(x - 4) <= 1, np.exp(-np.square(x - 4)), 0)
        assert (
            distance(gpuot.barycenter(M, inputs, [1, 0, 1], 1.0), expected / expected.sum()) < 1e-5
        )
        with pytest.raises(ValueError, match="infeasible"):
            gpuot.barycenter(M, inputs, reg=1.0)


@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize("max_iter", [1, 3])
def test_stopping_short_warns(debias, max_iter, rng):
    with pytest.warns(gpuot.ConvergenceWarning, match=f"max_iter={max_iter}"):
        result = gpuot.barycenter_grid(
            [image(rng, (9, 9)) for _ in range(2)], debias=debias, max_iter=max_iter
        )
    assert (result.converged, result.n_iter) == (False, max_iter)
    assert result.barycenter.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": [np.ones((3, 4)), np.ones((4, 3))]}, r"images\[1\] has shape \(4, 3\)"),
        ({"images": []}, "shape"),
        ({"images": [np.ones(3), 2 * np.ones(3)]}, r"images\[1\] has mass 6: normalize"),
        ({"images": [np.ones(3), np.zeros(3)]}, r"images\[1\] has no mass"),
        ({"weights": [1, 2, 3]}, "weights has shape"),
        ({"weights": [1, -1]}, "negative"),
        ({"mass": 1.0}, "cannot take mass"),
        ({"unbalanced": (1, 2)}, "one number"),
        ({"metric": windy}, "debias=False"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        gpuot.barycenter_grid(**{"images": np.ones((2, 3, 4)), **arguments})


def test_histograms_in_columns_are_refused():
    with pytest.raises(ValueError, match="one histogram in each row"):
        gpuot.barycenter(np.eye(5), np.ones((5, 2)), reg=1.0)


def test_an_exact_barycenter_matches_the_whole_linear_program(backend, rng):
    M, histograms, shares = (
        rng.random((9, 7)),
        reference.histogram(rng, (3, 9), 2.0),
        np.array([0.2, 0.3, 0.5]),
    )
    sums = np.vstack([np.kron(np.eye(27), np.ones(7)), np.kron(np.eye(3), np.tile(np.eye(7), 9))])
    shared = np.vstack([np.zeros((27, 7)), -np.tile(np.eye(7), (3, 1))])
    wanted = linprog(
        np.r_[np.kron(shares, M.ravel()), np.zeros(7)],
        A_eq=np.c_[sums, shared],
        b_eq=np.r_[histograms.ravel(), np.zeros(21)],
    ).fun
    r = gpuot.barycenter(1e-9 * M, histograms, shares, backend=backend)
    assert 1e9 * r.value == pytest.approx(wanted)
    assert shares @ gpuot.solve(M, histograms, r.barycenter).value == pytest.approx(wanted)


def test_exact_barycenters_of_translates(rng):
    shape = np.pad(rng.random((3, 3)), ((1, 5), (0, 7)))
    images = [shape, np.roll(shape, (4, 6), (0, 1))]
    np.testing.assert_allclose(
        gpuot.barycenter_grid(images, reg=None).barycenter,
        np.roll(shape, (2, 3), (0, 1)),
        atol=1e-7,
    )
    x = rng.random((40, 2))
    r = gpuot.barycenter_sample([x, x[::-1] + 4, np.r_[x, x] + [8, 0]], [2, 1, 1], size=40)
    assert gpuot.solve_sample(r.barycenter, x + np.array([3, 1])).value < 1e-20
    assert r.value == pytest.approx((2 * 10 + 10 + 26) / 4)


def test_free_support_on_a_line_averages_the_quantiles(rng):
    clouds = rng.normal(size=(3, 25))
    np.testing.assert_allclose(
        np.sort(gpuot.barycenter_sample(clouds).barycenter), np.sort(clouds).mean(axis=0)
    )
