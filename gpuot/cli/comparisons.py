"""The commands that compare measures: `distance`, `pairwise` and `align`."""

import json
import math
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import gpuot
from gpuot.cli import arguments as args
from gpuot.cli.files import blame, check_writable, write_table
from gpuot.cli.measures import Kind, read_array, read_measures, unstacked
from gpuot.cli.rows import Hints
from gpuot.files import replacing

MOST_INPUTS, MOST_NAMED_IN_A_PLOT = 5000, 60
MATCHED = 0.5  # the share of a row's weight that must arrive for it to get a match

app = typer.Typer()


def _number_or_name(text: str | None) -> Any:
    try:
        return text and float(text)
    except ValueError:
        return text


def _options(metric: str, reg: str | None, **others: Any) -> dict[str, Any]:
    given = {"metric": _number_or_name(metric), "reg": _number_or_name(reg) or None}
    return given | others | {"progress": sys.stderr.isatty()}


def _root(value: Any, metric: str | float) -> Any:
    power = 2.0 if metric == "sqeuclidean" else 1.0 if isinstance(metric, str) else max(metric, 1.0)
    return np.maximum(value, 0.0) ** (1 / power)


@app.command(
    epilog="Examples: gpuot distance a.png b.png\n\ngpuot distance a.csv b.csv --reg auto --json"
)
def distance(
    first: Annotated[
        Path, typer.Argument(help="An image, a .npy array or a table.", readable=False)
    ],
    second: Annotated[Path, typer.Argument(help="Another of the same kind.", readable=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    metric: args.Metric = "sqeuclidean",
    reg: args.Reg = None,
    debias: args.Debias = False,
    kind: args.As = None,
    invert: args.Invert = False,
    size: args.Size = None,
    tol: args.Tol = None,
    max_iter: args.MaxIter = None,
    backend: args.Backend = None,
    separator: args.Separator = None,
    decimal: args.Decimal = None,
    header: args.Header = None,
    columns: args.Columns = None,
    weights: args.Weights = None,
) -> None:
    """Print the Wasserstein distance between FIRST and SECOND."""
    options = _options(metric, reg, backend=backend, tol=tol, max_iter=max_iter)
    hints = Hints(separator, decimal, header, columns, weights)
    read = read_measures(
        [first, second], hints, kind, size, invert=invert, exact=not options["reg"]
    )
    with warnings.catch_warnings(action="ignore", category=gpuot.ConvergenceWarning):
        if read.grids:
            r = gpuot.solve_grid(
                read.grids[0], read.grids[1], normalize=True, debias=debias, **options
            )
        else:
            x, y = (table.points for table in read.tables)
            a, b = (None if read.tables[k].weights is None else read.weights(k) for k in (0, 1))
            r = gpuot.solve_sample(x, y, a, b, debias=debias, **options)
    length, bounds = (
        float(_root(r.value, options["metric"])),
        [each if math.isfinite(each) else None for each in r.bounds],
    )
    if as_json:
        facts = {"value": r.value, "distance": length, "converged": r.converged, "bounds": bounds}
        print(
            json.dumps(
                facts | {"method": r.method, "reg": r.reg, "normalised": True, "note": read.note}
            )
        )
    else:
        print(f"distance {length:.9g}\nvalue    {r.value:.9g}")
        print(f"bounds   {r.bounds[0]:.9g} to {r.bounds[1]:.9g}, on the value with no reg")
        print(f"method   {r.method}{f', reg {r.reg:.6g}' if r.reg else ''}\nnote     {read.note}")
    if not r.converged:
        raise gpuot.ConvergenceWarning(r.status)


@app.command(
    epilog="Example: gpuot pairwise digits/*.png -o all.csv --embedding map.csv --plot map.png"
)
def pairwise(
    inputs: Annotated[
        list[Path], typer.Argument(help="Files of one kind, or one .npy stack.", readable=False)
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The distances, as .csv or .npy.")],
    embedding: Annotated[Path | None, typer.Option(help="A .csv of points in the plane.")] = None,
    plot: Annotated[Path | None, typer.Option(help="A .png, .svg or .pdf of those points.")] = None,
    metric: args.Metric = "sqeuclidean",
    reg: args.Reg = None,
    debias: args.Debias = False,
    kind: args.As = None,
    invert: args.Invert = False,
    size: args.Size = None,
    tol: args.Tol = None,
    max_iter: args.MaxIter = None,
    backend: args.Backend = None,
    separator: args.Separator = None,
    decimal: args.Decimal = None,
    header: args.Header = None,
    columns: args.Columns = None,
    weights: args.Weights = None,
) -> None:
    """Write the distances between all INPUTS, and lay them out in the plane."""
    options = _options(metric, reg, backend=backend, tol=tol, max_iter=max_iter)
    hints = Hints(separator, decimal, header, columns, weights)
    wanted = [(output, (".csv", ".npy")), (embedding, (".csv",)), (plot, (".png", ".svg", ".pdf"))]
    for path, suffixes in wanted:
        if path is not None:
            check_writable(path, inputs, suffixes)
    if embedding is not None and embedding.resolve() == output.resolve():
        raise ValueError("--output and --embedding name the same file")
    axes = plot and gpuot.plot.new_axes()
    stacked = len(inputs) == 1 and inputs[0].suffix.lower() == ".npy"
    items: Any = read_array(inputs[0]) if stacked else inputs
    if not 2 <= (count := len(items)) <= MOST_INPUTS:
        raise ValueError(f"pairwise takes 2 to {MOST_INPUTS:,} inputs, not {count:,}")
    if stacked and (invert or size or hints != Hints()):
        raise ValueError("the options for images and tables have no meaning for a .npy stack")
    exact = not options["reg"]
    read = (
        unstacked(items, inputs[0], kind, exact)
        if stacked
        else read_measures(inputs, hints, kind, size, invert=invert, exact=exact)
    )
    if read.grids:
        r = gpuot.pairwise_grid(read.grids, normalize=True, debias=debias, **options)
    else:
        masses = list(map(read.weights, range(count)))
        r = gpuot.pairwise_sample(
            [table.points for table in read.tables], weights=masses, debias=debias, **options
        )

    distances, names = (
        _root(r.value, options["metric"]),
        list(map(str, range(count) if stacked else inputs)),
    )
    if output.suffix.lower() == ".npy":
        with blame("write", output), replacing(output) as file:
            np.save(file, distances)
    else:
        write_table(
            output,
            [
                ["", *names],
                *([name, *row.tolist()] for name, row in zip(names, distances, strict=True)),
            ],
        )
    points = gpuot.graph.scaling(distances) if embedding or plot else distances
    if embedding:
        write_table(
            embedding,
            [
                ["name", "x", "y"],
                *([name, *row] for name, row in zip(names, points.tolist(), strict=True)),
            ],
        )
    if plot and axes:
        shown = [Path(name).stem for name in names] if count <= MOST_NAMED_IN_A_PLOT else None
        figure: Any = gpuot.plot.embedding(points, shown, axes).figure
        with blame("write", plot), replacing(plot) as file:
            figure.savefig(file, format=plot.suffix[1:].lower())
    print(f"{count} x {count} distances are in {output}: {read.note}")


@app.command(
    epilog="Example: gpuot align day0.csv day1.csv -o labelled.csv --label type --mass 0.9"
)
def align(
    source: Annotated[Path, typer.Argument(help="A table of points, with labels.", readable=False)],
    target: Annotated[Path, typer.Argument(help="The table to carry them to.", readable=False)],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .csv with a row for each target.")
    ],
    label: Annotated[str | None, typer.Option(help="The source's column of labels.")] = None,
    unbalanced: Annotated[float | None, typer.Option(help="The KL penalty, in cost units.")] = None,
    mass: Annotated[float | None, typer.Option(help="Match only this share of the rows.")] = None,
    metric: args.Metric = "sqeuclidean",
    reg: args.Reg = None,
    tol: args.Tol = None,
    max_iter: args.MaxIter = None,
    backend: args.Backend = None,
    separator: args.Separator = None,
    decimal: args.Decimal = None,
    header: args.Header = None,
    columns: args.Columns = None,
    weights: args.Weights = None,
) -> None:
    """Match each row of TARGET to a row of SOURCE, and carry the labels across."""
    options = _options(metric, reg, backend=backend, tol=tol, max_iter=max_iter)
    hints = Hints(separator, decimal, header, columns, weights, label)
    check_writable(output, [source, target], (".csv",))
    read = read_measures(
        [source, target], hints, Kind.points, None, invert=False, exact=not options["reg"]
    )
    (known, new), b = read.tables, read.weights(1)
    if label is not None and known.labels is None:
        raise ValueError(f"{source} has no column {label!r}")
    r = gpuot.solve_sample(
        known.points, new.points, read.weights(0), b, unbalanced=unbalanced, mass=mass, **options
    )
    shares = np.divide(r.marginal_b, b, out=np.ones_like(b), where=b > 0)
    # With a soft marginal every row loses some mass, so a row is judged beside the usual one.
    matched = shares >= MATCHED * (np.median(shares) if unbalanced else 1.0)
    names, own = (table.ids or range(1, len(table.points) + 1) for table in (known, new))
    found: dict[str, Any] = {"match": [names[row] for row in r.push(np.arange(len(names)))]}
    if known.labels is not None:
        found["label"] = r.push(np.array(known.labels, object)).tolist()
    rows = (
        [
            name,
            *(column[k] if matched[k] else None for column in found.values()),
            float(f"{shares[k]:.4g}"),
        ]
        for k, name in enumerate(own)
    )
    write_table(output, [["row", *found, "share"], *rows])
    print(f"{matched.sum()} of {len(b)} rows are matched in {output}: {read.note}")
