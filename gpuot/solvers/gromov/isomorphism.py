"""Looks for a matching under which two structures are equal, by refining classes of like points.

Descent cannot tell the points of a symmetric graph apart. Here, one pair is picked from a class
that will not split, and the rest follow from their relation to it.
"""

import numpy as np

from gpuot.backends.costs import Array
from gpuot.backends.protocol import Backend
from gpuot.geometry.products import Product

MOST_PICKS, ALIKE = 200, 1e-11


def find_isomorphism(A: Product, B: Product, a: Array, b: Array, backend: Backend) -> Array | None:
    """Each source's target, for host weights. It may be wrong, so its value must be checked."""
    n, random = len(a), np.random.default_rng(0)
    if n != len(b):
        return None

    def views(structure: Product, marks: Array) -> Array:
        marks = backend.asarray(marks)[None]
        seen = (
            structure.squared_times(marks[0]),
            structure.times(marks)[0],
            structure.T.times(marks)[0],
        )
        return backend.to_host(np.stack(seen))

    classes, picks = _split(np.zeros(2 * n, np.int64), np.append(a, b)), 0
    while np.array_equal(np.sort(classes[:n]), np.sort(classes[n:])):
        count = classes.max() + 1
        if count == n or picks == MOST_PICKS:
            matching = np.empty(n, np.int64)
            matching[np.argsort(classes[:n], kind="stable")] = np.argsort(
                classes[n:], kind="stable"
            )
            return matching
        marks = random.random(count)[classes]
        for view in np.concatenate([views(A, marks[:n]), views(B, marks[n:])], axis=1):
            classes = _split(classes, view)
        if classes.max() + 1 == count:
            members = np.flatnonzero(classes == np.bincount(classes).argmax())
            classes[members[[0, len(members) // 2]]], picks = count, picks + 1
    return None


def _split(classes: Array, values: Array) -> Array:
    """Part the members of each class wherever their sorted values leave a gap."""
    order, refined = np.lexsort((values, classes)), np.zeros_like(classes)
    gaps = (np.diff(classes[order]) > 0) | (np.diff(values[order]) > ALIKE * np.abs(values).max())
    refined[order[1:]] = np.cumsum(gaps)
    return refined
