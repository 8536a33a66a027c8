"""A user's cost matrix as a geometry."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuot.api.inputs import as_numbers, first
from gpuot.api.placement import on_device
from gpuot.backends.costs import Array, Dense
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Geometry
from gpuot.geometry.dense import DenseGeometry
from gpuot.geometry.sparse import SparseGeometry

COPIED_BYTES = 2**22  # a larger matrix is borrowed from the caller
LARGEST_COST = 1e150


class Loan(NamedTuple):
    """The caller's own matrix, which a result reads on demand."""

    matrix: Array
    fingerprint: Array

    def check_unchanged(self) -> None:
        """Refuse to go on if the caller has since written to it."""
        if not np.array_equal(_fingerprint(self.matrix), self.fingerprint):
            raise ValueError(
                "M was changed after the solve, and this result reads it on demand: "
                "use the result first, or pass M.copy()"
            )


class Given(NamedTuple):
    """A checked cost."""

    geometry: Geometry
    batch: int | None
    single: bool  # given in float32
    forbids: bool  # some pairs
    loan: Loan | None = None


def read_matrix(M: Any, backend: Backend) -> Given:
    """A dense matrix, a batch of them, or a SciPy sparse matrix."""
    if hasattr(M, "tocsr"):
        return _read_sparse(M, backend)
    given = as_numbers(M, "M")
    if given.ndim not in (2, 3) or not given.size:
        raise ValueError(
            f"M has shape {given.shape}, but it needs (n, m) or (batch, n, m), not empty"
        )
    matrix = backend.asarray(given)
    if not matrix.flags.c_contiguous or (matrix is given and matrix.nbytes <= COPIED_BYTES):
        matrix = matrix.copy(order="C")
    fingerprint = _fingerprint(matrix)
    forbids = fingerprint.dtype.kind != "f" and check_costs(matrix, "M")
    cost = Dense(matrix if matrix.ndim == 3 else matrix[None])
    batch = len(matrix) if matrix.ndim == 3 else None
    loan = Loan(matrix, fingerprint) if matrix is given else None
    return Given(DenseGeometry(cost, backend), batch, matrix.dtype == np.float32, forbids, loan)


def check_costs(costs: Array, name: str) -> bool:
    """Refuse NaN and `-inf`. Returns whether any cost is `inf`."""
    if not costs.size:
        return False
    least = float(costs.min())
    if math.isnan(least):
        raise ValueError(f"{name}{first(np.isnan(costs))} is NaN; use inf for a forbidden pair")
    if least < -LARGEST_COST:
        raise ValueError(
            f"{name}{first(costs == least)} is {least}, so the cost has no lower bound"
        )
    return bool(costs.max() == np.inf)


def _fingerprint(matrix: Array) -> Array:
    """Row sums. If they are moderate, that one pass also shows that no entry is NaN or inf."""
    sums: Array = matrix.sum(axis=-1)
    if float(np.abs(sums).max()) < LARGEST_COST:
        return sums
    return matrix.view(f"u{matrix.itemsize}").sum(axis=-1)


def _read_sparse(M: Any, backend: Backend) -> Given:
    from scipy import sparse

    if M.ndim != 2 or 0 in M.shape:
        raise ValueError(f"a sparse M has shape {M.shape}, but it needs (n, m), not empty")
    pairs = (M.get() if on_device(getattr(M, "data", None)) else M).tocoo()
    costs = as_numbers(pairs.data, "M")
    by_row = sparse.csr_array((costs.astype(np.float64), (pairs.row, pairs.col)), shape=M.shape)
    if check_costs(by_row.data, "M.data"):
        pairs, finite = by_row.tocoo(), by_row.data < np.inf
        by_row = sparse.csr_array(
            (pairs.data[finite], (pairs.row[finite], pairs.col[finite])), M.shape
        )
    return Given(SparseGeometry.of(by_row, backend), None, costs.dtype == np.float32, True)
