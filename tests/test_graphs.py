"""Transport on graphs, and `gpuot.graph`."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from scipy import sparse
from scipy.optimize import linprog, minimize
from scipy.sparse.csgraph import dijkstra
from sklearn.manifold import spectral_embedding
from sklearn.neighbors import kneighbors_graph

import gpuot
from gpuot import graph
from tests import reference
from tests.test_exact import DATA, assert_certified, seeds
from tests.test_flows import assert_path, bump


def line(n, length=1.0):
    return sparse.coo_array((np.full(n - 1, length), (range(n - 1), range(1, n))), (n, n))


@pytest.mark.parametrize("interior_from", [0, np.inf])
@given(seeds)
def test_any_graph_matches_highs_on_its_distances(interior_from, seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 25)
    pairs = np.unique(rng.integers(n, size=(2, rng.integers(3 * n))), axis=1)
    G = sparse.csr_array(
        (rng.integers(0, 4, pairs.shape[1]) * rng.choice([1, 0.37]), tuple(pairs)), (n, n)
    )
    C, a = dijkstra(G, directed=False), rng.integers(0, 3, n) + 1.0 * (np.arange(n) == 0)
    moved = rng.random((n, n)) ** 9 * (np.inf > C) * rng.integers(0, 2, n) + 1e-3 * np.eye(n)
    b = a @ (moved / moved.sum(axis=1, keepdims=True))
    with mock.patch("gpuot.solvers.flows.network.INTERIOR_FROM_EDGES", interior_from):
        r = gpuot.solve_graph(G, a, b)
    assert_certified(r, C, a, b)
    assert r.value == pytest.approx(reference.exact(C, a, b), abs=1e-6)
    np.testing.assert_allclose(r.flow.sum(axis=1) - r.flow.sum(axis=0), a - b, atol=1e-12)


@pytest.mark.skipif(not DATA.exists(), reason="needs the Minnesota roads")
def test_the_roads_match_highs(rng):
    data = np.load(DATA / "graph_minnesota.npz")
    (tails, heads), n = data["edges"].T, len(data["coords"])
    lengths = np.linalg.norm(data["coords"][tails] - data["coords"][heads], axis=1)
    G = sparse.csr_array((lengths, (tails, heads)), (n, n))
    a, b = rng.random((2, n)) ** 4 * (graph.components(G) == 0)
    b *= a.sum() / b.sum()
    D = sparse.eye_array(n, format="csr")[tails] - sparse.eye_array(n, format="csr")[heads]
    wanted = linprog(np.tile(lengths, 2), A_eq=sparse.hstack([D.T, -D.T]), b_eq=a - b).fun
    assert gpuot.solve_graph(G, a, b).value == pytest.approx(wanted, rel=1e-7)


@pytest.mark.parametrize("options", [{"reg": 0.5}, {"mass": 0.6}, {"reg": 0.5, "unbalanced": 2}])
def test_other_problems_match_the_matrix_of_distances(options, backend, rng):
    a, b = reference.histogram(rng, (2, 9))
    wanted = gpuot.solve(dijkstra(line(9), directed=False), a, b, **options).value
    assert gpuot.solve_graph(line(9), a, b, backend=backend, **options).value == pytest.approx(
        wanted
    )


def test_bad_graphs():
    with pytest.raises(ValueError, match=r"infeasible.*component"):
        gpuot.solve_graph(sparse.csr_array((2, 2)), [1, 0], [0, 1])
    with pytest.raises(ValueError, match=r"graph\[0, 1\] is a negative"):
        gpuot.solve_graph(line(2, -1), [1, 0], [0, 1])
    with pytest.raises(TypeError, match="sparse"):
        gpuot.solve_graph(np.ones((2, 2)), [1, 0], [0, 1])


def test_heat_gives_about_the_squared_distance():
    cells = np.indices((30, 30)).reshape(2, -1).T
    G = graph.within(cells, 2.3)
    a, middle, b = (bump((30, 30), (9 + 10 * t, 11 + 6 * t), 2.5).ravel() for t in (0, 0.5, 1))
    r = gpuot.solve_graph(G, a, b, 20.0, method="heat", debias=True)
    assert r.value == pytest.approx(136, rel=0.15)
    np.testing.assert_allclose(r.apply(np.ones(900)), a, atol=1e-6)
    centre = gpuot.barycenter_graph(G, [a, b], reg=20.0).barycenter
    np.testing.assert_allclose(centre @ cells, middle @ cells, atol=0.3)


def test_heat_is_its_own_dense_cost_on_two_components(rng):
    G = sparse.block_diag([line(12), line(5, 0.0), sparse.csr_array((1, 1))])
    a, b = (np.concatenate([reference.histogram(rng, n) for n in (12, 5, 1)]) for _ in range(2))
    r = gpuot.solve_graph(G, a, b, 3.0, method="heat", tol=1e-9)
    np.testing.assert_allclose([r.plan.sum(axis=1), r.plan.sum(axis=0)], [a, b], atol=1e-8)
    assert not r.plan[:12, 12:].any()


def test_dynamics_on_a_long_path_are_those_of_the_line():
    a, middle, b = (bump((60,), [20 + 20 * t], 4) for t in (0, 0.5, 1))
    r = gpuot.solve_dynamic(a, b, steps=16, graph=line(60, 0.5))
    assert_path(r, a, b)
    assert r.value == pytest.approx(100, rel=0.03)
    assert np.abs(r.density[8] - middle).sum() < 0.1
    np.testing.assert_allclose(
        -16 * np.diff(r.density, axis=0).cumsum(axis=1)[:, :-1], r.momentum, atol=1e-7
    )


def test_dynamics_on_two_nodes_match_a_direct_search():
    def energy(inner):
        x = np.r_[1, inner, 0]
        p = (x[1:] + x[:-1]) / 2
        return (4 * 9 * np.diff(x) ** 2 * np.log(p / (1 - p)) / (2 * p - 1)).sum()

    wanted = minimize(energy, [0.8, 0.55, 0.2], method="Nelder-Mead", tol=1e-10).fun
    G = sparse.block_diag([line(2, 3.0), line(2)])
    assert gpuot.solve_dynamic(
        [1, 0, 0, 0], [0, 1, 0, 0], steps=4, graph=G, tol=1e-7
    ).value == pytest.approx(wanted, rel=1e-6)


def test_propagation_along_a_path_moves_evenly():
    known = {0: bump((50,), [10], 2), 4: bump((50,), [38], 2)}
    r = gpuot.propagate(line(5), known)
    np.testing.assert_allclose(r.histograms @ np.arange(50), [10, 17, 24, 31, 38], atol=0.05)
    np.testing.assert_array_equal(r.histograms[4], known[4])


def test_propagation_on_a_star_is_a_barycenter(rng):
    x, known = rng.random((8, 2)), reference.histogram(rng, (3, 8))
    star, M = sparse.coo_array(([1.0, 2, 4], ([3, 3, 3], [0, 1, 2])), (4, 4)), reference.costs(x, x)
    wanted = gpuot.barycenter(M, known, [4, 2, 1], 0.05).barycenter
    r = gpuot.propagate(star, dict(enumerate(known)), M, 0.05, tol=1e-8)
    np.testing.assert_allclose(r.histograms[3], wanted, atol=1e-6)


@pytest.mark.parametrize("n", [80, 700])
def test_eigenmaps_match_scikit_learn(n, rng):
    x = rng.random((n, 2)) * [1.7, 1]
    G, theirs = graph.nearest(x, 8), kneighbors_graph(x, 8, mode="distance")
    np.testing.assert_allclose(G.toarray(), theirs.maximum(theirs.T).toarray())
    D = reference.costs(x, x, "euclidean")
    np.testing.assert_allclose(graph.nearest(distances=D, k=8).toarray(), G.toarray())
    np.testing.assert_allclose(
        graph.within(x, 0.2).toarray(), graph.within(distances=D, radius=0.2).toarray()
    )
    W = graph.gaussian(G)
    wanted = spectral_embedding(W.toarray(), n_components=2, random_state=0)
    np.testing.assert_allclose(graph.eigenmaps(W), wanted, atol=1e-6)


def test_cuts_find_clusters(rng):
    truth = np.repeat(range(4), 30)
    x = rng.normal(size=(120, 2)) * 0.6 + np.array([[0, 0], [5, 0], [0, 5], [50, 50]])[truth]
    W = graph.gaussian(graph.within(x, 6), 1.0)
    assert len(set(zip(graph.cut(W, 4), truth, strict=True))) == 4
    with pytest.raises(ValueError, match="2 components"):
        graph.eigenmaps(W)
    np.testing.assert_allclose(
        abs(graph.fiedler(line(9))),
        abs(np.cos(np.pi * (np.arange(9) + 0.5) / 9)) / 4.5**0.5,
        atol=1e-12,
    )
