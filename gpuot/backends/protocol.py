"""What a backend provides: a few fused kernels, and the records that they take and return.

Vectors are float64 with a leading batch axis. `h` is a potential with `eps * log(weight)` folded
in, so a point of zero weight is `-inf`. The *conditional plan* of `h` has rows that sum to one:

    conditional_ij = exp((softmin_i + h_j - C_ij) / eps)

A row with no allowed column has a softmin of `inf`, and zero in every other output.
"""

import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from gpuot.backends.costs import Array, Cost, Full, Groups, Points
from gpuot.backends.lines import Line
from gpuot.backends.staggered import Staggered

type Precision = type[np.float32] | type[np.float64]


class BackendError(RuntimeError):
    """A backend cannot run on this machine."""


class Rule(NamedTuple):
    """The update `clip(slope * softmin, low, high)`, simple enough to run inside a kernel."""

    slope: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, softmin: Array) -> Array:
        """The potential that answers `softmin`."""
        potential = softmin if self.slope == 1 else self.slope * softmin
        if self.low > -math.inf or self.high < math.inf:
            return np.clip(potential, self.low, self.high)
        return potential


class Shares(Protocol):
    """The plan with its rows merged into groups and each column scaled to sum to one."""

    def collect(self, by_column: Array) -> Array:
        """`shares @ by_column`."""

    def spread(self, by_group: Array) -> Array:
        """`shares.T @ by_group`."""


@runtime_checkable
class DenseShares(Shares, Protocol):
    """`Shares` among few groups."""

    def links(self, weights: Array) -> Array:
        """`shares @ diag(weights) @ shares.T`, for weights that are not negative."""


def folded(bias: Array, rule: Rule, softmin: Array) -> Array:
    """`bias + rule(softmin)`, with the rows that can send nothing left out."""
    sent: Array = bias + rule(softmin)
    np.copyto(sent, -np.inf, where=softmin == np.inf)
    return sent


class Sweep(NamedTuple):
    """Both halves of a Sinkhorn iteration."""

    row_softmin: Array
    column_softmin: Array  # may be any number but NaN where the column's weight is zero
    rounding: Array  # for each problem, the relative marginal error that rounding could hide
    shares: DenseShares | None = None  # only if the cost's rows are grouped


class History(NamedTuple):
    """The ring buffer of Anderson acceleration. Only the first `steps` slots hold anything."""

    outputs: Array  # (problems, depth, size)
    residuals: Array  # (problems, depth, size)
    gram: Array  # (problems, depth, depth)
    steps: Array  # (problems,) since the last restart

    @classmethod
    def empty(cls, like: Array, depth: int) -> "History":
        """Room for `depth` steps on vectors shaped like `like`."""
        problems, size = like.shape
        return cls(
            np.empty((problems, depth, size), like=like),
            np.empty((problems, depth, size), like=like),
            np.zeros_like(like, shape=(problems, depth, depth)),
            np.zeros_like(like, shape=(problems,), dtype=np.int64),
        )


class Stage(NamedTuple):
    """One step of an annealing schedule."""

    eps: float
    tol: float
    source: Rule
    target: Rule


class Presolved(NamedTuple):
    """What `Backend.presolve` reached. Only `error` says whether to trust the rest."""

    g: Array
    row_softmin: Array
    column_softmin: Array
    error: Array  # in float64 at the last stage; inf if that was not reached or not measurable
    stages_met: Array  # the number of leading stages that met their tolerance; `g` is the last's
    trace: list[tuple[int, float]]  # each iteration's stage, and the worst error in the batch


class Backend(Protocol):
    """The kernels. One conformance suite runs over every implementation."""

    name: str
    on_device: bool  # so that a call costs far more than a short vector does
    steps_per_read: int  # iterations between two looks at the error from Python

    @property
    def cached_from_axes(self) -> int:
        """The dimension from which reading a table of costs beats working them out."""

    @property
    def fft(self) -> Any:
        """A module like `scipy.fft`."""

    def describe(self) -> str:
        """What it runs on, in a line."""

    def running(self) -> AbstractContextManager[object]:
        """Wraps all work: infinities pass without warnings, and errors say what to do."""

    def asarray(self, array: Array) -> Array:
        """A NumPy or CuPy array, where this backend computes."""

    def to_host(self, array: Array) -> Array:
        """The array in host memory."""

    def cache_bytes(self) -> int:
        """The most that a solve may spend on a table of costs."""

    def free_bytes(self) -> int:
        """The memory that is available for this backend's arrays."""

    def softmin(self, cost: Cost, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        """`-eps log sum_j exp((h_j - C_ij) / eps)` for each row."""

    def average(
        self, cost: Cost, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        """The softmin, and the conditional plan times (problems or 1, columns, channels) values."""

    def mean_cost(self, cost: Cost, h: Array, eps: float) -> tuple[Array, Array]:
        """The softmin, and each row's mean cost under the conditional plan."""

    def sweep(
        self, cost: Cost, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision
    ) -> Sweep:
        """The row softmin `s` of `h`, and the column softmin of `bias + rule(s)`."""

    def convolve(self, line: Line, h: Array) -> Array:
        """`eps log sum_j exp((h[j, k] - cost[i - j]) / eps)` at `[k, i]`, for each line `k`."""

    def relax(self, state: Staggered, potential: Array, step: float) -> None:
        """Move the copies by `step` times the potential's slopes less their own projections.

        Then project them anew. It fuses the gradient, the averaging and the proximal step.
        """

    def diverge(self, state: Staggered) -> Array:
        """Minus the divergence of the copies reflected in their projections: (layers, cells)."""

    def cosines(self, array: Array, axes: tuple[int, ...], *, inverse: bool = False) -> Array:
        """The DCT of type 2, or its inverse. It may overwrite the array."""

    def sketch(self, cost: Full, h: Array, eps: float, width: int) -> tuple[Array, Array]:
        """Columns and values, (rows, width), of a sparse estimate of one conditional plan.

        Rows with at most `width` entries that matter are exact; others are sampled without bias.
        """

    def cheapest(self, cost: Full, h: Array, width: int) -> Array:
        """For one problem, (rows, width) columns of low `C_ij - h_j`, the very lowest first.

        Places that it leaves empty hold -1.
        """

    def tabulate(self, cost: Points, precision: Precision) -> Array:
        """The cost as a (problems, rows, columns) array."""

    def distance_sums(self, cost: Points, weights: Array) -> Array | None:
        """Each row's weighted sum of the unit vectors from the columns, and then of the distances.

        It is (problems, rows, axes + 1), or None where blocks of `tabulate` would be as fast.
        """

    def partition(self, points: Array, weights: Array, count: int) -> Groups:
        """Over half of `count` compact groups of (n, d) points, with neighbours adjacent."""

    def extrapolate(self, history: History, output: Array, residual: Array) -> Array:
        """Record a fixed-point step, and mix the recorded outputs to minimise the residual."""

    def solve(self, matrix: Array, right: Array) -> Array:
        """Solve a batch of small positive definite systems."""

    def presolve(
        self, cost: Full, a: Array, b: Array, g: Array, stages: list[Stage], max_iter: int
    ) -> Presolved | None:
        """Anneal problems so small that Python would be the cost. None where that does not pay."""


# Added to the unit diagonal of the scaled Gram matrix, which is singular near convergence.
ANDERSON_RIDGE = 1e-10
