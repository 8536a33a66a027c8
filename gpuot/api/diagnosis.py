"""What every result says of how far to trust it."""

import warnings

from gpuot.api.options import Settings
from gpuot.solvers.driver import ConvergenceWarning, Monitor, Step
from gpuot.solvers.entropic.annealing import NEAR_ROUNDING


class Diagnosed:
    """The diagnostics of a result. For a batch they describe the worst problem.

    Attributes:
        converged: Whether `tol` holds in float64.
        marginal_error: The L1 error of both marginals over the plan's mass, with room for rounding.
        n_iter: The number of iterations.
        history: Each iteration's `Step`.
        status: `"converged"`, or why not and what to change.
    """

    def __init__(
        self,
        settings: Settings,
        monitor: Monitor,
        method: str,
        reg: float | None,
        tol: float,
        marginal_error: float,
    ) -> None:
        self.marginal_error, self.reg, self.tol = marginal_error, reg, tol
        self.history: list[Step] = monitor.history
        self.n_iter: int = len(monitor.history)
        self.method = method
        self.backend: str = settings.backend.name
        self.status = "converged"
        self._max_iter = settings.max_iter

    @property
    def converged(self) -> bool:
        """Whether `tol` holds in float64."""
        return self.status == "converged"

    def _fall_short(self, reached: str, *, by_rounding: bool, stall: str | None = None) -> None:
        cause = f"it stopped at max_iter={self._max_iter}. Raise max_iter"
        cause += ", tol or reg" if self.reg else " or tol"
        if by_rounding and self.n_iter < self._max_iter:
            cause = "float64 can resolve no more" + " at this reg" * bool(self.reg)
            cause += ". Raise tol" + " or reg" * bool(self.reg) + ", or shrink the largest costs"
            cause = stall or cause
        self.status = f"not converged: {reached}, and {cause}."

    def _check_marginals(self, rounding: float) -> None:
        if not self.marginal_error <= self.tol:
            self._fall_short(
                f"the marginal error is {self.marginal_error:.2g}, above tol={self.tol:g}",
                by_rounding=not NEAR_ROUNDING * rounding < self.marginal_error,
            )

    def _described(self, answer: str) -> str:
        return (
            f"{type(self).__name__}({answer}, converged={self.converged}, "
            f"marginal_error={self.marginal_error:.2g}, n_iter={self.n_iter}, "
            f"status={self.status!r}, method={self.method!r}, backend={self.backend!r}, "
            f"reg={self.reg and format(self.reg, '.6g')})"
        )


def warned[R: Diagnosed](result: R) -> R:
    """For a public function to return: it warns that function's caller of a shortfall."""
    if not result.converged:
        warnings.warn(result.status, ConvergenceWarning, stacklevel=3)
    return result
