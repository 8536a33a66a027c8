"""The commands that make pictures: `color`, `barycenter` and `morph`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gpuot import Options, barycenter_grid, solve_dynamic, solve_grid
from gpuot import color as colors
from gpuot.backends.costs import Array
from gpuot.cli.arguments import Backend, Invert, Output, Size
from gpuot.cli.images import check_destination, read_levels, read_photo, write_photo
from gpuot.cli.masses import Masses, common_size

PICTURE_TOL = 1e-4  # of the mass: less than 8 bits can show
FLUID_TOL = 3e-3
MOST_FRAMES, MOST_FRAME_PIXELS, MOST_FLUID_PIXELS = 1000, 2**28, 2**24

app = typer.Typer()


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
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Move it as a fluid, with no blur.")
    ] = False,
    obstacles: Annotated[
        Path | None,
        typer.Option(
            help="A picture of walls to flow round. It implies --dynamic.", readable=False
        ),
    ] = None,
    invert: Invert = False,
    size: Size = None,
    backend: Backend = None,
) -> None:
    """Animate the mass of START moving to END."""
    inputs, dynamic = (
        [start, end, *([obstacles] if obstacles else [])],
        dynamic or obstacles is not None,
    )
    most = MOST_FLUID_PIXELS if dynamic else MOST_FRAME_PIXELS
    if dynamic and reg is not None:
        raise ValueError("--reg cannot be combined with --dynamic or --obstacles")
    width, height = common_size(inputs, size)
    if frames * width * height > most:
        raise ValueError(
            f"{frames} frames of {width}x{height} are over the limit of {most:,} "
            "pixels in all: lower --frames or --size"
        )
    masses = Masses.read((start, end), (width, height), inverted=invert)
    check_destination(output, masses.mode, inputs=inputs, animated=True)
    options: Options = {"backend": backend, "progress": sys.stderr.isatty()}
    channels, times = masses.shapes.swapaxes(0, 1), np.linspace(0, 1, frames)
    if dynamic:
        walls = (
            obstacles
            and read_levels(obstacles, (width, height), inverted=invert).mean(axis=0) > 0.5
        )
        options["tol"] = FLUID_TOL
        paths = [_round_walls(a, b, walls, frames, options) for a, b in channels]
    else:
        reg = 2 * max(1, width / 256, height / 256) ** 2 if reg is None else reg
        options["tol"] = PICTURE_TOL
        paths = [solve_grid(a, b, reg=reg, **options).interpolate for a, b in channels]
    first, *later = (
        masses.picture(np.stack([path(t) for path in paths]), np.array([1 - t, t])) for t in times
    )
    write_photo(first, output, later=later)


def _round_walls(
    a: Array, b: Array, walls: Any, frames: int, options: Options
) -> Callable[[float], Array]:
    """What the walls cover of a picture is left out."""
    if walls is not None:
        if not (a[~walls].any() and b[~walls].any()):
            raise ValueError(
                "the obstacles cover all the mass of a picture: they are its bright part, or with "
                "--invert its dark"
            )
        a, b = a * ~walls, b * ~walls
    return solve_dynamic(
        a, b, steps=max(frames - 1, 2), obstacles=walls, normalize=True, **options
    ).interpolate
