"""The row reduction over a sparse cost."""

import math

import numpy as np

from gpuot import threads
from gpuot.backends.costs import Array, Compressed
from gpuot.backends.numba.simd import aligned, exp2, lanes, load, padded, store
from gpuot.jit import kernel

ROWS_AT_ONCE = 128
PAIRS_PER_ENTRY = 8  # what a gathered entry costs, in dense pairs


def reduce_sparse(
    cost: Compressed, bias: Array, scale: float, values: Array, by_entry: bool
) -> tuple[Array, Array]:
    """Base-2 log-sums of `bias - scale * cost`, and averages of values by column or by entry."""
    problems, n = len(bias), len(cost.starts) - 1
    log_sums, averages = np.empty((problems, n)), np.zeros((problems, n, values.shape[2]))
    runs = np.append(np.arange(0, n, ROWS_AT_ONCE), n)
    longest = padded(int(np.diff(cost.starts[runs]).max()), np.float64)
    values = np.array(values, np.float64, order="C")

    def task(start: int, stop: int) -> None:
        terms = aligned((longest,), np.float64)
        _reduce(start, stop, terms, cost, runs, bias, scale, values, by_entry, log_sums, averages)

    threads.run(task, problems * (len(runs) - 1), problems * len(cost.values) * PAIRS_PER_ENTRY)
    return log_sums, averages


@kernel
def _reduce(
    start: int,
    stop: int,
    terms: Array,
    cost: Compressed,
    runs: Array,
    bias: Array,
    scale: float,
    values: Array,
    by_entry: bool,
    log_sums: Array,
    averages: Array,
) -> None:
    # Rows are short, so a run of them is exponentiated together to fill the vectors.
    for unit in range(start, stop):
        problem, run = divmod(unit, len(runs) - 1)
        channels = values[problem if len(values) > 1 else 0]
        base = cost.starts[runs[run]]
        for row in range(runs[run], runs[run + 1]):
            top = -math.inf
            for entry in range(cost.starts[row], cost.starts[row + 1]):
                exponent = bias[problem, cost.columns[entry]] - scale * cost.values[entry]
                terms[entry - base] = exponent
                top = max(top, exponent)
            for entry in range(cost.starts[row], cost.starts[row + 1]):
                terms[entry - base] -= top
            log_sums[problem, row] = top
        for at in range(0, cost.starts[runs[run + 1]] - base, lanes(terms)):
            store(terms, at, exp2(load(terms, at, terms), -60.0))
        for row in range(runs[run], runs[run + 1]):
            row_sum = 0.0
            for entry in range(cost.starts[row], cost.starts[row + 1]):
                row_sum += terms[entry - base]
            log_sums[problem, row] += math.log2(row_sum)
            for channel in range(channels.shape[1] if row_sum > 0 else 0):
                product = 0.0
                for entry in range(cost.starts[row], cost.starts[row + 1]):
                    source = entry if by_entry else cost.columns[entry]
                    product += terms[entry - base] * channels[source, channel]
                averages[problem, row, channel] = product / row_sum
