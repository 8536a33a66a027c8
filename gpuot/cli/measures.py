"""Files as measures: images, `.npy` arrays and tables, all of one kind."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from gpuot.backends.costs import Array
from gpuot.cli.files import blame
from gpuot.cli.images import read_levels
from gpuot.cli.masses import common_size
from gpuot.cli.rows import Hints
from gpuot.cli.tables import Table, key, read_table

# With no reg, and with it.
MOST_CELLS, MOST_POINTS = (2**18, 2**22), (200_000, 2_000_000)
MOST_ENTRIES = 2**27
LUMA = np.array([0.299, 0.587, 0.114])


class Kind(StrEnum):
    """What a `.npy` array holds."""

    points = "points"
    grid = "grid"


class Measures(NamedTuple):
    """Either arrays of mass on one grid, or tables."""

    grids: list[Array]
    tables: list[Table]

    @property
    def note(self) -> str:
        """How the files were read."""
        if self.grids:
            return "each image was normalised to mass 1, and lengths are in pixels"
        names, axes = self.tables[0].names, self.tables[0].points.shape[1]
        shown = f"columns {', '.join(names)}" if names and axes <= 12 else f"{axes} coordinates"
        return f"points with {shown}; each table was given mass 1"

    def weights(self, index: int) -> Array:
        """Of one table's points."""
        points, _, given, *_ = self.tables[index]
        return np.full(len(points), 1 / len(points)) if given is None else given / given.sum()


def read_measures(
    paths: Sequence[Path],
    hints: Hints,
    kind: Kind | None,
    size: str | None,
    *,
    invert: bool,
    exact: bool,
) -> Measures:
    """The suffixes say what each file is."""
    images = [
        Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN for path in paths
    ]
    if any(images):
        if not all(images) or kind is Kind.points or hints != Hints():
            raise ValueError(
                "images can be compared only with images, and take no option for tables"
            )
        return Measures(_images(paths, size, invert, exact), [])
    if size is not None or invert:
        raise ValueError("--size and --invert are for images")
    loaded = [_load(path, hints, exact) for path in paths]
    arrays = [each for each in loaded if not isinstance(each, Table)]
    if len(arrays) == len(loaded) and hints != Hints():
        raise ValueError("the options for tables have no meaning for .npy arrays")
    if len(arrays) == len(loaded) and (kind or _kind(arrays)) is Kind.grid:
        _check_cells(max(each.size for each in arrays), exact)
        return Measures([np.array(each) for each in arrays], [])
    if kind is Kind.grid:
        raise ValueError("--as grid is for .npy arrays")
    tables = [
        each if isinstance(each, Table) else _points(each, path)
        for each, path in zip(loaded, paths, strict=True)
    ]
    for table, path in zip(tables, paths, strict=True):
        with blame("read", path):
            _check_points(len(table.points), exact)
        if table.weights is not None and (table.weights.min() < 0 or not table.weights.any()):
            raise ValueError(f"{path} has a negative weight, or no mass at all")
    return Measures([], _matched(tables, paths))


def unstacked(stack: Array, path: Path, kind: Kind | None, exact: bool) -> Measures:
    """One measure for each entry along the first axis."""
    if kind is None and stack.ndim == 3 and (stack.shape[2] <= 3 or stack.min() < 0):
        kind = Kind.points
    if kind is None and stack.ndim < 3:
        raise ValueError(
            f"the rows of {path} could be points or histograms: set --as points or --as grid"
        )
    if kind is Kind.points:
        return Measures(
            [], [Table(np.array(each).reshape(*each.shape[:1], -1), None) for each in stack]
        )
    _check_cells(stack[0].size, exact)
    return Measures(list(np.array(stack)), [])


def _check_points(points: int, exact: bool) -> None:
    if points > (most := MOST_POINTS[not exact]):
        raise ValueError(f"it is over the limit of {most:,} points" + ": set --reg" * exact)


def _check_cells(cells: int, exact: bool) -> None:
    """Refuse a grid that would take too long."""
    if cells > MOST_CELLS[not exact]:
        remedy = "set --reg, or shrink" if exact else "shrink"
        raise ValueError(
            f"{cells:,} cells are over the limit of {MOST_CELLS[not exact]:,}: {remedy} images "
            "with --size"
        )


def _images(paths: Sequence[Path], size: str | None, invert: bool, exact: bool) -> list[Array]:
    width, height = common_size(paths, size, MOST_ENTRIES)
    _check_cells(width * height, exact)
    grids = []
    for path in paths:
        levels = read_levels(path, (width, height), inverted=invert)
        grids.append(levels[0] if len(levels) == 1 else np.tensordot(LUMA, levels, 1))
        if not grids[-1].any():
            raise ValueError(f"{path} has no mass: it is all {'white' if invert else 'black'}")
    return grids


def read_array(path: Path) -> Array:
    """Mapped, so that one that is too large is refused before it is read."""
    with blame("read", path):
        array = np.lib.format.open_memmap(path, "r")
        if array.size > MOST_ENTRIES or not array.size or not array.ndim:
            raise ValueError(
                f"it has shape {array.shape}, but it needs 1 to {MOST_ENTRIES:,} entries"
            )
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError("it must hold real numbers, with no NaN or inf")
        return array


def _load(path: Path, hints: Hints, exact: bool) -> Array | Table:
    if path.suffix.lower() == ".npy":
        return read_array(path)
    with blame("read", path):
        return read_table(path, hints, lambda points: _check_points(points, exact))


def _kind(arrays: list[Array]) -> Kind:
    shape = arrays[0].shape
    if len(shape) > 2:
        return Kind.grid
    if any(each.shape != shape or each.min() < 0 for each in arrays) or shape[1:] in (
        (1,),
        (2,),
        (3,),
    ):
        return Kind.points
    if shape[1:] == shape[:1]:
        return Kind.grid
    raise ValueError(
        f"arrays of shape {shape} could be points or masses on a grid: set --as points or --as grid"
    )


def _points(array: Array, path: Path) -> Table:
    if array.ndim > 2:
        raise ValueError(f"{path} has shape {array.shape}, but points need (n,) or (n, d)")
    return Table(np.array(array).reshape(len(array), -1), None)


def _matched(tables: list[Table], paths: Sequence[Path]) -> list[Table]:
    """With their columns in one order: by name among those that have names."""
    named = [(table.names, path) for table, path in zip(tables, paths, strict=True) if table.names]
    matched = []
    for table, path in zip(tables, paths, strict=True):
        if table.names:
            (names, first), own = named[0], [key(name) for name in table.names]
            wanted = [key(name) for name in names]
            if own != wanted:
                if sorted(own) != sorted(wanted) or len(set(own)) < len(own):
                    raise ValueError(
                        f"{first} has the columns {', '.join(names)} and {path} has "
                        f"{', '.join(table.names)}: give them the same names, or choose shared "
                        "ones with --columns"
                    )
                table = table._replace(
                    points=table.points[:, [own.index(name) for name in wanted]], names=names
                )
        if table.points.shape[1] != tables[0].points.shape[1]:
            raise ValueError(
                f"{paths[0]} has {tables[0].points.shape[1]} coordinates and {path} has "
                f"{table.points.shape[1]}: choose as many of each with --columns"
            )
        matched.append(table)
    return matched
