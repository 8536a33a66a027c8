"""The contract between a cost and the solvers. See `gpuot.backends.protocol` for the notation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from gpuot.backends.costs import Array, Cost, Groups
from gpuot.backends.numpy.backend import lowest
from gpuot.backends.protocol import Backend, Precision, Presolved, Rule, Stage, Sweep, folded

BLOCK_ENTRIES = 2**20


class Block(NamedTuple):
    """Some rows of a cost. Pairs that are not listed, or cost `inf`, are forbidden."""

    rows: Array
    columns: Array | None  # (rows, width), or None for all in order
    costs: Array  # (problems, rows, width), float64


class Entries(NamedTuple):
    """A sparse matrix on the host."""

    rows: Array
    columns: Array
    values: Array

    @classmethod
    def from_rows(cls, columns: Array, values: Array) -> Self:
        """From (rows, width) arrays that are padded with values of zero."""
        kept = np.nonzero(values)
        return cls(kept[0], columns[kept], values[kept])


class Candidates(NamedTuple):
    """Some columns for each row, (rows, width), on the host. An empty place costs `inf`."""

    columns: Array
    costs: Array

    def least(self, h: Array) -> Array:
        """The c-transform of the potential that they were chosen for."""
        return self.costs[:, 0] - np.where(self.costs[:, 0] < np.inf, h[self.columns[:, 0]], 0.0)


class OnALine(NamedTuple):
    """(problems or 1, points) host positions, whose cost is convex in the displacement."""

    x: Array
    y: Array
    cost: Callable[[Array], Array]  # of a vector of displacements
    period: float | None = None  # of a circle, where the shorter way round counts


class Coarse(NamedTuple):
    """A small problem that stands in for a large one."""

    geometry: "Geometry"
    a: Array
    b: Array
    bridge: "Geometry"  # from the large problem's columns to the small one's rows


class Transfer(Protocol):
    """Carries (problems, points) vectors between a cost's points and those of a coarser one."""

    def restrict(self, masses: Array) -> Array:
        """To the coarse points, keeping the total."""

    def prolong(self, values: Array, *, smooth: bool = False) -> Array:
        """To the fine points: the adjoint of `restrict`, or with `smooth` of a higher order."""


class Coarser(NamedTuple):
    """The next level of a pyramid, and the least `eps` at which its plans and ours are smooth."""

    geometry: "Geometry"
    transfer: Transfer
    least_eps: float
    finer_least_eps: float


class Extent(NamedTuple):
    """Each problem's least and greatest allowed cost, and whether any pair is forbidden."""

    least: Array
    greatest: Array
    forbidden: bool


