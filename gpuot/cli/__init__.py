"""The `gpuot` command."""

import platform
import sys
import warnings

import typer

from gpuot import BackendError, ConvergenceWarning, __version__
from gpuot.cli import comparisons, pictures
from gpuot.cli.arguments import FAILED, NOT_CONVERGED
from gpuot.cli.info import report

app = typer.Typer(
    help="Computational optimal transport. The exit status is 3 if a solve does not converge.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(comparisons.app)
app.add_typer(pictures.app)


@app.command()
def info() -> None:
    """Show the backends and their devices, and test each on a known answer."""
    print(f"gpuot {__version__} on Python {platform.python_version()}")
    faults = 0
    for line, sound in report():
        print(line, flush=True)
        faults += not sound
    raise typer.Exit(FAILED if faults else 0)


def main() -> None:
    """Run a command. A failure is one line on standard error."""
    warnings.simplefilter("error", ConvergenceWarning)
    try:
        app(prog_name="gpuot")
    except (ValueError, MemoryError, BackendError, ImportError, ConvergenceWarning) as error:
        print("gpuot:", *(str(error) or "out of memory").split(), file=sys.stderr)
        sys.exit(NOT_CONVERGED if isinstance(error, ConvergenceWarning) else FAILED)
