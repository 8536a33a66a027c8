"""Pictures of a result, drawn with Matplotlib. Each function returns the axes that it drew on."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuot.api.diagnosis import Diagnosed
from gpuot.api.inputs import as_array, count
from gpuot.api.placement import on_host
from gpuot.api.result import Result
from gpuot.backends.costs import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_BINS = 200  # on each side of a plan's picture
ARROWS_PER_SIDE, MOST_ARROWS = 24, 400
ACCENT = "#e4572e"


def new_axes(columns: int = 1, **options: Any) -> Any:
    """Of a new figure: one, or a row of several."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("gpuot.plot needs Matplotlib: pip install matplotlib") from error
    return pyplot.subplots(1, columns, layout="constrained", **options)[1]


def _host(array: Any) -> Array:
    return on_host(as_array(array, "result"))


def _masses(result: Result) -> tuple[Array, Array]:
    if np.ndim(_host(result.value)):
        raise ValueError("a picture shows one problem, but this result holds a batch")
    return _host(result.marginal_a), _host(result.marginal_b)


def _show(ax: "Axes", image: Array, spacing: tuple[float, ...], top: float) -> None:
    """A histogram, an image, or a volume summed along its first axis."""
    if image.ndim == 1:
        ax.fill_between(spacing[0] * np.arange(len(image)), image, step="mid", color="0.3", lw=0)
        ax.set_ylim(0, 1.05 * top)
        return
    height, width = np.multiply(image.shape, spacing[-2:])
    left, above = -spacing[-1] / 2, -spacing[-2] / 2
    ax.imshow(image, "gray_r", vmin=0, vmax=top, extent=(left, left + width, above + height, above))


def _flattened(image: Array) -> Array:
    return image.sum(axis=0) if image.ndim == 3 else image


