"""What every iterative solver shares: the iteration budget, the history and progress reports."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuot.backends.costs import Array


class ConvergenceWarning(UserWarning):
    """A solve stopped before it met its tolerance."""


def worst(by_problem: Array) -> float:
    """The largest of a vector. A single problem is common, and a reduction is slow."""
    return float(by_problem[0] if len(by_problem) == 1 else by_problem.max())


class Step(NamedTuple):
    """One iteration, as kept in `Result.history` and passed to `progress`."""

    iteration: int
    reg: float  # above the one asked for while annealing
    marginal_error: float  # the worst in the batch


@dataclass
class Monitor:
    """Counts iterations against `max_iter`, records them, and reports them."""

    max_iter: int
    report: Callable[[Step], object] | None = None
    history: list[Step] = field(default_factory=list)
    used: int = 0
    keep: Callable[[Array, float], object] | None = None  # a potential to resume from, and its eps

    @property
    def left(self) -> int:
        """The iterations that remain."""
        return self.max_iter - self.used

    def record(self, reg: float, error: float) -> None:
        """Note that an iteration ended."""
        self.used += 1
        step = Step(self.used, reg, error)
        if self.used > len(self.history):
            self.history.append(step)
        elif error > self.history[self.used - 1].marginal_error:
            self.history[self.used - 1] = step
        if self.report is not None:
            self.report(step)

    def branch(self) -> "Monitor":
        """A monitor for one problem of a batch: its own count from here, and the same history."""
        return replace(self)

    def join(self) -> None:
        """Go on from the end of the longest branch."""
        self.used = len(self.history)
