"""What every solver hands to a result. Arrays have a batch axis, and may be on the host."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.base import Entries


class Coupling(Protocol):
    """A plan, in whatever form its solver keeps it."""

    @property
    def backend(self) -> Backend:
        """Whose arrays it takes."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """Problems, rows and columns."""

    @property
    def T(self) -> "Coupling":
        """The transposed plan."""

    def row_sums(self) -> Array:
        """The row marginal."""

    def row_means(self, values: Array) -> Array:
        """Each row's mean of (problems or 1, columns, channels) values, even if it has no mass."""

    def times(self, values: Array) -> Array:
        """The plan times (problems or 1, columns, channels) values."""

    def cost(self) -> Array:
        """`<C, P>` for each problem."""

    def dense(self) -> Array:
        """The whole plan."""

    def entries(self, chosen: Array, floor: float) -> Iterator[tuple[Array, Entries]]:
        """Some rows' entries, in blocks, with the problem of each.

        It may leave out those below a share `floor` of their row's sum.
        """

    def sample(self, index: int, count: int, random: np.random.Generator) -> Array:
        """(count, 2) pairs of a row and a column, drawn from one problem's plan. On the host."""


class Answer:
    """A solved problem. What takes more work is worked out on demand."""

    method: str
    value: Array
    errors: Array  # of each problem's marginals
    reg: float | None = None
    gap: float = 0.0  # the worst relative optimality residual, for methods that stop on one
    gap_name = "relative gap between the bounds"
    rounding: float = np.inf  # the marginal error that it could account for

    @property
    def plan(self) -> Coupling:
        """The plan."""
        raise NotImplementedError

    def potentials(self) -> tuple[Array, Array]:
        """The dual potentials, finite everywhere."""
        raise NotImplementedError

    def bounds(self) -> tuple[Array, Array]:
        """A lower and an upper bound on the unregularised cost."""
        raise NotImplementedError

    def contraction(self) -> float | None:
        """See `Result.contraction`."""
        return None