def plan(result: Result, ax: "Axes | None" = None) -> "Axes":
    """The plan as a heat map. A large one is added up in bins, and is never formed."""
    n, m = (side.size for side in _masses(result))
    rows, columns = (np.arange(size) * min(size, MOST_BINS) // size for size in (n, m))
    binned = np.zeros((rows[-1] + 1, columns[-1] + 1))
    for bins in np.array_split(np.arange(binned.shape[1]), 1 + m * MOST_BINS // 2**24):
        part = np.zeros((len(binned), len(bins)))
        np.add.at(part, rows, _host(result.apply(columns[:, None] == bins)))
        binned[:, bins] = part
    ax = ax or new_axes()
    shown = ax.imshow(binned, "Blues", vmin=0, aspect="auto", extent=(-0.5, m - 0.5, n - 0.5, -0.5))
    ax.figure.colorbar(shown, ax=ax, label="mass")
    ax.set(xlabel="target", ylabel="source")
    return ax


def displacement(result: Result, ax: "Axes | None" = None) -> "Axes":
    """Arrows, to scale, from sources in the plane to where the map takes them."""
    masses, spacing = _masses(result)[0], result.spacing
    moves = _host(result.map())
    if moves.ndim < 2 or moves.shape[-1] != 2:
        raise ValueError("displacement draws in the plane: it needs points or a grid with 2 axes")
    ax = ax or new_axes()
    if spacing is None:
        starts = _host(result.interpolate(0))
        if result.reg is None:  # an arrow for each entry of the plan
            moves, masses = _host(result.interpolate(1)), result.sparse_plan.data
        ax.scatter(starts[:, 0], starts[:, 1], s=6, color="0.3", label="source")
        ax.scatter(moves[:, 0], moves[:, 1], s=6, color="C0", label="mapped")
        ax.legend()
        chosen = np.flatnonzero(masses)[:: 1 + len(masses) // MOST_ARROWS]
        starts, moves = starts[chosen], (moves - starts)[chosen]
    else:
        _show(ax, masses, spacing, 1.5 * masses.max())
        stride = 1 + max(masses.shape) // ARROWS_PER_SIDE
        cells = np.argwhere(masses > 0.01 * masses.mean())
        # One arrow for each block of cells that holds mass, from the middle one of those.
        _, block, sizes = np.unique(
            cells // stride, axis=0, return_inverse=True, return_counts=True
        )
        cells = cells[np.argsort(block, kind="stable")[sizes.cumsum() - 1 - sizes // 2]]
        starts, moves = (cells * spacing)[:, ::-1], moves[tuple(cells.T)][:, ::-1]
    ax.quiver(
        *starts.T, *moves.T, angles="xy", scale_units="xy", scale=1, color=ACCENT, width=0.003
    )
    ax.set_aspect("equal")
    return ax


def flow(result: Result, ax: "Axes | None" = None) -> "Axes":
    """The flow of a W1 solve on an image: its size in grey, and its streamlines."""
    spacing = result.spacing
    if spacing is None or len(spacing) != 2 or (field := _host(result.flow)).ndim != 3:
        raise ValueError("flow draws in the plane: it needs one problem on a grid with 2 axes")
    ax, sizes = ax or new_axes(), np.linalg.norm(field, axis=2)
    _show(ax, sizes, spacing, 1.5 * sizes.max())
    y, x = (step * np.arange(n) for step, n in zip(spacing, sizes.shape, strict=True))
    down, across = (np.ma.masked_where(sizes < 0.03 * sizes.max(), field[..., k]) for k in (0, 1))
    ax.streamplot(x, y, across, down, color=ACCENT, linewidth=0.8, density=1.2)
    return ax


def interpolation(result: Result, frames: int = 7) -> "list[Axes]":
    """A strip of `interpolate(t)` from 0 to 1, on one scale. Points show their first two axes."""
    masses, times = _masses(result)[0], np.linspace(0, 1, count(frames, "frames", 2))
    if result.reg is None and result.spacing is None:
        masses = result.sparse_plan.data
    shown = [_host(result.interpolate(t)) for t in times]
    axes = new_axes(len(times), figsize=(1.7 * len(times), 2), sharex=True, sharey=True)
    for ax, t, frame in zip(axes, times, shown, strict=True):
        if result.spacing is not None:
            top = max(_flattened(end).max() for end in (shown[0], shown[-1]))
            _show(ax, _flattened(frame), result.spacing, top)
        elif frame.size == len(frame):
            ax.hist(frame.ravel(), 40, weights=masses, color="0.3")
        else:
            ax.scatter(frame[:, 0], frame[:, 1], s=4 * masses / masses.mean(), color="0.3", lw=0)
            ax.set_aspect("equal")
        ax.set(title=f"t = {t:.2g}", xticks=[], yticks=[])
    return list(axes)


def embedding(points: Array, names: list[str] | None = None, ax: "Axes | None" = None) -> "Axes":
    """Points in the plane, such as those of `gpuot.graph.scaling`."""
    ax = ax or new_axes()
    ax.scatter(points[:, 0], points[:, 1], s=10, color=ACCENT)
    for name, (x, y) in zip(names or [], points[:, :2], strict=False):
        ax.annotate(name, (x, y), (3, 3), textcoords="offset points", size=8, parse_math=False)
    ax.set_aspect("equal", "datalim")
    return ax


def convergence(result: Diagnosed, ax: "Axes | None" = None) -> "Axes":
    """The marginal error of each iteration, with a line for each `reg` of the annealing."""
    ax = ax or new_axes()
    for reg in dict.fromkeys(step.reg for step in result.history):
        steps = [
            (step.iteration, step.marginal_error) for step in result.history if step.reg == reg
        ]
        ax.semilogy(*zip(*steps, strict=True), ".-", label=f"reg {reg:.3g}")
    ax.axhline(result.tol, color="0.5", linestyle="--", label="tol")
    ax.set(xlabel="iteration", ylabel="marginal error")
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax
