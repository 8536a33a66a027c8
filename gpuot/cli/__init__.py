"""The `gpuot` command."""

import platform
import sys
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from gpuot import BackendError, __version__, barycenter_grid, solve_grid
from gpuot import color as colors
from gpuot.cli.images import check_destination, read_photo, write_photo
from gpuot.cli.info import report
from gpuot.cli.masses import Masses, common_size
from gpuot.solvers.driver import ConvergenceWarning

FAILED, NOT_CONVERGED = 1, 3
PICTURE_TOL = 1e-4  # of the mass: less than 8 bits can show
MOST_FRAMES, MOST_FRAME_PIXELS = 1000, 2**28

Output = Annotated[Path, typer.Option("--output", "-o", help="Its suffix sets the format.")]
Backend = Annotated[str | None, typer.Option(help="Where to compute.", show_default="numba")]
Invert = Annotated[bool, typer.Option("--invert", help="Move the dark, not the bright.")]
Size = Annotated[str | None, typer.Option(help="Resize all pictures first, as in 256x192.")]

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
    output: Output,
    reg: Annotated[float, typer.Option(help="More is smoother and duller.")] = colors.DEFAULT_REG,
    backend: Backend = None,
) -> None:
    """Give SOURCE the colours of STYLE."""
    photo, palette = read_photo(source, keep_levels=False), read_photo(style, keep_levels=True)
    check_destination(output, photo.mode, inputs=(source, style))
    recoloured = colors.transfer(
        photo, palette, reg=reg, backend=backend, progress=sys.stderr.isatty()
    )
    # The numbers are now the style's, so its profile says what colours they are.
    write_photo(recoloured, output, palette.info.get("icc_profile"))


@app.command(epilog="Example: gpuot barycenter star.png heart.png --weights 1,3 -o blend.png")
def barycenter(
    images: Annotated[list[Path], typer.Argument(help="Pictures of one size.", readable=False)],
    output: Output,
    weights: Annotated[str | None, typer.Option(help="One for each picture, as in 1,3.")] = None,
    reg: Annotated[float, typer.Option(help="In pixels squared. Its blur is undone.")] = 1.0,
    invert: Invert = False,
    size: Size = None,
    backend: Backend = None,
) -> None:
    """Average the shapes in IMAGES by moving their mass."""
    try:
        shares = np.array(weights.split(",") if weights is not None else [1] * len(images), float)
    except ValueError:
        raise ValueError(f"--weights must be numbers between commas, not {weights!r}") from None
    masses = Masses.read(images, common_size(images, size), inverted=invert)
    check_destination(output, masses.mode, inputs=images)
    channels = [
        barycenter_grid(
            shapes, shares, reg, tol=PICTURE_TOL, backend=backend, progress=sys.stderr.isatty()
        ).barycenter
        for shapes in masses.shapes.swapaxes(0, 1)
    ]
    write_photo(masses.picture(np.stack(channels), shares), output)


@app.command(epilog="Example: gpuot morph star.png heart.png -o star-to-heart.gif")
def morph(
    start: Annotated[Path, typer.Argument(help="The first frame.", readable=False)],
    end: Annotated[Path, typer.Argument(help="The last frame.", readable=False)],
    output: Output,
    frames: Annotated[int, typer.Option(min=2, max=MOST_FRAMES, help="With both ends.")] = 25,
    reg: Annotated[
        float | None,
        typer.Option(
            help="In pixels squared. More is smoother.", show_default="2, or more past 256 pixels"
        ),
    ] = None,
    invert: Invert = False,
    size: Size = None,
    backend: Backend = None,
) -> None:
    """Animate the mass of START moving to END."""
    width, height = common_size((start, end), size)
    if frames * width * height > MOST_FRAME_PIXELS:
        raise ValueError(
            f"{frames} frames of {width}x{height} are over the limit of {MOST_FRAME_PIXELS:,} "
            "pixels in all: lower --frames or --size"
        )
    masses = Masses.read((start, end), (width, height), inverted=invert)
    check_destination(output, masses.mode, inputs=(start, end), animated=True)
    reg = 2 * max(1, width / 256, height / 256) ** 2 if reg is None else reg
    plans = [
        solve_grid(a, b, reg=reg, tol=PICTURE_TOL, backend=backend, progress=sys.stderr.isatty())
        for a, b in masses.shapes.swapaxes(0, 1)
    ]
    first, *later = (
        masses.picture(np.stack([plan.interpolate(t) for plan in plans]), np.array([1 - t, t]))
        for t in np.linspace(0, 1, frames)
    )
    write_photo(first, output, later=later)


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
