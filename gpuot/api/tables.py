"""Turns a plan into what can be large: an array, a sparse matrix, a vote among many labels."""

from typing import Any

import numpy as np

from gpuot.api.memory import require
from gpuot.backends.costs import Array
from gpuot.solvers.answer import Coupling
from gpuot.solvers.entropic.plan import Plan
from gpuot.solvers.exact.plan import SparsePlan

SPARSE_FLOOR = 1e-12
SPARSE_ENTRY_BYTES = 48  # while it is being built
LABELS_AT_ONCE = 64
INSTEAD = "apply, push, map and sample use the plan without forming it"


def dense(plan: Coupling) -> Array:
    """The (problems, n, m) array, unless it would not fit."""
    problems, n, m = plan.shape
    way_out = f"{INSTEAD}, and sparse_plan keeps only the entries that matter"
    require(8 * problems * n * m, f"the {n} x {m} plan", way_out, plan.backend, share=0.5)
    return plan.dense()


def sparse(plan: Coupling) -> list[Any]:
    """One CSR array for each problem, unless they would not fit."""
    from scipy.sparse import coo_array

    problems, n, m = plan.shape
    parts, entries, seen = [(np.empty(0, int), np.empty(0, int), np.empty(0))], 0, 0
    # In random order, the first rows tell early on whether all of them will fit.
    for rows in np.array_split(
        np.random.default_rng(0).permutation(n),
        1 if isinstance(plan, SparsePlan) else min(n, 1 + n * m // 2**24),
    ):
        for problem, found in plan.entries(np.sort(rows), SPARSE_FLOOR):
            parts.append((problem * n + found.rows, found.columns, found.values))
            entries += len(problem)
        seen += len(rows)
        needed = entries * SPARSE_ENTRY_BYTES * n / seen
        require(needed, "the sparse plan", INSTEAD, plan.backend, share=0.5)
    lines, columns, values = map(np.concatenate, zip(*parts, strict=True))
    stacked = coo_array((values, (lines, columns)), shape=(problems * n, m)).tocsr()
    return (
        [stacked]
        if problems == 1
        else [stacked[index * n : (index + 1) * n] for index in range(problems)]
    )


def permutation(plan: Coupling) -> Array | None:
    """Each row's column, or -1. None if any row or column has two partners."""
    size, n, m = plan.shape
    partners, blocks = np.full((size, n), -1), plan.entries(np.arange(n), SPARSE_FLOOR)
    problems, rows, columns = map(
        np.concatenate, zip(*((k, *found[:2]) for k, found in blocks), strict=True)
    )
    if any(
        np.bincount(side).max(initial=0) > 1
        for side in (problems * n + rows, problems * m + columns)
    ):
        return None
    partners[problems, rows] = columns
    return partners


def _tally(plan: SparsePlan, codes: Array) -> Array:
    """The code with the largest share in each row."""
    from scipy.sparse import csr_array

    (size, n, _), (problems, rows, columns, shares) = plan.shape, plan.conditional
    totals = csr_array(
        (shares, (problems * n + rows, codes[problems, columns])), (size * n, codes.max() + 1)
    )
    return totals.argmax(axis=1).reshape(size, n)


def vote(plan: Coupling, labels: Array) -> Array:
    """For each row, the label among (problems or 1, columns) that holds most of its mass."""
    backend, codes_by_label = plan.backend, dict[object, int]()
    # A label's code is where it first stands. Unlike sorting, this takes None among strings.
    flat = [
        codes_by_label.setdefault(label, at) for at, label in enumerate(labels.ravel().tolist())
    ]
    codes, classes = np.reshape(flat, labels.shape), np.array(list(codes_by_label.values()))
    if len(classes) > LABELS_AT_ONCE and isinstance(plan, SparsePlan):
        return labels.ravel()[_tally(plan, np.broadcast_to(codes, (plan.shape[0], codes.shape[1])))]
    if len(classes) == labels.size > LABELS_AT_ONCE and isinstance(plan, Plan):  # all differ
        each = (
            plan.geometry.problem(k).cheapest(backend.to_host(h), 1).columns[:, 0]
            for k, h in enumerate(plan.column)
        )
        return np.take_along_axis(labels, np.stack(list(each)), 1)
    most, winners = np.full(plan.shape[:2], -1.0), np.zeros(plan.shape[:2], int)
    for start in range(0, len(classes), LABELS_AT_ONCE):
        some = classes[start : start + LABELS_AT_ONCE]
        members = backend.asarray((codes[:, :, None] == some).astype(np.float64))
        shares = backend.to_host(plan.row_means(members))
        winners = np.where(shares.max(axis=2) > most, some[shares.argmax(axis=2)], winners)
        most = np.maximum(most, shares.max(axis=2))
    return labels.ravel()[winners]
