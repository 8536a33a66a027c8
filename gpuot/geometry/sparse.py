"""A sparse cost, whose absent pairs are forbidden."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from gpuot.backends.costs import Array, Compressed, Sparse
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Block, Direct, Entries, chunks

NEGLIGIBLE_SHARE = 1e-15


class SparseGeometry(Direct[Sparse]):
    """Time and memory are linear in the stored pairs."""

    visits_all_pairs = False

    @classmethod
    def of(cls, by_row: Any, backend: Backend) -> Self:
        """From a SciPy CSR array of float64."""

        def compressed(matrix: Any) -> Compressed:
            indices = (matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64))
            return Compressed(*map(backend.asarray, (*indices, matrix.data)))

        return cls(Sparse(compressed(by_row), compressed(by_row.tocsc())), backend)

    @property
    def T(self) -> "SparseGeometry":
        return SparseGeometry(self.cost.T, self.backend)

    def sketch(self, h: Array, eps: float, width: int) -> Entries:
        starts, columns, costs = map(self.backend.to_host, self.cost.by_row)
        rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        softmin, h = self.backend.to_host(self.softmin(h, eps)), self.backend.to_host(h)
        shares = np.exp((softmin[0, rows] + h[0, columns] - costs) / eps)
        kept = shares > NEGLIGIBLE_SHARE
        return Entries(rows[kept], columns[kept], shares[kept])

    def _on_host(self) -> Any:
        from scipy.sparse import csr_array

        starts, columns, costs = map(self.backend.to_host, self.cost.by_row)
        # Places are stored, since SciPy cannot tell a cost of zero from an absent pair.
        return csr_array(
            (np.arange(1, len(costs) + 1), columns, starts), self.shape[1:]
        ), np.append(np.inf, costs)

    def at(self, rows: Array, columns: Array) -> Array:
        places, costs = self._on_host()
        return costs[places[rows, columns] if len(rows) else rows]

    def part(self, rows: Array, columns: Array) -> "SparseGeometry":
        places, costs = self._on_host()
        kept = places[rows][:, columns]
        kept.data = costs[kept.data]
        return self.of(kept, self.backend)

    def mean(self, a: Array, b: Array) -> Array:
        return np.full_like(a, np.inf, shape=len(a))

    def blocks(self, rows: Array) -> Iterator[Block]:
        starts, columns, costs = self.cost.by_row
        lengths = np.diff(self.backend.to_host(starts))[rows]
        # Rows are padded to their block's width, so only rows of like length share a block.
        widths = np.where(lengths > 0, 2 ** np.ceil(np.log2(lengths.clip(1))), 0).astype(int)
        for width in np.unique(widths[widths > 0]).tolist():
            for chosen in chunks(rows[widths == width], width):
                last = starts[chosen + 1, None] - 1
                at = starts[chosen, None] + np.arange(width, like=starts)
                stored = np.minimum(at, last)
                yield Block(
                    chosen, columns[stored], np.where(at <= last, costs[stored], np.inf)[None]
                )

    def probe(self, rows: Array, columns: Array) -> Array:
        starts, _, costs = self.cost.by_row
        first, lengths = starts[rows, None], (starts[rows + 1] - starts[rows])[:, None]
        at = first + np.arange(len(columns), like=starts) * lengths // len(columns)
        return self.backend.to_host(costs[at[lengths[:, 0] > 0]])