class Geometry(ABC):
    """A cost between `n` rows and `m` columns, for one problem or for each of a batch."""

    backend: Backend
    visits_all_pairs = True  # in a softmin, so that a stored kernel is no more work

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """Costs (one if it is shared by the batch), rows and columns."""

    @property
    @abstractmethod
    def T(self) -> "Geometry":
        """The same cost with its two sides swapped."""

    @abstractmethod
    def average(
        self, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        """The softmin, and the conditional plan times (problems or 1, columns, channels) values."""

    @abstractmethod
    def mean_cost(self, h: Array, eps: float) -> tuple[Array, Array]:
        """The softmin, and each row's mean cost under the conditional plan."""

    @abstractmethod
    def sketch(self, h: Array, eps: float, width: int) -> Entries:
        """A sparse estimate of one conditional plan, exact in rows of up to `width` entries."""

    @abstractmethod
    def blocks(self, rows: Array) -> Iterator[Block]:
        """The costs of these rows, in blocks of bounded size and in any order."""

    def visit(self, take: Callable[[Block], None]) -> None:
        """Pass every row's block to a function, which several threads may be in at once."""
        for block in self.blocks(np.arange(self.shape[1])):
            take(block)

    @abstractmethod
    def probe(self, rows: Array, columns: Array) -> Array:
        """A (rows, width) host array of typical costs, taken at these indices where possible."""

    @abstractmethod
    def at(self, rows: Array, columns: Array) -> Array:
        """The costs of some pairs of one problem. All three are host vectors."""

    @abstractmethod
    def part(self, rows: Array, columns: Array) -> "Geometry":
        """One problem's cost between the rows and columns that these host vectors list."""

    def softmin(self, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        """`-eps log sum_j exp((h_j - C_ij) / eps)` for each row."""
        return self.average(h, np.empty_like(h, shape=(1, h.shape[1], 0)), eps, precision)[0]

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        """The row softmin `s` of `h`, and the column softmin of `bias + rule(s)`."""
        row_softmin = self.softmin(h, eps)
        column_softmin = self.T.softmin(folded(bias, rule, row_softmin), eps)
        return Sweep(row_softmin, column_softmin, np.zeros_like(h, shape=len(h)))

    def cheapest(self, h: Array, width: int) -> Candidates:
        """About `width` columns of low `C_ij - h_j` for each row of one problem, the lowest first.

        `h` is a host vector, which is `-inf` at the columns to leave out.
        """
        to_host, n = self.backend.to_host, self.shape[1]
        found = Candidates(np.zeros((n, width), np.int64), np.full((n, width), np.inf))
        for block in self.blocks(np.arange(n)):
            costs = to_host(block.costs[0])
            columns = np.arange(len(h))[None] if block.columns is None else to_host(block.columns)
            places = lowest(costs - h[columns], min(width, costs.shape[1]))
            at = block.rows, slice(places.shape[1])
            found.columns[at] = np.take_along_axis(columns, places, 1)
            found.costs[at] = np.where(places < 0, np.inf, np.take_along_axis(costs, places, 1))
        return found

    def tables(self, problems: slice = slice(None)) -> Array:
        """Some problems' costs, or the one that all share, as a C-ordered float64 host array."""
        to_host, (count, n, m) = self.backend.to_host, self.shape
        indices = range(count)[problems] if count > 1 else [0]
        tables = np.full((len(indices), n, m), np.inf)
        for table, index in zip(tables, indices, strict=True):
            for rows, columns, costs in self.problem(index).blocks(np.arange(n)):
                if columns is None:
                    table[rows] = to_host(costs[0])
                else:  # padding repeats a column at an infinite cost
                    np.minimum.at(table, (rows[:, None], to_host(columns)), to_host(costs[0]))
        return tables

    def extent(self) -> Extent:
        """The range of the costs."""
        problems, n, m = self.shape
        least, greatest = (
            self.backend.asarray(np.full(problems, sign * np.inf)) for sign in (1, -1)
        )
        allowed = 0
        for block in self.blocks(np.arange(n)):
            finite = block.costs < np.inf
            least = np.minimum(least, block.costs.min(axis=(1, 2)))
            greatest = np.maximum(greatest, np.where(finite, block.costs, -np.inf).max(axis=(1, 2)))
            allowed += int(finite.sum())
        return Extent(least, greatest, allowed < problems * n * m)

    def mean(self, a: Array, b: Array) -> Array:
        """`a @ C @ b` for weights that sum to one. It may be `inf` if any pair is forbidden."""
        total = np.zeros_like(a, shape=len(a))
        for rows, _, costs in self.blocks(np.arange(self.shape[1])):
            weights = a[:, rows, None] * b[:, None]
            total += (weights * np.where(weights > 0, costs, 0.0)).sum(axis=(1, 2))
        return total

    # The rest only makes a solve faster, so a geometry need not have it.

    def problem(self, index: int) -> Self:
        """The cost of one problem of the batch."""
        return self

    @property
    def groups(self) -> Groups | None:
        """The groups of rows that the shares of a sweep refer to."""
        return None

    def prepare(self, a: Array, b: Array) -> tuple["Geometry", Coarse | None]:
        """For solving one problem: this cost with its rows grouped, and a coarse version."""
        return self, None

    def coordinates(self) -> tuple[Array, Array] | None:
        """Host points for one problem's rows and columns, such that near ones have like plans."""
        return None

    def on_a_line(self) -> OnALine | None:
        """If the best plan is known to keep the order of the points."""
        return None

    def for_pricing(self, row_order: Array, column_order: Array) -> "Geometry":
        """This cost, arranged for many calls of `cheapest`. The orders put neighbours together."""
        return self

    def coarser(self) -> Coarser | None:
        """The same cost on fewer points, if there is a whole pyramid of such."""
        return None

    def accurate_to(self, tol: float) -> Self:
        """This cost, free to be faster where that does not stop a solve from meeting `tol`."""
        return self

    def for_result(self, tol: float) -> Self:
        """As `accurate_to`, where products with the plan would otherwise take far longer."""
        return self

    def for_products(self, a: Array, b: Array) -> "Geometry":
        """This cost, arranged so that products with a plan are fast."""
        return self

    def for_sweeps(self, a: Array, b: Array) -> "Geometry":
        """As `prepare`, for a part of a problem whose Newton step is taken elsewhere."""
        return self.prepare(a, b)[0]

    def presolve(
        self, a: Array, b: Array, g: Array, stages: list[Stage], max_iter: int
    ) -> Presolved | None:
        """See `Backend.presolve`."""
        return None


class Direct[C: Cost](Geometry):
    """A cost that the backend's kernels take as it is."""

    def __init__(self, cost: C, backend: Backend) -> None:
        self.cost, self.backend = cost, backend

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.cost.shape

    def average(
        self, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        return self.backend.average(self.cost, h, values, eps, precision)

    def mean_cost(self, h: Array, eps: float) -> tuple[Array, Array]:
        return self.backend.mean_cost(self.cost, h, eps)

    def sweep(self, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision) -> Sweep:
        return self.backend.sweep(self.cost, h, bias, rule, eps, precision)


def chunks(rows: Array, width: int) -> Iterator[Array]:
    """Split rows of `width` entries each into blocks of bounded size."""
    height = max(1, BLOCK_ENTRIES // max(width, 1))
    return (rows[start : start + height] for start in range(0, len(rows), height))


def evenly(size: int, count: int) -> Array:
    """At most `count` indices, spread over `range(size)`."""
    return np.arange(0, size, -(-size // count))
