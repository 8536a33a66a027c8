"""The progress bar."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from gpuot.solvers.driver import Step

type Report = Callable[[Step], object]


def reporting(
    progress: bool | Report, reg: float, tol: float
) -> AbstractContextManager[Report | None]:
    """What the `progress` option asks for."""
    return _bar(reg, tol) if progress is True else nullcontext(progress or None)


@contextmanager
def counting(shown: bool, total: int) -> Iterator[Callable[[int], object]]:
    """A bar on standard error for so many solves. It gives a function that counts some as done."""
    if not shown:
        yield int
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task("Transport", total=total))


@contextmanager
def _bar(reg: float, tol: float) -> Iterator[Callable[[Step], None]]:
    """A bar on standard error that counts the digits of `eps` and of the error still to go."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = "Transport", BarColumn(), "{task.description}", TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task, most, done = bar.add_task("", total=1.0), 1e-9, 0.0

        def report(step: Step) -> None:
            nonlocal most, done
            error = min(step.marginal_error, 1.0) if step.reg <= reg or not reg else 1.0
            left = math.log(max(error / tol, 1.0)) + 4 * math.log(max(reg and step.reg / reg, 1.0))
            most = max(most, left)
            done = max(done, 1 - left / most)
            text = f"step {step.iteration}, reg {step.reg:.2g}, error {step.marginal_error:.1e}"
            bar.update(task, completed=done, description=text)

        yield report
