"""`solve_grid` with `reg`, against the same problem written out as a matrix."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuot
from gpuot.backends import load_backend
from gpuot.geometry.grids.convolution import Direct, Fourier
from gpuot.geometry.grids.convolved import ConvolvedGrid
from gpuot.geometry.grids.lattice import Lattice
from gpuot.geometry.grids.transfer import GridTransfer
from tests import reference
from tests.reference import displacements, grid_costs, image
from tests.test_conformance import softmin


def windy(d):
    """It is dearer to go one way than the other."""
    return np.sqrt(np.square(d).sum(axis=1)) + 0.4 * d[:, 0] - 2


def flat(result):
    """The result as `reference` expects it."""
    fields = {name: getattr(result, name) for name in ("converged", "reg", "tol", "marginal_error")}
    return SimpleNamespace(potentials=[each.ravel() for each in result.potentials], **fields)


def check(a, b, reg, metric="sqeuclidean", spacing=1.0, periodic=False, **options):
    result = gpuot.solve_grid(a, b, metric, reg, spacing=spacing, periodic=periodic, **options)
    C = grid_costs(a.shape, metric, spacing, periodic)
    P = reference.assert_optimal(flat(result), C, a.ravel(), b.ravel())
    assert result.potential_a.shape == result.potential_b.shape == a.shape
    assert result.value_linear == pytest.approx(reference.linear(P, C), rel=1e-7, abs=1e-9)
    objective = reference.objective(P, C, reg, a.ravel(), b.ravel())
    assert result.value == pytest.approx(
        objective, abs=result.tol * (np.ptp(C[np.inf > C]) + 30 * reg)
    )
    return result, P


def blob(shape, centre, radius):
    return 1.0 * (radius**2 > np.square(np.indices(shape).T - centre).sum(axis=-1).T)


@pytest.mark.parametrize(
    ("shape", "reg", "options"),
    [
        ((130,), 3.0, {}),
        ((9, 14), 0.7, {"spacing": (2.0, 0.6)}),
        ((5, 4, 6), 1.5, {"periodic": (True, False, True)}),
        ((11, 10), 0.5, {"metric": "cityblock"}),
        ((11, 10), 4.0, {"metric": "euclidean", "method": "fft"}),
        ((12, 9), 0.2, {"metric": windy, "periodic": True}),
    ],
)
def test_the_plan_is_optimal_and_the_map_is_its_mean(shape, reg, options, backend, rng):
    a, b = image(rng, shape), image(rng, shape)
    result, P = check(a, b, reg, backend=backend, **options)
    steps = displacements(shape, options.get("spacing", 1.0), options.get("periodic", False))
    moved = (P[:, :, None] * steps).sum(axis=1).reshape(*shape, -1)
    np.testing.assert_allclose(result.map() * a[..., None], moved, atol=1e-8)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple),
    st.sampled_from(["sqeuclidean", "euclidean", "cityblock", 1.5, windy]),
    st.sampled_from([0.01, 0.2, 3.0, 500.0]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_any_shape_metric_and_reg(shape, metric, reg, periodic, seed):
    rng = np.random.default_rng(seed)
    check(
        image(rng, shape), image(rng, shape), reg, metric, rng.uniform(0.5, 2, len(shape)), periodic
    )


@pytest.mark.parametrize("reg", [1e-3, 0.05, 1.0, 30.0])
def test_far_shapes_on_a_black_background(reg):
    a, b = blob((33, 47), (6, 8), 5), blob((33, 47), (25, 36), 7)
    check(a / a.sum(), b / b.sum(), reg)


def test_iterations_do_not_grow_with_the_image():
    counts = []
    for n in (32, 128):
        y, x = np.indices((n, n)) / n
        a, b = 1.1 + np.sin(7 * x) * np.cos(4 * y), 0.1 + x * y
        counts.append(gpuot.solve_grid(a, b, reg=4.0, normalize=True).n_iter)
    assert max(counts) <= 15


def test_gaussians_have_their_closed_form():
    y, x = np.indices((150, 201)) * np.array([0.2, 0.15])[:, None, None]
    a, b = (
        np.exp(-((y - p) ** 2 + (x - q) ** 2) / (2 * s**2))
        for p, q, s in [(10, 9, 1.0), (16, 17, 1.7)]
    )
    result = gpuot.solve_grid(a, b, reg=0.3, spacing=(0.2, 0.15), normalize=True)
    covariance = np.hypot(1.0 * 1.7, 0.3 / 4) - 0.3 / 4
    assert result.value_linear == pytest.approx(36 + 64 + 2 * (1 + 1.7**2 - 2 * covariance), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"unbalanced": 5.0},
        {"unbalanced": (np.inf, 1e4)},
        {"unbalanced": 6.0, "unbalanced_type": "TV"},
        {"mass": 0.6},
        {"debias": True, "unbalanced": 20.0},
    ],
)
def test_other_marginals_agree_with_points(options, rng):
    a, b = image(rng, (13, 17)), 1.2 * image(rng, (13, 17))
    x = np.indices(a.shape).reshape(2, -1).T
    grid = gpuot.solve_grid(a, b, reg=0.8, tol=1e-9, **options)
    cloud = gpuot.solve_sample(x, x, a.ravel(), b.ravel(), reg=0.8, tol=1e-9, **options)
    assert grid.value == pytest.approx(cloud.value, rel=1e-7)
    np.testing.assert_allclose(grid.marginal_b.ravel(), cloud.marginal_b, atol=1e-8)


def test_the_divergence_of_a_shift_is_its_square(backend):
    a = blob((14, 12), (4, 4), 3)
    result = gpuot.solve_grid(
        a, np.roll(a, (5, 3), (0, 1)), reg=6.0, normalize=True, debias=True, backend=backend
    )
    assert result.value == pytest.approx(34, rel=1e-6)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_a_batch_is_its_problems(metric, rng):
    a, b = np.stack([image(rng, (12, 11)) for _ in range(3)]), image(rng, (12, 11))
    batch = gpuot.solve_grid(a, b, metric, 0.1, batch=True, tol=1e-9)
    for k, alone in enumerate(gpuot.solve_grid(each, b, metric, 0.1, tol=1e-9) for each in a):
        assert batch.value[k] == pytest.approx(alone.value, rel=1e-7)
        np.testing.assert_allclose(
            batch.map()[k] * a[k, ..., None], alone.map() * a[k, ..., None], atol=1e-7
        )
        np.testing.assert_allclose(batch.interpolate(0.3)[k], alone.interpolate(0.3), atol=1e-3)


def test_the_result_takes_and_gives_images(rng):
    a, b = image(rng, (12, 10)), image(rng, (12, 10), empty=0)
    result, P = check(a, b, 1.0)
    result, colours = pickle.loads(pickle.dumps(result)), rng.standard_normal((12, 10, 3))
    np.testing.assert_allclose(result.plan, P, atol=1e-13)
    np.testing.assert_allclose(result.marginal_b, b, atol=1e-6)
    np.testing.assert_allclose(
        result.apply(colours), (P @ colours.reshape(120, 3)).reshape(12, 10, 3), atol=1e-12
    )
    np.testing.assert_allclose(result.apply(b.ravel()), P @ b.ravel(), atol=1e-12)
    labels = np.indices(a.shape)[1] > 4
    votes = P.T @ np.where(labels.ravel(), 1, -1) > 0
    np.testing.assert_equal(result.push(labels)[b > 0], votes.reshape(b.shape)[b > 0])
    between = result.map([[3.5, 2.0]])[0] - [3.5, 2.0]
    np.testing.assert_allclose(between, result.map()[3:5, 2].mean(axis=0))
    assert (
        result.bounds[0]
        <= reference.exact(grid_costs(a.shape), a.ravel(), b.ravel())
        <= result.bounds[1]
    )
    assert gpuot.solve_grid(a, b, reg=1.0, potentials_init=result.potentials).n_iter == 1


def test_integer_images_do_not_overflow(rng):
    a, b = rng.integers(200, 256, (2, 20, 20), np.uint8)
    expected = gpuot.solve_grid(a / a.sum(), b / b.sum(), reg=2.0).value
    assert gpuot.solve_grid(a, b, reg=2.0, normalize=True).value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shape", "shift"), [((60,), (20,)), ((30, 41), (12, 20)), ((16, 18, 17), (4, 6, 2))]
)
def test_half_way_along_a_shift_is_the_same_sharp_shape(shape, shift):
    a, axes = 3 * blob(shape, 5, 4.5), tuple(range(len(shape)))
    result = gpuot.solve_grid(a, np.roll(a, shift, axes), reg=2.0, spacing=0.5)
    for t in (0, 0.5, 1):
        expected = np.roll(a, (t * np.array(shift)).astype(int), axes)
        assert np.abs(result.interpolate(t) - expected).sum() < 0.01 * a.sum()


def test_a_periodic_image_goes_the_short_way(backend):
    a = np.roll(blob((12, 24), (5, 5), 2.5), -3, 1)
    result = gpuot.solve_grid(a, np.roll(a, -4, 1), reg=1.0, periodic=True, backend=backend)
    assert np.abs(result.interpolate(0.5) - np.roll(a, -2, 1)).sum() < 0.01 * a.sum()


def test_a_stretch_leaves_no_gaps():
    a, b = blob((64, 64), (32, 32), 7), blob((64, 64), (32, 32), 28)
    frame = gpuot.solve_grid(a, b, reg=2.0, normalize=True).interpolate(0.5)
    assert frame.min() >= 0
    assert frame.sum() == pytest.approx(1)
    np.testing.assert_allclose(
        frame[blob(a.shape, (32, 32), 13) > 0], 1 / (np.pi * 17.5**2), rtol=0.15
    )
    assert frame[blob(a.shape, (32, 32), 20) == 0].sum() < 0.01


@pytest.mark.parametrize("kind", [Fourier, Direct])
@pytest.mark.parametrize(
    ("shape", "periodic"), [((50,), (False,)), ((17, 22), (True, False)), ((6, 7, 5), (False,) * 3)]
)
def test_a_convolution_knows_its_error(kind, shape, periodic, backend, rng):
    kernels, lattice = load_backend(backend), Lattice(shape, (1.0,) * len(shape), periodic)
    table, C = ConvolvedGrid(lattice, windy, kernels).table, grid_costs(shape, windy, 1.0, periodic)
    h, vouched = np.where(rng.random((2, len(C))) < 0.3, -np.inf, C[3]), []
    for eps in (20.0, 1.0, 0.4, 0.1, 0.004):
        with kernels.running():
            found, errors = map(
                kernels.to_host, kind(lattice, table, eps, kernels)(kernels.asarray(h))
            )
        assert (np.abs(found - softmin(C[None], h, eps)) <= eps * errors + 1e-13).all()
        vouched.append(errors.max() < 1e-9)
    assert (vouched[0], vouched[-1]) == (True, False)


def test_where_the_fft_fails_the_default_is_exact_and_forcing_it_is_refused():
    a = blob((24, 24), (5, 5), 4) / 45
    b = np.roll(a, (13, 12), (0, 1))
    check(a, b, 0.1, "euclidean")
    with pytest.raises(ValueError, match=r"method='fft' cannot reach tol.*rounding"):
        gpuot.solve_grid(a, b, "euclidean", 0.1, method="fft")


def test_a_metric_may_forbid_long_moves(rng):
    def near(d):
        return np.where(np.abs(d).max(axis=1) > 3, np.inf, np.square(d).sum(axis=1))

    check(image(rng, (12, 12)), image(rng, (12, 12)), 1.0, near)
    with pytest.raises(ValueError, match="infeasible"):
        gpuot.solve_grid(blob((12, 12), (1, 1), 1), blob((12, 12), (9, 9), 1), near, 1.0)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("n", [5, 8, 33, 301])
def test_transfers_keep_mass_and_smooth_functions(n, periodic, rng):
    fine = Lattice((n,), (1 / n,), (periodic,))
    coarse = fine.coarser()
    transfer = GridTransfer(fine, coarse, load_backend("numpy"))
    masses, values = rng.random((2, n)), rng.random((2, coarse.size))
    assert np.vdot(transfer.restrict(masses), values) == pytest.approx(
        np.vdot(masses, transfer.prolong(values))
    )
    np.testing.assert_allclose(transfer.restrict(masses).sum(axis=1), masses.sum(axis=1))
    wave, coarse_wave = (
        np.sin(2 * np.pi * (np.arange(k) + 0.5) / k)[None] for k in (n, coarse.size)
    )
    assert np.abs(transfer.prolong(coarse_wave, smooth=True) - wave).max() < (10 / n) ** 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": np.ones((4, 3))}, r"shape \(3, 4\) and b has shape \(4, 3\)"),
        ({"b": np.ones((2, 3, 4))}, "batch=True"),
        ({"a": np.ones((2,) * 4), "b": np.ones((2,) * 4)}, "1, 2 or 3 axes"),
        ({"a": np.ones((3, 0)), "b": np.ones((3, 0))}, "not empty"),
        ({"b": 2 * np.ones((3, 4))}, "mass 12 and b has mass 24: normalize"),
        ({"b": np.zeros((3, 4)), "normalize": True}, "b has no mass"),
        ({"a": -np.eye(3, 4, 2)}, r"negative weight: a\[0, 2\]"),
        ({"a": np.where(np.eye(3, 4, -1), np.nan, 1)}, r"a\[1, 0\] is NaN"),
        ({"spacing": (1, 2, 3)}, "spacing has shape"),
        ({"spacing": (1, -2)}, "spacing must be positive"),
        ({"spacing": 1e200}, "overflow"),
        ({"metric": "cosine"}, "no function of a displacement"),
        ({"metric": lambda d: d}, "metric returned shape"),
        ({"metric": lambda d: np.nan * d[:, 0]}, "NaN"),
        ({"potentials_init": (np.ones(12), np.ones(12))}, "potentials_init"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        gpuot.solve_grid(**{"a": np.ones((3, 4)), "b": np.ones((3, 4)), **arguments}, reg=1.0)
