"""Every backend's kernels against SciPy, on every kind of cost."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import logsumexp, softmax

from gpuot.backends import load_backend
from gpuot.backends.costs import Compressed, Dense, Points, Sparse
from gpuot.backends.lines import Line
from gpuot.backends.protocol import History, Rule, Stage
from gpuot.geometry.grids.lattice import Lattice
from gpuot.solvers.flows.mesh import Mesh
from tests import reference

POINTS = {
    "sqeuclidean": (2, 2.0, 3),
    "sqeuclidean-wide": (2, 2.0, 70),
    "euclidean": (2, 1.0, 2),
    "cityblock": (1, 1.0, 5),
    "root": (2, 0.5, 1),
    "cube": (2, 3.0, 2),
}
FULL = [*POINTS, "dense", "dense-float32", "dense-transposed", "dense-forbidden"]
SHAPES = [(1, 1), (3, 70), (130, 33)]
TOLERANCE = {np.float32: 2e-4, np.float64: 1e-11}

kinds = pytest.mark.parametrize("kind", [*FULL, "sparse"])
precisions = pytest.mark.parametrize("precision", [np.float32, np.float64])


@pytest.fixture
def kernels(backend):
    with np.errstate(all="ignore"):
        yield load_backend(backend)


def groups_of(kernels, points, count):
    return kernels.partition(kernels.asarray(points), kernels.asarray(np.ones(len(points))), count)


def build(kernels, kind, rng, n, m, problems=1, grouped=False):
    """A cost for the kernels, and the same as a (problems, n, m) array."""
    norm, power, axes = POINTS.get(kind, (2, 2.0, 2))
    x, y = rng.random((problems, n, axes)) / axes**0.5, rng.random((problems, m, axes)) / axes**0.5
    C = np.stack(
        [
            reference.costs(*pair, "cityblock" if norm == 1 else power)
            for pair in zip(x, y, strict=True)
        ]
    )
    rows, columns = (groups_of(kernels, z[0], -(-len(z[0]) // 9)) for z in (x, y))
    rows, columns = (rows, columns) if grouped else (None, None)
    put = kernels.asarray
    if kind in POINTS:
        return Points(put(x), put(y), norm, power, rows, columns), C
    if kind in ("sparse", "dense-forbidden"):
        C[rng.random(C.shape) < 0.6] = np.inf
        C[:, 0, 0], C[:, 1:2] = 0.0, np.inf  # a stored zero, and a row with nothing allowed
    if kind == "sparse":
        pairs = np.nonzero(np.isfinite(C[0]))
        matrix = sparse.csr_array((C[0][pairs], pairs), (n, m))
        sides = [
            Compressed(put(z.indptr.astype(np.int64)), put(z.indices.astype(np.int64)), put(z.data))
            for z in (matrix, matrix.tocsc())
        ]
        return Sparse(*sides), C[:1]
    if kind == "dense-transposed":
        return Dense(put(C.swapaxes(1, 2).copy()), True, rows), C
    C = C.astype(np.float32 if kind == "dense-float32" else float)
    return Dense(put(C), False, rows), C.astype(float)


def potential(rng, problems, size):
    h = 0.1 * rng.standard_normal((problems, size)) + 3
    h[:, 1::3] = -np.inf
    return h


def softmin(C, h, eps):
    return -eps * logsumexp((h[:, None] - C) / eps, axis=2)


def conditional(C, h, eps):
    return np.nan_to_num(softmax((h[:, None] - C) / eps, axis=2))


def assert_close(kernels, actual, expected, tolerance):
    np.testing.assert_allclose(kernels.to_host(actual), expected, rtol=0, atol=tolerance)


@kinds
@precisions
@pytest.mark.parametrize(("costs", "problems"), [(1, 1), (1, 3), (2, 2)])
def test_row_and_column_reductions(kernels, kind, precision, costs, problems, rng):
    eps, tolerance = 0.02, TOLERANCE[precision]
    for n, m in SHAPES:
        cost, C = build(kernels, kind, rng, n, m, costs, grouped=costs == 1)
        for side, matrix in [(cost, C), (cost.T, C.swapaxes(1, 2))]:
            h, values = (
                potential(rng, problems, matrix.shape[2]),
                rng.random((costs, matrix.shape[2], 3)),
            )
            least, means = kernels.average(
                side, kernels.asarray(h), kernels.asarray(values), eps, precision
            )
            assert_close(kernels, least, softmin(matrix, h, eps), eps * tolerance)
            assert_close(kernels, means, conditional(matrix, h, eps) @ values, tolerance)
            alone = kernels.softmin(side, kernels.asarray(h), eps, precision)
            assert_close(kernels, alone, softmin(matrix, h, eps), eps * tolerance)


@kinds
def test_mean_cost(kernels, kind, rng):
    cost, C = build(kernels, kind, rng, 45, 70)
    h = potential(rng, 2, 70)
    expected = (conditional(C, h, 0.03) * np.nan_to_num(C, posinf=0)).sum(axis=2)
    assert_close(kernels, kernels.mean_cost(cost, kernels.asarray(h), 0.03)[1], expected, 1e-12)


@kinds
@precisions
@pytest.mark.parametrize("rule", [Rule(), Rule(0.8), Rule(1.0, -3.05, -2.95), Rule(0.0)])
def test_sweep(kernels, kind, precision, rule, rng):
    for (n, m), eps, problems in zip(SHAPES, (0.5, 0.05, 0.01), (1, 2, 1), strict=True):
        cost, C = build(kernels, kind, rng, n, m, problems, grouped=problems == 1)
        h, bias = potential(rng, problems, m), potential(rng, problems, n)
        sweep = kernels.sweep(cost, kernels.asarray(h), kernels.asarray(bias), rule, eps, precision)
        rows = softmin(C, h, eps)
        sent = bias + np.clip(rule.slope * np.nan_to_num(rows, posinf=0), rule.low, rule.high)
        columns = softmin(C.swapaxes(1, 2), sent, eps)
        assert_close(kernels, sweep.row_softmin, rows, eps * TOLERANCE[precision])
        # A column is right in proportion to what it receives, and none may be lost.
        actual, received = (
            kernels.to_host(sweep.column_softmin),
            softmax((h - columns) / eps, axis=1),
        )
        errors = np.where((h > -np.inf) & (actual != columns), abs(actual - columns) / eps, 0)
        assert errors.max() < 0.05
        assert ((errors * received).sum(1) <= kernels.to_host(sweep.rounding) + 1e-12).all()


@pytest.mark.parametrize("kind", FULL)
@precisions
def test_shares(kernels, kind, precision, rng):
    cost, C = build(kernels, kind, rng, 130, 600, grouped=True)
    h, bias = 0.1 * rng.random((1, 600)), 0.1 * rng.random((1, 130))
    shares = kernels.sweep(
        cost, kernels.asarray(h), kernels.asarray(bias), Rule(), 0.2, precision
    ).shares
    order, starts = map(kernels.to_host, cost.row_groups)
    plan = np.exp(bias[0, :, None] / 0.2) * conditional(C, h, 0.2)[0]
    expected = np.add.reduceat(plan[order], starts[:-1]) / plan.sum(0)
    v, w = rng.random((1, 600)), rng.random((1, len(expected)))
    assert_close(kernels, shares.collect(kernels.asarray(v)), v @ expected.T, 1e-3)
    assert_close(kernels, shares.spread(kernels.asarray(w)), w @ expected, 1e-5)
    assert_close(kernels, shares.links(kernels.asarray(v)), [expected * v @ expected.T], 1e-4)


@precisions
def test_skipped_tiles_lose_nothing_far_from_the_origin(kernels, precision, rng):
    x, y, eps = rng.random((900, 2)) + 1e6, rng.random((1100, 2)) + 1e6 + 3, 1e-4
    groups = [groups_of(kernels, z, 60) for z in (x, y)]
    cost = Points(kernels.asarray(x[None]), kernels.asarray(y[None]), 2, 2.0, *groups)
    C, h = reference.costs(x, y)[None], 6 * (y - 1e6).sum(axis=1)[None]
    actual = kernels.softmin(cost, kernels.asarray(h), eps, precision)
    assert_close(
        kernels, actual, softmin(C, h, eps), eps * (1e-3 if precision is np.float32 else 1e-9)
    )


@pytest.mark.parametrize("kind", FULL)
def test_sketch(kernels, kind, rng):
    cost, C = build(kernels, kind, rng, 400, 90, grouped=True)
    h = potential(rng, 1, 90)

    def sketched(eps):
        columns, values = map(kernels.to_host, kernels.sketch(cost, kernels.asarray(h), eps, 20))
        dense = np.zeros((400, 90))
        np.add.at(dense, (np.arange(400)[:, None], columns), values)
        return dense, conditional(C, h, eps)[0]

    np.testing.assert_allclose(*sketched(1e-4), atol=1e-10)
    estimate, plan = sketched(0.3)
    assert abs(estimate.sum(0) - plan.sum(0)).sum() < 0.1 * plan.sum()


@pytest.mark.parametrize("kind", POINTS)
@precisions
def test_tabulate(kernels, kind, precision, rng):
    cost, C = build(kernels, kind, rng, 37, 50, 2)
    table = kernels.tabulate(cost, precision)
    assert table.dtype == precision
    assert_close(kernels, table, C, 1e-5 if precision is np.float32 else 1e-14)


def test_extrapolation_solves_a_linear_map_in_as_many_steps_as_it_has_rates(kernels, rng):
    rates, fixed = rng.choice([0.1, 0.6, 0.95], (2, 37)), rng.random((2, 37))
    point = np.zeros((2, 37))
    history = History.empty(kernels.asarray(point), 5)
    for _ in range(7):  # past the depth, so that the ring wraps
        output = fixed + rates * (point - fixed)
        mixed = kernels.extrapolate(
            history, kernels.asarray(output), kernels.asarray(output - point)
        )
        point = kernels.to_host(mixed)
    np.testing.assert_allclose(point, fixed, atol=1e-6)
    history.steps[:] = 0
    ones = kernels.asarray(np.ones((2, 37)))
    assert_close(kernels, kernels.extrapolate(history, ones, ones), np.ones((2, 37)), 0)


def test_solve(kernels, rng):
    root, solution = rng.random((2, 41, 60)), rng.random((2, 41))
    matrix = root @ root.swapaxes(1, 2)
    right = np.einsum("bij,bj->bi", matrix, solution)
    assert_close(
        kernels, kernels.solve(kernels.asarray(matrix), kernels.asarray(right)), solution, 1e-9
    )


@pytest.mark.parametrize("kind", ["sqeuclidean", "dense-transposed"])
def test_presolve_reports_its_true_error(kind, rng):
    kernels = load_backend("numba")
    cost, C = build(kernels, kind, rng, 21, 35, 3)
    a, b = reference.histogram(rng, (3, 21)), reference.histogram(rng, (3, 35))
    stages = [Stage(0.1, 1e-2, Rule(), Rule()), Stage(0.01, 1e-5, Rule(), Rule())]
    solved = kernels.presolve(cost, a, b, np.zeros((3, 35)), stages, 500)
    plans = a[:, :, None] * conditional(C, solved.g + 0.01 * np.log(b), 0.01)
    np.testing.assert_allclose(solved.error, abs(plans.sum(1) - b).sum(1), rtol=1e-6)
    assert (solved.error < 1e-5).all()
    assert (solved.stages_met == 2).all()


def test_groups_cover_every_point_once_and_stay_small_among_duplicates(kernels, rng):
    points = np.concatenate([np.zeros((5000, 2)), rng.random((300, 2))])
    order, starts = map(kernels.to_host, groups_of(kernels, points, 64))
    assert sorted(order) == list(range(5300))
    assert 1 <= np.diff(starts).min() <= np.diff(starts).max() <= 8 * 5300 / 64


def test_groups_are_compact(kernels, rng):
    points = rng.random((4000, 2)) * [4, 1] + 1e6
    groups = groups_of(kernels, points, 64)
    order, starts = map(kernels.to_host, groups)
    members = np.split(points[order], starts[1:-1])
    assert np.mean([each.var(axis=0).sum() for each in members]) < 1.5 * (4 / 64) / 6  # a square's
    assert_close(
        kernels, groups.sums(kernels.asarray(points.T)).T, [each.sum(0) for each in members], 1e-3
    )


@pytest.mark.parametrize("eps", [1e-9, 0.03, 1.0, 7.0, 1e3])
@pytest.mark.parametrize(("n", "lines"), [(1, 3), (6, 1), (75, 19)])
def test_convolution_along_lines(kernels, n, lines, eps, rng):
    offsets = np.arange(1 - n, n)
    h = 20 * rng.standard_normal((n, lines)) + 30 * np.arange(n)[:, None] * rng.random(lines)
    h[rng.random(h.shape) < 0.4], h[:, 1:2] = -np.inf, -np.inf
    rough = np.where(offsets % 5 == 2, np.inf, 9 * rng.random(len(offsets)))
    for costs in (1.0 * offsets**2, np.abs(offsets - 0.3), rough):
        C = costs[n - 1 + np.arange(n)[:, None] - np.arange(n)]
        actual = kernels.convolve(Line.of(costs, eps, kernels.asarray), kernels.asarray(h))
        assert_close(kernels, actual, -softmin(C[None], h.T, eps), 1e-11)


def check_staggered(kernels, shape, steps, precision):
    """Against the definition: explicit matrices of slopes, and a projection by bisection."""
    rng, lattice = (
        np.random.default_rng(5),
        Lattice(shape, (0.5, 2.0, 1.0)[: len(shape)], (False,) * len(shape)),
    )
    frames, size, walls = steps + 1, lattice.size, rng.random(shape) < 0.2
    potential, caps = rng.normal(size=(steps or 1, size)) / 4, rng.random(size) + 0.5
    with kernels.running():
        mesh = Mesh(lattice, steps, kernels, walls)
        given = np.zeros_like(potential), rng.random((frames, size)), caps
        state = mesh.state(*map(kernels.asarray, given), precision)
        for _ in range(5):  # with a step of zero, only the projection goes on
            kernels.relax(state, kernels.asarray(potential.astype(precision)), float(_ == 0))
        total = kernels.to_host(kernels.diverge(state))
    slopes, rises, pressure = map(kernels.to_host, state[:3])

    squares, wanted, cells = (
        np.zeros((frames, size)),
        np.zeros_like(potential),
        np.indices(shape).reshape(len(shape), -1),
    )
    for copy, (axis, stride, behind, before) in enumerate(kernels.to_host(state.copies)):
        low = np.flatnonzero(cells[axis] < shape[axis] - 1)
        matrix, is_open = np.zeros((size, size)), np.ones(size, bool)
        scale = 1 / lattice.spacing[axis] / (2 if steps else 1)
        matrix[low + behind * stride, low], matrix[low + behind * stride, low + stride] = (
            -scale,
            scale,
        )
        is_open[low + behind * stride] = ~(walls.flat[low] | walls.flat[low + stride])
        at = slice(before, before + len(potential))
        np.testing.assert_allclose(slopes[at, copy], potential @ matrix.T, atol=1e-6)
        squares[at] += slopes[at, copy] ** 2 * is_open
        wanted += (slopes[at, copy] * np.where(is_open, 2 / (1 + pressure[at]) - 1, 1)) @ matrix
    if steps:
        low, high = np.zeros_like(squares), np.tile(caps, (frames, 1))
        for _ in range(50):
            middle = (low + high) / 2
            outside = rises - middle + squares / (1 + middle) ** 2 / 2 > 0
            low, high = np.where(outside, [middle, high], [low, middle])
        np.testing.assert_allclose(pressure[1:-1], low[1:-1], atol=1e-5)
        np.testing.assert_allclose(
            (rises - given[1])[1:-1], steps * np.diff(potential, axis=0), atol=1e-5
        )
    else:
        np.testing.assert_allclose(pressure, np.maximum(np.sqrt(squares) - 1, 0), atol=1e-6)
    wanted += -steps * np.diff(rises - 2 * pressure, axis=0) if steps else rises
    np.testing.assert_allclose(total, wanted, atol=1e-4)
    return total


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "steps"), [((9,), 2), ((33, 35), 3), ((3, 1, 4), 4), ((6, 5), 0)]
)
def test_staggered_updates(kernels, shape, steps, precision):
    check_staggered(kernels, shape, steps, precision)
