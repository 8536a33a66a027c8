"""What every solver hands to a result. Arrays have a batch axis, and may be on the host."""

from collections.abc import Iterator
from typing import Any, Protocol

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

    def dense(self) -> Array:
        """The whole plan."""

    def entries(self, chosen: Array, floor: float) -> Iterator[tuple[Array, Entries]]:
        """Some rows' entries, in blocks, with the problem of each.

        It may leave out those below a share `floor` of their row's sum.
        """

    def sample(self, index: int, count: int, random: np.random.Generator) -> Array:
        """(count, 2) pairs of a row and a column, drawn from one problem's plan. On the host."""


def entries_of(rows: Array, masses: Array, floor: float) -> tuple[Array, Entries]:
    """One block of `Coupling.entries`, from a (problems, rows, columns) host array."""
    kept = np.nonzero(masses > floor * masses.sum(axis=2, keepdims=True))
    return kept[0], Entries(rows[kept[1]], kept[2], masses[kept])


class Answer:
    """A solved problem. What takes more work is worked out on demand."""

    method: str
    value: Array
    errors: Array  # of each problem's marginals
    reg: float | None = None
    gap: float = 0.0  # the worst relative optimality residual, for methods that stop on one
    gap_name = "relative gap between the bounds"
    stall: str | None = None  # why it may stop short of that before `max_iter`, if not by rounding
    quadratic: Array | None = None
    linear_share = 1.0  # of `<C, P>` in the value
    saved: tuple[str, ...] = ()  # the result's fields that potentials and factors do not give
    local = False  # whether there may be a better optimum elsewhere
    rounding: float = np.inf  # the marginal error that it could account for

    @property
    def plan(self) -> Coupling:
        """The plan."""
        raise ValueError(
            f"method {self.method!r} solves the continuous problem, and gives no plan between the "
            "cells: set method='simplex' for the discrete one"
        )

    @property
    def mover(self) -> Any:
        """What a `Space` maps and interpolates by."""
        return self.plan

    def cost(self) -> Array:
        """`<C, P>`."""
        raise ValueError("value_linear is not known for an objective of your own")

    def factors(self) -> tuple[Array, Array, Array] | None:
        """`U`, `V` and `g`, if the plan has a low rank."""
        return None

    def marginal(self, side: int) -> Array:
        """The plan's row sums, or for side 1 its column sums."""
        return (self.plan.T if side else self.plan).row_sums()

    def potentials(self) -> tuple[Array, Array]:
        """The dual potentials, finite everywhere."""
        raise NotImplementedError

    def bounds(self) -> tuple[Array, Array]:
        """A lower and an upper bound on the unregularised cost."""
        raise ValueError(f"method {self.method!r} gives no bounds")

    def flow(self) -> Any:
        """See `Result.flow`, which it is but for the batch axis."""
        raise ValueError(
            "only a balanced solve with no reg has a flow: on a graph, or on a grid of 2 or 3 axes "
            "with metric='euclidean' or 'cityblock'"
        )

    def contraction(self) -> float | None:
        """See `Result.contraction`."""
        return None
