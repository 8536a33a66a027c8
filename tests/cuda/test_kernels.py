"""The kernels across block, tile and split borders, under the sanitizers, and with planted bugs."""

import shutil

import numpy as np
import pytest

from gpuot.backends import load_backend
from gpuot.backends.cupy import launch
from gpuot.backends.lines import Line
from gpuot.backends.protocol import Rule
from tests.test_conformance import (
    assert_close,
    build,
    check_staggered,
    conditional,
    potential,
    softmin,
)

pytestmark = pytest.mark.cuda

KINDS = [
    "sqeuclidean",
    "sqeuclidean-wide",
    "cityblock",
    "dense-float32",
    "sparse",
    "tensor",
    "lines",
    "staggered",
]


@pytest.fixture
def state(request, monkeypatch):
    """The emulator's switches, put back afterwards."""
    if request.config.getoption("--gpu"):
        pytest.skip("compute-sanitizer does this on a GPU")
    from tests.cuda.standin import state

    for name, value in vars(state).items():
        monkeypatch.setattr(state, name, value)
    return state


def check_lines(n, lines):
    kernels, offsets = load_backend("cupy"), np.arange(1 - n, n)
    h, costs = 50 * np.random.default_rng(3).random((n, lines)), np.square(offsets - 0.5)
    actual = kernels.convolve(Line.of(costs, 9.0, kernels.asarray), kernels.asarray(h))
    C = costs[n - 1 + np.arange(n)[:, None] - np.arange(n)]
    assert_close(kernels, actual, -softmin(C[None], h.T, 9.0), 1e-11)
    return kernels.to_host(actual)


def check(kind, monkeypatch, n=515, m=300):
    """Both passes of a sweep, an average and a table. Returns the raw results."""
    if kind == "staggered":
        return check_staggered(load_backend("cupy"), (5, 3, n // 50), 3, np.float32)
    if kind == "lines":
        return check_lines(n // 10, m // 8)
    monkeypatch.setenv("GPUOT_TENSOR_CORES", str(int(kind == "tensor")))
    kernels, rng, eps = load_backend("cupy"), np.random.default_rng(3), 0.05
    if kind in ("tensor", "sqeuclidean-wide"):
        kind, n, m = "sqeuclidean-wide", 70, 290
    cost, C = build(kernels, kind, rng, n, m, grouped=False)
    h, bias, values = potential(rng, 2, m), potential(rng, 2, n), rng.random((1, m, 2))
    with kernels.running():
        sweep = kernels.sweep(
            cost, kernels.asarray(h), kernels.asarray(bias), Rule(0.0), eps, np.float32
        )
        means = kernels.average(cost, kernels.asarray(h), kernels.asarray(values), eps, np.float32)[
            1
        ]
        assert_close(kernels, sweep.row_softmin, softmin(C, h, eps), 1e-4 * eps)
        assert_close(
            kernels, sweep.column_softmin, softmin(C.swapaxes(1, 2), bias, eps), 1e-4 * eps
        )
        assert_close(kernels, means, conditional(C, h, eps) @ values, 1e-4)
    if kind == "cityblock":
        assert_close(kernels, kernels.tabulate(cost, np.float32), C, 1e-5)
    return [kernels.to_host(each) for each in (*sweep[:2], means)]


@pytest.mark.parametrize("kind", KINDS)
def test_across_borders(kind, monkeypatch):
    first, again = (check(kind, monkeypatch, 1030, 1100) for _ in range(2))
    np.testing.assert_equal(first, again)


@pytest.mark.parametrize("kind", KINDS)
def test_the_order_of_threads_does_not_matter(kind, state, monkeypatch):
    forward = check(kind, monkeypatch)
    state.backward = True
    np.testing.assert_equal(check(kind, monkeypatch), forward)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_under_a_sanitizer(kind, sanitizer, state, monkeypatch):
    state.sanitizer, state.launched = sanitizer, set()
    check(kind, monkeypatch)
    assert ("products" in {kernel for _, kernel in state.launched}) == (kind == "tensor")


@pytest.mark.parametrize(
    ("file", "right", "wrong", "kind", "sanitizer"),
    [
        ("quadratic.cu", "own;\n    __syncthreads();", "own;", "sqeuclidean", None),
        ("quadratic.cu", "__syncthreads_or(own", "(own", "sqeuclidean", None),
        ("distance.cu", "side ^= 1", "side = 0", "cityblock", "thread"),
        (
            "distance.cu",
            "smaller(base + at % COLUMNS, m - 1)",
            "base + at % COLUMNS",
            "cityblock",
            "address",
        ),
        ("stored.cu", "smaller(first + r, n - 1)", "(first + r)", "dense-float32", "address"),
        ("sparse.cu", "  row.join_lanes", "  if (i < n) row.join_lanes", "sparse", None),
        ("tensor.cu", "words[4]", "words[1]", "tensor", None),
        ("lines.cu", "t < block && first + t < n", "t < block", "lines", "address"),
        ("staggered.cu", "if (low < 0 || low", "if (low", "staggered", "address"),
        ("softmax.cuh", "  recent *= shrink;", "", "dense-float32", None),
    ],
)
def test_a_planted_bug_is_caught(file, right, wrong, kind, sanitizer, state, monkeypatch, tmp_path):
    sources = shutil.copytree(launch.SOURCES, tmp_path / "kernels")
    code = (sources / file).read_text()
    assert right in code
    (sources / file).write_text(code.replace(right, wrong))
    monkeypatch.setattr(launch, "SOURCES", sources)
    monkeypatch.setattr(launch, "_build", launch._build.__wrapped__)
    state.sanitizer = sanitizer
    with pytest.raises(AssertionError):
        check(kind, monkeypatch)


def test_indices_past_two_to_the_31(request, cupy):
    if not request.config.getoption("--gpu"):
        pytest.skip("needs a GPU with 10 GiB free")
    from gpuot.backends.costs import Dense

    n = 47_000
    matrix = cupy.ones((1, n, n), np.float32)
    matrix[0, -1, -1] = -5
    for cost in (Dense(matrix), Dense(matrix).T):
        least = load_backend("cupy").softmin(cost, cupy.zeros((1, n)), 0.1, np.float32).get()[0]
        np.testing.assert_allclose(least[-2:], [1 - 0.1 * np.log(n), -5], rtol=1e-4)
