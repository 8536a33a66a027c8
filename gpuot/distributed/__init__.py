"""One solve, or many, over the ranks of an MPI job. Every rank must make the same calls.

Each rank takes a GPU where all have one, and otherwise its share of the cores. Bad input or an
exception on one rank is raised on all of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpuot.api import pairwise
from gpuot.distributed.ranks import Ranks
from gpuot.distributed.solve import ShardResult, solve_sample

__all__ = ["ShardResult", "pairwise_grid", "pairwise_sample", "solve_sample", "spread"]


def _shared_out[T, R](
    ranks: Ranks, function: Callable[[T], R], items: Sequence[T], work: float
) -> list[R]:
    from gpuot import threads

    size = ranks.comm.size
    if len(set(ranks.gather(len(items)))) > 1:
        raise ValueError("the ranks were given different shapes of work, but all need the same")
    parts = ranks.gather(threads.each(function, items[ranks.comm.rank :: size], work / size))
    return [parts[index % size][index // size] for index in range(len(items))]


def spread[T, R](function: Callable[[T], R], items: Sequence[T], *, comm: Any = None) -> list[R]:
    """`[function(item) for item in items]`, such as a batch's solves, shared among the ranks."""
    ranks = Ranks.of(comm)
    with ranks.together():
        ranks.take_hardware(None)
        return _shared_out(ranks, function, items, 0)


def _pairwise(
    solve: Callable[..., pairwise.PairwiseResult], comm: Any, *arguments: Any, **options: Any
) -> pairwise.PairwiseResult:
    ranks = Ranks.of(comm)
    with ranks.together():
        options["backend"] = ranks.take_hardware(options.get("backend"))
        token = pairwise.SHARING.set(pairwise.Sharing(partial(_shared_out, ranks), ranks.comm.size))
        try:
            return solve(*arguments, **options)
        finally:
            pairwise.SHARING.reset(token)


def pairwise_grid(*arguments: Any, comm: Any = None, **options: Any) -> pairwise.PairwiseResult:
    """`gpuot.pairwise_grid`. Every rank gives all the images, and gets the whole matrix."""
    return _pairwise(pairwise.pairwise_grid, comm, *arguments, **options)


def pairwise_sample(*arguments: Any, comm: Any = None, **options: Any) -> pairwise.PairwiseResult:
    """`gpuot.pairwise_sample`. Every rank gives all the clouds, and gets the whole matrix."""
    return _pairwise(pairwise.pairwise_sample, comm, *arguments, **options)
