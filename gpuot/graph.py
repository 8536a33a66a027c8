"""Graphs from points or distances, and their spectra. Graphs are SciPy sparse arrays.

`nearest` and `within` give edge lengths, which `solve_graph` takes. `gaussian` turns those into
weights, which the rest take. For a `pairwise_*` matrix of W2 squared, pass its root as `distances`.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpuot.api.graphs import read_edges
from gpuot.api.inputs import as_finite, count, positive
from gpuot.api.placement import on_host
from gpuot.backends.costs import Array

DENSE_NODES = 600


def _read(points: ArrayLike | None, distances: ArrayLike | None) -> Array:
    if (points is None) == (distances is None):
        raise TypeError("give either points or distances")
    name = "distances" if points is None else "points"
    given = on_host(as_finite(distances if points is None else points, name)).astype(np.float64)
    if (
        not given.size
        or given.ndim not in (1, 2)
        or (points is None and given.shape != (len(given),) * 2)
    ):
        raise ValueError(
            f"{name} has shape {given.shape}, but it needs (n, {'n' if points is None else 'd'})"
        )
    if points is None and given.min() < 0:
        raise ValueError("distances has a negative entry")
    return given.reshape(len(given), -1)


def _graph(rows: Array, columns: Array, lengths: Array, size: int) -> Any:
    from scipy.sparse import coo_array

    return read_edges(coo_array((lengths, (rows, columns)), (size, size))).adjacency


def nearest(
    points: ArrayLike | None = None, k: int = 10, *, distances: ArrayLike | None = None
) -> Any:
    """Join each point to its `k` nearest others. Duplicates are joined by a stored zero."""
    from scipy.spatial import KDTree

    given = _read(points, distances)
    size, k = len(given), min(count(k, "k", 1), len(given) - 1)
    if points is None:
        columns = np.argpartition(given, k, axis=1)[:, : k + 1]
        lengths = np.take_along_axis(given, columns, 1)
    else:
        lengths, columns = KDTree(given).query(given, range(1, k + 2), workers=-1)
    # Of the k + 1, leave out the point itself, or among many duplicates the farthest.
    rows = np.arange(size)[:, None]
    kept = np.argsort(np.where(columns == rows, np.inf, lengths), axis=1, kind="stable")[:, :k]
    return _graph(rows.repeat(k), columns[rows, kept].ravel(), lengths[rows, kept].ravel(), size)


def within(
    points: ArrayLike | None = None, radius: float = 1.0, *, distances: ArrayLike | None = None
) -> Any:
    """Join all points that are at most `radius` apart."""
    from scipy.spatial import KDTree

    given, radius = _read(points, distances), positive(radius, "radius")
    if points is None:
        rows, columns = np.nonzero(given <= radius)
        return _graph(rows, columns, given[rows, columns], len(given))
    rows, columns = KDTree(given).query_pairs(radius, output_type="ndarray").T
    return _graph(rows, columns, np.linalg.norm(given[rows] - given[columns], axis=1), len(given))


def gaussian(graph: Any, sigma: float | None = None) -> Any:
    """The weights `exp(-length^2 / (2 sigma^2))`. By default `sigma` is the median length."""
    edges = read_edges(graph)
    sigma = edges.usual_length if sigma is None else positive(sigma, "sigma")
    return edges.matrix(np.maximum(np.exp(-np.square(edges.lengths / sigma) / 2), 1e-100))


def _weights(weights: Any) -> Any:
    matrix = read_edges(weights, "weights").adjacency
    matrix.eliminate_zeros()
    return matrix


def laplacian(weights: Any, *, normalized: bool = False) -> Any:
    """`D - W`, or `I - D^-1/2 W D^-1/2`."""
    from scipy.sparse import csgraph

    return csgraph.laplacian(_weights(weights), normed=normalized).tocsr()


def components(graph: Any) -> Array:
    """Each node's connected component. A stored zero is an edge."""
    return read_edges(graph).components


def _lowest(matrix: Any, number: int) -> Array:
    """The eigenvectors of a Laplacian's lowest eigenvalues, in order."""
    from scipy.sparse.linalg import eigsh

    size = matrix.shape[0]
    if size <= max(DENSE_NODES, 2 * number):
        return np.linalg.eigh(matrix.toarray())[1][:, :number]
    start, shift = np.random.default_rng(0).random(size), -1e-8 * matrix.diagonal().mean()
    values, vectors = eigsh(matrix.tocsc(), number, sigma=shift, v0=start)
    return vectors[:, np.argsort(values)]


def _connected(weights: Any, dimensions: int) -> Any:
    matrix = _weights(weights)
    if parts := components(matrix).max():
        raise ValueError(
            f"the graph has {parts + 1} components, and each needs an embedding of its own: join "
            "more neighbours"
        )
    if dimensions >= matrix.shape[0]:
        raise ValueError(f"weights has shape {matrix.shape}, too small for {dimensions} dimensions")
    return matrix


def _signed(vectors: Array) -> Array:
    return vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])])


def fiedler(weights: Any) -> Array:
    """The eigenvector of the Laplacian's second eigenvalue, for a connected graph."""
    return _signed(_lowest(laplacian(_connected(weights, 1)), 2))[:, 1]


def eigenmaps(weights: Any, dimensions: int = 2) -> Array:
    """Belkin and Niyogi's embedding of a connected graph: `(n, dimensions)`."""
    matrix = _connected(weights, dimensions := count(dimensions, "dimensions", 1))
    vectors = _lowest(laplacian(matrix, normalized=True), dimensions + 1)[:, 1:]
    return _signed(vectors / np.sqrt(matrix.sum(axis=1))[:, None])


def scaling(distances: ArrayLike, dimensions: int = 2) -> Array:
    """Classical multidimensional scaling: points whose own distances are nearest to these."""
    from scipy.linalg import eigh

    squares, dimensions = np.square(_read(None, distances)), count(dimensions, "dimensions", 1)
    squares, size = (squares + squares.T) / 2, len(squares)
    products = (squares.mean(axis=0) + squares.mean(axis=1)[:, None] - squares.mean() - squares) / 2
    values, vectors = eigh(products, subset_by_index=(max(size - dimensions, 0), size - 1))
    points = (_signed(vectors) * np.sqrt(values.clip(0)))[:, ::-1]
    return np.pad(points, ((0, 0), (0, dimensions - points.shape[1])))


def cut(weights: Any, parts: int = 2) -> Array:
    """Label the nodes so that the ratio cut is small, by splitting along Fiedler vectors."""
    matrix, parts = _weights(weights), count(parts, "parts", 1)
    if parts > matrix.shape[0]:
        raise ValueError(f"weights has shape {matrix.shape}, too small for {parts} parts")
    labels, splits = (
        np.zeros(matrix.shape[0], np.int64),
        [_best_split(matrix, np.arange(matrix.shape[0]))],
    )
    for label in range(1, parts):
        chosen = min(range(label), key=lambda each: splits[each][0])
        labels[splits[chosen][1]] = label
        splits[chosen], new = (
            _best_split(matrix, np.flatnonzero(labels == each)) for each in (chosen, label)
        )
        splits.append(new)
    return labels


def _best_split(matrix: Any, nodes: Array) -> tuple[float, Array]:
    """Its ratio cut, and the nodes of one side."""
    from scipy.sparse import triu

    own, size = matrix[nodes][:, nodes], len(nodes)
    if size < 2:
        return np.inf, nodes
    if (pieces := components(own)).any():
        return 0.0, nodes[pieces == np.bincount(pieces).argmax()]
    order = np.argsort(fiedler(own))
    forward = triu(own[order][:, order])
    ratios = (
        np.cumsum(forward.sum(axis=1) - forward.sum(axis=0))[:-1]
        * size
        / (np.arange(1, size) * np.arange(size - 1, 0, -1))
    )
    return float(ratios.min()), nodes[order[: ratios.argmin() + 1]]
