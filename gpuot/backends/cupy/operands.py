"""Chooses the kernel for a cost, and lays the cost out for it."""

from typing import Any, NamedTuple

import numpy as np

from gpuot.backends.costs import Array, Cost, Dense, Points, Sparse
from gpuot.backends.cupy.launch import THREADS, Variant, launch
from gpuot.backends.protocol import Precision

MOST_QUADRATIC_AXES = 8
MOST_TENSOR_AXES = 128
FRAME_ROWS = 4 * THREADS
HALF_RANGE = 2.0**10  # coordinates are scaled to this, so that their low fp16 parts stay normal


class Request(NamedTuple):
    """A pass to run."""

    cost: Cost
    order: Array | None  # of the columns
    bias: Array  # in that order and in base 2
    scale: float
    precision: Precision
    channels: int
    mean_cost: bool

    def variant(self, file: str, **macros: int | str) -> Variant:
        """A source file, built for this pass."""
        real = c_type(self.precision)
        return Variant.of(
            file, REAL=real, CHANNELS=self.channels, MEAN_COST=int(self.mean_cost), **macros
        )

    def ordered(self, points: Array) -> Array:
        """(problems, columns, axes) points in the order of the bias."""
        return points if self.order is None else points.take(self.order, axis=1)


class Operand(NamedTuple):
    """A kernel and the arguments of its own, which come before those of every pass."""

    variant: Variant
    kernel: str
    rows_per_block: int
    arguments: tuple[Any, ...]
    bias: Array
    scale: Any
    magnitude: Any = 0.0  # of the terms that cancel in an exponent, besides the bias
    rounds_bias: bool = True
    splits: bool = True  # whether it can take a part of the columns
    offset: Any = 0.0  # to add to each row's log-sum


def c_type(dtype: Any) -> str:
    """The C name of a floating type."""
    return "float" if dtype == np.float32 else "double"


def operand(cupy: Any, request: Request, tensor_cores: bool) -> Operand:
    """The fastest kernel that can run a pass."""
    cost = request.cost
    if isinstance(cost, Sparse):
        return Operand(
            request.variant("sparse"),
            "sparse_rows",
            THREADS // 8,
            cost.by_row,
            request.bias,
            request.scale,
            splits=False,
        )
    if isinstance(cost, Dense):
        return _stored(cupy, cost, request)
    axes = cost.x.shape[2]
    if cost.quadratic and not request.mean_cost and axes <= MOST_QUADRATIC_AXES:
        return _quadratic(cupy, cost, request)
    plain_float32 = request.precision is np.float32 and not request.channels
    if tensor_cores and cost.quadratic and plain_float32 and axes <= MOST_TENSOR_AXES:
        return _tensor(cupy, cost, request)
    return distances(cupy, cost, request)


def _stored(cupy: Any, cost: Dense, request: Request) -> Operand:
    matrix, order = cost.matrix, request.order
    variant = request.variant("stored", STORED=c_type(matrix.dtype), ORDERED=int(order is not None))
    kernel, rows = ("down_columns", THREADS) if cost.transposed else ("along_rows", THREADS // 8)
    stride = matrix[0].size if len(matrix) > 1 else 0
    arguments = matrix, stride, cupy.empty(0, np.int64) if order is None else order
    return Operand(variant, kernel, rows, arguments, request.bias, request.scale)


def _quadratic(cupy: Any, cost: Points, request: Request) -> Operand:
    problems, (_, n, m), axes = len(request.bias), cost.shape, cost.x.shape[2]
    x, y = cupy.ascontiguousarray(cost.x), cupy.ascontiguousarray(request.ordered(cost.y))
    order = cupy.arange(n) if cost.row_groups is None else cost.row_groups.order
    frames = cupy.empty((problems, -(-n // FRAME_ROWS), 3 * axes + 1))
    variant, arguments = request.variant("quadratic", AXES=axes), (x, y, len(x) > 1, order, frames)
    blocks = problems * frames.shape[1]
    launch(cupy, variant, "choose_frames", blocks, *arguments, request.bias, request.scale, n, m)
    reach = (frames[:, :, axes : 2 * axes] * (y.max(axis=1) - y.min(axis=1))[:, None]).sum(axis=2)
    magnitude = 2 * request.scale * reach.max(axis=1)
    return Operand(
        variant,
        "quadratic",
        FRAME_ROWS,
        arguments,
        request.bias,
        request.scale,
        magnitude,
        rounds_bias=False,
    )


def distances(cupy: Any, cost: Points, request: Request) -> Operand:
    """The operand that serves any power of any distance."""
    x, y, scale, magnitude = cost.x, request.ordered(cost.y), request.scale, 0.0
    if request.precision is np.float32:
        x, y = ((side - cost.centre) / cost.diameter for side in (x, y))
        scale *= cost.diameter**cost.power
        magnitude = scale * cost.float32_sensitivity
    x, y = (side.swapaxes(1, 2).astype(request.precision, order="C") for side in (x, y))
    exponent = cost.power / cost.norm
    variant = request.variant("distance", NORM=cost.norm, ROOT={1: 1, 0.5: 2}.get(exponent, 0))
    arguments = x, y, len(x) > 1, x.shape[1], exponent
    return Operand(variant, "distances", 2 * THREADS, arguments, request.bias, scale, magnitude)


def tensor_bands(steps: int) -> int:
    """How many bands of 16 rows a warp has the registers for."""
    return 2 if steps <= 12 else 1


def _tensor(cupy: Any, cost: Points, request: Request) -> Operand:
    centre, unit = cost.centre, cost.diameter / HALF_RANGE
    x, y = (cost.x - centre) / unit, (request.ordered(cost.y) - centre) / unit
    steps, scale = -(-3 * x.shape[2] // 16), request.scale * unit**2

    def packed(points: Array, lows: int) -> Array:
        # High times high, high times low, and low times high. Low times low is below float32.
        high = points.astype(np.float16)
        parts = [
            high,
            high,
            high,
            cupy.zeros((*high.shape[:2], -3 * high.shape[2] % 16), np.float16),
        ]
        parts[lows] = (points - high).astype(np.float16)
        return cupy.ascontiguousarray(np.concatenate(parts, axis=2)).view(np.uint32)

    return Operand(
        request.variant("tensor", STEPS=steps, BANDS=tensor_bands(steps)),
        "products",
        THREADS // 2 * tensor_bands(steps),
        (packed(x, 2), packed(y, 1), len(x) > 1),
        request.bias - scale * np.square(y).sum(axis=2),
        2 * scale,
        magnitude=4 * scale * HALF_RANGE**2,  # tensor cores round toward zero
        offset=-scale * np.square(x).sum(axis=2),
    )
