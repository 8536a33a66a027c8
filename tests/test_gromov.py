"""Gromov-Wasserstein against its four-index definition, brute force and planted matchings."""

from itertools import permutations

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from scipy.special import kl_div
from scipy.stats import special_ortho_group

import gpuot
from tests import reference


def gromov(A, B, P):
    return np.einsum("ikjl,ij,kl", np.square(A[:, :, None, None] - B), P, P)


def graphs(rng):
    noise, path, ring = (
        np.triu(rng.random((100, 100)) < 0.06, 1),
        sparse.eye_array(10, k=1),
        np.roll(np.eye(100), 1, 0),
    )
    tree = sparse.coo_array((np.ones(99), (range(1, 100), rng.integers(range(1, 100)))), (100, 100))
    return {
        "random": noise + noise.T,
        "directed": sparse.csr_array(rng.random((100, 100)) < 0.05),
        "lattice": shortest_path(sparse.kronsum(path, path), directed=False),
        "ring": (ring + ring.T).astype(int),
        "tree": sparse.csr_array(tree + tree.T),
    }


@pytest.mark.parametrize("kind", ["random", "directed", "lattice", "ring", "tree"])
def test_a_permuted_graph_is_recovered(kind, rng):
    A, order = graphs(rng)[kind], rng.permutation(100)
    B = A[order][:, order]
    r = gpuot.solve_gromov(A, B)
    assert r.value == 0
    assert not (B[r.permutation][:, r.permutation] != A).sum()
    assert "local" in repr(r)


def test_a_noisy_copy_in_another_space_is_matched(rng):
    x = rng.normal(size=(120, 3)) * [3, 2, 1] + rng.random((120, 1)) ** 4 * 5
    y = x @ special_ortho_group.rvs(5, random_state=1)[:3] + 1e-3 * rng.normal(size=(120, 5))
    r = gpuot.solve_gromov_sample(x, y[::-1])
    np.testing.assert_allclose(r.map(), y)


def test_small_problems_reach_the_best_permutation(rng):
    x, y = rng.random((2, 6, 2))
    A, B = reference.costs(x, x), reference.costs(y, y)
    best = min(np.square(A - B[p, :][:, p]).mean() for p in permutations(range(6)))
    assert gpuot.solve_gromov(A, B).value == pytest.approx(best)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reg": 0.02},
        {"reg": "auto"},
        {"mass": 0.6},
        {"unbalanced": 0.5},
        {"unbalanced": 0.5, "reg": 0.02},
        {"rank": 3},
        {"rank": 3, "mass": 0.6},
        {"rank": 3, "unbalanced": 0.5},
    ],
    ids=str,
)
def test_the_value_is_the_objective_of_the_plan(options, rng):
    A, B, M = rng.random((7, 7)), rng.random((6, 6)), rng.random((7, 6))
    a, b = reference.histogram(rng, 7), reference.histogram(rng, 6)
    r = gpuot.solve_gromov(A, B, M, a, b, alpha=0.7, **options)
    P, rho = r.plan, options.get("unbalanced", 0)
    extra = (
        rho * (kl_div(P.sum(1), a).sum() + kl_div(P.sum(0), b).sum())
        + (r.reg or 0) * kl_div(P, np.outer(a, b)).sum()
    )
    assert (r.value_linear, r.value_quad) == pytest.approx(((M * P).sum(), gromov(A, B, P)))
    assert r.value == pytest.approx(0.3 * r.value_linear + 0.7 * r.value_quad + extra)
    if not rho:
        assert P.sum() == pytest.approx(options.get("mass", 1), rel=1e-5)
    if "rank" not in options:  # the plan solves its own linearisation
        D = np.square(A[:, :, None, None] - B)
        G = 0.7 * (np.einsum("ikjl,kl", D, P) + np.einsum("kilj,kl", D, P)) + 0.3 * M
        again = gpuot.solve(G, a, b, **{**options, "reg": r.reg})
        assert (G * P).sum() + extra == pytest.approx(again.value, rel=2e-3)


@pytest.mark.parametrize("options", [{}, {"reg": 0.05}, {"rank": 2}], ids=str)
def test_every_backend_agrees(options, backend, rng):
    x, y = rng.random((5, 2)), rng.random((4, 3))
    wanted = gpuot.solve_gromov(reference.costs(x, x), reference.costs(y, y), **options).value
    assert gpuot.solve_gromov_sample(x, y, backend=backend, **options).value == pytest.approx(
        wanted, rel=1e-2
    )


@pytest.mark.parametrize("n", [200, 3000])
def test_a_low_rank_matches_the_clusters_of_a_rotated_copy(n, rng):
    labels = rng.choice(4, n, p=[0.1, 0.2, 0.3, 0.4])
    x = np.array([[0, 0], [4, 0], [0, 7], [9, 3]])[labels] + 0.1 * rng.normal(size=(n, 2))
    y = x @ special_ortho_group.rvs(3, random_state=2)[:2]
    assert (gpuot.solve_gromov_sample(x, y, rank=6).push(labels) == labels).mean() > 0.99


def test_features_settle_a_mirror_image():
    x = np.linspace(0, 1, 30)
    for rank in (None, 6):
        r = gpuot.solve_gromov_sample(x, x, features=(x, 1 - x), rank=rank)
        assert np.abs(r.map() - (1 - x)).mean() < 0.06  # six even hubs would leave 0.04


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"Ca": np.ones((2, 3))}, "Ca has shape"),
        ({"Cb": [[np.nan]]}, "NaN"),
        ({"M": np.ones((3, 3))}, "shape"),
        ({"alpha": 2}, "alpha"),
        ({"a": [1, 1]}, "mass"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        gpuot.solve_gromov(**{"Ca": np.eye(2), "Cb": np.eye(3), **arguments})
