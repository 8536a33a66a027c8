"""The `gpuot` command."""

import platform
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from gpuot import BackendError, __version__
from gpuot import color as colors
from gpuot.cli.images import check_destination, read_photo, write_photo
from gpuot.cli.info import report
from gpuot.solvers.driver import ConvergenceWarning

FAILED, NOT_CONVERGED = 1, 3

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """Computational optimal transport."""


@app.command(epilog="Example: gpuot color holiday.jpg sunset.jpg -o holiday-at-sunset.jpg")
def color(
    source: Annotated[Path, typer.Argument(help="The photo to recolour.", readable=False)],
    style: Annotated[
        Path, typer.Argument(help="The photo whose colours it takes.", readable=False)
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="Its suffix sets the format.")],
    reg: Annotated[float, typer.Option(help="More is smoother and duller.")] = colors.DEFAULT_REG,
    backend: Annotated[
        str | None, typer.Option(help="Where to compute.", show_default="numba")
    ] = None,
) -> None:
    """Give SOURCE the colours of STYLE."""
    photo, palette = read_photo(source, keep_levels=False), read_photo(style, keep_levels=True)
    check_destination(output, photo.mode, inputs=(source, style))
    recoloured = colors.transfer(
        photo, palette, reg=reg, backend=backend, progress=sys.stderr.isatty()
    )
    # The numbers are now the style's, so its profile says what colours they are.
    write_photo(recoloured, output, palette.info.get("icc_profile"))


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
    except (ValueError, MemoryError, BackendError, ConvergenceWarning) as error:
        print("gpuot:", *(str(error) or "out of memory").split(), file=sys.stderr)
        sys.exit(NOT_CONVERGED if isinstance(error, ConvergenceWarning) else FAILED)
