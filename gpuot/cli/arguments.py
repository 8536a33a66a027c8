"""The arguments that several commands share, and the exit statuses."""

from pathlib import Path
from typing import Annotated

import typer

from gpuot.cli.measures import Kind

FAILED, NOT_CONVERGED = 1, 3
TABLES = "Reading tables"

Output = Annotated[Path, typer.Option("--output", "-o", help="Its suffix sets the format.")]
Backend = Annotated[str | None, typer.Option(help="Where to compute.", show_default="numba")]
Invert = Annotated[bool, typer.Option("--invert", help="Move the dark, not the bright.")]
Size = Annotated[str | None, typer.Option(help="Resize all pictures first, as in 256x192.")]
Reg = Annotated[
    str | None, typer.Option(help="The entropy's weight, or auto.", show_default="exact")
]
Metric = Annotated[str, typer.Option(help="sqeuclidean, euclidean, cityblock, cosine, or a power.")]
Debias = Annotated[bool, typer.Option("--debias", help="With --reg, the Sinkhorn divergence.")]
Tol = Annotated[float | None, typer.Option(help="The error to reach.", show_default="1e-6")]
MaxIter = Annotated[int | None, typer.Option(min=1, help="The most iterations to take.")]
As = Annotated[Kind | None, typer.Option("--as", help="What .npy arrays hold, if that is unclear.")]
Separator = Annotated[str | None, typer.Option(help="Between the cells.", rich_help_panel=TABLES)]
Decimal = Annotated[str | None, typer.Option(help="The decimal mark.", rich_help_panel=TABLES)]
Header = Annotated[
    bool | None, typer.Option(help="Whether the first row is names.", rich_help_panel=TABLES)
]
Columns = Annotated[
    str | None, typer.Option(help="The coordinates, as in x,y or 2,3.", rich_help_panel=TABLES)
]
Weights = Annotated[str | None, typer.Option(help="The column of weights.", rich_help_panel=TABLES)]
