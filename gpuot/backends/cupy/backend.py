"""The passes over a cost are CUDA kernels. The rest is the reference's code, on device arrays."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpuot.backends import load_backend
from gpuot.backends.costs import Array, Cost, Groups, Points, Sparse
from gpuot.backends.cupy import operands
from gpuot.backends.cupy.launch import THREADS, Variant, launch
from gpuot.backends.cupy.operands import Operand, Request
from gpuot.backends.lines import Line
from gpuot.backends.numpy.backend import ArrayShares, NumpyBackend
from gpuot.backends.protocol import Precision, Rule, Sweep, folded
from gpuot.backends.staggered import NEWTON_STEPS, Staggered

CHANNELS = 4  # averaged in one pass
BLOCKS_PER_PROCESSOR = 24  # several waves, so that the last one's idle processors matter little
SHORTEST_SPLIT = 256


class Pass(NamedTuple):
    """The result of a pass over a cost."""

    softmin: Array
    averages: Array
    shares: Array  # of each split in each row
    magnitude: Array  # of the terms that cancel in each row's exponents


class CupyBackend(NumpyBackend):
    """See `gpuot.backends.protocol.Backend` for what each method means."""

    name = "cupy"
    on_device = True
    steps_per_read = 4
    block_entries = 2**24

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy

    @property
    def tensor_cores(self) -> bool:
        """Only on request, since that kernel has not yet been checked on a real GPU."""
        wanted = os.environ.get("GPUOT_TENSOR_CORES") == "1"
        return wanted and int(self.cupy.cuda.Device().compute_capability) >= 80

    @property
    def cached_from_axes(self) -> int:
        return operands.MOST_TENSOR_AXES + 1 if self.tensor_cores else super().cached_from_axes

    @property
    def fft(self) -> Any:
        import cupyx.scipy.fft

        return cupyx.scipy.fft

    def __reduce__(self) -> tuple[Any, ...]:
        return load_backend, (self.name,)  # a module cannot be pickled

    def describe(self) -> str:
        runtime = self.cupy.cuda.runtime
        card = runtime.getDeviceProperties(runtime.getDevice())
        memory = f"{self.free_bytes() / 2**30:.1f} of {card['totalGlobalMem'] / 2**30:.1f} GiB free"
        return f"CuPy {self.cupy.__version__} on {card['name'].decode()}, {memory}"

    def asarray(self, array: Array) -> Array:
        return self.cupy.asarray(array)

    def to_host(self, array: Array) -> Array:
        return self.cupy.asnumpy(array)

    def free_bytes(self) -> int:
        pooled = self.cupy.get_default_memory_pool().free_bytes()
        return int(self.cupy.cuda.runtime.memGetInfo()[0] + pooled)

    def cache_bytes(self) -> int:
        return min(int(self.cupy.cuda.runtime.memGetInfo()[1]) // 4, self.free_bytes() // 2)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        except self.cupy.cuda.memory.OutOfMemoryError as error:
            raise MemoryError(
                f"the GPU has too little memory ({error}). Free some, split the batch, pass points "
                "to solve_sample in place of a matrix, or use backend='numba'"
            ) from error

    def softmin(self, cost: Cost, h: Array, eps: float, precision: Precision = np.float64) -> Array:
        return self._pass(cost, h, eps, precision).softmin

    def average(
        self, cost: Cost, h: Array, values: Array, eps: float, precision: Precision = np.float64
    ) -> tuple[Array, Array]:
        count = values.shape[2]
        if not count:
            softmin = self.softmin(cost, h, eps, precision)
            return softmin, self.cupy.empty((*softmin.shape, 0))
        padding = self.cupy.zeros((*values.shape[:2], -count % CHANNELS))
        values = np.concatenate([values, padding], axis=2)
        parts = (values[:, :, first : first + CHANNELS] for first in range(0, count, CHANNELS))
        softmins, averages = zip(
            *(self._pass(cost, h, eps, precision, part)[:2] for part in parts), strict=True
        )
        return softmins[0], np.concatenate(averages, axis=2)[:, :, :count]

    def mean_cost(self, cost: Cost, h: Array, eps: float) -> tuple[Array, Array]:
        done = self._pass(cost, h, eps, np.float64, mean_cost=True)
        return done.softmin, done.averages[:, :, 0]

    def sweep(
        self, cost: Cost, h: Array, bias: Array, rule: Rule, eps: float, precision: Precision
    ) -> Sweep:
        groups = None if isinstance(cost, Sparse) else cost.row_groups
        rows = self._pass(cost, h, eps, precision)
        # With the groups as its splits, the column pass gives the shares for nothing.
        columns = self._pass(
            cost.T, folded(bias, rule, rows.softmin), eps, precision, splits=groups
        )
        size = rows.magnitude + columns.magnitude
        shares = ArrayShares(columns.shares) if groups else None
        return Sweep(
            rows.softmin, columns.softmin, float(np.finfo(precision).epsneg) * (size + 32), shares
        )

    def convolve(self, line: Line, h: Array) -> Array:
        cupy, (n, lines) = self.cupy, h.shape
        h, variant = cupy.ascontiguousarray(h), Variant.of("lines", OUTPUTS=line.factors.shape[1])
        run_tops, out = cupy.empty((-(-n // line.run), lines)), cupy.empty((lines, n))
        launch(
            cupy,
            variant,
            "top_of_runs",
            -(-run_tops.size // THREADS),
            h,
            run_tops,
            line.run,
            n,
            lines,
        )
        blocks = -(-(-(-n // line.block) * lines) // THREADS)
        launch(cupy, variant, "convolve", blocks, h, run_tops, *line, out, n, lines)
        return out

    def relax(self, state: Staggered, potential: Array, step: float) -> None:
        self._staggered("relax", state, potential.shape, potential, step)

    def diverge(self, state: Staggered) -> Array:
        total = self.cupy.empty((int(state.rate) or 1, state.caps.size), state.caps.dtype)
        self._staggered("diverge", state, total.shape, total)
        return total

    def _staggered(
        self, kernel: str, state: Staggered, shape: tuple[int, ...], *arguments: Any
    ) -> None:
        variant = Variant.of(
            "staggered", REAL=operands.c_type(state.caps.dtype), NEWTON_STEPS=NEWTON_STEPS
        )
        blocks = -(-state.pressure.size // THREADS)
        launch(self.cupy, variant, kernel, blocks, *state, *arguments, len(state.copies), *shape)

    def tabulate(self, cost: Points, precision: Precision) -> Array:
        flipped, (problems, n, m) = cost.T, cost.shape
        table = self.cupy.empty(cost.shape, precision)
        chosen = operands.distances(
            self.cupy, flipped, Request(flipped, None, table, 1.0, precision, 0, False)
        )
        starts, blocks = self._splits(chosen, problems, m, n)
        arguments = *chosen.arguments, chosen.scale, starts, table, m, n, len(starts) - 1
        launch(self.cupy, chosen.variant, "tabulate", blocks * (len(starts) - 1), *arguments)
        return table

    def _splits(self, chosen: Operand, problems: int, n: int, m: int) -> tuple[Array, int]:
        """Where to cut the columns so that the card is full, and the blocks in each split."""
        blocks = problems * -(-n // chosen.rows_per_block)
        processors = _processors(self.cupy, self.cupy.cuda.runtime.getDevice())
        count = min(-(-processors * BLOCKS_PER_PROCESSOR // blocks), -(-m // SHORTEST_SPLIT))
        length = -(-m // ((count if chosen.splits else 1) * THREADS)) * THREADS
        return np.minimum(self.cupy.arange(0, m + length, length), m), blocks

    def _pass(
        self,
        cost: Cost,
        h: Array,
        eps: float,
        precision: Precision,
        values: Array | None = None,
        *,
        mean_cost: bool = False,
        splits: Groups | None = None,
    ) -> Pass:
        precision = np.float64 if isinstance(cost, Sparse) else precision
        neighbours = splits or (cost.column_groups if isinstance(cost, Points) else None)
        order = neighbours.order if neighbours else None
        if order is not None:
            h = h.take(order, axis=1)
            values = None if values is None else values.take(order, axis=1)
        scale = math.log2(math.e) / eps
        shift: Array = 0.0
        if precision is np.float32:  # it needs the bias near zero
            shift = np.maximum(h.max(axis=1, keepdims=True), -1e300)
        bias = self.cupy.ascontiguousarray((h - shift) * scale)
        channels = int(mean_cost) if values is None else CHANNELS
        request = Request(cost, order, bias, scale, precision, channels, mean_cost)
        chosen = operands.operand(self.cupy, request, self.tensor_cores)
        totals, averages, shares = self._run(chosen, request, values, splits)

        magnitude = self.cupy.zeros(len(h)) + chosen.magnitude
        if precision is np.float32 and chosen.rounds_bias:
            # A row that is lost may only be very far: its infinite magnitude calls for float64.
            magnitude += np.abs(totals).max(axis=1)
            magnitude -= np.where(bias > -np.inf, bias, 0.0).min(axis=1)
        return Pass((totals + chosen.offset) / -scale - shift, averages, shares, magnitude)

    def _run(
        self, chosen: Operand, request: Request, values: Array | None, splits: Groups | None
    ) -> tuple[Array, Array, Array]:
        """Launch a pass and merge its splits: log-sums, averages, and the splits' shares."""
        cupy, channels = self.cupy, request.channels
        problems, (_, n, m) = len(request.bias), request.cost.shape
        starts, blocks = self._splits(chosen, problems, n, m)
        starts = starts if splits is None else splits.starts
        count = len(starts) - 1
        values = cupy.empty((1, m, 0)) if values is None else cupy.ascontiguousarray(values)
        stride = m * channels if len(values) > 1 else 0

        inputs = cupy.ascontiguousarray(chosen.bias), chosen.scale, starts, values, stride
        parts = cupy.empty((problems, count, n)), cupy.empty((problems, count, n, channels))
        arguments = *chosen.arguments, *inputs, *parts, n, m, count
        launch(cupy, chosen.variant, chosen.kernel, blocks * count, *arguments)

        merged = cupy.empty((problems, n)), cupy.empty((problems, n, channels))
        merge, rows = Variant.of("merge", CHANNELS=channels), problems * n
        launch(cupy, merge, "merge", -(-rows // THREADS), *parts, *merged, rows, n, count)
        return *merged, parts[0]


@functools.cache
def _processors(cupy: Any, device: int) -> int:
    return int(cupy.cuda.Device(device).attributes["MultiProcessorCount"])
